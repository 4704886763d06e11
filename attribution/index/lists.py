"""A segment's inverted lists as they lie on disk: list i is prototype i's neighbourhood.

An entry's id is `token << 40 | position`, and each list is sorted by id, so one token's entries in
it are a slice. A directory names every token's slices. Without it, a rare token would have to be
sought in every list. Only `Index.search` reads the lists.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from attribution.index.codebook import Codebook, Filing
from attribution.index.folder import shard_folders
from attribution.index.merging import (
    FEWEST_PORTIONS,
    Merge,
    SortedBlocks,
    in_portions,
    mapped,
    portions,
    summed,
)
from attribution.index.probes import (
    AtPositions,
    ByPrototype,
    NearestByToken,
    Probes,
    evenly,
    quotas,
    sampled,
    turns,
)
from prism import limits
from prism.run import REBUILD
from prism.storage.files import damaged, new_array, new_file, write_at, write_rows
from prism.storage.paging import at_random, fetch, taken

INDEX_FILE = "lists.faiss"
DATA_FILE = "lists.ivfdata"
SLICES_FILE = "stretches.npy"
DIRECTORY_FILE = "directory.npy"
WORD = 8
_SLICES_IN_A_PAGE = 256


def entry_dtype(code_bytes: int) -> np.dtype:
    return np.dtype([("id", "<i8"), ("code", "<i8", (code_bytes // WORD,)), ("list", "<i4")])


def errors_of(entries: np.ndarray) -> np.ndarray:
    return Codebook.errors(np.ascontiguousarray(entries["code"]).view(np.uint8))


def pack_ids(tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
    # Narrower integers shift to zero without a word.
    tokens = tokens.astype(np.int64)
    positions = positions.astype(np.int64)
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


class Selection(NamedTuple):
    """The entries to read: each one's probe, list and place there, and how many it stands for."""

    probes: np.ndarray
    lists: np.ndarray
    places: np.ndarray
    counts: np.ndarray

    @classmethod
    def within(
        cls, slices: np.ndarray, probes: np.ndarray, ranks: np.ndarray, counts: np.ndarray
    ) -> "Selection":
        return cls(probes, slices["list"].astype(np.int64), slices["first"] + ranks, counts)


class Layout:
    """Where each list's codes and ids begin in its shard's data file, in words of 8 bytes."""

    def __init__(self, sizes_SK: np.ndarray, code_bytes: int) -> None:
        self.code_words = code_bytes // WORD
        self.sizes_K = sizes_SK.sum(0)
        self.shard_K = sizes_SK.argmax(0)
        before_K = (sizes_SK.cumsum(1) - sizes_SK)[self.shard_K, np.arange(len(self.sizes_K))]
        self.codes_K = before_K * (self.code_words + 1)
        self.ids_K = self.codes_K + self.sizes_K * self.code_words
        self.words_S = sizes_SK.sum(1) * (self.code_words + 1)


