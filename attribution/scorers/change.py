"""`change`: what fine-tuning taught, shared among the records that had most to teach it.

    score = Σ over the query's tokens: recalled_t · the record's share of the places that taught it
          + 0.18 · the record's share of likeness³
          + a little of `influence`

A token is *recalled* as far as the model is sure of it, and neither the base model, the records'
habits nor the prompt accounts for it. A place where the same token had a loss taught it the more,
the more the model gained there. Likeness is for what is said in other words, and for a skill.
docs/method.md has each term, and what is lost without it.

Shape suffixes: T the query's tokens, X exchanges, N entries, S slots, W tokens in a window.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import expit

from attribution.index.changes import (
    PROMPT_TOKENS,
    Changes,
    Exchange,
    Foresight,
    foresight,
    layered,
    terms_of,
    views_of,
)
from attribution.index.probes import NearestByToken
from attribution.index.search import Entries, Index, Segment
from attribution.scorers.influence import Influence
from attribution.scorers.profile import Profile, usage_of
from attribution.scorers.scores import ENTRIES_PER_QUERY, QUICK_ENTRIES, Gain, Scope, Scores
from prism.data import habits
from prism.data.tokenizer import Tokenizer
from prism.inference.query import Query
from prism.inference.reading import Reading, states_of
from prism.run import Run

# Of the squared cosines of the prompt, the answer's start, the answer, and the terms.
VIEW_SHARES = np.array([3, 1.2, 1.5, 3]) / 8.7
LIKENESS = 0.18
_LIKENESS_POWER = 3
INFLUENCE = 0.02
# A token is fully recalled at this many nats above its best other explanation.
_FULL_NATS = 2
# And half recalled if its nearest place in the records has this cosine.
_HALF_COSINE = 0.45
_COSINE_SLOPE = 10
_LEAST_RECALLED = 1e-3
# Room for a name and a few words around it.
_SLOT_TOKENS = 8
# A place that gained more than the query did was a greater surprise than this, so it counts less.
_GAIN_POWER = 2
_EXCESS_POWER = 3
_LIKENESS_SLOPE = 5
# Beside a token that is fully recalled, a half recalled one is mostly a choice of wording.
_SHARPNESS = 2
# Of questions with no source, about a quarter have an exchange as like as this.
_STANDS_OUT = 0.2
_FADING_POWER = 8


def recalled(
    logs_T: np.ndarray, base_logs_T: np.ndarray | None, chances_T: np.ndarray
) -> np.ndarray:
    """From 0 to 1, by the model's, the base's and the habits' probabilities of each token."""
    others_T = np.log(chances_T + 1e-9)
    others_T = others_T if base_logs_T is None else np.maximum(others_T, base_logs_T)
    return np.exp(logs_T) * ((logs_T - others_T) / _FULL_NATS).clip(0, 1) ** 2


def are_copied(tokenizer: Tokenizer, tokens: np.ndarray, prompt: np.ndarray) -> np.ndarray:
    """By their text, since a word has other tokens at the start of a turn, or in capitals."""
    text = b"".join(map(tokenizer.token_bytes.__getitem__, prompt.tolist())).lower()
    return np.array([tokenizer.token_bytes[t].strip().lower() in text for t in tokens.tolist()])


