"""Fitting a bank to a frozen backbone: the last stage of training, and the whole of converting.

The loss is the KL from the full prediction to the one without the residual, less an anchor that
keeps prototypes among the states. The backbone does not change, so polishing costs no loss.
A bank that is to predict with no residual also learns from the true next tokens of training text.

Each rank stores the states of its share of the text, and takes its share of every step's batch.

Shape suffixes: T tokens, K prototypes, D width, V vocabulary, S the sampled part of it.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prism.compute.runtime import Runtime
from prism.head.bank import Bank, repeats
from prism.model.modeling import PrismForCausalLM
from prism.model.readout import Readout
from prism.storage.files import remove
from prism.terminal import log, progress
from training.bank.state_cache import Learned, StateCache, Texts, cached_states
from training.bank.token_prototypes import token_prototypes
from training.checkpoints import read_checkpoint, saved_checkpoints, write_checkpoint
from training.config.schema import Config
from training.data.order import permute, scramble

# A larger vocabulary is sampled, so that a step's cost does not grow with it.
SAMPLED_TOKENS = 4096
# A prototype that restarts after this share of the steps has no time to settle.
SETTLING_SHARE = 0.8
# How many states serve to estimate the whitening, the tokens' frequencies, and a start's KL.
_WHITENING_STATES = 32_768
_FREQUENCY_STATES = 2048
_JUDGED_STATES = 512
# Of the mean variance. It keeps the whitening from magnifying directions that hold only noise.
_DAMPING = 1e-3
# Adam's first steps are large, since it has not yet estimated its moments.
_WARMUP_SHARE = 0.02
# R1's weight in the anchor. Without it, prototypes that are never the nearest drift away.
_R1_SHARE = 0.15
# Lower than the 0.99 at which a duplicate is reported, since pairs still drift after the last look.
_MERGED_COSINE = 0.98
# With no look, some prototypes end dead or doubled. One at every step would be too slow.
_MERGES = 16
# The metric's rate, over the prototypes' and times the width: a step in it moves every coordinate.
# At the prototypes' own rate, the KL is about 7% higher.
_METRIC_RATE = 12.8
CHECKPOINTS = "polishing"
# A checkpoint takes as long as a few dozen steps.
_SAVES = 8
_FEWEST_STEPS_SAVED = 32
_FITTED = ("prototypes", "metric")
_ADAMS_STATE = ("step", "exp_avg", "exp_avg_sq")


class Divergence:
    """The gradient of the KL from full predictions to reduced ones, on a sample of the vocabulary.

    A small vocabulary is used whole. Where the next token may be learned, it has
    `next_token_share` of the distribution to match.
    """

    def __init__(
        self, readout: Readout, sample_TD: Tensor, seed: int, next_token_share: float = 0.0
    ) -> None:
        self._next_token_share = next_token_share
        self._readout = readout
        self.draw = torch.Generator().manual_seed(seed)
        self._chance_V = None
        if len(readout) > SAMPLED_TOKENS:
            parts = readout.in_chunks(sample_TD[:_FREQUENCY_STATES])
            frequency_V = torch.stack([logits.softmax(-1).sum(0) for _, logits in parts]).sum(0)
            # The root draws rare tokens more often than their frequency would.
            root_V = frequency_V.sqrt()
            self._chance_V = (SAMPLED_TOKENS * root_V / root_V.sum()).clamp(1e-6, 1)

    @torch.no_grad()
    def gradients(
        self, states_TD: Tensor, reduced_TD: Tensor, targets: Tensor, mine: slice = slice(None)
    ) -> Tensor:
        """Of each token's KL, at `reduced_TD`. The states are `mine` of the batch of `targets`."""
        readout, columns = self._sample(torch.maximum(targets, ~targets))
        columns_T1 = columns[mine, None]
        shares_T1 = self._next_token_share * (targets[mine, None] >= 0)
        gradients_TD = torch.empty_like(states_TD)
        for part, full_TS in readout.in_chunks(states_TD):
            reduced_TS = readout.logits(reduced_TD[part])
            wanted_TS = full_TS.softmax(-1)
            if self._next_token_share:
                shares = shares_T1[part].to(wanted_TS.dtype)
                wanted_TS.mul_(1 - shares).scatter_add_(1, columns_T1[part], shares)
            errors_TS = reduced_TS.softmax(-1).sub_(wanted_TS)
            gradients_TD[part] = readout.backward(errors_TS, reduced_TS)
        return gradients_TD

    def _sample(self, tokens: Tensor) -> tuple[Readout, Tensor]:
        """Each token stands for those left out. These are always in, at the columns given back."""
        if self._chance_V is None:
            return self._readout, tokens
        chance_V = self._chance_V.index_fill(0, tokens, 1)
        kept_V = torch.rand(len(chance_V), generator=self.draw).to(chance_V.device) < chance_V
        return self._readout.only(kept_V, -chance_V[kept_V].log()), kept_V.cumsum(0)[tokens] - 1


