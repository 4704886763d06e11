"""Fitting gains, so that the right choices score highest.

A gain moves a token's logits along a known direction. For each token we keep how its likeliest
tokens respond, and treat all the others as one, so a step of the fit needs no output layer.

Shape suffixes: T tokens, N kept logits, P a token's parts (its prototypes, baseline and residual).
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import Bounds, minimize
from torch import Tensor

from attribution.editing.task_states import TaskStates
from prism.bank import Bank
from prism.operations import Gains
from prism.sparse import chunks, largest

_KEPT_RIVALS = 24
_ITERATIONS = 60
# The penalty is strength · (|g| + ridge · g²), and far lighter on the three overall gains.
_RIDGE = 2.0
_OVERALL_RIDGE = 1e-2
# The fit's unit for an overall gain, which acts on every token and so has a far larger gradient.
_OVERALL_STEP = 0.05
_LIMIT = 20.0
_OVERALL = ("baseline", "mixture", "residual")


@dataclass(frozen=True)
class Responses:
    """`changes_TNP` is what a part adds to a kept logit, less what it adds to the token's own."""

    task: TaskStates
    ids_Tk: Tensor
    odds_TN: Tensor
    changes_TNP: Tensor
    size: int

    @classmethod
    @torch.no_grad()
    def of(cls, task: TaskStates, bank: Bank, output_VD: Tensor) -> "Responses":
        parts = chunks(len(task.targets_T), len(output_VD), output_VD.device, least=256)
        found = [_respond(task.states_TD[p], task.targets_T[p], bank, output_VD) for p in parts]
        ids_Tk, odds_TN, changes_TNP = map(torch.cat, zip(*found, strict=True))
        return cls(task, ids_Tk, odds_TN, changes_TNP, len(bank.prototypes_KD))

    def scores(self, gains_K: Tensor, overall: Tensor, scoring: str) -> Tensor:
        baseline, mixture, residual = overall
        ends_T2 = torch.stack([baseline, residual]).expand(len(self.ids_Tk), 2)
        gains_TP = torch.cat([gains_K[self.ids_Tk] + mixture, ends_T2], 1)
        odds_TN = self.odds_TN + (self.changes_TNP @ gains_TP[..., None])[..., 0]
        return self.task.table(-F.softplus(odds_TN.logsumexp(-1)), scoring)


def _respond(
    states_TD: Tensor, targets_T: Tensor, bank: Bank, output_VD: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    mixture = bank.mixture(states_TD)
    ends_T2D = torch.stack(
        [bank.centre_D.expand_as(states_TD), states_TD - bank.reconstruct(mixture)], 1
    )
    parts_TPD = torch.cat(
        [mixture.weights[..., None] * bank.prototypes_KD[mixture.ids], ends_T2D], 1
    )
    logits_TV = states_TD @ output_VD.T
    odds_TV = (logits_TV - logits_TV.gather(1, targets_T[:, None])).scatter_(
        1, targets_T[:, None], -torch.inf
    )
    rivals_TR = largest(odds_TV, _KEPT_RIVALS)
    kept_TR = odds_TV.gather(1, rivals_TR)
    odds_TV.scatter_(1, rivals_TR, -torch.inf)
    rows_TND = torch.cat([output_VD[rivals_TR], (odds_TV.softmax(-1) @ output_VD)[:, None]], 1)
    changes_TNP = (rows_TND - output_VD[targets_T, None]) @ parts_TPD.mT
    return mixture.ids, torch.cat([kept_TR, odds_TV.logsumexp(-1, True)], 1), changes_TNP


@dataclass(frozen=True)
class Fit:
    """`values` holds the gains' positive and negative parts, the overall gains and a sharpness.

    Split so, the penalty on `|g|` is linear, and a bounded solver gives exact zeros.
    """

    values: np.ndarray

    @classmethod
    def nothing(cls, size: int) -> "Fit":
        return cls(np.zeros(2 * size + len(_OVERALL) + 1))

    def gains(self) -> Gains:
        gains_K, overall, _ = _unpacked(torch.from_numpy(self.values))
        rounded = {i: round(gain, 4) for i, gain in enumerate(gains_K.tolist())}
        largest_first = sorted((i for i in rounded if rounded[i]), key=lambda i: -abs(rounded[i]))
        baseline, mixture, residual = (round(gain, 4) for gain in overall.tolist())
        gains = {i: rounded[i] for i in largest_first}
        return Gains(baseline=baseline, mixture=mixture, residual=residual, gains=gains)


def _unpacked(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    raised_K, lowered_K = values[: -len(_OVERALL) - 1].chunk(2)
    return raised_K - lowered_K, _OVERALL_STEP * values[-len(_OVERALL) - 1 : -1], values[-1]


class Fitter:
    """Items that `weights_I` gives 0 take no part, so one set of responses serves every split."""

    def __init__(self, responses: Responses, scoring: str) -> None:
        self._responses, self._scoring = responses, scoring
        present_IC = responses.task.lengths_IC > 0
        scores_IC = self._scores(self._tensor(Fit.nothing(responses.size).values)) * present_IC
        means_I1 = scores_IC.sum(1, True) / present_IC.sum(1, True)
        self._spread = float((scores_IC - means_I1)[present_IC].std().clamp(min=1e-6))

    def loss(self, fit: Fit, weights_I: np.ndarray) -> float:
        return float(self._loss(self._tensor(fit.values), self._tensor(weights_I)))

    @torch.enable_grad()
    def fit(self, strength: float, weights_I: np.ndarray, start: Fit) -> Fit:
        weights, parts = self._tensor(weights_I), 2 * self._responses.size
        per_item = 1 / weights_I.sum()

        def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
            point = self._tensor(values).requires_grad_()
            gains_K, overall, _ = _unpacked(point)
            penalty = strength * (point[:parts].sum() + _RIDGE * gains_K.square().sum())
            total = (
                self._loss(point, weights) / per_item
                + penalty
                + _OVERALL_RIDGE / per_item * overall.square().sum()
            )
            [gradient] = torch.autograd.grad(total, point)
            return total.item(), gradient.double().cpu().numpy()

        least = np.where(np.arange(len(start.values)) < parts, 0, -_LIMIT)
        options = {"maxiter": _ITERATIONS}
        found = minimize(
            objective,
            start.values,
            jac=True,
            method="L-BFGS-B",
            bounds=Bounds(least, _LIMIT),
            options=options,
        )
        return Fit(found.x)

    def _scores(self, values: Tensor) -> Tensor:
        return self._responses.scores(*_unpacked(values)[:2], self._scoring)

    def _loss(self, values: Tensor, weights_I: Tensor) -> Tensor:
        sharpness = (_OVERALL_STEP * 4 * values[-1]).exp() / self._spread
        losses_I = F.cross_entropy(
            sharpness * self._scores(values), self._responses.task.labels_I, reduction="none"
        )
        return (losses_I * weights_I).sum() / weights_I.sum()

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self._responses.odds_TN.device)
