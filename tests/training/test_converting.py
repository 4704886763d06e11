import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import prism
from attribution import Attributor, build_index
from prism.data.corpus import Corpus
from prism.data.tokenizer import Tokenizer
from prism.errors import PrismError
from prism.inference.query import encode_query
from prism.run import Run
from tests import world
from training import convert, evaluate, train

SHAPE = {
    "vocab_size": 320,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 48,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
GATED = {"intermediate_size": 64, "num_key_value_heads": 1}
QUICK = {"seed": world.SEED, "head.prototypes": 64, "polish.batch_tokens": 128, "polish.passes": 6}


def save_source(folder, corpus, family, **settings):
    torch.manual_seed(world.SEED)
    config = AutoConfig.for_model(family, **SHAPE | settings, initializer_range=0.2)
    model = AutoModelForCausalLM.from_config(config).eval()
    if getattr(model.get_output_embeddings(), "bias", None) is not None:
        model.get_output_embeddings().bias.data.normal_()
    model.save_pretrained(folder)
    Corpus(corpus).tokenizer.save(folder)
    return model


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {}),
        ("llama", GATED | {"tie_word_embeddings": False}),
        ("gpt_neox", {"intermediate_size": 64}),
        ("qwen2", GATED | {"tie_word_embeddings": True}),
        ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 32}),
    ],
)
def test_a_converted_model_keeps_its_logits_and_gains_a_useful_bank(
    small_corpus, tmp_path, family, settings
):
    source = save_source(tmp_path / "source", small_corpus, family, **settings)
    result = convert(tmp_path / "source", small_corpus, tmp_path / "run", changes=QUICK)
    inputs = torch.randint(1, 300, (2, 20))
    for model in (
        prism.load(tmp_path / "run").model,
        AutoModelForCausalLM.from_pretrained(tmp_path / "run/model"),
    ):
        torch.testing.assert_close(model(inputs).logits, source(inputs).logits, atol=1e-5, rtol=0)
    greedy = {"max_new_tokens": 5, "attention_mask": torch.ones_like(inputs)}
    assert torch.equal(model.generate(inputs, **greedy), source.generate(inputs, **greedy))
    assert result["prototype_kl"] < result["random_bank_kl"] < result["baseline_kl"]


def test_a_model_that_is_not_causal_is_refused_by_name(small_corpus, tmp_path):
    save_source(tmp_path / "source", small_corpus, "bert", intermediate_size=64)
    with pytest.raises(PrismError, match="BertLMHeadModel"):
        convert(tmp_path / "source", small_corpus, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_code_that_a_model_names_is_not_run(small_corpus, tmp_path):
    (tmp_path / "ours.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "ours", "auto_map": {"AutoConfig": "ours.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(PrismError, match="cannot be loaded"):
        convert(tmp_path, small_corpus, tmp_path / "run")
    assert not (tmp_path / "ran").exists()


def test_every_command_works_on_a_converted_run_and_its_text_is_only_evidence(
    prism_command, small_corpus, tmp_path
):
    save_source(tmp_path / "source", small_corpus, "gpt2")
    run, child = tmp_path / "run", tmp_path / "child"
    for name, seed in (("old", 1), ("new", 2)):
        lines = map(json.dumps, world.stories(30, seed))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    converting = ["convert", tmp_path / "source", "--data", tmp_path / "old.jsonl", "--out", run]
    converting += ["--seed", world.SEED]
    converted = prism_command(*converting, "--json").json
    assert converted["prototypes"] == converted["tokens"] // 16
    assert prism_command(*converting, "--json").json == converted
    assert "holds another run" in prism_command(*converting, "--seed", world.SEED + 1).error

    indexed = prism_command("index", run, "--json").json
    assert (indexed["tokens"], indexed["trained_tokens"]) == (converted["tokens"], 0)
    query = ["--prompt", "The", "--completion", " fox", "--json"]
    found = prism_command("attribute", run, *query).json
    assert found["evidence"]
    assert not found["sources"]
    assert prism_command("explain", run, *query).json["tokens"]
    assert prism_command("generate", run, "--prompt", "The", "--json").json["samples"]
    assert "had its bank fitted" in prism_command("evaluate", run, "--data", converting[3]).out

    training = ["train", run, "--data", tmp_path / "new.jsonl", "--out", child, "--tokens", "8k"]
    planned = prism_command(*training, "--dry-run", "--json").json
    trained = prism_command(*training, "--set", "optimizer.learning_rate=3e-3", "--json").json
    assert trained["parameters"] == planned["parameters"]
    assert trained["loss"] < converted["loss"] - 1
    prism_command("index", child)
    sources = prism_command("attribute", child, *query).json["sources"]
    assert {source["origin"] for source in sources} == {"new.jsonl"}


def test_a_converted_dense_run_keeps_its_record_of_training(small_corpus, tmp_path):
    dense, run = tmp_path / "dense", tmp_path / "run"
    train(world.small_config({"model.dense": True}), small_corpus, dense)
    convert(dense, small_corpus, run, changes=QUICK)
    assert evaluate(run, against=dense)["difference"]["loss"] == pytest.approx(0, abs=1e-6)
    assert build_index(run)["trained_tokens"] == Run(dense).exposures()[0].positions().size
    assert Attributor.open(run).attribute("The fox ran from", " the").sources
    with pytest.raises(PrismError, match="has a bank already"):
        convert(run, small_corpus, tmp_path / "again")


def test_a_model_that_expects_a_start_token_gets_it_once(small_corpus, tmp_path):
    from tokenizers.processors import TemplateProcessing

    save_source(tmp_path / "source", small_corpus, "llama", **GATED)
    backend = Corpus(small_corpus).tokenizer.backend
    backend.add_special_tokens(["<s>"])
    start = backend.token_to_id("<s>")
    backend.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", start)])
    Tokenizer(backend.to_str(), "<|endoftext|>").save(tmp_path / "source")
    convert(tmp_path / "source", world.stories(20), tmp_path / "run", changes=QUICK)
    lm = prism.load(tmp_path / "run")
    query = encode_query(lm.model, lm.corpus_tokenizer, "The fox", " ran")
    assert query.tokens[: query.start].tolist() == lm.tokenizer("The fox").input_ids
    assert lm.tokenizer("The fox").input_ids.count(start) == 1
    assert lm.tokenizer.eos_token_id == 0


def test_a_thorough_budget_yields_to_the_users_settings_and_keeps_the_logits(
    small_corpus, tmp_path, prism_command
):
    source = save_source(tmp_path / "source", small_corpus, "gpt2")
    command = ("convert", tmp_path / "source", "--data", small_corpus, "--out", tmp_path / "run")
    assert prism_command(*command, "--budget", "thorough", "--tokens", 2000).status == 0
    config = Run(tmp_path / "run").finished_manifest()["config"]
    assert (config["head"]["prototypes"], config["head"]["active"]) == (2000 // 16, 32)
    assert (config["polish"]["tokens"], config["polish"]["token_prototype_share"]) == (2000, 0.85)
    inputs, model = torch.randint(1, 300, (2, 20)), prism.load(tmp_path / "run").model
    torch.testing.assert_close(model(inputs).logits, source(inputs).logits, atol=1e-5, rtol=0)
    with pytest.raises(PrismError, match=r"'slow'\. Give quick or thorough"):
        convert(tmp_path / "source", small_corpus, tmp_path / "other", budget="slow")
