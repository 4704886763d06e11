"""What a method finds: scored tokens of the indexed text, before they are totalled."""

from dataclasses import dataclass, fields

import numpy as np

from attribution.index.search import Segment


@dataclass(frozen=True)
class Hits:
    """Positions in one segment, in order. Each is scored for the asked token in its `columns`."""

    segment: Segment
    positions: np.ndarray
    documents: np.ndarray
    offsets: np.ndarray
    columns: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(
        cls, segment: Segment, positions: np.ndarray, columns: np.ndarray, scores: np.ndarray
    ) -> "Hits":
        order = positions.argsort(kind="stable")
        documents, offsets = segment.corpus.locate(positions[order])
        return cls(segment, positions[order], documents, offsets, columns[order], scores[order])

    @classmethod
    def joined(cls, parts: list["Hits"]) -> "Hits":
        """Of segments that have one corpus. The first stands for them all."""
        if len(parts) == 1:
            return parts[0]
        order = np.concatenate([part.positions for part in parts]).argsort(kind="stable")
        columns = ([getattr(part, field.name) for part in parts] for field in fields(cls)[1:])
        return cls(parts[0].segment, *(np.concatenate(column)[order] for column in columns))


@dataclass(frozen=True)
class Match:
    """`length` tokens from `position` in the corpus are those from `place` in the question."""

    segment: Segment
    document: int
    position: int
    place: int
    length: int


@dataclass(frozen=True)
class Findings:
    """`is_bounded` says that only some of the text that could score was read."""

    hits: list[Hits]
    matches: list[Match]
    is_bounded: bool
