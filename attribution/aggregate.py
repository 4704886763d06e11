"""From a query's scores to its result: totals by passage, document or field, with their text.

Documents with the same text are one group: their scores are that text's.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from attribution.blame import Blame, Shares, blame
from attribution.excerpts import (
    each_span_first,
    excerpt,
    marked_positions,
    parts_with_loss,
    verbatim_of,
)
from attribution.fields import Field
from attribution.index.profiles import passage_tokens
from attribution.index.search import Index, Segment
from attribution.results import Attribution, Link, Source, TokenScore
from attribution.scorers import MEANINGS, SAMPLED, Scorer
from attribution.scorers.scores import Match, Scope, Scores, Usage, distinct
from prism.data.corpus import Corpus
from prism.data.sequences import PositionSet
from prism.errors import arg
from prism.inference.explain import contributions
from prism.inference.query import Query
from prism.inference.reading import Reading
from prism.limits import POSITIONS
from prism.terminal import quoted

_TOKENS_NAMED = 12
LINKS = 3
USUAL_TOP = 5
_SHORTLIST_GROWTH = 4
EDITED = (
    "The edit changes the query alone: the completion, if it is the model's, and the "
    "probabilities in its scores. The index and the residual are the unedited model's."
)
BY_CHANCE = (
    "No passage is more like this query than chance explains, so read these before you trust them. "
    "It may have many like sources, have been put together from others, or come from text that is "
    "not indexed."
)
DECLARED = "That the model trained on text marked as declared rests on the user's word."
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Totals(NamedTuple):
    """Each group's key and score; and the scores that were summed, with each one's group."""

    keys: np.ndarray
    scores: np.ndarray
    pairs: Scores
    groups: np.ndarray

    def best(self, sign: int, top: int) -> np.ndarray:
        """The groups that score most, for or against.

        They are chosen by their scores less a standard error, or among very many groups the
        winners would be those that the sample happened to hit.
        """
        scores = sign * self.scores
        groups = np.flatnonzero(scores > 0)
        assured = (scores - self.standard_errors())[groups]
        if len(groups) > top:
            groups = groups[assured >= np.partition(assured, -top)[-top]]
        return groups[np.argsort(-scores[groups], kind="stable")[:top]]

    def standard_errors(self) -> np.ndarray:
        """Of the sampling. A passage's bonus is one draw, though it has a pair for each token."""
        is_drawn = self.pairs.counts > 1
        drawn = self.pairs.take(is_drawn)
        firsts = np.flatnonzero(np.diff(drawn.positions, prepend=-1))
        variances = np.add.reduceat(drawn.weighted, firsts) ** 2 * (1 - 1 / drawn.counts[firsts])
        return np.sqrt(np.bincount(self.groups[is_drawn][firsts], variances, len(self.keys)))


