"""A pass over sequences of a corpus that yields the model's final states."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from prism.data.sequences import NO_SEQUENCE, Sequences
from prism.runtime import Runtime, chunks

StateFunction = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class States:
    """For each of T positions: the state that predicts it, and the token that stands there."""

    states_TD: Tensor
    targets_T: Tensor
    positions_T: np.ndarray

    def where(self, kept_T: np.ndarray) -> "States":
        kept = torch.from_numpy(kept_T).to(self.states_TD.device)
        return States(self.states_TD[kept], self.targets_T[kept], self.positions_T[kept_T])


def batch_tokens(device: torch.device) -> int:
    """How many tokens to read at once when there is no gradient."""
    return 4096 if device.type == "cpu" else 32_768


def sequences_at_once(sequences: Sequences, device: torch.device) -> int:
    return max(1, batch_tokens(device) // sequences.context)


def micro_batches(sequence_numbers: np.ndarray, batch_size: int, runtime: Runtime) -> np.ndarray:
    """This rank's micro-batches, padded so that all ranks make the same calls."""
    per_rank = -(-len(sequence_numbers) // runtime.count)
    count = max(1, -(-per_rank // batch_size))
    size = max(1, -(-per_rank // count))
    mine = sequence_numbers[runtime.rank :: runtime.count]
    return np.pad(mine, (0, count * size - len(mine)), constant_values=NO_SEQUENCE).reshape(
        count, size
    )


def pass_over(
    compute: StateFunction,
    sequences: Sequences,
    sequence_numbers: np.ndarray,
    batch_size: int,
    runtime: Runtime,
) -> Iterator[States]:
    """This rank's share of the sequences, in fp32, without padding."""
    for numbers in micro_batches(sequence_numbers, batch_size, runtime):
        batch = sequences.read(numbers)
        with torch.no_grad():
            states = compute(torch.from_numpy(batch.inputs).to(runtime.device))
        yield States(
            states.reshape(batch.inputs.size, -1).float(),
            torch.from_numpy(batch.targets.flatten()).to(runtime.device),
            batch.positions.flatten(),
        ).where(batch.counted.flatten())


def states_at(
    compute: StateFunction,
    sequences: Sequences,
    positions: np.ndarray,
    batch_size: int,
    runtime: Runtime,
) -> Tensor:
    """The states of these positions, each in the context of its sequence, on every rank."""
    wanted, back = np.unique(positions, return_inverse=True)
    found = None
    for part in pass_over(
        compute, sequences, np.unique(sequences.locate(wanted)[0]), batch_size, runtime
    ):
        if found is None:
            found = part.states_TD.new_zeros(len(wanted), part.states_TD.shape[1])
        kept = part.where(np.isin(part.positions_T, wanted))
        found[torch.from_numpy(np.searchsorted(wanted, kept.positions_T))] = kept.states_TD
    assert found is not None
    return runtime.sum(found)[torch.from_numpy(back)]


def spread_sequences(sequences: Sequences, tokens: int) -> np.ndarray:
    """Evenly spaced sequences that hold about this many tokens, or all if there are fewer."""
    count = min(len(sequences), -(-tokens // sequences.context))
    return np.arange(count, dtype=np.int64) * len(sequences) // max(count, 1)


@torch.no_grad()
def log_probabilities(states_TD: Tensor, output_VD: Tensor, targets_T: Tensor) -> Tensor:
    result_T = states_TD.new_empty(len(states_TD))
    for part in chunks(len(states_TD), len(output_VD), states_TD.device, least=256):
        logits = states_TD[part] @ output_VD.T
        result_T[part] = logits.log_softmax(-1).gather(1, targets_T[part, None])[:, 0]
    return result_T