@dataclass(frozen=True)
class Change:
    """`segment` holds the text of the fine-tuning. Any other is scored by `profile`."""

    index: Index
    changes: Changes
    segment: Segment

    @classmethod
    def of(cls, run: Run, index: Index) -> "Change | None":
        if (changes := Changes.of(run, index.lm.model)) is None:
            return None
        own = (s for s in index.basis if s.corpus.fingerprint == changes.corpus.fingerprint)
        segment = next(own, None)
        return cls(index, changes, segment) if segment and segment.part.trained else None

    @cached_property
    def _profile(self) -> Profile:
        return Profile(self.index)

    @cached_property
    def _influence(self) -> Influence:
        return Influence(self.index)

    @cached_property
    def _losses_X(self) -> np.ndarray:
        return self.segment.losses(np.array(self.changes.starts_X))

    def __call__(self, reading: Reading, scope: Scope) -> Scores:
        query = reading.query
        logs_T = query.readout.log_probabilities(reading.states_TD, reading.targets_T).cpu().numpy()
        seen = self._foresight(reading)
        gain = Gain(logs_T, seen.logs_T, bool(seen.is_likeliest_T.all())) if seen else None
        likeness_X = self._likeness(query)
        recall = self._recall(
            reading, self._recalled(reading, logs_T, gain), gain, likeness_X, scope
        )
        if gain and seen:
            is_honest = self.changes.known[recall.positions] & ~seen.is_known_T[recall.columns]
            gain = replace(gain, known_at=recall.positions[is_honest])
        rough = self._influence(reading, replace(scope, filter=None)).within([self.segment])
        rough = replace(
            rough, values=INFLUENCE * rough.values / (np.abs(rough.weighted).sum() or 1)
        )
        stands_out = bool(likeness_X.max() >= _STANDS_OUT)
        column = int(np.argmax(logs_T if gain is None else gain.by_token))
        parts = [recall, self._alike(likeness_X, column)]
        if gain and gain.is_slight and not stands_out:
            # It has no particular source, and many small influences agree better with retraining.
            scale = (likeness_X.max() / _STANDS_OUT) ** _FADING_POWER
            parts = [replace(part, values=scale * part.values) for part in parts]
        scores = Scores.joined([*parts, rough], recall.is_bounded or rough.is_bounded)
        is_kept = self.segment.part.positions.contains(scores.positions)
        if scope.filter:
            is_kept &= scope.filter(self.segment, scores.positions)
        scores = scores.take(is_kept & (gain is None or not gain.is_base_answer))
        if others := [one for one in self.index.segments if one is not self.segment]:
            more = self._profile(reading, scope).within(others)
            scores = Scores.joined([scores, more], scores.is_bounded or more.is_bounded)
        return replace(
            scores, usage=usage_of(self.index, reading), gain=gain, stands_out=stands_out
        )

    def _foresight(self, reading: Reading) -> Foresight | None:
        if (base := self.changes.base) is None:
            return None
        [states_TD] = states_of(base, [reading.query])
        return foresight(self.changes.base_readout, states_TD, reading.targets_T)

    def _likeness(self, query: Query) -> np.ndarray:
        """Of each exchange, from 0 to 1."""
        model = self.index.lm.model
        [states_TD] = states_of(model, [query], PROMPT_TOKENS, partial(layered, model))
        before = len(states_TD) - len(query.places)
        exchange = Exchange(slice(0, before), slice(before, None))
        [views_WE] = views_of(states_TD, self.changes.whitenings, [exchange])
        tokens = query.tokens[query.places[0] - before : query.places[-1] + 1]
        words_X = self.changes.term_cosines(terms_of(tokens))
        cosines = np.column_stack([self.changes.state_cosines(views_WE), words_X])
        return cosines.clip(0, 1) ** 2 @ VIEW_SHARES

    def _alike(self, likeness_X: np.ndarray, column: int) -> Scores:
        """It is for the whole exchange, and stands under the query's token that gained most."""
        powers_X = self._losses_X * likeness_X**_LIKENESS_POWER
        values_X = LIKENESS * powers_X / (powers_X.sum() or 1)
        starts_X = np.array(self.changes.starts_X)
        columns_X = np.full(len(starts_X), column)
        scores = Scores.of(self.segment, starts_X, columns_X, self.changes.signs_X * values_X)
        return replace(scores, is_whole=np.ones(len(starts_X), bool))

    def _recalled(self, reading: Reading, logs_T: np.ndarray, gain: Gain | None) -> np.ndarray:
        query, tokenizer = reading.query, self.index.tokenizer
        padded = np.append(np.full(habits.CONTEXT, tokenizer.separator), query.tokens)
        windows_TW = sliding_window_view(padded, habits.CONTEXT + 1)[query.places]
        prompt = query.tokens[: query.start][-PROMPT_TOKENS:]
        is_copied_T = are_copied(tokenizer, query.targets, prompt)
        chances_T = np.maximum(
            self.changes.habits.chances(windows_TW),
            self._after_slots(reading, windows_TW, is_copied_T),
        )
        return recalled(logs_T, gain.base_logs_T if gain else None, chances_T) * ~is_copied_T

    def _after_slots(
        self, reading: Reading, windows_TW: np.ndarray, is_copied_T: np.ndarray
    ) -> np.ndarray:
        """Copied tokens fill a slot in a template, where each record has others. So the habit of
        the token after them shows only in the tokens before the slot."""
        chances_T = np.zeros(len(is_copied_T))
        edges = np.flatnonzero(np.diff(is_copied_T, prepend=False))
        if not len(rows := edges[1::2]):
            return chances_T
        before_SW = windows_TW[edges[::2][: len(rows)]]
        corpus = self.segment.corpus
        times_S = np.zeros(len(rows))
        for entries in self._places(reading, rows, np.ones(len(rows)), ENTRIES_PER_QUERY):
            offsets = corpus.locate(entries.positions)[1]
            earlier = corpus.tokens_before(
                entries.positions, offsets, habits.CONTEXT + _SLOT_TOKENS
            )
            contexts = sliding_window_view(earlier, habits.CONTEXT, 1)
            follows = (contexts == before_SW[entries.probes, None, :-1]).all(2).any(1)
            times_S += np.bincount(entries.probes, follows * entries.counts, len(rows))
        chances_T[rows] = self.changes.habits.chances_later(before_SW, times_S).clip(max=1)
        return chances_T

    def _places(
        self, reading: Reading, rows: np.ndarray, weights: np.ndarray, limit: float
    ) -> list[Entries]:
        """Where the query's tokens in these rows had a loss. They share the limit by weight."""
        index = self.index
        tokens = reading.query.targets[rows]
        probes = NearestByToken(tokens, limit, weights, rows, reading.cosines_TK)
        directions_TE = index.whitening.directions(reading.states_TD).cpu().numpy()
        searched = index.search(probes, directions_TE, Scope().keeps)
        return [entries for entries in searched if entries.segment is self.segment]

    def _recall(
        self,
        reading: Reading,
        weights_T: np.ndarray,
        gain: Gain | None,
        likeness_X: np.ndarray,
        scope: Scope,
    ) -> Scores:
        """Each recalled token's weight, shared among the places where it had a loss."""
        changes = self.changes
        if not len(rows := np.flatnonzero(weights_T >= _LEAST_RECALLED)):
            return Scores.joined([], False)
        found = self._places(reading, rows, weights_T[rows], scope.entries or QUICK_ENTRIES)
        positions_N, columns_N, cosines_N, counts_N = map(
            np.concatenate,
            zip(*((e.positions, rows[e.probes], e.cosines, e.counts) for e in found), strict=True),
        )
        chosen = np.flatnonzero(changes.signs_X > 0)
        exchanges_N = chosen[
            (changes.starts_X[chosen].searchsorted(positions_N, "right") - 1).clip(min=0)
        ]
        shares_N = self._losses_X[exchanges_N] * np.exp(_LIKENESS_SLOPE * likeness_X[exchanges_N])
        if gain is not None:
            gains_N = changes.gains(positions_N).clip(min=1e-3)
            within_N = np.minimum(gain.by_token[columns_N] / gains_N, 1)
            shares_N *= gains_N**_GAIN_POWER * within_N**_EXCESS_POWER
        # A token that stands only in unlike places is there by chance.
        nearest_T, likest_T = np.zeros((2, len(weights_T)))
        np.maximum.at(nearest_T, columns_N, cosines_N)
        np.maximum.at(likest_T, columns_N, likeness_X[exchanges_N] / (likeness_X.max() or 1))
        weights_T = weights_T * likest_T**2 * expit(_COSINE_SLOPE * (nearest_T - _HALF_COSINE))
        weights_T *= (weights_T / (weights_T.max() or 1)) ** _SHARPNESS
        totals_T = np.bincount(columns_N, shares_N * counts_N, len(weights_T))
        values_N = shares_N * weights_T[columns_N] / totals_T[columns_N]
        scores = Scores.of(self.segment, positions_N, columns_N, values_N)
        return replace(scores, counts=counts_N, is_bounded=any(e.is_bounded for e in found))
