"""A segment's inverted lists, memory-mapped: list i is prototype i's neighbourhood.

Each list is sorted by id, so one token's entries in it are a *stretch*. A directory names every
token's stretches. Without it, a rare token would have to be sought in every list.
"""

from pathlib import Path

import numpy as np

from attribution.index import entry_ids
from attribution.index.codebook import Codebook
from prism.errors import PrismError
from prism.storage import damaged

INDEX_FILE = "lists.faiss"
DATA_FILE = "lists.ivfdata"
STRETCHES_FILE = "stretches.npy"
DIRECTORY_FILE = "directory.npy"
WORD = 8


def stretch_dtype(lists: int) -> np.dtype:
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
        self._stretches = _mapped(folder / STRETCHES_FILE)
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
        found, positions = entry_ids.unpack(ids)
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
        return entry_ids.unpack(ids[::stride])[1], codes[::stride]


def _mapped(path: Path) -> np.ndarray:
    try:
        return np.asarray(np.load(path, mmap_mode="r"))
    except (OSError, ValueError, EOFError) as error:
        raise damaged(path, error) from None
