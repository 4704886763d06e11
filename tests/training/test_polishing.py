import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from prism.compute import runtime
from prism.compute.runtime import Runtime
from prism.compute.states import States
from prism.errors import JobFailed
from prism.head import reference
from prism.head.bank import Bank
from prism.model.readout import Readout
from prism.run import Run
from prism.terminal import log
from tests import world
from training import job, train
from training.bank import polish
from training.bank.polish import Divergence, fit_bank
from training.bank.state_cache import StateCache
from training.bank.token_prototypes import token_prototypes
from training.loop.metrics import Metrics, read_metrics

ALONE = Runtime(torch.device("cpu"))
LONGER = {"tokens": 20_000, "optimizer.epsilon": 1e-8, "log.every_steps": 100}
POLISHED = LONGER | {"polish.tokens": 4000, "polish.passes": 20, "polish.batch_tokens": 256}


def kl_gradients(repeats, share):
    torch.manual_seed(0)
    output, bias, states = torch.randn(600, 8) / 2, torch.randn(600), torch.randn(300, 8)
    reduced = (states + torch.randn(300, 8) / 3).requires_grad_()
    full, ours = ((x @ output.T + bias).log_softmax(-1) for x in (states, reduced))
    targets = full.exp().multinomial(1)[:, 0]
    sampled = Divergence(Readout(output, bias_V=bias), states, 0, share)
    is_learned = torch.arange(300) % 3 > 0
    stored = targets.where(is_learned, ~targets)
    total = sum(sampled.gradients(states, reduced, stored) for _ in range(repeats))
    shares = share * is_learned
    kls = F.kl_div(ours, full, log_target=True, reduction="none").sum(-1)
    kl = ((1 - shares) * kls + shares * F.nll_loss(ours, targets, reduction="none")).mean()
    return total / repeats / len(states), torch.autograd.grad(kl, reduced)[0]


@pytest.mark.parametrize("share", [0, 0.4])
def test_the_divergence_gives_the_gradient_of_the_kl_and_the_cross_entropy(share):
    torch.testing.assert_close(*kl_gradients(1, share), atol=1e-7, rtol=1e-4)


@pytest.mark.parametrize("share", [0, 0.4])
def test_a_sampled_vocabulary_has_that_gradient_on_average(monkeypatch, share):
    monkeypatch.setattr(polish, "SAMPLED_TOKENS", 200)
    found, expected = kl_gradients(50, share)
    assert 0 < (found - expected).norm() / expected.norm() < 0.2


@pytest.mark.parametrize("anchor_weight", [0, 0.7])
def test_a_step_of_polishing_has_the_gradient_of_the_plain_loss(monkeypatch, anchor_weight):
    monkeypatch.setitem(runtime._CHUNK_ELEMENTS, "cpu", 1)
    torch.manual_seed(0)
    z, W, bias = (torch.randn(size).double() for size in ((600, 8), (50, 8), 50))
    P, M = torch.randn(40, 8).double(), (torch.eye(8) + torch.randn(8, 8) / 4).double()
    parameters = P.requires_grad_(), M.requires_grad_()
    bank, divergence = Bank(P, 0 * z[0], 4, metric_DD=M), Divergence(Readout(W, bias_V=bias), z, 0)
    quick = polish._loss(bank, z, torch.randint(50, (600,)), divergence, anchor_weight, ALONE)

    routing, plain = reference.cosine(z @ M, P @ M), reference.cosine(z, P)
    a = reference.mixture_weights(routing, 4, None)
    mixed = a @ P @ M
    reduced = a @ P * F.relu((z @ M * mixed).sum(-1, True)) / mixed.square().sum(-1, True)
    full, ours = ((x @ W.T + bias).log_softmax(-1) for x in (z, reduced))
    r2 = plain.gather(1, routing.argmax(1, True)).mean()
    r1 = plain.gather(0, routing.argmax(0, True)).mean()
    kl = F.kl_div(ours, full, log_target=True, reduction="batchmean")
    expected = torch.autograd.grad(kl - anchor_weight * (r2 + 0.15 * r1), parameters)
    assert all(gradient.abs().max() > 1e-3 for gradient in expected)
    torch.testing.assert_close(torch.autograd.grad(quick, parameters), expected)


