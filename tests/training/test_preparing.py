import json
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

from prism import PrismError
from prism.data.corpus import Corpus
from prism.data.tokenizer import Tokenizer
from tests.world import ROOT, snapshot, stories
from training import prepare
from training.preparing import shards
from training.preparing.shards import RepeatCounter


def test_copies_of_a_text_fall_on_one_side_of_the_holdout_and_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 5000)
    texts = list(dict.fromkeys(story["text"] for story in stories(100)))
    respaced = [text.replace(" ", "\n ") for text in texts]
    corpus = prepare([*texts, "", *texts, *respaced], tmp_path / "c", holdout=0.3, vocabulary=300)
    sides = {}
    for number, document in enumerate(corpus):
        is_held_out = corpus.document_span(number)[0] >= corpus.train_tokens
        sides.setdefault(tuple(document.text.split()), []).append(is_held_out)
    assert {tuple(side) for side in sides.values()} == {(True,) * 3, (False,) * 3}
    summary = corpus.manifest["summary"]
    assert summary["heldout_documents"] == sum(map(sum, sides.values()))
    assert (summary["read"], summary["empty"], summary["duplicates"]) == (
        3 * len(texts) + 1,
        1,
        len(texts),
    )


def test_the_tokenizer_never_sees_held_out_text(tmp_path):
    candidates = (f"{n} " + "zyzzyva " * 200 for n in range(99))
    hidden = next(text for text in candidates if shards.holdout_draw(text.encode()) < 0.3)
    corpus = prepare([hidden, *stories(20)], tmp_path / "c", holdout=0.3, vocabulary=300)
    assert len(corpus.tokenizer.encode("zyzzyva")) == 7


@pytest.mark.parametrize(("count", "held_out"), [(1, 0), (9, 0), (10, 1)])
def test_a_small_corpus_holds_one_document_out_if_it_can_spare_one(count, held_out, tmp_path):
    corpus = prepare(stories(count), tmp_path / "c", holdout=1e-9, vocabulary=300)
    assert corpus.manifest["summary"]["heldout_documents"] == held_out


def test_each_document_remembers_its_origin(tmp_path):
    corpus = prepare({"a": stories(5), "b": iter(stories(7, seed=1))}, tmp_path / "c", holdout=0)
    assert [document.origin for document in corpus] == ["a"] * 5 + ["b"] * 7
    assert corpus.origin_spans[1] == (corpus.document_span(5)[0], corpus.token_count)


