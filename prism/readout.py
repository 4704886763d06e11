"""From a state to logits. Only this module multiplies by the output matrix `W`.

Shape suffixes: T tokens, D width, V vocabulary, R the likeliest few of it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prism.edits.editor import Editor
from prism.head.kernels import largest
from prism.runtime import chunks, compute_dtype

NO_TARGET = -100
# A GPU's fast matrix kernels need aligned sizes, and GPT-2's vocabulary is odd.
_ROW_MULTIPLES = {"cuda": 64}


@dataclass(frozen=True)
class Readout:
    """`logits = W · edited(z) + bias`. Every method takes states as the backbone gives them."""

    output_VD: Tensor
    editor: Editor | None = None
    bias_V: Tensor | None = None

    def __len__(self) -> int:
        return len(self.output_VD)

    def with_editor(self, editor: Editor | None) -> "Readout":
        return replace(self, editor=editor)

    def logits(self, states: Tensor) -> Tensor:
        edited = self.editor(states) if self.editor else states
        logits = F.linear(edited, self.output_VD)
        # Added afterwards, so that a bias in fp32 keeps its digits beside a matrix in bf16.
        return logits if self.bias_V is None else logits + self.bias_V

    def signatures(self, vectors_TD: Tensor, tokens: slice | list[int] = slice(None)) -> Tensor:
        """What each vector, added to a state, adds to these tokens' logits."""
        return vectors_TD @ self.output_VD[tokens].T

    @cached_property
    def mean_row_D(self) -> Tensor:
        return self.output_VD.mean(0)

    def rows(self, tokens: Tensor | slice | list[int] = slice(None)) -> Tensor:
        """These tokens' rows of `W`, less the mean row, which softmax ignores."""
        return self.output_VD[tokens] - self.mean_row_D

    def backward(self, logit_gradients_TV: Tensor) -> Tensor:
        """From a gradient at the logits to the gradient at the edited state."""
        return logit_gradients_TV.to(self.output_VD.dtype) @ self.output_VD

    def in_chunks(self, states_TD: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """The logits of a few states at a time, so that no tensor is tokens by vocabulary."""
        for part in chunks(len(states_TD), len(self), states_TD.device, least=256):
            yield part, self.logits(states_TD[part])

    @torch.no_grad()
    def log_probabilities(self, states_TD: Tensor, targets_T: Tensor) -> Tensor:
        result_T = states_TD.new_empty(len(states_TD))
        for part, logits_TV in self.in_chunks(states_TD):
            result_T[part] = logits_TV.log_softmax(-1).gather(1, targets_T[part, None])[:, 0]
        return result_T

    @torch.no_grad()
    def losses_and_gradients(self, states_TD: Tensor, targets_T: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's cross-entropy, and `u`, its gradient at the edited state."""
        losses_T, gradients_TD = states_TD.new_empty(len(states_TD)), -self.output_VD[targets_T]
        for part, logits_TV in self.in_chunks(states_TD):
            logs_TV = logits_TV.log_softmax(-1)
            losses_T[part] = -logs_TV.gather(1, targets_T[part, None])[:, 0]
            gradients_TD[part] += self.backward(logs_TV.exp_())
        return losses_T, gradients_TD

    @torch.no_grad()
    def rivals(self, states_TD: Tensor, targets_T: Tensor, count: int) -> tuple[Tensor, ...]:
        """Each target's probability, and the likeliest other tokens with their probabilities."""
        found = []
        for part, logits_TV in self.in_chunks(states_TD):
            probabilities_TV, targets_T1 = logits_TV.softmax(-1), targets_T[part, None]
            own_T = probabilities_TV.gather(1, targets_T1)[:, 0]
            rivals_TR = largest(probabilities_TV.scatter_(1, targets_T1, 0), count)
            found.append((own_T, rivals_TR, probabilities_TV.gather(1, rivals_TR)))
        return tuple(map(torch.cat, zip(*found, strict=True)))

    @torch.no_grad()
    def fisher(self, states_TD: Tensor) -> Tensor:
        """The covariance of the rows of `W` under each state's prediction, as a mean."""
        shares_V, means = states_TD.new_zeros(len(self)), []
        for _, logits_TV in self.in_chunks(states_TD):
            shares_TV = logits_TV.softmax(-1)
            shares_V += shares_TV.sum(0) / len(states_TD)
            means.append(self.backward(shares_TV))
        # Rows can share a part far larger than their differences, which would swamp them in fp32.
        middle_D = self.backward(shares_V)
        rows_VD = (self.output_VD - middle_D) * shares_V.sqrt()[:, None]
        means_TD = torch.cat(means) - middle_D
        return rows_VD.T @ rows_VD - means_TD.T @ means_TD / len(means_TD)

    def in_basis(self, origin_D: Tensor, inverse_DD: Tensor) -> "Readout":
        """The same probabilities, from `x` where `z = origin + x @ inverse`. It has no edits."""
        bias_V = self.with_editor(None).logits(origin_D)
        return Readout(self.rows() @ inverse_DD.T, bias_V=bias_V - bias_V.mean())

    def only(self, kept_V: Tensor, offsets_S: Tensor) -> "Readout":
        """For part of the vocabulary, with an offset added to each logit."""
        bias_S = offsets_S if self.bias_V is None else self.bias_V[kept_V] + offsets_S
        return replace(self, output_VD=self.output_VD[kept_V], bias_V=bias_S)


class OutputLayer(nn.Linear):
    """Holds `W`. It gives logits or, when handed targets, their summed cross-entropy.

    Both live in this module's forward because ZeRO-3 makes the weight whole only there.
    """

    def forward(
        self, states: Tensor, targets_T: Tensor | None = None, editor: Editor | None = None
    ) -> Tensor:
        if targets_T is None:
            return Readout(self.weight, editor).logits(states)
        return _CrossEntropy.apply(states, self.weight, targets_T)


class _CrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand, and never holds a whole batch's."""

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
