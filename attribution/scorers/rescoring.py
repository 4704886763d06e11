"""Running the model again on sequences of the corpus, for what the index does not store."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attribution.index.search import Segment
from prism.runtime import Runtime
from prism.states import States, pass_over, sequences_at_once
from prism.token_model import TokenModel

_KEPT_BYTES = 1 << 28
MOST_DECODED = 20_000


class Rescorer:
    """`derive` makes tensors with a row for each state. Those of recent sequences are kept."""

    def __init__(self, lm: TokenModel, derive: Callable[[States], tuple[Tensor, ...]]) -> None:
        self._lm, self._derive = lm, derive
        self._kept: OrderedDict[tuple[Segment, int], tuple[Tensor, ...]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def read(self, segment: Segment, numbers: np.ndarray) -> tuple[np.ndarray, list[Tensor]]:
        """The indexed positions in these sorted sequences, and what was derived at each."""
        with self._lock:
            keys = [(segment, number) for number in numbers.tolist()]
            self._fill(segment, np.array([key[1] for key in keys if key not in self._kept], int))
            for key in keys:
                self._kept.move_to_end(key)
            positions, *derived = map(
                torch.cat, zip(*map(self._kept.__getitem__, keys), strict=True)
            )
            while self._bytes > _KEPT_BYTES:
                self._bytes -= sum(tensor.nbytes for tensor in self._kept.popitem(last=False)[1])
        return positions.numpy(), derived

    def at(self, segment: Segment, positions: np.ndarray) -> list[Tensor]:
        found, derived = self.read(segment, np.unique(segment.part.sequences.locate(positions)[0]))
        return [tensor[found.searchsorted(positions)] for tensor in derived]

    @torch.no_grad()
    def _fill(self, segment: Segment, numbers: np.ndarray) -> None:
        if len(numbers) == 0:
            return
        model, sequences = self._lm.model, segment.part.sequences
        batch_size = sequences_at_once(sequences, model.device)
        for read in pass_over(model.states, sequences, numbers, batch_size, Runtime(model.device)):
            states = read.where(segment.part.positions.contains(read.positions_T))
            owners, sizes = np.unique(sequences.locate(states.positions_T)[0], return_counts=True)
            tensors = (torch.from_numpy(states.positions_T), *self._derive(states))
            pieces = zip(*(tensor.split(sizes.tolist()) for tensor in tensors), strict=True)
            for number, piece in zip(owners.tolist(), pieces, strict=True):
                self._kept[segment, number] = tuple(tensor.clone() for tensor in piece)
                self._bytes += sum(tensor.nbytes for tensor in piece)


@dataclass(frozen=True)
class Neighbours:
    """Nearest first. `cosines` are between whitened states."""

    positions: np.ndarray
    cosines: np.ndarray


def nearest_contexts(
    indexed: Any,
    segment: Segment,
    prototypes: list[int],
    states_TD: Tensor,
    count: int,
    passes: Callable[[np.ndarray], np.ndarray] | None = None,
) -> list[Neighbours]:
    """For each prototype, up to `count` entries of its list, by nearness to its paired state."""
    directions_TE = indexed.index.whitening.directions(states_TD)
    shortlists = []
    for prototype, direction in zip(prototypes, directions_TE.cpu().numpy(), strict=True):
        positions, codes = segment.lists.sample(prototype, MOST_DECODED)
        if passes:
            kept = passes(positions)
            positions, codes = positions[kept], codes[kept]
        if len(positions) > count:
            decoded = segment.lists.codebook.decode(codes)[:, : len(direction)]
            rough = np.einsum("ne,e->n", decoded, direction)
            positions = positions[np.argsort(-rough, kind="stable")[:count]]
        shortlists.append(positions)
    wanted = np.concatenate([np.empty(0, np.int64), *shortlists])
    if len(wanted) == 0:
        return [Neighbours(wanted, np.empty(0))] * len(prototypes)
    [exact] = indexed.exact_directions.at(segment, wanted)
    found = []
    groups = exact.split([len(positions) for positions in shortlists])
    for positions, group, direction in zip(shortlists, groups, directions_TE, strict=True):
        cosines = (group @ direction).cpu().numpy()
        order = np.argsort(-cosines, kind="stable")
        found.append(Neighbours(positions[order], cosines[order]))
    return found
