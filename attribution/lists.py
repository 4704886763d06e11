"""Inverted lists in FAISS: list i is prototype i's neighbourhood. Only this module imports FAISS.

The head chooses the lists, never FAISS's own coarse search. Every list is sorted by id, which
FAISS relies on to find one token's entries and never checks: unsorted, it returns other tokens'.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

# On macOS the two libraries clash over OpenMP unless torch comes first.
import torch  # noqa: F401

from attribution import entry_ids
from prism.errors import PrismError
from prism.storage import damaged
from prism.terminal import output_sent_to

CODE_BYTES = 32
# Below this many entries size hardly matters, so they are kept in half precision.
FEWEST_FOR_PRODUCT_CODES = 200_000
_INDEX_FILE = "lists.faiss"
_DATA_FILE = "lists.ivfdata"


def _faiss() -> Any:
    import faiss

    return faiss


def entry_bytes(template: Path) -> int:
    return _read(template).code_size + 8


@contextmanager
def _hushed() -> Iterator[None]:
    """FAISS announces what it does with files on disk, and cannot be asked not to."""
    with Path(os.devnull).open("w") as nowhere, output_sent_to(nowhere.fileno()):
        yield


def train_template(path: Path, centroids: np.ndarray, vectors: np.ndarray, entries: int) -> None:
    """Write an empty index with a trained codebook. Every segment starts as a copy of it."""
    faiss = _faiss()
    size, width = centroids.shape
    coarse = faiss.IndexFlatIP(width)
    coarse.add(centroids)
    metric = faiss.METRIC_INNER_PRODUCT
    if entries >= FEWEST_FOR_PRODUCT_CODES and width > CODE_BYTES:
        index = faiss.IndexIVFPQ(coarse, width, size, CODE_BYTES, 8, metric)
        index.by_residual = False
        index.pq.cp.niter = 10
        index.pq.cp.min_points_per_centroid = 1
    else:
        kind = faiss.ScalarQuantizer.QT_fp16
        index = faiss.IndexIVFScalarQuantizer(coarse, width, size, kind, metric, False)
    index.train(vectors)
    _write(index, path)


def _write(index: Any, path: Path) -> None:
    """Through Python, so that a full disk is an ordinary OSError."""
    path.write_bytes(_faiss().serialize_index(index).data)


def _read(path: Path, flags: int = 0) -> Any:
    try:
        with _hushed():
            return _faiss().read_index(str(path), flags)
    except RuntimeError as error:
        raise damaged(path, str(error).rpartition("failed: ")[2].strip()[:120]) from None


def _list_arrays(index: Any, number: int) -> tuple[np.ndarray, np.ndarray]:
    """A list's ids and codes, as views into the index."""
    size = index.invlists.list_size(number)
    if size == 0:
        return np.empty(0, np.int64), np.empty((0, index.code_size), np.uint8)
    ids = _faiss().rev_swig_ptr(index.invlists.get_ids(number), size)
    codes = _faiss().rev_swig_ptr(index.invlists.get_codes(number), size * index.code_size)
    return ids, codes.reshape(size, -1)


class ListWriter:
    """Spills to shard files as it goes, so that a build's memory does not grow with the corpus."""

    def __init__(self, template: Path, folder: Path, spill_at: int = 2_000_000) -> None:
        self._template, self._folder, self._spill_at = template, folder, spill_at
        self._index = _read(template)
        self._shards: list[Path] = []

    def add(self, vectors: np.ndarray, ids: np.ndarray, lists: np.ndarray) -> None:
        pointer = _faiss().swig_ptr
        vectors = np.ascontiguousarray(vectors, np.float32)
        ids, lists = np.ascontiguousarray(ids, np.int64), np.ascontiguousarray(lists, np.int64)
        self._index.add_core(len(ids), pointer(vectors), pointer(ids), pointer(lists))
        if self._index.ntotal >= self._spill_at:
            self._spill()

    def _spill(self) -> None:
        if self._index.ntotal:
            self._shards.append(self._folder / f"shard-{len(self._shards)}.faiss")
            _write(self._index, self._shards[-1])
            self._index.reset()

    def finish(self) -> None:
        """Merge the shards into one file, and sort each list there: merging breaks the order."""
        faiss = _faiss()
        self._spill()
        shards = [_read(path, faiss.IO_FLAG_MMAP) for path in self._shards]
        sources = faiss.InvertedListsPtrVector()
        for shard in shards:
            sources.push_back(shard.invlists)
        index = _read(self._template)
        merged = faiss.OnDiskInvertedLists(
            index.nlist, index.code_size, str(self._folder / _DATA_FILE)
        )
        with _hushed():
            index.ntotal = merged.merge_from_multiple(sources.data(), sources.size())
        index.replace_invlists(merged)
        for number in range(index.nlist):
            ids, codes = _list_arrays(index, number)
            order = ids.argsort()
            ids[:], codes[:] = ids[order], codes[order]
            if (np.diff(ids) <= 0).any():
                raise RuntimeError(f"list {number} holds a position twice")
        _write(index, self._folder / _INDEX_FILE)
        del shards, sources
        for path in self._shards:
            path.unlink()


