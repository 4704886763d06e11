"""From a query's scores to its result: totals by passage, document or field, with their text.

Documents with the same text are one group: their scores are that text's.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from attribution.fields import Field
from attribution.index.search import Index, Segment
from attribution.results import Attribution, Source, TokenScore, Verbatim
from attribution.scorers import MEANINGS
from attribution.scorers.scores import Match, Scores
from prism.data.corpus import Corpus, Document
from prism.errors import arg
from prism.explain import contributions
from prism.query import Query
from prism.run import Exposure
from prism.terminal import quoted

PASSAGE_TOKENS = 48
_TOKENS_BEFORE = 16
_TOKENS_AFTER = 8
_LONGEST_WORD = 20
# A token is marked if it scores at least this share of its passage's best token.
_MARKED_SHARE = 0.1
_TOKENS_NAMED = 12
EDITED = (
    "The edit changes the query alone: the completion, if it is the model's, and the "
    "probabilities in its scores. The index and the residual are the unedited model's."
)
_ODD = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Excerpt:
    """`text` is the document's text from character `start`; `marks` are [start, end) in `text`."""

    document: Document
    text: str
    start: int
    marks: list[tuple[int, int]]


def excerpt(corpus: Corpus, number: int, marked: np.ndarray) -> Excerpt:
    """The text around these positions: more of it before, since that is what predicted them."""
    document = corpus.document(number)
    text, spans = document.text, corpus.character_spans(number, document)
    offsets = np.sort(marked) - corpus.document_span(number)[0]
    start = int(spans[max(0, offsets[0] - _TOKENS_BEFORE), 0])
    end = int(spans[min(len(spans) - 1, offsets[-1] + _TOKENS_AFTER), 1])
    start, end = _word_start(text, start), _word_end(text, end)
    marks: list[tuple[int, int]] = []
    for first, last in (spans[offsets] - start).tolist():
        if marks and first <= marks[-1][1]:
            marks[-1] = (marks[-1][0], max(last, marks[-1][1]))
        else:
            marks.append((first, last))
    return Excerpt(document, text[start:end], start, marks)


def _word_start(text: str, at: int) -> int:
    nearby = range(at, max(-1, at - _LONGEST_WORD), -1)
    return next(
        (i for i in nearby if i == 0 or text[i - 1].isspace() or text[i : i + 1].isspace()), at
    )


def _word_end(text: str, at: int) -> int:
    nearby = range(at, at + _LONGEST_WORD)
    return next((i for i in nearby if i >= len(text) or text[i].isspace()), at)


@dataclass(frozen=True)
class Grouping:
    """`by` is "passage", "document", or the name of `field`."""

    by: str
    field: Field | None

    def keys(self, corpus: Corpus, documents: np.ndarray, passages: np.ndarray) -> np.ndarray:
        if self.field:
            return self.field.numbers(corpus, documents).astype(np.uint64)
        hashes = corpus.hashes(documents)
        return hashes + passages.astype(np.uint64) * _ODD if self.by == "passage" else hashes


class _Passages:
    """The passages of one corpus that have scores. Passage i has those from `edges[i]` on."""

    def __init__(self, corpus: Corpus, pairs: Scores) -> None:
        if (pairs.positions[1:] < pairs.positions[:-1]).any():
            pairs = pairs.take(pairs.positions.argsort(kind="stable"))
        self.corpus, self.pairs = corpus, pairs
        numbers = pairs.offsets // PASSAGE_TOKENS
        starts = pairs.positions - pairs.offsets + numbers * PASSAGE_TOKENS
        self.edges = np.flatnonzero(np.concatenate([[True], starts[1:] != starts[:-1], [True]]))
        firsts = self.edges[:-1]
        self.starts, self.numbers, self.documents = (
            column.take(firsts) for column in (starts, numbers, pairs.documents)
        )
        self.scores = np.add.reduceat(pairs.values, firsts, dtype=np.float64)

    def by_token(self, chosen: np.ndarray, columns: int) -> np.ndarray:
        ends = self.edges[chosen + 1]
        lengths = ends - self.edges[chosen]
        within = (ends - lengths.cumsum()).repeat(lengths) + np.arange(lengths.sum())
        return np.bincount(self.pairs.columns[within], self.pairs.values[within], columns)

    def by_position(self, passage: int) -> np.ndarray:
        part = slice(*self.edges[passage : passage + 2])
        return np.bincount(
            self.pairs.positions[part] - self.starts[passage], self.pairs.values[part]
        )

    def touches(self, chosen: np.ndarray, match: Match) -> bool:
        documents = self.documents[chosen] == match.document
        starts = self.starts[chosen] - match.position
        return bool((documents & (starts > -PASSAGE_TOKENS) & (starts < match.length)).any())


