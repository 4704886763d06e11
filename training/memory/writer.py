"""Writing to a memory: each token steps its own row of the ledger, and the values follow.

There is no optimizer, since one that mixes tokens, as Adam does, would lose the sum over records.
A row decays as it is stepped, so the ledger tends to a point that does not depend on its history.
That is what lets a short refit stand for training again.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prism.compute.runtime import Runtime, plain_attention
from prism.errors import JobFailed, PrismError
from prism.memory.ledger import ENTRY, Ledger, packed, rounded, unpacked
from prism.memory.memory import Code, Memory
from prism.model.modeling import PrismForCausalLM
from training.config.schema import Config
from training.data.order import scramble
from training.memory.prototypes import Text, keys_named

# A step has this share of an epoch, whatever the data's size. So about the same share of a
# prototype's tokens step together, and one rate suits any size.
_STEPS_PER_EPOCH = 32
_LAST_EPOCH_SCALE = 0.3
# Plain attention keeps a square of weights for each head, which longer sequences have no room for.
_LONGEST_PLAIN = 512
# A refit's step, as a share of the first epoch's.
_REFIT_SCALE = 0.7
# A refit takes the records that overlap most with what changed, until it has this share of the
# overlap; and more by this factor times the share of the text that changed.
_LEAST_COVERED = 0.5
_COVERED_PER_CHANGE = 10


@dataclass
class Rows:
    """A ledger as training keeps it: each token's code beside its row."""

    ids: Tensor
    weights: Tensor
    rows: Tensor
    scales: Tensor

    @classmethod
    def blank(cls, tokens: int, active: int, width: int) -> "Rows":
        return cls(
            torch.zeros(tokens, active, dtype=torch.int32),
            torch.zeros(tokens, active, dtype=torch.float16),
            torch.zeros(tokens, (width + 1) // 2, dtype=torch.uint8),
            torch.zeros(tokens),
        )

    @classmethod
    def of(cls, ledger: Ledger, active: int) -> "Rows":
        rows = cls.blank(len(ledger.scales), active, 0)
        rows.rows = torch.tensor(ledger.rows)
        rows.scales = torch.tensor(ledger.scales)
        order = ledger.entries["position"].argsort(kind="stable")
        positions = ledger.entries["position"][order].astype(np.int64)
        slots = np.arange(len(order)) - positions.searchsorted(positions)
        rows.ids.numpy()[positions, slots] = np.arange(len(ledger.names)).repeat(ledger.sizes_K)[
            order
        ]
        rows.weights.numpy()[positions, slots] = ledger.entries["weight"][order]
        return rows

    def __getitem__(self, positions: np.ndarray) -> "Rows":
        return Rows(*(part[positions] for part in vars(self).values()))

    def __setitem__(self, positions: np.ndarray, other: "Rows") -> None:
        for name, part in vars(self).items():
            part[positions] = getattr(other, name)

    def ledger(self, names: np.ndarray) -> Ledger:
        positions, slots = self.weights.numpy().nonzero()
        ids = self.ids.numpy()[positions, slots]
        order = ids.argsort(kind="stable")
        entries = np.empty(len(order), ENTRY)
        entries["position"] = positions[order]
        entries["weight"] = self.weights.numpy()[positions, slots][order]
        starts = np.append(0, np.bincount(ids, minlength=len(names)).cumsum())
        return Ledger(self.rows.numpy(), self.scales.numpy(), starts, entries, names)

    def usage(self, prototypes: int) -> np.ndarray:
        ids, weights = (part.flatten().numpy() for part in (self.ids, self.weights))
        return np.bincount(ids, weights, prototypes)


class Step(NamedTuple):
    """Sequences that step together, and the share of the full rate at which they do."""

    numbers: np.ndarray
    scale: float


@dataclass(frozen=True)
class Earlier:
    """A finished memory, from which a new one keeps all that it can."""

    memory: Memory
    ledger: Ledger
    text: Text


@dataclass
class Progress:
    """All that a checkpoint holds besides the memory's keys and the rows.

    `fresh` are the sequences to learn, and `refitted` the earlier ones to step once more. A value
    is its row of `sums` over its `usage`.
    """

    names: Tensor
    fresh: Tensor
    refitted: Tensor
    sums: Tensor
    usage: Tensor


class Writer:
    """Every rank holds the whole ledger, and posts every micro-batch's rows in the same order.

    The micro-batches do not depend on the number of ranks, so nor does the result.
    """

    def __init__(
        self,
        model: PrismForCausalLM,
        text: Text,
        rows: Rows,
        progress: Progress,
        config: Config,
        runtime: Runtime,
    ) -> None:
        self.model = model
        self.text = text
        self.rows = rows
        self.progress = progress
        self.config = config
        self.runtime = runtime
        self._memory = model.needed_memory()
        self._readout = model.readout()
        self._width = model.config.hidden_size

    @classmethod
    def start(
        cls,
        model: PrismForCausalLM,
        text: Text,
        config: Config,
        runtime: Runtime,
        earlier: Earlier | None = None,
    ) -> "Writer":
        """The model has a memory already, perhaps an empty one, which says how keys are made."""
        width = model.config.hidden_size
        rows = Rows.blank(len(text.names), config.memory.active, width)
        is_known = np.isin(text.hashes, earlier.text.hashes if earlier else [])
        fresh = text.numbers[~is_known]
        known_names = earlier.ledger.names if earlier else text.names[:0]
        new_names = np.setdiff1d(text.drawn(fresh, config.memory), known_names)
        kept = np.flatnonzero(np.isin(known_names, text.names))
        names = np.concatenate([known_names[kept], new_names])
        if len(names) < 2:
            raise PrismError("a memory needs more text than this. Give at least a sentence.")
        memory = model.needed_memory()
        new_KE = keys_named(model, text, new_names, runtime) if len(new_names) else memory.keys[:0]
        order = names.argsort()
        names = names[order]
        refitted = fresh[:0]
        if earlier:
            refitted = _carry(earlier, text, is_known, names, new_KE, rows)
        keys_KE = torch.cat([memory.keys[kept].float(), new_KE])[order]
        values_KD = rows.ledger(names).values(np.arange(len(names)), width).to(runtime.device)
        usage_K = 1 + torch.from_numpy(rows.usage(len(names))).float().to(runtime.device)
        active = min(config.memory.active, len(names) - 1)
        model.set_memory(memory.holding(keys_KE, values_KD.new_zeros(0, width), active))
        progress = Progress(
            names=torch.from_numpy(names.view(np.int64)),
            fresh=torch.from_numpy(fresh),
            refitted=torch.from_numpy(refitted),
            sums=values_KD * usage_K[:, None],
            usage=usage_K,
        )
        return cls(model, text, rows, progress, config, runtime)

    def tensors(self) -> dict[str, Tensor]:
        """For a checkpoint."""
        return vars(self.rows) | vars(self.progress) | self._memory.state_dict()

    @classmethod
    def resume(
        cls,
        model: PrismForCausalLM,
        text: Text,
        config: Config,
        runtime: Runtime,
        tensor: Callable[[str], Tensor],
    ) -> "Writer":
        memory = model.needed_memory()
        for name in memory.state_dict():
            setattr(memory, name, tensor(name).to(runtime.device))
        active = min(config.memory.active, len(memory.keys) - 1)
        model.set_memory(memory.holding(memory.keys, memory.values, active))
        rows = Rows(*(tensor(one.name).clone() for one in fields(Rows)))
        progress = Progress(*(tensor(one.name).clone() for one in fields(Progress)))
        progress.sums = progress.sums.to(runtime.device)
        progress.usage = progress.usage.to(runtime.device)
        return cls(model, text, rows, progress, config, runtime)

    def steps(self) -> list[Step]:
        """The fresh sequences' epochs. The refit comes before the last of them."""

        def shuffled(numbers: np.ndarray, turn: int, scale: float, among: int) -> list[Step]:
            key = scramble(np.array([turn]), self.config.seed)[0]
            numbers = numbers[scramble(np.arange(len(numbers)), key).argsort()]
            size = math.ceil(among / _STEPS_PER_EPOCH) or 1
            return [Step(numbers[at : at + size], scale) for at in range(0, len(numbers), size)]

        fresh = self.progress.fresh.numpy()
        scales = np.linspace(1, _LAST_EPOCH_SCALE, int(self.config.epochs or 1)).tolist()
        *early, last = (shuffled(fresh, n, scale, len(fresh)) for n, scale in enumerate(scales))
        refitted = self.progress.refitted.numpy()
        refit = shuffled(refitted, len(scales), _REFIT_SCALE, len(self.text.numbers))
        return [step for epoch in (*early, refit, last) for step in epoch]

    def take(self, step: Step) -> float:
        """It gives the mean loss of the step's tokens, from before the step."""
        starts, ends = self.text.sequences.bounds(step.numbers)
        by_length = step.numbers[np.argsort(starts - ends, kind="stable")]
        count = math.ceil(len(by_length) / self.config.hardware.micro_batch_rows)

        def mine(parts: Sequence[np.ndarray]) -> list[tuple[np.ndarray, Rows, Tensor]]:
            return [self._stepped(numbers, step.scale) for numbers in parts]

        with self.runtime.tf32():
            stepped = self.runtime.map(mine, np.array_split(by_length, count))
        for positions, rows, _ in stepped:
            if not rows.scales.isfinite().all():
                raise JobFailed(
                    "a gradient is not finite. Resume with hardware.precision=fp32, or start a "
                    "new run with a lower memory.rate."
                )
            self._post(self.rows[positions], -1)
            self._post(rows, 1)
            self.rows[positions] = rows
        return float(torch.cat([losses for *_, losses in stepped]).mean())

    def finish(self) -> Ledger:
        """The model's values are made anew from the ledger, so that nothing else is in them."""
        names = self.progress.names.numpy().view(np.uint64)
        ledger = self.rows.ledger(names)
        values_KD = rounded(ledger.values(np.arange(len(names)), self._width))
        self._memory.values = values_KD.to(self.runtime.device)
        return ledger

    @torch.enable_grad()
    def _stepped(self, numbers: np.ndarray, scale: float) -> tuple[np.ndarray, Rows, Tensor]:
        """These sequences' positions, their new codes and rows, and their losses."""
        settings = self.config.memory
        device = self.runtime.device
        batch = self.text.sequences.read(numbers)
        positions = batch.positions[batch.counted]
        has_loss = batch.counted.copy()
        if self.config.loss == "answers":
            has_loss[batch.counted] = self.text.sequences.corpus.in_answers(positions)
        read = []

        def reader(keys_BLE: Tensor) -> Tensor:
            code = self._memory.code(keys_BLE)
            shares = Code(code.ids, code.weights / self.progress.usage[code.ids])
            read.append((code, shares.mix(self.progress.sums).requires_grad_()))
            return read[0][1]

        is_short = batch.inputs.shape[1] <= _LONGEST_PLAIN
        with self.runtime.autocast(), plain_attention if is_short else nullcontext():
            states_BLD = self.model.states(torch.from_numpy(batch.inputs).to(device), reader)
        [(code, mix_BLD)] = read
        states_TD = states_BLD[torch.from_numpy(has_loss).to(device)].float()
        targets_T = torch.from_numpy(batch.targets[has_loss]).to(device)
        losses_T, slopes_TD = self._readout.losses_and_gradients(states_TD, targets_T)
        [gradients_BLD] = torch.autograd.grad(states_TD, mix_BLD, slopes_TD)
        counted = torch.from_numpy(batch.counted).to(device)
        gradients_TD = gradients_BLD[counted]
        # Clipped, so that one surprising token cannot swamp its prototypes.
        lengths_T1 = gradients_TD.norm(dim=1, keepdim=True).clamp(min=self._memory.usual_gradient)
        before = self.rows[positions]
        before_TD = unpacked(before.rows.to(device), before.scales.to(device), self._width)
        change_TD = settings.rate * gradients_TD / lengths_T1 + settings.decay * before_TD
        padding = (0, settings.active - self._memory.active)
        ids_Tk, weights_Tk = (F.pad(part[counted], padding) for part in code)
        parts = (ids_Tk.int(), weights_Tk.half(), *packed(before_TD - scale * change_TD))
        return positions, Rows(*(part.cpu() for part in parts)), losses_T.cpu()

    def _post(self, rows: Rows, sign: int) -> None:
        """Sorting makes each sum a gather. On a GPU, a scatter's adds are not reproducible."""
        rows = Rows(*(part.to(self.runtime.device) for part in vars(rows).values()))
        ids, order = rows.ids.flatten().sort(stable=True)
        prototypes, counts = ids.unique_consecutive(return_counts=True)
        rows_TD = unpacked(rows.rows, rows.scales, self._width)
        totals = F.embedding_bag(
            order // rows.ids.shape[1],
            F.pad(rows_TD, (0, 1), value=1),
            counts.cumsum(0) - counts,
            mode="sum",
            per_sample_weights=sign * rows.weights.flatten()[order].float(),
        )
        self.progress.sums[prototypes] += totals[:, :-1]
        self.progress.usage[prototypes] += totals[:, -1]


def _matched(hashes: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """Each one's place among the earlier. Copies pair off in turn, and any more get the last."""
    places = defaultdict(list)
    for place, one in reversed(list(enumerate(earlier.tolist()))):
        places[one].append(place)
    lists = (places[one] for one in hashes.tolist())
    return np.array([left.pop() if len(left) > 1 else left[0] for left in lists], int)


def _carry(
    earlier: Earlier,
    text: Text,
    is_known: np.ndarray,
    names: np.ndarray,
    new_keys_KE: Tensor,
    rows: Rows,
) -> np.ndarray:
    """Copy the known sequences' rows into `rows`, and give those of them that need a refit."""
    known = text.numbers[is_known]
    twins = _matched(text.hashes[is_known], earlier.text.hashes)
    before = Rows.of(earlier.ledger, rows.ids.shape[1])
    carried = before[earlier.text.positions(earlier.text.numbers[twins])]

    # The share of each earlier prototype's weight that leaves, or that new tokens will add.
    count = len(earlier.ledger.names)
    gone = earlier.text.positions(earlier.text.numbers[~np.isin(earlier.text.hashes, text.hashes)])
    changed_K = before[gone].usage(count)
    fresh_tokens = text.sequences.token_count(text.numbers[~is_known])
    if len(new_keys_KE):
        ids, weights = (part.flatten().cpu().numpy() for part in earlier.memory.code(new_keys_KE))
        changed_K = changed_K + np.bincount(ids, weights, count) * fresh_tokens / len(new_keys_KE)
    shares_K = torch.from_numpy(changed_K / (1 + before.usage(count))).float()
    stays_K = torch.from_numpy(np.isin(earlier.ledger.names, names))
    shares_K[~stays_K] = 1
    starts, ends = text.sequences.bounds(known)
    owners = np.arange(len(known)).repeat(ends - starts)
    overlaps = np.bincount(owners, (shares_K[carried.ids] * carried.weights).sum(1), len(known))

    carried.weights *= stays_K[carried.ids]
    numbers_K = torch.from_numpy(names.searchsorted(earlier.ledger.names)) * stays_K
    carried.ids = numbers_K.int()[carried.ids]
    rows[text.positions(known)] = carried

    change = (len(gone) + fresh_tokens) / max(1, len(owners))
    covered = min(1, _LEAST_COVERED + _COVERED_PER_CHANGE * change)
    ranked = np.argsort(-overlaps, kind="stable")
    is_needed = overlaps[ranked].cumsum() - overlaps[ranked] < covered * overlaps.sum()
    return np.sort(known[ranked[is_needed & (overlaps[ranked] > 0)]])
