"""A task's states, read once. Any edit's scores follow from them without the backbone."""

from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from prism.compute.runtime import Runtime
from prism.data.tasks import Task
from prism.inference.lm import LanguageModel
from prism.inference.scoring import choice_lengths, continuation_states, encode_task
from prism.model.readout import Readout

SCORINGS = ("plain", "normalised")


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
        device = lm.model.device
        encoded = encode_task(lm, task, template)
        part = slice(None) if only is None else slice(only, only + 1)
        sizes = choice_lengths(task, encoded)[part]
        encoded = encoded[part]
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
            torch.tensor([item.label for item in task.items[part]], device=device),
        )

    def __len__(self) -> int:
        return len(self.labels_I)

    def only(self, items: np.ndarray) -> "TaskStates":
        most = self.lengths_IC.shape[1]
        chosen = torch.from_numpy(items).to(self.cells_T.device)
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
        per_token_T += readout.editor.length_bonus if readout.editor else 0
        return {name: self.table(per_token_T, name).argmax(1).cpu().numpy() for name in SCORINGS}
