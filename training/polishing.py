"""Fitting a bank to a frozen backbone: the last stage of training, and the whole of converting.

The loss is the KL from the full prediction to the one without the residual, less an anchor that
keeps prototypes among the states. The backbone does not change, so polishing costs no loss.
"""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prism.bank import Bank
from prism.model import PrismForCausalLM
from prism.terminal import progress
from training.config import Config
from training.divergence import Divergence
from training.engine import suit_attention_to_bf16, uses_bf16
from training.schedule import DataOrder, permute, scramble
from training.state_cache import StateCache, cached_states

_SAMPLE_TOKENS = 32_768
_DAMPING = 1e-3
_WARMUP_SHARE = 0.02
X = dict(white=1.0, lrm=0.1, r1=0.5, mse=0.0)


def polished_rows(config: Config) -> int:
    """How many rows a training run polishes on: never more than a fifth of those it trained on."""
    if config.model.dense or config.head.form == "paper":
        return 0
    trained = config.steps * config.optimizer.batch_rows
    return min(-(-config.polish.tokens // config.model.context), trained // 5)


def polish(
    model: PrismForCausalLM, config: Config, order: DataOrder, rows: int, scratch: Path
) -> int:
    """Fit the model's bank, or a new one, on the first rows of `order`. Returns their tokens."""
    bf16 = uses_bf16(config, model.device)
    if bf16:
        suit_attention_to_bf16(model, model.device, config.model.context)
    with cached_states(model, order.rows, order.take(0, rows), scratch, bf16) as cache:
        start = model.head.bank() if model.head else None
        model.set_bank(fit_bank(cache, model.lm_head.weight.detach(), start, config, bf16))
    return cache.tokens


def fit_bank(
    cache: StateCache, output_VD: Tensor, start: Bank | None, config: Config, bf16: bool
) -> Bank:
    settings, device = config.polish, output_VD.device
    sample_TD, _ = cache.read(_shuffled(cache, 0, _SAMPLE_TOKENS, config.seed + 1))
    # Adam moves every coordinate alike, so it works where the states have a spread of 1.
    basis_DD = _basis(sample_TD, start)
    inverse_DD = torch.linalg.inv(basis_DD.double()).float()
    if start is None:
        first_KD, _ = cache.read(_shuffled(cache, 0, config.head.prototypes, config.seed + 1))
    else:
        first_KD = start.prototypes_KD.detach()
    prototypes_KD = (first_KD @ basis_DD).requires_grad_()
    metric_DD = torch.eye(len(basis_DD), device=device, requires_grad=True)
    divergence = Divergence(
        output_VD @ inverse_DD.T, output_VD @ cache.mean_D, sample_TD @ basis_DD, bf16, config.seed
    )
    rates = (settings.learning_rate, settings.learning_rate * X["lrm"] * (128 / len(basis_DD)))
    groups = [
        {"params": [p], "lr": r} for p, r in zip((prototypes_KD, metric_DD), rates, strict=True)
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), fused=True)
    size = min(settings.batch_tokens, cache.tokens)
    steps = settings.passes * cache.tokens // size
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (_WARMUP_SHARE * steps + 1), 1 - step / steps)
    )
    origin_D = torch.zeros_like(cache.mean_D)
    with progress("Fitting the bank", steps) as report, torch.enable_grad():
        for step in range(steps):
            states_TD, targets_T = cache.read(_shuffled(cache, step * size, size, config.seed))
            bank = Bank(prototypes_KD, origin_D, config.head.active, metric_DD=metric_DD)
            with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
                loss = _loss(
                    bank,
                    states_TD @ basis_DD if False else _exact(states_TD, basis_DD),
                    targets_T,
                    divergence,
                    settings.anchor_weight,
                )
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            report(step + 1, f"step {step + 1:,}")
    return Bank(
        prototypes_KD.detach() @ inverse_DD,
        cache.mean_D,
        config.head.active,
        metric_DD=basis_DD @ metric_DD.detach(),
    )


def _exact(a, b):
    return (a @ b).float()


def _loss(
    bank: Bank, states_TD: Tensor, targets_T: Tensor, divergence: Divergence, anchor_weight: float
) -> Tensor:
    mixture = bank.mixture(states_TD)
    reduced_TD = bank.reconstruct(mixture)
    units_KD, units_TD = F.normalize(bank.prototypes_KD, dim=-1), F.normalize(states_TD, dim=-1)
    anchor = (units_TD * F.embedding(mixture.ids[:, 0], units_KD)).sum(-1).mean()
    if X["r1"]:
        # each prototype counts alike
        n = torch.bincount(mixture.ids[:, 0], minlength=len(units_KD))[mixture.ids[:, 0]]
        anchor = (units_TD * F.embedding(mixture.ids[:, 0], units_KD)).sum(-1).mul(
            n ** -X["r1"]
        ).sum() / (n ** -X["r1"]).sum()
    mse = X["mse"] * ((states_TD - reduced_TD).square().sum(-1) / states_TD.square().sum(-1)).mean()
    return divergence.surrogate(states_TD, reduced_TD, targets_T) - anchor_weight * anchor + mse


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
        basis_DD = ((axes * damped ** (-X["white"] / 2)) @ axes.T).float()
    elif start.metric_DD is None:
        basis_DD = torch.eye(sample_TD.shape[1], device=sample_TD.device)
    else:
        basis_DD = start.metric_DD
    return basis_DD / (sample_TD @ basis_DD).square().mean().sqrt().clamp(min=1e-6)
