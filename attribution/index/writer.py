"""From finished blocks to an index on disk, within a budget if there is one.

An entry's *worth* is its error times its token's typical score. The least worth goes first.
Memorised text has the least error, so evenly spaced *anchors* are kept whatever their worth: a
long verbatim match always has some. The tables of profiles and of n-grams are never thinned. They
are left out if they would take more than half of the room.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from attribution.index.blocks import Block, Blocks
from attribution.index.codebook import Codebook
from attribution.index.geometry import GEOMETRY, TokenWeights
from attribution.index.lists import WORD, unpack_ids
from attribution.index.merge import codes_of
from attribution.index.merging import Merging
from attribution.index.ngrams import NGRAMS
from attribution.index.profiles import FILES
from attribution.index.search import MANIFEST, STATISTICS, Index, segment_path
from attribution.index.shards import Disks
from prism.data.corpus import Corpus
from prism.errors import PrismError, arg
from prism.storage import (
    files_in,
    folder_bytes,
    piece_checksum,
    pieces_of,
    replacing,
    whole_checksum,
    write_manifest,
)
from prism.terminal import log, progress, size_text

ANCHOR_SPACING = 8
_GRADES = 1 << 16
_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
# Left for the manifest, which is written last, and grows with the parts' spans.
_MANIFEST_BYTES = 4096
_SAFETY = 0.99
_ERROR_LEVELS = 255

# Adds up, over some blocks and on every rank, what a function counts in one block's entries.
Summed = Callable[[Callable[[np.ndarray], np.ndarray]], np.ndarray]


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
    def keeping(cls, most: int, tokens: int, weights_V: np.ndarray, summed: Summed) -> "Sieve":
        """Anchors take at most half of the room."""
        everything = cls(weights_V, max(ANCHOR_SPACING, math.ceil(2 * tokens / most)), -1)
        counts = summed(lambda some: np.bincount(everything.grades(some), minlength=_GRADES + 1))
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
    """Every rank of the blocks' runtime makes one, and they share the work.

    `pointer` describes a corpus for the manifest. With `extended`, segments are added to it.
    `added` is the text that a later rebuild must keep. All is made beside the blocks, and moved
    into place at the end.
    """

    def __init__(
        self,
        blocks: Blocks,
        pointer: Callable[[Corpus], dict[str, Any]],
        extended: Index | None,
        added: Sequence[Corpus] = (),
        disks: Disks | None = None,
    ) -> None:
        self._disks = disks or Disks([], blocks.folder / "index")
        self._added = list(map(pointer, added))
        self._blocks, self._pointer, self._extended = blocks, pointer, extended
        self._runtime, self._staged = blocks.runtime, blocks.folder / "index"
        self._geometry, self._codebook = blocks.coding()
        self._earlier = extended.manifest["segments"] if extended else []
        self._parts = range(len(blocks.parts))
        with progress("Checking the blocks", None):
            self._runtime.each(self._check)
            self._statistics = list(map(self._count, self._parts))
        counts_V, squares_V = (
            np.sum([s[key] for s in self._statistics], 0) for key in ("counts", "squared_errors")
        )
        weights = TokenWeights.of(counts_V, squares_V, self._geometry.reach_V)
        self._weights_V = weights.typical(slice(None))
        self._has_tables = True

    def write(self, folder: Path, trained_tokens: int, budget: int | None) -> None:
        """A segment counts only once the manifest, written last, names it."""
        runtime, staged = self._runtime, self._staged

        def begin() -> None:
            staged.mkdir(exist_ok=True)
            if not self._extended:
                self._geometry.save(staged)

        def finish() -> None:
            if not self._extended:
                write_manifest(staged / MANIFEST, "index", content)
                with replacing(folder) as new:
                    staged.rename(new)
                return
            for home in map(self._home, self._parts):
                with replacing(folder / home.name) as new:
                    home.rename(new)
            write_manifest(folder / MANIFEST, "index", content)

        runtime.leader(begin)
        segments = self._segments(None) if budget is None else self._within(folder, budget)
        content = {
            "model_fingerprint": self._blocks.lm.model.fingerprint(),
            "trained_tokens": trained_tokens,
            "segments": [*self._earlier, *segments],
            "added": self._added,
            "checksums": self._checksums(),
        }
        runtime.leader(finish)

    def _home(self, part: int) -> Path:
        return segment_path(self._staged, len(self._earlier) + part)

    def _files(self) -> list[Path]:
        """This job's own."""
        paths = [path for part in self._parts for path in files_in(self._home(part))]
        return sorted(paths + [self._staged / GEOMETRY] * (not self._extended))

    def _checksums(self) -> dict[str, str]:
        """An earlier job's files may have been damaged since, so theirs stay as they were."""
        found = self._extended.manifest.get("checksums", {}) if self._extended else {}
        pieces = self._runtime.leader(lambda: list(chain(*map(pieces_of, self._files()))))
        with progress("Taking checksums", None):
            sums = self._runtime.map(lambda mine: list(map(piece_checksum, mine)), pieces)
        by_name = defaultdict(list)
        for (path, _), one in zip(pieces, sums, strict=True):
            by_name[path.relative_to(self._staged).as_posix()].append(one)
        return found | {name: whole_checksum(some) for name, some in by_name.items()}

    def _within(self, folder: Path, budget: int) -> list[dict[str, Any]]:
        """The directory's size is known only after merging, so a first try may have to shrink."""
        parts, leader = self._parts, self._runtime.leader
        others = _MANIFEST_BYTES * len(parts)
        others += leader(lambda: folder_bytes(folder)) if self._extended else 0

        def measured(names: Sequence[str] = ()) -> int:
            paths = (path for path in self._files() if not names or path.name in names)
            return sum(path.stat().st_size for path in paths)

        self._segments(None, empty=True)
        fixed, tables = others + leader(measured), leader(lambda: measured((*FILES, NGRAMS)))
        if tables > budget - fixed:
            self._has_tables, fixed = False, fixed - tables
        most = int(_SAFETY * (budget - fixed) / (self._codebook.code_bytes + WORD))
        while most >= 2 * len(parts):
            sieve = None
            if most < self._blocks.tokens:
                summed = partial(self._summed, parts)
                sieve = Sieve.keeping(most, self._blocks.tokens, self._weights_V, summed)
            segments = self._segments(sieve)
            if (size := others + leader(measured)) <= budget:
                if not self._has_tables:
                    log.warning(
                        f"{arg('budget')} leaves no room for the passages' profiles, or to find "
                        f"every verbatim span. For those, give {size_text(fixed + 2 * tables)}."
                    )
                return segments
            kept = min(most, sum(segment["entries"] for segment in segments))
            most = int(_SAFETY * kept * (budget - fixed) / (size - fixed))
        raise PrismError(
            f"{arg('budget')} is {size_text(budget)}, and this index takes {size_text(fixed)} "
            f"before any new entry. Raise it: the model's pass is kept, and will not be made again."
        )

    def _segments(self, sieve: Sieve | None, empty: bool = False) -> list[dict[str, Any]]:
        def kept(entries: np.ndarray) -> np.ndarray:
            return entries[:0] if empty else sieve.kept(entries) if sieve else entries

        def sizes(entries: np.ndarray) -> np.ndarray:
            return np.bincount(kept(entries)["list"], minlength=self._blocks.prototypes)

        thinning = [empty, sieve and [sieve.spacing, sieve.least_grade], self._has_tables]
        plan = json.dumps([*thinning, *map(str, self._disks.folders)])
        segments = []
        for number, part in enumerate(self._blocks.parts):
            home, sizes_K = self._home(number), self._summed([number], sizes)
            merging, tables = Merging(self._blocks, number, home, self._disks), {}
            self._runtime.leader(partial(merging.begin, plan))
            merging.lists(sizes_K, kept)
            if self._has_tables:
                merging.ngrams()
                tables["passages"] = merging.profiles()
            statistics = self._statistics[number] | {"edges": part.positions.edges}
            save = partial(np.savez_compressed, home / STATISTICS, allow_pickle=False, **statistics)
            self._runtime.leader(save)
            segment = {
                "corpus": self._pointer(part.sequences.corpus),
                **part.sequences.entry(),
                "trained": part.trained,
                "tokens": part.positions.size,
                "entries": int(sizes_K.sum()),
                **tables,
            }
            if sieve:
                left, had = (self._worth(number, among) for among in (kept, np.asarray))
                segment |= {"worth_kept": left / had, "anchor_spacing": sieve.spacing}
            segments.append(segment)
        return segments

    def _mine(self, parts: Iterable[int]) -> Sequence[Block]:
        return self._runtime.share([block for part in parts for block in self._blocks.of(part)])

    def _check(self) -> None:
        for block in self._mine(self._parts):
            block.check()

    def _summed(
        self, parts: Iterable[int], count: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Of whole numbers, so that the sum is the same on any number of ranks."""
        mine = self._mine(parts)
        shares = self._runtime.each(lambda: sum(count(one.mapped("entries")) for one in mine))
        return np.asarray(sum(shares))

    def _worth(self, part: int, among: Callable[[np.ndarray], np.ndarray]) -> float:
        def each(blocks: Sequence[Block]) -> list[float]:
            entries = (among(block.mapped("entries")) for block in blocks)
            return [float(worth(some, self._weights_V).sum()) for some in entries]

        return sum(self._runtime.map(each, self._blocks.of(part)))

    def _count(self, part: int) -> dict[str, Any]:
        size = self._blocks.lm.model.config.vocab_size

        def count(entries: np.ndarray) -> np.ndarray:
            tokens = unpack_ids(entries["id"])[0]
            squares = (_ERROR_LEVELS * Codebook.errors(codes_of(entries))).round() ** 2
            return np.array([np.bincount(tokens, one, size) for one in (None, squares)], np.int64)

        counts_V, squares_V = self._summed([part], count)
        return {"counts": counts_V, "squared_errors": squares_V / _ERROR_LEVELS**2}
