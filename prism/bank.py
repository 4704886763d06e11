"""The bank as plain tensors: from a state to its mixture of prototypes, and back.

Shape suffixes: T tokens, K prototypes, D width, k active prototypes, n chosen ones (k + 1).
"""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from prism.sparse import chosen_dots, chunks, weighted_sum


@dataclass(frozen=True)
class Mixture:
    """Each token's active prototypes, nearest first."""

    ids: Tensor
    weights: Tensor
    cosines: Tensor


@dataclass(frozen=True)
class Choice:
    """Who is nearest to whom: prototypes for each token, and a token for each prototype."""

    ids_Tn: Tensor
    best_cosine_K: Tensor
    best_token_K: Tensor


def margin_weights(cosines_Tn: Tensor) -> Tensor:
    """Weigh each prototype by its lead over the nearest one that was left out.

    A prototype joins and leaves at weight zero, so the mixture is continuous in the state.
    """
    return F.normalize(cosines_Tn[:, :-1] - cosines_Tn[:, -1:], p=1, dim=-1, eps=1e-6)


def paper_weights(cosines_Tn: Tensor, temperature: Tensor) -> Tensor:
    return F.relu(temperature * cosines_Tn[:, :-1])


@dataclass(frozen=True)
class Bank:
    """`z = centre + sum(weights * prototypes) + residual`.

    A temperature selects the paper's weights; without one they are margin weights.
    """

    prototypes_KD: Tensor
    centre_D: Tensor
    active: int
    temperature: Tensor | None = None

    @cached_property
    def keys_KD(self) -> Tensor:
        return F.normalize(self.prototypes_KD, dim=-1)

    def directions(self, states_TD: Tensor) -> Tensor:
        return F.normalize(states_TD - self.centre_D, dim=-1)

    def choose(
        self,
        directions_TD: Tensor,
        counted_T: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> Choice:
        """The one pass over all tokens x K cosines: in chunks, in `dtype`, with no gradient.

        Prototypes' best tokens are sought among those `counted_T` marks, and only if it is given.
        """
        keys_DK = self.keys_KD.detach().to(dtype).T
        directions_TD = directions_TD.detach().to(dtype)
        size, device = keys_DK.shape[1], keys_DK.device
        ids_Tn = torch.empty(len(directions_TD), self.active + 1, dtype=torch.long, device=device)
        best_K = torch.full((size,), -torch.inf, device=device)
        token_K = torch.zeros(size, dtype=torch.long, device=device)
        for part in chunks(len(directions_TD), size, device, least=256):
            cosines = directions_TD[part] @ keys_DK
            ids_Tn[part] = cosines.topk(self.active + 1, sorted=False).indices
            if counted_T is not None:
                best, token = cosines.masked_fill_(~counted_T[part, None], -torch.inf).max(0)
                token_K = torch.where(best > best_K, token + part.start, token_K)
                best_K = torch.maximum(best_K, best)
        return Choice(ids_Tn, best_K, token_K)

    def weigh(self, directions_TD: Tensor, ids_Tn: Tensor) -> Mixture:
        """Recompute the chosen cosines in full precision and with gradient, and weigh them."""
        cosines_Tn, order = chosen_dots(directions_TD, self.keys_KD, ids_Tn).sort(descending=True)
        if self.temperature is None:
            weights_Tk = margin_weights(cosines_Tn)
        else:
            weights_Tk = paper_weights(cosines_Tn, self.temperature)
        return Mixture(ids_Tn.gather(1, order)[:, :-1], weights_Tk, cosines_Tn[:, :-1])

    def mixture(self, states_TD: Tensor) -> Mixture:
        directions_TD = self.directions(states_TD)
        return self.weigh(directions_TD, self.choose(directions_TD).ids_Tn)

    def reconstruct(self, mixture: Mixture) -> Tensor:
        """The state without its residual."""
        return self.centre_D + weighted_sum(mixture.weights, self.prototypes_KD, mixture.ids)

    def cosines(self, states_TD: Tensor) -> Tensor:
        """All tokens x K cosines, for a few tokens."""
        return self.directions(states_TD) @ self.keys_KD.T

    def nearest(self, states_TD: Tensor) -> Tensor:
        parts = chunks(len(states_TD), len(self.keys_KD), states_TD.device, least=256)
        return torch.cat([self.cosines(states_TD[part]).argmax(-1) for part in parts])