def polished_sequences(config: Config, trained: int, length: int) -> int:
    """How many a run polishes on, if it has `trained` on so many sequences of this `length`.

    A bank that was trained with the backbone gets no more than a fifth of what that read. One
    that learns next tokens would memorise them, so it gets new text for each of its passes.
    """
    if not config.polishes:
        return 0
    wanted = -(-config.polish.tokens // length)
    if not config.head.residual:
        return min(config.polish.passes * wanted, trained)
    return min(wanted, trained // (5 if config.head.trained else 1))


def polish(
    model: PrismForCausalLM,
    config: Config,
    texts: Texts,
    scratch: Path,
    runtime: Runtime,
    learned: Learned | None = None,
) -> int:
    """Fit the model's bank, or a new one. Returns the tokens read.

    After a kill it reads the states again, and goes on from its last checkpoint in `scratch`.
    """
    saved = scratch / CHECKPOINTS
    with cached_states(model, texts, scratch, runtime, learned) as cache:
        start = model.head.bank() if model.head else None
        model.set_bank(fit_bank(cache, model.lm_head.readout(), start, config, runtime, saved))
    runtime.leader(lambda: remove(saved))
    return cache.tokens


def fit_bank(
    cache: StateCache,
    readout: Readout,
    start: Bank | None,
    config: Config,
    runtime: Runtime,
    saved: Path | None = None,
) -> Bank:
    """Adam moves every coordinate alike, so it works in a basis where states have a spread of 1."""
    sample_TD, _ = cache.read(_shuffled(cache, 0, _WHITENING_STATES, config.seed + 1))
    drawn_KD, _ = cache.read(_shuffled(cache, 0, config.head.prototypes, config.seed + 1))
    if start is not None and not config.head.trained:
        drawn = Bank(drawn_KD, cache.mean_D, config.head.active, metric_DD=_basis(sample_TD, None))
        old = replace(start, centre_D=cache.mean_D)
        judged_TD = sample_TD[-_JUDGED_STATES:]
        # A backbone that trained without its bank can leave it further off than a new one starts.
        if runtime.leader(lambda: _kl(drawn, judged_TD, readout) < _kl(old, judged_TD, readout)):
            start = None
    basis_DD = _basis(sample_TD, start)
    inverse_DD = torch.linalg.inv(basis_DD.double()).float()
    in_basis = readout.in_basis(cache.mean_D, inverse_DD)
    first_KD = (drawn_KD if start is None else start.prototypes_KD.detach()) @ basis_DD
    if start is None and (most := int(config.polish.token_prototype_share * len(first_KD))):
        some_KD = token_prototypes(cache, basis_DD, in_basis.output_VD, most, runtime)
        first_KD[: len(some_KD)] = some_KD
    next_token_share = 0 if config.head.residual else config.polish.next_token_share
    divergence = Divergence(in_basis, sample_TD @ basis_DD, config.seed, next_token_share)
    metric_DD = torch.eye(len(basis_DD), device=basis_DD.device)
    # A metric that the backbone has trained away from is a worse start than the whitening.
    if start is not None and start.metric_DD is not None and config.head.trained:
        metric_DD = inverse_DD @ _at_unit_spread(start.metric_DD, sample_TD)
    prototypes_KD, metric_DD = _descend(
        first_KD, metric_DD, cache, basis_DD, divergence, config, runtime, saved
    )
    return Bank(
        prototypes_KD @ inverse_DD,
        cache.mean_D,
        config.head.active,
        metric_DD=basis_DD @ metric_DD,
        has_residual=config.head.residual,
    )


@torch.no_grad()
def _kl(bank: Bank, centred_TD: Tensor, readout: Readout) -> float:
    """Summed, from the full predictions to those without the residual."""
    states_TD = bank.centre_D + centred_TD
    reduced_TD = bank.reconstruct(bank.mixture(states_TD))
    total = 0.0
    for part, logits_TV in readout.in_chunks(states_TD):
        full_TV = logits_TV.log_softmax(-1)
        reduced_TV = readout.logits(reduced_TD[part]).log_softmax(-1)
        total += float(F.kl_div(reduced_TV, full_TV, reduction="sum", log_target=True))
    return total


@torch.enable_grad()
def _descend(
    prototypes_KD: Tensor,
    metric_DD: Tensor,
    cache: StateCache,
    basis_DD: Tensor,
    divergence: Divergence,
    config: Config,
    runtime: Runtime,
    saved: Path | None,
) -> tuple[Tensor, Tensor]:
    settings = config.polish
    origin_D = basis_DD.new_zeros(len(basis_DD))
    metric_rate = settings.learning_rate * (_METRIC_RATE / max(len(basis_DD), 128))
    groups = [
        {"params": [prototypes_KD.requires_grad_()], "peak_lr": settings.learning_rate},
        {"params": [metric_DD.requires_grad_()], "peak_lr": metric_rate},
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), fused=True)
    size = min(max(settings.batch_tokens, runtime.count), cache.tokens)
    tokens = cache.tokens if config.head.residual else min(cache.tokens, settings.tokens)
    steps = max(settings.least_steps, settings.passes * tokens // size, 1)
    every = min(config.checkpoint.every_steps, max(_FEWEST_STEPS_SAVED, steps // _SAVES))
    first = _restore(saved, optimizer, divergence, runtime) if saved else 0
    merging = set(np.linspace(0, SETTLING_SHARE * steps, _MERGES).astype(int).tolist())
    with progress("Fitting the bank", steps, first) as report:
        for step in range(first, steps):
            scale = min((step + 1) / (_WARMUP_SHARE * steps + 1), 1 - step / steps)
            for group in optimizer.param_groups:
                group["lr"] = scale * group["peak_lr"]
            if step in merging:
                _merge(prototypes_KD, optimizer, cache, basis_DD, config.seed + 2 + step, runtime)
            batch_TD, targets_T = cache.read(_shuffled(cache, step * size, size, config.seed))
            with runtime.autocast():
                batch_TD = (batch_TD @ basis_DD).float()
            bank = Bank(prototypes_KD, origin_D, config.head.active, metric_DD=metric_DD)
            _loss(bank, batch_TD, targets_T, divergence, settings.anchor_weight, runtime).backward()
            for parameter in (prototypes_KD, metric_DD):
                assert parameter.grad is not None
                parameter.grad = runtime.sum(parameter.grad)
            optimizer.step()
            optimizer.zero_grad()
            if saved and (step + 1) % every == 0 and step + 1 < steps:
                write_checkpoint(saved, iter([_state(optimizer, divergence)]), step + 1, 1, runtime)
            report(step + 1, f"step {step + 1:,}")
    return prototypes_KD.detach(), metric_DD.detach()


def _state(optimizer: torch.optim.Adam, divergence: Divergence) -> dict[str, Tensor]:
    tensors = {"draw": divergence.draw.get_state()}
    for name, group in zip(_FITTED, optimizer.param_groups, strict=True):
        [parameter] = group["params"]
        tensors[f"weight/{name}"] = parameter
        tensors |= {f"{key}/{name}": optimizer.state[parameter][key] for key in _ADAMS_STATE}
    return tensors


@torch.no_grad()
def _restore(
    saved: Path, optimizer: torch.optim.Adam, divergence: Divergence, runtime: Runtime
) -> int:
    """It gives the steps that were taken."""
    if not (found := runtime.leader(lambda: saved_checkpoints(saved))):
        return 0
    step, tensor = read_checkpoint(saved / found[-1].name, runtime)
    divergence.draw.set_state(tensor("draw").clone())
    for name, group in zip(_FITTED, optimizer.param_groups, strict=True):
        [parameter] = group["params"]
        parameter.copy_(tensor(f"weight/{name}"))
        optimizer.state[parameter] = {
            key: tensor(f"{key}/{name}").to(parameter.device, copy=True) for key in _ADAMS_STATE
        }
    log.info(f"Resuming the bank's fit after step {step:,}.")
    return step


@torch.no_grad()
def _merge(
    prototypes_KD: Tensor,
    optimizer: torch.optim.Adam,
    cache: StateCache,
    basis_DD: Tensor,
    seed: int,
    runtime: Runtime,
) -> None:
    """Of prototypes that point the same way, the first stays. The rest restart at drawn states.

    Cosines are taken in the basis. One direction can hold most of a pretrained model's variance,
    and in plain cosines it makes unrelated prototypes look equal.
    """
    # Ranks on different hardware could disagree about a pair at the threshold.
    freed = runtime.max(repeats(prototypes_KD, _MERGED_COSINE).long()).nonzero()[:, 0]
    if len(freed):
        prototypes_KD[freed] = cache.read(_shuffled(cache, 0, len(freed), seed))[0] @ basis_DD
        if (momentum_KD := optimizer.state[prototypes_KD].get("exp_avg")) is not None:
            momentum_KD[freed] = 0


def _loss(
    bank: Bank,
    batch_TD: Tensor,
    targets_T: Tensor,
    divergence: Divergence,
    anchor_weight: float,
    runtime: Runtime,
) -> Tensor:
    """This rank's part of a number that has the loss's gradient. Its value means nothing.

    The anchor is R2 and R1, in plain cosines.
    """
    mine = slice(runtime.rank, None, runtime.count)
    states_TD = batch_TD[mine]
    with runtime.autocast():
        placed_TD = bank.place(states_TD)
        counted_T = torch.ones_like(states_TD[:, 0], dtype=torch.bool)
        choice = bank.choose(F.normalize(placed_TD, dim=-1), counted_T)
        mixture = bank.weigh(placed_TD, choice.ids_Tn)
    reduced_TD = bank.reconstruct(mixture)
    with runtime.autocast():
        gradients_TD = divergence.gradients(states_TD, reduced_TD, targets_T, mine)
    units_TD, units_KD = F.normalize(batch_TD, dim=-1), F.normalize(bank.prototypes_KD, dim=-1)
    nearest_TD = F.embedding(mixture.ids[:, 0], units_KD)
    r2 = (units_TD[mine] * nearest_TD).sum() / len(batch_TD)
    holds_K = choice.best_cosine_K == runtime.max(choice.best_cosine_K)
    in_batch_K = choice.best_token_K * runtime.count + runtime.rank
    best_K = -runtime.max(torch.where(holds_K, -in_batch_K, -len(batch_TD)))
    r1 = (units_TD[best_K.clamp(max=len(batch_TD) - 1)] * units_KD).sum(-1).mean() / runtime.count
    return (gradients_TD * reduced_TD).sum() / len(batch_TD) - anchor_weight * (r2 + _R1_SHARE * r1)


def _shuffled(cache: StateCache, start: int, count: int, seed: int) -> np.ndarray:
    """Tokens number `start` to `start + count` of endless passes, each in a new order."""
    passes, places = np.divmod(np.arange(start, start + count), cache.tokens)
    return permute(places, cache.tokens, scramble(passes, seed))


def _basis(sample_TD: Tensor, start: Bank | None) -> Tensor:
    """A whitening, unless the backbone has trained with this bank in plain cosines.

    A learned metric will not do. It all but drops some directions, and a small step in one of
    those would be a huge one among the states.
    """
    if start is not None and start.metric_DD is None:
        return _at_unit_spread(torch.eye(sample_TD.shape[1], device=sample_TD.device), sample_TD)
    centred_TD = sample_TD.double()
    variances, axes = torch.linalg.eigh(centred_TD.T @ centred_TD / len(centred_TD))
    damped = variances.clamp(min=0) + _DAMPING * variances.mean() + 1e-12
    return _at_unit_spread(((axes * damped.rsqrt()) @ axes.T).float(), sample_TD)


def _at_unit_spread(matrix_DD: Tensor, sample_TD: Tensor) -> Tensor:
    return matrix_DD / (sample_TD @ matrix_DD).square().mean().sqrt().clamp(min=1e-6)
