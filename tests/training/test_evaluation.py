import json
import math
import random

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

import prism
from prism.compute.runtime import Runtime
from prism.data.tasks import Item, Task, requests
from prism.head import reference
from prism.head.bank import Bank, repeats
from prism.inference import scoring
from prism.uncertainty import ratio_interval, wilson
from tests import world
from training import evaluate, train
from training.evaluation.text import DUPLICATE_COSINE, coherence, grounding


@pytest.fixture(scope="module")
def lm(facts_run):
    return prism.load(facts_run)


def questions(count):
    draw = random.Random(0)
    words = world.ANIMALS + world.PLACES + world.CITIES + world.DEEDS
    return [
        {
            "context": world.sentences(draw, draw.randint(1, 3)),
            "choices": draw.sample(words, draw.randint(2, 4)),
            "label": draw.randint(0, 1),
        }
        for _ in range(count)
    ]


@torch.no_grad()
def plain_log_likelihood(model, prompt, continuation):
    logits = model(torch.tensor([[*prompt, *continuation[:-1]]])).logits[0, len(prompt) - 1 :]
    return logits.log_softmax(-1)[range(len(continuation)), continuation].sum().item()


@pytest.mark.parametrize("batch_tokens", [1, 70, 4096])
def test_sharing_prompts_and_batching_change_no_score(lm, monkeypatch, batch_tokens):
    monkeypatch.setattr("prism.inference.scoring.batch_tokens", lambda device: batch_tokens)
    encoded = [
        request
        for item in questions(25)
        for request in scoring.encode_choices(
            lm.corpus_tokenizer,
            [(item["context"], f" {one}") for one in item["choices"]],
            lm.context,
        )
    ]
    expected = [plain_log_likelihood(lm.model, r.prompt, list(r.continuation)) for r in encoded]
    found = scoring.log_likelihoods(lm.model, encoded, Runtime(lm.model.device))
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.usefixtures("fp32")
def test_accuracy_equals_lm_evals_on_the_same_file(prism_command, facts_run, lm, tmp_path):
    def likelihood(context, choice):
        prompt = lm.tokenizer.encode(f"Question: {context}\nAnswer:")
        answer = lm.tokenizer.encode(f" {choice}")
        return plain_log_likelihood(lm.model, prompt[len(answer) - 33 :], answer)

    # Most labels are this model's own answers, so that any other scoring or model does worse.
    items = questions(120)
    for item in items[20:]:
        item["label"] = int(np.argmax([likelihood(item["context"], c) for c in item["choices"]]))
    (tmp_path / "quiz.jsonl").write_text("\n".join(map(json.dumps, items)))
    (tmp_path / "quiz.yaml").write_text(yaml.safe_dump(world.lm_eval_task(tmp_path)))
    harness = ["harness", facts_run, "--tasks", "quiz", "--include-path", tmp_path, "--json"]
    theirs = prism_command(*harness).json["results"]["quiz"]
    result = prism_command("evaluate", facts_run, "--task", tmp_path / "quiz.jsonl", "--json").json
    [ours] = result["tasks"]
    assert (ours["name"], ours["items"]) == ("quiz", 120)
    assert ours["accuracy"] == pytest.approx(theirs["acc,none"])
    assert ours["normalised_accuracy"] == pytest.approx(theirs["acc_norm,none"])
    assert ours["accuracy"] > ours["normalised_accuracy"]
    assert ours["cut_items"] > 0

    prism.Edit.scale(lm, range(64), -1).save(tmp_path / "edit.json")
    edit = ["--edit", tmp_path / "edit.json"]
    theirs = prism_command(*harness, *edit).json["results"]["quiz"]
    evaluating = ["evaluate", facts_run, "--task", tmp_path / "quiz.jsonl", "--json"]
    [edited] = prism_command(*evaluating, *edit).json["tasks"]
    assert edited["accuracy"] == pytest.approx(theirs["acc,none"])
    assert edited["accuracy"] < ours["accuracy"]


def test_lm_eval_knows_the_papers_seven_tasks(prism_command, facts_run):
    from prism_scripts.harness import PAPER_TASKS

    assert len(set(PAPER_TASKS.split(","))) == 7
    # The first task that it does not know is named.
    refused = prism_command("harness", facts_run, "--tasks", f"{PAPER_TASKS},absent").error
    assert 'no task "absent"' in refused


def test_prompts_follow_the_kind_of_task():
    def asked(context, template=None):
        item = Item(context=context, choices=["Ann", "Bo"], label=0, place="")
        return requests(Task("", [item]), template)[0][1]

    assert asked("Who {x}?") == ("Question: Who {x}?\nAnswer:", " Bo")
    assert asked("Who?", "Q: {context}\\nA: ") == ("Q: Who?\nA: ", "Bo")
    assert asked("") == ("", "Bo")
    assert asked("So _ won.") == ("So Bo", " won.")
    assert asked("It was _.") == ("Question: It was _.\nAnswer:", " Bo")


