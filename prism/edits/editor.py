"""Applying edits: each changes the mixture's weights, and the state moves by as much.

    z' = z + Σ (a'_i − a_i) p_i

So the logits are still `W z'`, and where no weight changes they are exactly the model's own. In a
model with no residual, `z` is the baseline plus the mixture. A `withhold` also has penalties, which
are taken from the logits last.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from prism.compute.runtime import chunks
from prism.edits.operations import Operation, Withhold
from prism.head.bank import Bank
from prism.head.kernels import largest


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


def reweigh(operation: Operation, weights_TK: Tensor, group: Tensor) -> None:
    """The operations that need nothing but the weights, and so act on a memory too."""
    match operation.type:
        case "scale":
            weights_TK[:, group] *= operation.factor
        case "boost":
            weights_TK[:, group] += operation.amount / len(group)
        case "clamp":
            weights_TK[:, group] = weights_TK[:, group].clamp(operation.least, operation.most)


class Editor:
    def __init__(self, bank: Bank, operations: Iterable[Operation]) -> None:
        self.bank = bank
        # Each operation, with its lists as tensors.
        self._steps = [(operation, self._tensors(operation)) for operation in operations]
        self._withholds = [(one, lists) for one, lists in self._steps if one.type == "withhold"]
        self.length_bonus = sum(one.amount for one, _ in self._steps if one.type == "length_bonus")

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
            for operation, lists in self._withholds:
                gates = self._gate(operation, lists, states.to(self.bank.prototypes_KD.dtype))
                falls = operation.penalty * gates[..., None].to(logits)
                falls = falls.expand(*logits.shape[:-1], len(operation.tokens))
                logits = logits.index_add(-1, lists["tokens"], falls, alpha=-1)
        return logits

    def acts(self, states_TD: Tensor) -> Tensor:
        """False where the logits are sure to be the model's own."""
        acts_T = torch.zeros_like(states_TD[:, 0], dtype=torch.bool)
        if len(self._withholds) < len(self._steps):
            acts_T = (self(states_TD) != states_TD).any(-1)
        for operation, lists in self._withholds:
            acts_T |= self._gate(operation, lists, states_TD) > 0
        return acts_T

    def weights(self, states_TD: Tensor) -> Edited:
        placed_TD = self.bank.place(states_TD)
        nearness_TK = placed_TD.detach() @ self.bank.keys_KD.T
        lengths_T = placed_TD.norm(dim=-1).clamp(min=1e-12)
        nearest_Tn = largest(nearness_TK, self.bank.active + 1)
        before_TK = self._mixture(placed_TD, nearest_Tn)
        after_TK = before_TK.clone()
        baseline = residual = 1.0
        for operation, lists in self._steps:
            group = lists["prototypes"]
            match operation.type:
                case "scale" | "boost" | "clamp":
                    reweigh(operation, after_TK, group)
                case "hand_over":
                    if len(rows := torch.isin(nearest_Tn, group).any(-1).nonzero()[:, 0]):
                        without_TK = nearness_TK[rows].index_fill_(1, group, -torch.inf)
                        kept_Tn = largest(without_TK, self.bank.active + 1)
                        change_TK = self._mixture(placed_TD[rows], kept_Tn) - before_TK[rows]
                        after_TK[rows] += operation.strength * change_TK
                case "repel":
                    cosines_T = nearness_TK[:, group].mean(-1) / lengths_T
                    shares_T = (cosines_T - operation.start) / (operation.full - operation.start)
                    taken_T = shares_T.clamp(0, 1) * (operation.strength / len(group))
                    after_TK[:, group] -= taken_T[:, None]
                case "withhold":
                    gates_T = self._gate(operation, lists, states_TD)
                    after_TK[:, group] -= gates_T[:, None] * (operation.push / len(group))
                case "links":
                    added_TN = after_TK[:, lists["sources"]] * lists["amounts"]
                    after_TK = after_TK.index_add(1, lists["targets"], added_TN)
                case "gains":
                    factors_K = 1 + operation.mixture + lists["gains"]
                    after_TK = torch.addcmul(lists["boosts"], after_TK, factors_K)
                    baseline *= 1 + operation.baseline
                    residual *= 1 + operation.residual
        return Edited(lengths_T, nearness_TK, before_TK, after_TK, baseline, residual)

    def moved(self, states_TD: Tensor, edited: Edited) -> Tensor:
        if not self.bank.has_residual:
            return self.without_residual(edited)
        moved_TD = states_TD + self._mixed(edited.after_TK - edited.before_TK)
        if (edited.baseline, edited.residual) == (1, 1):
            return moved_TD
        moved_TD = moved_TD + (edited.baseline - 1) * self.bank.centre_D
        return moved_TD + (edited.residual - 1) * self.residual(states_TD, edited)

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

    def _gate(self, operation: Withhold, lists: dict[str, Tensor], states: Tensor) -> Tensor:
        """It reads the state as the backbone gives it."""
        cosines = self.bank.directions(states) @ self.bank.keys_KD[lists["prototypes"]].T
        opened = states @ lists["direction"] + (cosines - lists["starts"]).relu() @ lists["weights"]
        return (opened + operation.offset).clamp(0, operation.ceiling)

    def _tensors(self, operation: Operation) -> dict[str, Tensor]:
        like = self.bank.prototypes_KD
        found = {"prototypes": like.new_zeros(0, dtype=torch.long)}
        for name, value in operation:
            if name in ("prototypes", "tokens", "sources", "targets"):
                found[name] = like.new_tensor(value, dtype=torch.long)
            elif isinstance(value, list):
                found[name] = like.new_tensor(value)
            elif isinstance(value, dict):
                found[name] = like.new_zeros(len(like))
                found[name][list(value)] = like.new_tensor(list(value.values()))
        return found
