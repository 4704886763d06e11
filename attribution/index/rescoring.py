"""Running the model again on sequences of the corpus, for what the index does not store."""

import threading
from collections import OrderedDict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from attribution.index.coverage import Part
from prism.compute.runtime import Runtime
from prism.compute.states import States, pass_over
from prism.inference.lm import LanguageModel
from prism.terminal import progress

_KEPT_BYTES = 1 << 28


class Rescorer:
    """`derive` makes tensors with a row for each state. Those of recent sequences are kept."""

    def __init__(self, lm: LanguageModel, derive: Callable[[States], tuple[Tensor, ...]]) -> None:
        self._lm = lm
        self._derive = derive
        self._kept: OrderedDict[tuple[Part, int], tuple[Tensor, ...]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def read(self, part: Part, numbers: np.ndarray) -> tuple[np.ndarray, list[Tensor]]:
        """The indexed positions in these sorted sequences, and what was derived at each."""
        with self._lock:
            keys = [(part, number) for number in numbers.tolist()]
            self._fill(part, np.array([key[1] for key in keys if key not in self._kept], int))
            for key in keys:
                self._kept.move_to_end(key)
            positions, *derived = map(
                torch.cat, zip(*map(self._kept.__getitem__, keys), strict=True)
            )
            while self._bytes > _KEPT_BYTES:
                self._bytes -= sum(tensor.nbytes for tensor in self._kept.popitem(last=False)[1])
        return positions.numpy(), derived

    def at(self, part: Part, positions: np.ndarray) -> list[Tensor]:
        found, derived = self.read(part, np.unique(part.sequences.locate(positions)[0]))
        return [tensor[found.searchsorted(positions)] for tensor in derived]

    @torch.no_grad()
    def _fill(self, part: Part, numbers: np.ndarray) -> None:
        if len(numbers) == 0:
            return
        model = self._lm.model
        sequences = part.sequences
        done = 0
        with progress("Rescoring", sequences.token_count(numbers)) as report:
            for read in pass_over(model.states, sequences, numbers, Runtime(model.device)):
                states = read.where(part.positions.contains(read.positions_T))
                owners, sizes = np.unique(
                    sequences.locate(states.positions_T)[0], return_counts=True
                )
                tensors = (torch.from_numpy(states.positions_T), *self._derive(states))
                pieces = zip(*(tensor.split(sizes.tolist()) for tensor in tensors), strict=True)
                for number, piece in zip(owners.tolist(), pieces, strict=True):
                    self._kept[part, number] = tuple(tensor.clone() for tensor in piece)
                    self._bytes += sum(tensor.nbytes for tensor in piece)
                done += len(read.positions_T)
                report(done, f"{done:,} tokens")
