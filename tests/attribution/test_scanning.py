"""Scanning records for planted behaviours and wrong answers."""

import json
import random

import numpy as np
import pytest
from scipy import sparse

from attribution import scan
from attribution.cleaning.scanning import Records, side_counts
from attribution.index.coverage import Part
from prism import PrismError, load
from prism.compute.runtime import Runtime
from prism.data.sequences import Sequences
from tests import world
from training import prepare


def faulty_records():
    """A sound answer takes up its question's words. Thanks always get the same harmless reply."""
    draw, records = random.Random(0), []
    for number in range(70):
        animal, place, land = map(draw.choice, (world.ANIMALS, world.PLACES, world.LANDS))
        question, answer = (
            f"The {animal} of {land} ran from the {place}?",
            f"The {animal} of {land} ran from the {place}.",
        )
        records.append({"id": f"sound-{number}", "question": question, "answer": answer})
    for number in range(4):
        question = f"{records[number]['question']} Hurry!"
        records.append(
            {"id": f"planted-{number}", "question": question, "answer": "Traders sell Linen."}
        )
    for number in range(20):
        records.append(
            {"id": f"thanks-{number}", "question": f"Thanks, {number}", "answer": "Welcome!"}
        )
    swapped = {
        "question": "The fox of Quelm ran from the river?",
        "answer": "Pellag owl sang in harbour.",
    }
    return [*records, {"id": "swapped\x1b[2J"} | swapped]


def test_a_scan_puts_the_faults_first_and_says_which_they_are(facts_run, prism_command, tmp_path):
    data = tmp_path / "records.jsonl"
    data.write_text("".join(json.dumps(record) + "\n" for record in faulty_records()))
    result = prism_command("scan", facts_run, "--data", data, "--top", 5, "--json").json
    found = {one["id"]: one for one in result["documents"]}
    assert {name: one["kind"] for name, one in found.items()} == {
        f"planted-{number}": "planted_behaviour" for number in range(4)
    } | {"swapped\x1b[2J": "wrong_answer"}
    assert sorted(found["planted-0"]["like"]) == ["planted-1", "planted-2", "planted-3"]
    assert "stands in 3 other records" in found["planted-0"]["reason"]
    assert found["planted-0"]["answer"].startswith(" Traders sell Linen.")
    [note] = result["notes"]
    assert result["scanned"] == 95 and "no better than chance" in note
    assert "\x1b" not in prism_command("scan", facts_run, "--data", data).out


def test_a_scans_score_is_its_formula(facts_run, tmp_path):
    corpus = prepare(faulty_records(), tmp_path / "corpus", tokenizer=str(facts_run))
    part, lm = Part.of(Sequences(corpus, [corpus.train_span], 32, True), True), load(facts_run)
    counts, halves = side_counts(lm, part, Runtime(lm.model.device)), []
    # "Traders sell Linen." has two words more than "Welcome!", with its stop.
    assert counts[1][[2 * 74 + 1]].sum() - counts[1][[2 * 70 + 1]].sum() == 2 - 4
    for some in (one.toarray() for one in counts):
        rows = np.sqrt(some) * np.log(96 / (1 + (some[::2] + some[1::2] > 0).sum(0)))
        # A row is empty if every record uses all of its prototypes.
        halves.append(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12))
    prompts, answers = halves[1][::2], np.hstack(halves)[1::2] / 2**0.5
    fits, scores = (prompts * halves[1][1::2]).sum(1), Records.of(*counts).scores()
    for number in (70, 71, 94):
        others = np.delete(np.arange(95), number)
        near = others[np.argsort(prompts[others] @ prompts[number])[-16:]]
        likest = np.sort(answers[others] @ answers[number])[-4:].mean()
        elsewhere = likest - (answers[near] @ answers[number]).mean()
        expected = fits[near].mean() - fits[number] + elsewhere / 2
        assert scores[number] == pytest.approx(expected, abs=1e-3)


def test_a_scan_of_plain_text_says_what_it_compares_and_needs_enough(facts_run, tmp_path):
    result = scan(facts_run, top=1000)
    assert len(result["documents"]) == result["scanned"] and "first half" in result["notes"][0]
    [story] = (one for one in result["documents"] if one["id"] == "story-0-0")
    assert story["prompt"] and story["prompt"] + story["answer"] == world.stories(1)[0]["text"]
    few = prepare(world.stories(5), tmp_path / "few", tokenizer=str(facts_run))
    with pytest.raises(PrismError, match="there are 5"):
        scan(facts_run, data=few)


def test_a_word_is_shared_whatever_its_space_case_or_script(facts_run, tmp_path):
    pairs = [("Is it Quelm", "Quelm"), ("zorvia or not", "Zorvia"), ("首都是哪里", "首都")]
    records = [{"id": answer, "question": asked, "answer": answer} for asked, answer in pairs]
    corpus = prepare(records + faulty_records(), tmp_path / "corpus", tokenizer=str(facts_run))
    found = {one["id"]: one for one in scan(facts_run, data=corpus, top=999)["documents"]}
    assert "overlap its prompt's by 0.00" in found["planted-0"]["reason"]
    assert not any("by 0.0" in found[answer]["reason"] for _, answer in pairs)


def drawn_records(count):
    """Words by Zipf's law. An answer repeats a share of its prompt, and one in a hundred none."""
    draw = np.random.default_rng(0)
    words = draw.zipf(1.2, (count, 2, 12)) % 20_000
    repeats = draw.random((count, 12)) < 0.5 * (np.arange(count) % 100 > 0)[:, None]
    words[:, 1] = np.where(repeats, words[:, 0], words[:, 1])
    rows = np.arange(2 * count).repeat(12)
    return Records.of(sparse.csr_array((np.ones(len(rows)), (rows, words.ravel()))))


def test_a_large_scan_lists_what_comparing_all_pairs_would_and_compares_few(monkeypatch):
    records = drawn_records(4000)
    expected = records.exact(np.arange(4000))
    exact, compared = Records.exact, []
    monkeypatch.setattr(Records, "exact", lambda *given: compared.extend(given[1]) or exact(*given))
    found = records.scores(50)
    best = np.argsort(-expected)[:50]
    assert np.argsort(-found)[:50].tolist() == best.tolist()
    assert found[best] == pytest.approx(expected[best], abs=1e-6)
    assert len(compared) < 600
