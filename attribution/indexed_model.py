"""A model together with its index: what every question, card and label is asked of."""

import copy
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from attribution.index.search import Index, index_manifest
from attribution.scorers.asking import Asked, Prediction
from attribution.scorers.rescoring import Rescorer
from prism.explain import contributions
from prism.head.bank import Mixture
from prism.head.kernels import largest
from prism.run import Run
from prism.states import batch_tokens
from prism.token_model import TokenModel

RIVALS = 3


class IndexedModel:
    def __init__(self, lm: TokenModel, index: Index) -> None:
        self.lm, self.index, self.bank = lm, index, lm.bank()
        self.explainer = lm.explainer()
        self.exact_directions = Rescorer(
            lm, lambda states: (index.whitening.directions(states.states_TD),)
        )

    @classmethod
    def open(cls, run: Run, device: str | None = None) -> "IndexedModel":
        # A missing index is refused before the slow loading of the model.
        index_manifest(run)
        return cls.of(run, TokenModel.open(run.path, device))

    @classmethod
    def of(cls, run: Run, lm: TokenModel) -> "IndexedModel":
        return cls(lm, Index.of(run, lm))

    def asked_by(self, lm: TokenModel) -> "IndexedModel":
        """The same index, with an edited twin of the model."""
        twin = copy.copy(self)
        twin.lm = lm
        return twin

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
