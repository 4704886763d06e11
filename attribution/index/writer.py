"""From finished blocks to an index on disk, within a budget if there is one.

An entry's *worth* is its error times its token's typical score. The least worth goes first.
Memorised text has the least error, so evenly spaced *anchors* are kept whatever their worth: a
long verbatim match always has some. The tables of profiles and of n-grams are never thinned. They
are left out if they would take more than half of the room.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from attribution.index.blocks import Blocks
from attribution.index.codebook import Codebook
from attribution.index.geometry import GEOMETRY, TokenWeights
from attribution.index.lists import WORD, unpack_ids
from attribution.index.merge import codes_of, merge
from attribution.index.ngrams import NGRAMS, write_ngrams
from attribution.index.profiles import FILES, write_profiles
from attribution.index.search import MANIFEST, STATISTICS, Index, segment_path
from prism.data.corpus import Corpus
from prism.errors import PrismError, arg
from prism.storage import checksums, folder_bytes, remove, replacing, write_manifest
from prism.terminal import log, size_text

ANCHOR_SPACING = 8
_GRADES = 1 << 16
_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
# Left for the manifest, which is written last, and grows with the parts' spans.
_MANIFEST_BYTES = 4096
_SAFETY = 0.99


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as 500MB or 2GiB."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)(i?)b?", str(size).strip().lower())
    if not match:
        raise PrismError(f'{arg("budget")} is "{size}". Give a size such as 500MB, 1.5GB or 2GiB.')
    scale = 1024 ** list(_UNITS).index(match[2]) if match[3] else _UNITS[match[2]]
    return int(float(match[1]) * scale)


def worth(entries: np.ndarray, weights_V: np.ndarray) -> np.ndarray:
    return Codebook.errors(codes_of(entries)) * weights_V[unpack_ids(entries["id"])[0]]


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
        positions = unpack_ids(entries["id"])[1]
        falls = -np.log2(worth(entries, self.weights_V) / self.weights_V.max())
        grades = _GRADES - 1 - (2048 * falls).astype(np.int64) - positions % 29
        return np.where(positions % self.spacing == 0, _GRADES, grades.clip(0, _GRADES - 1))

    def kept(self, entries: np.ndarray) -> np.ndarray:
        return entries[self.grades(entries) > self.least_grade]


class Writer:
    """`pointer` describes a corpus for the manifest. With `extended`, segments are added to it.

    `added` is the text that a later rebuild must keep.
    """

    def __init__(
        self,
        blocks: Blocks,
        pointer: Callable[[Corpus], dict[str, Any]],
        extended: Index | None,
        added: Sequence[Corpus] = (),
    ) -> None:
        self._added = list(map(pointer, added))
        self._blocks, self._pointer, self._extended = blocks, pointer, extended
        self._geometry, self._codebook = blocks.coding()
        self._earlier = extended.manifest["segments"] if extended else []
        self._statistics = [self._count(number) for number in range(len(blocks.parts))]
        counts_V, squares_V = (
            np.sum([s[key] for s in self._statistics], 0) for key in ("counts", "squared_errors")
        )
        weights = TokenWeights.of(counts_V, squares_V, self._geometry.reach_V)
        self._weights_V = weights.typical(slice(None))
        self._has_tables = True

    def write(self, folder: Path, trained_tokens: int, budget: int | None) -> None:
        """A segment counts only once the manifest, written last, names it."""
        if self._extended:
            self._write_into(folder, trained_tokens, budget)
            return
        with replacing(folder) as new:
            new.mkdir()
            self._geometry.save(new)
            self._write_into(new, trained_tokens, budget)

    def _write_into(self, folder: Path, trained_tokens: int, budget: int | None) -> None:
        segments = self._segments(folder, None) if budget is None else self._within(folder, budget)
        content = {
            "model_fingerprint": self._blocks.lm.model.fingerprint(),
            "trained_tokens": trained_tokens,
            "segments": [*self._earlier, *segments],
            "added": self._added,
            "checksums": self._checksums(folder),
        }
        write_manifest(folder / MANIFEST, "index", content)

    def _checksums(self, folder: Path) -> dict[str, str]:
        """Of this job's own files. An earlier one's may have been damaged since."""
        numbers = range(len(self._earlier), len(self._earlier) + len(self._blocks.parts))
        paths = [path for number in numbers for path in segment_path(folder, number).iterdir()]
        if self._extended:
            return self._extended.manifest.get("checksums", {}) | checksums(folder, paths)
        return checksums(folder, [*paths, folder / GEOMETRY])

    def _within(self, folder: Path, budget: int) -> list[dict[str, Any]]:
        """The directory's size is known only after merging, so a first try may have to shrink."""
        numbers = range(len(self._blocks.parts))
        self._segments(folder, None, empty=True)
        fixed = folder_bytes(folder) + _MANIFEST_BYTES * len(numbers)
        homes = (segment_path(folder, len(self._earlier) + number) for number in numbers)
        tables = sum((home / name).stat().st_size for home in homes for name in (*FILES, NGRAMS))
        if tables > budget - fixed:
            self._has_tables, fixed = False, fixed - tables
        most = int(_SAFETY * (budget - fixed) / (self._codebook.code_bytes + WORD))
        while most >= 2 * len(numbers):
            sieve = None
            if most < self._blocks.tokens:
                everything = chain.from_iterable(map(self._blocks.entries, numbers))
                sieve = Sieve.keeping(most, self._blocks.tokens, self._weights_V, everything)
            segments = self._segments(folder, sieve)
            size = folder_bytes(folder) + _MANIFEST_BYTES * len(numbers)
            if size <= budget:
                if not self._has_tables:
                    log.warning(
                        f"{arg('budget')} leaves no room for the passages' profiles, or to find "
                        f"every verbatim span. For those, give {size_text(fixed + 2 * tables)}."
                    )
                return segments
            kept = min(most, sum(segment["entries"] for segment in segments))
            most = int(_SAFETY * kept * (budget - fixed) / (size - fixed))
        for number in numbers:
            remove(segment_path(folder, len(self._earlier) + number))
        raise PrismError(
            f"{arg('budget')} is {size_text(budget)}, and this index takes {size_text(fixed)} "
            f"before any new entry. Raise it: the model's pass is kept, and will not be made again."
        )

    def _segments(
        self, folder: Path, sieve: Sieve | None, empty: bool = False
    ) -> list[dict[str, Any]]:
        segments = []
        for number, part in enumerate(self._blocks.parts):

            def kept(number: int = number) -> Iterator[np.ndarray]:
                for entries in () if empty else self._blocks.entries(number):
                    yield sieve.kept(entries) if sieve else entries

            with replacing(segment_path(folder, len(self._earlier) + number)) as new:
                new.mkdir()
                entries = merge(kept, self._codebook, len(self._weights_V), new)
                statistics = self._statistics[number] | {"edges": part.positions.edges}
                np.savez_compressed(new / STATISTICS, allow_pickle=False, **statistics)
                tables = self._tables(number, new) if self._has_tables else {}
            segment = {
                "corpus": self._pointer(part.sequences.corpus),
                **part.sequences.entry(),
                "trained": part.trained,
                "tokens": part.positions.size,
                "entries": entries,
                **tables,
            }
            if sieve:
                left, had = (
                    self._worth(blocks) for blocks in (kept(), self._blocks.entries(number))
                )
                segment |= {"worth_kept": left / had, "anchor_spacing": sieve.spacing}
            segments.append(segment)
        return segments

    def _tables(self, part: int, folder: Path) -> dict[str, int]:
        count = sum(map(len, self._blocks.passages(part)))
        width = self._geometry.passage_whitening.projection_DE.shape[1]
        write_profiles(self._blocks.passages(part), count, self._blocks.prototypes, width, folder)
        write_ngrams(self._blocks.parts[part], folder)
        return {"passages": count}

    def _worth(self, blocks: Iterator[np.ndarray]) -> float:
        return sum(float(worth(entries, self._weights_V).sum()) for entries in blocks)

    def _count(self, part: int) -> dict[str, Any]:
        size = self._blocks.lm.model.config.vocab_size
        counts_V, squared_errors_V = np.zeros(size, np.int64), np.zeros(size)
        for entries in self._blocks.entries(part):
            tokens = unpack_ids(entries["id"])[0]
            counts_V += np.bincount(tokens, minlength=size)
            squared_errors_V += np.bincount(tokens, Codebook.errors(codes_of(entries)) ** 2, size)
        return {"counts": counts_V, "squared_errors": squared_errors_V}
