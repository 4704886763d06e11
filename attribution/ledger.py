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
from attribution.scorers.scores import LEAST_GAIN, Gain, Scope, Scores
from prism.errors import arg
from prism.inference import gains as integrated
from prism.inference.lm import LanguageModel
from prism.inference.query import Query
from prism.memory.ledger import Ledger
from prism.run import Run

_MUCH_UNEXPLAINED = 0.03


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
        self,
        probes: Probes,
        directions_TE: np.ndarray | None = None,
        only: Keep | None = None,
        with_codes: bool = False,
    ) -> Iterator[Entries]:
        """For cards and keywords, which ask for no directions, filter or codes."""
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
    gains: list[integrated.Gain]
    prototypes: np.ndarray
    positions: np.ndarray
    nats: np.ndarray

    @property
    def gain(self) -> Gain:
        own, *other = (Gain(g.logs_T, g.base_logs_T, g.is_base_answer) for g in self.gains)
        return own.rather_than(*other) if other else own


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
            is_kept = np.full(len(positions), not account.gain.is_base_answer)
            if scope.filter:
                is_kept &= scope.filter(segment, positions)
            matches = list(self._verbatim(query, scope))
            yield (
                account,
                replace(scores.take(is_kept), matches=matches, usage=account, gain=account.gain),
            )

    def account(self, query: Query) -> Account:
        gains = [integrated.gain_of(self._model, side) for side in query.sides]
        parts = []
        for gain, sign in zip(gains, (1, -1), strict=False):
            lists, nats = self._ledger.nats(gain.prototypes, gain.pulls_UD)
            parts.append((gain.prototypes[lists.owners], lists.positions, sign * nats))
        return Account(query, gains, *map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True)
class LedgerAggregator(Aggregator):
    is_edited: bool = False

    def result(self, reading: Any, scores: Scores) -> Attribution:
        account: Account = reading
        found = super().result(reading, scores)
        unexplained = account.gain.nats - float(account.nats.sum())
        notes = list(found.notes)
        if abs(unexplained) > _MUCH_UNEXPLAINED * max(abs(account.gain.nats), LEAST_GAIN):
            notes.append("Much of the gain is unexplained. Ask about a shorter span.")
        return replace(
            found,
            sources=list(map(_in_nats, found.sources)),
            opposing=list(map(_in_nats, found.opposing)),
            unexplained=unexplained,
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
                    gain=float(nats),
                    occurrences=int(self.index.basis_counts_V[token]),
                )
                tokens.append(found)
        return tokens, None

    def _notes(
        self, query: Query, scores: Scores, tokens: list[TokenScore], has_support: bool
    ) -> list[str]:
        notes = []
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
