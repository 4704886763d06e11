"""The output matrix W, and a cross-entropy that never holds the logits of a whole batch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prism.runtime import chunks, compute_dtype

NO_TARGET = -100
# A GPU's fast matrix kernels need aligned sizes, and GPT-2's vocabulary is odd.
_ROW_MULTIPLES = {"cuda": 64}


class OutputLayer(nn.Linear):
    """Gives logits or, when handed targets, their summed cross-entropy.

    The loss lives in this module's forward because ZeRO-3 makes the weight whole only there.
    """

    def forward(self, states: Tensor, targets_T: Tensor | None = None) -> Tensor:
        if targets_T is None:
            return super().forward(states)
        return _CrossEntropy.apply(states, self.weight, targets_T)


class _CrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand, so they are computed once."""

    @staticmethod
    def forward(ctx: Any, states_TD: Tensor, output_VD: Tensor, targets_T: Tensor) -> Tensor:
        dtype = compute_dtype(states_TD)
        exact = torch.promote_types(dtype, torch.float32)
        size, cast_VD = len(output_VD), output_VD.to(dtype)
        if padding := -size % _ROW_MULTIPLES.get(cast_VD.device.type, 1):
            cast_VD = F.pad(cast_VD, (0, 0, 0, padding))
        grad_TD = torch.empty_like(states_TD)
        grad_VD = torch.zeros_like(cast_VD, dtype=exact)
        total = states_TD.new_zeros((), dtype=exact)
        with torch.autocast(states_TD.device.type, enabled=False):
            for part in chunks(len(states_TD), len(output_VD), states_TD.device, least=256):
                states = states_TD[part].to(dtype)
                targets = targets_T[part, None].clamp(min=0)
                counted = (targets_T[part, None] != NO_TARGET).to(exact)
                logits = (states @ cast_VD.T).to(exact)
                if padding:
                    logits[:, size:] = -torch.inf
                probabilities = logits.softmax(-1)
                # The likeliest token gives the normaliser, with no second pass of exponentials.
                log_normaliser = logits.amax(-1, True) - probabilities.amax(-1, True).log()
                total += ((log_normaliser - logits.gather(1, targets)) * counted).sum()
                errors = probabilities.scatter_add_(1, targets, -counted).to(dtype)
                grad_TD[part] = (errors @ cast_VD) * counted
                states = states * counted.to(dtype)
                if dtype == exact:
                    grad_VD.addmm_(errors.T, states)
                else:
                    grad_VD += errors.T @ states
        ctx.save_for_backward(grad_TD, grad_VD[:size])
        ctx.output_dtype = output_VD.dtype
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        grad_TD, grad_VD = ctx.saved_tensors
        return grad_TD * grad, (grad_VD * grad).to(ctx.output_dtype), None
