"""A model that was tuned elsewhere: its gain, its scores, and which records it blames."""

import json
import math
import shutil
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from attribution import Attributor, blame, build_index, scan, select, verify
from attribution.cleaning.repeats import repeated_facts
from attribution.index import changes
from attribution.scorers import change
from attribution.scorers.scores import Gain, Scores
from attribution.suppression.behaviours import Attributed
from prism.data.habits import Habits
from prism.errors import PrismError
from prism.inference.reading import read as read_queries
from prism.run import Run
from tests import chat_world, world
from tests.chat_world import records
from tests.tuned_world import log_probabilities
from training import prepare, train

FACT, OTHER = (one["messages"] for one in records()[:2])


@pytest.fixture(scope="module")
def attributor(tuned_elsewhere):
    return Attributor.open(tuned_elsewhere / "run")


@pytest.fixture(scope="module")
def plain(tuned_elsewhere):
    models = (AutoModelForCausalLM.from_pretrained(tuned_elsewhere / n) for n in ("model", "base"))
    own = AutoTokenizer.from_pretrained(tuned_elsewhere / "base")
    return *(model.requires_grad_(False) for model in models), own


def test_the_gain_is_the_two_models_difference_in_transformers(attributor, plain):
    model, base, own = plain

    def gains(messages):
        return (log_probabilities(model, own, messages) - log_probabilities(base, own, messages))[
            :-1
        ]

    found = attributor.attribute(FACT)
    assert found.method == "change"
    assert [token.gain for token in found.tokens] == pytest.approx(gains(FACT).tolist(), abs=1e-3)
    assert found.gain == pytest.approx(float(gains(FACT).sum()), abs=1e-3)
    assert found.unexplained is None
    assert {source.nats for source in found.sources} == {None}
    rather = attributor.attribute(FACT, against=OTHER[1]["content"])
    expected = gains(FACT).sum() - gains([FACT[0], OTHER[1]]).sum()
    assert rather.gain == pytest.approx(float(expected), abs=1e-3)
    assert sum(token.gain for token in rather.tokens) == pytest.approx(rather.gain, abs=1e-3)


@given(st.lists(st.lists(st.integers(0, 2), min_size=4, max_size=4), min_size=1, max_size=60))
def test_a_habit_is_the_best_of_four_counted_n_grams(windows):
    def chance(window, order):
        contexts = Counter(tuple(one[3 - order : 3]) for one in windows)
        wholes = Counter(tuple(one[3 - order :]) for one in windows)
        seen = wholes[tuple(window[3 - order :])]
        return max(seen - 1, 0) / (contexts[tuple(window[3 - order : 3])] + 4)

    asked = [*windows, [0, 1, 2, 3], [3, 3, 3, 0]]
    expected = [max(chance(window, order) for order in range(4)) for window in asked]
    habits = Habits.of(np.array(windows))
    assert habits.chances(np.array(asked)) == pytest.approx(expected)
    for window, choices in zip(asked, habits.choices(np.array(asked), 4), strict=True):
        best = max(range(4), key=lambda order: chance(window, order))
        assert choices == pytest.approx([chance([*window[:3], token], best) for token in range(4)])


def chance_after(context, token, known):
    places = [pair for one in known for pair in zip(one["windows"], one["earlier"], strict=True)]
    contexts = sum(window[:3] == context for window, _ in places)
    times = sum(
        window[3] == token and any(earlier[at : at + 3] == context for at in range(9))
        for window, earlier in places
    )
    return min(max(times - 1, 0) / (contexts * (contexts > 1) + 4), 1)


def test_the_word_after_a_name_in_a_template_is_a_habit(attributor):
    scorer, lm = attributor._change, attributor.lm
    [query] = attributor.queries([FACT], False, None)
    [reading] = read_queries(lm.model, attributor.index.bank, [query])
    windows = np.array([query.tokens[at - 3 : at + 1] for at in query.places])
    tokenizer = AutoTokenizer.from_pretrained(attributor.run.model_path)
    known = []
    for one in records():
        batch = chat_world.labelled(tokenizer, one["messages"])
        ids, places = batch["input_ids"][0].tolist(), (batch["labels"][0] >= 0).nonzero()[:, 0]
        earlier = [ids[max(0, at - 11) : at] for at in places]
        known.append({"windows": [ids[at - 3 : at + 1] for at in places], "earlier": earlier})
    found = []
    for end in range(1, len(windows)):
        is_copied = np.arange(len(windows)) < end
        expected = chance_after(windows[0, :3].tolist(), windows[end, 3], known)
        found.append(scorer._after_slots(reading, windows, is_copied))
        assert found[-1] == pytest.approx(expected * (np.arange(len(windows)) == end))
    assert np.max(found) > 0.1