class Totals:
    """Of the segments that are sources, or of those that are evidence.

    `keys` and `scores` are by group.
    """

    def __init__(self, index: Index, scores: Scores, trained: bool, grouping: Grouping) -> None:
        by_corpus: dict[Corpus, list[Segment]] = defaultdict(list)
        for segment in index.segments:
            if segment.part.trained == trained:
                by_corpus[segment.corpus].append(segment)
        found = ((corpus, scores.within(segments)) for corpus, segments in by_corpus.items())
        self._parts = [_Passages(corpus, pairs) for corpus, pairs in found if len(pairs.values)]
        self._grouping, self._trained, self._matches = grouping, trained, scores.matches
        self.keys: np.ndarray = np.empty(0, np.uint64)
        self.scores: np.ndarray = np.empty(0)
        if self._parts:
            keys = [
                grouping.keys(part.corpus, part.documents, part.numbers) for part in self._parts
            ]
            self.keys, groups = np.unique(np.concatenate(keys), return_inverse=True)
            self.scores = np.bincount(groups, np.concatenate([part.scores for part in self._parts]))
            self._groups = np.split(groups, np.cumsum(list(map(len, keys)))[:-1])

    def best(self, sign: int, top: int) -> np.ndarray:
        """The groups that score most, for or against."""
        scores = sign * self.scores
        least = np.partition(scores, -top)[-top] if len(scores) > top else 0
        groups = np.flatnonzero(scores >= least if least > 0 else scores > 0)
        return groups[np.argsort(-scores[groups], kind="stable")[:top]]

    def sources(self, sign: int, top: int, exposures: list[Exposure], columns: int) -> list[Source]:
        total = sign * float(np.maximum(sign * self.scores, 0).sum())
        return [self._source(group, total, exposures, columns) for group in self.best(sign, top)]

    def _source(self, group: int, total: float, exposures: list[Exposure], columns: int) -> Source:
        score, sign, field = float(self.scores[group]), np.sign(total), self._grouping.field
        members = [
            (part, chosen)
            for part, groups in zip(self._parts, self._groups, strict=True)
            if len(chosen := (groups == group).nonzero()[0])
        ]
        leaders = [
            (part, chosen[(sign * part.scores[chosen]).argmax()]) for part, chosen in members
        ]
        best, passage = max(leaders, key=lambda leader: sign * leader[0].scores[leader[1]])
        corpus, number, trained = (
            best.corpus,
            int(best.documents[passage]),
            self._trained,
        )
        scores = sign * best.by_position(passage)
        marked = best.starts[passage] + (scores >= _MARKED_SHARE * scores.max()).nonzero()[0]
        strongest = best.starts[passage] + scores.argmax(keepdims=True)
        shown = excerpt(corpus, number, marked)
        document = shown.document
        name = document.id + f"#{best.numbers[passage]}" * (self._grouping.by == "passage")
        return Source(
            id=field.values[int(self.keys[group])] if field else name,
            score=score,
            share=score / total,
            text=shown.text,
            marks=shown.marks,
            start=shown.start,
            document=document.id,
            title=document.title,
            origin=document.origin,
            metadata=document.metadata,
            trained=trained,
            times_trained=sum(
                int(exposure.times_at(strongest)[0])
                for exposure in exposures
                if trained and exposure.corpus.fingerprint == corpus.fingerprint
            ),
            by_token=np.sum([p.by_token(chosen, columns) for p, chosen in members], 0).tolist(),
            copies=[
                part.corpus.document(other).id
                for part, chosen in ([] if field else members)
                for other in dict.fromkeys(part.documents[chosen].tolist())
                if (part, other) != (best, number)
            ],
            verbatim_tokens=max(
                (
                    match.length
                    for match in self._matches
                    for part, chosen in members
                    if (match.segment.corpus, match.segment.part.trained) == (part.corpus, trained)
                    and part.touches(chosen, match)
                ),
                default=0,
            ),
            place=(corpus.fingerprint, number),
        )


