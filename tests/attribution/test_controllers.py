"""Controllers, on the model that knows the planted facts."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from attribution import calibrate
from attribution.controllers.controller import Fit
from attribution.controllers.task_states import TaskStates
from attribution.sample_text import ordinary_text
from prism.compute.runtime import Runtime
from prism.edits.editor import Editor
from prism.inference.lm import load
from prism.run import Run
from tests import world
from training import evaluate, read_task

TEXT = {"template": "{context}", "text_tokens": 500}


@pytest.fixture(scope="module")
def found(facts_run):
    return calibrate(
        facts_run,
        read_task(world.animal_questions(150, 0)),
        test=read_task(world.animal_questions(80, 1)),
        most_damage=0.99,
        **TEXT,
    )


@pytest.fixture(scope="module")
def fitting(facts_run):
    lm = load(facts_run)
    task = TaskStates.read(
        lm, read_task(world.animal_questions(20, 0)), "{context}", Runtime(lm.model.device)
    )
    text = ordinary_text(Run(facts_run), lm, 500)
    return lm, task, text, Fit(task, text, text, lm.model.frozen_bank())


@pytest.mark.parametrize("scoring", ["plain", "normalised"])
def test_the_links_follow_the_gradient_of_the_tasks_loss(fitting, scoring, monkeypatch):
    monkeypatch.setattr("attribution.controllers.controller._SHARPNESSES", [0.7])
    lm, task, _, fit = fitting
    bank = lm.model.frozen_bank()
    moves, mixture = (
        torch.zeros_like(bank.prototypes_KD).requires_grad_(),
        bank.mixture(task.states_TD),
    )
    states = task.states_TD + (mixture.weights[..., None] * moves[mixture.ids]).sum(1)
    logs = -F.cross_entropy(lm.model.readout().logits(states), task.targets_T, reduction="none")
    F.cross_entropy(0.7 * task.table(logs, scoring), task.labels_I).backward()
    found = fit.gradient(fit.errors(logs.detach(), scoring))
    torch.testing.assert_close(-0.7 * found, moves.grad, atol=1e-5, rtol=1e-3)


def test_a_move_costs_ordinary_text_what_the_fit_assumes(fitting):
    lm, _, text, fit = fitting
    output = lm.model.lm_head.weight.detach()
    # The costliest direction, where the floor on prices hardly counts.
    move = 0.1 * torch.linalg.inv(fit.cost_DD)[-1]
    logits = text.states_TD @ output.T
    moved = logits + output @ move
    divergence = (logits.softmax(-1) * (logits.log_softmax(-1) - moved.log_softmax(-1))).sum(-1)
    assert float(divergence.mean()) == pytest.approx(0.1**2 / 2, rel=0.2)


def test_links_learn_what_no_overall_gain_can_and_keep_to_the_limit(facts_run):
    def ranked(seed):
        """The earlier of two animals is right where an animal is due, and the later elsewhere.

        So no preference that ignores the context can help, and nor can one for short names.
        """
        draw = random.Random(seed)
        animals = [name for name in world.ANIMALS if len(name) == 4]
        items = []
        for number in range(300):
            is_place_due = number % 2 == 1
            pair = sorted(draw.sample(animals, 2), key=animals.index, reverse=is_place_due)
            text = world.sentences(draw, 2)
            context = text.rpartition(" ")[0] if is_place_due else f"{text} The"
            items.append({"context": context, "choices": pair, "label": 0})
        return read_task(items)

    free = calibrate(facts_run, ranked(0), test=ranked(1), most_damage=0.99, **TEXT)
    added = free.report["prototypes_add"]
    assert added["gain"] > 0.1 and not added["is_noise"]
    _, links, _ = free.edit.operations
    assert 0 < np.bincount(links.sources).max() <= 8
    lm = load(facts_run)
    bank, readout = lm.model.frozen_bank(), lm.model.readout()
    # The toy is too sure of itself, so an edit may lower its loss. On its own draws none can.
    text = ordinary_text(Run(facts_run), lm, 2000)
    logs = readout.logits(text.states_TD).log_softmax(-1)
    drawn = logs.exp().multinomial(1, generator=torch.Generator().manual_seed(0))
    text = replace(text, targets_T=drawn[:, 0])
    task = TaskStates.read(lm, ranked(0), "{context}", Runtime(lm.model.device))
    fit = Fit(task, text, text, bank)
    tight, loose = (
        text.change(Editor(bank, fit.controller(limit).operations)).rise for limit in (0.01, 0.99)
    )
    assert tight <= 0.01 < loose


def test_what_a_length_bonus_gains_is_not_owed_to_prototypes(facts_run):
    # The least bonus that serves the fitted items is chosen, so no tested item may be harder. The
    # numbers that tell the contexts apart lie beyond what the model reads.
    rights = [f"fox {other}" for other in world.ANIMALS[:4]] * 15
    story = world.sentences(random.Random(0), 8)
    items = [
        {"context": f"{n}. {story} The", "choices": [right.split()[0], right], "label": 1}
        for n, right in enumerate(rights)
    ]
    found = calibrate(facts_run, read_task(items), scoring="plain", **TEXT)
    report = found.report
    assert report["before"]["plain"] == 0 and report["length_bonus"] > 0
    assert report["without_prototypes"] == report["after"]["plain"] > 0.9
    assert report["prototypes_add"]["gain"] == 0 and report["prototypes_add"]["is_noise"]
    [task] = evaluate(facts_run, tasks=[items], edits=[found.edit], template="{context}", tokens=0)[
        "tasks"
    ]
    assert task["accuracy"] > 0.9


def test_a_controller_learns_the_task_and_evaluate_agrees(found, facts_run):
    report = found.report
    assert report["gain"] > 0.3
    assert report["gain_interval"][0] > 0
    assert not report["is_noise"]
    assert report["text"]["loss_after"] != report["text"]["loss_before"]
    for edits, name in (([], "before"), ([found.edit], "after")):
        [task] = evaluate(
            facts_run,
            tasks=[world.animal_questions(80, 1)],
            edits=edits,
            template="{context}",
            tokens=0,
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
        assert any(part["contexts"] for part in one["prototypes"])
        traced = one["attribution"]
        assert (traced["completion"], traced["against"]) == (f" {one['right']}", f" {one['rival']}")
        assert one["right"] in traced["sources"][0]["text"]


def test_random_labels_give_a_gain_that_is_called_noise(prism_command, facts_run, tmp_path):
    (tmp_path / "task.jsonl").write_text(
        "\n".join(map(json.dumps, world.animal_questions(150, 2, is_learnable=False)))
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
    # Each of these stands once with either answer, so no model can gain on them.
    twins = [item | {"label": n} for item in world.animal_questions(40, 3)[::2] for n in range(2)]
    (tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, twins)))
    assert "within noise" in prism_command(*command, "--test", tmp_path / "test.jsonl").out
    traced = prism_command("trace", facts_run, *task, "--edit", tmp_path / "e.json", "--item", 7)
    assert "line 7" in traced.out