def test_preparing_resumes_after_a_kill_without_tokenizing_again(tmp_path, monkeypatch):
    program = f"""
import os, signal, time
from pathlib import Path
from tests.world import stories
from training import prepare
from training.preparing import shards
shards.SHARD_BYTES = 4000
out = Path({str(tmp_path / "killed")!r})
write = shards.write_pending
def write_or_die(corpus, pending, tokenizer):
    if pending.number == 5:
        (out / "shards" / "000005-train.arrow.partial").write_text("half")
        os.kill(os.getpid(), signal.SIGKILL)
    return write(corpus, pending, tokenizer)
shards.write_pending = write_or_die
prepare(stories(100), out, vocabulary=300)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    with pytest.raises(PrismError, match="not a finished corpus"):
        Corpus(tmp_path / "killed")
    receipts = [json.loads(p.read_text()) for p in (tmp_path / "killed/shards").glob("*.json")]
    done = sum(r["train"]["documents"] + r["heldout"]["documents"] for r in receipts)
    assert done >= 20

    monkeypatch.setattr(shards, "SHARD_BYTES", 4000)
    whole = prepare(stories(100), tmp_path / "whole", vocabulary=300)
    encoded, encode = [], Tokenizer.encode_batch
    monkeypatch.setattr(Tokenizer, "encode_batch", lambda s, t: encoded.extend(t) or encode(s, t))
    resumed = prepare(stories(100), tmp_path / "killed", vocabulary=300)
    assert len(encoded) == 100 - done

    def files(corpus):
        return {p.relative_to(corpus.path): content for p, content in snapshot(corpus.path).items()}

    assert files(resumed) == files(whole)


def test_shards_of_an_unfinished_attempt_are_redone_if_the_text_changed(
    small_corpus, tmp_path, monkeypatch
):
    monkeypatch.setattr(shards, "SHARD_BYTES", 2000)
    options = {"tokenizer": str(small_corpus), "holdout": 0}
    with pytest.raises(PrismError, match="item 61"):
        prepare([*stories(60), 5], tmp_path / "c", **options)
    corpus = prepare(stories(20, seed=1), tmp_path / "c", **options)
    assert [d.text for d in corpus] == [story["text"] for story in stories(20, seed=1)]
    assert len(list(corpus.path.glob("shards/*"))) == len(corpus.manifest["shards"])


def test_a_finished_corpus_is_recognised_and_never_overwritten(tmp_path):
    first = prepare(stories(20), tmp_path / "c")
    before = snapshot(tmp_path)
    assert prepare(stories(20), tmp_path / "c").fingerprint == first.fingerprint
    with pytest.raises(PrismError, match="another `data`"):
        prepare(stories(21), tmp_path / "c")
    with pytest.raises(PrismError, match="another `holdout`"):
        prepare(stories(20), tmp_path / "c", holdout=0.2)
    with pytest.raises(PrismError, match="holds other files"):
        prepare(stories(20), tmp_path)
    assert snapshot(tmp_path) == before


def test_a_prepared_corpus_can_be_read_as_data(small_corpus, tmp_path):
    again = prepare(small_corpus, tmp_path / "c", holdout=0)
    assert [(d.id, d.text, d.metadata) for d in again] == [
        (d.id, d.text, d.metadata) for d in Corpus(small_corpus)
    ]


def test_repeats_are_counted_across_spills(tmp_path):
    values = np.random.default_rng(0).integers(0, 3000, 5000).tolist()
    counter = RepeatCounter(tmp_path)
    for start in range(0, 5000, 700):
        counter.add(values[start : start + 700], spill_at=1000)
    assert counter.finish() == 5000 - len(set(values))
    assert not list(tmp_path.iterdir())


def test_python_and_the_command_line_store_the_same_corpus_and_notes(prism_command, tmp_path):
    data = tmp_path / "a.csv"
    data.write_bytes("1,Café,open at noon\n2\n3,Mill,shut all day\n4,Inn,full\n".encode("cp1252"))
    flags = ["--no-header", "--text-field", 2, "--text-field", 3, "--skip-broken"]
    flags += ["--max-documents", 2, "--data", data, "--out", tmp_path / "flags", "--json"]
    assert len(prism_command("prepare", *flags).json["notes"]) == 3
    options = {"no_header": True, "text_field": [2, 3], "skip_broken": True, "max_documents": 2}
    corpus = prepare(data, tmp_path / "python", **options)
    assert [d.text for d in corpus] == ["Café\nopen at noon", "Mill\nshut all day"]
    assert corpus.manifest == Corpus(tmp_path / "flags").manifest
    again = prepare(corpus, tmp_path / "again", text_field=[2, 3])
    assert [d.text for d in again] == [d.text for d in corpus]


def test_one_text_field_is_stored_as_a_string_however_it_was_given(prism_command, tmp_path):
    data = ROOT / "tests/cases/corpus-value-named-text.csv"
    first = prepare(data, tmp_path / "c", text_field=["body"])
    assert first.manifest["reading"]["text_field"] == "body"
    again = prism_command("prepare", "--data", data, "--text-field", "body", "--out", first.path)
    assert again.status == 0


def test_no_reader_spells_a_flag():
    files = [*ROOT.glob("training/readers/*.py"), *ROOT.glob("training/preparing/*.py")]
    assert len(files) > 5
    assert [flag for file in files for flag in re.findall(r"--[a-z-]+", file.read_text())] == []
