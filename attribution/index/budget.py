"""Which entries to keep when an index must stay within a size.

An entry's *worth* is its error times its token's typical score. The least worth goes first.
Memorised text has the least error, so evenly spaced *anchors* are kept whatever their worth: a
long verbatim match always has some.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from attribution.index import entry_ids
from attribution.index.codebook import Codebook
from attribution.index.merging import codes_of
from prism.errors import PrismError

ANCHOR_SPACING = 8
_GRADES = 1 << 16
_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as 500MB or 2GiB."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)(i?)b?", str(size).strip().lower())
    if not match:
        raise PrismError(f'--budget is "{size}". Give a size such as 500MB, 1.5GB or 2GiB.')
    scale = 1024 ** list(_UNITS).index(match[2]) if match[3] else _UNITS[match[2]]
    return int(float(match[1]) * scale)


def worth(entries: np.ndarray, weights_V: np.ndarray) -> np.ndarray:
    return Codebook.errors(codes_of(entries)) * weights_V[entry_ids.unpack(entries["id"])[0]]


@dataclass(frozen=True)
class Sieve:
    """Keeps the anchors, and the entries graded above `least_grade`."""

    weights_V: np.ndarray
    spacing: int
    least_grade: int

    @classmethod
    def keeping(
        cls, most: int, tokens: int, weights_V: np.ndarray, blocks: Iterator[np.ndarray]
    ) -> "Sieve":
        """Anchors take at most half of the room."""
        everything = cls(weights_V, max(ANCHOR_SPACING, math.ceil(2 * tokens / most)), -1)
        counts = np.zeros(_GRADES + 1, np.int64)
        for entries in blocks:
            counts += np.bincount(everything.grades(entries), minlength=_GRADES + 1)
        too_many = np.flatnonzero(counts[::-1].cumsum()[::-1] > most)
        least = min(int(too_many[-1]) if len(too_many) else -1, _GRADES - 1)
        return cls(weights_V, everything.spacing, least)

    def grades(self, entries: np.ndarray) -> np.ndarray:
        """On a log scale, with the anchors above all. A little scatter splits large ties."""
        positions = entry_ids.unpack(entries["id"])[1]
        falls = -np.log2(worth(entries, self.weights_V) / self.weights_V.max())
        grades = _GRADES - 1 - (2048 * falls).astype(np.int64) - positions % 29
        return np.where(positions % self.spacing == 0, _GRADES, grades.clip(0, _GRADES - 1))

    def kept(self, entries: np.ndarray) -> np.ndarray:
        return entries[self.grades(entries) > self.least_grade]
