"""Starts for a large bank: a prototype for each of the commonest next tokens.

States drawn at random mostly come before common words, so a bank of them cannot tell rare words
apart. The mean state before a rare token is noisy, so it is blended with the direction that the
output layer reads that token from.

Shape suffixes: T tokens, K prototypes, D width, V vocabulary.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from prism.compute.runtime import Runtime
from training.bank.state_cache import StateCache


def token_prototypes(
    cache: StateCache, basis_DD: Tensor, rows_VD: Tensor, most: int, runtime: Runtime
) -> Tensor:
    """At most one for each token that comes. They and `rows_VD`, which is `W`, are in the basis."""
    counts_V = rows_VD.new_zeros(len(rows_VD), dtype=torch.long)
    for _, targets_T in cache.batches():
        counts_V += targets_T.bincount(minlength=len(counts_V))
    size = min(most, int(counts_V.count_nonzero()))
    tokens_K = counts_V.argsort(descending=True, stable=True)[:size]
    places_V = torch.full_like(counts_V, -1)
    places_V[tokens_K] = torch.arange(size, device=places_V.device)
    sums_KD = torch.zeros_like(rows_VD[tokens_K])
    for states_TD, targets_T in cache.batches():
        places_T = places_V[targets_T]
        sums_KD.index_add_(0, places_T[places_T >= 0], states_TD[places_T >= 0])
    blend_KD = F.normalize(sums_KD @ basis_DD, dim=-1) + _own_directions(rows_VD[tokens_K])
    # Ranks can round differently, and they must start alike.
    return runtime.max(F.normalize(blend_KD, dim=-1) * len(basis_DD) ** 0.5)


def _own_directions(rows_KD: Tensor) -> Tensor:
    """Unit rows, with the axes that all of them share scaled down to the middle one's spread."""
    centred_KD = (rows_KD - rows_KD.mean(0)).double()
    variances, axes = torch.linalg.eigh(centred_KD.T @ centred_KD)
    middle = variances[-len(rows_KD) :].median().clamp(min=1e-12)
    scales = (middle / variances.clamp(min=middle)).sqrt()
    return F.normalize(centred_KD @ ((axes * scales) @ axes.T), dim=-1).to(rows_KD.dtype)
