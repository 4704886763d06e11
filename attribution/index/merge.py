"""From blocks of entries in corpus order to a segment's sorted lists, on disk throughout."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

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

_SLICES_AT_ONCE = 1 << 17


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
        places = next_places(lists, filled_K)
        words[layout.ids_K[lists] + places] = entries["id"]
        for word in range(layout.code_words):
            at = layout.codes_K[lists] + places * layout.code_words + word
            words[at] = entries["code"][:, word]
    with tempfile.TemporaryFile(dir=folder) as found:
        record = np.dtype([("token", "<i4"), ("slice", slice_dtype(len(sizes_K)))])
        slices_V, counts_V = np.zeros((2, vocabulary), np.int64)
        for number in np.flatnonzero(sizes_K).tolist():
            records = _sort_list(*layout.views(words, number), number, record)
            slices_V[records["token"]] += 1
            counts_V[records["token"]] += records["slice"]["size"]
            found.write(records.tobytes())
        first_V = slices_V.cumsum() - slices_V
        np.save(folder / DIRECTORY_FILE, np.stack([first_V, counts_V]))
        _write_by_token(found, record, first_V, int(slices_V.sum()), folder / SLICES_FILE)
    codebook.save_with_lists(folder / INDEX_FILE, folder / DATA_FILE, sizes_K)
    return int(sizes_K.sum())


def _new_map(path: Path, words: int) -> np.ndarray:
    mapped = np.memmap(path, np.int64, "w+", shape=words)
    reserve(path)
    return np.asarray(mapped)


def next_places(keys: np.ndarray, filled: np.ndarray) -> np.ndarray:
    """A free place for each item among those with its key, in order. Updates `filled`."""
    counts = np.bincount(keys, minlength=len(filled))
    ranks = np.empty(len(keys), np.int64)
    ranks[keys.argsort(kind="stable")] = np.arange(len(keys))
    places = ranks + (filled - (counts.cumsum() - counts))[keys]
    filled += counts
    return places


def _sort_list(ids: np.ndarray, codes: np.ndarray, number: int, record: np.dtype) -> np.ndarray:
    """Sorts in place, and returns the list's slices."""
    order = ids.argsort()
    ids[:], codes[:] = ids[order], codes.take(order, 0)
    if (ids[1:] <= ids[:-1]).any() or len(ids) >= 1 << 32:
        raise RuntimeError(f"list {number} holds a position twice, or is too long")
    tokens = unpack_ids(ids)[0]
    edges = np.concatenate([[0], np.flatnonzero(tokens[1:] != tokens[:-1]) + 1, [len(ids)]])
    records = np.empty(len(edges) - 1, record)
    records["token"] = tokens[edges[:-1]]
    slices = records["slice"]
    slices["list"], slices["first"], slices["size"] = number, edges[:-1], np.diff(edges)
    return records


def _write_by_token(
    found: IO[bytes], record: np.dtype, first_V: np.ndarray, count: int, path: Path
) -> None:
    slices = new_array(path, record["slice"], count)
    found.seek(0)
    filled_V = first_V.copy()
    while data := found.read(_SLICES_AT_ONCE * record.itemsize):
        records = np.frombuffer(data, record)
        slices[next_places(records["token"], filled_V)] = records["slice"]
