"""What a scorer may read, and what it finds: scored tokens of the indexed text."""

from dataclasses import dataclass, field, replace

import numpy as np

from attribution.fields import Filter
from attribution.index.search import Segment

_ARRAYS = ("segments", "positions", "documents", "offsets", "columns", "values")


@dataclass(frozen=True)
class Scope:
    """What a query may read. `entries` is its bound in each segment; None is the usual one."""

    entries: float | None = None
    filter: Filter | None = None

    @property
    def is_exhaustive(self) -> bool:
        return self.entries == np.inf


@dataclass(frozen=True)
class Match:
    """`length` tokens from `position` in the corpus are those from `place` in the query."""

    segment: Segment
    document: int
    position: int
    place: int
    length: int


@dataclass(frozen=True)
class Scores:
    """A value for each of some pairs: a position in a segment, and the query's token in `columns`.

    `offsets` count tokens into `documents`. `matches` are verbatim. `is_bounded` says that only
    some of the text that could score was read.
    """

    segments: np.ndarray
    positions: np.ndarray
    documents: np.ndarray
    offsets: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    matches: list[Match] = field(default_factory=list)
    is_bounded: bool = False

    @classmethod
    def of(
        cls, segment: Segment, positions: np.ndarray, columns: np.ndarray, values: np.ndarray
    ) -> "Scores":
        numbers = np.full(len(positions), segment.number)
        return cls(numbers, positions, *segment.corpus.locate(positions), columns, values)

    @classmethod
    def joined(cls, parts: list["Scores"], matches: list[Match], is_bounded: bool) -> "Scores":
        if len(parts) == 1:
            return replace(parts[0], matches=matches, is_bounded=is_bounded)
        arrays = {
            name: np.concatenate([getattr(part, name) for part in parts] or [np.empty(0, int)])
            for name in _ARRAYS
        }
        return cls(**arrays, matches=matches, is_bounded=is_bounded)

    def take(self, chosen: np.ndarray) -> "Scores":
        return replace(self, **{name: getattr(self, name)[chosen] for name in _ARRAYS})

    def within(self, segments: list[Segment]) -> "Scores":
        is_kept = np.isin(self.segments, [segment.number for segment in segments])
        return self if is_kept.all() else self.take(is_kept)