@dataclass(frozen=True)
class Aggregator:
    """Scores queries, and totals them `by` "passage", "document", or the name of `field`.

    `count` is how many results were asked for, if any. The sources of `good` answers are not
    blamed.
    """

    index: Index
    scorer: Scorer
    scope: Scope
    by: str
    field: Field | None
    count: int | None
    good: Shares | None = None

    @property
    def top(self) -> int:
        return self.count or USUAL_TOP

    def results(self, queries: list[Query]) -> Iterator[Attribution]:
        return (self.result(*scored) for scored in self.scorer(queries, self.scope))

    def keys(self, corpus: Corpus, documents: np.ndarray, passages: np.ndarray) -> np.ndarray:
        if self.field:
            return self.field.numbers(corpus, documents).astype(np.uint64)
        hashes = corpus.hashes(documents)
        return hashes + passages.astype(np.uint64) * _ODD if self.by == "passage" else hashes

    def totals(self, scores: Scores, trained: bool) -> Totals:
        """Of the sources, or of the evidence."""
        segments = [one for one in self.index.segments if one.part.trained == trained]
        pairs = scores.within(segments)
        if self.by == "passage":
            # A passage holds too few entries to be estimated from a sample of them.
            pairs = replace(pairs, counts=np.ones_like(pairs.counts))
        keys = [np.empty(0, np.uint64)]
        groups = np.empty(len(pairs.values), np.int64)
        for segment in segments:
            own = slice(None) if len(segments) == 1 else pairs.segments == segment.number
            # Pairs far outnumber passages, so only one pair of each passage is given a key.
            passages = pairs.offsets[own] // (size := passage_tokens(segment.corpus))
            firsts, numbers = distinct(pairs.positions[own] - pairs.offsets[own] + passages * size)
            groups[own] = numbers + sum(len(some) for some in keys)
            keys.append(self.keys(segment.corpus, pairs.documents[own][firsts], passages[firsts]))
        unique, merged = np.unique(np.concatenate(keys), return_inverse=True)
        groups = merged.take(groups)
        return Totals(unique, np.bincount(groups, pairs.weighted, len(unique)), pairs, groups)

    @property
    def _completes(self) -> bool:
        return self.by == "passage" and self.scorer.completes

    def _completed(self, reading: Reading, scores: Scores) -> Scores:
        """With every pair of the passages that will be listed, so that their scores are whole.

        That reorders them, so more are completed until those in the lead all have been.
        """
        done: set[tuple[bool, int]] = set()
        count = self.top
        while self._leading(scores, self.top, done)[0]:
            count *= _SHORTLIST_GROWTH
            keys, pairs = self._leading(scores, count, done)
            done |= keys
            for segment, positions in _with_copies(self.index, pairs):
                scores = scores.with_more(self.scorer.at(reading, self.scope, segment, positions))
        return scores

    def _leading(
        self, scores: Scores, count: int, done: set[tuple[bool, int]]
    ) -> tuple[set[tuple[bool, int]], Scores]:
        """The keys and the pairs of the first groups in each of a result's lists, unless `done`."""
        keys: set[tuple[bool, int]] = set()
        pairs = []
        for trained in (True, False):
            totals = self.totals(scores, trained)
            first = np.append(totals.best(1, count), totals.best(-1, count))
            groups = [one for one in first if (trained, int(totals.keys[one])) not in done]
            keys |= {(trained, int(totals.keys[one])) for one in groups}
            pairs.append(totals.pairs.take(np.isin(totals.groups, groups)))
        return keys, Scores.joined(pairs, scores.is_bounded)

    def _source(self, totals: Totals, group: int, columns: int) -> Source:
        score = float(totals.scores[group])
        sign = np.sign(score)
        pairs = totals.pairs.take(totals.groups == group)
        corpora = [one.corpus for one in self.index.segments]
        # A passage may lie in two segments of one corpus. Each goes by the first one's number.
        homes = np.array(list(map(corpora.index, corpora)))[pairs.segments]
        sizes = np.array(list(map(passage_tokens, corpora)))[pairs.segments]
        starts = pairs.positions - pairs.offsets % sizes
        _, firsts, passages = np.unique(homes * POSITIONS + starts, True, True)
        best = firsts[np.bincount(passages, sign * pairs.values).argmax()]
        segment = self.index.segments[pairs.segments[best]]
        number = int(pairs.documents[best])
        peak, marked, whole = marked_positions(
            segment, pairs.take(passages == passages[best]), sign
        )
        document, shown = excerpt(segment.corpus, number, marked, whole)
        others = dict.fromkeys(zip(homes[firsts], pairs.documents[firsts], strict=True))
        del others[homes[best], number]
        name = document.id
        if self.field:
            name = self.field.values[int(totals.keys[group])]
        elif self.by == "passage":
            name += f"#{pairs.offsets[best] // sizes[best]}"

        def touches(match: Match) -> bool:
            near = (starts > match.position - sizes) & (starts < match.position + match.length)
            near &= pairs.documents == match.document
            near &= homes == corpora.index(match.segment.corpus)
            return match.segment.part.trained == segment.part.trained and bool(near.any())

        return Source(
            id=name,
            score=score,
            share=abs(score) / float(np.maximum(sign * totals.scores, 0).sum()),
            origin=document.origin,
            metadata=document.metadata,
            trained=segment.part.trained,
            times_trained=sum(int(job.times_at(np.array([peak]))[0]) for job in segment.exposures),
            declared=any(job.is_declared for job in segment.exposures),
            with_loss=parts_with_loss(segment, number, shown["start"], len(shown["text"])),
            by_token=np.bincount(pairs.columns, pairs.weighted, columns).tolist(),
            copies=[] if self.field else [corpora[at].document(one).id for at, one in others],
            verbatim_tokens=max((one.length for one in pairs.matches if touches(one)), default=0),
            prototypes=self._links(pairs.usage, segment, pairs.positions[best]),
            **shown,
        )

    def _links(self, usage: Usage | None, segment: Segment, position: int) -> list[Link]:
        if usage is None:
            return []
        [passage] = segment.profiles.read(segment.profiles.holding(np.array([position])))
        ids_P = passage["prototypes"]
        products_P = usage.profile_K[ids_P] * passage["values"]
        links = []
        for slot in np.argsort(-products_P)[: min(LINKS, np.count_nonzero(products_P))]:
            rows, slots = np.nonzero(usage.ids_Tk == ids_P[slot])
            rows = rows[np.argsort(-usage.weights_Tk[rows, slots], kind="stable")]
            labels = list(dict.fromkeys(usage.texts[row] for row in rows))[:LINKS]
            share = float(products_P[slot] / products_P.sum())
            links.append(Link(id=int(ids_P[slot]), share=share, tokens=labels))
        return links

    def result(self, reading: Reading, scores: Scores) -> Attribution:
        query = reading.query
        if scores.is_bounded and self._completes:
            scores = self._completed(reading, scores)
        tokens, residual_share = self._tokens(reading, scores)
        sources, opposing, evidence, opposing_evidence = (
            [self._source(totals, group, len(tokens)) for group in totals.best(sign, self.top)]
            for totals in (self.totals(scores, True), self.totals(scores, False))
            for sign in (1, -1)
        )
        notes = query.notes + self._notes(query, scores, tokens, bool(sources or evidence))
        if any(source.declared for source in sources + opposing):
            notes.append(DECLARED)
        longest = each_span_first(scores.matches)
        found = Attribution(
            method=self.scorer.method,
            by=self.by,
            id=query.id,
            prompt=query.prompt,
            completion=query.completion,
            against=query.against.completion if query.against else None,
            sources=sources,
            opposing=opposing,
            evidence=evidence,
            opposing_evidence=opposing_evidence,
            verbatim=[verbatim_of(match, query) for match in longest[: self.top]],
            context=query.tokens[: query.places[0]].tolist(),
            tokens=tokens,
            residual_share=residual_share,
            indexed_share=self.index.indexed_share,
            bounded=scores.is_bounded,
            meaning=MEANINGS[self.scorer.method],
            stands_out=scores.stands_out,
            notes=notes,
            top=self.count,
        )
        if scores.gain is None:
            return found
        corpus = self.index.basis[0].corpus
        numbers, remarks = self.blame(scores)
        return replace(
            found,
            gain=scores.gain.nats,
            blamed=[corpus.field(number, "id") for number in numbers],
            blamed_places=[(corpus.fingerprint, number) for number in numbers],
            notes=notes + remarks,
        )

    def blame(self, scores: Scores) -> Blame:
        """A run with a base has one body of training text."""
        assert scores.gain is not None
        segment = self.index.basis[0]
        are_nats = self.scorer.method == "ledger"
        return blame(segment.corpus, scores.within([segment]), scores.gain, are_nats, self.good)

    def _tokens(self, reading: Reading, scores: Scores) -> tuple[list[TokenScore], float | None]:
        index = self.index
        pairs = scores.within(index.basis)
        values = pairs.weighted
        query = reading.query
        targets = np.concatenate([side.targets for side in query.sides])
        parts = [contributions(index.bank, index.readout, side) for side in reading.sides]
        residuals = np.abs(np.concatenate([part[2].cpu() for part in parts]))
        wholes = residuals + np.abs(np.concatenate([part[1].sum(-1).cpu() for part in parts]))
        shares = residuals / wholes.clip(min=1e-12)
        probabilities = np.concatenate([side.probabilities_T for side in reading.sides])
        supports = np.bincount(pairs.columns, values.clip(min=0), len(targets))
        oppositions = np.bincount(pairs.columns, values.clip(max=0), len(targets))
        gains: list[Any] = [None] * len(targets)
        if gain := scores.gain:
            gains = [
                *gain.by_token.tolist(),
                *((-gain.against.by_token).tolist() if gain.against else ()),
            ]
        tokens = [
            TokenScore(
                token=index.tokenizer.label(token),
                token_id=token,
                against=column >= len(query.places),
                probability=float(probabilities[column]),
                residual_share=float(shares[column]),
                support=float(supports[column]),
                opposition=float(oppositions[column]),
                gain=gains[column],
                occurrences=sum(int(segment.entries_V[token]) for segment in index.basis),
            )
            for column, token in enumerate(targets.tolist())
        ]
        return tokens, float(residuals.sum() / max(wholes.sum(), 1e-12))

    def bounded_note(self) -> str:
        if self._completes:
            cause = (
                "Only part of the index was searched. These scores are whole, but a passage may be "
                "missing, and shares are of that part."
            )
        elif self.by != "passage" and self.scorer.method in SAMPLED:
            cause = "Totals are estimated from the nearest entries and a random sample of the rest."
        else:
            cause = "Only part of the index was read, so scores leave out many small terms."
        return f"{cause} {arg('exhaustive')} reads all."

    def _notes(
        self, query: Query, scores: Scores, tokens: list[TokenScore], has_support: bool
    ) -> list[str]:
        index = self.index
        notes = []
        texts = index.tokenizer.whole_texts(token.token_id for token in tokens)
        is_new = (not index.basis_counts_V[token.token_id] for token in tokens)
        if absent := list(dict.fromkeys(compress(texts, is_new))):
            named = ", ".join(map(quoted, absent[:_TOKENS_NAMED]))
            more = " and others" if len(absent) > _TOKENS_NAMED else ""
            text = "training text" if index.has_sources else "text"
            notes.append(f"The indexed {text} never has {named}{more} as the next token.")
        if not has_support and scores.gain is None:
            text = "text that passes the filter" if self.scope.filter else "text"
            notes.append(f"The indexed {text} holds no evidence for this completion.")
        elif scores.stands_out is False and scores.gain is None:
            notes.append(BY_CHANCE)
        if scores.is_bounded:
            notes.append(self.bounded_note())
        if query.readout.editor:
            notes.append(EDITED)
        if index.is_thinned:
            notes.append("The index was thinned to a budget, so text with small scores is missing.")
        return notes + self._unlisted_matches(scores)

    def _unlisted_matches(self, scores: Scores) -> list[str]:
        if (hidden := len(scores.matches) - self.top) <= 0:
            return []
        return [f"At least {hidden:,} more verbatim match(es) are not listed. Raise {arg('top')}."]


