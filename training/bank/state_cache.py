"""A frozen model's states on disk, for fitting a bank. Each rank stores its share of the text."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from prism.compute.runtime import Runtime
from prism.compute.states import States, pass_over
from prism.data.sequences import Sequences
from prism.errors import JobFailed
from prism.model.modeling import PrismForCausalLM
from prism.terminal import progress, size_text

# So that a pass over the cache needs little memory.
_TOKENS_AT_ONCE = 32_768
# Some sequences of each of a few corpora, by their numbers.
Texts = list[tuple[Sequences, np.ndarray]]
# Which of these positions the run was trained to predict.
Learned = Callable[[Sequences, np.ndarray], np.ndarray]


class StateCache:
    """A frozen model's states, on disk so that memory does not grow with them.

    Tokens are numbered through the sequences in order, whichever rank holds them. States are
    stored in half precision, less `offset_D`, since their mean can dwarf them. A next token
    `y` that the bank must not learn is stored as `~y`.
    """

    def __init__(
        self, file: IO[bytes], by_text: list[np.ndarray], offset_D: Tensor, runtime: Runtime
    ) -> None:
        self._file = file
        self._offset_D = offset_D
        self._runtime = runtime
        self._record = np.dtype([("state", np.float16, len(offset_D)), ("target", np.int32)])
        lengths = np.concatenate(by_text)
        turns = np.concatenate([np.arange(len(some)) for some in by_text])
        self._is_mine = turns % runtime.count == runtime.rank
        self._ends = lengths.cumsum()
        self._my_ends = (lengths * self._is_mine).cumsum()
        self.tokens = int(self._ends[-1])
        self.bytes = self.tokens * self._record.itemsize
        self.mean_D = offset_D

    def fill(self, parts: Iterable[States]) -> None:
        sum_D = torch.zeros_like(self._offset_D, dtype=torch.float64)

        def write() -> None:
            done = 0
            with progress("Reading states", int(self._my_ends[-1])) as report:
                for part in parts:
                    records = np.empty(len(part.targets_T), self._record)
                    records["state"] = (part.states_TD - self._offset_D).half().cpu().numpy()
                    records["target"] = part.targets_T.cpu().numpy()
                    self._file.write(records.tobytes())
                    sum_D.add_(part.states_TD.sum(0, dtype=torch.float64))
                    done += len(records)
                    report(done, f"{done:,} tokens")
            self._file.flush()

        self._runtime.each(write)
        self.mean_D = (self._runtime.sum(sum_D) / self.tokens).float()

    def read(self, numbers: np.ndarray) -> tuple[Tensor, Tensor]:
        """On every rank: these tokens' states less the mean, and their next tokens."""
        runtime = self._runtime
        owners = self._ends.searchsorted(numbers, "right")
        records = np.zeros(len(numbers), self._record)
        if (is_mine := self._is_mine[owners]).any():
            places = numbers + self._my_ends[owners] - self._ends[owners]
            records[is_mine] = np.memmap(self._file, self._record, "r")[places[is_mine]]
        states_TD = torch.from_numpy(records["state"].copy()).to(runtime.device)
        targets_T = torch.from_numpy(records["target"].copy()).to(runtime.device)
        states_TD, targets_T = runtime.sum(states_TD.float()), runtime.sum(targets_T.long())
        return states_TD + (self._offset_D - self.mean_D), targets_T

    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """All of it in order, with the next tokens as they stand in the text."""
        for numbers in np.array_split(np.arange(self.tokens), self.tokens // _TOKENS_AT_ONCE + 1):
            states_TD, targets_T = self.read(numbers)
            yield states_TD, torch.maximum(targets_T, ~targets_T)


@contextmanager
def cached_states(
    model: PrismForCausalLM,
    texts: Texts,
    folder: Path,
    runtime: Runtime,
    learned: Learned | None = None,
) -> Iterator[StateCache]:
    """The file has no name, so that not even a kill leaves it behind."""
    lengths = [-np.subtract(*sequences.bounds(numbers)) for sequences, numbers in texts]
    [first] = pass_over(model.states, texts[0][0], texts[0][1][:1], runtime.alone())

    def check_room() -> None:
        if cache.bytes > (free := shutil.disk_usage(folder).free):
            raise JobFailed(
                f"the states of {cache.tokens:,} tokens need {size_text(cache.bytes)}, and "
                f"{folder} has {size_text(free)} free. Make room, then run the same command."
            )

    def parts() -> Iterator[States]:
        for sequences, numbers in texts:
            for part in pass_over(model.states, sequences, numbers, runtime):
                is_learned = learned(sequences, part.positions_T) if learned else False
                is_learned_T = torch.tensor(is_learned, device=runtime.device)
                yield replace(part, targets_T=part.targets_T.where(is_learned_T, ~part.targets_T))

    with tempfile.TemporaryFile(dir=folder) as file:
        cache = StateCache(file, lengths, first.states_TD.mean(0), runtime)
        runtime.leader(check_room)
        cache.fill(parts())
        yield cache
