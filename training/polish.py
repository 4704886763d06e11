"""Fitting a bank to a frozen backbone: the last stage of training, and the whole of converting.

The loss is the KL from the full prediction to the one without the residual, less an anchor that
keeps prototypes among the states. The backbone does not change, so polishing costs no loss.

Shape suffixes: T tokens, K prototypes, D width, V vocabulary, S the sampled part of it.
"""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prism.data.sequences import Sequences
from prism.errors import JobFailed
from prism.head.bank import Bank, Choice, Mixture
from prism.model import PrismForCausalLM
from prism.runtime import Runtime, chunks
from prism.states import pass_over, sequences_at_once
from prism.terminal import progress, size_text
from training.config import Config
from training.engine import suit_attention_to_bf16, uses_bf16
from training.schedule import DataOrder, permute, scramble

SAMPLED_TOKENS = 4096
_FREQUENCY_STATES = 2048
_SAMPLE_TOKENS = 32_768
_DAMPING = 1e-3
_WARMUP_SHARE = 0.02
_R1_SHARE = 0.15
# The metric's rate, over the prototypes' and times the width: a step in it moves every coordinate.
_METRIC_RATE = 12.8


class StateCache:
    """States are stored in half precision, less the first batch's mean, which can dwarf them."""

    def __init__(self, file: IO[bytes], width: int, device: torch.device) -> None:
        self._file, self._device = file, device
        self._record = np.dtype([("state", np.float16, width), ("target", np.int32)])
        self._offset_D = torch.zeros(width, device=device)
        self._sum_D = torch.zeros(width, dtype=torch.float64, device=device)
        self.tokens = 0

    @property
    def bytes_per_token(self) -> int:
        return self._record.itemsize

    @property
    def mean_D(self) -> Tensor:
        return (self._sum_D / self.tokens).float()

    def add(self, states_TD: Tensor, targets_T: Tensor) -> None:
        if self.tokens == 0:
            self._offset_D = states_TD.mean(0)
        records = np.empty(len(targets_T), self._record)
        records["state"] = (states_TD - self._offset_D).half().cpu().numpy()
        records["target"] = targets_T.cpu().numpy()
        self._file.write(records.tobytes())
        self._sum_D += states_TD.sum(0)
        self.tokens += len(targets_T)

    def read(self, numbers: np.ndarray) -> tuple[Tensor, Tensor]:
        """These tokens' states less the mean, and their next tokens."""
        self._file.flush()
        records = np.memmap(self._file, self._record, "r", shape=self.tokens)[numbers]
        states_TD, targets_T = (
            torch.from_numpy(records[name].copy()).to(self._device) for name in ("state", "target")
        )
        return states_TD.float() + (self._offset_D - self.mean_D), targets_T.long()


