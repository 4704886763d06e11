import json
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

from attribution import verify
from prism import PrismError
from prism.compute.ranks import Ranks
from prism.data.corpus import Corpus
from prism.data.tokenizer import Tokenizer
from tests import chat_world
from tests.world import ROOT, snapshot, stories
from training import prepare
from training.data.preparing import pieces, shards
from training.data.readers import origins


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
from prism.storage.files import PARTIAL
from tests.world import stories
from training import prepare
from training.data.preparing import shards
shards.SHARD_BYTES = 4000
out = Path({str(tmp_path / "killed")!r})
write = shards.write_pending
def write_or_die(corpus, pending, tokenizer):
    if pending.number == 5:
        (out / "pieces/0/shards" / ("000005-train.arrow" + PARTIAL)).write_text("half")
        os.kill(os.getpid(), signal.SIGKILL)
    return write(corpus, pending, tokenizer)
shards.write_pending = write_or_die
prepare(stories(100), out, vocabulary=300)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    with pytest.raises(PrismError, match="not a finished corpus"):
        Corpus(tmp_path / "killed")
    receipts = [json.loads(p.read_text()) for p in tmp_path.glob("killed/**/shards/*.json")]
    done = sum(r["train"]["documents"] + r["heldout"]["documents"] for r in receipts)
    assert done >= 20

    monkeypatch.setattr(shards, "SHARD_BYTES", 4000)
    whole = prepare(stories(100), tmp_path / "whole", vocabulary=300)
    encoded, encode = [], Tokenizer.encode_batch
    monkeypatch.setattr(Tokenizer, "encode_batch", lambda s, t: encoded.extend(t) or encode(s, t))
    resumed = prepare(stories(100), tmp_path / "killed", vocabulary=300)
    assert len(encoded) == 100 - done
    assert stored(resumed.path) == stored(whole.path)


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


@pytest.mark.parametrize(
    "change", [{"exclude": "kind=b"}, {"exclude": []}, {"text_field": "kind"}, {"max_documents": 1}]
)
def test_a_finished_corpus_names_the_option_that_was_changed(change, tmp_path):
    records = [{"text": f"Text {n}", "kind": kind} for n, kind in enumerate("aabbc")]
    options = {"exclude": "kind=a", "vocabulary": 300}
    prepare(records, tmp_path / "c", **options)
    with pytest.raises(PrismError, match=f"another `{next(iter(change))}`"):
        prepare(records, tmp_path / "c", **options | change)


@pytest.fixture(scope="module")
def chatml(tmp_path_factory):
    """transformers' own tokenizer, and the folder that it is saved in."""
    template = chat_world.TEMPLATE.replace("<|", "<|im_")
    own = chat_world.tokenizer(template, ["<|im_start|>", "<|im_end|>"])
    own.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return own, folder


def test_text_that_was_templated_beforehand_is_read_either_way_once_that_is_said(chatml, tmp_path):
    (own, folder), path = chatml, ROOT / "tests/cases/preformatted-text.jsonl"
    with pytest.raises(
        PrismError, match=r"line 1: .*control_tokens='tokens'.*control_tokens='text'"
    ):
        prepare(path, tmp_path / "refused", tokenizer=folder)
    record = json.loads(path.read_text())
    end = own.convert_tokens_to_ids("<|im_end|>")
    as_tokens, as_text = (
        prepare(path, tmp_path / reading, tokenizer=folder, control_tokens=reading)
        for reading in ("tokens", "text")
    )
    tokens = as_tokens.tokens(np.arange(as_tokens.token_count - 1)).tolist()
    assert tokens == own(record["text"])["input_ids"]
    assert tokens.count(end) == 2
    assert end not in as_text.tokens(np.arange(as_text.token_count))
    assert as_tokens.record(0) == as_text.record(0) == record


def test_a_text_that_only_mentions_a_control_token_needs_no_flag(chatml, tmp_path):
    own, folder = chatml
    mentions = [f"HTML ends a strike with {own.eos_token} as usual.", *stories(200), "<|im_end|>"]
    corpus = prepare(mentions, tmp_path / "c", tokenizer=folder, holdout=0)
    assert own.convert_tokens_to_ids("<|im_end|>") not in corpus.tokens(
        np.arange(corpus.token_count)
    )
    assert "<|im_end|> in its documents was read as text" in corpus.manifest["summary"]["notes"][0]
    with pytest.raises(PrismError, match="item 203"):
        prepare([*stories(200), *[f"Done.{own.eos_token}"] * 9], tmp_path / "d", tokenizer=folder)


