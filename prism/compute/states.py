"""Passes of the backbone over text, for its final states. A `Runtime` spreads them over ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from prism.compute.runtime import Runtime, batch_tokens, by_length
from prism.data.sequences import NO_SEQUENCE, Batch, Sequences

StateFunction = Callable[[Tensor], Tensor]
_BATCHES_IN_A_GROUP = 4
# Sizes are rounded up to this many leading bits, which adds about a sixth to the work.
_SHAPE_BITS = 3
_LEAST_LENGTH_STEP = 16


@dataclass(frozen=True)
class States:
    """For each of T positions: the state that predicts it, and the token that stands there."""

    states_TD: Tensor
    targets_T: Tensor
    positions_T: np.ndarray

    def where(self, kept_T: np.ndarray) -> "States":
        """By a mask, or by indices."""
        kept = torch.from_numpy(kept_T).to(self.states_TD.device)
        return States(self.states_TD[kept], self.targets_T[kept], self.positions_T[kept_T])


def micro_batches(sequence_numbers: np.ndarray, batch_size: int, runtime: Runtime) -> np.ndarray:
    """This rank's micro-batches, padded so that all ranks make the same calls."""
    per_rank = -(-len(sequence_numbers) // runtime.count)
    count = max(1, -(-per_rank // batch_size))
    size = max(1, -(-per_rank // count))
    mine = sequence_numbers[runtime.rank :: runtime.count]
    padded = np.pad(mine, (0, count * size - len(mine)), constant_values=NO_SEQUENCE)
    return padded.reshape(count, size)


def _computed(compute: StateFunction, batch: Batch, runtime: Runtime) -> States:
    inputs_BL = torch.from_numpy(batch.inputs).to(runtime.device)
    with torch.no_grad(), runtime.autocast():
        states_TD = compute(inputs_BL).float().reshape(inputs_BL.numel(), -1)
    targets_T = torch.from_numpy(batch.targets.flatten()).to(runtime.device)
    return States(states_TD, targets_T, batch.positions.flatten()).where(batch.counted.flatten())


def pass_over(
    compute: StateFunction,
    sequences: Sequences,
    numbers: np.ndarray,
    runtime: Runtime,
    batch_size: int | None = None,
) -> Iterator[States]:
    """This rank's share of these sequences. TF32 stays on for the caller's work on each batch."""
    if sequences.by_document and batch_size is None:
        yield from _ragged_pass(compute, sequences, numbers[runtime.rank :: runtime.count], runtime)
        return
    batch_size = batch_size or max(1, batch_tokens(runtime.device) // sequences.context)
    with runtime.tf32():
        for mine in micro_batches(numbers, batch_size, runtime):
            yield _computed(compute, sequences.read(mine), runtime)


def _ragged_pass(
    compute: StateFunction, sequences: Sequences, numbers: np.ndarray, runtime: Runtime
) -> Iterator[States]:
    """In order, a group at a time. Within a group, sequences of like length share a batch."""
    size = max(1, _BATCHES_IN_A_GROUP * batch_tokens(runtime.device) // sequences.usual_length)
    if len(numbers) == 0:
        yield from pass_over(compute, sequences, numbers, runtime.alone(), 1)
    for start in range(0, len(numbers), size):
        batch = sequences.read(numbers[start : start + size])
        rows = zip(batch.inputs, batch.targets, batch.counted, strict=True)
        tokens = [np.append(inputs[0], targets[counted]) for inputs, targets, counted in rows]
        found = in_order(pass_over_tokens(compute, tokens, runtime.alone(), sequences.context))
        yield replace(found, positions_T=batch.positions[batch.counted])


def batch_shape(rows: int, length: int, longest: int, device: torch.device) -> tuple[int, int]:
    """On a GPU, one of a few, since cuDNN's attention makes a plan for each new shape."""
    if device.type == "cpu":
        return rows, length

    def rounded(size: int, least_step: int) -> int:
        step = max(least_step, 1 << max(0, size.bit_length() - _SHAPE_BITS))
        return -(-size // step) * step

    return rounded(rows, 1), min(rounded(length, _LEAST_LENGTH_STEP), longest)


def pass_over_tokens(
    compute: StateFunction, sequences: Sequence[np.ndarray], runtime: Runtime, context: int = 0
) -> Iterator[States]:
    """The same, for sequences of any lengths that are not in a corpus.

    The first token of each is only read. Positions count through all the others, from 0. Padding
    goes no further than the longest sequence, or the `context` that the model is known to read.
    """
    lengths = np.array([len(tokens) - 1 for tokens in sequences])
    firsts = lengths.cumsum() - lengths
    longest = int(lengths.max(initial=context))
    with runtime.tf32():
        for numbers in runtime.share(by_length(lengths, runtime.device)):
            shape = batch_shape(len(numbers), int(lengths[numbers].max()), longest, runtime.device)
            # Padding on the right changes no state.
            tokens = np.zeros((shape[0], shape[1] + 1), np.int64)
            positions, counted = np.zeros(shape, np.int64), np.zeros(shape, bool)
            for row, number in enumerate(numbers):
                length = lengths[number]
                tokens[row, : length + 1] = sequences[number]
                positions[row, :length] = firsts[number] + np.arange(length)
                counted[row, :length] = True
            batch = Batch(tokens[:, :-1], tokens[:, 1:], positions, counted)
            yield _computed(compute, batch, runtime)


def in_order(parts: Iterable[States]) -> States:
    """The batches of one rank's pass as one, sorted by position."""
    states, targets, positions = zip(
        *((part.states_TD, part.targets_T, part.positions_T) for part in parts), strict=True
    )
    joined = States(torch.cat(states), torch.cat(targets), np.concatenate(positions))
    return joined.where(joined.positions_T.argsort())


def states_at(
    compute: StateFunction,
    sequences: Sequences,
    positions: np.ndarray,
    runtime: Runtime,
    batch_size: int | None = None,
) -> Tensor:
    """The states of these positions, each in the context of its sequence, on every rank."""
    wanted, back = np.unique(positions, return_inverse=True)
    numbers = np.unique(sequences.locate(wanted)[0])
    found = None
    for part in pass_over(compute, sequences, numbers, runtime, batch_size):
        if found is None:
            found = part.states_TD.new_zeros(len(wanted), part.states_TD.shape[1])
        kept = part.where(np.isin(part.positions_T, wanted))
        found[torch.from_numpy(np.searchsorted(wanted, kept.positions_T))] = kept.states_TD
    assert found is not None
    return runtime.sum(found)[torch.from_numpy(back)]


def spread_sequences(sequences: Sequences, tokens: int) -> np.ndarray:
    """Evenly spaced sequences that hold about this many tokens, or all if there are fewer."""
    count = min(len(sequences), -(-tokens // sequences.usual_length))
    return np.arange(count, dtype=np.int64) * len(sequences) // max(count, 1)