@contextmanager
def cached_states(
    model: PrismForCausalLM, sequences: Sequences, numbers: np.ndarray, folder: Path, bf16: bool
) -> Iterator[StateCache]:
    """The file has no name, so that not even a kill leaves it behind."""
    device, total = model.device, sequences.token_count(numbers)

    def compute(inputs_BL: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            return model.states(inputs_BL)

    with tempfile.TemporaryFile(dir=folder) as file:
        cache = StateCache(file, model.config.hidden_size, device)
        if (size := total * cache.bytes_per_token) > (free := shutil.disk_usage(folder).free):
            raise JobFailed(
                f"the states of {total:,} tokens need {size_text(size)}, and {folder} has "
                f"{size_text(free)} free. Make room, then run the same command."
            )
        batch_size = sequences_at_once(sequences, device)
        with progress("Reading states", total) as report:
            for part in pass_over(compute, sequences, numbers, batch_size, Runtime(device)):
                cache.add(part.states_TD, part.targets_T)
                report(cache.tokens, f"{cache.tokens:,} tokens")
        yield cache


class Divergence:
    """The logits of a state are `output @ state + bias`. A small vocabulary is used whole."""

    def __init__(
        self, output_VD: Tensor, bias_V: Tensor, sample_TD: Tensor, bf16: bool, seed: int
    ) -> None:
        # Softmax ignores what all rows share, and bf16 would spend its digits on it.
        self._output_VD = (output_VD - output_VD.mean(0)).to(torch.bfloat16 if bf16 else None)
        self._bias_V = bias_V - bias_V.mean()
        self._draw = torch.Generator().manual_seed(seed)
        self._chance_V = None
        if len(output_VD) > SAMPLED_TOKENS:
            parts = sample_TD[:_FREQUENCY_STATES].split(256)
            frequency_V = torch.stack(
                [(p @ output_VD.T + bias_V).softmax(-1).sum(0) for p in parts]
            )
            # The root gives rare tokens more turns than their frequency would.
            root_V = frequency_V.sum(0).sqrt()
            self._chance_V = (SAMPLED_TOKENS * root_V / root_V.sum()).clamp(1e-6, 1)

    def surrogate(self, states_TD: Tensor, reduced_TD: Tensor, targets_T: Tensor) -> Tensor:
        """A number whose gradient in `reduced_TD` is the mean KL's. Its value means nothing."""
        output_SD, bias_S = self._sample(targets_T)
        gradient_TD = torch.empty_like(states_TD)
        with torch.no_grad():
            for part in chunks(len(states_TD), len(output_SD), states_TD.device, least=256):
                full, reduced = (
                    (x[part].to(output_SD.dtype) @ output_SD.T)
                    .to(bias_S.dtype)
                    .add_(bias_S)
                    .softmax(-1)
                    for x in (states_TD, reduced_TD)
                )
                gradient_TD[part] = reduced.sub_(full).to(output_SD.dtype) @ output_SD
        return (gradient_TD * reduced_TD).sum() / len(states_TD)

    def _sample(self, targets_T: Tensor) -> tuple[Tensor, Tensor]:
        """Each token stands for those left out. The true next tokens are always in."""
        if self._chance_V is None:
            return self._output_VD, self._bias_V
        chance_V = self._chance_V.index_fill(0, targets_T, 1)
        kept_V = torch.rand(len(chance_V), generator=self._draw).to(chance_V.device) < chance_V
        return self._output_VD[kept_V], self._bias_V[kept_V] - chance_V[kept_V].log()


def polished_sequences(config: Config) -> int:
    """How many a training run polishes on: never more than a fifth of those it trained on."""
    if config.model.dense or config.head.form == "paper":
        return 0
    trained = config.steps * config.optimizer.batch_rows
    return min(-(-config.polish.tokens // config.model.context), trained // 5)


def polish(
    model: PrismForCausalLM, config: Config, order: DataOrder, sequences: int, scratch: Path
) -> int:
    """Fit the model's bank, or a new one, on the start of `order`. Returns the tokens read."""
    bf16 = uses_bf16(config, model.device)
    if bf16:
        suit_attention_to_bf16(model, model.device, config.model.context)
    with cached_states(model, order.sequences, order.take(0, sequences), scratch, bf16) as cache:
        start = model.head.bank() if model.head else None
        model.set_bank(fit_bank(cache, model.lm_head.weight.detach(), start, config, bf16))
    return cache.tokens


def fit_bank(
    cache: StateCache, output_VD: Tensor, start: Bank | None, config: Config, bf16: bool
) -> Bank:
    """Adam moves every coordinate alike, so it works in a basis where states have a spread of 1."""
    sample_TD, _ = cache.read(_shuffled(cache, 0, _SAMPLE_TOKENS, config.seed + 1))
    basis_DD = _basis(sample_TD, start)
    inverse_DD = torch.linalg.inv(basis_DD.double()).float()
    if start is None:
        first_KD, _ = cache.read(_shuffled(cache, 0, config.head.prototypes, config.seed + 1))
    else:
        first_KD = start.prototypes_KD.detach()
    divergence = Divergence(
        output_VD @ inverse_DD.T, output_VD @ cache.mean_D, sample_TD @ basis_DD, bf16, config.seed
    )
    prototypes_KD, metric_DD = _descend(
        first_KD @ basis_DD, cache, basis_DD, divergence, config, bf16
    )
    return Bank(
        prototypes_KD @ inverse_DD, cache.mean_D, config.head.active, metric_DD=basis_DD @ metric_DD
    )


@torch.enable_grad()
def _descend(
    prototypes_KD: Tensor,
    cache: StateCache,
    basis_DD: Tensor,
    divergence: Divergence,
    config: Config,
    bf16: bool,
) -> tuple[Tensor, Tensor]:
    settings, device, width = config.polish, basis_DD.device, len(basis_DD)
    metric_DD, origin_D = torch.eye(width, device=device), torch.zeros(width, device=device)
    groups = [
        {"params": [parameter.requires_grad_()], "lr": settings.learning_rate * rate}
        for parameter, rate in ((prototypes_KD, 1), (metric_DD, _METRIC_RATE / max(width, 128)))
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), fused=True)
    size = min(settings.batch_tokens, cache.tokens)
    steps = settings.passes * cache.tokens // size
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (_WARMUP_SHARE * steps + 1), 1 - step / steps)
    )
    with progress("Fitting the bank", steps) as report:
        for step in range(steps):
            states_TD, targets_T = cache.read(_shuffled(cache, step * size, size, config.seed))
            bank = Bank(prototypes_KD, origin_D, config.head.active, metric_DD=metric_DD)
            with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
                states_TD = (states_TD @ basis_DD).float()
                placed_TD = bank.place(states_TD)
                choice = bank.choose(F.normalize(placed_TD, dim=-1), targets_T >= 0)
                mixture = bank.weigh(placed_TD, choice.ids_Tn)
            loss = divergence.surrogate(states_TD, bank.reconstruct(mixture), targets_T)
            loss -= settings.anchor_weight * _anchor(states_TD, prototypes_KD, mixture, choice)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            report(step + 1, f"step {step + 1:,}")
    return prototypes_KD.detach(), metric_DD.detach()


