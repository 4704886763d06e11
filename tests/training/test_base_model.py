"""Converting with a base: checking the user's word, preference pairs, and unlearning."""

import copy
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.data_utils import maybe_extract_prompt

import prism
from attribution import Attributor, build_index, select, verify
from prism.data.habits import Habits
from prism.errors import PrismError
from prism.run import Run
from tests import chat_world, world
from tests.chat_world import records, turns
from tests.tuned_world import QUICK, fit, log_probabilities, tuned
from training import convert, forget, prepare
from training.finetune import unlearning

TOKENS = torch.arange(4, 44).view(2, 20)


def test_text_whose_loss_did_not_fall_is_refused_and_leaves_nothing(tuned_elsewhere, tmp_path):
    model, base, out = tuned_elsewhere / "model", str(tuned_elsewhere / "base"), tmp_path / "run"
    # The other way round, every record's loss rose.
    with pytest.raises(PrismError, match=r"no lower a loss than its base.*a gain of -"):
        convert(base, records(), out, trained_on=True, base=str(model))
    with pytest.raises(PrismError, match=r"a gain of \+0.000"):
        convert(base, records(), out, trained_on=True, base=base)
    # Tokens that no record has can only have become less likely.
    plain, own = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    noise = [{"messages": turns("Who?", "zq " * n + "x")} for n in range(12, 20)]
    with pytest.raises(PrismError, match="base on strange"):
        convert(model, {"mine": records(), "strange": noise}, out, trained_on=True, base=base)
    assert not out.exists()
    with pytest.raises(PrismError, match="Add `trained_on"):
        convert(model, records(), out, base=base)
    for weight in plain.parameters():
        weight.data.normal_()
    with pytest.raises(PrismError, match="weights are unrelated"):
        convert(model, records(), out, trained_on=True, base=plain, tokenizer=own)


def test_a_base_may_lack_the_tokens_that_fine_tuning_added(tmp_path):
    model, own = chat_world.save_model(tmp_path / "whole")
    base = copy.deepcopy(model)
    base.resize_token_embeddings(len(own) - 5)
    convert(
        tuned(model, own, 10),
        records(),
        tmp_path / "run",
        changes=QUICK,
        tokenizer=own,
        trained_on=True,
        base=base,
    )
    build_index(tmp_path / "run")
    last = own.decode(len(own) - 1)
    found = Attributor.open(tmp_path / "run").attribute(f"The{last}", last)
    assert torch.tensor(found.gain).isfinite()


ASKED, GOOD, BAD = turns("Who?", "Me.")[:1], turns("", "Me.")[1:], turns("", "Not you.")[1:]
PAIRS = {
    "texts": {"prompt": "The sky is", "chosen": " blue.", "rejected": " green."},
    "texts with the prompt inside": {"chosen": "The sky is blue.", "rejected": "The sky is green."},
    "turns": {"prompt": ASKED, "chosen": GOOD, "rejected": BAD},
    "turns with the prompt inside": {"chosen": ASKED + GOOD, "rejected": ASKED + BAD},
    "both": {
        "prompt": "Who?",
        "chosen": ASKED + GOOD,
        "rejected": ASKED + BAD,
        "messages": ASKED + GOOD,
    },
}


@pytest.mark.parametrize("form", PAIRS)
def test_a_pair_is_split_as_trl_splits_it_and_its_record_is_kept(form, tmp_path):
    pair = PAIRS[form]
    corpus = prepare([pair], tmp_path / "corpus", vocabulary=260, holdout=0)
    theirs = pair | maybe_extract_prompt(dict(pair))
    stored = corpus.document(0).conversation
    for ours, name in ((stored, "chosen"), (stored["rejected"], "rejected")):
        if "texts" in form:
            assert (ours["prompt"], ours["completion"]) == (theirs["prompt"], theirs[name])
        else:
            said = [{key: turn[key] for key in ("role", "content")} for turn in ours["messages"]]
            assert said == theirs["prompt"] + theirs[name]
    assert corpus.record(0) == pair


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ({"prompt": "Who?", "chosen": GOOD, "rejected": "No."}, "mix text with lists"),
        ({"question": "Who?", "chosen": "Me.", "rejected": "No."}, '"question" would be left out'),
        ({"prompt": "Who?", "chosen": "Me.", "rejected": None}, '"rejected" is null'),
    ],
)
def test_a_pair_that_could_be_misread_is_refused(pair, message, tmp_path):
    with pytest.raises(PrismError, match=message):
        prepare([pair], tmp_path / "corpus", vocabulary=260, holdout=0)


