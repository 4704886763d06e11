import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import prism
from prism.model.folder import load_model, save_model
from tests.promises.examples import EXAMPLES, QUESTION

STORED = EXAMPLES / "0.1.0"
RECORDED = json.loads((STORED / "run/run.json").read_text())["model_fingerprint"]


def new_model(**changes):
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 50}
    torch.manual_seed(0)
    backbone = LlamaConfig(num_attention_heads=2, **shape | changes)
    return prism.PrismForCausalLM(prism.PrismConfig(backbone, prototypes=8, active=2))


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_act": "gelu"},
        {"rms_norm_eps": 0.1},
        {"rope_parameters": {"rope_theta": 10.0, "rope_type": "default"}},
    ],
)
def test_the_same_weights_under_another_config_are_another_model(change, tmp_path):
    one, other = new_model(), new_model(**change)
    assert all(map(torch.equal, one.parameters(), other.parameters()))
    assert one.fingerprint() != other.fingerprint()
    save_model(one, tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    settings["text_config"] |= change
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert load_model(tmp_path).fingerprint() == other.fingerprint()


def test_a_fingerprint_ignores_precision_and_settings_that_change_no_prediction():
    expected = new_model().fingerprint()
    assert new_model().to(torch.bfloat16).fingerprint() == expected
    assert new_model(use_cache=False, attention_dropout=0.1).fingerprint() == expected
    changed = new_model()
    changed.head.prototypes.data[3, 5] += 0.1
    assert changed.fingerprint() != expected


def test_a_key_that_a_later_transformers_adds_changes_no_fingerprint(tmp_path, monkeypatch):
    model = new_model()
    expected, to_dict = model.fingerprint(), LlamaConfig.to_dict
    save_model(model, tmp_path / "first")
    monkeypatch.setattr(LlamaConfig, "to_dict", lambda config: to_dict(config) | {"new_key": 1})
    load_model(tmp_path / "first").save_pretrained(tmp_path / "again")
    assert load_model(tmp_path / "again").fingerprint() == expected
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "again").fingerprint() == expected


def test_a_model_of_format_1_keeps_its_fingerprint_until_it_changes(tmp_path):
    prism.export(STORED / "run", tmp_path / "exported")
    for folder in (STORED / "run/model", tmp_path / "exported"):
        assert AutoModelForCausalLM.from_pretrained(folder).fingerprint() == RECORDED
        lm = prism.load(folder)
        lm.model.to(torch.bfloat16)
        assert lm.model.fingerprint() == RECORDED
        assert lm.with_edits(STORED / "edit.json").generate("The fox", temperature=0)
        lm.model.config.text_config.hidden_act = "gelu"
        with pytest.raises(prism.PrismError, match="for another model"):
            lm.with_edits(STORED / "edit.json")


@pytest.mark.parametrize("name", ["head.prototypes", "head.metric", "head.mean", "lm_head.weight"])
def test_a_write_through_data_is_seen_as_by_a_model_loaded_afterwards(name, tmp_path):
    edit, lm = prism.Edit.load(STORED / "edit.json"), prism.load(STORED / "run")
    lm.model.edits = (edit,)
    before = lm.explain(*QUESTION)
    # The first few values stay as they were.
    tensor = lm.model.state_dict(keep_vars=True)[name]
    tensor.data[9:] = -tensor.data[9:].flip(0)
    folder = Path(shutil.copytree(STORED / "run/model", tmp_path / "model"))
    save_model(lm.model, folder)
    fresh = prism.load(folder)
    fresh.model.edits = (edit,)
    assert lm.explain(*QUESTION) == fresh.explain(*QUESTION) != before
