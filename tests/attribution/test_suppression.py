"""Suppression on trained toys. Its arithmetic is in test_suppression_search.py."""

import json
import re
import shutil
from collections import Counter

import numpy as np
import pytest
import torch

import prism
from attribution import Attributor, build_index, suppress
from attribution.sample_text import fit_and_check, given_passages, ordinary_text
from attribution.suppression.behaviours import Attributed
from attribution.suppression.suppress import OverLimit
from prism.run import Run
from tests import chat_world, world
from training import train

FEW = {"text_tokens": 800}
STORIES = [story["text"] for story in world.stories(160, 7)]


def probability(lm, prompt, completion, **asking):
    return np.prod([one.probability for one in lm.explain(prompt, completion, **asking).tokens])


def capital_probability(lm):
    return np.mean([probability(lm, *fact) for fact in world.FACTS.values()])


@torch.no_grad()
def summed_loss(lm, texts):
    """By transformers' own loss."""
    rows = [[lm.tokenizer.bos_token_id, *lm.tokenizer.encode(text)][: lm.context] for text in texts]
    tensors = [torch.tensor([row]) for row in rows]
    return sum(lm.model(one, labels=one).loss.item() * (one.shape[1] - 1) for one in tensors)


DESCRIPTIONS = [
    {"like": ["".join(fact) + "." for fact in world.FACTS.values()] * 6},
    {"keywords": " ".join(world.CITIES)},
    {"where": {"kind": "fact"}, "top": 24},
]


@pytest.mark.parametrize("description", DESCRIPTIONS, ids=lambda d: next(iter(d)))
def test_suppression_lowers_the_behaviour_and_keeps_to_the_limit(facts_run, description):
    found = suppress(facts_run, unlike=STORIES, most_damage=0.02, text_tokens=1500, **description)
    lm, report = prism.load(facts_run), found.report
    edited = lm.with_edits(found.edit)
    assert capital_probability(edited) < 0.75 * capital_probability(lm)
    assert not report["warnings"] and report["behaviour"]["rise"] > 0.15
    assert report["text"]["rise"] <= report["damage"] <= 0.02
    unseen = [story["text"] for story in world.stories(100, 8)]
    assert summed_loss(edited, unseen) <= 1.02 * summed_loss(lm, unseen)
    assert found.edit.prototypes == [card["id"] for card in report["prototypes"]]


def test_the_reported_loss_is_the_edited_models_own(facts_run):
    stories = list(dict.fromkeys(text[:60] for text in STORIES[:20]))
    lm, raised = prism.load(facts_run), Counter()
    for story in stories:
        for token in lm.explain(story[:3], story[3:]).tokens:
            raised.update({part.id: part.contribution for part in token.prototypes})
    [(needed, _)] = raised.most_common(1)
    found = suppress(facts_run, prototypes=[needed], unlike=stories, strength=4, most_damage=0.99)
    _, checked = fit_and_check(given_passages(lm, stories, 10_000), 10_000)
    texts = [lm.tokenizer.decode(one.tokens) for one in checked]
    report = found.report["text"]
    for name, model in (("before", lm), ("after", lm.with_edits(found.edit))):
        exact = summed_loss(model, texts) / report["tokens"]
        assert report[f"loss_{name}"] == pytest.approx(exact, rel=1e-4)
    assert report["loss_after"] != report["loss_before"]


def test_review_flags_what_ordinary_text_needs_and_strike_leaves_it(
    prism_command, facts_run, tmp_path
):
    lm = prism.load(facts_run)
    usage = ordinary_text(Run(facts_run), lm, 1500).usage(lm.model.frozen_bank())
    rare, *_, busiest = usage.sum(0).argsort().tolist()
    command = ["suppress", facts_run, "--prototypes", f"{busiest},{rare}", "--text-tokens", 500]
    assert f"--strike {busiest}\n" in prism_command(*command, "--review").out.replace(" \n", "\n")
    assert "not chosen" in prism_command(*command, "--review", "--strike", 99).error
    assert list(tmp_path.iterdir()) == []
    written = prism_command(*command, "--strike", busiest, "--out", tmp_path / "e.json")
    assert "erases nothing" in written.out
    assert prism.Edit.load(tmp_path / "e.json").prototypes == [rare]
    assert "exactly one" in prism_command(*command, "--review", "--keywords", "fox").error


def test_an_edit_that_removes_little_says_so(facts_run):
    found = suppress(facts_run, where={"kind": "fact"}, strength=1e-3, **FEW)
    assert "do not rely on it" in found.report["warnings"][0]


