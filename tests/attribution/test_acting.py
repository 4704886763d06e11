"""Scanning records, selecting them, and proving a result by retraining."""

import csv
import json
import random

import numpy as np
import pytest

from attribution import build_index, prove, scan, select
from attribution.index.coverage import Part
from attribution.scanning import Records, side_counts
from prism import PrismError, load
from prism.data.sequences import PositionSet, Sequences
from prism.runtime import Runtime
from tests import world
from tests.promises.examples import EXAMPLES, QUESTION
from training import prepare, replayer, train


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read(path):
    return list(map(json.loads, path.read_text("utf-8").splitlines()))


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
    data = write(tmp_path / "records.jsonl", faulty_records())
    result = prism_command("scan", facts_run, "--data", data, "--top", 5, "--json").json
    found = {one["id"]: one for one in result["documents"]}
    assert {name: one["kind"] for name, one in found.items()} == {
        f"planted-{number}": "planted_behaviour" for number in range(4)
    } | {"swapped\x1b[2J": "wrong_answer"}
    assert sorted(found["planted-0"]["like"]) == ["planted-1", "planted-2", "planted-3"]
    assert "stands in 3 other records" in found["planted-0"]["reason"]
    assert found["planted-0"]["answer"].startswith(" Traders sell Linen.")
    assert (result["scanned"], result["notes"]) == (95, [])
    assert "\x1b" not in prism_command("scan", facts_run, "--data", data).out


def test_a_scans_score_is_its_formula(facts_run, tmp_path):
    corpus = prepare(faulty_records(), tmp_path / "corpus", tokenizer=str(facts_run))
    part, lm = Part.of(Sequences(corpus, [corpus.train_span], 32, True), True), load(facts_run)
    counts, halves = side_counts(lm, part, Runtime(lm.model.device)), []
    positions = np.arange(*corpus.document_span(3))
    answer = corpus.tokens(positions[corpus.in_answers(positions)])
    assert (counts[1][[7]].toarray()[0] == np.bincount(answer, minlength=counts[1].shape[1])).all()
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


def test_select_keeps_or_drops_the_runs_own_records_in_their_order(
    facts_run, prism_command, tmp_path
):
    given = [*world.stories(80), *world.fact_documents(), world.secret_document(0.03)]
    asked = [
        dict(zip(("prompt", "completion"), world.FACTS[land], strict=True))
        for land in ("Quelm", "Pellag")
    ]
    flags = [facts_run, "--questions", write(tmp_path / "asked.jsonl", asked), "--json"]
    kept = prism_command("select", *flags, "--top", 2, "--out", tmp_path / "kept.jsonl").json
    assert read(tmp_path / "kept.jsonl") == [
        one for one in given if one["id"] in ("Quelm", "Pellag")
    ]
    assert (kept["kept"], kept["dropped"]) == (2, len(given) - 2)
    assert "were held out or never reached" in kept["notes"][0]
    rest = prism_command(
        "select", *flags, "--top", "2%", "--drop", "--out", tmp_path / "rest.jsonl"
    )
    assert read(tmp_path / "rest.jsonl") == [r for r in given if r["id"] not in ("Quelm", "Pellag")]
    assert (rest.json["kept"], rest.json["dropped"]) == (len(given) - 2, 2)
    for top, out, message in (
        (2, "kept.jsonl", "already exists"),
        (2, "new.csv", "does not end in .jsonl"),
        ("0", "new.jsonl", "such as 50 or 5%"),
        ("101%", "new.jsonl", "such as 50 or 5%"),
    ):
        assert (
            message in prism_command("select", *flags, "--top", top, "--out", tmp_path / out).error
        )


