"""`head.residual=false`: the logits are the baseline plus the active prototypes' signatures."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import prism
from attribution import Attributor, build_index, calibrate, prove, suppress
from prism.compute.runtime import Runtime
from prism.data.sequences import PositionSet
from prism.head import reference
from tests import world
from training import convert, evaluate, read_task, replayer, train
from training.bank import polish

pytestmark = pytest.mark.usefixtures("fp32")

QUESTION = world.FACTS["Quelm"]
WITHOUT = {"head.residual": False, "polish.tokens": 400}


@pytest.fixture(scope="module")
def lm(no_residual_run):
    return prism.load(no_residual_run)


def tokens_of(lm, text):
    return torch.tensor([[lm.corpus_tokenizer.separator, *lm.corpus_tokenizer.encode(text)]])


def plain_logits(model, tokens):
    head, W = model.head, model.lm_head.weight
    x, Q = (model.states(tokens)[0] - head.mean) @ head.metric, head.prototypes @ head.metric
    a = reference.mixture_weights(reference.cosine(x, Q), head.active, None)
    a = a * F.relu((x * (a @ Q)).sum(-1, True)) / (a @ Q).square().sum(-1, True)
    return W @ head.mean + a @ (head.prototypes @ W.T)


def test_the_logits_and_their_gradient_are_the_mixtures_and_not_the_states(lm):
    model, tokens = lm.model, tokens_of(lm, "".join(QUESTION))
    found, expected = model(tokens).logits[0], plain_logits(model, tokens)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)
    assert (found - model.lm_head(model.states(tokens))[0]).abs().max() > 0.1
    weight = model.backbone.layers[0].mlp.up_proj.weight
    ours, theirs = (
        torch.autograd.grad(F.cross_entropy(logits[:-1], tokens[0, 1:]), weight)[0]
        for logits in (found, expected)
    )
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@torch.no_grad()
def test_removing_every_active_prototype_leaves_exactly_the_baselines_prediction(lm):
    explained = lm.explain(*QUESTION)
    active = sorted({part.id for token in explained.tokens for part in token.prototypes})
    edited = lm.with_edits(
        prism.Edit.of(lm, [{"type": "scale", "prototypes": active, "factor": 0}])
    )
    count = len(explained.tokens)
    logits = edited.model(tokens_of(lm, "".join(QUESTION))).logits[0, -count - 1 : -1]
    baseline = lm.model.lm_head(
        lm.model.head.mean.expand(len(tokens_of(lm, "".join(QUESTION))[0]), -1)
    )
    assert logits.equal(baseline[-count - 1 : -1])
    for before, after in zip(explained.tokens, edited.explain(*QUESTION).tokens, strict=True):
        assert after.logit == pytest.approx(before.baseline, abs=1e-5)
        assert after.edit == pytest.approx(after.logit - before.logit, abs=1e-4)


@torch.no_grad()
def test_explaining_generating_and_attributing_see_the_same_prediction(lm, no_residual_run):
    tokens = tokens_of(lm, "".join(QUESTION))
    chances = plain_logits(lm.model, tokens).softmax(-1)[:-1].gather(1, tokens[0, 1:, None])[:, 0]
    explained = lm.explain(*QUESTION).tokens
    expected = pytest.approx(chances[-len(explained) :].tolist(), rel=1e-3)
    assert [token.probability for token in explained] == expected
    assert all(one.residual == one.edit == 0 and one.carried for one in explained)
    result = Attributor.open(no_residual_run).attribute(*QUESTION, by="document")
    assert [token.probability for token in result.tokens] == expected
    assert (result.sources[0].id, result.residual_share) == ("Quelm", 0)
    [written] = lm.explain("The fox", max_new_tokens=1, temperature=0).tokens
    best = plain_logits(lm.model, tokens_of(lm, "The fox"))[-1].softmax(-1).max()
    assert written.probability == pytest.approx(float(best), rel=1e-3)


@torch.no_grad()
def test_the_loss_that_is_reported_is_the_models_own(lm, no_residual_run, prism_command, tmp_path):
    (tmp_path / "text.txt").write_text(text := "The owl sang in the river. The capital of Quelm.")
    tokens = F.pad(tokens_of(lm, text), (0, 1), value=lm.corpus_tokenizer.separator)
    found = evaluate(no_residual_run, data=tmp_path / "text.txt")
    whole = lm.model.lm_head(lm.model.states(tokens))[0]
    for key, logits in (("loss", plain_logits(lm.model, tokens)), ("whole_state_loss", whole)):
        expected = F.cross_entropy(logits[:-1], tokens[0, 1:]).item()
        assert found[key] == pytest.approx(expected, abs=1e-4)
    assert found["prototype_loss"] == pytest.approx(found["loss"]) and found["prototype_kl"] > 0
    shown = prism_command("evaluate", no_residual_run).out
    assert "this model: its prototypes" in shown and "full model" not in shown


def test_what_an_edit_reports_is_what_the_edited_model_does(lm, no_residual_run):
    task, few = read_task(world.animal_questions(100, 0)), {"text_tokens": 400}
    found = calibrate(no_residual_run, task, template="{context}", most_damage=0.99, **few)
    assert found.edit.operations[0].residual == 0 and found.report["corrections"]
    for one in found.report["corrections"]:
        parts = [p["contribution"] for p in one["prototypes"]]
        total = sum(parts) + one["other_prototypes"] + one["baseline"]
        assert total == pytest.approx(one["lead_after"] - one["lead_before"], rel=0.03)
    idle = suppress(no_residual_run, where={"kind": "fact"}, samples=0, strength=1e-6, **few)
    assert idle.report["text"]["rise"] == pytest.approx(0, abs=1e-4)
    fitted = suppress(no_residual_run, where={"kind": "fact"}, samples=0, **few)
    assert fitted.report["removed"] > 0 and fitted.report["behaviour"]["rise"] > 0


def test_an_export_keeps_it_and_a_plain_backbone_is_refused(
    lm, no_residual_run, prism_command, tmp_path
):
    refused = prism_command("export", no_residual_run, "--out", tmp_path / "plain", "--backbone")
    assert "has no residual" in refused.error and not (tmp_path / "plain").exists()
    prism.export(no_residual_run, folder := tmp_path / "whole")
    tokens, loaded = tokens_of(lm, "The fox ran"), AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(loaded(tokens).logits, lm.model(tokens).logits)
    config = json.loads((folder / "config.json").read_text())
    del config["residual"]
    (folder / "config.json").write_text(json.dumps(config))
    other = prism.load(folder).model
    assert other.config.residual and other.fingerprint() != lm.model.fingerprint()


def test_it_needs_a_polished_bank(prism_command, small_corpus, tmp_path):
    for wrong in ({"polish.tokens": 0}, {"head.form": "paper"}):
        flags = ["--data", small_corpus, "--out", tmp_path, *world.small_flags(WITHOUT | wrong)]
        assert "head.residual=false needs" in prism_command("train", "tiny", *flags).error


@pytest.fixture
def learned(monkeypatch):
    """How many next tokens each polishing was allowed to learn, and how many it read."""
    counts, fit = [], polish.fit_bank

    def counting(cache, *arguments):
        counts.append((int((cache.read(np.arange(cache.tokens))[1] >= 0).sum()), cache.tokens))
        return fit(cache, *arguments)

    monkeypatch.setattr(polish, "fit_bank", counting)
    return counts


def test_the_bank_learns_only_the_tokens_that_the_run_trained_on(
    learned, small_corpus, prism_command, tmp_path
):
    config = world.small_config(WITHOUT | {"model.context": 48, "tokens": 576})
    train(config, small_corpus, tmp_path / "dense", changes={"model.dense": True})
    for name, asked in (("plain", {}), ("converted", WITHOUT)):
        convert(tmp_path / "dense", small_corpus, tmp_path / name, changes=asked)
        assert prism.load(tmp_path / name).model.config.residual == (not asked)
    chats = [{"question": f"The {name}?", "answer": "It ran."} for name in world.ANIMALS]
    changes = {"epochs": 1, "lora.rank": 2, "data.holdout": 0}
    train(tmp_path / "converted", chats, tmp_path / "chat", changes=changes)
    answers = evaluate(tmp_path / "chat")["evaluated_tokens"]
    assert [count for count, _ in learned] == [0, 0, answers] and answers < learned[2][1] / 2
    refused = prism_command("export", tmp_path / "chat", "--out", tmp_path / "out", "--adapter")
    assert "has no residual" in refused.error


def test_a_proof_fits_the_bank_again_without_what_is_left_out(learned, small_corpus, tmp_path):
    train(world.small_config(WITHOUT), small_corpus, tmp_path)
    build_index(tmp_path)
    proof = prove(tmp_path, replayer(tmp_path), "The fox", " ran", top=1, draws=1)
    assert proof["trials"][0]["loss"] == pytest.approx(proof["loss"], abs=1e-4)
    assert learned[0] == learned[1] > learned[2]
    replayer(tmp_path)(PositionSet.of([0], [2**30]), Runtime(torch.device("cpu")))
    assert learned[-1][0] == 0


def test_further_training_keeps_it_unless_the_residual_is_asked_back(no_residual_run, tmp_path):
    run = no_residual_run
    for name, changes in (("kept", {}), ("back", {"head.residual": True})):
        train(run, world.stories(9), tmp_path / name, changes={"tokens": 2560} | changes)
        assert prism.load(tmp_path / name).model.config.residual == bool(changes)
