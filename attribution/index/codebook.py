"""The FAISS index that describes a segment's lists, and its codes. Only this module imports FAISS.

A code is a product code of a state's direction. Its last byte is the model's error, on an even
scale, so an entry with a small error keeps as good a direction as any other.
"""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# isort: split
# On macOS the two libraries clash over OpenMP unless torch comes first.
import faiss

from prism.compute.runtime import chunks
from prism.errors import PrismError
from prism.storage.files import damaged
from prism.terminal import output_sent_to

_LEVELS = 256
# A byte tells little about more dimensions than this, so the weakest are dropped.
_MOST_DIMENSIONS_PER_BYTE = 8
# A quarter to a third of FAISS's defaults, to keep a small index quick to build.
_K_MEANS_ROUNDS = 8
_K_MEANS_POINTS_PER_CENTROID = 64
_NEIGHBOURS = 10
# A list is copied to the GPU for each search, which pays only for a long one. FAISS's kernels there
# take only these lengths of code, and give at most so many neighbours.
_FEWEST_FOR_A_GPU = 1 << 20
_GPU_CODE_BYTES = range(8, 49, 8)
_MOST_GPU_NEIGHBOURS = 2048


def dimensions_kept(width: int, code_bytes: int) -> int:
    return min(width, _MOST_DIMENSIONS_PER_BYTE * (code_bytes - 1))


def _exact_index(width: int, metric: int, gpu: int | None) -> Any:
    return _placed(faiss.IndexFlat(width, metric), gpu)


def _placed(index: Any, gpu: int | None) -> Any:
    if gpu is None:
        return index
    if gpu >= faiss.get_num_gpus():
        raise PrismError(f"FAISS sees no GPU {gpu}. Install faiss-gpu, and check the driver.")
    return faiss.index_cpu_to_gpu(_gpu_resources(), gpu, index)


@cache
def _gpu_resources() -> Any:
    return faiss.StandardGpuResources()


def _gpu_for_faiss(device: torch.device) -> int | None:
    is_seen = device.type == "cuda" and (device.index or 0) < faiss.get_num_gpus()
    return device.index or 0 if is_seen else None


@dataclass(frozen=True)
class Filing:
    """How FAISS's own search gets from a state `z` to its lists, and to what codes stand for.

    The lists are those with the largest `(z - centre) · key`. Codes are of `(z - mean) projection`.
    """

    centre_D: np.ndarray
    keys_KD: np.ndarray
    mean_D: np.ndarray
    projection_DE: np.ndarray


