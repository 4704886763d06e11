"""The text that a result shows: around which positions, and with which parts marked."""

from typing import Any

import numpy as np

from attribution.index.profiles import passage_tokens
from attribution.index.search import Segment
from attribution.results import Verbatim
from attribution.scorers.scores import Match, Scores
from prism.data.corpus import Corpus
from prism.data.shard import Document
from prism.inference.query import Query

_TOKENS_BEFORE = 16
_TOKENS_AFTER = 8
_LONGEST_WORD = 20
# A token is marked if it scores at least this share of its passage's best token.
_MARKED_SHARE = 0.1


def excerpt(
    corpus: Corpus, number: int, marked: np.ndarray, shown: np.ndarray | None = None
) -> tuple[Document, dict[str, Any]]:
    """A document, and the fields with which a result shows the text around these positions.

    More of it lies before them, since that is what predicted them. It has all that are `shown`.
    """
    document = corpus.document(number)
    spans = corpus.character_spans(number, document)
    first = corpus.document_span(number)[0]
    offsets = np.sort(marked) - first
    reach = [offsets[0] - _TOKENS_BEFORE, offsets[-1] + _TOKENS_AFTER]
    reach += [] if shown is None else list(shown - first)
    start = _word_start(document.text, int(spans[max(0, min(reach)), 0]))
    end = _word_end(document.text, int(spans[min(len(spans) - 1, max(reach)), 1]))
    return document, {
        "document": document.id,
        "title": document.title,
        "place": (corpus.fingerprint, number),
        "text": document.text[start:end],
        "start": start,
        "marks": _joined(spans[offsets] - start),
    }


def _joined(spans: np.ndarray) -> list[tuple[int, int]]:
    marks: list[tuple[int, int]] = []
    for first, last in spans.tolist():
        if marks and first <= marks[-1][1]:
            marks[-1] = (marks[-1][0], max(last, marks[-1][1]))
        else:
            marks.append((first, last))
    return marks


def parts_with_loss(segment: Segment, number: int, start: int, size: int) -> list[tuple[int, int]]:
    """The parts of an excerpt that had a loss in training."""
    if not segment.exposures:
        return []
    spans = segment.corpus.character_spans(number) - start
    offsets = np.flatnonzero((spans[:, 1] > 0) & (spans[:, 0] < size))
    positions = segment.corpus.document_span(number)[0] + offsets
    had_loss = np.any([job.had_loss(positions) for job in segment.exposures], axis=0)
    return _joined(spans[offsets[had_loss]].clip(0, size))


def _word_start(text: str, at: int) -> int:
    nearby = range(at, max(-1, at - _LONGEST_WORD), -1)
    return next(
        (i for i in nearby if i == 0 or text[i - 1].isspace() or text[i : i + 1].isspace()), at
    )


def _word_end(text: str, at: int) -> int:
    nearby = range(at, at + _LONGEST_WORD)
    return next((i for i in nearby if i >= len(text) or text[i].isspace()), at)


def each_span_first(matches: list[Match]) -> list[Match]:
    """The longest first, but every span of the query once before any comes again."""
    firsts: list[Match] = []
    repeats: list[Match] = []
    covered: set[int] = set()
    for match in sorted(matches, key=lambda one: (-one.length, not one.segment.part.trained)):
        places = set(range(match.place, match.place + match.length))
        (repeats if places <= covered else firsts).append(match)
        covered |= places
    return firsts + repeats


def marked_positions(
    segment: Segment, pairs: Scores, sign: float
) -> tuple[int, np.ndarray, np.ndarray | None]:
    """Of one passage: its best position, those to mark, and all of them if it scored as a whole.

    It is marked whole if no token scored by itself, and an answer also if its tokens scored little.
    """
    size = passage_tokens(segment.corpus)
    whole = None
    start = int(pairs.positions[0] - pairs.offsets[0] % size)
    by_offset = np.bincount(pairs.positions - start, sign * pairs.values * ~pairs.is_whole)
    if pairs.is_whole.any():
        end = segment.corpus.document_span(int(pairs.documents[0]))[1]
        whole = np.arange(start, min(start + size, end))
        whole = whole[segment.part.positions.contains(whole)]
        is_slight = by_offset.sum() < _MARKED_SHARE * sign * pairs.values.sum()
        if by_offset.max() <= 0 or (is_slight and segment.corpus.conversations):
            answers = whole[segment.corpus.in_answers(whole)]
            return int(pairs.positions[0]), answers if len(answers) else whole, whole
    marked = start + np.flatnonzero(by_offset >= _MARKED_SHARE * by_offset.max())
    return start + int(by_offset.argmax()), marked, whole


def verbatim_of(match: Match, query: Query) -> Verbatim:
    positions = match.position + np.arange(match.length)
    return Verbatim(
        tokens=match.length,
        completion_tokens=min(match.length, match.place + match.length - query.start),
        trained=match.segment.part.trained,
        **excerpt(match.segment.corpus, match.document, positions)[1],
    )