@pytest.mark.usefixtures("fp32")
def test_loss_and_bits_per_byte_are_their_definitions(lm, facts_run):
    texts = ["The fox ran from the river. " * 7, "狐 é", "The owl."]
    total = tokens = 0
    for text in texts:
        ids = [0, *lm.tokenizer(text).input_ids, 0]
        for start in range(0, len(ids) - 1, 32):
            sequence = ids[start : start + 33]
            total -= plain_log_likelihood(lm.model, sequence[:1], sequence[1:])
            tokens += len(sequence) - 1
    result = evaluate(facts_run, data=texts)
    assert result["loss"] == pytest.approx(total / tokens, rel=1e-5)
    assert result["perplexity"] == pytest.approx(math.exp(total / tokens), rel=1e-4)
    size = len("".join(texts).encode())
    assert result["bits_per_byte"] == pytest.approx(total / size / math.log(2), rel=1e-5)
    assert result["notes"] == []
    result = evaluate(facts_run)
    gap = result["baseline_loss"] - result["loss"]
    assert result["gap_closed"] == pytest.approx(
        1 - (result["prototype_loss"] - result["loss"]) / gap
    )


def test_text_that_was_trained_on_or_cut_is_pointed_out(facts_run):
    assert evaluate(facts_run)["notes"] == []
    result = evaluate(facts_run, data=world.fact_documents(), tokens=300)
    assert result["evaluated_tokens"] == pytest.approx(300, abs=2)
    assert "cut at 300" in result["notes"][0]
    assert "trained on" in result["notes"][1]


def test_two_runs_are_compared_in_pairs_and_their_differences_named(
    prism_command, facts_run, small_corpus, tmp_path
):
    train(world.small_config({"model.dense": True}), small_corpus, tmp_path / "dense")
    both = {"data": world.stories(30, 7), "tasks": [questions(30)]}
    result = evaluate(facts_run, against=tmp_path / "dense", **both)
    difference = result["difference"]
    assert difference["loss"] is None
    gain = result["bits_per_byte"] - result["other"]["bits_per_byte"]
    low, high = difference["bits_per_byte_interval"]
    assert low < difference["bits_per_byte"] == pytest.approx(gain)
    assert gain < high < 0
    assert result["differing"]["model.dense"] == [False, True]
    assert {"corpus", "tokenizer", "tokens"} <= result["differing"].keys()
    assert result["other"]["top1_agreement"] is None

    same = evaluate(facts_run, against=facts_run, **both)
    assert same["differing"] == {}
    assert same["difference"]["loss_interval"] == [0, 0]
    assert same["difference"]["tasks"][0]["accuracy_interval"] == [0, 0]
    assert (
        "model.width: 64 against 32" in prism_command("evaluate", facts_run, tmp_path / "dense").out
    )


def test_intervals_have_their_known_values():
    assert wilson(81, 263) == pytest.approx([0.2553, 0.3662], abs=1e-4)
    values = np.random.default_rng(1).normal(size=2500)
    reach = 1.96 * values.std() / 50
    expected = [values.mean() - reach, values.mean() + reach]
    assert ratio_interval(values, np.ones(2500)) == pytest.approx(expected, abs=0.1 * reach)
    assert ratio_interval(values[:3], np.ones(3)) is None


@given(st.lists(st.tuples(*[st.integers(0, 2)] * 3), min_size=1, max_size=25))
def test_coherence_is_the_rate_of_agreement_with_neighbours_elsewhere(places):
    rates = [
        np.mean(others)
        for home, token, document in places
        if (others := [t == token for h, t, d in places if h == home and d != document])
    ]
    assert coherence(*np.array(places).T) == (pytest.approx(np.mean(rates)) if rates else None)


def test_grounding_ignores_the_metric_and_duplicates_are_counted_once():
    torch.manual_seed(0)
    states, prototypes, centre = torch.randn(900, 40), torch.randn(3000, 40), torch.randn(40)
    prototypes[[7, 2999]] = 2 * prototypes[1]
    bank = Bank(prototypes, centre, 4, metric_DD=torch.randn(40, 40))
    cosines = reference.cosine(states - centre, prototypes)
    expected = (cosines.amax(0).mean().item(), cosines.amax(1).mean().item())
    assert grounding(bank, states) == pytest.approx(expected, abs=1e-6)
    assert repeats(prototypes, DUPLICATE_COSINE).nonzero().flatten().tolist() == [7, 2999]


def test_tasks_may_come_from_an_iterator_such_as_a_glob(facts_run, tmp_path):
    (tmp_path / "quiz.json").write_text(json.dumps(questions(3)))
    [task] = evaluate(facts_run, tasks=tmp_path.glob("*.json"), tokens=0)["tasks"]
    assert (task["name"], task["items"]) == ("quiz", 3)
