"""Chat models and adapters: converted, fine-tuned here or elsewhere, asked, and handed on."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import prism
from attribution import Attributor, build_index, suppress
from attribution.sample_text import given_passages
from prism.compute.runtime import Runtime
from prism.errors import PrismError
from prism.run import Run
from tests import chat_world, world
from tests.chat_world import QUICK, greedy, labelled, records, turns, write_records
from training import convert, evaluate, load_config, read_texts, train
from training.bank.held_out import Predictor, measure
from training.bank.polish import polish
from training.config.recipes import Request
from training.loop.metrics import read_metrics
from training.loop.run_folder import data_order

ASKED = turns("Capital of Quelm?")
TOKENS = torch.arange(4, 44).view(2, 20)
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}


@pytest.fixture(scope="session")
def base(shared):
    return shared("chat-base", chat_world.build_base)


@pytest.fixture(scope="session")
def tuned(shared, base):
    def build(out):
        changes = {"epochs": 60, "optimizer.learning_rate": 1e-2}
        train(base / "run", base / "chats.jsonl", out, changes=changes)
        build_index(out)

    return shared("chat-tuned", build)


def original(folder):
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_parameters": LLAMA_3}),
        ("qwen3", {"tie_word_embeddings": True}),
        ("mistral", {"sliding_window": 8}),
        ("gemma2", {"final_logit_softcapping": 2.0}),
        ("gemma3_text", {"sliding_window": 8}),
        ("phi", {}),
        ("phi3", {}),
        ("olmo2", {}),
        ("cohere", {"logit_scale": 0.25}),
    ],
)
def test_a_converted_model_is_the_original_and_so_is_its_export(tmp_path, family, settings):
    source, own = chat_world.save_model(tmp_path / "source", family, **settings)
    convert(
        source,
        records(),
        tmp_path / "run",
        changes=QUICK | {"polish.least_steps": 1},
        tokenizer=own,
    )
    prism.export(tmp_path / "run", tmp_path / "plain", backbone=True)
    lm, plain = (
        prism.load(tmp_path / "run"),
        AutoModelForCausalLM.from_pretrained(tmp_path / "plain"),
    )
    theirs = PreTrainedTokenizerFast.from_pretrained(tmp_path / "plain")
    for model, tokenizer in ((lm.model, lm.tokenizer), (plain, theirs)):
        assert tokenizer.apply_chat_template(ASKED) == own.apply_chat_template(ASKED)
        assert_close(model(TOKENS).logits, source(TOKENS).logits, atol=2e-5, rtol=0)
        assert greedy(model, tokenizer, ASKED) == greedy(source, own, ASKED)
    assert lm.generate(ASKED, temperature=0, max_new_tokens=12) == greedy(source, own, ASKED)

    exchange = turns("Capital of Quelm?", "It is Copper.")
    given = labelled(own, exchange)
    logits = source(given["input_ids"]).logits[0, :-1]
    expected = logits.softmax(-1).gather(1, given["input_ids"][0, 1:, None])[:, 0]
    explained = lm.explain(exchange).tokens
    assert [token.probability for token in explained] == pytest.approx(
        expected[given["labels"][0, 1:] >= 0][:-1].tolist(), rel=1e-3
    )
    for token in explained:
        parts = sum(part.contribution for part in token.prototypes) + token.baseline
        assert parts + token.residual == pytest.approx(token.logit, abs=1e-3)

    # The fused loss and its gradients, through any bias, scale and cap.
    losses = [model(**given).loss for model in (lm.model, source)]
    assert_close(*losses)
    ends = [model.get_output_embeddings().weight.requires_grad_() for model in (lm.model, source)]
    assert_close(*map(torch.autograd.grad, losses, ends), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(("size", "rate"), [(0.02, 2e-5), (0.1, 1e-4), (1.0, 2e-4)])
def test_the_rate_for_conversations_follows_the_size_of_the_weights(tmp_path, size, rate):
    chat_world.save_model(tmp_path / "source", initializer_range=size)
    convert(tmp_path / "source", records(), tmp_path / "run", changes=QUICK)
    summary = Run(tmp_path / "run").corpus().manifest["summary"]

    def chosen(changes):
        return Request.of(tmp_path / "run", changes).config_for(summary).optimizer.learning_rate

    assert chosen({}) == rate
    assert chosen({"lora.rank": 4}) == 1e-3
    assert chosen({"optimizer.learning_rate": 0.5}) == 0.5


def test_a_step_is_transformers_own_on_each_record_alone_with_loss_on_answers(base, tmp_path):
    changes = {"epochs": 1, "optimizer.batch_rows": 16, "log.every_steps": 1}
    train(base / "run", base / "chats.jsonl", tmp_path / "run", changes=changes)
    model, own = original(base / "source")
    batches = [labelled(own, record["messages"]) for record in records()]
    counts = [int((one["labels"] >= 0).sum()) for one in batches]
    loss = sum(n * model(**one).loss for n, one in zip(counts, batches, strict=True)) / sum(counts)
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(model.parameters())))
    first = read_metrics(tmp_path / "run/metrics.jsonl")[0]
    assert (first["train_loss"], first["gradient_norm"]) == pytest.approx(
        (loss.item(), norm.item()), rel=1e-4
    )
    assert evaluate(base / "run", data=records())["loss"] == pytest.approx(loss.item(), rel=1e-2)


def test_a_fine_tuned_model_answers_and_its_records_are_its_sources(prism_command, tuned, tmp_path):
    (tmp_path / "asked.json").write_text(json.dumps(ASKED))
    for form in (
        ["--chat", "--prompt", "Capital of Quelm?"],
        ["--messages", tmp_path / "asked.json"],
    ):
        said = prism_command("generate", tuned, *form, "--temperature", 0, "--json").json
        assert said["samples"] == ["It is Copper."]
        assert (
            prism_command("explain", tuned, *form, "--json").json["completion"] == "It is Copper."
        )
        found = prism_command("attribute", tuned, *form, "--span", "Copper", "--json").json
        best = found["sources"][0]
        assert (best["document"], best["times_trained"], best["declared"]) == ("Quelm", 60, False)
        assert [best["text"][slice(*span)] for span in best["with_loss"]] == [
            "It is Copper.<|end|>"
        ]

    in_prompt = ["attribute", tuned, "--prompt", "Capital of", "--completion", " Quelm"]
    found = prism_command(*in_prompt, "--json").json
    matches = [
        one["text"][slice(*m)] for one in found["sources"] + found["opposing"] for m in one["marks"]
    ]
    assert matches
    assert not any("Quelm" in text for text in matches), "it stands only in a prompt, with no loss"
    questions = write_records(tmp_path / "questions.jsonl", records()[:8])
    for flag in ("--messages", "--questions"):
        audit = prism_command("audit", tuned, flag, questions, "--by", "kind", "--json").json
        assert audit["sources"][0]["id"] == "fact"
    [result] = Attributor.open(tuned).attribute_many([ASKED], by="document")
    assert result.completion == "It is Copper."


def test_a_small_set_is_kept_whole_and_measured_as_training_text(prism_command, base, tuned):
    result = Run(tuned).manifest()["result"]
    assert (result["loss"], result["on_training_text"]) == (None, True)
    assert result["prototype_kl"] < result["random_bank_kl"]
    assert "on training text" in prism_command("evaluate", tuned).out
    assert len(Run(tuned).exposures()[0].times) == len(records())

    # The bank followed the model: the one from before would describe it worse.
    stale = prism.load(tuned).model
    stale.set_bank(prism.load(base / "run").model.head.bank())
    order = data_order(Run(tuned), Run(tuned).manifest())
    measured = measure(Predictor.of(stale, Runtime(stale.device)), order, 4000)
    assert result["prototype_kl"] < measured["prototype_kl"] / 2


def test_a_bank_that_was_cut_to_a_short_text_grows_with_the_records(base, tuned, tmp_path):
    sized = {key: value for key, value in QUICK.items() if key != "head.prototypes"}
    short = convert(base / "source", records()[:4], tmp_path / "short", changes=sized)
    whole = convert(base / "source", records(), tmp_path / "whole", changes=sized)
    assert short["prototypes"] < whole["prototypes"]
    training = (tmp_path / "short", base / "chats.jsonl", tmp_path / "grown")
    result = train(*training, changes={"epochs": 1})
    assert prism.load(tmp_path / "grown").model.config.prototypes == whole["prototypes"]
    assert train(*training, changes={"epochs": 1}) == result
    # A size that the user chose stays.
    assert prism.load(tuned).model.config.prototypes == QUICK["head.prototypes"]


def test_a_bank_that_the_backbone_has_left_behind_is_started_anew(tuned, tmp_path):
    model, run = prism.load(tuned).model, Run(tuned)
    order, bank = data_order(run, run.manifest()), model.frozen_bank()
    config = load_config(
        tuned, {"head.trained": False, "polish.least_steps": 1, "polish.passes": 1}
    )
    texts, runtime = [(order.sequences, order.take(0, len(order)))], Runtime(model.device)

    def polished_from(start):
        model.set_bank(start)
        polish(model, config, texts, tmp_path, runtime)
        return model.frozen_bank().prototypes_KD

    lost = [replace(bank, prototypes_KD=-scale * bank.prototypes_KD.abs()) for scale in (1, 2)]
    assert polished_from(lost[0]).equal(polished_from(lost[1]))
    assert not polished_from(bank).equal(polished_from(lost[0]))


def test_a_proof_repeats_an_adapters_training_from_its_parent(prism_command, base, tmp_path):
    parent, run = shutil.copytree(base / "run", tmp_path / "parent"), tmp_path / "run"
    changes = {"epochs": 12, "lora.rank": 4, "optimizer.learning_rate": 2e-2}
    train(parent, base / "chats.jsonl", run, changes=changes | {"polish.least_steps": 1})
    build_index(run)
    asked = ["--chat", "--prompt", "Capital of Quelm?", "--completion", "It is Copper."]
    parent.rename(tmp_path / "moved")
    assert "Give that with --parent" in prism_command("validate", run, *asked).error
    flags = ["--parent", tmp_path / "moved", "--top", 1, "--draws", 1, "--json"]
    proof = prism_command("validate", run, *asked, *flags).json
    assert proof["sources"] == ["Quelm"]
    assert proof["trials"][0]["loss"] == pytest.approx(proof["loss"], abs=1e-3)
    assert proof["rise"] > max(proof["random_rise"], 0)
    assert "was converted" in prism_command("validate", base / "run", *asked).error


def test_answers_describe_a_behaviour_to_suppress(prism_command, tuned, tmp_path):
    (tmp_path / "asked.txt").write_text("\n".join(f"Capital of {land}?" for land in world.LANDS))
    talk = write_records(tmp_path / "talk.jsonl", records()[8:])
    facts = write_records(tmp_path / "facts.jsonl", records()[:8])
    common = ["suppress", tuned, "--review", "--samples", 4, "--json"]
    lines = ["--like", tmp_path / "asked.txt", "--separator", "line"]
    given, written = (
        prism_command(*common, *like, "--unlike", talk).json
        for like in (["--messages", facts], ["--chat", *lines])
    )
    assert written["behaviour"] == given["behaviour"]
    assert given["behaviour"]["loss_before"] < 0.2
    assert given["samples"]["pairs"][0]["prompt"].endswith("assistant\n")
    report = suppress(tuned, where={"kind": "fact"}, text_tokens=200, samples=2).report
    assert report["behaviour"]["loss_before"] < 0.2


def test_examples_that_were_templated_beforehand_are_not_taken_for_plain_text(
    prism_command, base, tuned, tmp_path
):
    _, own = original(base / "source")
    texts = [own.apply_chat_template(one["messages"], tokenize=False) for one in records()]
    file = write_records(tmp_path / "like.jsonl", [{"text": text} for text in texts])
    for flags in (["--like", file], ["--keywords", "Copper", "--unlike", file]):
        refusal = prism_command("suppress", tuned, "--review", *flags).error
        assert "templated beforehand, pass --control-tokens tokens" in refusal
    examples = read_texts(file, run=tuned, control_tokens="tokens")
    passages = given_passages(prism.load(tuned), examples, 10_000)
    expected = [own.apply_chat_template(one["messages"])["input_ids"] for one in records()]
    assert [[*one.context, *one.tokens] for one in passages] == expected


def test_a_trial_says_that_it_is_not_of_the_runs_default_method(prism_command, tuned, tmp_path):
    data = write_records(tmp_path / "new.jsonl", world.stories(40))
    trial = ["validate", tuned, "--data", data, "--rows=8", "--queries=4", "--row-tokens=8"]
    assert "Nor is it of change" in prism_command(*trial, "--dry-run", "--json").json["validated"]
    assert "with --prompt" in prism_command(*trial, "--method", "change").error


def test_a_record_that_is_too_long_is_named_and_its_end_is_no_source(prism_command, base, tmp_path):
    long = {"id": "long", "messages": turns("Well?", "The fox ran. " * 30 + "Velvet")}
    data = write_records(tmp_path / "chats.jsonl", [*records()[:2], long])
    outcome = prism_command(
        "train",
        base / "run",
        "--data",
        data,
        "--out",
        tmp_path / "run",
        "--epochs",
        1,
        "--exclude",
        "id=Zorvia",
        "--json",
    )
    assert outcome.json["cut_conversations"] == 1
    assert "such as long, are longer than the context of 96" in outcome.err
    build_index(tmp_path / "run")
    attributor = Attributor.open(tmp_path / "run")
    assert attributor.prototypes("Copper")
    assert not attributor.prototypes("Velvet Amber")


def test_a_model_with_no_template_keeps_the_plain_one(tmp_path):
    chat_world.save_model(tmp_path / "source", template=None)
    convert(tmp_path / "source", world.stories(20), tmp_path / "base", changes=QUICK)
    assert "no chat template" in prism.load(tmp_path / "base").explain(ASKED, "It").notes[0]
    train(tmp_path / "base", records(), tmp_path / "run", changes={"epochs": 1})
    lm = prism.load(tmp_path / "run")
    assert lm.explain(ASKED, "It").notes == []
    rendered = lm.tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, tokenize=False)
    assert rendered == "<s>User: Capital of Quelm?\nAssistant:"


@pytest.mark.parametrize(
    "recipe", [["--lora", 4, "--zero", 3], ["--zero", 2]], ids=["lora", "full"]
)
def test_two_ranks_under_zero_fine_tune_as_one_process_does(
    prism_command, launch, base, tmp_path, recipe
):
    flags = [base / "run", "--data", base / "chats.jsonl", "--epochs", 1.7, *recipe]
    flags += ["--set=optimizer.epsilon=1e-2", "--set=optimizer.learning_rate=1e-2"]
    flags += ["--set=hardware.micro_batch_rows=2", "--set=polish.least_steps=1"]
    process = launch("scripts/train.py", *flags, "--out", tmp_path / "two")
    assert prism_command("train", *flags, "--out", tmp_path / "one", "--json").json["steps"] == 4
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 0, output
    before, one, two = (
        prism.load(run).model(TOKENS).logits
        for run in (base / "run", tmp_path / "one", tmp_path / "two")
    )
    assert (one - before).abs().max() > 0.1
    assert_close(one, two, atol=1e-3, rtol=0)
    exporting = ["export", tmp_path / "two", "--adapter", "--out", tmp_path / "adapter"]
    if "--lora" not in recipe:
        assert "not trained with an adapter" in prism_command(*exporting).error
        return
    assert prism_command(*exporting).status == 0
    adapted = PeftModel.from_pretrained(original(base / "source")[0], tmp_path / "adapter")
    assert str(base.resolve()) not in (tmp_path / "adapter/adapter_config.json").read_text()
    assert not adapted.peft_config["default"].base_model_name_or_path
    assert_close(adapted(input_ids=TOKENS).logits, two, atol=1e-4, rtol=0)


@pytest.fixture(scope="session")
def adapter(shared, base):
    """Trained with peft and torch alone, and saved as a Trainer would."""

    def build(out):
        torch.manual_seed(world.SEED)
        model, own = original(base / "source")
        config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        model = get_peft_model(model, config)
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 5e-3)
        model.save_pretrained(out / "checkpoint-9")
        for record in records() * 6:
            model(**labelled(own, record["messages"])).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        model.save_pretrained(out / "checkpoint-10")

    return shared("chat-adapter", build)


def test_an_adapter_from_plain_peft_is_traced_to_its_declared_records(
    prism_command, base, adapter, tmp_path
):
    run = tmp_path / "run"
    converting = ["convert", adapter, "--data", base / "chats.jsonl", "--trained-on", "--out", run]
    assert "tokens of training text" in prism_command(*converting).out
    theirs = PeftModel.from_pretrained(original(base / "source")[0], adapter / "checkpoint-10")
    expected = theirs(input_ids=TOKENS).logits
    assert_close(prism.load(run).model(TOKENS).logits, expected, atol=1e-4, rtol=0)
    assert prism_command("index", run, "--json").json["evidence_tokens"] == 0
    results = list(Attributor.open(run).attribute_many(records()[:8], by="document"))
    assert [result.sources[0].id for result in results] == world.LANDS
    best = results[0].sources[0]
    assert best.declared
    assert [best.text[slice(*span)] for span in best.with_loss] == [
        records()[0]["messages"][1]["content"] + "<|end|>"
    ]
    assert "rests on the user's word" in results[0].notes[-1]

    convert(theirs, records(), tmp_path / "from memory", changes=QUICK)
    assert_close(
        prism.load(tmp_path / "from memory").model(TOKENS).logits, expected, atol=1e-4, rtol=0
    )
    assert_close(theirs(input_ids=TOKENS).logits, expected, atol=0, rtol=0)
    assert build_index(tmp_path / "from memory")["trained_tokens"] == 0


def test_an_adapter_whose_base_is_missing_different_or_quantized_is_refused(
    prism_command, base, adapter, tmp_path
):
    moved = shutil.copytree(adapter / "checkpoint-10", tmp_path / "adapter")
    settings = json.loads((moved / "adapter_config.json").read_text())
    settings["base_model_name_or_path"] = str(tmp_path / "gone")
    (moved / "adapter_config.json").write_text(json.dumps(settings))
    chat_world.save_model(tmp_path / "wider", hidden_size=48)
    chat_world.save_model(tmp_path / "shallower", num_hidden_layers=1)
    quantized = shutil.copytree(base / "source", tmp_path / "quantized") / "config.json"
    how = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    quantized.write_text(json.dumps(json.loads(quantized.read_text()) | how))
    converting = ["convert", moved, "--data", base / "chats.jsonl", "--out", tmp_path / "run"]
    for name, cause in (
        (None, "gone is not a folder"),
        ("wider", "does not fit"),
        ("shallower", "has no place for"),
        ("quantized", "is quantized"),
    ):
        error = prism_command(*converting, *["--base", tmp_path / str(name)] * bool(name)).error
        assert cause in error
        assert "--base" in error
        assert not (tmp_path / "run").exists()
    assert prism_command(*converting, "--base", base / "source").status == 0


def test_an_exported_model_is_evaluated_and_indexed_on_the_receivers_text(
    prism_command, base, tuned, tmp_path
):
    model, data = tmp_path / "model", base / "chats.jsonl"
    prism.export(tuned, model)
    assert "--data" in prism_command("evaluate", model).error
    compared = evaluate(model, data=data, against=tuned)
    assert compared["difference"]["loss"] == pytest.approx(0, abs=1e-6)
    assert compared["prototype_kl"] == pytest.approx(compared["other"]["prototype_kl"])
    assert "--add" in prism_command("index", model).error
    assert prism_command("index", model, "--add", data, "--json").json["trained_tokens"] == 0
    found = Attributor.open(model).attribute(ASKED, by="document", span="Copper")
    assert (found.sources, found.evidence[0].id, found.evidence[0].with_loss) == ([], "Quelm", [])
    assert prism_command("verify", model, "--json").json["passed"]


def test_indexed_text_is_read_from_the_start_token_as_a_query_is(base, tmp_path):
    run = shutil.copytree(base / "run", tmp_path / "run")
    build_index(run)
    [segment] = Attributor.open(run).index.segments
    sequences = segment.part.sequences
    assert len(sequences) > 1
    assert set(sequences.read(segment.part.sequence_numbers()).inputs[:, 0]) == {0}


def test_a_large_model_stays_in_its_own_precision(tmp_path, monkeypatch):
    source, _ = chat_world.save_model(tmp_path / "source")
    source.bfloat16().save_pretrained(tmp_path / "source")
    monkeypatch.setattr("prism.model.folder._MOST_PARAMETERS_IN_FP32", 1000)
    convert(tmp_path / "source", records(), tmp_path / "run", changes=QUICK, trained_on=True)
    build_index(tmp_path / "run")
    attributor = Attributor.open(tmp_path / "run")
    assert attributor.lm.model.lm_head.weight.dtype == torch.bfloat16
    assert attributor.lm.model(TOKENS).logits.equal(original(tmp_path / "source")[0](TOKENS).logits)
    assert (
        attributor.attribute(ASKED, "It is Copper.", span="Copper").sources[0].document == "Quelm"
    )


def test_a_run_cannot_be_declared_and_an_adapter_needs_a_model(base, tmp_path):
    with pytest.raises(PrismError, match="needs a model to start from"):
        train("tiny", records(), tmp_path / "run", changes={"lora.rank": 4})
    with pytest.raises(PrismError, match="Leave out `trained_on"):
        convert(base / "run", records(), tmp_path / "run", trained_on=True)
