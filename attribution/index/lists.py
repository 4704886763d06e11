"""A segment's inverted lists as they lie on disk: list i is prototype i's neighbourhood.

An entry's id is `token << 40 | position`, and each list is sorted by id, so one token's entries in
it are a slice. A directory names every token's slices. Without it, a rare token would have to be
sought in every list. Only `Index.search` reads the lists.
"""

from itertools import repeat
from pathlib import Path

import numpy as np
import torch

from attribution.index.codebook import Codebook
from attribution.index.probes import ByPrototype, ByToken, NearestByToken, Probes
from attribution.index.shards import shard_folders
from prism import limits
from prism.data.sequences import PositionSet
from prism.paging import at_random, fetch, taken
from prism.run import REBUILD
from prism.storage import CHEAP_BYTES, damaged

INDEX_FILE = "lists.faiss"
DATA_FILE = "lists.ivfdata"
SLICES_FILE = "stretches.npy"
DIRECTORY_FILE = "directory.npy"
WORD = 8
_FEWEST_FOR_A_PROBE = 16
_SLICES_IN_A_PAGE = 256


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


class Layout:
    """Where each list's codes and ids begin in its shard's data file, in words of 8 bytes."""

    def __init__(self, sizes_SK: np.ndarray, code_bytes: int) -> None:
        self.code_words, self.sizes_K = code_bytes // WORD, sizes_SK.sum(0)
        self.shard_K = sizes_SK.argmax(0)
        before_K = (sizes_SK.cumsum(1) - sizes_SK)[self.shard_K, np.arange(len(self.sizes_K))]
        self.codes_K = before_K * (self.code_words + 1)
        self.ids_K = self.codes_K + self.sizes_K * self.code_words
        self.words_S = sizes_SK.sum(1) * (self.code_words + 1)


