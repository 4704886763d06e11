"""Suppression, on the model that knows the planted facts."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

import prism
from attribution import suppress
from attribution.editing.behaviours import listed_sources
from attribution.editing.dials import Fitting
from attribution.editing.sample_text import SampleText, dealt, ordinary_text
from attribution.editing.suppress import Wish, _warnings
from attribution.editing.trade_off import Outlook, Response, words_of
from prism.edits.editor import Editor
from prism.lm import load
from prism.run import Run
from tests import world

FEW = {"text_tokens": 800, "samples": 0}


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


@pytest.fixture(scope="module")
def texts(facts_run):
    lm = load(facts_run)
    facts = lm.corpus_tokenizer.encode_batch(["".join(fact) for fact in world.FACTS.values()])
    return lm, SampleText.read(lm, facts, ""), ordinary_text(Run(facts_run), lm, 1500)


@pytest.mark.parametrize("cap", [None, 5.0])
@pytest.mark.parametrize("kind", ["repel", "withhold"])
def test_the_search_sees_what_the_edited_model_does(texts, kind, cap):
    lm, *sides = texts
    bank, readout = lm.model.frozen_bank(), replace(lm.model.readout(), cap=cap)
    # As if it did not recite them, so that there is a push.
    sides[0] = replace(sides[0], losses_T=sides[0].losses_T + 1)
    inside, outside = (Outlook.of(text, readout) for text in sides)
    words = words_of(inside, outside, lm.corpus_tokenizer)
    group = bank.nearest(sides[0].states_TD[words[sides[0].targets_T] > 0]).unique().tolist()
    fitting = Fitting(inside, outside, words, bank, readout)
    dial = fitting.repelling(group) if kind == "repel" else fitting.withholding(group, [])[1]
    setting = dial.at(6.0 if kind == "repel" else 1.0)
    edited = readout.with_editor(Editor(bank, [setting.operation]))
    before, after = (
        one.logits(sides[0].states_TD).softmax(-1) @ words for one in (readout, edited)
    )
    assert abs(setting.removed) > 0.01
    assert setting.removed == pytest.approx(float(1 - after.sum() / before.sum()), abs=0.02)


def test_damage_is_the_mean_of_the_rise_in_loss_and_the_kl(texts):
    lm, _, text = texts
    readout, draw = lm.model.readout(), torch.Generator().manual_seed(0)
    pushes, penalties = 0.5 * torch.randn(2, len(readout), generator=draw)
    amounts = torch.randn(len(text.targets_T), generator=draw).relu()
    logs = readout.logits(text.states_TD).log_softmax(-1)
    changes = (logs - amounts[:, None] * (pushes + penalties)).log_softmax(-1) - logs
    rise, kl = -changes.gather(1, text.targets_T[:, None]).sum(), -(logs.exp() * changes).sum()
    found = Response(Outlook.of(text, readout), 0 * pushes, pushes, penalties).damage(amounts)
    assert found == pytest.approx(float((rise + kl) / 2 / text.losses_T.sum()), rel=0.03)


def test_a_higher_goal_removes_more_and_is_met(facts_run):
    lm, left = load(facts_run), []
    for goal in (0.5, 0.95):
        found = suppress(facts_run, where={"kind": "fact"}, remove=goal, **FEW)
        assert goal <= found.report["removed"] < goal + 0.02 and not found.report["warnings"]
        [chosen] = [row for row in found.report["trade_off"] if row["chosen"]]
        assert chosen["removed"] == found.report["removed"]
        left.append(capital_probability(lm.with_edits(found.edit)) / capital_probability(lm))
    assert left[1] < min(0.3, left[0])


def test_a_limit_caps_a_goal_only_if_it_is_given(prism_command, facts_run, tmp_path):
    # Ordinary stories have foxes too, so removing them is dear.
    stories = [story["text"] for story in world.stories(80, 7)]
    foxes = [
        text.replace("owl", "fox").replace("bear", "fox") + " The fox." * 9 for text in stories
    ]
    (tmp_path / "like.txt").write_text("\n".join(foxes[:20]))
    command = ["suppress", facts_run, "--like", tmp_path / "like.txt", "--separator", "line"]
    command += ["--text-tokens", 800, "--samples", 0, "--remove", "98%", "--review"]
    free = prism_command(*command, "--json").json
    assert free["removed"] >= 0.98 and not any("out of reach" in one for one in free["notes"])
    [chosen] = [row for row in free["trade_off"] if row["chosen"]]
    capped = prism_command(*command, "--most-damage", chosen["damage"] / 3)
    assert "out of reach" in capped.err and "this edit" in capped.out


def test_only_the_default_limit_gives_way_to_a_goal():
    assert Wish(remove=0.9).limit is None
    assert Wish().limit == Wish(remove=0.9, most_damage=0.003).limit == 0.003


def test_an_attributions_sources_go_and_other_facts_stay(
    prism_command, facts_run, attributor, tmp_path
):
    (land, fact), *others = world.FACTS.items()
    found = attributor.attribute(*fact, by="document", top=1)
    (tmp_path / "found.json").write_text(json.dumps(found.to_dict()))
    command = ["suppress", facts_run, "--remove", 0.95, "--text-tokens", 3000, "--samples", 0]
    given = [*command, "--sources", tmp_path / "found.json"]
    prism_command(*given, "--out", tmp_path / "e.json", "--picture", tmp_path / "p.png")
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    edit = prism.Edit.load(tmp_path / "e.json")
    again = suppress(facts_run, sources=found, remove=0.95, text_tokens=3000)
    assert edit == again.edit and found.sources[0].id in again.report["notes"][0]
    assert found.sources[0].document in edit.made["where"]["id"]

    def kept(prompt, completion):
        before, after = (
            np.prod([token.probability for token in lm.explain(prompt, completion).tokens])
            for lm in (attributor.lm, attributor.lm.with_edits(edit))
        )
        return after / before

    assert kept(*fact) < 0.25 < 0.8 < np.median([kept(*other) for _, other in others]), land
    assert "exists" in prism_command(*given, "--review", "--picture", tmp_path / "p.png").error
    (tmp_path / "found.json").write_text('{"by": "document"}')
    assert "found.json is not one attribution" in prism_command(*given, "--review").error
    with pytest.raises(prism.PrismError, match="`sources` is not one attribution"):
        suppress(facts_run, sources=found.sources)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"remove": 90}, "between 0 and 1"),
        ({"remove": float("nan")}, "between 0 and 1"),
        ({"remove": 0.5, "strength": 1}, "not both"),
        ({"picture": "p.jpg"}, ".png"),
    ],
)
def test_a_wish_that_cannot_be_met_is_refused(facts_run, settings, message):
    with pytest.raises(prism.PrismError, match=message):
        suppress(facts_run, keywords="fox", **settings)


def test_sources_that_scored_little_are_pointed_out(tmp_path):
    def notes(*scores):
        sources = [
            {"id": f"d{n}", "document": f"d{n}", "copies": [], "score": score}
            for n, score in enumerate(scores)
        ]
        (tmp_path / "found.json").write_text(json.dumps({"by": "document", "sources": sources}))
        return listed_sources(tmp_path / "found.json").notes()

    assert notes(1.4, 0.3) == ["The edit is for d0, d1."]
    _, weak = notes(1.4, 1.3, 0.16, 0.13, 0.1)
    assert "last 3" in weak and "top=2" in weak


@pytest.mark.parametrize("before, after, is_warned", [(1.8, 3.4, True), (0.03, 0.09, False)])
def test_a_goal_that_ruins_ordinary_text_is_a_warning(before, after, is_warned):
    text = {"loss_before": before, "loss_after": after, "rise": after / before - 1}
    report = {"removed": 0.99, "strength": 1, "behaviour": None, "text": text}
    assert bool(_warnings(report, Wish(remove=0.99))) == is_warned