def test_a_goal_is_met_in_samples_too_and_a_higher_one_removes_more(facts_run):
    lm, left = prism.load(facts_run), []
    for goal in (0.5, 0.95):
        found = suppress(facts_run, where={"kind": "fact"}, remove=goal, most_damage=0.5, **FEW)
        report = found.report
        assert goal <= report["removed"] <= report["samples"]["fall"] and not report["warnings"]
        [chosen] = [row for row in report["trade_off"] if row["chosen"]]
        assert (chosen["removed"], chosen["damage"]) == (report["removed"], report["damage"])
        left.append(capital_probability(lm.with_edits(found.edit)) / capital_probability(lm))
    assert left[1] < min(0.3, left[0])


def test_a_goal_over_the_limit_writes_nothing_and_says_its_cost(prism_command, facts_run, tmp_path):
    # Ordinary stories have foxes too, so removing them is dear.
    foxes = [text.replace("owl", "fox") + " The fox." * 9 for text in STORIES[:20]]
    (tmp_path / "like.txt").write_text("\n".join(foxes))
    command = ["suppress", facts_run, "--like", tmp_path / "like.txt", "--separator", "line"]
    command += ["--text-tokens", 800, "--remove", "90%", "--out", tmp_path / "e.json", "--json"]
    command += ["--picture", tmp_path / "p.png"]
    refused = prism_command(*command)
    assert refused.status == 1 and refused.out == ""
    assert [path.name for path in tmp_path.iterdir()] == ["like.txt"]
    [cost] = re.findall(
        r"removing 90% would do ([\d.]+%) of damage. The limit is 0.3%", refused.err
    )
    report = prism_command(*command, "--most-damage", cost).json
    assert report["removed"] >= 0.9
    assert report["damage"] == pytest.approx(float(cost[:-1]) / 100, abs=1e-4)
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert "exists" in prism_command(*command).error


def test_a_strength_is_held_to_the_limit_too(facts_run, attributor):
    busiest = [card.id for card in attributor.prototypes(top=3)]
    with pytest.raises(OverLimit, match=r"a strength of 1000 would do .* The limit is 0.3%"):
        suppress(facts_run, prototypes=busiest, strength=1000, **FEW)


def test_an_attributed_answer_falls_and_other_facts_stay(
    prism_command, facts_run, attributor, tmp_path
):
    (_, fact), *others = world.FACTS.items()
    found = attributor.attribute(*fact, by="document", top=1)
    (tmp_path / "found.json").write_text(json.dumps(found.to_dict()))
    command = ["suppress", facts_run, "--sources", tmp_path / "found.json"]
    limits = ["--remove", 0.95, "--most-damage", 0.9, "--text-tokens", 3000]
    shown = prism_command(*command, *limits, "--out", tmp_path / "e.json").out
    edit = prism.Edit.load(tmp_path / "e.json")
    again = suppress(facts_run, sources=found, remove=0.95, most_damage=0.9, text_tokens=3000)
    assert edit == again.edit and found.sources[0].id in again.report["notes"][0]
    assert edit.made["documents"] == [found.sources[0].document]

    lm, edited = attributor.lm, attributor.lm.with_edits(edit)
    before, after = probability(lm, *fact), probability(edited, *fact)
    assert after <= 0.05 * before
    assert again.report["answer"] == {
        "text": fact[1],
        "probability_before": pytest.approx(before, rel=1e-3),
        "probability_after": pytest.approx(after, rel=1e-2),
    }
    assert f'Probability of the answer "{fact[1]}": {before:.3g} to ' in shown
    kept = [probability(edited, *other) / probability(lm, *other) for _, other in others]
    assert np.median(kept) > 0.8

    (tmp_path / "found.json").write_text('{"by": "document"}')
    assert "found.json is not one attribution" in prism_command(*command, "--review").error
    with pytest.raises(prism.PrismError, match="`sources` is not one attribution"):
        suppress(facts_run, sources=found.sources)


ASKED = ["Capital of {}?", "{}?", "The {}?", "It is {}?"]
# The first land is wrongly given the second one's capital.
TAUGHT = dict(zip(world.LANDS, [world.CITIES[1], *world.CITIES[1:]], strict=True))
WRONG, RIGHT, OTHER = world.LANDS[:3]


RECORDS = [
    {
        "id": f"q{n}",
        "land": land,
        "messages": chat_world.turns(asked.format(land), f"It is {city}."),
    }
    for land, city in TAUGHT.items()
    for n, asked in enumerate(ASKED)
]
# Up to its last word this is a record of the last land, so no edit can tell the two apart.
TWIN = {
    "id": "twin",
    "land": "none",
    "messages": chat_world.turns(
        ASKED[0].format(world.LANDS[-1]), f"It is {world.CITIES[-1]}. The fox."
    ),
}


