"""Query times on a smaller and a larger index, and our scans beside FAISS's own search."""

import ctypes
import mmap
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import faiss
import numpy as np
import psutil

from attribution.aggregate import Aggregator
from attribution.index.lists import INDEX_FILE
from attribution.index.probes import ByPrototype
from attribution.index.search import Index, segment_path
from attribution.scorers import Scorer
from attribution.scorers.influence import probes_of
from attribution.scorers.scores import Scope
from benchmarks.timing import interleaved_rounds, speed_against
from prism import limits
from prism.query import Query, with_readings, with_states
from prism.storage import files_in
from prism.terminal import output_sent_to

_TOP, _SHORTLIST, _PROTOTYPES = 10, 48, 64


def query_times(indexes: dict[str, Index], queries: list[Query]) -> dict[str, Any]:
    """Medians of the default method's ranking, in seconds. The indexes take each query in turn."""
    scorers = {name: Scorer("profile", index) for name, index in indexes.items()}
    found: dict[str, dict[str, list[float]]] = {name: {} for name in indexes}
    for query in queries:
        for name, index in indexes.items():
            aggregator = Aggregator(index, [], scorers[name], "passage", None, _TOP)
            _evict([index.folder, index.segments[0].corpus.path])
            for state in ("cold", "warm"):
                started, read = time.perf_counter(), psutil.Process().io_counters().read_bytes
                [(_, scores)] = scorers[name]([query], Scope())
                aggregator.totals(scores, True).best(1, _TOP)
                found[name].setdefault(state, []).append(time.perf_counter() - started)
                read = psutil.Process().io_counters().read_bytes - read
                found[name].setdefault(f"{state}_bytes_read", []).append(read)
    return {name: {key: median(some) for key, some in one.items()} for name, one in found.items()}


def _evict(folders: list[Path]) -> None:
    """Linux keeps a file's pages in its cache while a process has them mapped."""
    files = {str(path.resolve()) for folder in folders for path in files_in(folder)}
    for region in psutil.Process().memory_maps(grouped=False):
        if region.path in files:
            start, end = (int(edge, 16) for edge in region.addr.split("-"))
            size = ctypes.c_size_t(end - start)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, mmap.MADV_DONTNEED)
    for name in files:
        with Path(name).open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def against_faiss(index: Index, queries: list[Query], rounds: int) -> dict[str, Any]:
    """How many times as fast our scan is, on as many entries.

    `neighbours` are the nearest in one list. `tokens` are a query's entries: for each token, FAISS
    searches its range of ids in the lists that we read for it.
    """
    flags = faiss.IO_FLAG_ONDISK_SAME_DIR | faiss.IO_FLAG_READ_ONLY
    with output_sent_to(2):
        whole: Any = faiss.read_index(str(segment_path(index.folder, 0) / INDEX_FILE), flags)
    lists, ours, theirs, read = faiss.downcast_index(whole.index_ivf), [], [], 0
    for query in with_readings(index.bank, with_states(index.lm.model, queries)):
        probes, _ = probes_of(index, query, Scope())
        directions_TE = index.whitening.directions(query.states_TD).cpu().numpy()
        ours.append(partial(index.search, probes, directions_TE))
        found = list(ours[-1]())
        owners, homes, counts = (
            np.concatenate([getattr(entries, name) for entries in found])
            for name in ("probes", "prototypes", "counts")
        )
        read += len(owners)
        padded_TE = np.pad(directions_TE, [(0, 0), (0, lists.d - directions_TE.shape[1])])
        for probe in np.unique(owners):
            own, first = owners == probe, int(probes.tokens[probe]) * limits.POSITIONS
            # Where we read part of a token's entries in its lists, FAISS reads as large a part.
            ids = range(first, first + int(index.sizes_K.sum() * own.sum() / counts[own].sum()))
            row = padded_TE[probes.rows[probe]]
            theirs.append(_search(lists, row, ids, np.unique(homes[own]), int(own.sum())))
    if not 0.8 * read < sum(search() for search in theirs) <= read:
        raise SystemExit("FAISS read other entries than we did, so its time means nothing")
    prototypes = np.linspace(0, len(index.sizes_K) - 1, _PROTOTYPES).astype(int).tolist()
    bank = index.bank
    centres_NE = index.whitening.directions(bank.centre_D + bank.prototypes_KD).cpu().numpy()

    def scan() -> None:
        for one in prototypes:
            for some in index.search(ByPrototype(np.array([one]), np.inf), centres_NE[[one]]):
                np.argsort(-some.cosines)[:_SHORTLIST]

    work: dict[str, Callable[[], object]] = {
        "tokens": lambda: [list(search()) for search in ours],
        "tokens by FAISS": lambda: [search() for search in theirs],
        "neighbours": scan,
        "neighbours by FAISS": lambda: [
            list(index.nearest(one, centres_NE[one], _SHORTLIST)) for one in prototypes
        ],
    }
    times = interleaved_rounds(work, rounds)
    return {name: speed_against(times, name, f"{name} by FAISS") for name in list(work)[::2]}


def _search(
    lists: Any, direction_E: np.ndarray, ids: range, homes: np.ndarray, count: int
) -> Callable[[], int]:
    given: dict[str, Any] = {"sel": faiss.IDSelectorRange(ids.start, ids.stop, True)}
    settings = faiss.SearchParametersIVF(**given | {"nprobe": len(homes)})
    scores, found = np.empty(count, np.float32), np.empty(count, np.int64)
    arrays = homes, np.zeros(len(homes), np.float32), scores, found

    def search() -> int:
        query, pointers = faiss.swig_ptr(direction_E), map(faiss.swig_ptr, arrays)
        lists.search_preassigned_c(1, query, count, *pointers, False, settings)
        return int(np.count_nonzero(found >= 0))

    return search
