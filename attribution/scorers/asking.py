"""The tokens that a question is about, and what the model made of each."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from prism.data.sequences import Batch


@dataclass(frozen=True)
class Asked:
    """`places` are the indices in `tokens` that are asked about. The first is only context."""

    tokens: np.ndarray
    places: np.ndarray

    @property
    def targets(self) -> np.ndarray:
        return self.tokens[self.places]


def asked_rows(batch: Batch) -> list[Asked]:
    tokens = np.hstack([batch.inputs[:, :1], batch.targets])
    return [
        Asked(row, np.flatnonzero(counted) + 1)
        for row, counted in zip(tokens, batch.counted, strict=True)
    ]


@dataclass(frozen=True)
class Prediction:
    """A row for each asked token. Rivals are the likeliest other tokens.

    An edit changes the probabilities. States stay as they were, as the index's are.
    """

    asked: Asked
    states_TD: Tensor
    probabilities_T: np.ndarray
    rivals_TR: np.ndarray
    rival_probabilities_TR: np.ndarray
    directions_TE: np.ndarray
    cosines_TK: Tensor
