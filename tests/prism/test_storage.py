"""No write loses a user's file, mixes with another job's, or gives away a local path."""

import os
import shutil
import stat
from pathlib import Path

import pytest

import attribution
import prism
import training
from prism.storage.files import creating
from tests import chat_world, world


@pytest.fixture(scope="module")
def adapted(shared):
    """A model from a local folder, converted, and then trained with an adapter."""

    def build(out):
        chat_world.build_base(out)
        changes = chat_world.QUICK | {"epochs": 1, "lora.rank": 2, "polish.least_steps": 1}
        training.train(out / "run", out / "chats.jsonl", out / "tuned", changes=changes)

    return shared("adapted", build)


def test_a_users_partial_files_are_left_alone(facts_run, tmp_path):
    mine = [tmp_path / "out/x.partial", tmp_path / "new.partial", tmp_path / "edit.json.partial"]
    (tmp_path / "out").mkdir()
    for path in mine:
        path.write_text("mine")
    with pytest.raises(prism.PrismError, match="not an empty folder"):
        prism.export(facts_run, tmp_path / "out")
    with pytest.raises(prism.PrismError, match="holds other files"):
        training.prepare(world.stories(9), tmp_path / "out", vocabulary=260)
    with pytest.raises(prism.PrismError, match="holds other files"):
        training.train(world.small_config(), world.stories(9), tmp_path / "out")
    prism.export(facts_run, tmp_path / "new")
    prism.Edit.scale(prism.load(facts_run), [1], 0).save(tmp_path / "edit.json")
    assert [path.read_text() for path in mine] == ["mine"] * 3


def test_an_export_goes_through_a_link_into_the_folder_as_it_was(facts_run, tmp_path):
    (tmp_path / "disk").mkdir(mode=0o700)
    (tmp_path / "link").symlink_to(tmp_path / "disk")
    prism.export(facts_run, tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert attribution.verify(tmp_path / "disk")["passed"]
    assert stat.S_IMODE((tmp_path / "disk").stat().st_mode) == 0o700


def test_of_two_exports_to_one_folder_the_later_is_refused(facts_run, tmp_path, monkeypatch):
    save_model = prism.exporting.save_model

    def overtaken(model, folder):
        save_model(model, folder)
        prism.export(facts_run, tmp_path / "out", backbone=True)

    monkeypatch.setattr(prism.exporting, "save_model", overtaken)
    with pytest.raises(prism.PrismError, match="already exists"):
        prism.export(facts_run, tmp_path / "out")
    assert "prototypes" not in (tmp_path / "out/config.json").read_text()
    assert attribution.verify(tmp_path / "out")["passed"]
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


def test_of_two_jobs_that_write_one_file_the_later_is_refused(tmp_path):
    with pytest.raises(prism.PrismError, match="already exists"), creating(tmp_path / "a") as slow:
        slow.write_text("slow")
        with creating(tmp_path / "a") as quick:
            quick.write_text("quick")
    assert world.snapshot(tmp_path) == {tmp_path / "a": b"quick"}


@pytest.mark.parametrize("place", ["index/out", "index/segment-0/out", "model/out", "indexing"])
def test_no_output_goes_where_a_later_job_would_delete_it(copy_of_run, prism_command, place):
    run, out = copy_of_run, copy_of_run / place
    before = world.snapshot(run)
    query = ["--prompt", "The", "--completion", " fox"]
    for command in (
        ["export", run, "--out", out],
        ["edit", run, "--prototypes", 1, "--scale", 0, "--out", out],
        ["attribute", run, *query, "--csv", out],
        ["explore", run, *query, "--html", out],
        ["prepare", "--data", world.ROOT / "LICENSE", "--format", "text", "--out", out],
        ["train", "tiny", "--data", run / "corpus", "--out", out],
    ):
        assert "would be lost" in prism_command(*command).error, command
    assert world.snapshot(run) == before


@pytest.mark.parametrize("kind", [{}, {"backbone": True}, {"adapter": True}], ids=str)
def test_an_export_holds_no_local_path(adapted, tmp_path, kind):
    prism.export(adapted / "tuned", tmp_path / "out", **kind)
    for path, content in world.snapshot(tmp_path / "out").items():
        assert str(adapted).encode() not in content, path
    assert attribution.verify(tmp_path / "out")["passed"]


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_every_file_has_the_mode_that_the_umask_gives(adapted, tmp_path, umask):
    changes = chat_world.QUICK | {"epochs": 1, "lora.rank": 2, "polish.least_steps": 1}
    usual = os.umask(umask)
    try:
        training.train(adapted / "run", adapted / "chats.jsonl", tmp_path / "run", changes=changes)
        attribution.build_index(tmp_path / "run")
        prism.export(tmp_path / "run", tmp_path / "plain", backbone=True)
    finally:
        os.umask(usual)
    files = [path for path in world.snapshot(tmp_path) if path.name != ".lock"]
    assert sum(path.suffix == ".safetensors" for path in files) >= 5
    assert [path for path in files if stat.S_IMODE(path.stat().st_mode) != 0o666 & ~umask] == []


def test_a_read_only_run_is_exported_and_trained_further(adapted, tmp_path, ordinary_rights):
    run = Path(shutil.copytree(adapted / "tuned", tmp_path / "run"))
    for path in [run, *run.rglob("*")]:
        path.chmod(0o555 if path.is_dir() else 0o444)
    prism.export(run, tmp_path / "adapter", adapter=True)
    changes = {"epochs": 1, "polish.least_steps": 1}
    training.train(run, adapted / "chats.jsonl", tmp_path / "further", changes=changes)
    for made in ("adapter", "further"):
        assert attribution.verify(tmp_path / made)["passed"]
        shutil.rmtree(tmp_path / made)


def test_an_exported_adapter_says_where_a_turn_ends(adapted, tmp_path):
    from transformers import AutoTokenizer, GenerationConfig

    prism.export(adapted / "tuned", tmp_path / "adapter", adapter=True)
    end = AutoTokenizer.from_pretrained(tmp_path / "adapter").convert_tokens_to_ids("<|end|>")
    assert end in GenerationConfig.from_pretrained(tmp_path / "adapter").eos_token_id


def test_an_edit_saved_in_no_folder_or_over_a_folder_is_refused_by_name(tmp_path):
    edit = prism.Edit("a model", ())
    with pytest.raises(prism.PrismError, match=r"there is no folder .*missing"):
        edit.save(tmp_path / "missing/edit.json")
    (tmp_path / "folder").mkdir()
    with pytest.raises(prism.PrismError, match="folder already exists"):
        edit.save(tmp_path / "folder", overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]
