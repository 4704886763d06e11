"""The weights in a score: the model's error, and what is known about each token."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

# The error on memorised text tends to zero, and its sources would vanish with it.
ERROR_FLOOR = 0.4
_DAMPING = 0.1


def floored_errors(probabilities_T: Tensor) -> Tensor:
    return (1 - probabilities_T).clamp(min=ERROR_FLOOR)


@dataclass(frozen=True)
class TokenWeights:
    """One number for each token of the vocabulary.

    `output_V`: a token that was predicted wrongly in many places owes less to each of them.
    `input_V`: the same, for the token before. `reach_V`: how hard an error on the token pulls at
    the layers below. `rarity_V`: what it is worth for two contexts to share the token.
    """

    output_V: np.ndarray
    input_V: np.ndarray
    reach_V: np.ndarray
    rarity_V: np.ndarray

    @classmethod
    def of(
        cls, counts_V: np.ndarray, squared_errors_V: np.ndarray, reach_V: np.ndarray
    ) -> "TokenWeights":
        damped_V = squared_errors_V / squared_errors_V.mean() + _DAMPING
        rarity_V = np.log((counts_V.sum() + 2) / (counts_V + 1)) ** 1.5
        return cls(
            *(a.astype(np.float32) for a in (1 / damped_V, damped_V**-0.75, reach_V, rarity_V))
        )

    def typical(self, tokens: np.ndarray | slice) -> np.ndarray:
        """About the score of these tokens' best entries, at an error of 1."""
        return self.output_V[tokens] + self.reach_V[tokens]
