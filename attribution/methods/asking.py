"""The tokens that a question is about, and what the model made of each."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from attribution.index.stored import Index
from attribution.methods.rereading import Rereader
from prism.bank import Mixture
from prism.explanation import contributions
from prism.language_model import LanguageModel
from prism.rows import Batch
from prism.selection import largest
from prism.states import batch_tokens

RIVALS = 3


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


class Reader:
    """Runs the model on questions."""

    def __init__(self, lm: LanguageModel, index: Index) -> None:
        self.lm, self.index, self.bank = lm, index, lm.bank()
        self.explainer = lm.explainer()
        self.exact_directions = Rereader(
            lm, lambda states: (index.whitening.directions(states.states_TD),)
        )

    def states(self, questions: Iterable[Asked]) -> Iterator[tuple[Asked, Tensor]]:
        """Questions share the model's passes. Padding on the right changes no state."""
        batch: list[Asked] = []
        longest, most = 0, batch_tokens(self.lm.model.device) // 2
        for asked in questions:
            longest = max(longest, asked.places[-1])
            if batch and (len(batch) + 1) * longest > most:
                yield from self._states(batch)
                batch, longest = [], asked.places[-1]
            batch.append(asked)
        yield from self._states(batch) if batch else ()

    @torch.no_grad()
    def _states(self, batch: list[Asked]) -> list[tuple[Asked, Tensor]]:
        inputs = np.zeros((len(batch), max(asked.places[-1] for asked in batch)), np.int64)
        for row, asked in zip(inputs, batch, strict=True):
            row[: asked.places[-1]] = asked.tokens[: asked.places[-1]]
        states = self.lm.model.states(torch.from_numpy(inputs).to(self.lm.model.device)).float()
        return [(asked, row[asked.places - 1]) for asked, row in zip(batch, states, strict=True)]

    @torch.no_grad()
    def predict(self, asked: Asked, states_TD: Tensor) -> Prediction:
        targets_T1 = torch.from_numpy(asked.targets).to(states_TD.device)[:, None]
        probabilities_TV = (self.lm.model.edited(states_TD) @ self.lm.output_VD.T).softmax(-1)
        probabilities_T = probabilities_TV.gather(1, targets_T1)[:, 0]
        rivals_TR = largest(probabilities_TV.scatter_(1, targets_T1, 0), RIVALS)
        return Prediction(
            asked,
            states_TD,
            probabilities_T.cpu().numpy(),
            rivals_TR.cpu().numpy(),
            probabilities_TV.gather(1, rivals_TR).cpu().numpy(),
            self.index.whitening.directions(states_TD).cpu().numpy(),
            self.bank.cosines(states_TD),
        )

    def mixture(self, prediction: Prediction) -> Mixture:
        nearest_Tn = largest(prediction.cosines_TK, self.bank.active + 1)
        return self.bank.weigh(self.bank.place(prediction.states_TD), nearest_Tn)

    def logit_parts(self, prediction: Prediction) -> tuple[Mixture, Tensor, Tensor]:
        """The mixture, what each of its prototypes adds to the token's logit, and the residual."""
        mixture = self.mixture(prediction)
        rows_TD = self.lm.output_VD[prediction.asked.targets] - self.explainer.mean_row_D
        contributions_Tk = contributions(self.bank, mixture, rows_TD)
        above_baseline_T = ((prediction.states_TD - self.bank.centre_D) * rows_TD).sum(-1)
        return mixture, contributions_Tk, above_baseline_T - contributions_Tk.sum(-1)