class Lists:
    """A finished segment's lists, memory-mapped."""

    def __init__(self, folder: Path, entries: int) -> None:
        faiss = _faiss()
        self._folder = folder
        flags = faiss.IO_FLAG_ONDISK_SAME_DIR | faiss.IO_FLAG_READ_ONLY
        self._index = _read(folder / _INDEX_FILE, flags)
        # Reading a mapped file beyond its end kills the process.
        needed = entries * (self._index.code_size + 8)
        if self._index.ntotal != entries or (folder / _DATA_FILE).stat().st_size < needed:
            raise damaged(folder / _DATA_FILE, "it is cut off")
        # Prefetching starts dozens of threads for each search, and reads lists whole.
        faiss.downcast_InvertedLists(self._index.invlists).prefetch_nthread = 0
        sizes = map(self._index.invlists.list_size, range(self._index.nlist))
        self.sizes = np.fromiter(sizes, np.int64)

    def search(
        self, vector: np.ndarray, lists: np.ndarray, token: int, most: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Positions and inner products of the best entries of one token in these lists."""
        faiss = _faiss()
        pointer = faiss.swig_ptr
        selector = faiss.IDSelectorRange(*entry_ids.token_range(token), True)
        parameters = faiss.SearchParametersIVF(sel=selector, nprobe=len(lists))
        vector = np.ascontiguousarray(vector, np.float32)
        lists = np.ascontiguousarray(lists, np.int64)
        unused = np.zeros(len(lists), np.float32)
        products, ids = np.empty(most, np.float32), np.empty(most, np.int64)
        self._index.search_preassigned_c(
            *(1, pointer(vector), most, pointer(lists), pointer(unused)),
            *(pointer(products), pointer(ids), False, parameters),
        )
        # FAISS fills unused places with -1.
        found = ids >= 0
        tokens, positions = entry_ids.unpack(ids[found])
        if (tokens != token).any():
            raise PrismError(f"{self._folder} is damaged: a list is out of order. Run prism index.")
        return positions, products[found]

    def ids(self, number: int) -> np.ndarray:
        """A view of the mapped file, which lasts only as long as this object."""
        return _list_arrays(self._index, number)[0]

    def decoded(self, number: int, most: int) -> tuple[np.ndarray, np.ndarray]:
        """The positions and stored vectors of a list, or of an even sample of a long one."""
        ids, codes = _list_arrays(self._index, number)
        stride = max(1, -(-len(ids) // most))
        codec = self._index.pq if hasattr(self._index, "pq") else self._index.sq
        return entry_ids.unpack(ids[::stride])[1], codec.decode(
            np.ascontiguousarray(codes[::stride])
        )


def nearest_neighbours(
    vectors: np.ndarray, queries: np.ndarray, count: int, gpu: int | None
) -> np.ndarray:
    """Exact search by inner product, on the CPU or on one GPU."""
    faiss = _faiss()
    index = faiss.IndexFlatIP(vectors.shape[1])
    if gpu is not None:
        if gpu >= faiss.get_num_gpus():
            raise PrismError(f"FAISS sees no GPU {gpu}. Install faiss-gpu, and check the driver.")
        resources = faiss.StandardGpuResources()
        index = faiss.index_cpu_to_gpu(resources, gpu, index)
    index.add(vectors)
    return index.search(queries, count)[1]
