"""What is learned once from a sample of the text and frozen for an index, and a score's weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from attribution.index.codebook import Codebook, Filing, dimensions_kept
from prism.compute.states import States
from prism.head.bank import Bank
from prism.model.readout import Readout
from prism.run import REBUILD
from prism.storage.files import damaged

GEOMETRY = "geometry.safetensors"
# Or a direction in which states hardly vary would be blown up to noise.
_WHITENING_DAMPING = 1e-3
# A passage's mean state loses what tells it apart if it keeps only as many as a code does.
MOST_PASSAGE_DIMENSIONS = 1024
# The sizes of the samples: enough to meet each prototype, and to estimate a full covariance.
_MIXTURES_PER_PROTOTYPE = 4
_FEWEST_MIXTURES = 16_384
_GRADIENTS_PER_DIMENSION = 32
# As a share of the mean variance. It keeps the inverse finite where the sample has no variance.
_REACH_DAMPING = 0.3
# Without it a rare token's few entries outweigh all else, and retraining agrees much less.
_ERROR_DAMPING = 0.1
# Below 1, or following one rare token would count for more than a whole like passage.
_INPUT_POWER = 0.75


@dataclass(frozen=True)
class Whitening:
    """A state's direction as the index stores it: centred, whitened and of unit length."""

    mean_D: Tensor
    projection_DE: Tensor

    @classmethod
    def fit(cls, states_TD: Tensor) -> "Whitening":
        states_TD = states_TD.double()
        mean_D = states_TD.mean(0)
        centred_TD = states_TD - mean_D
        variances, directions = torch.linalg.eigh(centred_TD.T @ centred_TD / len(states_TD))
        damped = variances.clamp(min=0) + _WHITENING_DAMPING * variances.mean() + 1e-12
        return cls(mean_D.float(), (directions * damped.rsqrt()).float())

    def strongest(self, kept: int) -> "Whitening":
        """Short codes lose less in fewer dimensions."""
        return Whitening(self.mean_D, self.projection_DE[:, -kept:].contiguous())

    def directions(self, states_TD: Tensor) -> Tensor:
        return F.normalize((states_TD - self.mean_D) @ self.projection_DE, dim=-1)


def sample_tokens(bank: Bank) -> int:
    return max(_FEWEST_MIXTURES, _MIXTURES_PER_PROTOTYPE * len(bank.prototypes_KD))


@dataclass(frozen=True)
class Geometry:
    """`whitening` is for the entries' codes, and `passage_whitening` for mean states.

    The sampled mixtures stand for the co-usage matrix `G`, which would be far larger.
    """

    whitening: Whitening
    passage_whitening: Whitening
    shrinkage: float
    mixture_ids_Sk: Tensor
    mixture_weights_Sk: Tensor
    gradient_covariance_DD: Tensor
    reach_V: np.ndarray

    def filing(self, bank: Bank) -> Filing:
        keys_KD = bank.keys_KD if bank.metric_DD is None else bank.keys_KD @ bank.metric_DD.T
        tensors = bank.centre_D, keys_KD, self.whitening.mean_D, self.whitening.projection_DE
        return Filing(*(tensor.float().cpu().numpy() for tensor in tensors))

    def save(self, folder: Path) -> None:
        fits_16_bits = int(self.mixture_ids_Sk.max()) < 1 << 15
        tensors = {
            "mean": self.whitening.mean_D,
            "projection": self.whitening.projection_DE,
            "passage_projection": self.passage_whitening.projection_DE.clone(),
            "shrinkage": torch.tensor(self.shrinkage),
            "mixture_ids": self.mixture_ids_Sk.to(torch.int16 if fits_16_bits else torch.int32),
            "mixture_weights": self.mixture_weights_Sk.half(),
            "gradient_covariance": self.gradient_covariance_DD,
            "reach": torch.from_numpy(self.reach_V),
        }
        data = save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
        (folder / GEOMETRY).write_bytes(data)

    @classmethod
    def of(cls, stored: dict[str, Tensor]) -> "Geometry":
        return cls(
            Whitening(stored["mean"], stored["projection"]),
            Whitening(stored["mean"], stored["passage_projection"]),
            float(stored["shrinkage"]),
            stored["mixture_ids"],
            stored["mixture_weights"],
            stored["gradient_covariance"],
            stored["reach"].cpu().numpy(),
        )


