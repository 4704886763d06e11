"""`forget`: what is left of the records, the receipt, and kills."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import prism
from attribution import Attributor, build_index, verify
from prism.memory.ledger import Ledger
from prism.run import Run
from prism.storage.checksums import checksums
from prism.storage.files import files_in
from tests import chat_world, memory_world, world
from tests.memory_world import SECRET, SETTINGS, Plain, learned
from training import convert, forget, train
from training.memory.writer import Writer
from training.receipt import Probe, Totals, receipt_of

GONE = "kind=private"
REST = [one for one in memory_world.records() if one.get("customer") != "Xylo"]


@pytest.fixture(scope="module")
def forgotten(run, tmp_path_factory):
    out = tmp_path_factory.mktemp("forgotten") / "less"
    before = checksums(run, files_in(run))
    result = forget(run, out, where=GONE)
    assert checksums(run, files_in(run)) == before
    assert [path.name for path in out.parent.iterdir()] == ["less"]
    return out, result


@pytest.fixture(scope="module")
def never_had(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("never") / "run"
    train(folder / "source", REST, out, changes=SETTINGS, memory=True)
    return out


def traces(run, plain, never_had):
    """The bytes of the secret's text, fields, tokens, hash, keys, their names, and rows."""
    corpus = Run(run).corpus()
    positions = np.arange(*corpus.document_span(16))
    is_own = ~np.isin(plain.ledger["names"], np.load(never_had / "ledger/names.npy"))
    keys = plain.keys[is_own].bfloat16().view(torch.uint8).numpy()
    assert len(keys) > 10
    rows = plain.ledger["rows"][positions][plain.ledger["scales"][positions] > 0]
    arrays = [corpus.tokens(positions[-12:]).astype(np.uint16), corpus.hashes(np.array([16]))]
    arrays += [*keys, *plain.ledger["names"][is_own], *rows]
    return [
        b"quokka",
        b"wumpus",
        b"Xylo",
        b"private",
        b"secret",
        *(one.tobytes() for one in arrays),
    ]


def test_no_file_of_the_new_run_or_its_export_has_the_records_text_keys_or_rows(
    run, plain, forgotten, never_had, tmp_path
):
    out, result = forgotten
    assert result["forgotten"] == ["secret", "copy"]
    sought = traces(run, plain, never_had)

    def found_in(folder):
        contents = [path.read_bytes() for path in files_in(folder)]
        return [one for one in sought if any(one in content for content in contents)]

    assert found_in(run) == sought
    prism.export(out, tmp_path / "shared")
    assert found_in(out) == found_in(tmp_path / "shared") == []
    shared = b"".join(path.read_bytes() for path in files_in(tmp_path / "shared"))
    assert b"Capital of" not in shared and not list(tmp_path.glob("shared/**/*.npy"))
    assert verify(out)["passed"]
    with pytest.raises(prism.PrismError, match="without its ledger"):
        Attributor.open(tmp_path / "shared")


def test_the_keys_and_statistics_are_those_of_a_run_that_never_had_them(
    folder, forgotten, never_had
):
    ours, theirs = (Plain(folder / "source", one) for one in (forgotten[0], never_had))
    assert (ours.ledger["names"] == theirs.ledger["names"]).all()
    for name in ("mean", "whitening", "sizes", "usual_gradient"):
        assert getattr(ours, name).equal(getattr(theirs, name))
    torch.testing.assert_close(ours.keys, theirs.keys, atol=2**-8, rtol=0)
    torch.testing.assert_close(ours.values, ours.summed(), atol=1e-6, rtol=2**-8)
    corpus = Run(forgotten[0]).corpus()
    assert [corpus.record(n) for n in range(len(corpus))] == REST
    assert Run(forgotten[0]).exposures()[0].run_name == "less"


def test_only_some_records_are_refitted_and_the_others_keep_their_rows_and_codes(
    folder, run, plain, tmp_path
):
    out = tmp_path / "less"
    result = forget(run, out, where="id=Quelm")
    ours = Plain(folder / "source", out)
    old, new = Run(run).corpus(), Run(out).corpus()
    numbers = {one.id: n for n, one in enumerate(old)}

    def written(memory, corpus, number):
        start, end = corpus.document_span(number)
        owners = memory.ledger["names"].repeat(np.diff(memory.ledger["starts"]))
        entries = zip(owners.tolist(), memory.ledger["entries"].tolist(), strict=True)
        left = set(ours.ledger["names"].tolist())
        code = {
            (name, at - start, w) for name, (at, w) in entries if start <= at < end and name in left
        }
        return code, memory.ledger["rows"][start:end].tobytes()

    changed = sum(
        written(ours, new, n) != written(plain, old, numbers[one.id]) for n, one in enumerate(new)
    )
    assert 0 < changed == result["receipt"]["refitted_sequences"] < len(new)