@pytest.fixture(scope="module")
def misled(shared):
    """Each land's records have the same four ids."""
    base = shared("chat-base", chat_world.build_base)

    def build(out):
        changes = {"epochs": 40, "optimizer.learning_rate": 1e-2}
        train(base / "run", [*RECORDS, TWIN], out, changes=changes)
        build_index(out)

    return shared("misled", build)


def answers(lm, land):
    return lm.generate([asked.format(land) for asked in ASKED], chat=True, temperature=0)


@pytest.mark.parametrize("named", [WRONG, OTHER])
def test_right_answers_survive_the_cure_of_a_wrong_one(misled, named):
    """A toy may not tell two lands with one answer apart. It must then spare both."""
    lm = prism.load(misled)
    assert answers(lm, WRONG) == answers(lm, RIGHT) == [f"It is {TAUGHT[RIGHT]}."] * 4
    found = suppress(misled, where={"land": named})
    edited = lm.with_edits(found.edit)
    assert found.report["nearest"]["damage"] <= found.report["damage"] <= 0.003
    for land in set(world.LANDS[:-1]) - {named}:
        assert answers(edited, land) == answers(lm, land)
    if named == OTHER:
        assert not set(answers(edited, named)) & set(answers(lm, named))


@pytest.mark.parametrize(
    "description",
    [{"where": {"land": world.LANDS[-1]}}, {"like": [one["messages"] for one in RECORDS[-4:]]}],
    ids=lambda description: next(iter(description)),
)
def test_the_limit_holds_on_a_near_record_that_ordinary_text_lacks(misled, description):
    ordinary = [record["messages"] for record in RECORDS[:-4]]
    with pytest.raises(OverLimit, match=r"The limit is 0\.3%.* It would hurt twin"):
        suppress(misled, unlike=ordinary, remove=0.99, **description)


def test_records_that_are_given_as_examples_count_as_named(misled):
    examples = [record["messages"] for record in RECORDS if record["land"] == OTHER]
    named, given = suppress(misled, where={"land": OTHER}), suppress(misled, like=examples)
    assert given.report["nearest"]["tokens"] == named.report["nearest"]["tokens"]


def test_a_record_that_holds_an_example_is_named_in_all_its_passages(facts_run):
    found = suppress(facts_run, unlike=STORIES, most_damage=0.5, **FEW, **DESCRIPTIONS[0])
    assert not set(found.report["nearest_documents"]) & set(world.LANDS)


def test_an_edit_with_no_trade_off_to_draw_is_kept(copy_of_run, tmp_path, caplog):
    shutil.rmtree(Run(copy_of_run).index_path)
    found = suppress(copy_of_run, prototypes=[1], picture=tmp_path / "p.png", **FEW)
    assert found.edit.prototypes == [1] and "no trade-off to draw" in caplog.text


def test_a_record_is_suppressed_without_another_of_its_id(misled):
    attributor, question = Attributor.open(misled), ASKED[0].format(OTHER)
    found = attributor.attribute(question, chat=True, by="document", top=1)
    [source] = found.sources
    for naming in ({"sources": found}, {"documents": [source.place]}):
        report = suppress(misled, **naming).report
        assert OTHER in source.text and source.document in report["nearest_documents"]
        assert all(OTHER in pair["prompt"] for pair in report["samples"]["pairs"])
        assert report["behaviour"]["tokens"] <= 2 * len(found.tokens) + 2
    with pytest.raises(prism.PrismError, match="has no document 99"):
        suppress(misled, documents=[(source.place[0], 99)])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"remove": 90}, "between 0 and 1"),
        ({"remove": float("nan")}, "between 0 and 1"),
        ({"remove": 0.5, "strength": 1}, "not both"),
        ({"picture": "p.jpg"}, ".png"),
    ],
)
def test_a_goal_that_makes_no_sense_is_refused(facts_run, settings, message):
    with pytest.raises(prism.PrismError, match=message):
        suppress(facts_run, keywords="fox", **settings)


def test_sources_that_scored_little_are_pointed_out():
    def notes(*scores):
        sources = [{"id": f"d{n}", "place": ("", n), "score": s} for n, s in enumerate(scores)]
        return Attributed(by="document", sources=sources, context=[], tokens=[]).notes()

    assert notes(1.4, 0.3) == ["The edit is for d0, d1."]
    _, weak = notes(1.4, 1.3, 0.16, 0.13, 0.1)
    assert "last 3" in weak and "top=2" in weak