def read_geometry(folder: Path, device: torch.device) -> dict[str, Tensor]:
    try:
        return {name: tensor.to(device) for name, tensor in load_file(folder / GEOMETRY).items()}
    except (OSError, SafetensorError) as error:
        raise damaged(folder / GEOMETRY, error, REBUILD) from None


class Coding(NamedTuple):
    """All that it takes to turn a state into an entry."""

    geometry: Geometry
    codebook: Codebook


@torch.no_grad()
def fit_geometry(sample: list[States], bank: Bank, readout: Readout, code_bytes: int) -> Coding:
    states_TD = torch.cat([states.states_TD for states in sample])
    targets_T = torch.cat([states.targets_T for states in sample])
    width = states_TD.shape[1]
    whole = Whitening.fit(states_TD)
    whitening = whole.strongest(dimensions_kept(width, code_bytes))
    sample_TE = whitening.directions(states_TD).cpu().numpy()
    codebook = Codebook.train(len(bank.prototypes_KD), sample_TE, code_bytes, states_TD.device)
    mixture = bank.mixture(states_TD)
    some = slice(None, None, max(1, len(states_TD) // (_GRADIENTS_PER_DIMENSION * max(width, 128))))
    _, gradients_TD = readout.losses_and_gradients(states_TD[some], targets_T[some])
    covariance_DD = gradients_TD.T @ gradients_TD / len(gradients_TD)
    reach_V = _reach(readout, covariance_DD, targets_T).cpu().numpy()
    whitenings = whitening, whole.strongest(MOST_PASSAGE_DIMENSIONS)
    geometry = Geometry(
        *whitenings, codebook.shrinkage, mixture.ids, mixture.weights, covariance_DD, reach_V
    )
    return Coding(geometry, codebook)


def _reach(readout: Readout, covariance_DD: Tensor, targets_T: Tensor) -> Tensor:
    """The squared length of each token's row of `W` under `S⁻¹`, over its mean in the text."""
    variances, axes = torch.linalg.eigh(covariance_DD)
    scales = (variances.clamp(min=0) + _REACH_DAMPING * variances.mean() + 1e-12).rsqrt()
    centred_VD = readout.rows() - readout.rows(targets_T).mean(0)
    squares_V = (centred_VD @ (axes * scales)).square().sum(-1)
    return squares_V / squares_V[targets_T].mean().clamp(min=1e-12)


@dataclass(frozen=True)
class TokenWeights:
    """One number for each token of the vocabulary.

    `output_V`: a token that was predicted wrongly in many places owes less to each of them.
    `input_V`: the same, for the token before.
    `reach_V`: how hard an error on the token pulls at the layers below.
    `rarity_V`: what it is worth for two contexts to have the token in common.
    """

    output_V: np.ndarray
    input_V: np.ndarray
    reach_V: np.ndarray
    rarity_V: np.ndarray

    @classmethod
    def of(
        cls, counts_V: np.ndarray, squared_errors_V: np.ndarray, reach_V: np.ndarray
    ) -> "TokenWeights":
        damped_V = squared_errors_V / squared_errors_V.mean() + _ERROR_DAMPING
        rarity_V = np.log((counts_V.sum() + 2) / (counts_V + 1))
        weights = 1 / damped_V, damped_V**-_INPUT_POWER, reach_V, rarity_V
        return cls(*(one.astype(np.float32) for one in weights))

    def typical(self, tokens: np.ndarray | slice) -> np.ndarray:
        """About the score of these tokens' best entries, at an error of 1."""
        return self.output_V[tokens] + self.reach_V[tokens]
