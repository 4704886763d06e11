"""The prototype head as a module, and its losses over a batch that is split among ranks.

loss = cross-entropy − λ1 R1 − λ2 R2 + λ3 residual + λ4 diversity
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prism.compute.runtime import Runtime, compute_dtype
from prism.head.bank import Bank

FORMS = ("margin", "paper")
# The mean state follows about the last ten steps.
_MEAN_UPDATE_RATE = 0.1


@dataclass(frozen=True)
class Strided:
    """The columns on which the head's losses are computed, and the batch's tokens in them."""

    columns: slice
    tokens: int

    @classmethod
    def at(cls, step: int, stride: int, lengths: np.ndarray) -> "Strided":
        """The columns shift at each step, so that no place in a sequence is favoured."""
        first = step % min(stride, int(lengths.max()))
        return cls(slice(first, None, stride), int((-((first - lengths) // stride)).sum()))


class Tally(NamedTuple):
    """Sums over one micro-batch's counted tokens, and each prototype's best direction among them.

    Only the first two have a gradient.
    """

    r2: Tensor
    residual: Tensor
    state_sum_D: Tensor
    uses_K: Tensor
    best_cosine_K: Tensor
    winners_KD: Tensor


class StepStatistics:
    """One optimizer step's batch, over all micro-batches and ranks.

    R1 takes a maximum over the whole batch, which is unknown until the last micro-batch. The
    best token so far is remembered for each prototype, detached, and R1 is charged once, at the
    end. So R1 moves the bank alone, and is the same however the batch is split.

    `tokens` counts those with a loss. `has_prompts` says that many have none.
    """

    def __init__(
        self,
        tokens: int,
        micro_batches: int,
        runtime: Runtime,
        seen: Strided | None = None,
        has_prompts: bool = False,
    ) -> None:
        self.tokens = tokens
        self.has_prompts = has_prompts
        self.seen = seen or Strided(slice(None), tokens)
        self.runtime = runtime
        self._awaited = micro_batches
        zero = torch.zeros((), device=runtime.device)
        self.state_sum_D = zero
        self.uses_K = zero
        self._best_cosine_K = zero - torch.inf
        self._winners_KD: Tensor | None = None

    @property
    def is_complete(self) -> bool:
        return self._awaited == 0

    @torch.no_grad()
    def add(self, tally: Tally) -> None:
        self._awaited -= 1
        self.state_sum_D = self.state_sum_D + tally.state_sum_D
        self.uses_K = self.uses_K + tally.uses_K
        winners_KD = tally.winners_KD
        if self._winners_KD is not None:
            is_better_K = tally.best_cosine_K > self._best_cosine_K
            torch.where(is_better_K[:, None], winners_KD, self._winners_KD, out=winners_KD)
        self._winners_KD = winners_KD
        self._best_cosine_K = torch.maximum(self._best_cosine_K, tally.best_cosine_K)

    def take_winners(self) -> tuple[Tensor, Tensor]:
        """Each prototype's best direction on this rank, and whether it is the best of all ranks.

        They are let go of here, so that the backward pass can free them.
        """
        winners_KD, self._winners_KD = self._winners_KD, None
        assert winners_KD is not None
        holds_K = self._best_cosine_K == self.runtime.max(self._best_cosine_K)
        # Identical text on two ranks ties exactly, and must not count twice.
        owner_K = self.runtime.max(torch.where(holds_K, self.runtime.rank, -1))
        return winners_KD, owner_K == self.runtime.rank


def residual_share(states_TD: Tensor, reconstructed_TD: Tensor, centre_D: Tensor) -> Tensor:
    """|r|² over a detached |z − μ|², or the model could lower it by shrinking its states."""
    size_T = (states_TD.detach() - centre_D).square().sum(-1).clamp(min=1e-12)
    return (states_TD - reconstructed_TD).square().sum(-1) / size_T


def diversity(keys_KD: Tensor) -> Tensor:
    """The mean squared cosine between different prototypes, by way of the D x D Gram matrix."""
    size = len(keys_KD)
    return ((keys_KD.T @ keys_KD).square().sum() - size) / (size * (size - 1))


class PrototypeHead(nn.Module):
    mean: Tensor
    metric: Tensor | None
    idle_tokens: Tensor

    def __init__(self, width: int, prototypes: int, active: int, form: str, polished: bool) -> None:
        super().__init__()
        self.active = active
        self.prototypes = nn.Parameter(torch.empty(prototypes, width))
        self.log_temperature = nn.Parameter(torch.empty(1)) if form == "paper" else None
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("metric", torch.eye(width) if polished else None)
        self.register_buffer("idle_tokens", torch.zeros(prototypes, dtype=torch.long))

    def bank(
        self, prototypes_KD: Tensor | None = None, log_temperature: Tensor | None = None
    ) -> Bank:
        """The bank in fp32 or better. Sharded parameters are passed in, gathered."""
        prototypes_KD = self.prototypes if prototypes_KD is None else prototypes_KD
        log_temperature = self.log_temperature if log_temperature is None else log_temperature
        exact = torch.promote_types(prototypes_KD.dtype, torch.float32)
        prototypes_KD = prototypes_KD.to(exact)
        mean_D = self.mean.to(exact)
        if log_temperature is None:
            metric_DD = None if self.metric is None else self.metric.to(exact)
            return Bank(prototypes_KD, mean_D, self.active, metric_DD=metric_DD)
        temperature = log_temperature.to(exact).exp()
        return Bank(prototypes_KD, torch.zeros_like(mean_D), self.active, temperature)

    def forward(
        self,
        states_TD: Tensor,
        counted_T: Tensor,
        statistics: StepStatistics,
        with_diversity: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """This micro-batch's part of R1, R2, the residual and the diversity.

        The parts add up over a batch's micro-batches and ranks. R1 and R2 are cosines, without the
        minus sign that they take in the loss. ZeRO-3 finds tensors only in a plain tuple.
        """
        tally = self.tally(states_TD, counted_T)
        statistics.add(tally)
        r1 = spread = tally.r2.new_zeros(())
        if statistics.is_complete:
            with torch.autocast(states_TD.device.type, enabled=False):
                placed_KD = self.bank().placed_KD
                winners_KD, is_owned_K = statistics.take_winners()
                cosines_K = (winners_KD * placed_KD).sum(-1) / placed_KD.norm(dim=-1).clamp(
                    min=1e-12
                )
                r1 = (cosines_K * is_owned_K).mean()
                if with_diversity:
                    spread = diversity(F.normalize(placed_KD, dim=-1)) / statistics.runtime.count
        tokens = statistics.seen.tokens
        return r1, tally.r2 / tokens, tally.residual / tokens, spread

    def tally(self, states_TD: Tensor, counted_T: Tensor) -> Tally:
        """All of a micro-batch's work. It has only tensors to go by, so it is compiled once."""
        choosing_dtype = compute_dtype(states_TD)
        with torch.autocast(states_TD.device.type, enabled=False):
            bank = self.bank()
            states_TD = states_TD.to(bank.prototypes_KD.dtype)
            placed_TD = bank.place(states_TD)
            directions_TD = F.normalize(placed_TD.detach(), dim=-1)
            choice = bank.choose(directions_TD, counted_T, choosing_dtype)
            bank.forget_keys()
            mixture = bank.weigh(placed_TD, choice.ids_Tn)
            residual_T = residual_share(states_TD, bank.reconstruct(mixture), bank.centre_D)
            used_Tk = (mixture.weights > 0) & counted_T[:, None]
            uses_K = torch.zeros_like(choice.best_token_K)
            return Tally(
                r2=(mixture.cosines[:, 0] * counted_T).sum(),
                residual=(residual_T * counted_T).sum(),
                state_sum_D=(states_TD.detach() * counted_T[:, None]).sum(0),
                uses_K=uses_K.index_add_(0, mixture.ids.flatten(), used_Tk.flatten().long()),
                best_cosine_K=choice.best_cosine_K,
                winners_KD=directions_TD.index_select(0, choice.best_token_K),
            )

    @torch.no_grad()
    def close_step(self, statistics: StepStatistics) -> None:
        """Once a step, from all ranks: follow the mean state, and note idle prototypes."""
        state_sum_D = statistics.runtime.sum(statistics.state_sum_D)
        uses_K = statistics.runtime.sum(statistics.uses_K)
        rate = torch.where(self.mean.any(), _MEAN_UPDATE_RATE, 1.0).to(self.mean.dtype)
        self.mean.lerp_((state_sum_D / statistics.seen.tokens).to(self.mean.dtype), rate)
        self.idle_tokens.add_(statistics.seen.tokens).mul_(uses_K == 0)


@dataclass(frozen=True, kw_only=True)
class LossWeights:
    r1: float
    r2: float
    residual: float
    diversity: float = 0.0
