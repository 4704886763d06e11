"""Finding the prototypes nearest to a key: by comparing all, or by FAISS once there are many."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prism.compute.runtime import chunks
from prism.head.kernels import largest

# Up to here, comparing all of them costs a 135M model under 3% of a generated token.
MOST_COMPARED = 16_384
_CELLS_SEARCHED = 8


class Search:
    """The cells' centres are keys themselves, so no statistic outlives a forgotten record's keys.

    Every device searches the same cells, so that a model predicts alike on all of them.
    """

    def __init__(self, keys_KE: Tensor) -> None:
        self._given = keys_KE
        self._keys_KE = keys_KE.float()
        self._cells = _in_cells(self._keys_KE) if len(keys_KE) > MOST_COMPARED else None

    def is_for(self, keys_KE: Tensor) -> bool:
        return keys_KE is self._given

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """A copy of a model makes its own."""

    def nearest(self, keys_TE: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Cosines and ids, nearest first."""
        if self._cells is None:
            return self._compared(keys_TE, count)
        found = self._cells.search(keys_TE.cpu().numpy(), count)
        cosines_Tn, ids_Tn = (torch.from_numpy(part).to(keys_TE.device) for part in found)
        if len(short := (ids_Tn[:, -1] < 0).nonzero()[:, 0]):
            cosines_Tn[short], ids_Tn[short] = self._compared(keys_TE[short], count)
        return cosines_Tn, ids_Tn

    def _compared(self, keys_TE: Tensor, count: int) -> tuple[Tensor, Tensor]:
        cosines, ids = [], []
        for part in chunks(len(keys_TE), len(self._keys_KE), keys_TE.device, least=128):
            cosines_TK = keys_TE[part] @ self._keys_KE.T
            ids_Tn = largest(cosines_TK, count)
            cosines_Tn, order_Tn = cosines_TK.gather(1, ids_Tn).sort(descending=True)
            cosines.append(cosines_Tn)
            ids.append(ids_Tn.gather(1, order_Tn))
        return torch.cat(cosines), torch.cat(ids)


def _in_cells(keys_KE: Tensor) -> Any:
    import faiss

    keys = np.ascontiguousarray(keys_KE.cpu().numpy())
    # With this many, the centres and the searched cells take about as long to compare.
    count = round(math.sqrt(_CELLS_SEARCHED * len(keys)))
    centres = faiss.IndexFlatIP(keys.shape[1])
    # Prototypes stand in the order of a hash, so the first ones are a random sample.
    centres.add(keys[:count])
    cells = faiss.IndexIVFFlat(centres, keys.shape[1], count, faiss.METRIC_INNER_PRODUCT)
    cells.add(keys)
    cells.nprobe = _CELLS_SEARCHED
    return cells