def write_lists(
    merge: Merge,
    blocks: Sequence[Path],
    kept: Callable[[np.ndarray], np.ndarray],
    codebook: Codebook,
    filing: Filing,
    vocabulary: int,
) -> int:
    """Of the entries that are `kept`, from blocks sorted by list and id. It gives their number."""
    lists = len(filing.keys_KD)
    homes = shard_folders(merge.folder)
    sizes_K = summed(merge.ranks, lambda some: np.bincount(kept(some)["list"], None, lists), blocks)
    ranges = portions(sizes_K, 1 if len(homes) == 1 else len(homes) * FEWEST_PORTIONS)
    sizes_SK = np.zeros((len(homes), lists), np.int64)
    for number, some in enumerate(ranges):
        sizes_SK[number % len(homes), some] = sizes_K[some]
    layout = Layout(sizes_SK, codebook.code_bytes)
    record = np.dtype([("token", "<i4"), ("slice", slice_dtype(lists))])
    by_list = SortedBlocks(blocks, "list")

    def begin() -> None:
        for home, own_K, words in zip(homes, sizes_SK, layout.words_S, strict=True):
            new_file(home / DATA_FILE, WORD * max(int(words), layout.code_words))
            codebook.save_with_lists(home / INDEX_FILE, home / DATA_FILE, own_K, filing)

    def write_short(some: range) -> Iterator[np.ndarray]:
        entries = kept(by_list.read(some)[1])
        entries = entries.take(entries["list"].argsort(kind="stable"))
        words = []
        for number, own in zip(some, np.split(entries, sizes_K[some].cumsum()[:-1]), strict=False):
            if len(own):
                words += _sorted_columns(own)
                yield _slices(words[-1], number, record)
        if words:
            first = entries["list"][0]
            path = homes[layout.shard_K[first]] / DATA_FILE
            write_at(path, WORD * int(layout.codes_K[first]), np.concatenate(words))

    def write_long(number: int) -> np.ndarray:
        path = homes[layout.shard_K[number]] / DATA_FILE
        records = [np.empty(0, record)]
        done = 0
        for some in map(kept, in_portions(by_list.views(range(number, number + 1))[1], "id")):
            if len(some):
                codes, ids = _sorted_columns(some)
                write_at(path, WORD * int(layout.codes_K[number] + done * layout.code_words), codes)
                write_at(path, WORD * int(layout.ids_K[number] + done), ids)
                records.append(_slices(ids, number, record, done))
                done += len(ids)
        # A token's entries may lie in several portions.
        pieces = np.concatenate(records)
        whole = pieces[np.diff(pieces["token"], prepend=-1) != 0]
        whole["slice"]["size"] = np.diff(whole["slice"]["first"], append=done)
        return whole

    def write(some: range) -> np.ndarray:
        """It gives these lists' slices, sorted by token. Only the last can exceed a portion."""
        found = np.concatenate([*write_short(some[:-1]), write_long(some[-1])])
        return found[found["token"].argsort(kind="stable")]

    _write_directory(merge, merge.stage("lists", begin, write, ranges), lists, vocabulary)
    return int(sizes_K.sum())


def _sorted_columns(entries: np.ndarray) -> list[np.ndarray]:
    order = entries["id"].argsort()
    return [entries["code"].take(order, 0).ravel(), entries["id"].take(order)]


def _slices(ids: np.ndarray, number: int, record: np.dtype, before: int = 0) -> np.ndarray:
    """Of one sorted list, or of a part that has so many entries `before` it."""
    if (ids[1:] <= ids[:-1]).any() or before + len(ids) >= 1 << 32:
        raise RuntimeError(f"list {number} holds a position twice, or is too long")
    tokens = unpack_ids(ids)[0]
    firsts = np.flatnonzero(np.diff(tokens, prepend=-1))
    records = np.empty(len(firsts), record)
    records["token"] = tokens[firsts]
    records["slice"]["list"] = number
    records["slice"]["first"] = before + firsts
    records["slice"]["size"] = np.diff(firsts, append=len(ids))
    return records


def _write_directory(merge: Merge, written: list[Path], lists: int, vocabulary: int) -> None:
    def count(records: np.ndarray) -> np.ndarray:
        weights = None, records["slice"]["size"]
        return np.array([np.bincount(records["token"], one, vocabulary) for one in weights], int)

    slices_V, counts_V = summed(merge.ranks, count, written)
    by_token = SortedBlocks(written, "token")

    def begin() -> None:
        np.save(merge.folder / DIRECTORY_FILE, np.stack([slices_V.cumsum() - slices_V, counts_V]))
        new_array(merge.folder / SLICES_FILE, slice_dtype(lists), int(slices_V.sum()))

    def write(tokens: range) -> None:
        before, records = by_token.read(tokens)
        slices = records["slice"][records["token"].argsort(kind="stable")]
        write_rows(merge.folder / SLICES_FILE, before, slices)

    merge.stage("directory", begin, write, portions(slices_V))


