"""Applying edits: each changes the mixture's weights, and the state moves by as much.

    z' = z + Σ (a'_i − a_i) p_i

So the logits are still `W z'`, and where no weight changes they are exactly the model's own. In a
model with no residual, `z` is the baseline plus the mixture. A `withhold` also has penalties, which
are taken from the logits last.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from prism.head.bank import Bank
from prism.head.kernels import largest
from prism.runtime import chunks

# A model loads without pydantic, which the operations need.
if TYPE_CHECKING:
    from prism.edits.operations import Operation, Withhold


@dataclass(frozen=True)
class Edited:
    """Every weight before and after, and what baseline and residual are multiplied by.

    `nearness_TK` is the cosine times the state's length, in the bank's metric.
    """

    lengths_T: Tensor
    nearness_TK: Tensor
    before_TK: Tensor
    after_TK: Tensor
    baseline: float
    residual: float


class Gate:
    """A `Withhold` as tensors. Its gate reads the state as the backbone gives it."""

    def __init__(self, bank: Bank, operation: "Withhold") -> None:
        self._bank, self._offset, self.penalty = bank, operation.offset, operation.penalty
        self._keys_nD, self._ceiling = bank.keys_KD[operation.prototypes], operation.ceiling
        self._starts_n, self._weights_n, self._direction_D = map(
            self._keys_nD.new_tensor, (operation.starts, operation.weights, operation.direction)
        )
        self.tokens_S = torch.tensor(operation.tokens, dtype=torch.long).to(self._keys_nD.device)

    def __call__(self, states: Tensor) -> Tensor:
        above = (self._bank.directions(states) @ self._keys_nD.T - self._starts_n).relu()
        opened = states @ self._direction_D + above @ self._weights_n + self._offset
        return opened.clamp(0, self._ceiling)


class Editor:
    def __init__(self, bank: Bank, operations: Iterable["Operation"]) -> None:
        self.bank = bank
        operations = list(operations)
        self.length_bonus = sum(one.amount for one in operations if one.type == "length_bonus")
        self._steps = [(operation, self._prepared(operation)) for operation in operations]
        self._links = {
            number: torch.tensor([one.sources, one.targets], dtype=torch.long).to(values.device)
            for number, (one, values) in enumerate(self._steps)
            if one.type == "links"
        }
        self._gates = {
            number: Gate(bank, operation)
            for number, (operation, _) in enumerate(self._steps)
            if operation.type == "withhold"
        }

    def __call__(self, states: Tensor) -> Tensor:
        """For states of any leading shape."""
        states_TD = states.reshape(-1, states.shape[-1]).to(self.bank.prototypes_KD.dtype)
        parts = chunks(len(states_TD), len(self.bank.prototypes_KD), states.device, least=128)
        with torch.autocast(states.device.type, enabled=False):
            moved = [self.moved(states_TD[part], self.weights(states_TD[part])) for part in parts]
        return torch.cat(moved).to(states.dtype).view(states.shape) if moved else states

    def penalised(self, states: Tensor, logits: Tensor) -> Tensor:
        """These states' logits, less the penalties."""
        with torch.autocast(states.device.type, enabled=False):
            for gate in self._gates.values():
                falls = gate.penalty * gate(states.to(self.bank.prototypes_KD.dtype))[..., None]
                falls = falls.to(logits).expand(*logits.shape[:-1], len(gate.tokens_S))
                logits = logits.index_add(-1, gate.tokens_S, falls, alpha=-1)
        return logits

    def acts(self, states_TD: Tensor) -> Tensor:
        """False where the logits are sure to be the model's own."""
        if len(self._gates) < len(self._steps):
            return (self(states_TD) != states_TD).any(-1) | self._is_open(states_TD)
        return self._is_open(states_TD)

    def _is_open(self, states_TD: Tensor) -> Tensor:
        opened_T = sum((gate(states_TD) for gate in self._gates.values()), 0 * states_TD[:, 0])
        return opened_T > 0

    def weights(self, states_TD: Tensor) -> Edited:
        placed_TD = self.bank.place(states_TD)
        nearness_TK = placed_TD.detach() @ self.bank.keys_KD.T
        lengths_T = placed_TD.norm(dim=-1).clamp(min=1e-12)
        nearest_Tn = largest(nearness_TK, self.bank.active + 1)
        before_TK = self._mixture(placed_TD, nearest_Tn)
        after_TK, baseline, residual = before_TK.clone(), 1.0, 1.0
        for number, (operation, values) in enumerate(self._steps):
            match operation.type:
                case "scale":
                    after_TK[:, values] *= operation.factor
                case "boost":
                    after_TK[:, values] += operation.amount / len(values)
                case "clamp":
                    after_TK[:, values] = after_TK[:, values].clamp(operation.least, operation.most)
                case "hand_over":
                    if len(rows := torch.isin(nearest_Tn, values).any(-1).nonzero()[:, 0]):
                        without_TK = nearness_TK[rows].index_fill_(1, values, -torch.inf)
                        kept_Tn = largest(without_TK, self.bank.active + 1)
                        change_TK = self._mixture(placed_TD[rows], kept_Tn) - before_TK[rows]
                        after_TK[rows] += operation.strength * change_TK
                case "repel":
                    cosines_T = nearness_TK[:, values].mean(-1) / lengths_T
                    shares_T = (cosines_T - operation.start) / (operation.full - operation.start)
                    taken_T = shares_T.clamp(0, 1) * (operation.strength / len(values))
                    after_TK[:, values] -= taken_T[:, None]
                case "withhold":
                    taken_T = self._gates[number](states_TD) * (operation.push / len(values))
                    after_TK[:, values] -= taken_T[:, None]
                case "links":
                    sources_N, targets_N = self._links[number]
                    after_TK = after_TK.index_add(1, targets_N, after_TK[:, sources_N] * values)
                case "gains":
                    after_TK = torch.addcmul(values[1], after_TK, values[0])
                    baseline *= 1 + operation.baseline
                    residual *= 1 + operation.residual
        return Edited(lengths_T, nearness_TK, before_TK, after_TK, baseline, residual)

    def moved(self, states_TD: Tensor, edited: Edited) -> Tensor:
        if not self.bank.has_residual:
            return self.without_residual(edited)
        moved_TD = states_TD + self._mixed(edited.after_TK - edited.before_TK)
        if (edited.baseline, edited.residual) == (1, 1):
            return moved_TD
        centre_D, residual_TD = self.bank.centre_D, self.residual(states_TD, edited)
        return moved_TD + (edited.baseline - 1) * centre_D + (edited.residual - 1) * residual_TD

    def unedited(self, states_TD: Tensor, edited: Edited) -> Tensor:
        """What the output layer would get with no edit."""
        if self.bank.has_residual:
            return states_TD
        return self.bank.centre_D + self._mixed(edited.before_TK)

    def residual(self, states_TD: Tensor, edited: Edited) -> Tensor:
        """As it was before the edit."""
        carried_TD = self.bank.centre_D + self._mixed(edited.before_TK)
        return self.unedited(states_TD, edited) - carried_TD

    def without_residual(self, edited: Edited) -> Tensor:
        return edited.baseline * self.bank.centre_D + self._mixed(edited.after_TK)

    def _mixed(self, weights_TK: Tensor) -> Tensor:
        used = weights_TK.any(0).nonzero()[:, 0]
        return weights_TK[:, used] @ self.bank.prototypes_KD[used]

    def _mixture(self, placed_TD: Tensor, nearest_Tn: Tensor) -> Tensor:
        mixture = self.bank.weigh(placed_TD, nearest_Tn)
        weights_TK = placed_TD.new_zeros(len(placed_TD), len(self.bank.prototypes_KD))
        return weights_TK.scatter(1, mixture.ids, mixture.weights)

    def _prepared(self, operation: "Operation") -> Tensor:
        """A group's ids, the links' amounts, or every prototype's factor and boost."""
        prototypes_KD = self.bank.prototypes_KD
        if operation.type == "links":
            return prototypes_KD.new_tensor(operation.amounts)
        if operation.type != "gains":
            return torch.tensor(operation.touched(), device=prototypes_KD.device)
        values_2K = prototypes_KD.new_zeros(2, len(prototypes_KD))
        for row_K, given in zip(values_2K, (operation.gains, operation.boosts), strict=True):
            row_K[list(given)] = row_K.new_tensor(list(given.values()))
        values_2K[0] += 1 + operation.mixture
        return values_2K
