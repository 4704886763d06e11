"""Stretches of a document's own text, with the matching tokens marked."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from attribution.fields import Field
from attribution.results import Source
from attribution.scorers.scores import Hits, Match
from prism.data.corpus import Corpus, Document
from prism.run import Exposure

PASSAGE_TOKENS = 48
_TOKENS_BEFORE = 16
_TOKENS_AFTER = 8
_LONGEST_WORD = 20
# A token is marked if it scores at least this share of its passage's best token.
_MARKED_SHARE = 0.1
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
    """The passages of one corpus that have hits. Passage i has those from `edges[i]` on."""

    def __init__(self, parts: list[Hits]) -> None:
        self.hits = hits = Hits.joined(parts)
        self.corpus = hits.segment.corpus
        numbers = hits.offsets // PASSAGE_TOKENS
        starts = hits.positions - hits.offsets + numbers * PASSAGE_TOKENS
        self.edges = np.flatnonzero(np.concatenate([[True], starts[1:] != starts[:-1], [True]]))
        firsts = self.edges[:-1]
        self.starts, self.numbers, self.documents = (
            column.take(firsts) for column in (starts, numbers, hits.documents)
        )
        self.scores = np.add.reduceat(hits.scores, firsts, dtype=np.float64)

    def by_token(self, chosen: np.ndarray, columns: int) -> np.ndarray:
        ends = self.edges[chosen + 1]
        lengths = ends - self.edges[chosen]
        within = (ends - lengths.cumsum()).repeat(lengths) + np.arange(lengths.sum())
        return np.bincount(self.hits.columns[within], self.hits.scores[within], columns)

    def by_position(self, passage: int) -> np.ndarray:
        part = slice(*self.edges[passage : passage + 2])
        return np.bincount(self.hits.positions[part] - self.starts[passage], self.hits.scores[part])

    def touches(self, chosen: np.ndarray, match: Match) -> bool:
        documents = self.documents[chosen] == match.document
        starts = self.starts[chosen] - match.position
        return bool((documents & (starts > -PASSAGE_TOKENS) & (starts < match.length)).any())


class Totals:
    """Of hits that are all sources or all evidence. `keys` and `scores` are by group."""

    def __init__(self, hits: list[Hits], grouping: Grouping, columns: int) -> None:
        by_corpus = defaultdict(list)
        for some in hits:
            if len(some.scores):
                by_corpus[some.segment.corpus].append(some)
        self._parts = list(map(_Passages, by_corpus.values()))
        self._grouping, self._columns = grouping, columns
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

    def sources(
        self, sign: int, top: int, exposures: list[Exposure], matches: list[Match]
    ) -> list[Source]:
        total = sign * float(np.maximum(sign * self.scores, 0).sum())
        return [self._source(group, total, exposures, matches) for group in self.best(sign, top)]

    def _source(
        self, group: int, total: float, exposures: list[Exposure], matches: list[Match]
    ) -> Source:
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
            best.hits.segment.part.trained,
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
            by_token=np.sum(
                [p.by_token(chosen, self._columns) for p, chosen in members], 0
            ).tolist(),
            copies=[
                part.corpus.document(other).id
                for part, chosen in ([] if field else members)
                for other in dict.fromkeys(part.documents[chosen].tolist())
                if (part, other) != (best, number)
            ],
            verbatim_tokens=max(
                (
                    match.length
                    for match in matches
                    for part, chosen in members
                    if (match.segment.corpus, match.segment.part.trained) == (part.corpus, trained)
                    and part.touches(chosen, match)
                ),
                default=0,
            ),
            place=(corpus.fingerprint, number),
        )
