"""A file that keeps its size but is damaged is named, on opening and by `prism verify`."""

import json
import shutil
from pathlib import Path

import pytest

import attribution
import prism
import training
from prism.data import corpus as corpus_module
from tests import world
from tests.promises.examples import EXAMPLES, QUESTION

FILES = [
    "model/model.safetensors",
    "model/tokenizer.json",
    "corpus/shards/000000-train.arrow",
    "trained/0.npy",
    "index/geometry.safetensors",
    *(f"index/segment-0/{name}" for name in ("directory.npy", "stretches.npy", "statistics.npz")),
    *(f"index/segment-0/lists.{ending}" for ending in ("faiss", "ivfdata")),
]
# Opening for a query does not read these.
OTHER_FILES = ["checkpoints/step-000000012/00001.safetensors", "corpus/shards/000000-heldout.arrow"]


@pytest.fixture
def run(shared, tmp_path):
    def build(out):
        training.train(world.small_config({"polish.tokens": 200}), world.stories(30), out)
        attribution.build_index(out)

    return Path(shutil.copytree(shared("to-damage", build), tmp_path / "run"))


def zero(path, start=0.55, end=0.95):
    """Headers are left alone, so that the file still opens."""
    data = bytearray(path.read_bytes())
    first, last = int(start * len(data)), int(end * len(data))
    data[first:last] = bytes(last - first)
    assert data != path.read_bytes()
    path.write_bytes(data)


def unfinish(run):
    manifest = run / "run.json"
    manifest.write_text(manifest.read_text().replace('"result":', '"was":'))


def test_a_sound_run_corpus_and_export_pass(run, prism_command, tmp_path):
    prism.export(run, tmp_path / "exported")
    prism.export(run, tmp_path / "plain", backbone=True)
    (tmp_path / "exported/README.md").write_text("A card of the sender's own.")
    for folder in (run, run / "corpus", tmp_path / "exported", tmp_path / "plain"):
        result = prism_command("verify", folder, "--json").json
        assert (result["passed"], result["damaged"], result["unchecked"]) == (True, [], [])
    assert attribution.verify(run)["files"] >= len(FILES + OTHER_FILES)
    assert "not a run" in prism_command("verify", tmp_path).error


@pytest.mark.parametrize("backbone", [False, True])
def test_any_change_to_an_export_is_found(run, tmp_path, backbone):
    out = tmp_path / "exported"
    edits = [] if backbone else [prism.Edit.scale(prism.load(run), [1], 0)]
    prism.export(run, out, edits, backbone=backbone)
    changes = {
        "config.json": {"edits": []},
        "tokenizer_config.json": {"chat_template": "{{ messages }}"},
        "generation_config.json": {"eos_token_id": 7},
    }
    for name, change in changes.items():
        (out / name).write_text(json.dumps(json.loads((out / name).read_text()) | change))
    (out / "chat_template.jinja").write_text("{{ messages }}")
    zero(out / "model.safetensors")
    found = {Path(one["file"]).name for one in attribution.verify(out)["damaged"]}
    assert found == {*changes, "chat_template.jinja", "model.safetensors"}


def test_an_export_with_no_checksums_is_not_said_to_be_checked():
    result = attribution.verify(EXAMPLES / "0.2.0/exported")
    assert result["passed"]
    assert {"config.json", "tokenizer_config.json"} <= {Path(f).name for f in result["unchecked"]}


def test_unfinished_work_does_not_pass(run, prism_command):
    (run / "indexing").mkdir()
    unfinish(run)
    outcome = prism_command("verify", run, "--json")
    result = json.loads(outcome.out)
    assert (outcome.status, result["passed"], result["damaged"]) == (1, False, [])
    assert [one["file"] for one in result["unfinished"]] == [str(run), str(run / "indexing")]


def test_a_file_that_may_not_be_read_is_not_called_damaged(run, prism_command, ordinary_rights):
    names = ["model/model.safetensors", OTHER_FILES[0], "index/geometry.safetensors"]
    for name in names:
        (run / name).chmod(0)
    result = attribution.verify(run)
    assert (result["passed"], result["damaged"]) == (False, [])
    assert {one["file"] for one in result["unreadable"]} == {str(run / name) for name in names}
    assert "Remove" not in prism_command("verify", run).out
    message = prism_command("generate", run, "--prompt", "The").error
    assert "model.safetensors cannot be read (permission denied)" in message


@pytest.mark.parametrize("name", FILES)
def test_a_query_names_a_damaged_file(run, name, prism_command):
    zero(run / name)
    message = prism_command("attribute", run, "--prompt", "The", "--completion", " fox").error
    assert f"{run / name} is missing or damaged" in message


def test_verify_names_every_damaged_file_with_a_remedy(run, prism_command):
    for name in FILES + OTHER_FILES:
        zero(run / name)
    outcome = prism_command("verify", run)
    assert outcome.status == 1
    found = {one["file"]: one["remedy"] for one in attribution.verify(run)["damaged"]}
    assert found.keys() == {str(run / name) for name in FILES + OTHER_FILES}
    assert all(name in outcome.out and remedy in outcome.out for name, remedy in found.items())
    assert "prism index" in found[str(run / "index/segment-0/directory.npy")]


def test_the_remedies_work(run, tmp_path):
    zero(run / "index/segment-0/directory.npy")
    zero(run / "corpus/shards/000000-train.arrow")
    shutil.rmtree(run / "corpus")
    training.prepare(world.stories(30), run / "corpus", vocabulary=world.SMALL["data.vocabulary"])
    attribution.build_index(run)
    assert attribution.verify(run)["passed"]


def test_a_damaged_checkpoint_is_not_resumed(run):
    zero(run / OTHER_FILES[0])
    unfinish(run)
    with pytest.raises(prism.PrismError, match=r"step-000000012 is missing or damaged.*Remove it"):
        training.train(run / "config.yaml", world.stories(30), run)


@pytest.mark.parametrize("start", [tenth / 10 for tenth in range(1, 9)])
def test_a_corpus_too_large_to_check_gives_its_own_text_or_a_message(run, start, monkeypatch):
    monkeypatch.setattr(corpus_module, "_MOST_TOKENS_CHECKED", 0)
    sound = [one.text for one in corpus_module.Corpus(run / "corpus")]
    zero(run / "corpus/shards/000000-train.arrow", start, start + 0.1)
    try:
        assert [one.text for one in corpus_module.Corpus(run / "corpus")] == sound
    except prism.PrismError as error:
        assert "000000-train.arrow is missing or damaged" in str(error)


@pytest.mark.parametrize(
    "name", ["run/model/model.safetensors", "corpus/shards/000000-train.arrow"]
)
def test_damage_is_found_in_a_run_from_before_checksums(name, tmp_path):
    copy = Path(shutil.copytree(EXAMPLES / "0.1.0", tmp_path / "copy"))
    sound = attribution.verify(copy / "run")
    assert sound["passed"]
    assert str(copy / "run/index/segment-0/lists.ivfdata") in sound["unchecked"]
    zero(copy / name)
    [found] = attribution.verify(copy / "run")["damaged"]
    assert Path(found["file"]).resolve() == copy / name


def test_damaged_weights_from_before_checksums_do_not_generate_in_silence(tmp_path, prism_command):
    run = Path(shutil.copytree(EXAMPLES / "0.1.0", tmp_path / "copy")) / "run"
    assert "damaged" not in prism_command("generate", run, "--prompt", QUESTION[0]).err
    zero(run / "model/model.safetensors")
    assert "it is damaged" in prism_command("generate", run, "--prompt", QUESTION[0]).err
