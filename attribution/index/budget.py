"""Which entries an index keeps, when it may not keep all.

An entry's *worth* is its error times its token's typical score. The least worth goes first.
Memorised text has the least error, so evenly spaced *anchors* are kept whatever their worth.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from attribution.index.lists import errors_of, unpack_ids
from attribution.index.merging import summed
from prism.compute.ranks import Ranks
from prism.errors import PrismError, arg

# So a memorised sentence keeps two or three entries.
ANCHOR_SPACING = 8
_GRADES = 1 << 16


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as 500MB or 2GiB."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)(i?)b?", str(size).strip().lower())
    if not match:
        raise PrismError(f'{arg("budget")} is "{size}". Give a size such as 500MB, 1.5GB or 2GiB.')
    power = ["", *"kmgt"].index(match[2])
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def worth(entries: np.ndarray, weights_V: np.ndarray) -> np.ndarray:
    return errors_of(entries) * weights_V[unpack_ids(entries["id"])[0]]


@dataclass(frozen=True)
class Sieve:
    """Keeps the anchors, and the entries graded above `least_grade`."""

    weights_V: np.ndarray
    spacing: int
    least_grade: int

    @classmethod
    def keeping(
        cls, most: int, tokens: int, weights_V: np.ndarray, ranks: Ranks, blocks: Sequence[Path]
    ) -> "Sieve":
        """Anchors take at most half of the room."""
        sieve = cls(weights_V, max(ANCHOR_SPACING, math.ceil(2 * tokens / most)), -1)
        counts = summed(
            ranks, lambda some: np.bincount(sieve.grades(some), None, _GRADES + 1), blocks
        )
        too_many = np.count_nonzero(counts[::-1].cumsum() > most)
        return replace(sieve, least_grade=min(int(too_many), _GRADES) - 1)

    def grades(self, entries: np.ndarray) -> np.ndarray:
        """On a log scale, with the anchors above all. A little scatter splits large ties."""
        positions = unpack_ids(entries["id"])[1]
        falls = -np.log2(worth(entries, self.weights_V) / self.weights_V.max())
        grades = _GRADES - 1 - (2048 * falls).astype(np.int64) - positions % 29
        return np.where(positions % self.spacing == 0, _GRADES, grades.clip(0, _GRADES - 1))

    def kept(self, entries: np.ndarray) -> np.ndarray:
        return entries[self.grades(entries) > self.least_grade]