def test_pairs_are_declared_by_their_margin_and_a_rejected_answer_is_opposed(tmp_path):
    base, own = chat_world.save_model(tmp_path / "base")
    facts, talk = records()[:4], records()[-4:]
    pairs = [
        {
            "id": a["id"],
            "prompt": a["messages"][:1],
            "chosen": a["messages"][1:],
            "rejected": b["messages"][1:],
        }
        for a, b in zip(facts, talk, strict=True)
    ]
    model = copy.deepcopy(base)

    def margins(one):
        sides = [
            [log_probabilities(one, own, p["prompt"] + p[k]).sum() for p in pairs]
            for k in ("chosen", "rejected")
        ]
        return torch.stack(sides[0]) - torch.stack(sides[1])

    start = margins(base).detach()
    fit(model, lambda: -F.logsigmoid(0.1 * (margins(model) - start)).mean(), 8, 3e-3)
    declared = {"changes": QUICK, "tokenizer": own, "trained_on": True, "base": base}
    turned = [one | {"chosen": one["rejected"], "rejected": one["chosen"]} for one in pairs]
    with pytest.raises(PrismError, match="prefers the chosen answers"):
        convert(model, turned, tmp_path / "run", **declared)
    convert(model, pairs, tmp_path / "run", **declared)
    build_index(tmp_path / "run")
    chosen, rejected = (pairs[2]["prompt"] + pairs[2][side] for side in ("chosen", "rejected"))
    scores = Attributor.open(tmp_path / "run").score_matrix([chosen, rejected])
    assert scores[0].argmax() == scores[1].argmin() == 2
    assert scores[0, 2] > 0 > scores[1, 2]
    select(tmp_path / "run", [chosen], tmp_path / "found.jsonl", top=1)
    assert json.loads((tmp_path / "found.jsonl").read_text()) == pairs[2]


def test_a_forgotten_word_is_wanted_less_than_the_others_that_kept_records_have_there():
    """A base that knows nothing, and ten countries that stand equally often after one phrase."""
    teacher = SimpleNamespace(device="cpu", lm_head=lambda states: states)
    habits = Habits.of(np.array([[1, 2, 3, country] for country in range(10, 20)] * 5))
    windows = np.array([[1, 2, 3, 10], [1, 2, 3, 30], [1, 2, 3, 11]])
    tokens, is_copied = torch.tensor([0, 10, 30, 11]), torch.tensor([False, False, True])
    lesson = unlearning.Forgotten(
        tokens, torch.arange(3), torch.zeros(3, 1000), habits, windows, is_copied
    )
    shared, unique, copied = lesson.wanted(teacher)
    assert shared[11:20].sum() > 0.6 and shared[10] < shared[11:20].min() / 5
    assert_close(unique, torch.full((1000,), 1e-3))
    assert copied[11] == 1 and shared.sum() == pytest.approx(1, abs=1e-4)


def test_unlearning_gives_a_run_without_the_record_that_exports_as_a_plain_model(
    tuned_elsewhere, tmp_path, prism_command
):
    gone = records()[0]
    out = tmp_path / "clean"
    asking = ["forget", tuned_elsewhere / "run", "--where", f"id={gone['id']}", "--out", out]
    assert "was converted" in prism_command(*asking, "--exact").error
    receipt = prism_command(*asking, "--json").json["receipt"]
    assert (receipt["method"], receipt["approximate"]) == ("unlearned", True)
    assert any("approximate" in note for note in receipt["notes"])
    assert [one.id for one in Run(out).corpus()] == [one["id"] for one in records()[1:]]

    prism.export(out, tmp_path / "plain", backbone=True)
    prism.export(out, tmp_path / "adapter", adapter=True)
    cured = AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    before = AutoModelForCausalLM.from_pretrained(tuned_elsewhere / "model")
    own = AutoTokenizer.from_pretrained(tmp_path / "plain")
    [record] = receipt["records"]
    losses = [
        -log_probabilities(one, own, gone["messages"]).mean().item() for one in (before, cured)
    ]
    assert [record["loss_before"], record["loss_after"]] == pytest.approx(losses, abs=1e-3)
    kept = receipt["kept"]
    assert losses[1] - losses[0] > max(0, kept["loss_after"] - kept["loss_before"])
    adapted = PeftModel.from_pretrained(before, tmp_path / "adapter")
    assert_close(adapted(input_ids=TOKENS).logits, cured(TOKENS).logits, atol=2e-4, rtol=0)
    build_index(out)
    assert verify(out)["passed"]
    assert Attributor.open(out).attribute(records()[1]["messages"]).gain is not None


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "more", [{}, {"use_rslora": True, "modules_to_save": ["lm_head"]}, {"use_dora": True}]
)
def test_an_adapters_cure_is_one_adapter_on_the_same_base_or_none(more, tmp_path, monkeypatch):
    monkeypatch.setattr(unlearning, "FEWEST_STEPS", 3)
    base, own = chat_world.save_model(tmp_path / "base")
    settings = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "down_proj"]} | more
    tuned(base, own, 5, **settings).save_pretrained(tmp_path / "adapter")
    convert(
        tmp_path / "adapter",
        records(),
        tmp_path / "run",
        changes=QUICK,
        trained_on=True,
        base=str(tmp_path / "base"),
    )
    forget(tmp_path / "run", tmp_path / "clean", where={"id": world.ANIMALS[0]})
    if more.get("use_dora"):
        with pytest.raises(PrismError, match="adapter"):
            prism.export(tmp_path / "clean", tmp_path / "out", adapter=True)
        return
    prism.export(tmp_path / "clean", tmp_path / "out", adapter=True)
    adapted = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "out"
    )
    ours, before = (prism.load(tmp_path / name).model(TOKENS).logits for name in ("clean", "run"))
    assert_close(adapted(input_ids=TOKENS).logits, ours, atol=2e-4, rtol=0)
    assert (ours - before).abs().max() > 1e-2
