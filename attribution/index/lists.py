"""An entry's id is `token << 40 | position`, so a sorted list groups each token's entries."""

import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from attribution.index.codebook import Codebook
from prism import limits
from prism.errors import PrismError
from prism.storage import damaged

INDEX_FILE = "lists.faiss"
DATA_FILE = "lists.ivfdata"
SLICES_FILE = "stretches.npy"
DIRECTORY_FILE = "directory.npy"
WORD = 8
_SLICES_AT_ONCE = 1 << 17


def pack_ids(tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
    # Narrower integers shift to zero without a word.
    tokens, positions = tokens.astype(np.int64), positions.astype(np.int64)
    if ((tokens < 0) | (tokens >= limits.VOCABULARY)).any():
        raise ValueError("a token does not fit in an entry's id")
    if ((positions < 0) | (positions >= limits.POSITIONS)).any():
        raise ValueError("a position does not fit in an entry's id")
    return tokens << limits.POSITION_BITS | positions


def unpack_ids(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return ids >> limits.POSITION_BITS, ids & (limits.POSITIONS - 1)


def slice_dtype(lists: int) -> np.dtype:
    """`first` counts entries from the start of the list."""
    return np.dtype(
        [("list", "<u2" if lists <= 1 << 16 else "<u4"), ("first", "<u4"), ("size", "<u4")]
    )


def spread_over(
    stretches: np.ndarray, taken: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`taken` evenly spaced entries of each stretch: which stretch, its list and their places."""
    owners = np.repeat(np.arange(len(taken)), taken)
    turns = np.arange(len(owners)) - (taken.cumsum() - taken).take(owners)
    # From the middle of each gap, or thinning would favour the start of the corpus.
    within = ((turns + 0.5) * (stretches["size"] / taken).take(owners)).astype(np.int64)
    lists, first = (stretches[name].astype(np.int64).take(owners) for name in ("list", "first"))
    return owners, lists, first + within


class Layout:
    """Where each list's codes and ids begin in the data file, counted in words of 8 bytes."""

    def __init__(self, sizes_K: np.ndarray, code_bytes: int) -> None:
        self.code_words = code_bytes // WORD
        self.codes_K = (sizes_K.cumsum() - sizes_K) * (self.code_words + 1)
        self.ids_K = self.codes_K + sizes_K * self.code_words
        self.words = int(sizes_K.sum()) * (self.code_words + 1)
        self._sizes_K = sizes_K

    def views(self, words: np.ndarray, number: int) -> tuple[np.ndarray, np.ndarray]:
        """One list's ids and codes."""
        start, middle = self.codes_K[number], self.ids_K[number]
        codes = words[start:middle].view(np.uint8).reshape(-1, self.code_words * WORD)
        return words[middle : middle + self._sizes_K[number]], codes


class Lists:
    def __init__(self, folder: Path, entries: int, shrinkage: float) -> None:
        self._folder = folder
        self.codebook = Codebook.open(folder / INDEX_FILE, shrinkage)
        self.sizes = self.codebook.list_sizes()
        self._layout = Layout(self.sizes, self.codebook.code_bytes)
        # Reading a mapped file beyond its end kills the process.
        size = (folder / DATA_FILE).stat().st_size
        if self.sizes.sum() != entries or size < self._layout.words * WORD:
            raise damaged(folder / DATA_FILE, "it is cut off")
        self._words = np.asarray(np.memmap(folder / DATA_FILE, np.int64, "r"))
        code = np.dtype((np.void, self.codebook.code_bytes))
        starts = len(self._words) - self._layout.code_words + 1
        self._code_at_word = np.ndarray(starts, code, self._words, strides=WORD)
        self._stretches = _mapped(folder / SLICES_FILE)
        self.homes = self._stretches["list"]
        self._first_stretch_V, self.counts_V = np.array(_mapped(folder / DIRECTORY_FILE))
        self._end_stretch_V = np.append(self._first_stretch_V[1:], len(self._stretches))

    def stretches(self, token: int) -> np.ndarray:
        return self._stretches[self._first_stretch_V[token] : self._end_stretch_V[token]]

    def stretch_bounds(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The [first, end) of each token's stretches in the directory. `homes` has their lists."""
        return self._first_stretch_V[tokens], self._end_stretch_V[tokens]

    def stretches_at(self, numbers: np.ndarray) -> np.ndarray:
        return self._stretches.take(numbers)

    def read(
        self, lists: np.ndarray, places: np.ndarray, tokens: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The positions and codes at these places in the lists, which should hold these tokens."""
        layout = self._layout
        ids = self._words.take(layout.ids_K.take(lists, mode="clip") + places, mode="clip")
        found, positions = unpack_ids(ids)
        if (found != tokens).any():
            raise PrismError(f"{self._folder} is damaged: a list is out of order. Run prism index.")
        codes = self._code_at_word[layout.codes_K.take(lists) + places * layout.code_words]
        return positions, codes.view(np.uint8).reshape(-1, self.codebook.code_bytes)

    def ids(self, number: int) -> np.ndarray:
        return self._layout.views(self._words, number)[0]

    def sample(self, number: int, most: int) -> tuple[np.ndarray, np.ndarray]:
        """The positions and codes of a list, or of an even sample of a long one."""
        ids, codes = self._layout.views(self._words, number)
        stride = max(1, -(-len(ids) // most))
        return unpack_ids(ids[::stride])[1], codes[::stride]


def _mapped(path: Path) -> np.ndarray:
    try:
        return np.asarray(np.load(path, mmap_mode="r"))
    except (OSError, ValueError, EOFError) as error:
        raise damaged(path, error) from None


def entry_dtype(code_bytes: int) -> np.dtype:
    return np.dtype([("id", "<i8"), ("code", "<i8", (code_bytes // WORD,)), ("list", "<i4")])


def codes_of(entries: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(entries["code"]).view(np.uint8)


def merge(
    blocks: Callable[[], Iterator[np.ndarray]], codebook: Codebook, vocabulary: int, folder: Path
) -> int:
    """Write the lists and their directory into `folder`, and return the number of entries."""
    sizes_K = np.zeros(len(codebook.list_sizes()), np.int64)
    for entries in blocks():
        sizes_K += np.bincount(entries["list"], minlength=len(sizes_K))
    layout = Layout(sizes_K, codebook.code_bytes)
    words = _new_map(folder / DATA_FILE, max(layout.words, layout.code_words))
    filled_K = np.zeros_like(sizes_K)
    for entries in blocks():
        lists = entries["list"]
        places = _next_places(lists, filled_K)
        words[layout.ids_K[lists] + places] = entries["id"]
        for word in range(layout.code_words):
            at = layout.codes_K[lists] + places * layout.code_words + word
            words[at] = entries["code"][:, word]
    with tempfile.TemporaryFile(dir=folder) as found:
        record = np.dtype([("token", "<i4"), ("stretch", slice_dtype(len(sizes_K)))])
        stretches_V, counts_V = np.zeros((2, vocabulary), np.int64)
        for number in np.flatnonzero(sizes_K).tolist():
            records = _sort_list(*layout.views(words, number), number, record)
            stretches_V[records["token"]] += 1
            counts_V[records["token"]] += records["stretch"]["size"]
            found.write(records.tobytes())
        first_V = stretches_V.cumsum() - stretches_V
        np.save(folder / DIRECTORY_FILE, np.stack([first_V, counts_V]))
        _write_by_token(found, record, first_V, int(stretches_V.sum()), folder / SLICES_FILE)
    codebook.save_with_lists(folder / INDEX_FILE, folder / DATA_FILE, sizes_K)
    return int(sizes_K.sum())


def _reserve(path: Path) -> None:
    """Writing to a mapped hole in a file kills the process if the disk is full."""
    if hasattr(os, "posix_fallocate"):
        with path.open("rb+") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)


def _new_map(path: Path, words: int) -> np.ndarray:
    mapped = np.memmap(path, np.int64, "w+", shape=words)
    _reserve(path)
    return np.asarray(mapped)


def _next_places(keys: np.ndarray, filled: np.ndarray) -> np.ndarray:
    """A free place for each item among those with its key, in order. Updates `filled`."""
    counts = np.bincount(keys, minlength=len(filled))
    ranks = np.empty(len(keys), np.int64)
    ranks[keys.argsort(kind="stable")] = np.arange(len(keys))
    places = ranks + (filled - (counts.cumsum() - counts))[keys]
    filled += counts
    return places


def _sort_list(ids: np.ndarray, codes: np.ndarray, number: int, record: np.dtype) -> np.ndarray:
    """Sorts in place, and returns the list's stretches."""
    order = ids.argsort()
    ids[:], codes[:] = ids[order], codes.take(order, 0)
    if (ids[1:] <= ids[:-1]).any() or len(ids) >= 1 << 32:
        raise RuntimeError(f"list {number} holds a position twice, or is too long")
    tokens = unpack_ids(ids)[0]
    edges = np.concatenate([[0], np.flatnonzero(tokens[1:] != tokens[:-1]) + 1, [len(ids)]])
    records = np.empty(len(edges) - 1, record)
    records["token"] = tokens[edges[:-1]]
    stretches = records["stretch"]
    stretches["list"], stretches["first"], stretches["size"] = number, edges[:-1], np.diff(edges)
    return records


def _write_by_token(
    found: IO[bytes], record: np.dtype, first_V: np.ndarray, count: int, path: Path
) -> None:
    stretches = np.lib.format.open_memmap(path, "w+", record["stretch"], (count,))
    _reserve(path)
    found.seek(0)
    filled_V = first_V.copy()
    while data := found.read(_SLICES_AT_ONCE * record.itemsize):
        records = np.frombuffer(data, record)
        stretches[_next_places(records["token"], filled_V)] = records["stretch"]
