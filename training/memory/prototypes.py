"""A memory's prototypes: how keys are made, and which training tokens give theirs.

No statistic comes from the training text, so that a record can be forgotten whole. Keys are
whitened on the base model's own samples, and each prototype is the key of one token.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prism.compute.runtime import Runtime, by_length, plain_attention
from prism.data.sequences import Batch, Sequences
from prism.errors import PrismError
from prism.inference.generate import Sampling, draw
from prism.memory.ledger import rounded
from prism.memory.memory import Memory, blocks_of
from prism.model.modeling import PrismForCausalLM
from training.config.schema import MemorySettings
from training.data.order import DataOrder, scramble

_SAMPLES = 32
_SAMPLE_TOKENS = 64
_SAMPLES_AT_ONCE = 8
# Of the mean variance, added to each direction's, so that whitening does not blow up noise.
_DAMPING = 0.1
# A set with fewer tokens gets the prototypes of one with this many: a code blurs all that it mixes.
_FEWEST_TOKENS = 6144
_SEQUENCES_AT_ONCE = 256


@torch.no_grad()
def empty_memory(model: PrismForCausalLM, separator: int, settings: MemorySettings) -> Memory:
    """One with no prototypes yet, for a model that has none."""
    width = model.config.hidden_size
    blocks = blocks_of(model.backbone)
    first = max(0, round(settings.key_depth * len(blocks)) - 1)
    numbers = sorted({round(one) for one in np.linspace(first, len(blocks) - 1, settings.blocks)})
    half = min(settings.key_width, width) // 2
    memory = Memory(width, 0, settings.active, numbers, 2 * half, settings.context_weight)
    sampling = Sampling(max_new_tokens=_SAMPLE_TOKENS, temperature=1.0, seed=0)
    samples = [[separator, *one] for one in draw(model, [[separator]] * _SAMPLES, sampling)]
    tokens_BL = torch.tensor(samples, device=model.device)
    outputs: list[Tensor] = []

    def keep(block: Any, inputs: Any, output: Any) -> Tensor:
        states_BLD = output if isinstance(output, Tensor) else output[0]
        if states_BLD.shape[1:] != (tokens_BL.shape[1] - 1, width):
            raise PrismError(
                f"the blocks of a {type(model.backbone).__name__} do not pass on one state for "
                "each token, so it cannot hold a memory. Choose a model of another family."
            )
        outputs.append(states_BLD.requires_grad_())
        return output

    hooks = [blocks[number].register_forward_hook(keep) for number in numbers]
    states, gradients = [], []
    try:
        for some_BL in tokens_BL.split(_SAMPLES_AT_ONCE):
            outputs.clear()
            with torch.enable_grad(), plain_attention:
                final_TD = model.states(some_BL[:, :-1]).float().flatten(0, 1)
            slopes_TD = model.readout().losses_and_gradients(final_TD, some_BL[:, 1:].flatten())[1]
            found = torch.autograd.grad(final_TD, outputs, slopes_TD)
            # The first state is an attention sink, and has no key.
            states.append(torch.stack(outputs)[:, :, 1:].flatten(1, 2).float())
            gradients.append(torch.stack(found)[:, :, 1:].flatten(1, 2).float())
    finally:
        for hook in hooks:
            hook.remove()
    states_NTD = torch.cat(states, 1)
    centred_NTD = states_NTD - states_NTD.mean(1, keepdim=True)
    variances_D, axes_DD = torch.linalg.eigh(torch.cov(centred_NTD[0].T.double()))
    whitening_DD = axes_DD * (variances_D / variances_D.mean() + _DAMPING).rsqrt()
    memory.mean = rounded(states_NTD[0].mean(0))
    memory.whitening = rounded(whitening_DD[:, -half:].contiguous())
    memory.sizes = rounded(centred_NTD.norm(dim=-1).quantile(0.5, 1) / len(numbers))
    at_mix_TD = torch.einsum("n,ntd->td", memory.sizes, torch.cat(gradients, 1))
    memory.usual_gradient = rounded(at_mix_TD.square().sum(1).mean().sqrt())
    return memory


@dataclass(frozen=True)
class Text:
    """The sequences that a memory learns, by their `numbers`, and hashes that name their content.

    `hashes` has one for each sequence. `names` has one for each position: of the tokens from which
    that position is predicted, or 0 if it has no key. So they are the same in any corpus.
    """

    sequences: Sequences
    numbers: np.ndarray
    hashes: np.ndarray
    names: np.ndarray

    @classmethod
    def of(cls, order: DataOrder) -> "Text":
        sequences = order.sequences
        numbers = np.sort(order.take(0, len(order)))
        names = np.zeros(sequences.corpus.train_tokens, np.uint64)
        hashes = []
        for batch in _batches(sequences, numbers):
            columns = np.arange(batch.inputs.shape[1]) << 40
            so_far = scramble(scramble(batch.inputs + columns, 0).cumsum(1), 1)
            so_far[:, 0] = 0
            names[batch.positions[batch.counted]] = so_far[batch.counted]
            in_answers = np.zeros_like(batch.counted)
            in_answers[batch.counted] = sequences.corpus.in_answers(batch.positions[batch.counted])
            each = scramble(2 * batch.targets + in_answers + columns, 2) * batch.counted
            hashes.append(each.sum(1) + scramble(batch.inputs[:, 0], 3))
        return cls(sequences, numbers, np.concatenate(hashes), names)

    def positions(self, numbers: np.ndarray) -> np.ndarray:
        """Of these sequences, end to end."""
        starts, ends = self.sequences.bounds(numbers)
        sizes = ends - starts
        return np.arange(sizes.sum()) + (starts - sizes.cumsum() + sizes).repeat(sizes)

    def drawn(self, numbers: np.ndarray, settings: MemorySettings) -> np.ndarray:
        """The sorted names of the prototypes that these sequences give: the lowest hashes."""
        distinct = np.unique(self.names[self.names > 0])
        limit = np.uint64((2**64 - 1) // settings.tokens_per_prototype)
        fewest = max(2, _FEWEST_TOKENS // settings.tokens_per_prototype)
        chosen = distinct[: max(fewest, int(distinct.searchsorted(limit, "right")))]
        return np.intersect1d(chosen, self.names[self.positions(numbers)])


def _batches(sequences: Sequences, numbers: np.ndarray) -> Iterator[Batch]:
    for start in range(0, len(numbers), _SEQUENCES_AT_ONCE):
        yield sequences.read(numbers[start : start + _SEQUENCES_AT_ONCE])


@torch.no_grad()
def keys_named(model: PrismForCausalLM, text: Text, names: np.ndarray, runtime: Runtime) -> Tensor:
    """The key for each of these sorted names, from the first token that has it."""
    places = np.flatnonzero(np.isin(text.names, names))
    positions = places[np.unique(text.names[places], return_index=True)[1]]
    numbers = np.unique(text.sequences.locate(positions)[0])
    starts, ends = text.sequences.bounds(numbers)
    is_drawn = np.zeros(len(text.names), bool)
    is_drawn[positions] = True

    def keys_in(some: np.ndarray) -> tuple[np.ndarray, Tensor]:
        batch = text.sequences.read(numbers[some])
        is_wanted = batch.counted.copy()
        is_wanted[batch.counted] = is_drawn[batch.positions[batch.counted]]
        with runtime.autocast():
            keys_BLE = model.memory_keys(torch.from_numpy(batch.inputs).to(runtime.device))
        return names.searchsorted(text.names[batch.positions[is_wanted]]), keys_BLE.cpu()[is_wanted]

    keys_KE = torch.empty(len(names), model.needed_memory().keys.shape[1])
    batches = by_length(ends - starts, runtime.device)
    for rows, some_KE in runtime.map(lambda mine: list(map(keys_in, mine)), batches):
        keys_KE[rows] = some_KE
    return rounded(keys_KE).to(runtime.device)
