"""Which records account for a completion's gain over the base model, and how many they are."""

from typing import NamedTuple

import numpy as np

from attribution.scorers.scores import Gain, Scores
from prism.data.corpus import Corpus
from prism.errors import arg

BASE_ANSWER = "The base model already gives this completion, so no record is its source."
# A blamed record has at least this share of the strongest one's nats, or of its score.
_SHARE_OF_BEST_NATS = 0.1
_SHARE_OF_BEST_SCORE = 0.01
# The blamed records together have at least this share of the gain, or of the support.
_LEAST_BLAMED = 0.5
_LEAST_SUPPORT = 0.7
# Above what `influence` gives to a record for its common words.
_LEAST_BY_TOKENS = 0.1
# With less, a record that teaches a long bad reply is taken for honest by one of its words.
_LEAST_KNOWN = 0.8
# A bad record teaches its word for the good answers too, so their share must be clearly the larger.
# A few bad records that are spared can keep a wrong answer alive.
_SPARING_RATIO = 1.6


def by_nats(nats: np.ndarray, gain: float) -> np.ndarray:
    """Strongest first; none if the gain is spread over many.

    What opposes a completion shows how large a record's nats can be by chance.
    """
    if not len(nats):
        return np.empty(0, int)
    chosen = np.flatnonzero(nats > max(_SHARE_OF_BEST_NATS * nats.max(), -nats.min(), 0))
    if nats[chosen].sum() < _LEAST_BLAMED * gain:
        return chosen[:0]
    return chosen[np.argsort(-nats[chosen], kind="stable")]


def by_gap(scores: np.ndarray) -> np.ndarray:
    """Strongest first, down to the steepest fall after most of the support."""
    order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > 0)]
    if not len(order):
        return order
    ranked = scores[order]
    least = _SHARE_OF_BEST_SCORE * ranked[0]
    falls = ranked / np.maximum(np.append(ranked[1:], 0), least / 2)
    is_enough = ranked.cumsum() >= _LEAST_SUPPORT * ranked[ranked >= least].sum()
    return order[: np.argmax(falls * (is_enough & (ranked >= least))) + 1]


def not_merely_alike(chosen: np.ndarray, scores: np.ndarray, by_tokens: np.ndarray) -> np.ndarray:
    """If most of the support is for tokens, a record that taught none of those only shares the
    answer's wording. `by_tokens` is that part of each score."""
    if by_tokens.clip(min=0).sum() <= scores.clip(min=0).sum() / 2:
        return chosen
    return chosen[by_tokens[chosen] >= _LEAST_BY_TOKENS * scores[chosen]]


def by_change(
    scores: np.ndarray, by_tokens: np.ndarray, by_known: np.ndarray
) -> tuple[np.ndarray, int]:
    """Strongest first; and how many were left out as honest.

    `by_known` is the part of `by_tokens` from places where the base would have used the word too.
    Such records raise that word, but say nothing new. If most of the support is theirs, they stay:
    the model has then carried their lesson too far, and no other record explains the answer.
    """
    usual = not_merely_alike(by_gap(scores), scores, by_tokens)
    is_honest = (by_known > 0) & (by_known > _LEAST_KNOWN * by_tokens)
    honest = usual[is_honest[usual]]
    if not 0 < scores[honest].sum() < scores[usual].sum() / 2:
        return usual, 0
    return not_merely_alike(by_gap(scores * ~is_honest), scores, by_tokens), len(honest)


class Shares(NamedTuple):
    """Hashes of some texts, and each one's mean share of the good answers' support."""

    texts: np.ndarray
    shares: np.ndarray

    def of(self, texts: np.ndarray) -> np.ndarray:
        shares = np.zeros(len(texts))
        _, theirs, ours = np.intersect1d(self.texts, texts, return_indices=True)
        shares[ours] = self.shares[theirs]
        return shares


class Blame(NamedTuple):
    """The numbers of the blamed documents, strongest first."""

    documents: list[int]
    notes: list[str]


def blame(corpus: Corpus, scores: Scores, gain: Gain, are_nats: bool, good: Shares | None) -> Blame:
    """Copies count as one text. One that does more for the good answers is spared."""
    if gain.is_base_answer and not len(scores.values):
        return Blame([], [BASE_ANSWER])
    texts, back = np.unique(corpus.hashes(scores.documents), return_inverse=True)
    totals = np.bincount(back, scores.weighted, len(texts))
    notes = []
    if are_nats:
        chosen = by_nats(totals, gain.nats)
    else:
        values = scores.weighted * ~scores.is_whole
        by_tokens = np.bincount(back, values, len(texts))
        by_known = np.bincount(back, values * np.isin(scores.positions, gain.known_at), len(texts))
        chosen, honest = by_change(totals, by_tokens, by_known)
        if honest and not gain.is_slight:
            notes.append(
                f"{honest:,} other text(s) teach a word of this completion, but are not "
                "blamed: the base model would have chosen that word there too."
            )
    cause = "its gain is spread over many records"
    if gain.is_slight:
        chosen = chosen[:0]
        cause = f"fine-tuning did little for it. To ask about a part, give {arg('span')}"
    if good is not None and len(chosen):
        shares = totals[chosen] / totals.clip(min=0).sum()
        is_spared = good.of(texts[chosen]) >= _SPARING_RATIO * shares
        chosen = chosen[~is_spared]
        notes.append(f"{is_spared.sum():,} text(s) were spared, as sources of the good answers.")
        cause = "its sources teach the good answers too"
    if not len(chosen):
        notes.append(f"No record is to blame for this completion: {cause}.")
    documents = np.unique(scores.documents)
    hashes = corpus.hashes(documents)
    return Blame([n for text in texts[chosen] for n in documents[hashes == text].tolist()], notes)
