"""Controllers and suppression, on the model that knows the planted facts."""

import json
from collections import Counter

import numpy as np
import pytest
import torch

import prism
from attribution import calibrate, suppress
from attribution.editing.controller import Costs, regression
from attribution.editing.sample_text import dealt, ordinary_text
from attribution.editing.task_states import OVERALL, Pulls, Responses, TaskStates
from prism.edits.editor import Editor
from prism.edits.operations import Gains
from prism.lm import load
from prism.readout import Readout
from prism.run import Run
from prism.runtime import Runtime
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
    responses = Responses.of(task, Pulls.of(task, lm.model.readout()), lm.model.frozen_bank())
    return lm, task, responses, Costs.of(text, lm.model.frozen_bank(), lm.model.readout())


@pytest.mark.parametrize("scoring", ["plain", "normalised"])
def test_the_fits_scores_follow_the_exact_models_to_first_order(fitting, scoring):
    lm, task, responses, costs = fitting
    fitted = regression(responses, costs, scoring)
    values = 1e-3 * np.random.default_rng(0).normal(size=fitted.size)
    gains, overall, added = np.split(values, [64, 67])
    operation = Gains(
        **dict(zip(OVERALL, (overall * costs.overall_units_3).tolist(), strict=True)),
        gains=dict(enumerate((gains * costs.gain_units_K).tolist())),
        boosts=dict(enumerate(np.linalg.lstsq(costs.atoms_KD.T, added)[0].tolist())),
    )
    present, exactly = task.lengths_IC > 0, Readout(lm.model.lm_head.weight.double())
    before, after = (
        task.table(exactly.log_probabilities(z.double(), task.targets_T), scoring)
        for z in (task.states_TD, Editor(lm.model.frozen_bank(), [operation])(task.states_TD))
    )
    centred = (before - (before * present).sum(1, True) / present.sum(1, True))[present].numpy()
    exact = (after - before)[present].numpy() / centred.std()
    assert fitted.offsets_IC[present] == pytest.approx(centred / centred.std(), abs=1e-4)
    quick = (fitted.scores(values) - fitted.offsets_IC)[present]
    assert quick == pytest.approx(exact, abs=0.03 * abs(exact).max())


def test_the_fits_gradient_is_its_objectives(fitting):
    fitted, draw = regression(*fitting[2:], "normalised"), np.random.default_rng(0)
    values, step = draw.normal(size=(2, fitted.size)) * [[0.1], [1e-3]]
    shares = draw.dirichlet(np.ones(20))
    up, down = (fitted.objective(values + sign * step, 0.5, shares)[0] for sign in (1, -1))
    gradient = fitted.objective(values, 0.5, shares)[1]
    assert (up - down) / 2 == pytest.approx(gradient @ step, rel=0.01)


def test_a_unit_of_boost_costs_ordinary_text_what_the_penalty_assumes(fitting, facts_run):
    lm, costs = fitting[0], fitting[3]
    output = lm.model.lm_head.weight.detach()
    logits = ordinary_text(Run(facts_run), lm, 500).states_TD @ output.T
    # The costliest direction, where the floor on prices hardly counts.
    moved = logits + output @ torch.from_numpy(0.1 * costs.units_DD[:, -1])
    divergence = (logits.softmax(-1) * (logits.log_softmax(-1) - moved.log_softmax(-1))).sum(-1)
    assert float(divergence.mean()) == pytest.approx(0.1**2 / 2, rel=0.2)


def test_a_controller_is_sparse_and_keeps_to_the_limit_on_damage(found, facts_run):
    tight = calibrate(
        facts_run, read_task(world.animal_questions(150, 0)), most_damage=0.02, **TEXT
    ).report
    assert tight["text"]["rise"] < 0.04 < found.report["text"]["rise"]
    [operation] = found.edit.operations
    assert 0 < len(operation.gains) <= 8
    assert 0 < len(operation.boosts) <= 8


def test_a_controller_learns_the_task_and_evaluate_agrees(found, facts_run):
    report = found.report
    assert report["gain"] > 0.3
    assert report["gain_interval"][0] > 0
    assert not report["is_noise"]
    assert report["text"]["loss_after"] > report["text"]["loss_before"]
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
        assert one["prototypes"][0]["contexts"]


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
    found = suppress(facts_run, unlike=stories, most_damage=0.02, text_tokens=800, **description)
    lm, report = prism.load(facts_run), found.report
    assert capital_probability(lm.with_edits(found.edit)) < 0.75 * capital_probability(lm)
    assert not any("do not rely" in note for note in report["notes"])
    assert report["behaviour"]["rise"] > 0.15 > 0.05 > report["text"]["rise"]
    assert found.edit.prototypes == [card["id"] for card in report["prototypes"]]


def test_the_reported_loss_is_the_edited_models_own(facts_run):
    stories = [story["text"][:60] for story in world.stories(20, 7)]
    lm, raised = prism.load(facts_run), Counter()
    for story in stories:
        for token in lm.explain(story[:3], story[3:]).tokens:
            raised.update({part.id: part.contribution for part in token.prototypes})
    [(needed, _)] = raised.most_common(1)
    found = suppress(facts_run, prototypes=[needed], unlike=stories, strength=4, samples=0)
    sequences = [
        torch.tensor([[lm.tokenizer.bos_token_id, *lm.tokenizer.encode(s)]])
        for s in dealt(stories)[10:]
    ]
    report = found.report["text"]
    for name, model in (("before", lm.model), ("after", lm.with_edits(found.edit).model)):
        losses = [model(one, labels=one).loss.item() * (one.shape[1] - 1) for one in sequences]
        assert report[f"loss_{name}"] == pytest.approx(sum(losses) / report["tokens"], rel=1e-3)
    assert abs(report["rise"]) > 2e-3


def test_review_flags_what_ordinary_text_needs_and_strike_leaves_it(
    prism_command, facts_run, tmp_path
):
    lm = load(facts_run)
    choosing, _ = ordinary_text(Run(facts_run), lm, 1000).split()
    mixture = lm.model.frozen_bank().mixture(choosing.states_TD)
    rare, *_, busiest = (
        mixture.ids.flatten().bincount(mixture.weights.flatten(), 64).argsort().tolist()
    )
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


@pytest.mark.parametrize("count", [4, 20, 250])
def test_both_halves_of_sorted_text_span_all_of_it(count):
    sequences = dealt(list(range(count)))
    assert sorted(sequences) == list(range(count))
    assert abs(np.mean(sequences[: count // 2]) - np.mean(sequences[count // 2 :])) <= max(
        1, count / 10
    )


def test_a_suppression_that_tells_nothing_apart_says_so(facts_run, attributor):
    stories = [story["text"] for story in world.stories(40, 7)]
    busiest = [attributor.prototypes(top=1)[0].id]
    found = suppress(facts_run, prototypes=busiest, unlike=stories, strength=1e-3, text_tokens=400)
    assert any("do not rely on it" in note for note in found.report["notes"])
