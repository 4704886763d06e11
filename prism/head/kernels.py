"""The head's fast paths: top-k over a wide table, and products with each token's few prototypes.

A plain maximum is vectorised and one that keeps its index is far slower. So values are first
reduced in groups, and indices are sought only in the groups that can hold an answer. The products
make no tensor of tokens by prototypes.

Shape suffixes: T tokens, K prototypes, D width, n prototypes chosen for each token.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prism.compute.runtime import chunks

# Values in a group. With 4,096 prototypes, this and NumPy make `largest` 4 times as fast as `topk`.
_GROUP = 8
# The most rows that bf16 can number exactly.
_MOST_COUNTED_ROWS = 256
# Below this many values, calling NumPy costs more than it saves.
_FEWEST_FOR_NUMPY = 4096


def runs_on_host(tensor: Tensor) -> bool:
    """Whether code may look at its values: a GPU would be waited for, and a compiler has none."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def largest(values_TK: Tensor, count: int) -> Tensor:
    """`topk(count).indices`, unsorted. They lie in the `count` groups with the largest maxima."""
    size, device = values_TK.shape[1], values_TK.device
    groups = size // _GROUP
    if groups < 4 * count:
        return _plain_largest(values_TK, count)
    grouped = groups * _GROUP
    best_groups = largest(values_TK[:, :grouped].unflatten(1, (_GROUP, groups)).amax(1), count)
    members = torch.arange(0, grouped, groups, device=device)
    candidates = (members[:, None] + best_groups[:, None]).flatten(1)
    if grouped < size:
        left_over = torch.arange(grouped, size, device=device).expand(len(values_TK), -1)
        candidates = torch.cat([candidates, left_over], 1)
    return candidates.gather(1, _plain_largest(values_TK.gather(1, candidates), count))


def _plain_largest(values_TK: Tensor, count: int) -> Tensor:
    """On a CPU, NumPy finds the least of them with vector instructions. Ties are left to torch."""
    is_suited = runs_on_host(values_TK) and values_TK.dtype == torch.float32
    if is_suited and values_TK.numel() >= _FEWEST_FOR_NUMPY:
        values = values_TK.detach().numpy()
        rows, size = values.shape
        found = np.flatnonzero(values >= np.partition(values, -count)[:, -count, None])
        if len(found) == rows * count:
            ids = found.reshape(rows, count) - size * np.arange(rows)[:, None]
            if ids.min() >= 0 and ids.max() < size:
                return torch.from_numpy(ids)
    return values_TK.topk(count, sorted=False).indices


def column_best(values_TK: Tensor) -> tuple[Tensor, Tensor]:
    """`max(0)`: each column's largest value, and the first row that holds it."""
    rows = len(values_TK)
    if not runs_on_host(values_TK) or rows > _MOST_COUNTED_ROWS:
        best_K, row_K = values_TK.max(0)
        return best_K, row_K
    best_K = values_TK.amax(0)
    countdown_T1 = torch.arange(rows - 1, -1, -1, dtype=values_TK.dtype)[:, None]
    is_best_TK = torch.eq(values_TK, best_K, out=torch.empty_like(values_TK))
    return best_K, rows - 1 - is_best_TK.mul_(countdown_T1).amax(0).long()


def chosen_projections(
    vectors_TD: Tensor, bank_KD: Tensor, lengths_K: Tensor, ids_Tn: Tensor
) -> Tensor:
    """`(vectors @ normalize(bank).T).gather(1, ids)`, given the lengths of the bank's rows.

    Normalising the bank itself would keep a copy of it, and make several more going backward.
    """
    return _ChosenProjections.apply(vectors_TD, bank_KD, lengths_K.detach(), ids_Tn)


def weighted_sum(weights_Tn: Tensor, bank_KD: Tensor, ids_Tn: Tensor) -> Tensor:
    """`(weights[..., None] * bank[ids]).sum(1)`."""
    return F.embedding_bag(ids_Tn, bank_KD, mode="sum", per_sample_weights=weights_Tn.contiguous())


def dots(vectors_TD: Tensor, bank_KD: Tensor, ids_Tn: Tensor) -> Tensor:
    """`(vectors @ bank.T).gather(1, ids)`, for use without gradient."""
    dots_Tn = vectors_TD.new_empty(ids_Tn.shape)
    for part in chunks(len(ids_Tn), ids_Tn.shape[1] * bank_KD.shape[1], bank_KD.device):
        dots_Tn[part] = F.embedding(ids_Tn[part], bank_KD).mul_(vectors_TD[part, None]).sum(-1)
    return dots_Tn


class _ChosenProjections(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, vectors_TD: Tensor, bank_KD: Tensor, lengths_K: Tensor, ids_Tn: Tensor
    ) -> Tensor:
        lengths_Tn = lengths_K.take(ids_Tn)
        projections_Tn = dots(vectors_TD, bank_KD, ids_Tn).div_(lengths_Tn)
        ctx.save_for_backward(vectors_TD, bank_KD, ids_Tn, lengths_Tn, projections_Tn)
        return projections_Tn

    @staticmethod
    def backward(ctx: Any, grad_Tn: Tensor) -> tuple[Tensor | None, Tensor, None, None]:
        vectors_TD, bank_KD, ids_Tn, lengths_Tn, projections_Tn = ctx.saved_tensors
        grad_Tn = grad_Tn / lengths_Tn
        # Sorting makes a sum a gather. A scatter's atomic adds are not reproducible on a GPU.
        ids, order = ids_Tn.flatten().int().sort(stable=True)
        tokens = order // ids_Tn.shape[1]
        prototypes_K = torch.arange(len(bank_KD), dtype=ids.dtype, device=ids.device)
        offsets_K = torch.searchsorted(ids, prototypes_K)

        def summed(weights_Tn: Tensor, rows_TD: Tensor) -> Tensor:
            weights = weights_Tn.flatten().index_select(0, order)
            return F.embedding_bag(
                tokens, rows_TD.contiguous(), offsets_K, mode="sum", per_sample_weights=weights
            )

        # A row's length changes nothing, so the part of its gradient along it is taken out.
        along_Tn = grad_Tn * projections_Tn / lengths_Tn
        along_K1 = summed(along_Tn, along_Tn.new_ones(len(ids_Tn), 1))
        grad_KD = summed(grad_Tn, vectors_TD).addcmul_(bank_KD, along_K1, value=-1)
        grad_TD = weighted_sum(grad_Tn, bank_KD, ids_Tn) if ctx.needs_input_grad[0] else None
        return grad_TD, grad_KD, None, None