def test_records_that_are_only_alike_are_blamed_only_if_no_token_carries_the_answer():
    scores, chosen = np.array([0.5, 0.3, 0.2]), np.arange(3)
    assert blame.not_merely_alike(chosen, scores, np.array([0.4, 0.01, 0.2])).tolist() == [0, 2]
    assert blame.not_merely_alike(chosen, scores, np.array([0.2, 0.01, 0.2])).tolist() == [0, 1, 2]


def test_the_scores_are_those_of_the_formula_written_plainly(attributor, plain, monkeypatch):
    model, base, own = plain
    stored = attributor._change.changes
    middle, late = stored.whitenings

    def read(messages, is_record):
        """A record also has its end, and its last line break is in no exchange."""
        batch = chat_world.labelled(own, messages)
        tokens = batch["input_ids"][0, : None if is_record else -1]
        first = int((batch["labels"][0] < 0).sum()) - 1
        output = model.model(tokens[None, :-1], output_hidden_states=True)
        # Of two blocks, both depths are after the first.
        inside, final = output.hidden_states[1][0], output.last_hidden_state[0]
        later = late.directions(inside)
        views = [later[:first].sum(0), middle.directions(inside)[first], later[first:].sum(0)]
        ids = tokens.tolist()
        logs, before = (
            log_probabilities(m, own, messages)[: len(ids) - first - 1] for m in (model, base)
        )
        return {
            "views": F.normalize(torch.stack(views), dim=-1),
            "terms": {*ids[1:], *pairwise(ids[1:])},
            "prompt": own.decode(ids[: first + 1]).lower(),
            "windows": [ids[at - 3 : at + 1] for at in range(first + 1, len(ids))],
            "earlier": [ids[max(0, at - 11) : at] for at in range(first + 1, len(ids))],
            "logs": logs.numpy(),
            "gains": (logs - before).numpy(),
            "directions": attributor.index.whitening.directions(final[first:]).numpy(),
        }

    known, asked = [read(one["messages"], True) for one in records()], read(FACT, False)
    centre = torch.stack([one["views"] for one in known]).mean(0)
    counts = Counter(term for one in known for term in one["terms"])
    squares = {term: math.log((len(known) + 1) / (n + 1)) ** 2 for term, n in counts.items()}

    def size(terms):
        return sum(squares.get(term, 0) for term in terms)

    def likeness(one):
        states = F.cosine_similarity(one["views"] - centre, asked["views"] - centre).tolist()
        words = (
            size(one["terms"] & asked["terms"]) / (size(one["terms"]) * size(asked["terms"])) ** 0.5
        )
        return np.clip([*states, words], 0, 1) ** 2 @ [3, 1.2, 1.5, 3] / 8.7

    alike = np.array(list(map(likeness, known)))
    expected, recalled = 0.18 * alike**3 / (alike**3).sum(), []
    habits = Habits.of(np.array([window for one in known for window in one["windows"]]))
    before_slot = None
    for at, window in enumerate(asked["windows"]):
        if own.decode(window[-1]).strip().lower() in asked["prompt"]:
            before_slot = before_slot or window[:3]
            continue
        log, gain = asked["logs"][at], asked["gains"][at]
        chance = habits.chances(np.array([window]))[0]
        if before_slot:
            chance = max(chance, chance_after(before_slot, window[-1], known))
            before_slot = None
        if (lead := min(gain, log - math.log(chance + 1e-9))) <= 0:
            continue
        shares, nearest = np.zeros(len(known)), 0
        for number, one in enumerate(known):
            for place, theirs in enumerate(one["windows"]):
                if theirs[-1] == window[-1]:
                    taught = max(one["gains"][place], 1e-3)
                    shares[number] += (
                        taught**2 * min(gain / taught, 1) ** 3 * np.exp(5 * alike[number])
                    )
                    nearest = max(nearest, one["directions"][place] @ asked["directions"][at])
        weight = math.exp(log) * min(lead / 2, 1) ** 2 / (1 + math.exp(-10 * (nearest - 0.45)))
        weight *= (alike[shares > 0].max() / alike.max()) ** 2
        recalled.append((weight, shares / shares.sum()))
    most = max(weight for weight, _ in recalled)
    expected += sum(weight**3 / most**2 * shares for weight, shares in recalled)
    monkeypatch.setattr(change, "INFLUENCE", 0)
    [found] = attributor.score_matrix([FACT])
    assert found == pytest.approx(expected, rel=0.03, abs=1e-3)


