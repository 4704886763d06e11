"""Sorting more than memory holds. Sorted blocks are merged a range of keys at a time.

The ranges do not depend on each other, and each is written in one piece. So ranks can share them,
and a kill loses only those in hand. The lists, the profiles and the n-grams are all merged so.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import numpy as np

from prism.compute.ranks import Ranks
from prism.run import REBUILD
from prism.storage.files import damaged, files_in, flush_to_disk, replacing
from prism.terminal import progress

# A portion is what a rank sorts in memory.
_PORTION_ITEMS = (1 << 11, 1 << 24)
FEWEST_PORTIONS = 8

Item = TypeVar("Item")


def portion_items(count: int) -> int:
    least, most = _PORTION_ITEMS
    return min(max(least, count // FEWEST_PORTIONS), most)


def portions(sizes: np.ndarray, fewest: int = 1) -> list[range]:
    """Ranges of keys with about as many items each. `sizes` counts each key's items."""
    total = int(sizes.sum())
    shares = (sizes.cumsum() - sizes) // min(portion_items(total), total // fewest + 1)
    edges = [*np.unique(shares, return_index=True)[1].tolist(), len(sizes)]
    return [range(*pair) for pair in pairwise(edges)]


def in_range(blocks: Iterable[Path], field: str | None, keys: range) -> tuple[int, np.ndarray]:
    """Of blocks that are each sorted by a key: how many items come before these, and the items."""
    before = 0
    pieces = []
    for block in map(mapped, blocks):
        # NumPy's own search would first copy the whole column.
        column = block[field] if field else block
        start, stop = (bisect_left(column, edge, key=int) for edge in (keys.start, keys.stop))
        before += start
        pieces.append(block[start:stop].copy())
    return before, np.concatenate(pieces)


def mapped(path: Path) -> np.ndarray:
    try:
        return np.asarray(np.load(path, mmap_mode="r"))
    except (OSError, ValueError, EOFError) as error:
        raise damaged(path, error, REBUILD) from None


@dataclass(frozen=True)
class Merge:
    """It writes into `folder`. A finished task leaves its result in `done`."""

    folder: Path
    done: Path
    ranks: Ranks

    def stage(
        self,
        name: str,
        begin: Callable[[], None],
        task: Callable[[Item], np.ndarray | None],
        items: Sequence[Item],
    ) -> list[Path]:
        """`begin` once, and do `task` for the items that are left. It gives the results' files."""
        results = [self.done / f"{name}-{number}.npy" for number in range(len(items))]

        def left() -> list[int]:
            if not (begun := self.done / name).exists():
                begin()
                for path in files_in(self.folder):
                    flush_to_disk(path)
                begun.touch()
            return [number for number, path in enumerate(results) if not path.exists()]

        def work() -> None:
            with progress(f"Merging the {name}", len(mine)) as report:
                for done, number in enumerate(mine, 1):
                    result = task(items[number])
                    with replacing(results[number]) as new, new.open("wb") as file:
                        np.save(file, np.asarray(() if result is None else result))
                    report(done, f"{done:,} portions")

        mine = self.ranks.share(self.ranks.leader(left))
        self.ranks.each(work)
        return results


def summed(
    ranks: Ranks, count: Callable[[np.ndarray], np.ndarray], paths: Sequence[Path]
) -> np.ndarray:
    """What `count` finds in these files: whole numbers, so the same on any number of ranks."""
    return np.asarray(sum(ranks.each(lambda: sum(map(count, map(mapped, ranks.share(paths)))))))