def filled(file, states, targets):
    cache = StateCache(file, [np.full(len(states) // 100, 100)], states[:100].mean(0), ALONE)
    cache.fill(map(States, states.split(200), targets.split(200), [None] * len(states)))
    return cache


def test_the_cache_keeps_small_differences_beside_a_large_mean(tmp_path):
    torch.manual_seed(0)
    states, targets = torch.randn(500, 8) + 5000, torch.arange(500) + 70_000
    with (tmp_path / "states").open("w+b") as file:
        found, tokens = filled(file, states, targets).read(np.array([499, 3]))
    torch.testing.assert_close(found, (states - states.mean(0))[[499, 3]], atol=5e-3, rtol=0)
    assert tokens.tolist() == [70_499, 70_003]


def test_polishing_leaves_no_duplicates_of_the_many_that_it_starts_with(tmp_path, monkeypatch):
    torch.manual_seed(world.SEED)
    states, readout = torch.randn(2000, 16), Readout(torch.randn(50, 16) / 2)
    start = Bank(states[:8].repeat(8, 1) + torch.randn(64, 16) / 100, torch.zeros(16), 4)
    # At so low a rate, the gradient alone cannot take duplicates apart.
    config = world.small_config({"polish.batch_tokens": 200, "polish.learning_rate": 1e-3})

    def duplicates():
        with (tmp_path / "states").open("w+b") as file:
            cache = filled(file, states, torch.randint(50, (2000,)))
            prototypes = fit_bank(cache, readout, start, config, ALONE).prototypes_KD
        assert prototypes.shape == (64, 16)
        return int((reference.cosine(prototypes, prototypes).tril(-1) > 0.99).any(1).sum())

    assert duplicates() == 0
    monkeypatch.setattr(polish, "_MERGES", 0)
    assert duplicates() == 56


@pytest.mark.parametrize("trained", [True, False])
def test_a_metric_that_drops_some_directions_does_not_spoil_the_next_fit(trained, tmp_path):
    torch.manual_seed(world.SEED)
    states, readout = torch.randn(2000, 16), Readout(torch.randn(50, 16) / 2)
    changes = {"polish.batch_tokens": 200, "polish.learning_rate": 0.1, "head.trained": trained}
    config = world.small_config(changes)

    def fitted(start):
        with (tmp_path / "states").open("w+b") as file:
            cache = filled(file, states, torch.zeros(2000, dtype=torch.long))
            return fit_bank(cache, readout, start, config, ALONE)

    first = fitted(None)
    dropping = replace(first, metric_DD=first.metric_DD * torch.tensor([1e-3] + [1] * 15))
    before, after = (
        polish._kl(bank, states - bank.centre_D, readout) for bank in (dropping, fitted(dropping))
    )
    assert after < before


def test_prototypes_that_share_only_a_dominant_direction_are_not_merged(tmp_path, monkeypatch):
    torch.manual_seed(world.SEED)
    states, readout = torch.randn(2000, 16), Readout(torch.randn(50, 16) / 2)
    states[:, 0] *= 50
    config = world.small_config({"polish.batch_tokens": 200, "polish.learning_rate": 1e-3})

    def fitted():
        with (tmp_path / "states").open("w+b") as file:
            cache = filled(file, states, torch.zeros(2000, dtype=torch.long))
            return fit_bank(cache, readout, None, config, ALONE).prototypes_KD

    merged = fitted()
    assert (reference.cosine(merged, merged).tril(-1) > 0.99).any(1).float().mean() > 0.3
    monkeypatch.setattr(polish, "_MERGES", 0)
    assert torch.equal(merged, fitted())


@pytest.mark.parametrize("types", [1, 5, 200])
def test_token_prototypes_start_among_the_states_before_the_commonest_tokens(tmp_path, types):
    torch.manual_seed(world.SEED)
    rows, homes = torch.randn(2, 200, 64)
    targets = (1 / torch.arange(1.0, types + 1)).multinomial(3000, replacement=True)
    states = homes[targets] + torch.randn(3000, 64)
    with (tmp_path / "states").open("w+b") as file:
        cache = filled(file, states, targets.where(torch.rand(3000) < 0.5, ~targets))
        found = token_prototypes(cache, torch.eye(64), rows, 100, ALONE)
    assert len(found) == min(types, 100)
    assert found.isfinite().all()
    if types > 1:
        tokens = targets.bincount().argsort(descending=True, stable=True)[:100]
        means = torch.stack([states[targets == one].mean(0) for one in tokens]) - states.mean(0)
        for wanted in (means, rows[tokens]):
            assert reference.cosine(found, wanted).argmax(1).tolist() == list(range(len(found)))


def test_a_bank_that_starts_at_tokens_predicts_rare_ones_better(tmp_path):
    torch.manual_seed(world.SEED)
    rows = torch.randn(60, 32)
    targets = (1 / torch.arange(1.0, 61) ** 1.3).multinomial(4000, replacement=True)
    states = rows[targets] + torch.randn(4000, 32) / 2

    def agreement(share):
        changes = {"polish.token_prototype_share": share, "polish.batch_tokens": 500}
        with (tmp_path / "states").open("w+b") as file:
            cache = filled(file, states, targets)
            bank = fit_bank(cache, Readout(rows), None, world.small_config(changes), ALONE)
        likeliest = (bank.reconstruct(bank.mixture(states)) @ rows.T).argmax(1)
        return (likeliest == targets)[targets >= 10].float().mean()

    assert agreement(0.9) > agreement(0) + 0.2


def test_the_engine_and_its_optimizer_are_gone_when_polishing_starts(
    small_corpus, tmp_path, monkeypatch
):
    held, alive = [], []

    def watch(trainer):
        engine = trainer.engine
        moment = next(iter(engine.optimizer.state.values()))["exp_avg"]
        held[:] = map(weakref.ref, (engine, engine.optimizer, moment, trainer.model))
        return False

    def noting(*arguments):
        alive.extend(one() is not None for one in held)
        return polish.polish(*arguments)

    monkeypatch.setattr(job, "polish", noting)
    config = world.small_config({"polish.tokens": 200})
    job.train_on(ALONE, config, small_corpus, Run(tmp_path), should_stop=watch)
    assert alive == [False] * 4


def test_polishing_lowers_the_kl_and_leaves_the_backbone_alone(small_corpus, tmp_path, monkeypatch):
    before = train(world.small_config(LONGER), small_corpus, tmp_path / "plain")

    def fail(*arguments):
        raise JobFailed("stopped while polishing")

    with monkeypatch.context() as patch, pytest.raises(JobFailed):
        patch.setattr(job, "polish", fail)
        train(world.small_config(POLISHED), small_corpus, tmp_path / "polished")
    monkeypatch.setattr(job.Trainer, "take_step", fail)
    after = train(world.small_config(POLISHED), small_corpus, tmp_path / "polished")

    assert after["loss"] == pytest.approx(before["loss"], abs=1e-6)
    assert after["prototype_kl"] < 0.7 * before["prototype_kl"]
    plain, polished = (world.weights(tmp_path / name) for name in ("plain", "polished"))
    assert all(torch.equal(plain[name], polished[name]) for name in plain if "head." not in name)
    assert read_metrics(tmp_path / "polished/metrics.jsonl")[-1]["polished"]


@pytest.mark.parametrize("kl, is_warned", [(2.17, True), (0.4, False)])
def test_a_polished_bank_that_is_no_better_than_chance_is_a_warning(
    kl, is_warned, tmp_path, monkeypatch
):
    warnings = []
    monkeypatch.setattr(log, "warning", warnings.append)
    line = {"step": 1, "tokens": 9, "evaluated_tokens": 9, "loss": 1.0, "polished": True}
    with Metrics(Run(tmp_path), world.small_config(), 0, ALONE) as metrics:
        metrics.record(line | {"prototype_kl": kl, "random_bank_kl": 2.06})
    assert len(warnings) == is_warned