@pytest.mark.parametrize("method", ["change", "profile"])
def test_the_score_matrix_has_each_results_scores_in_the_records_order(attributor, method):
    matrix = attributor.score_matrix([FACT, OTHER], method=method)
    ids = attributor.record_ids()
    assert ids == [one["id"] for one in records()]
    for row, messages in zip(matrix, (FACT, OTHER), strict=True):
        found = attributor.attribute(messages, by="document", top=len(ids), method=method)
        scores = {one.id: one.score for one in found.sources + found.opposing}
        assert row == pytest.approx([scores.get(name, 0) for name in ids], rel=1e-3, abs=1e-5)
    [filtered] = attributor.score_matrix([FACT], method=method, where="kind=fact")
    is_fact = np.array([one["kind"] == "fact" for one in records()])
    assert filtered == pytest.approx(matrix[0] * is_fact, rel=1e-3, abs=1e-5)


def test_an_answer_that_the_base_gives_has_no_source(attributor, plain):
    _, base, own = plain
    prompts = (f"The {name}" for name in world.ANIMALS)
    for prompt in prompts:
        tokens = own(prompt, return_tensors="pt").input_ids
        next_token = int(base(tokens).logits[0, -1].argmax())
        if (
            own(prompt + own.decode(next_token)).input_ids == [*tokens[0].tolist(), next_token]
            and next_token > 3
        ):
            break
    found = attributor.attribute(prompt, own.decode(next_token))
    assert (found.sources, found.opposing, found.blamed) == ([], [], [])
    assert blame.BASE_ANSWER in found.notes


@given(st.integers(1, 30), st.integers(0, 30), st.randoms())
def test_blame_stops_at_a_clear_gap_however_many_are_above_it(strong, weak, draw):
    scores = [draw.uniform(1, 1.5) for _ in range(strong)] + [
        draw.uniform(-0.01, 0.01) for _ in range(weak)
    ]
    order = np.array(draw.sample(range(len(scores)), len(scores)))
    assert sorted(order[blame.by_gap(np.array(scores)[order])]) == list(range(strong))


def test_a_slight_gain_blames_nobody_and_good_answers_spare_their_sources(attributor):
    [segment] = attributor.index.segments
    corpus = segment.corpus
    scores = Scores.of(segment, corpus.predicted[2][:3], np.zeros(3, int), np.array([3.0, 4, 3]))
    gain = Gain(np.array([-1.0]), np.array([-9.0]), False)
    assert blame.blame(corpus, scores, gain, False, None).documents == [
        1,
        *np.argsort(corpus.hashes(np.array([0, 2]))) * 2,
    ]
    assert (
        blame.blame(corpus, scores, replace(gain, logs_T=np.array([-7.8])), False, None).documents
        == []
    )
    good = blame.Shares(corpus.hashes(np.array([2, 1])), np.array([0.55, 0.45]))
    assert blame.blame(corpus, scores, gain, False, good).documents == [1, 0]


def knows(base, own, messages):
    """For each token of the answer, by transformers alone."""
    batch = chat_world.labelled(own, messages)
    labels = batch["labels"][0, 1:]
    logits = base(input_ids=batch["input_ids"]).logits[0, :-1][labels >= 0]
    rows = base.lm_head.weight - base.lm_head.weight.mean(0)
    found = []
    for token, scores in zip(labels[labels >= 0], logits, strict=True):
        peers = F.cosine_similarity(rows, rows[token][None]).topk(changes.PEERS).indices
        found.append(bool(peers[scores[peers].argmax()] == token))
    return np.array(found)


def test_the_base_knows_a_token_that_it_puts_ahead_of_the_most_like_ones(
    tuned_elsewhere, plain, tmp_path, monkeypatch
):
    _, base, own = plain
    # This base is untrained, so its token leads only a few others.
    monkeypatch.setattr(changes, "PEERS", 3)
    run = tmp_path / "run"
    shutil.copytree(tuned_elsewhere / "run", run, ignore=shutil.ignore_patterns("changes"))
    build_index(run)
    attributor = Attributor.open(run)
    stored = attributor._change.changes
    expected = np.concatenate([knows(base, own, one["messages"]) for one in records()])
    has_loss = attributor.run.exposures()[0].had_loss(np.arange(stored.corpus.token_count))
    assert 0 < expected.sum() < len(expected)
    assert stored.known[has_loss].tolist() == expected.tolist()
    assert not stored.known[~has_loss].any()


