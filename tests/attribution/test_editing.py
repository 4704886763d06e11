"""Controllers and suppression, on the model that knows the planted facts."""

import json
import random

import numpy as np
import pytest
import torch

import prism
from attribution import calibrate, suppress
from attribution.editing.controller import Responses
from attribution.editing.task_states import TaskStates
from prism.editor import Editor
from prism.operations import Gains
from prism.states import log_probabilities
from tests import world
from training import evaluate, read_task

SETTINGS = {"template": "{context}", "text_tokens": 500}


def items(count, seed, is_learnable=True):
    """Here the model expects a place, and the task wants an animal."""
    draw, made = random.Random(seed), []
    for number in range(count):
        context = world.sentences(draw, 2).rpartition(" ")[0]
        choices = [
            draw.choice(world.ANIMALS),
            draw.choice(world.PLACES),
            *draw.sample(world.CITIES, number % 2),
        ]
        made.append(
            {
                "context": context,
                "choices": choices,
                "label": 0 if is_learnable else draw.randrange(2),
            }
        )
    return made


@pytest.fixture(scope="module")
def found(facts_run):
    return calibrate(facts_run, read_task(items(150, 0)), test=read_task(items(80, 1)), **SETTINGS)


def test_the_fits_quick_scores_and_gradients_are_the_exact_models(facts_run):
    lm = prism.load(facts_run)
    task = TaskStates.read(lm, read_task(items(20, 0)), "{context}")
    bank, responses = lm.bank(), Responses.of(task, lm.bank(), lm.output_VD)
    gains = (0.2 * torch.randn(64, generator=torch.Generator().manual_seed(0))).requires_grad_()
    overall, present = torch.tensor([0.05, -0.1, 0.2]), task.lengths_IC > 0
    edit = Gains(baseline=0.05, mixture=-0.1, residual=0.2, gains=dict(enumerate(gains.tolist())))
    moved = Editor(bank, [edit])(task.states_TD)
    exact = task.table(log_probabilities(moved, lm.output_VD, task.targets_T), "normalised")[
        present
    ]
    assert torch.allclose(responses.scores(gains, overall, "normalised")[present], exact, atol=0.02)

    zero, mixture = torch.zeros(64, requires_grad=True), bank.mixture(task.states_TD)
    states = task.states_TD + (
        (zero[mixture.ids] * mixture.weights)[..., None] * bank.prototypes_KD[mixture.ids]
    ).sum(1)
    total = (states @ lm.output_VD.T).log_softmax(-1).gather(1, task.targets_T[:, None]).sum()
    quick = responses.scores(zero, torch.zeros(3), "plain")[present].sum()
    assert torch.allclose(
        *(torch.autograd.grad(value, zero)[0] for value in (total, quick)), atol=1e-2
    )


def test_a_controller_learns_the_task_and_evaluate_agrees(found, facts_run):
    report = found.report
    assert report["gain"] > 0.3
    assert report["gain_interval"][0] > 0
    assert not report["is_noise"]
    assert report["text"]["loss_after"] > report["text"]["loss_before"]
    for edits, name in (([], "before"), ([found.edit], "after")):
        [task] = evaluate(
            facts_run, tasks=[items(80, 1)], edits=edits, template="{context}", tokens=0
        )["tasks"]
        assert {"plain": task["accuracy"], "normalised": task["normalised_accuracy"]} == report[
            name
        ]


def test_a_corrections_parts_add_up_to_it_and_lead_to_text(found):
    assert found.report["corrections"]
    for one in found.report["corrections"]:
        parts = (
            sum(p["contribution"] for p in one["prototypes"])
            + one["other_prototypes"]
            + one["baseline"]
            + one["residual"]
        )
        assert one["lead_before"] < 0 < one["lead_after"]
        assert parts == pytest.approx(one["lead_after"] - one["lead_before"], rel=0.03)
        assert one["prototypes"][0]["contexts"]


def test_random_labels_give_a_gain_that_is_called_noise(prism_command, facts_run, tmp_path):
    (tmp_path / "task.jsonl").write_text(
        "\n".join(map(json.dumps, items(150, 2, is_learnable=False)))
    )
    task = ["--task", tmp_path / "task.jsonl", "--text-tokens", 500]
    command = [
        "calibrate",
        facts_run,
        *task,
        "--template",
        "{context}",
        "--out",
        tmp_path / "e.json",
    ]
    assert "in --task too" in prism_command(*command, "--test", tmp_path / "task.jsonl").error
    assert "within noise" in prism_command(*command).out
    traced = prism_command("trace", facts_run, *task, "--edit", tmp_path / "e.json", "--item", 7)
    assert "line 7" in traced.out


def capital_probability(lm):
    return np.mean([lm.explain(*fact).tokens[0].probability for fact in world.FACTS.values()])


DESCRIPTIONS = [
    {"like": ["".join(fact) + "." for fact in world.FACTS.values()] * 6},
    {"keywords": " ".join(world.CITIES)},
    {"where": {"kind": "fact"}, "top": 24},
]


@pytest.mark.parametrize("description", DESCRIPTIONS, ids=lambda d: next(iter(d)))
def test_suppression_lowers_the_behaviour_and_keeps_to_the_limit(facts_run, description):
    stories = [story["text"] for story in world.stories(80, 7)]
    found = suppress(
        facts_run, unlike=stories, most_damage=0.02, text_tokens=800, **{"top": 16} | description
    )
    lm, report = prism.load(facts_run), found.report
    assert capital_probability(lm.with_edits(found.edit)) < 0.75 * capital_probability(lm)
    assert report["behaviour"]["rise"] > 0.2 > 0.05 > report["text"]["rise"]
    assert found.edit.prototypes == [card["id"] for card in report["prototypes"]]


def test_the_reported_loss_is_the_edited_models_own(facts_run):
    stories = [story["text"][:60] for story in world.stories(20, 7)]
    found = suppress(facts_run, prototypes=range(20), unlike=stories, strength=1.5, samples=0)
    lm = prism.load(facts_run).with_edits(found.edit)
    rows = [
        torch.tensor([[lm.vocabulary.separator, *lm.vocabulary.encode(s)]]) for s in stories[10:]
    ]
    losses = [lm.model(row, labels=row).loss.item() * (row.shape[1] - 1) for row in rows]
    assert found.report["text"]["loss_after"] == pytest.approx(
        sum(losses) / found.report["text"]["tokens"], rel=1e-3
    )
    assert found.report["text"]["rise"] > 0


def test_review_flags_what_ordinary_text_needs_and_strike_leaves_it(
    prism_command, facts_run, attributor, tmp_path
):
    busiest = attributor.prototypes(top=1)[0].id
    rare = attributor.prototypes(top=64)[-1].id
    command = ["suppress", facts_run, "--prototypes", f"{busiest},{rare}", "--text-tokens", 500]
    assert f"--strike {busiest}\n" in prism_command(*command, "--review").out.replace(" \n", "\n")
    assert "not chosen" in prism_command(*command, "--review", "--strike", 99).error
    assert list(tmp_path.iterdir()) == []
    assert (
        "erases nothing"
        in prism_command(*command, "--strike", busiest, "--out", tmp_path / "e.json").out
    )
    assert prism.Edit.load(tmp_path / "e.json").prototypes == [rare]
    assert "exactly one" in prism_command(*command, "--review", "--keywords", "fox").error
