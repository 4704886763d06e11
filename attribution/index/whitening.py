"""The direction of a state, as the index stores it: centred, whitened and of unit length."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_DAMPING = 1e-3


@dataclass(frozen=True)
class Whitening:
    mean_D: Tensor
    projection_DE: Tensor

    @classmethod
    def fit(cls, states_TD: Tensor, kept: int) -> "Whitening":
        """Keeps the strongest directions: short codes lose less in fewer dimensions."""
        states_TD = states_TD.double()
        mean_D = states_TD.mean(0)
        centred_TD = states_TD - mean_D
        variances, directions = torch.linalg.eigh(centred_TD.T @ centred_TD / len(states_TD))
        damped = variances[-kept:].clamp(min=0) + _DAMPING * variances.mean() + 1e-12
        return cls(mean_D.float(), (directions[:, -kept:] * damped.rsqrt()).float().contiguous())

    def directions(self, states_TD: Tensor) -> Tensor:
        return F.normalize((states_TD - self.mean_D) @ self.projection_DE, dim=-1)