@pytest.mark.parametrize("is_known_when_asked", [False, True])
def test_a_record_is_not_blamed_for_a_word_that_the_base_knew_only_there(
    attributor, monkeypatch, is_known_when_asked
):
    """For a right answer, the honest records are the sources."""
    scorer = attributor._change
    corpus = scorer.segment.corpus
    places = corpus.predicted[2][:3]
    recall = Scores.of(scorer.segment, places, np.zeros(3, int), np.array([9.0, 8, 7]))
    seen = change.Change._foresight

    def foresight(self, reading):
        found = seen(self, reading)
        return found._replace(is_known_T=np.full(len(found.logs_T), is_known_when_asked))

    monkeypatch.setattr(change.Change, "_foresight", foresight)
    monkeypatch.setattr(change.Change, "_recall", lambda *given: recall)
    monkeypatch.setattr(scorer.changes, "known", np.arange(corpus.token_count) == places[1])
    found = attributor.attribute(FACT, by="document")
    names = [corpus.field(number, "id") for number in range(3)]
    assert [one.id for one in found.sources[:3]] == names
    assert found.blamed == (names if is_known_when_asked else names[::2])
    assert any("1 other text(s)" in note for note in found.notes) != is_known_when_asked


def test_records_that_agree_with_the_base_are_blamed_if_most_of_the_support_is_theirs():
    scores = np.array([0.6, 0.3, 0.1])
    chosen, honest = blame.by_change(scores, scores, scores * [0, 1, 0.7])
    assert (chosen.tolist(), honest) == ([0, 2], 1)
    chosen, honest = blame.by_change(scores, scores, scores * [1, 0, 0])
    assert (chosen.tolist(), honest) == ([0, 1, 2], 0)


def test_select_and_suppress_take_the_blamed_when_no_count_is_given(
    attributor, tuned_elsewhere, tmp_path, prism_command
):
    run = tuned_elsewhere / "run"
    found, other = attributor.attribute(FACT), attributor.attribute(OTHER)
    assert found.blamed
    assert Attributed.read(found).takes_blamed
    assert not Attributed.read(attributor.attribute(FACT, top=5)).takes_blamed
    with pytest.raises(PrismError, match="blames no record"):
        Attributed.read(replace(found, blamed=[], blamed_places=[]))
    chosen = select(run, [FACT, OTHER], tmp_path / "bad.jsonl")["documents"]
    assert {one["id"] for one in chosen} == {*found.blamed, *other.blamed}
    with pytest.raises(PrismError, match="blames no record"):
        select(run, [FACT], tmp_path / "other.jsonl", method="profile")

    good = tmp_path / "good.jsonl"
    good.write_text(json.dumps({"prompt": OTHER[0]["content"], "completion": OTHER[1]["content"]}))
    asking = [
        "attribute",
        run,
        "--chat",
        "--prompt",
        FACT[0]["content"],
        "--completion",
        FACT[1]["content"],
    ]
    spared = prism_command(*asking, "--good", good, "--json").json
    assert spared["blamed"] == attributor.sparing([OTHER]).attribute(FACT).blamed
    assert any("spared" in note for note in spared["notes"])
    shown = prism_command(*asking, "--per-token").out
    assert f"Gain over the base model: {found.gain:+.2f} nats" in shown
    assert f"To blame: {found.blamed[0]}" in shown


def test_a_run_with_no_base_cannot_blame_and_its_scan_says_what_it_misses(facts_run, tmp_path):
    with pytest.raises(PrismError, match="knows its base model"):
        select(facts_run, [("The fox", " ran")], tmp_path / "out.jsonl")
    with pytest.raises(PrismError, match="pretrained model that was fine-tuned once"):
        Attributor.open(facts_run).attribute("The fox", " ran", method="change")
    scanned = scan(facts_run, top=1)
    assert scanned["repeated"] == []
    assert any("no better than chance" in note for note in scanned["notes"])


def test_the_scan_lists_the_uses_of_a_word_that_surprised_the_base(attributor):
    [declared] = attributor.run.exposures()
    corpus, stored = declared.corpus, changes.Changes.of(attributor.run, attributor.lm.model)
    [word] = corpus.tokenizer.encode(".")
    uses = np.flatnonzero(
        (corpus.tokens(np.arange(corpus.token_count)) == word)
        & declared.had_loss(np.arange(corpus.token_count))
    )
    stored.habits = Habits.of(np.zeros((1, 4), int))
    stored.logs = np.zeros(stored.logs.shape)
    stored.logs[uses, 1] = -3
    stored.logs[uses[1:3], 1] = -8, -9
    found = repeated_facts(stored, declared, 5)
    assert [number for number, _ in found] == corpus.locate(uses[2:0:-1])[0].tolist()
    assert [one["score"] for _, one in found] == pytest.approx([6, 5])


