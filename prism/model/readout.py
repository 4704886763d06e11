"""From a state to logits. Only this module multiplies by the output matrix `W`.

Shape suffixes: T tokens, D width, V vocabulary, R the likeliest few of it.
"""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prism.compute.runtime import chunks, compute_dtype
from prism.edits.editor import Editor
from prism.head.bank import Bank
from prism.head.kernels import largest

# The targets of padding, and of a token that is read and carries no loss.
NO_TARGET = -100
NO_LOSS = -1
# A GPU's fast matrix kernels need aligned sizes, and GPT-2's vocabulary is odd.
_ROW_MULTIPLES = {"cuda": 64}


@dataclass(frozen=True)
class Readout:
    """`logits = capped(W · edited(z) + bias)`. Methods take states as the backbone gives them.

    A model that scales its logits has the scale in `W` and the bias here. `offsets_V` and an
    edit's penalties come last.
    Only a model with no residual has a `bank` here, through which its states pass.
    """

    output_VD: Tensor
    editor: Editor | None = None
    bias_V: Tensor | None = None
    cap: float | None = None
    offsets_V: Tensor | None = None
    bank: Bank | None = None

    def __len__(self) -> int:
        return len(self.output_VD)

    def with_editor(self, editor: Editor | None) -> "Readout":
        return replace(self, editor=editor)

    def direct(self) -> "Readout":
        """The output layer alone, for states that are already as it should get them."""
        return replace(self, editor=None, bank=None)

    def logits(self, states: Tensor) -> Tensor:
        logits = self._unpenalised(states)
        return self.editor.penalised(states, logits) if self.editor else logits

    def _unpenalised(self, states: Tensor) -> Tensor:
        logits = self.uncapped(states)
        logits = logits if self.cap is None else self.cap * (logits / self.cap).tanh()
        return logits if self.offsets_V is None else logits + self.offsets_V

    def uncapped(self, states: Tensor) -> Tensor:
        through = self.editor or (self.bank and self.bank.final)
        logits = F.linear(through(states) if through else states, self.output_VD)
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

    def biases(self, tokens: Tensor) -> Tensor | float:
        """These tokens' biases, less the mean one."""
        return 0.0 if self.bias_V is None else self.bias_V[tokens] - self.bias_V.mean()

    def backward(self, logit_gradients_TV: Tensor, logits_TV: Tensor | None = None) -> Tensor:
        """From a gradient at the logits to the gradient at the edited state.

        Without `logits_TV`, a cap counts as if it were not there.
        """
        if self.cap is not None and logits_TV is not None:
            capped_TV = logits_TV if self.offsets_V is None else logits_TV - self.offsets_V
            logit_gradients_TV = logit_gradients_TV * (1 - (capped_TV / self.cap).square())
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

    @cached_property
    def _row_lengths_V(self) -> Tensor:
        parts = chunks(len(self), self.output_VD.shape[1], self.output_VD.device)
        return torch.cat([self.rows(part).norm(dim=1) for part in parts]).clamp(min=1e-12)

    def leads_peers(self, logits_TV: Tensor, targets_T: Tensor, count: int) -> Tensor:
        """Whether each target is the likeliest of the `count` tokens whose rows are most like its
        own. For a country those are other countries, so the wording around it hardly matters."""
        tokens_U, back_T = targets_T.unique(return_inverse=True)
        rows_UD = self.rows(tokens_U)
        products_UV = self.signatures(rows_UD) - (rows_UD @ self.mean_row_D)[:, None]
        peers_TR = largest(products_UV / self._row_lengths_V, min(count, len(self)))[back_T]
        return logits_TV.gather(1, targets_T[:, None])[:, 0] >= logits_TV.gather(1, peers_TR).amax(
            1
        )

    @torch.no_grad()
    def likeliest(self, states_TD: Tensor) -> Tensor:
        return torch.cat([logits_TV.argmax(-1) for _, logits_TV in self.in_chunks(states_TD)])

    @torch.no_grad()
    def losses_and_gradients(self, states_TD: Tensor, targets_T: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's cross-entropy, and `u`, its gradient at the edited state."""
        losses_T = states_TD.new_empty(len(states_TD))
        gradients_TD = torch.empty_like(states_TD)
        for part, logits_TV in self.in_chunks(states_TD):
            logs_TV = logits_TV.log_softmax(-1)
            losses_T[part] = -logs_TV.gather(1, targets_T[part, None])[:, 0]
            errors_TV = logs_TV.exp_().scatter_(
                1, targets_T[part, None], (-losses_T[part, None]).expm1()
            )
            if self.editor and self.cap is not None:
                logits_TV = self._unpenalised(states_TD[part])
            gradients_TD[part] = self.backward(errors_TV, logits_TV)
        return losses_T, gradients_TD

    @torch.no_grad()
    def rivals(self, states_TD: Tensor, targets_T: Tensor, count: int) -> tuple[Tensor, ...]:
        """Each target's probability, and the likeliest other tokens with their probabilities."""
        found = []
        for part, logits_TV in self.in_chunks(states_TD):
            probabilities_TV = logits_TV.softmax(-1)
            targets_T1 = targets_T[part, None]
            own_T = probabilities_TV.gather(1, targets_T1)[:, 0]
            rivals_TR = largest(probabilities_TV.scatter_(1, targets_T1, 0), count)
            found.append((own_T, rivals_TR, probabilities_TV.gather(1, rivals_TR)))
        return tuple(map(torch.cat, zip(*found, strict=True)))

    @torch.no_grad()
    def fisher(self, states_TD: Tensor) -> Tensor:
        """The covariance of the rows of `W` under each state's prediction, as a mean."""
        shares_V = states_TD.new_zeros(len(self))
        means = []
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
        """The same probabilities, from `x` where `z = origin + x @ inverse`. It is `direct`."""
        bias_V = self.direct().uncapped(origin_D)
        if self.cap is not None:
            return Readout(self.output_VD @ inverse_DD.T, bias_V=bias_V, cap=self.cap)
        return Readout(self.rows() @ inverse_DD.T, bias_V=bias_V - bias_V.mean())

    def only(self, kept_V: Tensor, offsets_S: Tensor) -> "Readout":
        """For part of the vocabulary, with an offset added to each logit."""
        bias_S = None if self.bias_V is None else self.bias_V[kept_V]
        kept = replace(self, output_VD=self.output_VD[kept_V], bias_V=bias_S)
        if self.cap is not None:
            return replace(kept, offsets_V=offsets_S)
        return replace(kept, bias_V=offsets_S if bias_S is None else bias_S + offsets_S)


class OutputLayer(nn.Linear):
    """Holds `W`. It gives logits or, when handed targets, their summed cross-entropy.

    Both live in this module's forward because ZeRO-3 makes the weight whole only there.
    """

    def __init__(
        self, width: int, size: int, bias: bool, scale: float = 1.0, cap: float | None = None
    ) -> None:
        super().__init__(width, size, bias)
        self.scale = scale
        self.cap = cap

    def forward(self, states: Tensor, targets_T: Tensor | None = None) -> Tensor:
        bias_V: Tensor | None = self.bias
        if self.scale != 1:
            states = self.scale * states
            bias_V = None if bias_V is None else self.scale * bias_V
        if targets_T is None:
            return Readout(self.weight, None, bias_V, self.cap).logits(states)
        if torch.compiler.is_compiling():
            return _whole_cross_entropy(states, self.weight, targets_T, bias_V, self.cap)
        return _CrossEntropy.apply(states, self.weight, targets_T, bias_V, self.cap)

    def readout(self, read: Callable[[Tensor], Tensor] = Tensor.detach) -> Readout:
        """In fp32 and with no gradient. `read` gathers a parameter that is sharded."""
        output_VD = read(self.weight)
        if self.scale != 1 or output_VD.dtype != torch.float32:
            # Every query holds its readout, so they share one copy. Comparing it all would cost
            # more than a query, so a row and a column stand for a write that leaves no version.
            key = id(self), output_VD.data_ptr(), output_VD._version
            kept_VD = _COPIES.get(key)
            if kept_VD is None or not all(
                kept_VD[part].equal(self.scale * output_VD[part].float())
                for part in ((0, ...), (..., 0))
            ):
                kept_VD = _COPIES[key] = self.scale * output_VD.float()
            output_VD = kept_VD
        bias_V = None if self.bias is None else self.scale * read(self.bias).float()
        return Readout(output_VD, None, bias_V, self.cap)


_COPIES: weakref.WeakValueDictionary[tuple[int, ...], Tensor] = weakref.WeakValueDictionary()


def _aligned(output_VD: Tensor) -> Tensor:
    padding = -len(output_VD) % _ROW_MULTIPLES.get(output_VD.device.type, 1)
    return F.pad(output_VD, (0, 0, 0, padding)) if padding else output_VD


def _whole_cross_entropy(
    states_TD: Tensor,
    output_VD: Tensor,
    targets_T: Tensor,
    bias_V: Tensor | None,
    cap: float | None,
) -> Tensor:
    """A compiler fuses all but the products, and stores the logits only in their own precision."""
    logits_TV = F.linear(states_TD, _aligned(output_VD))
    logits_TV = logits_TV.to(torch.promote_types(logits_TV.dtype, torch.float32))
    if bias_V is not None:
        logits_TV = logits_TV + F.pad(bias_V, (0, logits_TV.shape[1] - len(bias_V)))
    if cap is not None:
        logits_TV = cap * (logits_TV / cap).tanh()
    is_padding_V = torch.arange(logits_TV.shape[1], device=logits_TV.device) >= len(output_VD)
    targets_T = targets_T.where(targets_T >= 0, NO_TARGET)
    logits_TV = logits_TV.masked_fill(is_padding_V, -torch.inf)
    return F.cross_entropy(logits_TV, targets_T, ignore_index=NO_TARGET, reduction="sum")


class _CrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand, and never holds a whole batch's."""

    @staticmethod
    def forward(
        ctx: Any,
        states_TD: Tensor,
        output_VD: Tensor,
        targets_T: Tensor,
        bias_V: Tensor | None,
        cap: float | None,
    ) -> Tensor:
        dtype = compute_dtype(states_TD)
        exact = torch.promote_types(dtype, torch.float32)
        size = len(output_VD)
        cast_VD = _aligned(output_VD.to(dtype))
        grad_TD = torch.empty_like(states_TD)
        grad_VD = torch.zeros_like(cast_VD, dtype=exact) if output_VD.requires_grad else None
        grad_V = None if bias_V is None else torch.zeros_like(bias_V, dtype=exact)
        total = states_TD.new_zeros((), dtype=exact)
        with torch.autocast(states_TD.device.type, enabled=False):
            for part in chunks(len(states_TD), len(output_VD), states_TD.device, least=256):
                states = states_TD[part].to(dtype)
                targets = targets_T[part, None].clamp(min=0)
                counted = (targets_T[part, None] >= 0).to(exact)
                logits = (states @ cast_VD.T).to(exact)
                if bias_V is not None:
                    logits[:, :size] += bias_V
                if cap is not None:
                    slopes = 1 - logits.div_(cap).tanh_().square()
                    logits *= cap
                if len(cast_VD) > size:
                    logits[:, size:] = -torch.inf
                probabilities = logits.softmax(-1)
                # The likeliest token gives the normaliser, with no second pass of exponentials.
                log_normaliser = logits.amax(-1, True) - probabilities.amax(-1, True).log()
                total += ((log_normaliser - logits.gather(1, targets)) * counted).sum()
                errors = probabilities.scatter_add_(1, targets, -counted)
                errors = errors if cap is None else errors.mul_(slopes)
                if grad_V is not None:
                    grad_V += (errors[:, :size] * counted).sum(0)
                errors = errors.to(dtype)
                states = states * counted.to(dtype)
                grad_TD[part] = (errors @ cast_VD) * counted
                if grad_VD is not None and dtype == exact:
                    grad_VD.addmm_(errors.T, states)
                elif grad_VD is not None:
                    grad_VD += errors.T @ states
        ctx.save_for_backward(grad_TD, None if grad_VD is None else grad_VD[:size], grad_V)
        ctx.output_dtype = output_VD.dtype
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_TD, *others = ctx.saved_tensors
        grad_VD, grad_V = (None if g is None else (g * grad).to(ctx.output_dtype) for g in others)
        return grad_TD * grad, grad_VD, None, grad_V, None
