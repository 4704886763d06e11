"""`curvature`: influence in the space of the prototypes, as we read the paper.

    score = (a_q G⁻¹ a_t) · (u_q S⁻¹ u_t)

`a` is a mixture and `G` the mean of `a aᵀ`; `u` is the loss gradient at the state and `S` the mean
of `u uᵀ`. Both matrices are damped. The index stores neither `a` nor `u`, so the sequences that
`influence` scores most are read again, and all their tokens are scored.
"""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from attribution.index.geometry import loss_gradients
from attribution.index.search import Segment
from attribution.indexed_model import IndexedModel
from attribution.scorers.asking import Prediction
from attribution.scorers.influence import Scope, influence
from attribution.scorers.rescoring import Rescorer
from attribution.scorers.scores import Findings, Hits
from prism.states import States

# As shares of the mean eigenvalue.
CO_USAGE_DAMPING, GRADIENT_DAMPING = 10.0, 1.0
SHORTLIST_TOKENS = 8192


def co_usage(ids_Tk: Tensor, weights_Tk: Tensor, size: int) -> Tensor:
    """`G`, the mean of `a aᵀ`."""
    ids_Tk, weights_Tk = ids_Tk.long(), weights_Tk.float()
    total = weights_Tk.new_zeros(size * size)
    for ids_T, weights_T in zip(ids_Tk.T, weights_Tk.T, strict=True):
        cells_Tk = ids_T[:, None] * size + ids_Tk
        total.index_add_(0, cells_Tk.flatten(), (weights_T[:, None] * weights_Tk).flatten())
    return total.view(size, size).div_(len(ids_Tk))


def _damped_factor(matrix: Tensor, damping: float) -> Tensor:
    shift = damping * matrix.diagonal().mean() + 1e-12
    return torch.linalg.cholesky(matrix.diagonal_scatter(matrix.diagonal() + shift))


class Curvature:
    """Factors `G` and `S` once, for all later questions."""

    def __init__(self, indexed: IndexedModel) -> None:
        geometry, bank, output_VD = indexed.index.geometry, indexed.bank, indexed.lm.output_VD
        size = len(bank.prototypes_KD)
        usage_KK = co_usage(geometry.mixture_ids_Sk, geometry.mixture_weights_Sk, size)
        self._usage_KK = _damped_factor(usage_KK, CO_USAGE_DAMPING)
        self._covariance_DD = _damped_factor(geometry.gradient_covariance_DD, GRADIENT_DAMPING)

        def derive(states: States) -> tuple[Tensor, ...]:
            mixture = bank.mixture(states.states_TD)
            gradients_TD = loss_gradients(states.states_TD, output_VD, states.targets_T)
            return mixture.ids, mixture.weights, gradients_TD

        self._rescorer = Rescorer(indexed.lm, derive)

    def __call__(self, indexed: IndexedModel, prediction: Prediction, scope: Scope) -> Findings:
        rough = influence(indexed, prediction, replace(scope, entries=None))
        usage_KT, covariance_DT = self._solved(indexed, prediction)
        hits, is_bounded = [], False
        for segment in indexed.index.segments:
            sequences = (
                segment.part.sequence_numbers()
                if scope.is_exhaustive
                else _shortlist(segment, rough)
            )
            is_bounded |= (
                segment.part.sequences.token_count(sequences) < segment.part.positions.size
            )
            step = max(1, SHORTLIST_TOKENS // segment.part.sequences.context)
            for start in range(0, len(sequences), step):
                positions, derived = self._rescorer.read(segment, sequences[start : start + step])
                ids_Nk, weights_Nk, gradients_ND = derived
                shared_NT = F.embedding_bag(
                    ids_Nk, usage_KT, mode="sum", per_sample_weights=weights_Nk
                )
                scores_NT = (shared_NT * (gradients_ND @ covariance_DT)).cpu().numpy()
                hits.append(_every_pair(segment, positions, scores_NT, scope))
        return Findings(hits, rough.matches, is_bounded)

    def _solved(self, indexed: IndexedModel, prediction: Prediction) -> tuple[Tensor, Tensor]:
        """`G⁻¹ a` and `S⁻¹ u`, with a column for each asked token."""
        states_TD, mixture = prediction.states_TD, indexed.mixture(prediction)
        targets_T = torch.from_numpy(prediction.asked.targets).to(states_TD.device)
        weights_TK = torch.zeros_like(prediction.cosines_TK).scatter_(
            1, mixture.ids, mixture.weights
        )
        gradients_TD = loss_gradients(
            indexed.lm.model.edited(states_TD), indexed.lm.output_VD, targets_T
        )
        return _solve(self._usage_KK, weights_TK.T), _solve(self._covariance_DD, gradients_TD.T)


def _solve(factor: Tensor, columns: Tensor) -> Tensor:
    """`torch.cholesky_solve`, which would copy the factor each time."""
    half = torch.linalg.solve_triangular(factor, columns, upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True).contiguous()


def _every_pair(
    segment: Segment, positions: np.ndarray, scores_NT: np.ndarray, scope: Scope
) -> Hits:
    places = np.stack([positions, *segment.corpus.locate(positions)])
    if scope.filter:
        kept = scope.filter.passes(segment.corpus, places[1])
        places, scores_NT = places[:, kept], scores_NT[kept]
    count, width = scores_NT.shape
    positions, documents, offsets = places.repeat(width, 1)
    columns = np.tile(np.arange(width), count)
    return Hits(segment, positions, documents, offsets, columns, scores_NT.ravel())


def _shortlist(segment: Segment, rough: Findings) -> np.ndarray:
    """The sequences that `influence` gives the most, for or against."""
    mine = [hits for hits in rough.hits if hits.segment is segment]
    positions = np.concatenate([np.empty(0, np.int64), *(hits.positions for hits in mine)])
    scores = np.concatenate([np.empty(0), *(hits.scores for hits in mine)])
    sequences, back = np.unique(segment.part.sequences.locate(positions)[0], return_inverse=True)
    best = np.argsort(-np.bincount(back, np.abs(scores)), kind="stable")
    return np.sort(sequences[best[: max(1, SHORTLIST_TOKENS // segment.part.sequences.context)]])
