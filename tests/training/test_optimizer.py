"""Muon, the compiled step, the choice of a ZeRO stage, and the course of a whole training."""

import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from prism.compute.runtime import Runtime
from prism.data.corpus import Corpus
from tests import world
from training import load_config, train
from training.bank import polish
from training.data.order import DataOrder
from training.job import starting_model
from training.loop.engine import compile_step
from training.loop.optimizer import Optimizer, orthogonalised
from training.loop.planning import cheapest_stage
from training.loop.trainer import Trainer

ALONE = Runtime(torch.device("cpu"))
MUON = {"optimizer.muon": True, "hardware.precision": "fp32"}


def trainer_of(config, corpus):
    order = DataOrder.of(Corpus(corpus), config)
    return Trainer(starting_model(config, order, None, ALONE), config, order, ALONE)


@pytest.mark.parametrize("shape", [(8, 24), (24, 8), (1, 5)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values(shape):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    inner = left.mT @ orthogonalised(matrices) @ right.mT
    values = inner.diagonal(dim1=1, dim2=2)
    assert_close(inner, values.diag_embed(), atol=1e-4, rtol=0)
    assert values.min() > 0.65 and values.max() < 1.25
    assert not orthogonalised(torch.zeros(1, *shape)).any()


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_the_blocks_matrices_step_as_by_torchs_muon_and_the_rest_by_adamw(
    architecture, small_corpus
):
    config = world.small_config(MUON | {"model.architecture": architecture})
    model, settings = trainer_of(config, small_corpus).model, config.optimizer
    ours = Optimizer(model, settings, ALONE)
    names = [name for name, p in model.named_parameters() if ours.moments(p) == ("exp_avg",)]
    in_blocks = (
        name for name, p in model.named_parameters() if p.dim() == 2 and any(map(str.isdigit, name))
    )
    assert names == list(in_blocks)
    # GPT-2 stores its matrices the other way round.
    upright = torch.t if architecture == "gpt2" else torch.clone
    first = {name: upright(model.get_parameter(name).detach().clone()) for name in names}
    copies = {name: torch.nn.Parameter(one.clone()) for name, one in first.items()}
    theirs = torch.optim.Muon(
        copies.values(), 0.02, settings.muon_weight_decay, settings.muon_momentum
    )
    for group in ours.param_groups:
        group["lr"] = 0.02
    torch.manual_seed(0)
    for _ in range(3):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        for name, parameter in copies.items():
            parameter.grad = upright(model.get_parameter(name).grad.clone())
        ours.step()
        theirs.step()
    for name, parameter in copies.items():
        moved = parameter - first[name]
        # torch's works in bf16.
        assert (upright(model.get_parameter(name)) - parameter).norm() < 0.06 * moved.norm()


def test_the_compiled_step_learns_the_same_and_is_compiled_once(small_corpus):
    config = world.small_config(MUON | {"hardware.micro_batch_rows": 3, "head.stride": 4})
    plain, compiled = trainer_of(config, small_corpus), trainer_of(config, small_corpus)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    compile_step(compiled.model, backend=backend, fullgraph=True)
    for _ in range(5):
        ours, theirs = compiled.take_step(), plain.take_step()
        del ours["tokens_per_second"], theirs["tokens_per_second"]
        assert ours == pytest.approx(theirs, rel=1e-3)
    # All the blocks, the loss and the head.
    assert len(graphs) == 3


def test_the_stage_is_the_cheapest_that_fits_unless_the_user_names_one(tmp_path):
    needed = {"0": 90, "1": 60, "2": 40, "3": 20}
    config = load_config("prism-1.6b")
    assert config.hardware.zero == "auto"
    assert [cheapest_stage(config, needed, room) for room in (1000, 80, 65, 30, 1)] == [
        1,
        1,
        2,
        3,
        3,
    ]
    assert cheapest_stage(load_config("tiny", {"hardware.offload": "all"}), needed, 1000) == 3
    (tmp_path / "own.json").write_text('{"zero_optimization": {"stage": 2}}')
    own = load_config("tiny", {"hardware.deepspeed_json": tmp_path / "own.json"})
    assert cheapest_stage(own, needed, 1000) == 2


def test_polishing_resumes_to_the_same_bits(small_corpus, tmp_path, monkeypatch):
    changes = {"polish.tokens": 200, "polish.batch_tokens": 63, "checkpoint.every_steps": 3}
    config = world.small_config(changes)
    # So that each step draws a sample of the vocabulary.
    monkeypatch.setattr(polish, "SAMPLED_TOKENS", 100)
    loss, steps = polish._loss, []

    def dying(*arguments):
        steps.append(None)
        if len(steps) == 5:
            raise KeyboardInterrupt
        return loss(*arguments)

    monkeypatch.setattr(polish, "_loss", dying)
    with pytest.raises(KeyboardInterrupt):
        train(config, small_corpus, tmp_path / "killed")
    train(config, small_corpus, tmp_path / "killed")
    with_kill = len(steps)
    train(config, small_corpus, tmp_path / "unbroken")
    # It had saved after three steps.
    assert with_kill - 2 == len(steps) - with_kill
    assert world.largest_difference(tmp_path / "killed", tmp_path / "unbroken") == 0
    assert not (tmp_path / "killed" / polish.CHECKPOINTS).exists()


def test_tiny_follows_its_recorded_loss_curve(small_corpus):
    """Rounding differs by CPU, so each loss may be 1% off. A rate that is a fifth off fails."""
    recorded = json.loads(Path(__file__).with_name("tiny_losses.json").read_text())
    config = load_config("tiny", {"tokens": len(recorded) * 2048, "hardware.precision": "fp32"})
    trainer = trainer_of(config, small_corpus)
    assert [trainer.take_step()["train_loss"] for _ in recorded] == pytest.approx(
        recorded, rel=0.01
    )


@pytest.mark.parametrize("muon", [False, True])
def test_every_rate_in_the_backbone_is_its_multiple_of_the_one_rate(muon, small_corpus):
    ratios = {"optimizer.embedding_rate_ratio": 5, "optimizer.muon_rate_ratio": 3}
    config = world.small_config(ratios | {"optimizer.muon": muon, "model.architecture": "gpt2"})
    model = trainer_of(config, small_corpus).model
    groups = Optimizer(model, config.optimizer, ALONE).param_groups
    rates = {p: group["peak_lr"] for group in groups for p in group["params"]}
    for name, weight in model.backbone.named_parameters():
        in_block = weight.dim() == 2 and any(map(str.isdigit, name))
        ratio = (3 if muon else 1) if in_block else 5
        assert rates[weight] == pytest.approx(ratio * config.optimizer.learning_rate), name
