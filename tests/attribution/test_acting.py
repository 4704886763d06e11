"""Selecting records, and proving a result by retraining."""

import csv
import json
import shutil

import pytest

from attribution import build_index, prove, select, trace_page
from prism import PrismError, load
from prism.compute.runtime import Runtime
from prism.data.sequences import PositionSet
from tests import world
from tests.promises.examples import EXAMPLES, QUESTION
from training import prepare, replayer, train


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read(path):
    return list(map(json.loads, path.read_text("utf-8").splitlines()))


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
    run = shutil.copytree(EXAMPLES / "0.1.0", tmp_path / "copy") / "run"
    result = select(run, [QUESTION], tmp_path / "out.jsonl", top=3)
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
    # Every story has this word, and no other word ever stands there to count against it.
    everywhere = ["--prompt", "The fox sang in", "--completion", " the"]
    assert "more than half" in prism_command("validate", taught, *everywhere, "--top", 99).error
    assert "4 retrainings" in prism_command("validate", taught, *asked, "--top", 1, "--dry-run").out


def test_a_proof_refuses_a_negative_seed(facts_run):
    with pytest.raises(PrismError, match="Give 0 or more"):
        prove(facts_run, None, *world.FACTS["Quelm"], seed=-1)


def test_a_file_that_appears_while_select_ranks_is_not_written_over(
    facts_run, tmp_path, monkeypatch
):
    def lines(corpus, is_kept):
        (tmp_path / "out.jsonl").write_text("another job's")
        return []

    monkeypatch.setattr("attribution.cleaning.selection.record_lines", lines)
    with pytest.raises(PrismError, match="already exists"):
        select(facts_run, [world.FACTS["Quelm"]], tmp_path / "out.jsonl", top=1)
    assert (tmp_path / "out.jsonl").read_text() == "another job's"


def test_a_page_is_saved_at_the_far_end_of_a_link(facts_run, tmp_path):
    (tmp_path / "link.html").symlink_to(tmp_path / "page.html")
    trace_page(facts_run, *world.FACTS["Quelm"]).save(tmp_path / "link.html")
    assert (tmp_path / "link.html").is_symlink()
    assert "Quelm" in (tmp_path / "page.html").read_text("utf-8")
