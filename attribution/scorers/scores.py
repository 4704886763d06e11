"""What a scorer may read, and what it finds: scored tokens of the indexed text."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from attribution.fields import Filter
from attribution.index.ngrams import Span
from attribution.index.search import Index, Segment

_ARRAYS = ("segments", "positions", "documents", "offsets", "columns", "values", "is_whole")
ENTRIES_PER_QUERY = 12_288
# In more text, more entries come close to the best. So the usual bound grows, up to a limit.
_GROWS_FROM, _GROWTH, _MOST_GROWTH = 1_000_000, 0.6, 6


def growth(index: Index) -> float:
    """How many times its least the usual bound is."""
    largest = max(entry["entries"] for entry in index.manifest["segments"])
    return min(max(1, (largest / _GROWS_FROM) ** _GROWTH), _MOST_GROWTH)


@dataclass(frozen=True)
class Scope:
    """What a query may read. `entries` is its bound in each segment; None is the usual one."""

    entries: float | None = None
    filter: Filter | None = None

    @property
    def is_exhaustive(self) -> bool:
        return self.entries == np.inf

    def scale(self, index: Index) -> float:
        """How many times the least usual bound it is."""
        return self.entries / ENTRIES_PER_QUERY if self.entries else growth(index)


@dataclass(frozen=True)
class Match:
    """`length` tokens from `position` in the corpus are those from `place` in the query."""

    segment: Segment
    document: int
    position: int
    place: int
    length: int

    @classmethod
    def all_of(cls, segment: Segment, spans: Iterable[Span]) -> list["Match"]:
        ordered = sorted(set(spans))
        positions = np.array([span.position for span in ordered], np.int64)
        documents = segment.corpus.locate(positions)[0].tolist() if ordered else []
        return [cls(segment, one, *span) for one, span in zip(documents, ordered, strict=True)]


@dataclass(frozen=True)
class Usage:
    """A query's profile, and the mixtures that predict the `tokens` from which it was made."""

    profile_K: np.ndarray
    tokens: np.ndarray
    ids_Tk: np.ndarray
    weights_Tk: np.ndarray


@dataclass(frozen=True)
class Scores:
    """A value for each of some pairs: a position in a segment, and the query's token in `columns`.

    `offsets` count tokens into `documents`. Where `is_whole`, the value is for the position's
    whole passage. `matches` are verbatim. `is_bounded` says that only some of the text that could
    score was read. The last two are from the `profile` method alone.
    """

    segments: np.ndarray
    positions: np.ndarray
    documents: np.ndarray
    offsets: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    is_whole: np.ndarray
    matches: list[Match] = field(default_factory=list)
    is_bounded: bool = False
    usage: Usage | None = None
    stands_out: bool | None = None

    @classmethod
    def of(
        cls, segment: Segment, positions: np.ndarray, columns: np.ndarray, values: np.ndarray
    ) -> "Scores":
        numbers, is_whole = np.full(len(positions), segment.number), np.zeros(len(positions), bool)
        return cls(numbers, positions, *segment.corpus.locate(positions), columns, values, is_whole)

    @classmethod
    def joined(cls, parts: list["Scores"], matches: list[Match], is_bounded: bool) -> "Scores":
        if len(parts) == 1:
            return replace(parts[0], matches=matches, is_bounded=is_bounded)
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts] or [np.empty(0, int)])
            for name in _ARRAYS
        }
        return cls(**arrays, matches=matches, is_bounded=is_bounded)

    def take(self, chosen: np.ndarray) -> "Scores":
        return replace(self, **{name: getattr(self, name)[chosen] for name in _ARRAYS})

    def within(self, segments: list[Segment]) -> "Scores":
        is_kept = np.isin(self.segments, [segment.number for segment in segments])
        return self if is_kept.all() else self.take(is_kept)
