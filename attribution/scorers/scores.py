"""What a scorer may read, and what it finds: scored tokens of the indexed text."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from attribution.fields import Filter
from attribution.index.search import Index, Segment
from prism.limits import POSITIONS

# Under a second's work on one core. A query that has no more entries than this reads them all.
QUICK_ENTRIES = 1_000_000
# One that has more, and asks only for the best passages, finds them among far fewer.
ENTRIES_PER_QUERY = 24_576
_ENTRIES_PER_TOKEN = 384
# In more text, more entries come close to the best. So the usual bound grows, up to a limit.
_GROWS_FROM = 1_000_000
_GROWTH = 0.6
_MOST_GROWTH = 6
# A gain is slight below this many nats, or below this share of the base model's loss. An answer
# that was never taught gains about a tenth from the records' manner alone.
LEAST_GAIN = 1.0
_LEAST_TAUGHT = 0.15


def growth(index: Index) -> float:
    """How many times its least the usual bound is."""
    largest = max(entry["entries"] for entry in index.manifest["segments"])
    return min(max(1, (largest / _GROWS_FROM) ** _GROWTH), _MOST_GROWTH)


def distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For integers: a place of each distinct one, in rising order; and each one's number there."""
    if len(values) == 0 or (span := int(np.ptp(values)) + 1) > 4 * len(values):
        return np.unique(values, return_index=True, return_inverse=True)[1:]
    # They lie close together, so a table is several times faster than a sort.
    cells = values - values.min()
    places = np.full(span, -1)
    places[cells] = np.arange(len(values))
    is_there = places >= 0
    return places[is_there], (is_there.cumsum() - 1).take(cells)


@dataclass(frozen=True)
class Scope:
    """What a query may read. `entries` is its bound in each segment; None is the usual one.

    `for_totals` says that the scores will be summed by document or by field.
    """

    entries: float | None = None
    filter: Filter | None = None
    for_totals: bool = False

    @property
    def is_exhaustive(self) -> bool:
        return self.entries == np.inf

    def limit(self, index: Index, length: int, is_quick: bool) -> float:
        """The entries for a query of `length` tokens. `is_quick` says that all are few enough."""
        few = int(growth(index) * max(ENTRIES_PER_QUERY, _ENTRIES_PER_TOKEN * length))
        return self.entries or (max(few, QUICK_ENTRIES) if is_quick or self.for_totals else few)

    def keeps(self, segment: Segment, positions: np.ndarray) -> np.ndarray:
        """Only a token that had a loss can have taught the model anything."""
        kept = segment.losses(positions) > 0
        return kept & self.filter(segment, positions) if self.filter else kept


@dataclass(frozen=True)
class Match:
    """`length` tokens from `position` in the corpus are those from `place` in the query."""

    segment: Segment
    document: int
    position: int
    place: int
    length: int


@dataclass(frozen=True)
class Usage:
    """A query's profile, and the mixtures that predict the `tokens` from which it was made.

    `texts` are those tokens, as they are shown.
    """

    profile_K: np.ndarray
    tokens: np.ndarray
    texts: list[str]
    ids_Tk: np.ndarray
    weights_Tk: np.ndarray


@dataclass(frozen=True)
class Gain:
    """The log-probabilities of a query's tokens under the model and under its base.

    `is_base_answer` says that each is the base's likeliest. `against` is the other completion's.
    `known_at` has the positions in the records where the base knew a token that it did not know
    here.
    """

    logs_T: np.ndarray
    base_logs_T: np.ndarray
    is_base_answer: bool
    against: "Gain | None" = None
    known_at: np.ndarray = field(default_factory=lambda: np.empty(0, int))

    @property
    def by_token(self) -> np.ndarray:
        return self.logs_T - self.base_logs_T

    @property
    def nats(self) -> float:
        return float(self.by_token.sum()) - (self.against.nats if self.against else 0)

    @property
    def is_slight(self) -> bool:
        return self.nats < max(LEAST_GAIN, -_LEAST_TAUGHT * float(self.base_logs_T.sum()))

    def rather_than(self, other: "Gain") -> "Gain":
        return replace(self, is_base_answer=False, against=other)


@dataclass(frozen=True)
class Scores:
    """A value for each of some pairs: a position in a segment, and the query's token in `columns`.

    `offsets` count tokens into `documents`. `counts` is above 1 for a pair that was drawn to stand
    for so many that were not read, and 0 for one that was read later to complete its passage.
    Where `is_whole`, the value is for the position's whole passage. `matches` are verbatim.
    `is_bounded` says that only some of the text that could score was read. `usage` is what the
    method links sources by: the `profile`'s `Usage`, or a ledger's `Account`. `stands_out` is from
    `profile` and `change`, and `gain` needs a base model.
    """

    segments: np.ndarray
    positions: np.ndarray
    documents: np.ndarray
    offsets: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    counts: np.ndarray
    is_whole: np.ndarray
    matches: list[Match] = field(default_factory=list)
    is_bounded: bool = False
    usage: Any = None
    stands_out: bool | None = None
    gain: Gain | None = None

    @classmethod
    def of(
        cls, segment: Segment, positions: np.ndarray, columns: np.ndarray, values: np.ndarray
    ) -> "Scores":
        size = len(positions)
        places = np.full(size, segment.number), positions, *segment.corpus.locate(positions)
        return cls(*places, columns, values, np.ones(size), np.zeros(size, bool))

    @classmethod
    def joined(cls, parts: list["Scores"], is_bounded: bool) -> "Scores":
        parts = [part for part in parts if len(part.values)] or parts[:1]
        if len(parts) == 1:
            return replace(parts[0], is_bounded=is_bounded)
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts] or [np.empty(0, int)])
            for name in _ARRAYS
        }
        return cls(**arrays, is_bounded=is_bounded)

    @property
    def weighted(self) -> np.ndarray:
        """The values whose sums are unbiased."""
        return self.values * self.counts

    def for_each(self, columns_P: np.ndarray, factors_PN: np.ndarray) -> "Scores":
        """These pairs once under each column, with their values times that row of factors."""
        count = len(columns_P)
        tiled: dict[str, Any] = {
            name: np.tile(getattr(self, name), count)
            for name in _ARRAYS
            if name not in ("columns", "values")
        }
        values = (factors_PN * self.values).ravel()
        return replace(self, columns=columns_P.repeat(len(self.values)), values=values, **tiled)

    def with_more(self, more: "Scores") -> "Scores":
        """And those pairs of one segment that it lacks."""

        def keys(pairs: Scores) -> np.ndarray:
            return (2 * pairs.columns + pairs.is_whole) * POSITIONS + pairs.positions

        known = keys(self)[np.isin(self.segments, more.segments[:1])]
        both = Scores.joined([self, more.take(~np.isin(keys(more), known))], self.is_bounded)
        return replace(self, **{name: getattr(both, name) for name in _ARRAYS})

    def take(self, chosen: np.ndarray) -> "Scores":
        chosen = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        return replace(self, **{name: getattr(self, name)[chosen] for name in _ARRAYS})

    def within(self, segments: list[Segment]) -> "Scores":
        is_kept = np.zeros(len(self.segments), bool)
        for segment in segments:
            is_kept |= self.segments == segment.number
        return self if is_kept.all() else self.take(is_kept)


_ARRAYS = [one.name for one in fields(Scores) if one.type is np.ndarray]