def _with_copies(index: Index, pairs: Scores) -> Iterator[tuple[Segment, np.ndarray]]:
    """The positions of the passages that these pairs lie in, and of the same in other documents."""
    passages: dict[int, set[int]] = defaultdict(set)
    documents: dict[str, set[int]] = defaultdict(set)
    for segment in index.segments:
        corpus, own = segment.corpus, pairs.within([segment])
        documents[corpus.fingerprint].update(own.documents.tolist())
        numbers = (own.offsets // passage_tokens(corpus)).tolist()
        for text, number in zip(corpus.hashes(own.documents).tolist(), numbers, strict=True):
            passages[text].add(number)
    for segment in index.segments:
        corpus, size = segment.corpus, passage_tokens(segment.corpus)
        copies = index.copies(corpus, np.array(list(passages), np.uint64)).tolist()
        every = np.array([*documents[corpus.fingerprint].union(copies)], int)
        spans = [
            (min(start + number * size, end), min(start + (number + 1) * size, end))
            for text, (start, end) in zip(
                corpus.hashes(every).tolist(), map(corpus.document_span, every), strict=True
            )
            for number in passages[text]
        ]
        found = PositionSet.of(*np.array(spans, int).reshape(-1, 2).T) & segment.part.positions
        if found.size:
            yield segment, found.at(np.arange(found.size))
