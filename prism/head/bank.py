"""The bank as plain tensors: from a state to its mixture of prototypes, and back.

Shape suffixes: T tokens, K prototypes, D width, k active prototypes, n chosen ones (k + 1).
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from prism.compute.runtime import chunks
from prism.head.kernels import chosen_projections, column_best, largest, runs_on_host, weighted_sum


@dataclass(frozen=True)
class Mixture:
    """Each token's active prototypes, nearest first."""

    ids: Tensor
    weights: Tensor
    cosines: Tensor

    def __getitem__(self, rows: slice) -> "Mixture":
        return Mixture(self.ids[rows], self.weights[rows], self.cosines[rows])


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


def best_scale(placed_TD: Tensor, mixed_TD: Tensor) -> Tensor:
    """The multiple of a mixture that lies nearest to the state."""
    return F.relu((placed_TD * mixed_TD).sum(-1, True)) / (mixed_TD.square().sum(-1, True) + 1e-12)


def repeats(vectors_KD: Tensor, cosine: float) -> Tensor:
    """Marks each vector that is above this cosine to an earlier one."""
    units_KD = F.normalize(vectors_KD, dim=-1)
    parts = chunks(len(units_KD), len(units_KD), units_KD.device, least=256)
    return torch.cat(
        [((units_KD[p] @ units_KD.T).tril(p.start - 1) > cosine).any(1) for p in parts]
    )


@dataclass(frozen=True)
class Bank:
    """`z = centre + sum(weights * prototypes) + residual`.

    A temperature selects the paper's weights; without one they are margin weights. A polished
    bank has a metric: cosines are taken after multiplying by it, and the weights are scaled to
    fit the state's length there. A model whose bank `has_residual` predicts from `z` itself.
    """

    prototypes_KD: Tensor
    centre_D: Tensor
    active: int
    temperature: Tensor | None = None
    metric_DD: Tensor | None = None
    has_residual: bool = True
    # Not `cached_property`, whose lock would break a compiled graph.
    _derived: dict[str, Tensor] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def placed_KD(self) -> Tensor:
        return self._once("placed", lambda: self._in_metric(self.prototypes_KD))

    @property
    def lengths_K(self) -> Tensor:
        return self._once("lengths", lambda: self.placed_KD.detach().norm(dim=-1).clamp(min=1e-12))

    @property
    def keys_KD(self) -> Tensor:
        """Unit rows, with no gradient."""
        return self._once("keys", lambda: self.placed_KD.detach() / self.lengths_K[:, None])

    def forget_keys(self) -> None:
        """They are as large as the bank, and training needs them only to choose."""
        self._derived.pop("keys", None)

    def _once(self, name: str, derive: Callable[[], Tensor]) -> Tensor:
        if name not in self._derived:
            self._derived[name] = derive()
        return self._derived[name]

    def place(self, states_TD: Tensor) -> Tensor:
        return self._in_metric(states_TD - self.centre_D)

    def directions(self, states_TD: Tensor) -> Tensor:
        return F.normalize(self.place(states_TD), dim=-1)

    def _in_metric(self, vectors: Tensor) -> Tensor:
        return vectors if self.metric_DD is None else (vectors @ self.metric_DD).to(vectors.dtype)

    def choose(
        self,
        directions_TD: Tensor,
        counted_T: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> Choice:
        """The one pass over all tokens x K cosines: in chunks, in `dtype`, with no gradient.

        Prototypes' best tokens are sought among those `counted_T` marks, and only if it is given.
        """
        keys_DK = self.keys_KD.to(dtype).T
        directions_TD = directions_TD.detach().to(dtype)
        size, device = keys_DK.shape[1], keys_DK.device
        ids_Tn = torch.empty(len(directions_TD), self.active + 1, dtype=torch.long, device=device)
        best_K = torch.full((size,), -torch.inf, device=device)
        token_K = torch.zeros(size, dtype=torch.long, device=device)
        for part in chunks(len(directions_TD), size, device, least=256):
            cosines = directions_TD[part] @ keys_DK
            ids_Tn[part] = largest(cosines, self.active + 1)
            if counted_T is not None:
                if not (runs_on_host(counted_T) and counted_T[part].all()):
                    cosines.masked_fill_(~counted_T[part, None], -torch.inf)
                best, token = column_best(cosines)
                token_K = torch.where(best > best_K, token + part.start, token_K)
                best_K = torch.maximum(best_K, best)
        return Choice(ids_Tn, best_K, token_K)

    def weigh(self, placed_TD: Tensor, ids_Tn: Tensor) -> Mixture:
        """Recompute the chosen cosines in full precision and with gradient, and weigh them."""
        lengths_T = placed_TD.norm(dim=-1, keepdim=True).clamp(min=1e-12)
        projections_Tn = chosen_projections(placed_TD, self.placed_KD, self.lengths_K, ids_Tn)
        cosines_Tn = projections_Tn / lengths_T
        cosines_Tn, order = cosines_Tn.sort(descending=True)
        ids_Tk = ids_Tn.gather(1, order)[:, :-1]
        if self.temperature is None:
            weights_Tk = margin_weights(cosines_Tn)
        else:
            weights_Tk = paper_weights(cosines_Tn, self.temperature)
        if self.metric_DD is not None:
            mixed_TD = weighted_sum(weights_Tk, self.placed_KD, ids_Tk)
            weights_Tk = weights_Tk * best_scale(placed_TD, mixed_TD)
        return Mixture(ids_Tk, weights_Tk, cosines_Tn[:, :-1])

    def mixture(self, states_TD: Tensor) -> Mixture:
        placed_TD = self.place(states_TD)
        return self.weigh(placed_TD, self.choose(placed_TD).ids_Tn)

    def reconstruct(self, mixture: Mixture) -> Tensor:
        """The state without its residual."""
        return self.centre_D + weighted_sum(mixture.weights, self.prototypes_KD, mixture.ids)

    def final(self, states: Tensor) -> Tensor:
        """What the output layer gets of these states, which may have any leading shape."""
        if self.has_residual or not states.numel():
            return states
        states_TD = states.reshape(-1, states.shape[-1]).to(self.prototypes_KD.dtype)
        with torch.autocast(states.device.type, enabled=False):
            return self.reconstruct(self.mixture(states_TD)).to(states.dtype).view(states.shape)

    def _tensors(self) -> dict[str, Tensor]:
        values = {one.name: getattr(self, one.name) for one in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def frozen(self) -> "Bank":
        copies: dict[str, Any] = {name: t.detach().clone() for name, t in self._tensors().items()}
        return replace(self, **copies)

    def equals(self, other: "Bank") -> bool:
        ours, theirs = self._tensors(), other._tensors()
        if (self.active, self.has_residual) != (other.active, other.has_residual):
            return False
        return ours.keys() == theirs.keys() and all(
            (one.device, one.dtype) == (two.device, two.dtype) and one.equal(two)
            for one, two in zip(ours.values(), theirs.values(), strict=True)
        )

    def cosines(self, states_TD: Tensor) -> Tensor:
        """All tokens x K cosines, for a few tokens."""
        return self.directions(states_TD) @ self.keys_KD.T

    def nearest(self, states_TD: Tensor) -> Tensor:
        placed_TD = self.place(states_TD).detach()
        parts = chunks(len(states_TD), len(self.keys_KD), states_TD.device, least=512)
        return torch.cat([(placed_TD[part] @ self.keys_KD.T).argmax(-1) for part in parts])
