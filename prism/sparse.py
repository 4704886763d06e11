"""Products between tokens and their few chosen prototypes, with no tokens x K tensor.

Shape suffixes: T tokens, K prototypes, D width, n prototypes chosen for each token.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Elements in a temporary: small enough to stay in a CPU's cache, large enough to fill a GPU.
_CHUNK_ELEMENTS = {"cpu": 1 << 19}
_ACCELERATOR_CHUNK_ELEMENTS = 1 << 26
_GROUP = 8


def chunks(rows: int, row_elements: int, device: torch.device, least: int = 1) -> list[slice]:
    budget = _CHUNK_ELEMENTS.get(device.type, _ACCELERATOR_CHUNK_ELEMENTS)
    step = max(least, budget // row_elements)
    return [slice(start, start + step) for start in range(0, rows, step)]


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The precision for large matrix products: autocast's if it is on, or the tensor's own."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def largest(values_TK: Tensor, count: int) -> Tensor:
    """`topk(count).indices`, unsorted. They lie in the `count` groups with the largest maxima."""
    groups, left_over = divmod(values_TK.shape[1], _GROUP)
    if left_over or groups < 4 * count:
        return values_TK.topk(count, sorted=False).indices
    best_groups = largest(values_TK.unflatten(1, (_GROUP, groups)).amax(1), count)
    members = groups * torch.arange(_GROUP, device=values_TK.device)
    candidates = (best_groups[..., None] + members).flatten(1)
    return candidates.gather(1, values_TK.gather(1, candidates).topk(count, sorted=False).indices)


def chosen_dots(vectors_TD: Tensor, bank_KD: Tensor, ids_Tn: Tensor) -> Tensor:
    """`(vectors @ bank.T).gather(1, ids)`."""
    return _ChosenDots.apply(vectors_TD, bank_KD, ids_Tn)


def weighted_sum(weights_Tn: Tensor, bank_KD: Tensor, ids_Tn: Tensor) -> Tensor:
    """`(weights[..., None] * bank[ids]).sum(1)`."""
    return _WeightedSum.apply(weights_Tn, bank_KD, ids_Tn)


def _dots(vectors_TD: Tensor, bank_KD: Tensor, ids_Tn: Tensor) -> Tensor:
    dots_Tn = vectors_TD.new_empty(ids_Tn.shape)
    for part in chunks(len(ids_Tn), ids_Tn.shape[1] * bank_KD.shape[1], bank_KD.device):
        dots_Tn[part] = F.embedding(ids_Tn[part], bank_KD).mul_(vectors_TD[part, None]).sum(-1)
    return dots_Tn


def _sum_by_token(weights_Tn: Tensor, bank_KD: Tensor, ids_Tn: Tensor) -> Tensor:
    return F.embedding_bag(ids_Tn, bank_KD, mode="sum", per_sample_weights=weights_Tn.contiguous())


def _sum_by_prototype(weights_Tn: Tensor, vectors_TD: Tensor, ids_Tn: Tensor, size: int) -> Tensor:
    """Sorting first makes this a gather. A scatter's atomic adds are not reproducible on a GPU."""
    ids, order = ids_Tn.flatten().sort(stable=True)
    return F.embedding_bag(
        order // ids_Tn.shape[1],
        vectors_TD.contiguous(),
        offsets=torch.searchsorted(ids, torch.arange(size, device=ids.device)),
        mode="sum",
        per_sample_weights=weights_Tn.flatten()[order],
    )


class _ChosenDots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vectors_TD: Tensor, bank_KD: Tensor, ids_Tn: Tensor) -> Tensor:
        ctx.save_for_backward(vectors_TD, bank_KD, ids_Tn)
        return _dots(vectors_TD, bank_KD, ids_Tn)

    @staticmethod
    def backward(ctx: Any, grad_Tn: Tensor) -> tuple[Tensor | None, Tensor, None]:
        vectors_TD, bank_KD, ids_Tn = ctx.saved_tensors
        return (
            _sum_by_token(grad_Tn, bank_KD, ids_Tn) if ctx.needs_input_grad[0] else None,
            _sum_by_prototype(grad_Tn, vectors_TD, ids_Tn, len(bank_KD)),
            None,
        )


class _WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights_Tn: Tensor, bank_KD: Tensor, ids_Tn: Tensor) -> Tensor:
        ctx.save_for_backward(weights_Tn, bank_KD, ids_Tn)
        return _sum_by_token(weights_Tn, bank_KD, ids_Tn)

    @staticmethod
    def backward(ctx: Any, grad_TD: Tensor) -> tuple[Tensor, Tensor, None]:
        weights_Tn, bank_KD, ids_Tn = ctx.saved_tensors
        return (
            _dots(grad_TD, bank_KD, ids_Tn),
            _sum_by_prototype(weights_Tn, grad_TD, ids_Tn, len(bank_KD)),
            None,
        )