@dataclass(frozen=True)
class Aggregator:
    index: Index
    exposures: list[Exposure]
    method: str
    grouping: Grouping
    top: int
    is_filtered: bool = False

    def totals(self, scores: Scores) -> list[Totals]:
        """Of the sources, and of the evidence."""
        return [Totals(self.index, scores, trained, self.grouping) for trained in (True, False)]

    def result(
        self, query: Query, scores: Scores, totals: list[Totals] | None = None
    ) -> Attribution:
        tokens, residual_share = self._tokens(query, scores)
        sources, opposing, evidence, opposing_evidence = (
            kind.sources(sign, self.top, self.exposures, len(tokens))
            for kind in totals or self.totals(scores)
            for sign in (1, -1)
        )
        longest = sorted(
            scores.matches, key=lambda one: (-one.length, not one.segment.part.trained)
        )
        return Attribution(
            method=self.method,
            by=self.grouping.by,
            id=query.id,
            prompt=query.prompt,
            completion=query.completion,
            against=query.against.completion if query.against else None,
            sources=sources,
            opposing=opposing,
            evidence=evidence,
            opposing_evidence=opposing_evidence,
            verbatim=[_verbatim(match, query) for match in longest[: self.top]],
            tokens=tokens,
            residual_share=residual_share,
            indexed_share=self.index.indexed_share,
            bounded=scores.is_bounded,
            meaning=MEANINGS[self.method],
            notes=query.notes + self._notes(query, scores, tokens, bool(sources or evidence)),
        )

    def _tokens(self, query: Query, scores: Scores) -> tuple[list[TokenScore], float]:
        index, label = self.index, self.index.tokenizer.label
        targets, pairs = (
            np.concatenate([side.targets for side in query.sides]),
            scores.within(index.basis),
        )
        parts = [contributions(index.bank, index.readout, side) for side in query.sides]
        residuals = np.abs(np.concatenate([part[2].cpu() for part in parts]))
        wholes = residuals + np.abs(np.concatenate([part[1].sum(-1).cpu() for part in parts]))
        columns = (
            targets,
            np.arange(len(targets)) >= len(query.places),
            np.concatenate([side.prediction[0] for side in query.sides]),
            residuals / wholes.clip(min=1e-12),
            np.bincount(pairs.columns, np.maximum(pairs.values, 0), len(targets)).astype(float),
            np.bincount(pairs.columns, np.minimum(pairs.values, 0), len(targets)).astype(float),
            np.sum([segment.entries_V[targets] for segment in index.basis], axis=0),
        )
        tokens = [
            TokenScore(
                token=label(token),
                token_id=token,
                against=against,
                probability=probability,
                residual_share=share,
                support=raised,
                opposition=lowered,
                occurrences=count,
            )
            for token, against, probability, share, raised, lowered, count in zip(
                *(column.tolist() for column in columns), strict=True
            )
        ]
        return tokens, float(residuals.sum() / max(wholes.sum(), 1e-12))

    def _notes(
        self, query: Query, scores: Scores, tokens: list[TokenScore], has_support: bool
    ) -> list[str]:
        index, notes = self.index, []
        lacking = (t for t in tokens if not any(s.counts_V[t.token_id] for s in index.basis))
        if absent := list(dict.fromkeys(token.token for token in lacking)):
            named = ", ".join(map(quoted, absent[:_TOKENS_NAMED]))
            more = " and others" * (len(absent) > _TOKENS_NAMED)
            text = "training text" if index.has_sources else "text"
            notes.append(f"The indexed {text} never has {named}{more} as the next token.")
        if not has_support:
            text = "text that passes the filter" if self.is_filtered else "text"
            notes.append(f"The indexed {text} holds no evidence for this completion.")
        if scores.is_bounded:
            notes.append(
                "Only the nearest part of the index was read, so totals are understated, most of "
                f"all for frequent tokens. {arg('exhaustive')} reads all."
            )
        if query.readout.editor:
            notes.append(EDITED)
        if index.is_thinned:
            notes.append("The index was thinned to a budget, so text with small scores is missing.")
        if (hidden := len(scores.matches) - self.top) > 0:
            notes.append(f"{hidden:,} more verbatim match(es) are not listed. Raise {arg('top')}.")
        return notes


def _verbatim(match: Match, query: Query) -> Verbatim:
    corpus = match.segment.corpus
    positions = match.position + np.arange(match.length)
    shown = excerpt(corpus, match.document, positions)
    return Verbatim(
        tokens=match.length,
        completion_tokens=min(match.length, match.place + match.length - query.start),
        text=shown.text,
        marks=shown.marks,
        start=shown.start,
        document=shown.document.id,
        title=shown.document.title,
        trained=match.segment.part.trained,
        place=(corpus.fingerprint, match.document),
    )
