"""A corpus cut into sequences of the model's context, and sets of positions in it.

Training and indexing read the same sequences.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from prism.data.corpus import Corpus, Span

NO_SEQUENCE = -1
_ENTRY = ("spans", "context", "by_document", "start_token")
# A corpus can have tens of millions of intervals. This many keep a temporary array to 2 MB.
_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class PositionSet:
    """Disjoint [start, end) intervals: `edges` is start, end, start, ..., strictly increasing."""

    edges: np.ndarray

    @classmethod
    def of(cls, starts: ArrayLike = (), ends: ArrayLike = ()) -> "PositionSet":
        """The union of any intervals, in any order."""
        starts, ends = np.sort(np.asarray(starts, np.int64)), np.sort(np.asarray(ends, np.int64))
        points = np.union1d(starts, ends)
        inside = np.searchsorted(starts, points, "right") > np.searchsorted(ends, points, "right")
        return cls._where(points, inside)

    @classmethod
    def _where(cls, points: np.ndarray, inside: np.ndarray) -> "PositionSet":
        return cls(points[np.diff(inside, prepend=False)])

    @property
    def starts(self) -> np.ndarray:
        return self.edges[0::2]

    @property
    def ends(self) -> np.ndarray:
        return self.edges[1::2]

    @cached_property
    def size(self) -> int:
        return sum(int(np.diff(edges)[::2].sum()) for edges in self._in_parts())

    def contains(self, positions: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges, positions, "right") % 2 == 1

    def touches(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Whether each of these non-empty intervals shares a position with the set."""
        crosses = np.searchsorted(self.edges, starts, "right") < np.searchsorted(self.edges, ends)
        return crosses | self.contains(starts)

    def at(self, ranks: np.ndarray) -> np.ndarray:
        """The set's positions with these ranks, counted from 0."""
        found = np.empty(np.shape(ranks), np.int64)
        before = 0
        for edges in self._in_parts():
            totals = before + np.diff(edges)[::2].cumsum()
            mine = (before <= ranks) & (ranks < totals[-1])
            which = np.searchsorted(totals, ranks[mine], "right")
            found[mine] = edges[1::2][which] - (totals[which] - ranks[mine])
            before = totals[-1]
        if ((ranks < 0) | (ranks >= before)).any():
            raise IndexError("a rank is outside the set")
        return found

    def _in_parts(self) -> Iterator[np.ndarray]:
        """Its edges, so that no temporary is as large as they are."""
        return (
            self.edges[at : at + 2 * _AT_ONCE] for at in range(0, len(self.edges), 2 * _AT_ONCE)
        )

    def count_before(self, positions: np.ndarray) -> np.ndarray:
        """How many of the set's positions lie before each of these."""
        whole = np.searchsorted(self.ends, positions, "right")
        sizes = np.concatenate([[0], (self.ends - self.starts).cumsum()])
        starts = np.append(self.starts, np.iinfo(np.int64).max)
        return sizes[whole] + (positions - starts[whole]).clip(min=0)

    def within(self, start: int, end: int) -> "PositionSet":
        first, last = np.searchsorted(self.edges, [start, end], "right")
        nearby = self.edges[first - first % 2 : last + last % 2]
        return PositionSet(nearby) & PositionSet.of([start], [end])

    def __or__(self, other: "PositionSet") -> "PositionSet":
        if self._encloses(other) or other._encloses(self):
            return self if self._encloses(other) else other
        points = np.union1d(self.edges, other.edges)
        return self._where(points, self.contains(points) | other.contains(points))

    def __and__(self, other: "PositionSet") -> "PositionSet":
        if self._encloses(other) or other._encloses(self):
            return other if self._encloses(other) else self
        points = np.union1d(self.edges, other.edges)
        return self._where(points, self.contains(points) & other.contains(points))

    def __sub__(self, other: "PositionSet") -> "PositionSet":
        if not len(other.edges):
            return self
        points = np.union1d(self.edges, other.edges)
        return self._where(points, self.contains(points) & ~other.contains(points))

    def _encloses(self, other: "PositionSet") -> bool:
        """In one interval. That spares a sort of the millions that part of an epoch leaves."""
        if not len(other.edges):
            return True
        first, last = self.edges.searchsorted([other.edges[0], other.edges[-1] - 1], "right")
        return bool(first == last and first % 2)


@dataclass(frozen=True)
class Batch:
    """Sequences x their length. `targets` holds the token at `positions`; `inputs` the one before.

    Where `counted` is false, a short sequence is padded on the right.
    """

    inputs: np.ndarray
    targets: np.ndarray
    positions: np.ndarray
    counted: np.ndarray


