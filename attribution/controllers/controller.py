"""Fitting a controller in three stages: a length bonus, overall gains, and links.

The first two need no prototype, so only what the links add is owed to prototypes. Each of the last
two is one step down the gradient of the task's loss, in units of the harm to ordinary text. Longer
fits learn the items by heart. Scores are taken as linear in a step, to choose its length.

Shape suffixes: T tokens, I items, C choices, K prototypes, D width, k active prototypes, n links
from one prototype.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from attribution.controllers.task_states import SCORINGS, TaskStates
from attribution.sample_text import SampleText, rise_bound
from prism.compute.runtime import chunks
from prism.edits.editor import Editor
from prism.edits.operations import Gains, LengthBonus, Links, Operation
from prism.head.bank import Bank, Mixture
from prism.head.kernels import weighted_sum

# These bound the work on ordinary text, whose readout is the dear part.
_SAMPLED_TOKENS = 1024
_SCREENING_TOKENS = 3000
# Whatever the sample of text seldom uses still has a price, as these shares of the mean one.
_LEAST_DIRECTION_COST = 0.03
_LEAST_USE = 0.3
# A prototype that the task leans on moves less, or a few would decide every item.
_TASK_USE = 0.3
# From each prototype, so that an edit stays small and can be read.
_LINKS = 8
_FOLDS = 4
_BONUSES = (0.0, *(sign * size for size in np.geomspace(0.05, 30, 30).round(3) for sign in (1, -1)))
# The lengths of a step that are tried, as its KL on ordinary text.
_STEPS = np.geomspace(1e-4, 1, 15)
_SHARPNESSES = np.geomspace(0.02, 50, 40)
# The overall gains must leave most of the damage for the links.
_OVERALL_SHARE = 0.25


@dataclass(frozen=True)
class Controller:
    """`penalty` is the ridge penalty that the links' step stands for, or None with no links."""

    scoring: str
    bonus: LengthBonus
    overall: Gains
    links: Links | None
    penalty: float | None

    @property
    def plain(self) -> tuple[Operation, ...]:
        """The part that needs no prototype."""
        return self.overall, self.bonus

    @property
    def operations(self) -> tuple[Operation, ...]:
        return (self.overall, self.links, self.bonus) if self.links else self.plain


