import pytest
import torch
import torch.nn.functional as F

from prism.errors import JobFailed
from tests import world
from training import job, train
from training import polish as divergence
from training.metrics import read_metrics
from training.polish import Divergence, StateCache

LONGER = {"tokens": 20_000, "optimizer.epsilon": 1e-8, "log.every_steps": 100}
POLISHED = LONGER | {"polish.tokens": 4000, "polish.passes": 20, "polish.batch_tokens": 256}


def kl_gradients(repeats):
    torch.manual_seed(0)
    output, bias, states = torch.randn(600, 8) / 2, torch.randn(600), torch.randn(300, 8)
    reduced = (states + torch.randn(300, 8) / 3).requires_grad_()
    full, ours = ((x @ output.T + bias).log_softmax(-1) for x in (states, reduced))
    targets = full.exp().multinomial(1)[:, 0]
    sampled = Divergence(output, bias, states, bf16=False, seed=0)
    total = sum(sampled.surrogate(states, reduced, targets) for _ in range(repeats)) / repeats
    kl = F.kl_div(ours, full, log_target=True, reduction="batchmean")
    return [torch.autograd.grad(loss, reduced)[0] for loss in (total, kl)]


def test_the_surrogate_has_the_gradient_of_the_kl():
    torch.testing.assert_close(*kl_gradients(1), atol=1e-7, rtol=1e-4)


def test_a_sampled_vocabulary_has_that_gradient_on_average(monkeypatch):
    monkeypatch.setattr(divergence, "SAMPLED_TOKENS", 200)
    found, expected = kl_gradients(50)
    assert 0 < (found - expected).norm() / expected.norm() < 0.2


def test_the_cache_keeps_small_differences_beside_a_large_mean(tmp_path):
    states, targets = torch.randn(500, 8) + 5000, torch.arange(500) + 70_000
    with (tmp_path / "states").open("w+b") as file:
        cache = StateCache(file, 8, torch.device("cpu"))
        for part in zip(states.split(200), targets.split(200), strict=True):
            cache.add(*part)
        found, tokens = cache.read(torch.tensor([499, 3]).numpy())
    torch.testing.assert_close(found, (states - states.mean(0))[[499, 3]], atol=5e-3, rtol=0)
    assert tokens.tolist() == [70_499, 70_003]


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
