"""`curvature`: influence in the space of the prototypes, as we read the paper.

    score = losses_t · (a_q G⁻¹ a_t) · (u_q S⁻¹ u_t)

`a` is a mixture and `G` the mean of `a aᵀ`; `u` is the loss gradient at the state and `S` the mean
of `u uᵀ`. Both matrices are damped. The index stores neither `a` nor `u`, so the sequences that
`influence` scores most are read again, and all their tokens are scored.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from attribution.index.rescoring import Rescorer
from attribution.index.search import Index, Segment
from attribution.scorers.influence import Influence
from attribution.scorers.scores import Scope, Scores
from prism.compute.states import States
from prism.inference.reading import Reading
from prism.terminal import progress

# As shares of the mean eigenvalue. Giving either the other value lowers agreement with retraining.
CO_USAGE_DAMPING = 10.0
GRADIENT_DAMPING = 1.0
SHORTLIST_TOKENS = 8192


def co_usage(ids_Tk: Tensor, weights_Tk: Tensor, size: int) -> Tensor:
    """`G`, the mean of `a aᵀ`."""
    ids_Tk = ids_Tk.long()
    weights_Tk = weights_Tk.float()
    total = weights_Tk.new_zeros(size * size)
    for ids_T, weights_T in zip(ids_Tk.T, weights_Tk.T, strict=True):
        cells_Tk = ids_T[:, None] * size + ids_Tk
        total.index_add_(0, cells_Tk.flatten(), (weights_T[:, None] * weights_Tk).flatten())
    return total.view(size, size).div_(len(ids_Tk))


def _damped_factor(matrix: Tensor, damping: float) -> Tensor:
    shift = damping * matrix.diagonal().mean() + 1e-12
    return torch.linalg.cholesky(matrix.diagonal_scatter(matrix.diagonal() + shift))


class Curvature:
    """Factors `G` and `S` once, for all later queries."""

    def __init__(self, index: Index) -> None:
        self._index = index
        geometry = index.geometry
        size = len(index.sizes_K)
        with progress("Factoring the prototypes' co-usage", None):
            usage_KK = co_usage(geometry.mixture_ids_Sk, geometry.mixture_weights_Sk, size)
            self._usage_KK = _damped_factor(usage_KK, CO_USAGE_DAMPING)
        self._covariance_DD = _damped_factor(geometry.gradient_covariance_DD, GRADIENT_DAMPING)

        def derive(states: States) -> tuple[Tensor, ...]:
            mixture = index.bank.mixture(states.states_TD)
            _, gradients_TD = index.readout.losses_and_gradients(states.states_TD, states.targets_T)
            return mixture.ids, mixture.weights, gradients_TD

        self._rescorer = Rescorer(index.lm, derive)
        self._influence = Influence(index)

    def __call__(self, reading: Reading, scope: Scope) -> Scores:
        rough = self._influence(reading, Scope(filter=scope.filter))
        usage_KT, covariance_DT = self._solved(reading)
        parts = []
        is_bounded = False
        for segment in self._index.segments:
            part = segment.part
            numbers = part.sequence_numbers() if scope.is_exhaustive else _shortlist(segment, rough)
            is_bounded |= part.sequences.token_count(numbers) < part.positions.size
            step = max(1, SHORTLIST_TOKENS // part.sequences.context)
            for start in range(0, len(numbers), step):
                positions, derived = self._rescorer.read(part, numbers[start : start + step])
                ids_Nk, weights_Nk, gradients_ND = derived
                shared_NT = F.embedding_bag(
                    ids_Nk, usage_KT, mode="sum", per_sample_weights=weights_Nk
                )
                scores_NT = (shared_NT * (gradients_ND @ covariance_DT)).cpu().numpy()
                parts.append(_every_pair(segment, positions, scores_NT, scope))
        return Scores.joined(parts, is_bounded)

    def _solved(self, reading: Reading) -> tuple[Tensor, Tensor]:
        """`G⁻¹ a` and `S⁻¹ u`, with a column for each of the query's tokens."""
        states_TD = reading.states_TD
        weights_TK = states_TD.new_zeros(len(states_TD), len(self._usage_KK))
        weights_TK.scatter_(1, reading.mixture.ids, reading.mixture.weights)
        _, gradients_TD = reading.query.readout.losses_and_gradients(states_TD, reading.targets_T)
        return _solve(self._usage_KK, weights_TK.T), _solve(self._covariance_DD, gradients_TD.T)


def _solve(factor: Tensor, columns: Tensor) -> Tensor:
    """`torch.cholesky_solve`, which would copy the factor each time."""
    half = torch.linalg.solve_triangular(factor, columns, upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True).contiguous()


def _every_pair(
    segment: Segment, positions: np.ndarray, scores_NT: np.ndarray, scope: Scope
) -> Scores:
    kept = scope.keeps(segment, positions)
    positions = positions[kept]
    scores_NT = scores_NT[kept] * segment.losses(positions)[:, None]
    count, width = scores_NT.shape
    columns = np.tile(np.arange(width), count)
    return Scores.of(segment, positions.repeat(width), columns, scores_NT.ravel())


def _shortlist(segment: Segment, rough: Scores) -> np.ndarray:
    """The sequences that `influence` gives the most, for or against."""
    mine = rough.within([segment])
    sequences = segment.part.sequences
    numbers, back = np.unique(sequences.locate(mine.positions)[0], return_inverse=True)
    best = np.argsort(-np.bincount(back, np.abs(mine.values)), kind="stable")
    return np.sort(numbers[best[: max(1, SHORTLIST_TOKENS // sequences.context)]])
