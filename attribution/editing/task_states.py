"""A task's states, read once, and how its scores respond to small changes in the mixture.

From these, any edit's scores and a controller's fit follow without the backbone.

Shape suffixes: T tokens, X cells of the items x choices table, K prototypes, D width.
"""

from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from prism.head.bank import Bank
from prism.head.kernels import dots
from prism.lm import LanguageModel
from prism.readout import Readout
from prism.runtime import Runtime, chunks
from prism.scoring import choice_lengths, continuation_states, encode_task
from prism.tasks import Task

SCORINGS = ("plain", "normalised")
# The parts of a state that a controller scales as wholes.
OVERALL = ("baseline", "mixture", "residual")


@dataclass(frozen=True)
class TaskStates:
    """Shape suffixes: T tokens, I items, C the most choices that an item has.

    `cells_T` is each token's place in the flattened items x choices table. `lengths_IC` is what
    normalised scoring divides by, and 0 where an item has no such choice.
    """

    states_TD: Tensor
    targets_T: Tensor
    cells_T: Tensor
    lengths_IC: Tensor
    labels_I: Tensor

    @classmethod
    def read(
        cls,
        lm: LanguageModel,
        task: Task,
        template: str | None,
        runtime: Runtime,
        only: int | None = None,
    ) -> "TaskStates":
        """`only` reads one item. How it is put to the model is still decided by the whole task."""
        encoded, device = encode_task(lm, task, template), lm.model.device
        part = slice(None) if only is None else slice(only, only + 1)
        sizes, items, encoded = choice_lengths(task, encoded)[part], task.items[part], encoded[part]
        most = max(map(len, encoded))
        requests = [request for item in encoded for request in item]
        cells = [row * most + n for row, item in enumerate(encoded) for n in range(len(item))]

        def my_batches() -> list[tuple[list[int], Tensor, Tensor]]:
            found = continuation_states(lm.model, requests, runtime)
            return [(numbers, states.cpu(), targets.cpu()) for numbers, states, targets in found]

        batches = sorted(chain.from_iterable(runtime.each(my_batches)), key=lambda batch: batch[0])
        numbers, states, targets = zip(*batches, strict=True)
        order = np.concatenate(numbers).tolist()
        cells_T = np.repeat(
            [cells[n] for n in order], [len(requests[n].continuation) for n in order]
        )
        lengths = [row + [0] * (most - len(row)) for row in sizes]
        return cls(
            torch.cat(states).to(device),
            torch.cat(targets).to(device),
            torch.from_numpy(cells_T).to(device),
            torch.tensor(lengths, device=device),
            torch.tensor([item.label for item in items], device=device),
        )

    def __len__(self) -> int:
        return len(self.labels_I)

    def only(self, items: np.ndarray) -> "TaskStates":
        most, chosen = self.lengths_IC.shape[1], torch.from_numpy(items).to(self.cells_T.device)
        row_I = torch.full_like(self.labels_I, -1)
        row_I[chosen] = torch.arange(len(chosen), device=chosen.device)
        rows_T = row_I[self.cells_T // most]
        kept = rows_T >= 0
        cells_T = rows_T[kept] * most + self.cells_T[kept] % most
        return TaskStates(
            self.states_TD[kept],
            self.targets_T[kept],
            cells_T,
            self.lengths_IC[chosen],
            self.labels_I[chosen],
        )

    def table(self, per_token_T: Tensor, scoring: str) -> Tensor:
        """Each choice's score. A choice that is not there has the least."""
        lengths_IC = self.lengths_IC
        sums = per_token_T.new_zeros(lengths_IC.numel()).index_add(0, self.cells_T, per_token_T)
        scores_IC = sums.view_as(lengths_IC)
        if scoring == "normalised":
            scores_IC = scores_IC / lengths_IC.clamp(min=1)
        return scores_IC.masked_fill(lengths_IC == 0, -1e9)

    @torch.no_grad()
    def answers(self, readout: Readout) -> dict[str, np.ndarray]:
        """The exact model's choice for each item, under each scoring."""
        per_token_T = readout.log_probabilities(self.states_TD, self.targets_T).double()
        return {name: self.table(per_token_T, name).argmax(1).cpu().numpy() for name in SCORINGS}


@dataclass(frozen=True)
class Pulls:
    """Each token's log-probability, and the gradient of that at its state. No bank is involved."""

    log_probabilities_T: Tensor
    pulls_TD: Tensor

    @classmethod
    def of(cls, task: TaskStates, readout: Readout) -> "Pulls":
        losses_T, gradients_TD = readout.losses_and_gradients(task.states_TD, task.targets_T)
        return cls(-losses_T, gradients_TD.neg_())


@dataclass(frozen=True)
class Responses:
    """Each choice's summed log-probability, and its slopes in all that a controller sets.

    A boost adds the same vector to every state, so its slope is `pulls_XD` times its prototype.
    """

    sums_X: np.ndarray
    gains_XK: sparse.csr_array
    overall_X3: np.ndarray
    pulls_XD: np.ndarray
    lengths_IC: np.ndarray
    labels_I: np.ndarray

    @classmethod
    @torch.no_grad()
    def of(cls, task: TaskStates, pulls: Pulls, bank: Bank) -> "Responses":
        size, cells = len(bank.prototypes_KD), task.lengths_IC.numel()
        found = []
        for part in chunks(len(task.targets_T), size, task.states_TD.device, least=2048):
            states_TD, pulls_TD = task.states_TD[part], pulls.pulls_TD[part]
            mixture = bank.mixture(states_TD)
            slopes_Tk = mixture.weights * dots(pulls_TD, bank.prototypes_KD, mixture.ids)
            baseline_T, mixed_T = pulls_TD @ bank.centre_D, slopes_Tk.sum(-1)
            residual_T = (pulls_TD * states_TD).sum(-1) - baseline_T - mixed_T
            residual_T *= bank.has_residual
            found.append(
                (mixture.ids, slopes_Tk, torch.stack([baseline_T, mixed_T, residual_T], 1))
            )
        ids_Tk, slopes_Tk, overall_T3 = map(torch.cat, zip(*found, strict=True))

        def by_cell(values: Tensor) -> np.ndarray:
            sums = values.new_zeros(cells, *values.shape[1:]).index_add_(0, task.cells_T, values)
            return sums.cpu().numpy()

        rows, columns, slopes = (
            one.flatten().cpu().numpy()
            for one in (task.cells_T[:, None].expand_as(ids_Tk), ids_Tk, slopes_Tk)
        )
        return cls(
            by_cell(pulls.log_probabilities_T),
            sparse.csr_array((slopes, (rows, columns)), shape=(cells, size)),
            by_cell(overall_T3),
            by_cell(pulls.pulls_TD),
            task.lengths_IC.cpu().numpy(),
            task.labels_I.cpu().numpy(),
        )