def test_a_prepared_corpus_can_be_read_as_data(small_corpus, tmp_path):
    again = prepare(small_corpus, tmp_path / "c", holdout=0)
    assert [(d.id, d.text, d.metadata) for d in again] == [
        (d.id, d.text, d.metadata) for d in Corpus(small_corpus)
    ]


def test_repeats_are_counted_across_files_and_buckets(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "_HASHES_AT_ONCE", 700)
    values = np.random.default_rng(0).integers(0, 3000, 5000).astype(np.uint64)
    paths = [tmp_path / name for name in "abc"]
    for path, some in zip(paths, np.split(values, [0, 2000]), strict=True):
        some.tofile(path)
    assert pieces.count_repeats(paths, Ranks()) == 5000 - len(set(values))


def many_files(folder):
    folder.mkdir(parents=True)
    records = [*stories(88), *stories(2)]
    for number in range(9):
        lines = map(json.dumps, records[10 * number : 10 * number + 10])
        (folder / f"train-{number}.jsonl").write_text("\n".join(lines))
    return folder


def stored(path):
    return {file.relative_to(path): content for file, content in snapshot(path).items()}


IN_PIECES = """
import sys
from prism_scripts.command import run_command
from prism_scripts.prepare import prepare
from training.data.readers import origins
origins.PIECE_BYTES = 4000
sys.exit(run_command(prepare))
"""


def test_two_ranks_share_the_files_and_make_the_corpus_of_one(tmp_path, launch, monkeypatch):
    data, options = many_files(tmp_path / "data"), {"vocabulary": 300, "holdout": 0.2}
    (data / "picture.png").touch()
    whole = prepare(data, tmp_path / "whole", **options)
    (tmp_path / "job.py").write_text(IN_PIECES)
    flags = ["--data", data, "--out", tmp_path / "two", "--vocabulary", 300, "--holdout", 0.2]
    process = launch(tmp_path / "job.py", *flags)
    output, _ = process.communicate(timeout=240)
    assert process.returncode == 0, output
    assert output.count("Read 90 records") == 1

    monkeypatch.setattr(origins, "PIECE_BYTES", 4000)
    one = prepare(data, tmp_path / "one", **options)
    assert len(one.manifest["pieces"]) > 2
    assert stored(tmp_path / "two") == stored(one.path)
    assert list(one) == list(whole)
    assert one.manifest["summary"] == whole.manifest["summary"]
    assert verify(one.path)["passed"]
    for corpus in (one, whole):
        (data / "train-3.jsonl").touch()
        assert prepare(data, corpus.path, **options).fingerprint == corpus.fingerprint
    (data / "train-3.jsonl").write_text('{"text": "other"}')
    with pytest.raises(PrismError, match="another `data`"):
        prepare(data, one.path, **options)


def test_a_resumed_job_does_not_read_the_pieces_that_are_done(small_corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(origins, "PIECE_BYTES", 1)
    data, options = many_files(tmp_path / "data"), {"tokenizer": str(small_corpus)}
    whole, read_json, read = prepare(data, tmp_path / "whole", **options), origins.read_json, []

    def reading(file, *others):
        if len(read) == 5:
            read.append("stopped")
            raise KeyboardInterrupt
        read.append(file.path)
        return read_json(file, *others)

    monkeypatch.setattr(origins, "read_json", reading)
    with pytest.raises(KeyboardInterrupt):
        prepare(data, tmp_path / "c", **options)
    prepare(data, tmp_path / "c", **options)
    prepare(data, tmp_path / "c", **options)
    assert len(read) == len(set(read)) == 10
    assert stored(tmp_path / "c") == stored(whole.path)
    assert len(whole) == 90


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
    files = [*ROOT.glob("training/data/readers/*.py"), *ROOT.glob("training/data/preparing/*.py")]
    assert len(files) > 5
    assert [flag for file in files for flag in re.findall(r"--[a-z-]+", file.read_text())] == []