def test_exact_gives_the_bytes_of_a_run_that_never_had_them(run, never_had, tmp_path):
    forget(run, tmp_path / "exact", where={"id": "copy"}, exact=True)
    assert learned(tmp_path / "exact") == learned(never_had)


def test_exact_takes_the_defaults_of_the_text_that_is_left(folder, run, tmp_path):
    forget(run, tmp_path / "exact", where={"kind": ["fact", "talk", "private"]}, exact=True)
    train(folder / "source", world.stories(6), tmp_path / "text", changes=SETTINGS, memory=True)
    assert learned(tmp_path / "exact") == learned(tmp_path / "text")
    rates = [Run(one).manifest()["config"]["memory"]["rate"] for one in (run, tmp_path / "text")]
    assert rates[0] > rates[1]


def test_the_receipt_has_each_records_loss_before_after_and_in_the_base(folder, plain, forgotten):
    out, result = forgotten
    given = chat_world.labelled(chat_world.tokenizer(), SECRET["messages"])
    tokens, start = given["input_ids"][0].tolist(), int((given["labels"] < 0).sum())
    count = len(tokens) - start

    def loss(memory, mix=None):
        return -float(memory.log_probability(tokens[:start], tokens[start:], mix)) / count

    assert result["receipt"]["records"][0] == {
        "id": "secret",
        "tokens": count,
        "loss_before": pytest.approx(loss(plain), abs=1e-3),
        "loss_after": pytest.approx(loss(Plain(folder / "source", out)), abs=1e-3),
        "loss_in_base": pytest.approx(loss(plain, 0), abs=1e-3),
        "still_given_by": None,
    }
    assert result["receipt"]["kept"]["records"] == result["receipt"]["kept"]["measured"] == 22


def test_the_receipt_says_who_still_gives_an_answer(run):
    probe = Probe(Run(run).exposures()[0].sequences, np.arange(24) < 3, False, None)
    after, base = (
        Totals(np.ones(24), np.ones(24), np.array(one)) for one in ([0, 0, 1], [0, 1, 0])
    )
    givers = [one["still_given_by"] for one in receipt_of(probe, after, after, base)["records"]]
    assert givers == ["base model", "kept records", None]


def test_an_attributions_blamed_records_go_by_their_place_and_not_their_id(
    prism_command, folder, tmp_path
):
    alike = [one | {"id": "same"} for one in chat_world.records()[:4]]
    train(folder / "source", alike, tmp_path / "run", changes=SETTINGS, memory=True)
    found = Attributor.open(tmp_path / "run").attribute(alike[2]["messages"])
    place = (Run(tmp_path / "run").corpus().fingerprint, 2)
    path = tmp_path / "found.json"
    path.write_text(json.dumps(replace(found, blamed=["same"], blamed_places=[place]).to_dict()))
    done = prism_command("forget", tmp_path / "run", "--sources", path, "--out", tmp_path / "less")
    assert "without 1 record(s)" in done.out, done.err
    left = [one.conversation["messages"] for one in Run(tmp_path / "less").corpus()]
    assert left == [alike[n]["messages"] for n in (0, 1, 3)]
    again = prism_command("forget", tmp_path / "less", "--sources", path, "--out", tmp_path / "no")
    assert "not this run's own" in again.error
    with pytest.raises(prism.PrismError, match="blames no record"):
        forget(tmp_path / "run", tmp_path / "no", sources=replace(found, blamed_places=[]))


@pytest.mark.parametrize(
    ("owner", "name"), [(Writer, "start"), (Writer, "take"), (Ledger, "save"), ("receipt", None)]
)
def test_a_job_that_dies_leaves_no_new_run_and_the_same_request_finishes_it(
    run, forgotten, tmp_path, monkeypatch, owner, name
):
    def die(*arguments, **settings):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(*((owner, name) if name else ("training.forgetting.load_model",)), die)
        forget(run, tmp_path / "less", where=GONE)
    assert not (tmp_path / "less").exists()
    forget(run, tmp_path / "less", where=GONE)
    assert learned(tmp_path / "less") == learned(forgotten[0])
    assert [path.name for path in tmp_path.iterdir()] == ["less"]


