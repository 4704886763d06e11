"""From sorted blocks of entries to a segment's lists, a range of lists at a time.

The ranges do not depend on each other, and each is written in one piece. So ranks can share them,
and a kill loses only those in hand.
"""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

import numpy as np

from attribution.index.codebook import Codebook, Filing
from attribution.index.lists import (
    DATA_FILE,
    DIRECTORY_FILE,
    INDEX_FILE,
    SLICES_FILE,
    WORD,
    Layout,
    slice_dtype,
    unpack_ids,
)
from attribution.index.shards import shard_folders
from prism.storage import new_array, new_file, write_at, write_rows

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


def portions(sizes: np.ndarray, fewest: int = 1) -> list[range]:
    """Ranges of keys with about as many items each. `sizes` counts each key's items."""
    total = int(sizes.sum())
    shares = (sizes.cumsum() - sizes) // min(portion_items(total), total // fewest + 1)
    edges = [*np.unique(shares, return_index=True)[1].tolist(), len(sizes)]
    return [range(*pair) for pair in pairwise(edges)]


def in_range(
    blocks: Iterable[np.ndarray], field: str | None, keys: range
) -> tuple[int, np.ndarray]:
    """Of blocks that are each sorted by a key: how many items come before these, and the items."""
    before, pieces = 0, []
    for block in blocks:
        # NumPy's own search would first copy the whole column.
        column = block[field] if field else block
        start, stop = (bisect_left(column, edge, key=int) for edge in (keys.start, keys.stop))
        before += start
        pieces.append(block[start:stop].copy())
    return before, np.concatenate(pieces)


class Merge:
    """`begin`, and `write` each of the `portions`, in any order and process. Then the same for the
    directory, by ranges of tokens. Shards take the portions in turn."""

    def __init__(
        self, sizes_K: np.ndarray, codebook: Codebook, folder: Path, shards: int = 1
    ) -> None:
        self._codebook, self._folder = codebook, folder
        self.portions = portions(sizes_K, 1 if shards == 1 else shards * _FEWEST_PORTIONS)
        self._sizes_SK = np.zeros((shards, len(sizes_K)), np.int64)
        for number, lists in enumerate(self.portions):
            self._sizes_SK[number % shards, lists] = sizes_K[lists]
        self._layout = Layout(self._sizes_SK, codebook.code_bytes)
        self._record = np.dtype([("token", "<i4"), ("slice", slice_dtype(len(sizes_K)))])

    def begin(self, filing: Filing) -> None:
        homes, layout = shard_folders(self._folder), self._layout
        for home, sizes_K, words in zip(homes, self._sizes_SK, layout.words_S, strict=True):
            new_file(home / DATA_FILE, WORD * max(int(words), layout.code_words))
            self._codebook.save_with_lists(home / INDEX_FILE, home / DATA_FILE, sizes_K, filing)

    def write(self, lists: range, entries: np.ndarray) -> np.ndarray:
        """From all the entries of these lists. It gives their slices, sorted by token."""
        layout, sizes = self._layout, self._layout.sizes_K[lists]
        if len(entries) != sizes.sum():
            raise RuntimeError(f"the blocks hold {len(entries)} entries, and not {sizes.sum()}")
        by_list, ends = entries["list"].argsort(kind="stable"), sizes.cumsum()
        words, records = [np.empty(0, np.int64)], [np.empty(0, self._record)]
        for at in np.flatnonzero(sizes).tolist():
            own = entries.take(by_list[ends[at] - sizes[at] : ends[at]])
            order = own["id"].argsort()
            words += [own["code"].take(order, 0).ravel(), own["id"].take(order)]
            records.append(_slices(words[-1], lists[at], self._record))
        first = lists[int((sizes > 0).argmax())]
        path = shard_folders(self._folder)[layout.shard_K[first]] / DATA_FILE
        write_at(path, WORD * int(layout.codes_K[first]), np.concatenate(words))
        found = np.concatenate(records)
        return found[found["token"].argsort(kind="stable")]

    @staticmethod
    def count(records: np.ndarray, vocabulary: int) -> np.ndarray:
        """Each token's slices and entries, in what `write` gave."""
        sizes = records["slice"]["size"]
        counts = [np.bincount(records["token"], one, vocabulary) for one in (None, sizes)]
        return np.array(counts, np.int64)

    def begin_directory(self, slices_V: np.ndarray, counts_V: np.ndarray) -> None:
        np.save(self._folder / DIRECTORY_FILE, np.stack([slices_V.cumsum() - slices_V, counts_V]))
        new_array(self._folder / SLICES_FILE, self._record["slice"], int(slices_V.sum()))

    def write_directory(self, tokens: range, written: Iterable[np.ndarray]) -> None:
        """From what `write` gave for each portion, in order."""
        before, records = in_range(written, "token", tokens)
        slices = records["slice"][records["token"].argsort(kind="stable")]
        write_rows(self._folder / SLICES_FILE, before, slices)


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
