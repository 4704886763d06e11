"""The edits that suppression chooses among: a fitted `withhold`, or a `repel` of named prototypes.

Shape suffixes: T tokens, D width, V vocabulary, n chosen prototypes, F features of a gate.
"""

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from attribution.editing.trade_off import Dial, Outlook, Response
from prism.edits.operations import NARROWEST_RAMP, Repel, Withhold
from prism.head.bank import Bank
from prism.readout import Readout

# A repel acts on the nearest 5% of ordinary text's tokens, and in full on the nearest 0.7%.
_RAMP_QUANTILES = (0.95, 0.993)
_MOST_STRENGTH = 16.0
# A prototype speaks to a gate only for the nearest 2% of them.
_START_QUANTILE = 0.98
# The state's own numbers are many, so each counts for less.
_STATE_UNIT = 0.4
_RIDGE = 0.03
_FOLDS = 4
# For each nat of penalty, a push spreads ordinary words' logits by this much.
_PUSH = 0.25
# Each slope of the gate, with the most nats that it takes from a word. Past that, more would only
# cost other text that comes near the behaviour.
_SLOPES = {0.7: 3.0, 1.4: 4.5, 2.8: 9.0, 5.6: 18.0}
_WIDEST_SHIFT = 12.0


class Fitting:
    """A behaviour's text and ordinary text, and the behaviour's words."""

    def __init__(
        self, inside: Outlook, outside: Outlook, words_V: Tensor, bank: Bank, readout: Readout
    ) -> None:
        self._sides, self._words_V = (inside, outside), words_V
        self._bank, self._readout = bank, readout

    def repelling(self, prototypes: list[int]) -> Dial:
        cosines = [cosines_Tn.mean(1) for cosines_Tn in self._cosines(prototypes)]
        ends = cosines[1].quantile(cosines[1].new_tensor(_RAMP_QUANTILES)).tolist()
        start, full = (round(value, 5) for value in ends)
        full = max(full, start + 10 * NARROWEST_RAMP)
        inside_T, outside_T = (((one - start) / (full - start)).clamp(0, 1) for one in cosines)
        inside, outside = self._responses(self._signature(prototypes), 0 * self._words_V)

        def removed(strength: float) -> float:
            return inside.removed(strength * inside_T)

        return Dial(
            lambda value: Repel(prototypes=prototypes, start=start, full=full, strength=value),
            removed,
            removed,
            lambda strength: outside.damage(strength * outside_T),
            *(0, _MOST_STRENGTH, 0),
        )

    def withholding(self, prototypes: list[int], struck: list[int]) -> list[Dial]:
        """One for each slope of the gate. What turns is the shift of its threshold.

        The push reaches a subject's words that its text never had. Text that the model recites has
        no such words, and there a push only harms other answers. Its words are so sure that they
        need a gate with no ceiling.

        A sample of ordinary text may by chance hold no passage near a subject, though other text
        does. So the damage counts one more passage, which is of the subject.
        """
        gate, (fitted_T, inside_T, outside_T) = self._gate(prototypes, struck)
        is_recited = self._sides[0].is_recited
        push, unseen = (0, 0) if is_recited else (_PUSH, 1 / len(self._sides[1].text.sequences))
        pushes_V, usual_V = self._signature(prototypes), self._sides[1].expected_V
        spread = float((usual_V @ (pushes_V - usual_V @ pushes_V).square()).sqrt())
        push = min(push / max(spread, 1e-9), 100)
        inside, outside = self._responses(push * pushes_V, self._words_V)
        tokens = self._words_V.nonzero()[:, 0].tolist()

        def dial(slope: float) -> Dial:
            ceiling = None if is_recited else round(_SLOPES[slope] / slope, 4)

            def amounts(gates_T: Tensor, shift: float) -> Tensor:
                return slope * (gates_T + shift).clamp(0, ceiling)

            def damage(shift: float) -> float:
                own = inside.damage(amounts(inside_T, shift)) if unseen else 0
                return outside.damage(amounts(outside_T, shift)) + unseen * own

            def operation(shift: float) -> Withhold:
                falls = {"penalty": slope, "push": float(f"{slope * push:.5g}"), "tokens": tokens}
                opening = {"offset": round(gate.offset + shift, 5), "ceiling": ceiling}
                return gate.model_copy(update=falls | opening)

            return Dial(
                operation,
                lambda shift: inside.removed(amounts(fitted_T, shift)),
                lambda shift: inside.removed(amounts(inside_T, shift)),
                damage,
                least=-float(torch.cat([fitted_T, outside_T]).max().ceil().clamp(min=0)),
                most=_WIDEST_SHIFT,
                trusted=-np.inf if slope == min(_SLOPES) else 0,
            )

        return list(map(dial, _SLOPES))

    def _gate(self, prototypes: list[int], struck: list[int]) -> tuple[Withhold, list[Tensor]]:
        """The log-odds that a use of the words is the behaviour's, as the mean of several fits.

        With its values on the behaviour's text, and on both texts from the fit that left each out.
        """
        states = [side.text.states_TD for side in self._sides]
        cosines = self._cosines(prototypes)
        starts_n = cosines[1].quantile(_START_QUANTILE, 0).round(decimals=5)
        features_TF = torch.cat([torch.cat(states), (torch.cat(cosines) - starts_n).relu()], 1)
        spreads_F = torch.cat([states[1].std(0) / _STATE_UNIT, cosines[1].std(0)])
        spreads_F = spreads_F.clamp(min=1e-3)
        middle_F = features_TF.mean(0)
        scaled_TF = ((features_TF - middle_F) / spreads_F).cpu().numpy()
        counts_T = torch.cat([side.probability(self._words_V) + 1e-6 for side in self._sides])
        is_inside_T = np.arange(len(scaled_TF)) < len(states[0])
        nearest_T = self._bank.nearest(states[0]).cpu().numpy()
        if (is_kept_T := ~np.isin(nearest_T, struck)).any():
            is_inside_T[: len(states[0])] = is_kept_T
        folds_T = np.concatenate(
            [side.text.owners_T * _FOLDS // len(side.text.sequences) for side in self._sides]
        )
        fits_NF = _logistic_fits(scaled_TF, is_inside_T, counts_T.cpu().numpy(), folds_T)
        scores_TN = features_TF.new_tensor(scaled_TF @ fits_NF[:, :-1].T + fits_NF[:, -1])
        held_out_T = scores_TN[torch.arange(len(folds_T)), torch.from_numpy(folds_T)]
        mean_F = features_TF.new_tensor(fits_NF.mean(0))
        weights = [float(f"{value:.6g}") for value in (mean_F[:-1] / spreads_F).tolist()]
        offset = float(mean_F[-1] - middle_F @ middle_F.new_tensor(weights))
        width, count = states[0].shape[1], len(states[0])
        gate = Withhold(
            prototypes=prototypes,
            starts=[round(value, 5) for value in starts_n.tolist()],
            weights=weights[width:],
            direction=weights[:width],
            offset=offset,
            tokens=[],
            penalty=0.0,
            push=0.0,
        )
        return gate, [scores_TN[:count].mean(1), held_out_T[:count], held_out_T[count:]]

    def _cosines(self, prototypes: list[int]) -> list[Tensor]:
        keys_Dn = self._bank.keys_KD[prototypes].T
        return [self._bank.directions(side.text.states_TD) @ keys_Dn for side in self._sides]

    def _signature(self, prototypes: list[int]) -> Tensor:
        return self._readout.signatures(self._bank.prototypes_KD[prototypes].mean(0))

    def _responses(self, pushes_V: Tensor, penalties_V: Tensor) -> list[Response]:
        return [Response(side, self._words_V, pushes_V, penalties_V) for side in self._sides]


def _logistic_fits(
    features_TF: np.ndarray, is_inside_T: np.ndarray, counts_T: np.ndarray, folds_T: np.ndarray
) -> np.ndarray:
    """One without each fold, its intercept last. A side that lies in one fold is never left out."""
    fits, model = [], LogisticRegression(C=1 / _RIDGE, max_iter=200, tol=1e-3, warm_start=True)
    for fold in range(_FOLDS):
        weights_T = np.zeros_like(counts_T)
        for is_side_T in (is_inside_T, ~is_inside_T):
            is_used_T = is_side_T & (folds_T != fold)
            is_used_T = is_used_T if is_used_T.any() else is_side_T
            weights_T[is_used_T] = counts_T[is_used_T] / counts_T[is_used_T].sum()
        model.fit(features_TF, is_inside_T, weights_T)
        fits.append(np.append(model.coef_[0], model.intercept_))
    return np.stack(fits)