def _anchor(states_TD: Tensor, prototypes_KD: Tensor, mixture: Mixture, choice: Choice) -> Tensor:
    """R2 and R1, in plain cosines. Without R1, prototypes that are never the nearest drift away."""
    units_TD, units_KD = F.normalize(states_TD, dim=-1), F.normalize(prototypes_KD, dim=-1)
    r2 = (units_TD * F.embedding(mixture.ids[:, 0], units_KD)).sum(-1).mean()
    r1 = (units_TD[choice.best_token_K] * units_KD).sum(-1).mean()
    return r2 + _R1_SHARE * r1


def _shuffled(cache: StateCache, start: int, count: int, seed: int) -> np.ndarray:
    """Tokens number `start` to `start + count` of endless passes, each in a new order."""
    passes, places = np.divmod(np.arange(start, start + count), cache.tokens)
    return permute(places, cache.tokens, scramble(passes, seed))


def _basis(sample_TD: Tensor, start: Bank | None) -> Tensor:
    """The metric to start from. A backbone that trained without a bank needs whitening."""
    if start is None:
        centred_TD = sample_TD.double()
        variances, axes = torch.linalg.eigh(centred_TD.T @ centred_TD / len(centred_TD))
        damped = variances.clamp(min=0) + _DAMPING * variances.mean() + 1e-12
        basis_DD = ((axes * damped.rsqrt()) @ axes.T).float()
    elif start.metric_DD is None:
        basis_DD = torch.eye(sample_TD.shape[1], device=sample_TD.device)
    else:
        basis_DD = start.metric_DD
    return basis_DD / (sample_TD @ basis_DD).square().mean().sqrt().clamp(min=1e-6)