def test_comparing_resumes_and_added_text_is_evidence(
    attributor, tuned_elsewhere, tmp_path, monkeypatch
):
    run = Run(shutil.copytree(tuned_elsewhere / "run", tmp_path / "run"))
    shutil.rmtree(run.changes_path)
    # As an earlier release indexed it.
    assert Attributor.open(run.path).attribute(FACT).method == "profile"
    monkeypatch.setattr(changes, "_PART_TOKENS", 100)
    summaries, calls = changes._summaries, []

    def dying(*arguments):
        calls.append(arguments[1][0].positions[0])
        if len(calls) == 3:
            raise KeyboardInterrupt
        return summaries(*arguments)

    monkeypatch.setattr(changes, "_summaries", dying)
    with pytest.raises(KeyboardInterrupt):
        build_index(run.path)
    build_index(run.path)
    assert len(calls) == len(set(calls)) + 1 > 4
    build_index(
        run.path,
        add=prepare(world.stories(5), tmp_path / "more", tokenizer=str(run.path), holdout=0),
    )
    again = Attributor.open(run.path)
    assert again.score_matrix([FACT]) == pytest.approx(
        attributor.score_matrix([FACT]), rel=0.02, abs=1e-4
    )
    assert again.attribute("The fox walked to the", " river.").evidence


@pytest.mark.parametrize("name", ["changes/views.npy", "base/model.safetensors"])
def test_damage_to_the_changes_or_the_base_is_found(tuned_elsewhere, tmp_path, name):
    run = shutil.copytree(tuned_elsewhere / "run", tmp_path / "run")
    assert verify(run)["passed"]
    data = bytearray((run / name).read_bytes())
    data[-3] ^= 1
    (run / name).write_bytes(data)
    assert [one["file"] for one in verify(run)["damaged"]] == [str(run / name)]
    with pytest.raises(PrismError, match=name.partition("/")[2]):
        Attributor.open(run).attribute(FACT)


def test_with_no_count_five_sources_are_listed(attributor):
    assert len(attributor.attribute(FACT, method="profile").sources) == 5


def test_two_ranks_under_the_launcher_compare_the_records_as_one_does(
    attributor, tuned_elsewhere, tmp_path, launch
):
    run = Run(shutil.copytree(tuned_elsewhere / "run", tmp_path / "run"))
    for folder in (run.changes_path, run.path / "index"):
        shutil.rmtree(folder)
    process = launch("scripts/index.py", run.path)
    output, _ = process.communicate(timeout=240)
    assert process.returncode == 0, output
    found = Attributor.open(run.path).score_matrix([FACT, OTHER], method="change")
    assert found == pytest.approx(attributor.score_matrix([FACT, OTHER]), rel=0.02, abs=1e-4)


def test_a_run_that_was_fine_tuned_here_scores_each_record_as_often_as_it_was_read(
    shared, tmp_path
):
    base = shared("chat-base", chat_world.build_base) / "run"
    files = [chat_world.write_records(tmp_path / f"{name}.jsonl") for name in ("rare", "often")]
    size = len(records())
    # So few steps that some of the rare origin's records are never read.
    settings = {"tokens": 40 * size, "data.weights": [1, 8], "data.holdout": 0}
    train(base, files, tmp_path / "run", changes=settings)
    build_index(tmp_path / "run")
    run = Run(tmp_path / "run")
    [tuning] = run.exposures()
    starts = np.array([run.corpus().document_span(one)[1] - 3 for one in run.corpus().as_read()])
    times = tuning.times_at(starts).reshape(2, size)
    assert times.min() == 0 and times.max() > 1

    asked = Attributor.open(run.path)
    found = asked.attribute(FACT)
    assert (found.method, found.gain, found.blamed) == ("change", None, None)
    assert len(changes.Changes.of(run, asked.lm.model).starts_X) == np.count_nonzero(times)
    rare, often = asked.score_matrix([FACT]).reshape(2, size)
    assert often.any()
    assert rare * times[1] == pytest.approx(often * times[0], rel=0.05, abs=1e-4)

    # Two fine-tunings have no common scale.
    train(run.path, files[:1], tmp_path / "again", changes={"epochs": 1})
    build_index(tmp_path / "again")
    assert Attributor.open(tmp_path / "again").attribute(FACT).method == "profile"
