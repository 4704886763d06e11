"""AdamW, with Muon for the blocks' matrices, on whole tensors or on ZeRO's flat shards.

Muon (Jordan and others, 2024) steps along the nearest orthogonal matrix to the momentum. torch's
needs whole matrices. DeepSpeed's clips that step in place of the gradient, and keeps its momentum
in bf16, so its runs would depend on the stage. This one is the same at every stage.

Shape suffixes: B matrices of one shape, with M rows and N columns.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from prism.compute.runtime import Runtime
from prism.model.modeling import PrismForCausalLM
from training.config.schema import OptimizerSettings

# Jordan's quintic. Five steps of it take singular values from above 0.002 to about 0.7 to 1.2.
_QUINTIC = (3.4445, -4.7750, 2.0315)
_STEPS = 5
# Matrices are orthogonalised together up to this size, which fills a GPU.
_ELEMENTS_TOGETHER = 1 << 26


def orthogonalised(matrices_BMN: Tensor) -> Tensor:
    """By Newton-Schulz iteration: the same singular vectors, with singular values near 1."""
    if matrices_BMN.shape[1] > matrices_BMN.shape[2]:
        return orthogonalised(matrices_BMN.mT).mT
    a, b, c = _QUINTIC
    x_BMN = matrices_BMN / (matrices_BMN.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(_STEPS):
        gram_BMM = x_BMN @ x_BMN.mT
        factor_BMM = torch.baddbmm(gram_BMM, gram_BMM, gram_BMM, beta=b, alpha=c)
        x_BMN = torch.baddbmm(x_BMN, factor_BMM, x_BMN, beta=a)
    return x_BMN


@dataclass(frozen=True)
class Piece:
    """The `size` elements from `start` of a matrix, which lie from `offset` in `holder`.

    `holder` is the tensor that the optimizer updates: the matrix itself, or this rank's shard.
    A matrix that `is_split` has pieces on other ranks, and this one may be empty. `scale` makes a
    step move each output by as much, whatever the shape, so that one rate suits every width.
    """

    shape: tuple[int, ...]
    scale: float
    holder: Tensor
    size: int
    start: int = 0
    offset: int = 0
    is_split: bool = False

    def held_in(self, tensor: Any) -> Tensor:
        return tensor.view(-1).narrow(0, self.offset, self.size)


def _matrices(model: PrismForCausalLM) -> Iterator[Piece]:
    for module in model.backbone.modules():
        if isinstance(module, nn.Linear | Conv1D) and module.weight.requires_grad:
            shape = tuple(module.weight.shape)
            outputs, inputs = shape if isinstance(module, nn.Linear) else shape[::-1]
            yield Piece(shape, max(1, outputs / inputs) ** 0.5, module.weight, outputs * inputs)


class Optimizer(torch.optim.AdamW):
    """Weight decay acts on matrices alone: not on norms, biases or the bank.

    `pieces` are Muon's, and an engine that shards the model replaces them.
    """

    def __init__(
        self, model: PrismForCausalLM, settings: OptimizerSettings, runtime: Runtime
    ) -> None:
        self.pieces = list(_matrices(model)) if settings.muon else []
        self._runtime = runtime
        self._momentum = settings.muon_momentum
        matrices = [piece.holder for piece in self.pieces]
        self._by_muon = set(matrices)
        bank = list(model.head.parameters()) if model.head else []
        apart = self._by_muon.union(bank)
        rest = [p for p in model.parameters() if p.requires_grad and p not in apart]
        tables = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
        tables.add(model.lm_head.weight)
        # All follow the one rate, so that whoever lowers it trains the whole backbone more gently.
        peak, decay = settings.learning_rate, settings.weight_decay
        embedding_peak = peak * settings.embedding_rate_ratio
        kinds = (
            ([p for p in rest if p.dim() >= 2 and p not in tables], peak, decay),
            ([p for p in rest if p in tables], embedding_peak, decay),
            ([p for p in rest if p.dim() < 2], embedding_peak, 0.0),
            (bank, settings.bank_learning_rate, 0.0),
            (matrices, peak * settings.muon_rate_ratio, settings.muon_weight_decay),
        )
        groups = [
            {"params": some, "peak_lr": rate, "weight_decay": decay, "muon": some is matrices}
            for some, rate, decay in kinds
            if some
        ]
        betas = (settings.beta1, settings.beta2)
        super().__init__(groups, lr=0.0, betas=betas, eps=settings.epsilon, fused=True)

    def moments(self, parameter: Tensor) -> tuple[str, ...]:
        return ("exp_avg",) if parameter in self._by_muon else ("exp_avg", "exp_avg_sq")

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """ZeRO calls this once for each group, with the others taken out or emptied."""
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group["muon"]]
        super().step()
        self.param_groups = groups
        for group in groups:
            if group["muon"] and (held := [p for p in group["params"] if p.grad is not None]):
                self._muon_step(held, group["lr"], group["weight_decay"])

    def _muon_step(self, holders: list[Tensor], rate: float, decay: float) -> None:
        for holder in holders:
            if not self.state[holder]:
                self.state[holder]["exp_avg"] = torch.zeros_like(holder)
        momenta = [self.state[holder]["exp_avg"] for holder in holders]
        gradients: list[Any] = [holder.grad for holder in holders]
        torch._foreach_lerp_(momenta, gradients, 1 - self._momentum)
        # Nesterov's direction takes the gradient's place.
        torch._foreach_lerp_(gradients, momenta, self._momentum)
        torch._foreach_mul_(holders, 1 - rate * decay)
        for batch in self._batches(set(holders)):
            weights = [piece.held_in(piece.holder) for piece in batch]
            torch._foreach_add_(weights, self._updates(batch), alpha=-rate * batch[0].scale)

    def _batches(self, holders: set[Tensor]) -> Iterator[list[Piece]]:
        """Split matrices come in the same order on every rank."""
        alike = defaultdict(list)
        for piece in self.pieces:
            if piece.holder in holders:
                alike[piece.is_split, piece.shape, piece.scale].append(piece)
        for (is_split, (rows, columns), _), pieces in sorted(alike.items()):
            count = max(
                self._runtime.count if is_split else 1, _ELEMENTS_TOGETHER // (rows * columns)
            )
            yield from (pieces[at : at + count] for at in range(0, len(pieces), count))

    def _updates(self, batch: list[Piece]) -> list[Tensor]:
        """A whole matrix needs no other rank. Split ones are joined, and shared out as work."""
        runtime = self._runtime if batch[0].is_split else self._runtime.alone()
        dtype = torch.bfloat16 if runtime.bf16 else batch[0].holder.dtype

        def parts(matrices_BMN: Tensor) -> list[Tensor]:
            rows = zip(matrices_BMN.flatten(1), batch, strict=True)
            return [row.narrow(0, piece.start, piece.size) for row, piece in rows]

        directions_BMN = torch.zeros(
            len(batch), *batch[0].shape, dtype=dtype, device=runtime.device
        )
        own = [piece.held_in(piece.holder.grad) for piece in batch]
        torch._foreach_copy_(parts(directions_BMN), own)
        mine = slice(runtime.rank, None, runtime.count)
        updates_BMN = torch.zeros_like(directions_BMN)
        updates_BMN[mine] = orthogonalised(runtime.sum(directions_BMN)[mine])
        return parts(runtime.sum(updates_BMN).to(batch[0].holder))
