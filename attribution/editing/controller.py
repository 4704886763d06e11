"""Fitting gains and boosts, so that the right choices score highest.

Scores are taken as linear in both, so a fit is a logistic regression over each item's choices.
Its ridge penalty, in the units of `Costs`, is about the harm to ordinary text.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.linear_model import orthogonal_mp
from torch import Tensor

from attribution.editing.sample_text import SampleText
from attribution.editing.task_states import OVERALL, Responses
from prism.edits.operations import Gains
from prism.head.bank import Bank
from prism.readout import Readout

_SAMPLED_TOKENS = 1024
# Whatever the sample of text seldom uses still has a price, as these shares of the mean one.
_LEAST_DIRECTION_COST = 0.03
_LEAST_USE = 0.2
# Gains overfit sooner than boosts do, so their unit is smaller.
_GAIN_UNIT = 0.3
_PENALTIES = (8.0, 3.0, 1.5, 0.8, 0.45, 0.3, 0.2, 0.14, 0.1, 0.06, 0.02)
_FOLDS = 3
_ITERATIONS = 20
# Of the bank, for gains and again for boosts.
_KEPT_SHARE = 1 / 16
_FEWEST_KEPT = 8
_ABSENT = -1e4


@dataclass(frozen=True)
class Costs:
    """Units in which every change that a controller can make costs ordinary text about the same.

    Moving a state by `d` changes its prediction by a KL of about `d F d / 2`, where `F` is the
    output layer's mean Fisher matrix. `units_DD` has a direction of the state in each column, and
    `atoms_KD` is the bank in those.
    """

    gain_units_K: np.ndarray
    overall_units_3: np.ndarray
    units_DD: np.ndarray
    atoms_KD: np.ndarray

    @classmethod
    @torch.no_grad()
    def of(cls, text: SampleText, bank: Bank, readout: Readout) -> "Costs":
        states_TD, prototypes_KD = text.states_TD, bank.prototypes_KD
        sample_TD = states_TD[:: max(1, len(states_TD) // _SAMPLED_TOKENS)]
        values, axes = torch.linalg.eigh(readout.fisher(sample_TD).double())
        roots_D = (values.clamp(min=0) + _LEAST_DIRECTION_COST * values.mean() + 1e-12).sqrt()
        into_DD = (axes * roots_D).float()
        atoms_KD, mixture = prototypes_KD @ into_DD, bank.mixture(states_TD)
        uses_K = prototypes_KD.new_zeros(len(prototypes_KD)).index_add_(
            0, mixture.ids.flatten(), mixture.weights.flatten().square() / len(states_TD)
        )
        gain_costs_K = (uses_K + _LEAST_USE * uses_K.mean()) * atoms_KD.square().sum(-1)
        carried_TD = bank.reconstruct(mixture)
        residual_TD = (states_TD - carried_TD) * bank.has_residual
        parts = (bank.centre_D[None], carried_TD - bank.centre_D, residual_TD)
        overall_costs = torch.stack([(part @ into_DD).square().sum(-1).mean() for part in parts])
        found = (
            _GAIN_UNIT * _unit(gain_costs_K),
            _unit(overall_costs),
            (axes / roots_D).float(),
            atoms_KD,
        )
        return cls(*(one.cpu().numpy() for one in found))


def _unit(costs: Tensor) -> Tensor:
    """What costs nothing, such as the paper's form's baseline, does nothing either."""
    return torch.where(costs > 0, costs.rsqrt(), 0)


@dataclass(frozen=True)
class Controller:
    operation: Gains
    scoring: str
    penalty: float | None


@dataclass(frozen=True)
class Regression:
    """Scores are `offsets + sparse @ first values + dense @ the rest`, in their own spread."""

    offsets_IC: np.ndarray
    sparse_XK: sparse.csr_array
    dense_XD: np.ndarray
    labels_I: np.ndarray

    @property
    def size(self) -> int:
        return self.sparse_XK.shape[1] + self.dense_XD.shape[1]

    def scores(self, values: np.ndarray) -> np.ndarray:
        first, rest = np.split(values.astype(np.float32), [self.sparse_XK.shape[1]])
        changes_X = self.sparse_XK @ first + self.dense_XD @ rest
        return self.offsets_IC + changes_X.reshape(self.offsets_IC.shape)

    def objective(
        self, values: np.ndarray, penalty: float, shares_I: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """With its gradient. `shares_I` is each item's part in the mean."""
        logs_IC = log_softmax(self.scores(values).astype(float), 1)
        right = np.arange(len(logs_IC)), self.labels_I
        errors_IC = np.exp(logs_IC)
        errors_IC[right] -= 1
        errors_X = (errors_IC * shares_I[:, None]).ravel().astype(np.float32)
        gradient = np.concatenate([self.sparse_XK.T @ errors_X, errors_X @ self.dense_XD])
        return penalty * values @ values / 2 - logs_IC[
            right
        ] @ shares_I, gradient + penalty * values

    def fit(self, penalty: float, is_used_I: np.ndarray, start: np.ndarray) -> np.ndarray:
        arguments, options = (penalty, is_used_I / is_used_I.sum()), {"maxiter": _ITERATIONS}
        return minimize(self.objective, start, arguments, "L-BFGS-B", jac=True, options=options).x

    def is_right(self, values: np.ndarray) -> np.ndarray:
        return self.scores(values).argmax(1) == self.labels_I

    def held_out_accuracies(self, folds_I: np.ndarray) -> np.ndarray:
        """At each penalty, averaged with its neighbours', since a single one is noisy."""
        right = np.zeros(len(_PENALTIES))
        for fold in range(_FOLDS):
            values = np.zeros(self.size)
            for number, penalty in enumerate(_PENALTIES):
                values = self.fit(penalty, folds_I != fold, values)
                right[number] += self.is_right(values)[folds_I == fold].sum()
        return np.convolve(np.pad(right, 1, "edge"), [0.25, 0.5, 0.25], "valid") / len(folds_I)


