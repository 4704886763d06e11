"""From sorted blocks of entries to a segment's lists, a range of lists at a time.

The ranges do not depend on each other, and each is written in one piece. So ranks can share them,
and a kill loses only those in hand.
"""

import os
from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import Path

import numpy as np

from attribution.index.codebook import Codebook
from attribution.index.lists import (
    DATA_FILE,
    DIRECTORY_FILE,
    INDEX_FILE,
    SLICES_FILE,
    WORD,
    Layout,
    new_array,
    reserve,
    slice_dtype,
    unpack_ids,
)

# A portion is what a rank sorts in memory.
_PORTION_ITEMS = (1 << 11, 1 << 24)
_FEWEST_PORTIONS = 8


def entry_dtype(code_bytes: int) -> np.dtype:
    return np.dtype([("id", "<i8"), ("code", "<i8", (code_bytes // WORD,)), ("list", "<i4")])


def codes_of(entries: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(entries["code"]).view(np.uint8)


def portion_items(count: int) -> int:
    least, most = _PORTION_ITEMS
    return min(max(least, count // _FEWEST_PORTIONS), most)


def write_at(path: Path, offset: int, array: np.ndarray) -> None:
    """Not through a map, whose whole pages would write over another node's part of the file."""
    with path.open("rb+") as file:
        file.seek(offset)
        file.write(array.data)
        file.flush()
        os.fsync(file.fileno())


class Merge:
    """`begin`, then `write` each of the `portions`, in any order and process, and then `finish`."""

    def __init__(self, sizes_K: np.ndarray, codebook: Codebook, folder: Path) -> None:
        self._sizes_K, self._codebook, self._folder = sizes_K, codebook, folder
        self._layout = Layout(sizes_K, codebook.code_bytes)
        self._record = np.dtype([("token", "<i4"), ("slice", slice_dtype(len(sizes_K)))])
        shares_K = (sizes_K.cumsum() - sizes_K) // portion_items(int(sizes_K.sum()))
        edges = [*np.unique(shares_K, return_index=True)[1].tolist(), len(sizes_K)]
        self.portions = [range(*pair) for pair in pairwise(edges)]

    def begin(self) -> None:
        with (self._folder / DATA_FILE).open("wb") as file:
            file.truncate(WORD * max(self._layout.words, self._layout.code_words))
        reserve(self._folder / DATA_FILE)

    def write(self, lists: range, pieces: Iterable[np.ndarray]) -> np.ndarray:
        """From each block's entries of these lists. It gives their slices, for `finish`."""
        layout, sizes = self._layout, self._sizes_K[lists]
        entries = np.concatenate([np.empty(0, entry_dtype(self._codebook.code_bytes)), *pieces])
        if len(entries) != sizes.sum():
            raise RuntimeError(f"the blocks hold {len(entries)} entries, and not {sizes.sum()}")
        by_list, ends = entries["list"].argsort(kind="stable"), sizes.cumsum()
        words, records = [np.empty(0, np.int64)], [np.empty(0, self._record)]
        for at in np.flatnonzero(sizes).tolist():
            own = entries.take(by_list[ends[at] - sizes[at] : ends[at]])
            order = own["id"].argsort()
            words += [own["code"].take(order, 0).ravel(), own["id"].take(order)]
            records.append(_slices(words[-1], lists[at], self._record))
        offset = WORD * int(layout.codes_K[lists.start])
        write_at(self._folder / DATA_FILE, offset, np.concatenate(words))
        return np.concatenate(records)

    def finish(self, written: Callable[[], Iterable[np.ndarray]], vocabulary: int) -> None:
        """`written` gives what `write` gave, in order. There is at most a slice for each pair of
        token and list, however long the text."""
        slices_V, counts_V = np.zeros((2, vocabulary), np.int64)
        for records in written():
            np.add.at(slices_V, records["token"], 1)
            np.add.at(counts_V, records["token"], records["slice"]["size"].astype(np.int64))
        filled_V, folder = slices_V.cumsum() - slices_V, self._folder
        np.save(folder / DIRECTORY_FILE, np.stack([filled_V, counts_V]))
        slices = new_array(folder / SLICES_FILE, self._record["slice"], int(slices_V.sum()))
        for records in written():
            slices[next_places(records["token"], filled_V)] = records["slice"]
        self._codebook.save_with_lists(folder / INDEX_FILE, folder / DATA_FILE, self._sizes_K)


def next_places(keys: np.ndarray, filled: np.ndarray) -> np.ndarray:
    """A free place for each item among those with its key, in order. Updates `filled`."""
    counts = np.bincount(keys, minlength=len(filled))
    ranks = np.empty(len(keys), np.int64)
    ranks[keys.argsort(kind="stable")] = np.arange(len(keys))
    places = ranks + (filled - (counts.cumsum() - counts))[keys]
    filled += counts
    return places


def _slices(ids: np.ndarray, number: int, record: np.dtype) -> np.ndarray:
    """Of one sorted list."""
    if (ids[1:] <= ids[:-1]).any() or len(ids) >= 1 << 32:
        raise RuntimeError(f"list {number} holds a position twice, or is too long")
    tokens = unpack_ids(ids)[0]
    edges = np.concatenate([[0], np.flatnonzero(tokens[1:] != tokens[:-1]) + 1, [len(ids)]])
    records = np.empty(len(edges) - 1, record)
    records["token"] = tokens[edges[:-1]]
    slices = records["slice"]
    slices["list"], slices["first"], slices["size"] = number, edges[:-1], np.diff(edges)
    return records