class Lists:
    """Memory-mapped."""

    def __init__(self, folder: Path, entries: int, shrinkage: float) -> None:
        homes = shard_folders(folder)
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
        self._slices = at_random(mapped(folder / SLICES_FILE))
        self._first_slice_V, self.counts_V = np.array(mapped(folder / DIRECTORY_FILE))
        self._end_slice_V = np.append(self._first_slice_V[1:], len(self._slices))
        if self.counts_V.sum() != entries or (self._end_slice_V < self._first_slice_V).any():
            raise damaged(folder / DIRECTORY_FILE, "it does not fit the lists", REBUILD)

    def select(self, probes: Probes) -> Selection:
        if isinstance(probes, ByPrototype):
            owners, places, counts = evenly(self.sizes[probes.prototypes], probes.limit)
            return Selection(owners, probes.prototypes[owners], places, counts)
        if isinstance(probes, AtPositions):
            return self._at_positions(probes)
        firsts, ends = self._first_slice_V[probes.tokens], self._end_slice_V[probes.tokens]
        pages = map(np.arange, firsts, ends, repeat(_SLICES_IN_A_PAGE))
        fetch(self._slices, np.concatenate([[0], *pages]))
        by_probe = [self._slices[first:end] for first, end in zip(firsts, ends, strict=True)]
        if isinstance(probes, NearestByToken):
            return self._nearest_first(probes, by_probe)
        slices = np.concatenate([self._slices[:0], *by_probe])
        which, ranks, counts = evenly(slices["size"], probes.limit)
        owners = turns(ends - firsts)[0].take(which)
        return Selection.within(slices.take(which), owners, ranks, counts)

    def _nearest_first(self, probes: NearestByToken, by_probe: list[np.ndarray]) -> Selection:
        available = self.counts_V[probes.tokens]
        allowed = quotas(available, probes.weights, probes.limit)
        for probe in np.flatnonzero(allowed < available).tolist():
            cosines = probes.cosines_TK[probes.rows[probe]].take(by_probe[probe]["list"])
            by_probe[probe] = by_probe[probe].take(np.argsort(-cosines))
        owners, ranks, counts = sampled(available, allowed, np.random.default_rng(probes.seed))
        slices = np.concatenate(by_probe)
        edges = np.append(0, slices["size"].cumsum(dtype=np.int64))
        ranks += (available.cumsum() - available).take(owners)
        which = edges[:-1].searchsorted(ranks, "right") - 1
        return Selection.within(slices.take(which), owners, ranks - edges.take(which), counts)

    def _at_positions(self, probes: AtPositions) -> Selection:
        """Nothing records a position's list, so its token's slices are searched for it."""
        ids, firsts, back = np.unique(pack_ids(probes.tokens, probes.positions), True, True)
        tokens = probes.tokens[firsts]
        lists, places = np.full((2, len(ids)), -1)
        for is_likely in (True, False):
            owners, slices = [np.empty(0, int)], [self._slices[:0]]
            for token in np.unique(tokens[lists < 0]):
                own = np.flatnonzero((tokens == token) & (lists < 0))
                some = self._slices[self._first_slice_V[token] : self._end_slice_V[token]]
                is_tried_NK = np.full((len(own), len(self.sizes)), not is_likely)
                np.put_along_axis(is_tried_NK, probes.likely_NP[firsts[own]], is_likely, 1)
                rows, slots = is_tried_NK[:, some["list"]].nonzero()
                owners.append(own[rows])
                slices.append(some[slots])
            found = self._bisected(np.concatenate(slices), ids, np.concatenate(owners))
            lists[found.probes], places[found.probes] = found.lists, found.places
        kept = np.flatnonzero(lists[back] >= 0)
        return Selection(kept, lists[back[kept]], places[back[kept]], np.zeros(len(kept)))

    def _bisected(self, slices: np.ndarray, ids: np.ndarray, owners: np.ndarray) -> Selection:
        """Each slice is searched for its owner's id. Those that lack it are left out."""
        lists, places, sizes = (slices[key].astype(np.int64) for key in ("list", "first", "size"))
        starts, wanted = self._layout.ids_K.take(lists, mode="clip"), ids[owners]
        while len(rows := np.flatnonzero(sizes > 1)):
            halves = sizes[rows] // 2
            middles = self._read(self._words, lists[rows], starts[rows] + places[rows] + halves)
            places[rows] += halves * (middles <= wanted[rows])
            sizes[rows] -= halves
        hits = np.flatnonzero(self._read(self._words, lists, starts + places) == wanted)
        return Selection(owners[hits], lists[hits], places[hits], np.zeros(len(hits)))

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
