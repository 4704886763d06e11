"""Sorting more than memory holds. Sorted blocks are merged a range of keys at a time.

The ranges do not depend on each other, and each is written in one piece. So ranks can share them,
and a kill loses only those in hand. The lists, the profiles and the n-grams are all merged so.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from prism.compute.ranks import Ranks
from prism.run import REBUILD
from prism.storage.files import damaged, files_in, flush_to_disk, replacing
from prism.terminal import progress

# A portion is what a rank sorts in memory.
_PORTION_ITEMS = (1 << 11, 1 << 24)
FEWEST_PORTIONS = 8
_SAMPLED_FOR_A_PORTION = 256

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


class SortedBlocks:
    """Files that are each sorted by a key: by one field, or by the whole item.

    A rank opens each once, however many ranges it reads.
    """

    def __init__(self, paths: Sequence[Path], field: str | None) -> None:
        self._paths = paths
        self._field = field

    @cached_property
    def _blocks(self) -> list[np.ndarray]:
        return list(map(_mapped_and_closed, self._paths))

    def views(self, keys: range) -> tuple[int, list[np.ndarray]]:
        """How many items come before these keys, and each block's items with them, unread."""
        bounds = [_bounds(block, self._field, keys.start, keys.stop) for block in self._blocks]
        views = [block[part] for block, part in zip(self._blocks, bounds, strict=True)]
        return sum(part.start for part in bounds), views

    def read(self, keys: range) -> tuple[int, np.ndarray]:
        before, views = self.views(keys)
        return before, np.concatenate(views)


def _bounds(block: np.ndarray, field: str | None, low: int, high: int) -> slice:
    # NumPy's own search would first copy the whole column.
    column = block[field] if field else block
    return slice(*(bisect_left(column, edge, key=int) for edge in (low, high)))


def in_portions(views: list[np.ndarray], field: str) -> Iterator[np.ndarray]:
    """All their items, for rising ranges of a field by which each is sorted, and that none repeats.

    The ranges come from an even sample, so each has about a portion.
    """
    sizes = np.array(list(map(len, views)))
    count = -(-int(sizes.sum()) // _PORTION_ITEMS[1])
    step = max(1, _PORTION_ITEMS[1] // _SAMPLED_FOR_A_PORTION)
    firsts = (sizes - sizes.cumsum()) % step
    samples = [view[field][first::step] for view, first in zip(views, firsts, strict=True)]
    sample = np.sort(np.concatenate(samples))
    edges = sample[np.arange(1, count) * len(sample) // max(count, 1)].tolist()
    for low, high in pairwise([0, *edges, 1 << 63]):
        yield np.concatenate([view[_bounds(view, field, low, high)] for view in views])


def _mapped_and_closed(path: Path) -> np.ndarray:
    """Python's mapping holds a file descriptor, and there may be more blocks than those."""
    items = mapped(path)
    size = path.stat().st_size
    whole = torch.from_file(str(path), size=size, dtype=torch.uint8, device="cpu").numpy()
    return whole[size - items.nbytes :].view(items.dtype)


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
        label: str | None = None,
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
            with progress(label or f"Merging the {name}", len(mine)) as report:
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
