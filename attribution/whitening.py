"""What an entry stores: a state's whitened direction, a constant, and the model's error.

They are arranged so that one inner product gives `error_q · error_t · (0.1 + cos(q, t))`.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from attribution.lists import CODE_BYTES
from prism.states import log_probabilities
from prism.storage import damaged

# What sharing the next token is worth on its own, before any likeness of context.
CONSTANT = 0.1
# The error on memorised text tends to zero, and its sources would vanish with it.
ERROR_FLOOR = 0.25
_MOST_DIMENSIONS = 255
_DAMPING = 1e-3


def errors(states_TD: Tensor, output_VD: Tensor, targets_T: Tensor) -> Tensor:
    return (1 - log_probabilities(states_TD, output_VD, targets_T).exp()).clamp(min=ERROR_FLOOR)


@dataclass(frozen=True)
class Whitening:
    mean_D: Tensor
    projection_DE: Tensor

    @classmethod
    def fit(cls, states_TD: Tensor) -> "Whitening":
        """Keeps the strongest directions: short codes lose less in fewer dimensions."""
        states_TD = states_TD.double()
        mean_D = states_TD.mean(0)
        centred_TD = states_TD - mean_D
        variances, directions = torch.linalg.eigh(centred_TD.T @ centred_TD / len(states_TD))
        kept = min(len(mean_D) - 1, _MOST_DIMENSIONS)
        damped = variances[-kept:].clamp(min=0) + _DAMPING * variances.mean() + 1e-12
        return cls(mean_D.float(), (directions[:, -kept:] * damped.rsqrt()).float().contiguous())

    @classmethod
    def load(cls, path: Path, device: torch.device) -> "Whitening":
        try:
            tensors = load_file(path)
            return cls(tensors["mean"].to(device), tensors["projection"].to(device))
        except (OSError, SafetensorError, KeyError) as error:
            raise damaged(path, error) from None

    def save(self, path: Path) -> None:
        path.write_bytes(save({"mean": self.mean_D.cpu(), "projection": self.projection_DE.cpu()}))

    def directions(self, states_TD: Tensor) -> Tensor:
        return F.normalize((states_TD - self.mean_D) @ self.projection_DE, dim=-1)

    def vectors(self, states_TD: Tensor, errors_T: Tensor) -> Tensor:
        """Padded with zeros to a width that the code divides."""
        vectors = F.pad(self.directions(states_TD), (0, 1), value=CONSTANT**0.5) * errors_T[:, None]
        return F.pad(vectors, (0, -vectors.shape[1] % CODE_BYTES))
