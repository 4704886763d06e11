"""What the head must know about a whole batch, gathered one micro-batch at a time."""

import torch
from torch import Tensor

from prism.bank import Choice, Mixture
from prism.ranks import Ranks


class Tally:
    """One optimizer step's batch, over all micro-batches and ranks.

    R1 takes a maximum over the whole batch, which is unknown until the last micro-batch. The
    tally remembers each prototype's best token so far, detached, and R1 is charged once, at the
    end. So R1 moves the bank alone, and is the same however the batch is split.
    """

    def __init__(self, tokens: int, micro_batches: int, ranks: Ranks) -> None:
        self.tokens = tokens
        self.ranks = ranks
        self._awaited = micro_batches
        zero = torch.zeros((), device=ranks.device)
        self.state_sum_D = zero
        self.uses_K = zero
        self._best_cosine_K = zero - torch.inf
        self._winners_KD = zero

    @property
    def is_complete(self) -> bool:
        return self._awaited == 0

    @torch.no_grad()
    def add(
        self,
        states_TD: Tensor,
        directions_TD: Tensor,
        counted_T: Tensor,
        choice: Choice,
        mixture: Mixture,
    ) -> None:
        self._awaited -= 1
        self.state_sum_D = self.state_sum_D + (states_TD * counted_T[:, None]).sum(0)
        used_Tk = (mixture.weights > 0) & counted_T[:, None]
        self.uses_K = self.uses_K + torch.zeros_like(choice.best_token_K).index_add_(
            0, mixture.ids.flatten(), used_Tk.flatten().long()
        )
        better_K = choice.best_cosine_K > self._best_cosine_K
        self._winners_KD = torch.where(
            better_K[:, None], directions_TD[choice.best_token_K], self._winners_KD
        )
        self._best_cosine_K = torch.maximum(self._best_cosine_K, choice.best_cosine_K)

    def owned_winners(self) -> Tensor:
        """Each prototype's best direction if this rank holds it, and zero if another does."""
        holds_K = self._best_cosine_K == self.ranks.max(self._best_cosine_K)
        # Identical text on two ranks ties exactly, and must not count twice.
        owner_K = self.ranks.max(torch.where(holds_K, self.ranks.rank, -1))
        return self._winners_KD * (owner_K == self.ranks.rank)[:, None]