class Fit:
    """Moving the states of ordinary `text` by `d` costs a KL of about `|d @ cost_DD|² / 2`.

    The limit on damage is held on `checked`, which is other ordinary text. A token's pull is the
    gradient of its log-probability at its state.
    """

    @torch.no_grad()
    def __init__(self, task: TaskStates, text: SampleText, checked: SampleText, bank: Bank) -> None:
        self._task = task
        self._bank = bank
        self._checked = checked
        self._screening = text.thinned(_SCREENING_TOKENS)
        self._sample_TD = text.thinned(_SAMPLED_TOKENS).states_TD
        losses_T, gradients_TD = text.readout.losses_and_gradients(task.states_TD, task.targets_T)
        self._logs_T = -losses_T
        self._pulls_TD = gradients_TD.neg_()
        values, axes = torch.linalg.eigh(text.readout.fisher(self._sample_TD).double())
        roots_D = (values.clamp(min=0) + _LEAST_DIRECTION_COST * values.mean() + 1e-12).sqrt()
        self.cost_DD = (axes * roots_D).float()
        self._mixture = bank.mixture(task.states_TD)
        self._usual = bank.mixture(self._sample_TD)
        self._items_T = task.cells_T // task.lengths_IC.shape[1]

    @torch.no_grad()
    def controller(
        self, most_damage: float, scorings: tuple[str, ...] = SCORINGS, seed: int = 0
    ) -> Controller:
        logs_T = self._logs_T
        tried = [(scoring, float(bonus)) for bonus in _BONUSES for scoring in scorings]
        scoring, bonus = max(tried, key=lambda one: self._accuracy(logs_T + one[1], one[0]))
        logs_T = logs_T + bonus
        overall, logs_T = self._overall(logs_T, scoring, _OVERALL_SHARE * most_damage)
        links, penalty = self._links(logs_T, scoring, overall, most_damage, seed)
        return Controller(scoring, LengthBonus(amount=bonus), overall, links, penalty)

    def _overall(self, logs_T: Tensor, scoring: str, most_damage: float) -> tuple[Gains, Tensor]:
        """With the log-probabilities that it leaves."""
        costs_3 = torch.stack(list(map(self._cost, self._parts(self._sample_TD, self._usual))))
        parts = self._parts(self._task.states_TD, self._mixture)
        slopes_T3 = torch.stack([(self._pulls_TD * part).sum(1) for part in parts], 1)
        step_3 = torch.where(costs_3 > 0, self.errors(logs_T, scoring) @ slopes_T3 / costs_3, 0)
        step_3 /= (step_3.square() @ costs_3).sqrt().clamp(min=1e-20)

        def gains(length: float) -> Gains:
            baseline, mixture, residual = (round(x, 4) for x in (length * step_3).tolist())
            return Gains(baseline=baseline, mixture=mixture, residual=residual)

        length = self._length(
            logs_T, slopes_T3 @ step_3, scoring, lambda one: self._allows([gains(one)], most_damage)
        )
        return gains(length), logs_T + length * slopes_T3 @ step_3

    def _links(
        self, logs_T: Tensor, scoring: str, overall: Gains, most_damage: float, seed: int
    ) -> tuple[Links | None, float | None]:
        """The step's length is judged on items that had no part in its direction."""
        errors_T = self.errors(logs_T, scoring)
        folds_I = np.random.default_rng(seed).permutation(len(self._task)) % _FOLDS
        folds_T = torch.from_numpy(folds_I).to(self._items_T.device)[self._items_T]
        gradients = [self.gradient(errors_T * (folds_T == fold)) for fold in range(_FOLDS)]
        whole_KD = torch.stack(gradients).sum(0)
        changes_T = torch.zeros_like(logs_T)
        for fold, gradient_KD in enumerate(gradients):
            own = folds_T == fold
            moves_KD = self._moves(*self._step(whole_KD - gradient_KD)[:2])
            moved_TD = weighted_sum(self._mixture.weights[own], moves_KD, self._mixture.ids[own])
            changes_T[own] = (moved_TD * self._pulls_TD[own]).sum(1)
        targets_Kn, amounts_Kn, size = self._step(whole_KD)

        def links(length: float) -> Links:
            rounded_Kn = (length * amounts_Kn).double().clamp(-1e4, 1e4).round(decimals=4)
            kept = rounded_Kn.nonzero(as_tuple=True)
            return Links(
                sources=kept[0].tolist(),
                targets=targets_Kn[kept].tolist(),
                amounts=rounded_Kn[kept].tolist(),
            )

        length = self._length(
            logs_T, changes_T, scoring, lambda one: self._allows([overall, links(one)], most_damage)
        )
        return (links(length), size / length) if length else (None, None)

    def errors(self, logs_T: Tensor, scoring: str) -> Tensor:
        """How the mean log-probability of the right choice rises with each token's own.

        Choices' probabilities are a softmax of their scores, at the sharpness that fits best.
        """
        task = self._task
        scores_IC = task.table(logs_T, scoring)
        losses = [F.cross_entropy(one * scores_IC, task.labels_I) for one in _SHARPNESSES]
        shares_IC = (_SHARPNESSES[int(torch.stack(losses).argmin())] * scores_IC).softmax(1)
        errors_IC = F.one_hot(task.labels_I, shares_IC.shape[1]) - shares_IC
        if scoring == "normalised":
            errors_IC /= task.lengths_IC.clamp(min=1)
        return errors_IC.flatten()[task.cells_T] / len(task)

    def gradient(self, errors_T: Tensor) -> Tensor:
        """At a vector that each prototype adds to the state, in proportion to its weight."""
        rows = errors_T.nonzero()[:, 0]
        pulls_TD = errors_T[rows, None] * self._pulls_TD[rows]
        found_KD = torch.zeros_like(self._bank.prototypes_KD)
        for ids_T, weights_T in zip(
            self._mixture.ids[rows].T, self._mixture.weights[rows].T, strict=True
        ):
            found_KD.index_add_(0, ids_T, weights_T[:, None] * pulls_TD)
        return found_KD

    def _step(self, gradient_KD: Tensor) -> tuple[Tensor, Tensor, float]:
        """Each prototype's steepest links, scaled to a KL of 1, and the size that they had."""
        prototypes_KD = self._bank.prototypes_KD
        units_K = 1 / (prototypes_KD @ self.cost_DD).norm(dim=1).clamp(min=1e-12)
        usual_K, task_K = (self._use(one) for one in (self._usual, self._mixture))
        prices_K = usual_K + _LEAST_USE * usual_K.mean() + _TASK_USE * task_K
        found = []
        for part in chunks(len(units_K), len(units_K), units_K.device, least=256):
            slopes_KK = gradient_KD[part] @ prototypes_KD.T * units_K
            targets_Kn = slopes_KK.abs().topk(min(_LINKS, len(units_K))).indices
            found.append((targets_Kn, slopes_KK.gather(1, targets_Kn) * units_K[targets_Kn]))
        targets_Kn, amounts_Kn = map(torch.cat, zip(*found, strict=True))
        amounts_Kn /= prices_K[:, None]
        moves_KD = self._moves(targets_Kn, amounts_Kn)
        moved_TD = weighted_sum(self._usual.weights, moves_KD, self._usual.ids)
        size = float(self._cost(moved_TD)) ** 0.5
        return targets_Kn, amounts_Kn / max(size, 1e-20), size

    def _length(
        self, logs_T: Tensor, changes_T: Tensor, scoring: str, is_allowed: Callable[[float], bool]
    ) -> float:
        """The most accurate that is allowed, or 0. Each is averaged with its neighbours."""
        lengths = np.sqrt([0, *_STEPS]).tolist()
        right = np.array([self._accuracy(logs_T + one * changes_T, scoring) for one in lengths])
        right[1:] = np.convolve(np.pad(right, 1, "edge"), [0.25, 0.5, 0.25], "valid")[1:]
        too_long = np.inf
        for length in (lengths[at] for at in np.argsort(-right, kind="stable")):
            if not length or (length < too_long and is_allowed(length)):
                break
            too_long = min(length, too_long)
        return length

    def _accuracy(self, logs_T: Tensor, scoring: str) -> float:
        chosen_I = self._task.table(logs_T, scoring).argmax(1)
        return int((chosen_I == self._task.labels_I).sum()) / len(chosen_I)

    def _allows(self, operations: list[Operation], most_damage: float) -> bool:
        """A little text rules out most steps, before all of the checked text is read out."""
        editor = Editor(self._bank, operations)
        screening, checked = self._screening, self._checked
        if screening.rises(editor).sum() > most_damage * float(screening.losses_T.sum()):
            return False
        return rise_bound(checked.rises(editor)) <= most_damage * float(checked.losses_T.sum())

    def _cost(self, moves_TD: Tensor) -> Tensor:
        return (moves_TD @ self.cost_DD).square().sum(-1).mean() / 2

    def _moves(self, targets_Kn: Tensor, amounts_Kn: Tensor) -> Tensor:
        return weighted_sum(amounts_Kn, self._bank.prototypes_KD, targets_Kn)

    def _use(self, mixture: Mixture) -> Tensor:
        use_K = mixture.weights.new_zeros(len(self._bank.prototypes_KD))
        use_K.index_add_(0, mixture.ids.flatten(), mixture.weights.flatten())
        return use_K / len(mixture.ids)

    def _parts(self, states_TD: Tensor, mixture: Mixture) -> list[Tensor]:
        """The baseline, the mixture and the residual."""
        bank = self._bank
        carried_TD = bank.reconstruct(mixture)
        residual_TD = (states_TD - carried_TD) * bank.has_residual
        return [bank.centre_D[None], carried_TD - bank.centre_D, residual_TD]
