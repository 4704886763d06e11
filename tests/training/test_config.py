import re

import pytest
import torch

from prism import PrismError
from prism.compute.runtime import Runtime
from prism.head.losses import LossWeights, StepStatistics
from prism.model.modeling import PrismForCausalLM
from tests.world import ROOT
from training import load_config
from training.config.files import presets
from training.config.schema import Config
from training.config.settings import keys_of
from training.finetune.backbones import model_config
from training.loop.engine import Objective
from training.loop.planning import activation_bytes, plan
from training.loop.zero import deepspeed_settings


def from_text(folder, text, encoding="utf-8"):
    (folder / "c.yaml").write_bytes(text.encode(encoding))
    return load_config(folder / "c.yaml")


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("10B", 10**10),
        ("1_000_000", 10**6),
        ("1,000,000", 10**6),
        ("1.5m", 1_500_000),
        ("5e6", 5 * 10**6),
        ("'200k'", 200_000),
        ("010", 10),
    ],
)
def test_counts_are_read_as_people_write_them(written, meant, tmp_path):
    assert from_text(tmp_path, f"tokens: {written}").tokens == meant


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_config_as_people_save_it_is_the_same_config(encoding, tmp_path):
    text = "# café\r\nOptimizer:\r\n\tLearning-Rate:\xa03e-4\r\n"
    text += "\r\nhead:\r\ndata.text_field: no\r\n"
    config = from_text(tmp_path, text, encoding)
    assert (config.optimizer.learning_rate, config.data.text_field) == (0.0003, "no")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "seed: 1\nmodel:\n  widht: 8",
            'line 3: unknown key "model.widht". Did you mean "model.width"',
        ),
        ("learning_rate: 1", 'Did you mean "optimizer.learning_rate"'),
        ("seed: 1\nseed: 2", 'line 2: "seed" is set twice'),
        ("tokens: lots", "line 1: tokens is 'lots', but should be a number"),
        ("tokens: 1.5", "line 1: tokens"),
        ("tokens: 5.000", "thousands or a decimal"),
        ("optimizer:\n  learning_rate: 0,001", "line 2.*should be a number"),
        ("optimizer:\n  learning_rate: .nan", "should be a number"),
        ("model: big", "is a section"),
        ("model:\n  width: 30", "multiple of 8"),
        ("head:\n  active: 5000", "below prototypes"),
        ("a: [1\nb: 2", "line 2"),
        ("a: &a\n  b: *a", "only sections"),
        ("", "should hold lines"),
        ("seed: !!python/object/apply:os.getpid []", "seed"),
    ],
)
def test_a_bad_config_is_refused_at_its_line(text, message, tmp_path):
    with pytest.raises(PrismError, match=f"c.yaml.*{message}"):
        from_text(tmp_path, text)


def test_the_tiny_preset_is_the_defaults_but_for_its_optimizer():
    tiny, defaults = load_config("tiny"), Config()
    assert tiny.optimizer.muon and not defaults.optimizer.muon
    assert tiny.model_copy(update={"optimizer": defaults.optimizer}) == defaults


def test_every_key_is_documented():
    documented = re.findall(r"`([\w.]+)`", (ROOT / "docs/configuration.md").read_text())
    assert set(keys_of(Config)) - set(documented) == set()


def gpt2(width, layers):
    return (50257 + 1024) * width + layers * (12 * width**2 + 13 * width) + 2 * width


def llama(vocabulary, width, inner, layers):
    return vocabulary * width + layers * (4 * width**2 + 3 * width * inner + 2 * width) + width


SIZES = {
    "tiny": (llama(4096, 128, 352, 3), 4096 * 128),
    "small": (llama(16384, 512, 1376, 8), 2048 * 512),
    "prism-130m": (gpt2(768, 12), 8192 * 768),
    "prism-360m": (gpt2(1024, 24), 8192 * 1024),
    "prism-800m": (gpt2(1280, 36), 16384 * 1280),
    "prism-1.6b": (1_557_611_200, 26_214_400),
}


@pytest.mark.parametrize("preset", presets())
def test_each_preset_and_its_dense_twin_have_the_parameters_of_their_shape(preset):
    backbone, bank = SIZES[preset]
    planned = plan(load_config(preset))
    assert (planned["backbone_parameters"], planned["bank_parameters"]) == (backbone, bank)
    assert planned["parameters"] == backbone + bank
    assert plan(load_config(preset, {"model.dense": True}))["parameters"] == backbone
    assert preset == "tiny" or bank < 0.05 * (backbone + bank)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_planned_activations_are_what_autograd_keeps(architecture):
    hardware = {"hardware.precision": "fp32", "hardware.compile": False}
    config = load_config("tiny", {"model.architecture": architecture} | hardware)
    shape = model_config(config, 4096, 0)
    model, kept = PrismForCausalLM(shape), {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    tokens = torch.randint(4096, (8, 128))
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        objective = Objective(model, LossWeights(r1=1, r2=1, residual=1))
        objective(tokens, tokens, StepStatistics(1024, 1, Runtime(torch.device("cpu"))))
    for parameter in model.parameters():
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    assert activation_bytes(config, shape, 8) == pytest.approx(sum(kept.values()), rel=0.1)


def test_a_users_deepspeed_json_is_laid_over_ours_but_cannot_change_the_training(tmp_path):
    path = tmp_path / "ds.json"
    config = load_config("tiny", {"hardware.deepspeed_json": str(path), "hardware.zero": 2})
    path.write_text(
        '{"train_batch_size": "auto", "zero_optimization": {"stage": 2, "overlap_comm": true}}'
    )
    assert deepspeed_settings(config, (1, 8), False)["zero_optimization"]["overlap_comm"] is True
    for text, setting in {
        '{"zero_optimization": {"stage": 3}}': "hardware.zero",
        '{"train_batch_size": 4}': "optimizer.batch_rows",
        '{"optimizer": {"type": "Lion"}}': "optimizer section",
        '{"fp16": {"enabled": true}}': "hardware.precision",
        '{"a":\n}': "line 2",
    }.items():
        path.write_text(text)
        with pytest.raises(PrismError, match=setting):
            deepspeed_settings(config, (1, 8), False)


def test_a_value_that_is_missing_or_no_number_is_not_passed_over(prism_command, tmp_path):
    (tmp_path / "c.yaml").write_text("optimizer:\n  learning_rate:\n")
    assert "line 2" in prism_command("train", tmp_path / "c.yaml", "--dry-run").err
    (tmp_path / "ds.json").write_text('{"steps_per_print": NaN}')
    config = load_config(
        "tiny", {"hardware.deepspeed_json": str(tmp_path / "ds.json"), "hardware.zero": 2}
    )
    with pytest.raises(PrismError, match="holds NaN"):
        deepspeed_settings(config, (1, 1), False)


@pytest.mark.parametrize(
    ("written", "meant"), [("body", "body"), ("[body]", "body"), ("[2, a.b]", ["2", "a.b"])]
)
def test_the_text_may_be_one_field_or_several(written, meant, tmp_path):
    config = from_text(tmp_path, f"data:\n  text_field: {written}")
    assert config.model_dump()["data"]["text_field"] == meant