def fit_controller(
    responses: Responses,
    costs: Costs,
    scorings: tuple[str, ...],
    is_allowed: Callable[[Gains], bool],
    seed: int = 0,
) -> Controller:
    """The scoring and penalty that do best on held-out items, of those that `is_allowed` passes.

    If none beats the unedited model there, the controller changes nothing.
    """
    folds_I = np.random.default_rng(seed).permutation(len(responses.labels_I)) % _FOLDS
    regressions = {scoring: regression(responses, costs, scoring) for scoring in scorings}
    accuracies: dict[tuple[str, float | None], float] = {
        (scoring, None): one.is_right(np.zeros(one.size)).mean()
        for scoring, one in regressions.items()
    }
    for scoring, one in regressions.items():
        for tried, accuracy in zip(_PENALTIES, one.held_out_accuracies(folds_I), strict=True):
            accuracies[scoring, tried] = accuracy
    too_low = dict.fromkeys(scorings, 0.0)
    for scoring, penalty in sorted(accuracies, key=lambda key: -accuracies[key]):
        if penalty is None:
            break
        if penalty > too_low[scoring]:
            operation = sparse_fit(regressions[scoring], costs, penalty)
            if is_allowed(operation):
                return Controller(operation, scoring, penalty)
            too_low[scoring] = penalty
    return Controller(Gains(), scoring, None)


def regression(responses: Responses, costs: Costs, scoring: str) -> Regression:
    lengths_IC = responses.lengths_IC
    divisors_IC = lengths_IC.clip(min=1) if scoring == "normalised" else np.ones_like(lengths_IC)
    scores_IC = np.ma.array(
        responses.sums_X.reshape(lengths_IC.shape) / divisors_IC, mask=lengths_IC == 0
    )
    scores_IC -= scores_IC.mean(1, keepdims=True)
    spread = max(float(scores_IC.std()), 1e-6)
    scales_X1 = (1 / (spread * divisors_IC)).reshape(-1, 1).astype(np.float32)
    dense = [responses.overall_X3 * costs.overall_units_3, responses.pulls_XD @ costs.units_DD]
    return Regression(
        (scores_IC / spread).filled(_ABSENT).astype(np.float32),
        sparse.csr_array(responses.gains_XK * costs.gain_units_K * scales_X1),
        np.hstack(dense) * scales_X1,
        responses.labels_I,
    )


def sparse_fit(whole: Regression, costs: Costs, penalty: float) -> Gains:
    """Fit everything; keep the largest gains, and the prototypes that best make up the added
    vector; then fit those again."""
    (size, width), every_I = costs.atoms_KD.shape, np.ones(len(whole.labels_I), bool)
    kept = min(size, max(_FEWEST_KEPT, round(_KEPT_SHARE * size)))
    values = whole.fit(penalty, every_I, np.zeros(whole.size))
    gained = np.argsort(-abs(values[:size]), kind="stable")[:kept]
    boosted = _making_up(values[-width:], costs.atoms_KD, min(kept, width // 2))
    axes_DB, back_BB = np.linalg.qr(costs.atoms_KD[boosted].T)
    dense = [whole.dense_XD[:, :-width], whole.dense_XD[:, -width:] @ axes_DB]
    few = Regression(whole.offsets_IC, whole.sparse_XK[:, gained], np.hstack(dense), whole.labels_I)
    values = few.fit(penalty, every_I, np.zeros(few.size))
    gains, overall, added = np.split(values, [kept, kept + len(OVERALL)])
    overall_gains = (overall * costs.overall_units_3).round(4).tolist()
    return Gains(
        **dict(zip(OVERALL, overall_gains, strict=True)),
        gains=_largest_first(gained, gains * costs.gain_units_K[gained]),
        boosts=_largest_first(boosted, np.linalg.lstsq(back_BB, added)[0]),
    )


def _making_up(vector_D: np.ndarray, atoms_KD: np.ndarray, count: int) -> np.ndarray:
    units_KD = atoms_KD / np.linalg.norm(atoms_KD.astype(float), axis=1)[:, None].clip(min=1e-12)
    if not vector_D.any():
        return np.arange(count)
    wanted_D = vector_D / np.linalg.norm(vector_D)
    return np.flatnonzero(orthogonal_mp(units_KD.T, wanted_D, n_nonzero_coefs=count))


def _largest_first(ids: np.ndarray, values: np.ndarray) -> dict[int, float]:
    order, rounded = np.argsort(-abs(values), kind="stable"), values.round(5)
    return {int(ids[at]): float(rounded[at]) for at in order if rounded[at]}