class Sequences:
    """Each span is cut into sequences from its start. The last may be short: no text is dropped.

    With `by_document`, each document is cut by itself, so that none attends to its neighbour.
    With `start_token`, a sequence starts from the separator as a query does, and not from the
    token before it. A conversation starts from its own first token.
    """

    def __init__(
        self,
        corpus: Corpus,
        spans: Sequence[Span],
        context: int,
        by_document: bool = False,
        start_token: bool = False,
    ) -> None:
        self.corpus = corpus
        self.context = context
        self.by_document = by_document
        self.start_token = start_token
        self.spans = [(int(start), int(end)) for start, end in spans]
        given = np.array(self.spans, np.int64).reshape(-1, 2).T
        self._starts, self._ends = given
        if by_document:
            starts, ends, _ = corpus.predicted
            inside = PositionSet.of(*given).contains(starts)
            self._starts = starts[inside]
            self._ends = ends[inside]
        counts = -((self._starts - self._ends) // context)
        self._firsts = np.concatenate([[0], counts.cumsum()])
        self.counts_by_span = counts
        if by_document:
            self.counts_by_span = np.diff(self._firsts[self._starts.searchsorted(given)], axis=0)[0]

    @classmethod
    def from_entry(cls, corpus: Corpus, entry: dict[str, Any]) -> "Sequences":
        return cls(corpus, **{name: entry[name] for name in _ENTRY})

    def entry(self) -> dict[str, Any]:
        """For a manifest."""
        return {name: getattr(self, name) for name in _ENTRY}

    def but(self, **changes: Any) -> "Sequences":
        return Sequences.from_entry(self.corpus, self.entry() | changes)

    @property
    def usual_length(self) -> int:
        if not self.by_document:
            return self.context
        return max(1, int((self._ends - self._starts).sum()) // max(1, len(self)))

    def positions(self) -> PositionSet:
        return PositionSet.of(self._starts, self._ends)

    def marked(self, marks: np.ndarray) -> PositionSet:
        """The positions of the sequences whose mark is not 0, found a few at a time."""

        def turns() -> Iterator[np.ndarray]:
            for start in range(0, len(marks) + 1, _AT_ONCE):
                before = start > 0 and bool(marks[start - 1])
                some = np.append(marks[start : start + _AT_ONCE] != 0, False)[:_AT_ONCE]
                yield start + np.flatnonzero(np.diff(some, prepend=before))

        edges = np.empty(sum(map(len, turns())), np.int64)
        done = 0
        for numbers in turns():
            part = edges[done : done + len(numbers)]
            opening = done % 2
            part[opening::2] = self.bounds(numbers[opening::2])[0]
            part[1 - opening :: 2] = self.bounds(numbers[1 - opening :: 2] - 1)[1]
            done += len(numbers)
        return PositionSet(edges) & self.positions()

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def bounds(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The [start, end) of the positions that each sequence predicts.

        `NO_SEQUENCE` predicts none.
        """
        span = np.searchsorted(self._firsts, numbers.clip(min=0), "right") - 1
        starts = self._starts[span] + (numbers.clip(min=0) - self._firsts[span]) * self.context
        ends = np.minimum(starts + self.context, self._ends[span])
        return starts, np.where(numbers == NO_SEQUENCE, starts, ends)

    def token_count(self, numbers: np.ndarray) -> int:
        starts, ends = self.bounds(numbers)
        return int((ends - starts).sum())

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sequence that predicts each position, and the column in it."""
        span = np.searchsorted(self._ends, positions, "right")
        numbers, columns = np.divmod(positions - self._starts[span], self.context)
        return self._firsts[span] + numbers, columns

    def read(self, numbers: np.ndarray) -> Batch:
        starts, ends = self.bounds(numbers)
        width = int((ends - starts).max(initial=1)) if self.by_document else self.context
        positions = starts[:, None] + np.arange(-1, width)
        present = (positions >= 0) & (positions < ends[:, None])
        tokens = np.full(positions.shape, self.corpus.tokenizer.separator, np.int64)
        tokens[present] = self.corpus.tokens(positions[present])
        if self.start_token:
            firsts = self._starts[self._ends.searchsorted(starts, "right")]
            tokens[(starts > firsts) | (not self.by_document), 0] = self.corpus.tokenizer.separator
        return Batch(tokens[:, :-1], tokens[:, 1:], positions[:, 1:], present[:, 1:])
