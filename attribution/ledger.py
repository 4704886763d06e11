"""A memory's ledger as the index: each record's share of a query's gain over the base, in nats.

A query reads the lists of the prototypes that it used, all of them and no others. Totals, excerpts,
filters and audits then take the same path as an index's scores do.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from attribution.aggregate import LINKS, Aggregator
from attribution.index.coverage import Part
from attribution.index.ngrams import Ngrams
from attribution.index.probes import ByPrototype, ByToken, Probes
from attribution.index.profiles import passage_tokens
from attribution.index.search import Entries, Index, Keep, Segment
from attribution.results import Attribution, Link, Source, TokenScore
from attribution.scorers import Scorer
from attribution.scorers.scores import Scope, Scores
from prism.errors import arg
from prism.inference.gains import Gain, gain_of
from prism.inference.lm import LanguageModel
from prism.inference.query import Query
from prism.memory.ledger import Ledger
from prism.run import Run

# Nothing is blamed for a gain below this many nats, or below this share of the base model's loss.
# An answer that was never taught gains about a tenth from the records' manner alone.
_LEAST_GAIN = 1.0
_LEAST_TAUGHT = 0.15
# A blamed record has at least this share of the strongest one's nats.
_SHARE_OF_BEST = 0.1
# The blamed records together have at least this share of the gain.
_LEAST_BLAMED = 0.5
_MUCH_UNEXPLAINED = 0.03
BASE_ANSWER = "The base model already gives this completion, so no record is its source."


class LedgerIndex(Index):
    """It has one segment, the run's own text. `sizes_K` counts the entries in each list."""

    def __init__(self, run: Run, lm: LanguageModel) -> None:
        self.lm = lm
        self.tokenizer = lm.corpus_tokenizer
        self.readout = lm.model.readout(edited=False)
        self.ledger = Ledger.open(run, lm.model.fingerprint())
        self.sizes_K = self.ledger.sizes_K
        [exposure] = run.exposures()
        part = Part(exposure.sequences, exposure.positions(), trained=True)
        self._tokens = exposure.corpus.tokens(np.arange(exposure.corpus.train_tokens))
        read = part.positions.at(np.arange(part.positions.size))
        counts_V = np.bincount(self._tokens[read], minlength=len(self.readout))
        ngrams = Ngrams(None, part)
        self.segments = [
            Segment(0, part, counts_V, counts_V, counts_V[:0], None, ngrams, [exposure])
        ]

    @property
    def indexed_share(self) -> float:
        return 1.0

    def search(
        self, probes: Probes, directions_TE: np.ndarray | None = None, only: Keep | None = None
    ) -> Iterator[Entries]:
        """For cards and keywords, which ask for neither directions nor a filter."""
        if isinstance(probes, ByPrototype):
            lists = self.ledger.lists(probes.prototypes)
            prototypes, positions = probes.prototypes[lists.owners], lists.positions
        else:
            assert isinstance(probes, ByToken)
            # As in an index, a token is found under its nearest prototype alone.
            prototypes, entries = self.ledger.entries_at(np.isin(self._tokens, probes.tokens))
            order = np.argsort(-entries["weight"], kind="stable")
            positions, firsts = np.unique(entries["position"][order].astype(int), return_index=True)
            prototypes = prototypes[order[firsts]]
        ones = np.ones(len(positions))
        found = prototypes, self._tokens[positions], positions, ones, ones[:0], ones[:0]
        yield Entries(self.segments[0], np.zeros_like(positions), *found, is_bounded=False)


@dataclass(frozen=True)
class Account:
    """A query's gain, and the nats of each entry that was read. A second side's count against."""

    query: Query
    gains: list[Gain]
    prototypes: np.ndarray
    positions: np.ndarray
    nats: np.ndarray

    @property
    def gain(self) -> float:
        return self.gains[0].nats - sum(other.nats for other in self.gains[1:])

    @property
    def is_taught(self) -> bool:
        base_loss = -float(self.gains[0].base_logs_T.sum())
        return self.gain >= max(_LEAST_GAIN, _LEAST_TAUGHT * base_loss)

    @property
    def is_base_answer(self) -> bool:
        return self.query.against is None and self.gains[0].is_base_answer


class LedgerScorer(Scorer):
    """`lm` has the edits that are in force."""

    def __init__(self, index: LedgerIndex, lm: LanguageModel) -> None:
        self.method = "ledger"
        self._index = index
        self._ledger = index.ledger
        self._model = lm.model

    def __call__(self, queries: list[Query], scope: Scope) -> Iterator[tuple[Any, Scores]]:
        [segment] = self._index.segments
        for query in queries:
            account = self.account(query)
            positions, back = np.unique(account.positions, return_inverse=True)
            nats = np.bincount(back, account.nats, len(positions))
            scores = Scores.of(segment, positions, np.zeros_like(positions), nats)
            is_kept = np.full(len(positions), not account.is_base_answer)
            if scope.filter:
                is_kept &= scope.filter(segment, positions)
            matches = list(self._verbatim(query, scope))
            yield account, replace(scores.take(is_kept), matches=matches, usage=account)

    def account(self, query: Query) -> Account:
        gains = [gain_of(self._model, side) for side in query.sides]
        parts = []
        for gain, sign in zip(gains, (1, -1), strict=False):
            lists, nats = self._ledger.nats(gain.prototypes, gain.pulls_UD)
            parts.append((gain.prototypes[lists.owners], lists.positions, sign * nats))
        return Account(query, gains, *map(np.concatenate, zip(*parts, strict=True)))