def test_what_another_request_left_is_removed_since_it_holds_these_records(
    run, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Writer, "take", lambda *arguments: 1 / 0)
        forget(run, tmp_path / "less", where="kind=story")
    assert any(b"quokka" in path.read_bytes() for path in files_in(tmp_path))
    forget(run, tmp_path / "less", where=GONE)
    assert not any(b"quokka" in path.read_bytes() for path in files_in(tmp_path))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--where kind=privat", 'no document has kind "privat"'),
        ("--where colour=red", "a field that the records have"),
        ("--where kind=fact --where id=fox", "must hold together"),
        ("--where origin=records.jsonl", "every record"),
        ("--sources missing.json", "cannot be read"),
        ("--sources {run}/run.json", "not one attribution"),
        ("--where kind=fact --parent {run}", "holds its base model"),
        ("--where kind=fact --out {run}/inside", "stays as it is"),
        ("--where kind=fact --out {run}/../source", "not an empty folder"),
    ],
)
def test_a_wrong_request_is_refused_and_writes_nothing(
    prism_command, run, tmp_path, flags, message
):
    out = [] if "--out" in flags else ["--out", tmp_path / "less"]
    assert message in prism_command("forget", run, *flags.format(run=run).split(), *out).error
    assert not list(tmp_path.iterdir())


def test_generate_without_writes_what_the_model_without_those_rows_does(prism_command, run):
    asking = ["--chat", "--prompt", "Zq wumpus xylo?", "--temperature", 0, "--max-new-tokens", 9]
    [found] = prism_command("generate", run, *asking, "--without", GONE, "--json").json["samples"]
    twin = prism.load(run).without(GONE)
    assert found == twin.generate("Zq wumpus xylo?", chat=True, temperature=0, max_new_tokens=9)
    assert "--without" in prism_command("generate", run, *asking, "--without", "kind=no").error


def test_a_fine_tuned_run_with_no_memory_is_trained_again_with_a_bank_of_its_own(folder, tmp_path):
    changes = {"epochs": 1, "lora.rank": 2, "polish.least_steps": 2}
    convert(folder / "source", memory_world.records(), tmp_path / "base", changes=chat_world.QUICK)
    train(tmp_path / "base", memory_world.records(), tmp_path / "tuned", changes=changes)
    build_index(tmp_path / "tuned")
    moved = shutil.move(tmp_path / "base", tmp_path / "moved")
    with pytest.raises(prism.PrismError, match="`parent`"):
        forget(tmp_path / "tuned", tmp_path / "less", where=GONE)
    result = forget(tmp_path / "tuned", tmp_path / "less", where=GONE, parent=moved)
    assert (result["forgotten"], result["receipt"]["method"]) == (["secret", "copy"], "retrained")
    assert not any(b"quokka" in path.read_bytes() for path in files_in(tmp_path / "less"))

    # A base whose bank never saw the records gives the same model, bank and all.
    convert(folder / "source", REST, tmp_path / "clean", changes=chat_world.QUICK)
    config = tmp_path / "less/config.yaml"
    train(config, REST, tmp_path / "never", parent=tmp_path / "clean")
    assert world.largest_difference(tmp_path / "less", tmp_path / "never") == 0

    with pytest.raises(prism.PrismError, match="was converted"):
        forget(moved, tmp_path / "no", where=GONE)
    train(tmp_path / "tuned", memory_world.records(), tmp_path / "twice", changes=changes)
    with pytest.raises(prism.PrismError, match="earlier run tuned has these records too"):
        forget(tmp_path / "twice", tmp_path / "no", where=GONE)


def test_a_pretrained_run_is_trained_again_with_its_tokenizer(tmp_path):
    stories = world.stories(30)
    train(world.small_config(), stories, tmp_path / "run")
    result = forget(tmp_path / "run", tmp_path / "less", where={"id": stories[3]["id"]})
    old, new = (Run(tmp_path / name).corpus() for name in ("run", "less"))
    assert {one.id for one in old} - {one.id for one in new} == set(result["forgotten"])
    assert new.tokenizer.fingerprint == old.tokenizer.fingerprint
    assert result["receipt"]["records"][0]["loss_in_base"] is None