class SortedLists:
    """The layout of index formats 1 and 2, memory-mapped."""

    def __init__(self, folder: Path, entries: int, shrinkage: float) -> None:
        self._homes = homes = shard_folders(folder)
        self._codebooks = [Codebook.open(home / INDEX_FILE, shrinkage) for home in homes]
        self.codebook = self._codebooks[0]
        sizes_SK = np.stack([codebook.list_sizes() for codebook in self._codebooks])
        layout = self._layout = Layout(sizes_SK, self.codebook.code_bytes)
        self.sizes = layout.sizes_K
        for home, words in zip(homes, layout.words_S, strict=True):
            # Reading a mapped file beyond its end kills the process.
            if self.sizes.sum() != entries or (home / DATA_FILE).stat().st_size < words * WORD:
                raise damaged(home / DATA_FILE, "it is cut off", REBUILD)
        self._words = [
            at_random(np.asarray(np.memmap(home / DATA_FILE, np.int64, "r"))) for home in homes
        ]
        code = np.dtype((np.void, self.codebook.code_bytes))
        self._codes_at_words = [
            np.ndarray(len(words) - layout.code_words + 1, code, words, strides=WORD)
            for words in self._words
        ]
        self._slices = mapped(folder / SLICES_FILE)
        self._first_slice_V, self.counts_V = np.array(mapped(folder / DIRECTORY_FILE))
        self._end_slice_V = np.append(self._first_slice_V[1:], len(self._slices))
        self._folder = folder
        if self.counts_V.sum() != entries or (self._end_slice_V < self._first_slice_V).any():
            raise damaged(folder / DIRECTORY_FILE, "it does not fit the lists", REBUILD)
        if self._slices.nbytes <= CHEAP_BYTES:
            self._check_slices()

    def _check_slices(self) -> None:
        if self._slices["size"].sum(dtype=np.int64) != self.sizes.sum():
            raise damaged(self._folder / SLICES_FILE, "it does not fit the lists", REBUILD)

    def check(self, positions: PositionSet) -> None:
        self._check_slices()
        counts_V = np.zeros_like(self.counts_V)
        for number, shard in enumerate(self._layout.shard_K):
            ids = self._words[shard][self._layout.ids_K[number] :][: self.sizes[number]]
            tokens, found = unpack_ids(ids)
            is_sound = (ids[1:] > ids[:-1]).all() and positions.contains(found).all()
            if not is_sound or ((tokens < 0) | (tokens >= len(counts_V))).any():
                path = self._homes[shard] / DATA_FILE
                raise damaged(path, f"list {number} is out of order", REBUILD)
            np.add.at(counts_V, tokens, 1)
        if (counts_V != self.counts_V).any():
            raise damaged(self._folder / DIRECTORY_FILE, "it does not fit the lists", REBUILD)

    def select(self, probes: Probes) -> tuple[tuple[np.ndarray, ...], bool]:
        """The entries to read, and whether the limit left any out.

        For each: its probe, its list, its place there, and how many entries it stands for.
        """
        if isinstance(probes, ByPrototype):
            slices = np.zeros(len(probes.prototypes), self._slices.dtype)
            slices["list"], slices["size"] = probes.prototypes, self.sizes[probes.prototypes]
            owners, available = np.arange(len(slices)), slices["size"].sum()
            room = np.full(len(slices), probes.limit)
        else:
            owners, slices, room = self._token_slices(probes)
            available = self.counts_V[probes.tokens].sum()
        sizes = np.minimum(slices["size"], room).astype(np.int64)
        kept = np.flatnonzero(sizes > 0)
        selection = _spread_over(owners.take(kept), slices.take(kept), sizes.take(kept))
        return selection, bool(len(selection[0]) < available)

    def _token_slices(self, probes: ByToken | NearestByToken) -> tuple[np.ndarray, ...]:
        """Each slice's probe, the slices in the order to read them, and the room left for each."""
        counts = allowed = self.counts_V[probes.tokens]
        if isinstance(probes, NearestByToken):
            allowed = quotas(counts, probes.weights, probes.limit)
        chosen, homes = [np.empty(0, np.int64)], self._slices["list"]
        bounds = self._first_slice_V[probes.tokens], self._end_slice_V[probes.tokens]
        fetch(
            self._slices, np.concatenate([[0], *map(np.arange, *bounds, repeat(_SLICES_IN_A_PAGE))])
        )
        for probe, (first, end) in enumerate(zip(*(b.tolist() for b in bounds), strict=True)):
            if isinstance(probes, NearestByToken) and 0 < allowed[probe] < counts[probe]:
                cosines = probes.cosines_TK[probes.rows[probe]].take(homes[first:end])
                chosen.append(first + _nearest(cosines, int(allowed[probe])))
            else:
                chosen.append(np.arange(first, end if allowed[probe] else first))
        lengths = np.fromiter(map(len, chosen[1:]), np.int64)
        owners = np.arange(len(lengths)).repeat(lengths)
        slices = self._slices.take(np.concatenate(chosen))
        if isinstance(probes, ByToken):
            return owners, slices, np.full(len(slices), probes.limit)
        before = np.concatenate([[0], slices["size"].cumsum(dtype=np.int64)])
        return owners, slices, (allowed + before[lengths.cumsum() - lengths])[owners] - before[:-1]

    def ids(self, lists: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens and positions of the entries at these places in the lists."""
        words = self._layout.ids_K.take(lists, mode="clip") + places
        return unpack_ids(self._read(self._words, lists, words))

    def codes(self, lists: np.ndarray, places: np.ndarray) -> np.ndarray:
        layout = self._layout
        words = layout.codes_K.take(lists) + places * layout.code_words
        codes = self._read(self._codes_at_words, lists, words)
        return codes.view(np.uint8).reshape(-1, self.codebook.code_bytes)

    def nearest(
        self, number: int, direction_E: np.ndarray, count: int, device: torch.device
    ) -> tuple[np.ndarray, np.ndarray]:
        """The positions in one list whose codes are nearest, and their cosines."""
        codebook = self._codebooks[self._layout.shard_K[number]]
        ids, cosines = codebook.nearest(number, direction_E, count, device)
        return unpack_ids(ids)[1], cosines

    def _read(self, shards: list[np.ndarray], lists: np.ndarray, words: np.ndarray) -> np.ndarray:
        """A damaged directory may point anywhere, which the search then sees by the tokens."""
        if len(shards) == 1:
            return taken(shards[0], words.clip(max=len(shards[0]) - 1))
        found = np.empty(len(words), shards[0].dtype)
        homes = self._layout.shard_K.take(lists, mode="clip")
        for number, shard in enumerate(shards):
            rows = np.flatnonzero(homes == number)
            found[rows] = self._read([shard], lists, words.take(rows))
        return found


def quotas(counts: np.ndarray, weights: np.ndarray, entries: float) -> np.ndarray:
    """In proportion to weight. What a probe has too few entries to use goes to the others."""
    if counts.sum() <= entries:
        return counts
    sizes = np.abs(weights, dtype=np.float64)
    order = (counts / sizes).argsort()
    left = entries - (counts[order].cumsum() - counts[order])
    rates = left / sizes[order][::-1].cumsum()[::-1]
    shares = np.minimum(counts, (rates.max() * sizes + 1e-6).astype(np.int64))
    least = np.minimum(counts, _FEWEST_FOR_A_PROBE)
    return np.where(shares >= least, shares, least * (weights > 0))


def _nearest(cosines: np.ndarray, count: int) -> np.ndarray:
    """The places of the largest, in order. Every slice has an entry, so `count` fill a quota."""
    if len(cosines) <= 2 * count:
        return cosines.argsort()[: -count - 1 : -1]
    near = cosines.argpartition(-count)[-count:]
    return near[cosines[near].argsort()[::-1]]


def _spread_over(
    owners: np.ndarray, slices: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, ...]:
    which = np.repeat(np.arange(len(sizes)), sizes)
    turns = np.arange(len(which)) - (sizes.cumsum() - sizes).take(which)
    counts = (slices["size"] / sizes).take(which)
    lists, first = (slices[name].astype(np.int64).take(which) for name in ("list", "first"))
    # From the middle of each gap, or thinning would favour the start of the corpus.
    return owners.take(which), lists, first + ((turns + 0.5) * counts).astype(np.int64), counts


def mapped(path: Path) -> np.ndarray:
    try:
        return at_random(np.asarray(np.load(path, mmap_mode="r")))
    except (OSError, ValueError, EOFError) as error:
        raise damaged(path, error, REBUILD) from None