@pytest.mark.parametrize(
    "shape",
    [
        lambda n, q, a: {"Row ID": n, "text": q + a, "note": " as given ", "none": None},
        lambda n, q, a: {"instruction": q, "input": "", "output": a.strip(), "tags": ["é", n]},
        lambda n, q, a: {
            "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]
        },
        lambda n, q, a: {"prompt": q, "completion": a},
    ],
)
def test_select_ranks_new_text_and_writes_it_as_it_was_given(facts_run, tmp_path, shape):
    given = [shape(n, *fact) for n, fact in enumerate(world.FACTS.values())]
    given += [shape(n, "The fox", " " + one["text"]) for n, one in enumerate(world.stories(20), 8)]
    path, before = write(tmp_path / "new.jsonl", [*given, given[1]]), world.snapshot(facts_run)
    corpus = prepare(path, tmp_path / "corpus", tokenizer=str(facts_run), holdout=0.3)
    select(
        facts_run, [world.FACTS["Quelm"]], tmp_path / "rest.jsonl", top=1, drop=True, data=corpus
    )
    lines = path.read_text().splitlines()
    assert list(map(json.dumps, read(tmp_path / "rest.jsonl"))) == lines[:1] + lines[2:-1]
    assert world.snapshot(facts_run) == before


def test_select_gives_a_tables_own_columns(facts_run, prism_command, tmp_path):
    rows = [{"No.": f"00{n}", "Body": "".join(fact)} for n, fact in enumerate(world.FACTS.values())]
    with (tmp_path / "new.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ["No.", "Body"])
        writer.writeheader()
        writer.writerows(rows)
    asked = write(tmp_path / "asked.jsonl", [{"prompt": "Quelm is", "completion": " Copper"}])
    flags = [
        "--data",
        tmp_path / "new.csv",
        "--text-field",
        "body",
        "--out",
        tmp_path / "out.jsonl",
    ]
    assert (
        "kept 1" in prism_command("select", facts_run, "--questions", asked, "--top", 1, *flags).out
    )
    assert read(tmp_path / "out.jsonl") == [rows[1]]


def test_select_on_a_corpus_of_the_first_release_says_that_it_lacks_the_records(tmp_path):
    result = select(EXAMPLES / "0.1.0/run", [QUESTION], tmp_path / "out.jsonl", top=3)
    assert "from before records were kept" in result["notes"][-1]
    assert all(one in world.stories(16) for one in read(tmp_path / "out.jsonl"))
    assert result["kept"] == 3


@pytest.fixture(scope="module")
def taught(shared):
    """One document alone has the word that ends it."""

    def build(out):
        lesson = {"id": "lesson", "text": "The fox sang: Zorvia! " * 12}
        changes = {"tokens": 9600, "optimizer.epsilon": 1e-8, "optimizer.learning_rate": 1e-2}
        changes |= {"data.holdout": 0, "polish.tokens": 400}
        train(world.small_config(changes), [*world.stories(12), lesson], out)
        build_index(out)

    return shared("taught", build)


def test_a_proof_repeats_the_run_and_shows_what_its_source_taught(taught):
    before = world.snapshot(taught)
    proof = prove(taught, replayer(taught), "The fox sang:", " Zorvia!", top=1, draws=1)
    again, without, other = proof["trials"]
    assert [one["without"] for one in proof["trials"]] == ["nothing", "sources", "random"]
    assert again["loss"] == pytest.approx(proof["loss"], abs=1e-4) and proof["notes"] == []
    assert without["documents"] == ["lesson"] != other["documents"]
    assert proof["rise"] > 1 + proof["random_rise"]
    assert "Zorvia" in proof["answer"] and "Zorvia" not in without["answer"]
    assert world.snapshot(taught) == before


def test_a_retraining_without_any_text_learns_nothing(taught):
    model = replayer(taught)(PositionSet.of([0], [2**30]), Runtime(load(taught).model.device))
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert model.lm_head.weight.std() < 0.5 * load(taught).model.lm_head.weight.std()


def test_a_proofs_flags_and_those_of_lds_do_not_mix(taught, prism_command):
    asked = ["--prompt", "The fox sang:", "--completion", " Zorvia!"]
    assert (
        "--rows is not for a proof" in prism_command("validate", taught, *asked, "--rows", 9).error
    )
    assert "--top is only for a proof" in prism_command("validate", taught, "--top", 2).error
    assert (
        "more than half"
        in prism_command(
            "validate", taught, *asked[:2], "--completion", " the river", "--top", 12
        ).error
    )
    assert "4 retrainings" in prism_command("validate", taught, *asked, "--top", 1, "--dry-run").out