class Codebook:
    """Decoded directions are shorter than the true ones, by `shrinkage`. Cosines undo that."""

    def __init__(self, index: Any, shrinkage: float) -> None:
        self.shrinkage = shrinkage
        # A segment's file has a `Filing` around the lists, which owns them and so must be kept.
        self._owner = index
        index = faiss.downcast_index(getattr(index, "index_ivf", index))
        self._index: Any = index
        self.code_bytes: int = index.code_size
        centroids = faiss.vector_to_array(index.pq.centroids)
        self._centroids_MLs = torch.from_numpy(centroids).view(self.code_bytes, _LEVELS, -1)[:-1]

    @classmethod
    def train(
        cls, lists: int, sample_TE: np.ndarray, code_bytes: int, device: torch.device
    ) -> "Codebook":
        step = -(-sample_TE.shape[1] // (code_bytes - 1))
        centroids = np.zeros((code_bytes, _LEVELS, step), np.float32)
        centroids[-1, :, 0] = np.linspace(0, 1, _LEVELS)
        if step == 1:
            # Denser near zero, where most coordinates of a direction lie, and zero is exact.
            even = np.arange(-_LEVELS // 2, _LEVELS // 2) / (_LEVELS // 2 - 1)
            centroids[:-1, :, 0] = np.sinh(3 * even) / np.sinh(3)
        else:
            # The last bytes may be for padding alone, on which k-means is at its slowest.
            used = -(-sample_TE.shape[1] // step)
            quantiser = faiss.ProductQuantizer(used * step, used, 8)
            quantiser.cp.niter = _K_MEANS_ROUNDS
            quantiser.cp.min_points_per_centroid = 1
            quantiser.cp.max_points_per_centroid = _K_MEANS_POINTS_PER_CENTROID
            assigner = _exact_index(step, faiss.METRIC_L2, _gpu_for_faiss(device))
            quantiser.assign_index = assigner
            repeats = -(-_LEVELS // len(sample_TE))
            quantiser.train(_padded(np.tile(sample_TE, (repeats, 1)), quantiser.d))
            centroids[:used] = faiss.vector_to_array(quantiser.centroids).reshape(-1, _LEVELS, step)
        index = _empty_index(code_bytes * step, lists, code_bytes)
        faiss.copy_array_to_vector(centroids.flatten(), index.pq.centroids)
        codebook = cls(index, 1.0)
        sample_TE = sample_TE[:: -(-len(sample_TE) // 4096)]
        codes = codebook.encode(*_with_full_errors(sample_TE, device))
        decoded_TE = codebook.decode(codes)[:, : sample_TE.shape[1]]
        if (size := float(np.square(sample_TE).sum())) > 0:
            codebook.shrinkage = float((decoded_TE * sample_TE).sum()) / size
        return codebook

    @classmethod
    def open(cls, path: Path, shrinkage: float) -> "Codebook":
        try:
            # FAISS announces what it does with files on disk, and cannot be asked not to.
            with Path(os.devnull).open("w") as nowhere, output_sent_to(nowhere.fileno()):
                flags = faiss.IO_FLAG_ONDISK_SAME_DIR | faiss.IO_FLAG_READ_ONLY
                return cls(faiss.read_index(str(path), flags), shrinkage)
        except RuntimeError as error:
            raise damaged(path, str(error).rpartition("failed: ")[2].strip()[:120]) from None

    def save(self, path: Path) -> None:
        """Through Python, so that a full disk is an ordinary OSError."""
        path.write_bytes(faiss.serialize_index(self._without_lists()).data)

    def _without_lists(self, lists: int | None = None) -> Any:
        index = _empty_index(self._index.d, lists or self._index.nlist, self.code_bytes)
        index.pq = self._index.pq
        return index

    def save_with_lists(self, path: Path, data: Path, sizes_K: np.ndarray, filing: Filing) -> None:
        """As the index of the lists in `data`: each list's codes and then its ids, with no gaps."""
        index = self._without_lists()
        width = len(filing.centre_D)
        lists = faiss.OnDiskInvertedLists(index.nlist, self.code_bytes, data.name)
        sizes = sizes_K.astype(np.uint64)
        lists.set_all_lists_sizes(faiss.swig_ptr(sizes))
        lists.totsize = data.stat().st_size
        index.ntotal = int(sizes.sum())
        index.replace_invlists(lists)
        centring = faiss.CenteringTransform(width)
        centring.train(filing.centre_D[None])
        keys = faiss.IndexFlatIP(width)
        keys.add(filing.keys_KD)
        whitening = faiss.LinearTransform(width, index.d, True)
        matrix_DE = _padded(filing.projection_DE, index.d)
        faiss.copy_array_to_vector(matrix_DE.T.flatten(), whitening.A)
        faiss.copy_array_to_vector(-filing.mean_D @ matrix_DE, whitening.b)
        whitening.is_trained = True
        quantiser = faiss.IndexPreTransform(centring, keys)
        # FAISS's type stubs lack the third argument.
        whole = faiss.IndexIVFIndependentQuantizer(quantiser, index, whitening)  # type: ignore[call-arg]
        path.write_bytes(faiss.serialize_index(whole).data)

    def nearest(
        self, number: int, direction_E: np.ndarray, count: int, device: torch.device
    ) -> tuple[np.ndarray, np.ndarray]:
        """FAISS's search of one list: the ids of the nearest codes, and their cosines."""
        size = self._index.invlists.list_size(number)
        gpu = _gpu_for_faiss(device)
        if not (count := min(count, size)):
            return np.empty(0, np.int64), np.empty(0, np.float32)
        query = _padded(direction_E[None] / self.shrinkage, self._index.d)
        fits = self.code_bytes in _GPU_CODE_BYTES and count <= _MOST_GPU_NEIGHBOURS
        if gpu is not None and fits and size >= _FEWEST_FOR_A_GPU:
            cosines, ids = _placed(self._one_list(number), gpu).search(query, count)
        else:
            lists = np.array([[number]])
            cosines, ids = self._index.search_preassigned(query, count, lists, 0 * query[:, :1])
        return ids[0], cosines[0]

    def _one_list(self, number: int) -> Any:
        """A GPU takes only codes of residuals, so these are taken from the origin."""
        index = self._without_lists(1)
        lists = self._index.invlists
        index.quantizer.add(np.zeros((1, index.d), np.float32))
        index.by_residual = True
        index.ntotal = lists.list_size(number)
        index.invlists.add_entries(0, index.ntotal, lists.get_ids(number), lists.get_codes(number))
        return index

    def list_sizes(self) -> np.ndarray:
        return np.fromiter(map(self._index.invlists.list_size, range(self._index.nlist)), np.int64)

    def encode(self, directions_TE: Tensor, errors_T: Tensor) -> np.ndarray:
        """Where the directions are. FAISS would copy each byte's part to a GPU and back."""
        quantiser = self._index.pq
        vectors_TE = F.pad(directions_TE.float(), (0, quantiser.d - directions_TE.shape[1]))
        vectors_TE[:, -quantiser.dsub] = errors_T
        if vectors_TE.is_cpu:
            return quantiser.compute_codes(vectors_TE.contiguous().numpy())
        centroids = faiss.vector_to_array(quantiser.centroids).reshape(self.code_bytes, _LEVELS, -1)
        # TF32 would be too coarse for the distances between near centroids.
        centroids_MLs = torch.from_numpy(centroids).to(vectors_TE.device, torch.float64)
        squares_M1L = centroids_MLs.square().sum(-1)[:, None]
        codes = []
        for part in chunks(len(vectors_TE), self.code_bytes * _LEVELS, vectors_TE.device):
            pieces_MTs = (
                vectors_TE[part].double().unflatten(1, (self.code_bytes, -1)).transpose(0, 1)
            )
            distances_MTL = torch.baddbmm(squares_M1L, pieces_MTs, centroids_MLs.mT, alpha=-2)
            codes.append(distances_MTL.argmin(-1).T.byte())
        return torch.cat(codes).cpu().contiguous().numpy()

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """The directions, padded with zeros."""
        quantiser = self._index.pq
        return quantiser.decode(np.ascontiguousarray(codes))[:, : -quantiser.dsub]

    @staticmethod
    def errors(codes: np.ndarray) -> np.ndarray:
        return codes[:, -1] * np.float32(1 / (_LEVELS - 1))

    def cosines(
        self, directions_TE: np.ndarray, places: np.ndarray, codes: np.ndarray
    ) -> np.ndarray:
        """Between each code and the direction at its place, by tables of partial products."""
        tables_MTL = self._pieces(directions_TE) @ self._centroids_MLs.mT
        parts, count, _ = tables_MTL.shape
        lookups = codes[:, :-1] + np.arange(parts, dtype=np.int32) * (count * _LEVELS)
        lookups += (places.astype(np.int32) * _LEVELS)[:, None]
        sums = F.embedding_bag(torch.from_numpy(lookups), tables_MTL.view(-1, 1), mode="sum")
        return sums.numpy()[:, 0]

    @staticmethod
    def lookups(codes: np.ndarray) -> np.ndarray:
        """The codes as `all_cosines` takes them."""
        return codes[:, :-1] + np.arange(codes.shape[1] - 1, dtype=np.int32) * _LEVELS

    def all_cosines(self, directions_TE: np.ndarray, lookups: np.ndarray) -> np.ndarray:
        """A row for each direction, and a column for each code. One lookup serves all the rows."""
        tables_MLT = self._centroids_MLs @ self._pieces(directions_TE).mT
        sums_NT = F.embedding_bag(torch.from_numpy(lookups), tables_MLT.flatten(0, 1), mode="sum")
        return sums_NT.T.contiguous().numpy()

    def _pieces(self, directions_TE: np.ndarray) -> Tensor:
        """For each byte of a code, each direction's part."""
        parts, _, step = self._centroids_MLs.shape
        padded = torch.from_numpy(_padded(directions_TE / self.shrinkage, parts * step))
        return padded.view(-1, parts, step).transpose(0, 1)


def _empty_index(width: int, lists: int, code_bytes: int) -> Any:
    """Its own quantiser is empty: lists are chosen from the whole state, which codes leave out."""
    coarse = faiss.IndexFlatIP(width)
    index = faiss.IndexIVFPQ(coarse, width, lists, code_bytes, 8, faiss.METRIC_INNER_PRODUCT)
    index.by_residual = False
    index.is_trained = True
    return index


def _with_full_errors(directions_TE: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.tensor(directions_TE, device=device), torch.ones(len(directions_TE), device=device)


def _padded(vectors: np.ndarray, width: int) -> np.ndarray:
    padded = np.zeros((len(vectors), width), np.float32)
    padded[:, : vectors.shape[1]] = vectors
    return padded


def _nearest_neighbours(
    vectors: np.ndarray, queries: np.ndarray, count: int, gpu: int | None
) -> np.ndarray:
    """Exact search by inner product, on the CPU or on one GPU."""
    index = _exact_index(vectors.shape[1], faiss.METRIC_INNER_PRODUCT, gpu)
    index.add(vectors)
    return index.search(queries, count)[1]


def missed_neighbours(gpu: int | None) -> float:
    """The share that FAISS misses: on the CPU against NumPy, or on a GPU against the CPU."""
    draw = np.random.default_rng(0)
    vectors, queries = (draw.standard_normal((rows, 64), np.float32) for rows in (20_000, 200))
    if gpu is None:
        expected = np.argsort(-(queries @ vectors.T))[:, :_NEIGHBOURS]
    else:
        expected = _nearest_neighbours(vectors, queries, _NEIGHBOURS, None)
    found = _nearest_neighbours(vectors, queries, _NEIGHBOURS, gpu)
    return 1 - float((found[:, :, None] == expected[:, None, :]).any(-1).mean())


def coding_errors(device: torch.device) -> tuple[float, float]:
    """Of codes that FAISS learns and makes on this device: their squared error over that of the
    CPU's; and the largest error in the best cosines that its search of a long list gives."""
    draw = np.random.default_rng(0)
    vectors = draw.standard_normal((4096, 120), np.float32) / 11
    errors = []
    for place in (torch.device("cpu"), device):
        codebook = Codebook.train(1, vectors, 16, place)
        codes = codebook.encode(*_with_full_errors(vectors, place))
        errors.append(float(np.square(codebook.decode(codes) - vectors).sum()))
    codes = draw.integers(_LEVELS, size=(_FEWEST_FOR_A_GPU, 16), dtype="u1")
    ids = np.arange(_FEWEST_FOR_A_GPU)
    codebook._index.invlists.add_entries(0, len(ids), faiss.swig_ptr(ids), faiss.swig_ptr(codes))
    best = -np.sort(-codebook.cosines(vectors[:1], 0 * ids, codes))[:_NEIGHBOURS]
    found = codebook.nearest(0, vectors[0], _NEIGHBOURS, device)[1]
    return errors[1] / errors[0], float(np.abs(found - best).max())