def blamed(nats: np.ndarray, gain: float) -> np.ndarray:
    """The records that account for a gain, strongest first; none if it is spread over many.

    What opposes a completion shows how large a record's nats can be by chance.
    """
    if not len(nats):
        return np.empty(0, int)
    chosen = np.flatnonzero(nats > max(_SHARE_OF_BEST * nats.max(), -nats.min(), 0))
    if nats[chosen].sum() < _LEAST_BLAMED * gain:
        return chosen[:0]
    return chosen[np.argsort(-nats[chosen], kind="stable")]


@dataclass(frozen=True)
class LedgerAggregator(Aggregator):
    is_edited: bool = False

    def result(self, reading: Any, scores: Scores) -> Attribution:
        account: Account = reading
        found = super().result(reading, scores)
        corpus = self.index.segments[0].corpus
        # Copies count as one text, and are blamed together.
        documents = np.unique(scores.documents)
        texts, back = np.unique(corpus.hashes(scores.documents), return_inverse=True)
        chosen = texts[blamed(np.bincount(back, scores.values, len(texts)), account.gain)]
        chosen = chosen if account.is_taught else chosen[:0]
        hashes = corpus.hashes(documents)
        numbers = [number for text in chosen for number in documents[hashes == text].tolist()]
        unexplained = account.gain - float(account.nats.sum())
        notes = list(found.notes)
        if abs(unexplained) > _MUCH_UNEXPLAINED * max(abs(account.gain), _LEAST_GAIN):
            notes.append("Much of the gain is unexplained. Ask about a shorter span.")
        if not numbers and not account.is_base_answer:
            cause = "its gain is spread over many records"
            if not account.is_taught:
                cause = f"the memory did little for it. To ask about a part, give {arg('span')}"
            notes.append(f"No record is to blame for this completion: {cause}.")
        return replace(
            found,
            sources=list(map(_in_nats, found.sources)),
            opposing=list(map(_in_nats, found.opposing)),
            gain=account.gain,
            unexplained=unexplained,
            blamed=[corpus.document(number).id for number in numbers],
            blamed_places=[(corpus.fingerprint, number) for number in numbers],
            notes=notes,
        )

    def _links(self, usage: Any, segment: Segment, position: int) -> list[Link]:
        account: Account = usage
        [[document], [offset]] = segment.corpus.locate(np.array([position]))
        size = passage_tokens(segment.corpus)
        start = position - offset % size
        end = min(start + size, segment.corpus.document_span(document)[1])
        is_own = (account.positions >= start) & (account.positions < end)
        prototypes, back = np.unique(account.prototypes[is_own], return_inverse=True)
        nats = np.bincount(back, account.nats[is_own]).clip(min=0)
        gain = account.gains[0]
        texts = self.index.tokenizer.whole_texts(gain.read.tolist())
        links = []
        for slot in np.argsort(-nats)[: min(LINKS, np.count_nonzero(nats))]:
            weights = (gain.code.weights * (gain.code.ids == prototypes[slot])).sum(1).numpy()
            rows = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
            labels = list(dict.fromkeys(texts[row] for row in rows))[:LINKS]
            share = float(nats[slot] / nats.sum())
            links.append(Link(id=int(prototypes[slot]), share=share, tokens=labels))
        return links

    def _tokens(self, reading: Any, scores: Scores) -> tuple[list[TokenScore], float | None]:
        account: Account = reading
        tokens = []
        for side, gain in zip(account.query.sides, account.gains, strict=True):
            is_against = side is not account.query
            gains = (gain.logs_T - gain.base_logs_T) * (-1 if is_against else 1)
            for token, log, nats in zip(side.targets.tolist(), gain.logs_T, gains, strict=True):
                found = TokenScore(
                    token=self.index.tokenizer.label(token),
                    token_id=token,
                    against=is_against,
                    probability=float(np.exp(log)),
                    residual_share=None,
                    support=max(float(nats), 0.0),
                    opposition=min(float(nats), 0.0),
                    occurrences=int(self.index.basis_counts_V[token]),
                )
                tokens.append(found)
        return tokens, None

    def _notes(
        self, query: Query, scores: Scores, tokens: list[TokenScore], has_support: bool
    ) -> list[str]:
        account: Any = scores.usage
        notes = [BASE_ANSWER] if account.is_base_answer else []
        if self.scope.filter:
            notes.append(
                f"Only records that pass {arg('where')} and {arg('exclude')} are listed or blamed. "
                "The gain is still that of all."
            )
        if self.is_edited:
            notes.append("The gain and the nats are those of the edited model.")
        return notes + self._unlisted_matches(scores)


def _in_nats(source: Source) -> Source:
    """Splitting each record by token would take a pass for every token. `span` asks about one."""
    return replace(source, nats=source.score, by_token=[])
