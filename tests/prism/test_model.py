import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import prism
from prism.model.folder import load_model
from prism.model.modeling import PrismForCausalLM
from tests.world import small_config
from training.finetune.backbones import model_config


def make(changes):
    torch.manual_seed(0)
    return PrismForCausalLM(model_config(small_config(changes), 101, 0)).eval()


@pytest.fixture(params=["llama", "gpt2"])
def model(request):
    model = make({"model.architecture": request.param})
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.5)
        model.head.mean.normal_()
    return model


def test_logits_and_loss_are_those_of_the_stock_model(model):
    stock = AutoModelForCausalLM.from_config(model.config.text_config).eval()
    stock.base_model.load_state_dict(model.backbone.state_dict())
    inputs = torch.randint(101, (3, 9))
    ours, theirs = model(inputs, labels=inputs), stock(inputs, labels=inputs)
    torch.testing.assert_close((ours.logits, ours.loss), (theirs.logits, theirs.loss))


def test_padding_on_either_side_changes_no_logit(model):
    alone = model(torch.tensor([[5, 6, 7]])).logits[0]
    inputs = torch.tensor([[0, 0, 5, 6, 7], [5, 6, 7, 0, 0]])
    logits = model(inputs, attention_mask=(inputs != 0).long()).logits
    torch.testing.assert_close(logits[0, 2:], alone, atol=1e-4, rtol=0)
    torch.testing.assert_close(logits[1, :3], alone, atol=1e-4, rtol=0)


def test_a_cached_padded_batch_generates_what_each_prompt_does_alone_and_uncached(model):
    prompts = [[5, 6, 7, 8], [9, 10]]
    inputs = torch.tensor([[5, 6, 7, 8], [0, 0, 9, 10]])
    fed = []
    model.backbone.register_forward_pre_hook(
        lambda _, args, kwargs: fed.append(kwargs["input_ids"].shape[1]), with_kwargs=True
    )
    batch = model.generate(
        inputs,
        attention_mask=(inputs != 0).long(),
        max_new_tokens=6,
        eos_token_id=None,
        pad_token_id=0,
    )
    assert fed == [4, 1, 1, 1, 1, 1]
    for tokens, generated in zip(prompts, batch, strict=True):
        for _ in range(6):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
        assert generated[4:].tolist() == tokens[-6:]


def test_a_saved_model_comes_back_whole_and_tied(model, tmp_path):
    model.save_pretrained(tmp_path)
    for loaded in (AutoModelForCausalLM.from_pretrained(tmp_path), load_model(tmp_path)):
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
        assert loaded.lm_head.weight is loaded.get_input_embeddings().weight
        assert loaded.fingerprint() == model.fingerprint()


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_the_dense_twin_starts_from_the_same_backbone(architecture):
    dense = make({"model.architecture": architecture, "model.dense": True})
    weights = make({"model.architecture": architecture}).state_dict()
    assert dense.head is None
    torch.testing.assert_close(
        dense.state_dict(), {k: v for k, v in weights.items() if not k.startswith("head.")}
    )


def test_a_missing_tensor_is_refused_rather_than_made_up(model, tmp_path):
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["head.prototypes"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(prism.PrismError, match=r"head\.prototypes"):
        load_model(tmp_path)


def test_loading_runs_no_code_from_the_folder(model, tmp_path):
    model.save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((tmp_path / "config.json").read_text())
    config["auto_map"] = config["text_config"]["auto_map"] = {"AutoModel": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert load_model(tmp_path).fingerprint() == model.fingerprint()
    assert not (tmp_path / "ran").exists()

    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(prism.PrismError, match="missing or damaged"):
        load_model(tmp_path)


def test_a_bare_import_teaches_transformers_the_model(facts_run):
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["deepspeed", "faiss", "datasets"]))
import prism
from transformers import AutoModelForCausalLM, AutoTokenizer
model = AutoModelForCausalLM.from_pretrained({str(facts_run / "model")!r})
tokenizer = AutoTokenizer.from_pretrained({str(facts_run / "model")!r})
lm = prism.load({str(facts_run)!r})
text = "The capital <|endoftext|> of"
assert tokenizer(text).input_ids == lm.tokenizer(text).input_ids == lm.tokenizer.encode(text)
print(type(model).__name__, len(lm.explain("The fox").tokens) > 0)
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert finished.stdout == "PrismForCausalLM True\n", finished.stderr
