"""What a method finds: scored training tokens, before they are totalled."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Hits:
    """Positions in one segment's corpus, scored for one token of the completion."""

    segment: int
    positions: np.ndarray
    scores: np.ndarray


@dataclass
class Findings:
    """`bounded` and `unmatched` hold places in the completion."""

    hits: list[Hits] = field(default_factory=list)
    bounded: set[int] = field(default_factory=set)
    unmatched: set[int] = field(default_factory=set)
