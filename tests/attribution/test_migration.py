"""An index of an older release is rebuilt as it is opened, and nothing of it is lost."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from attribution import Attributor, build_index, verify
from attribution.index import migration
from attribution.index.blocks import Block
from prism.data.corpus import Corpus
from tests import world
from tests.promises.examples import EXAMPLES, QUESTION


@pytest.fixture
def run(tmp_path):
    return Path(shutil.copytree(EXAMPLES / "0.1.0", tmp_path / "copy")) / "run"


def manifest(run):
    return json.loads((run / "index/index.json").read_text())


def rewrite(run, **changes):
    (run / "index/index.json").write_text(json.dumps(manifest(run) | changes))


def assert_answers(run):
    result = Attributor.open(run).attribute(*QUESTION, by="document")
    assert (result.method, result.evidence[0].id) == ("profile", "story-1-0")
    assert result.sources[0].prototypes


def test_it_is_rebuilt_once_with_its_added_text(run):
    assert_answers(run)
    assert manifest(run)["version"] == 2
    assert not [name for name in verify(run)["unchecked"] if "index" in Path(name).parts]
    before = world.snapshot(run)
    assert_answers(run)
    assert world.snapshot(run) == before
    assert not (run / migration.MIGRATING).exists()
    assert build_index(run)["evidence_tokens"] == Corpus(run / "evidence/more").token_count


def test_a_rebuild_or_an_addition_keeps_what_was_added_before(run):
    added = Corpus(run / "evidence/more").token_count
    other = Path(shutil.copytree(run, run.with_name("other")))
    assert build_index(run)["evidence_tokens"] == added
    before = world.snapshot(other)
    build_index(other, add=run.with_name("corpus"), dry_run=True)
    assert world.snapshot(other) == before
    assert build_index(other, add=run.with_name("corpus"))["evidence_tokens"] > added


def test_text_that_took_the_place_of_the_runs_own_stays_in_its_place(run):
    shutil.rmtree(run / "index/segment-0")
    (run / "index/segment-1").rename(run / "index/segment-0")
    rewrite(run, segments=manifest(run)["segments"][1:])
    result = Attributor.open(run).attribute(*QUESTION, by="document")
    assert (result.sources, result.evidence[0].id) == ([], "story-1-0")


def test_one_with_no_room_for_profiles_gets_them_and_keeps_its_entries_and_disks(run, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    whole = build_index(run, code_bytes=8)
    thin = build_index(run, code_bytes=8, budget=whole["bytes"], shards=[disk])
    assert thin["entries"] < thin["tokens"]
    segments = manifest(run)["segments"]
    rewrite(run, segments=[{k: v for k, v in one.items() if k != "passages"} for one in segments])
    assert Attributor.open(run).attribute(*QUESTION).sources[0].prototypes
    entries = sum(segment["entries"] for segment in manifest(run)["segments"])
    assert 0.95 * thin["entries"] < entries <= thin["entries"]
    assert len(list(disk.iterdir())) == len(list(run.glob("index/*/shard-0"))) == 2


@pytest.mark.parametrize(("owner", "name"), [(Block, "save"), (Path, "rename"), (Path, "replace")])
def test_a_stop_loses_nothing(run, monkeypatch, owner, name):
    """After a block, after the old index has made way, or after the new one is in its place."""
    original = getattr(owner, name)

    def stopping(*arguments):
        result = original(*arguments)
        if owner is Block or run / "index" in arguments:
            raise KeyboardInterrupt
        return result

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, stopping)
        Attributor.open(run)
    assert (run / "index").exists() == (name != "rename")
    assert_answers(run)
    assert verify(run)["passed"]


def test_of_two_that_open_it_at_once_one_rebuilds_and_both_answer(run, monkeypatch):
    rebuild, rebuilt = migration._rebuild, []
    with ThreadPoolExecutor(1) as pool:

        def with_a_second_opening(*arguments):
            rebuilt.append(pool.submit(assert_answers, run))
            with pytest.raises(TimeoutError):
                rebuilt[0].result(0.5)
            rebuild(*arguments)

        monkeypatch.setattr(migration, "_rebuild", with_a_second_opening)
        assert_answers(run)
        [second] = rebuilt
        second.result()


def test_a_read_only_run_is_left_alone_and_answers_from_a_cache(run, tmp_path, monkeypatch):
    # Rights do not stop root, so the system's answer is changed, and no file may be touched.
    access = os.access
    monkeypatch.setattr(
        os,
        "access",
        lambda path, mode, **more: (path, mode) != (run, os.W_OK) and access(path, mode, **more),
    )
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "cache")
    before = {path: path.stat().st_mtime_ns for path in [run, *run.rglob("*")]}
    assert_answers(run)
    assert len(list(tmp_path.glob("cache/**/index.json"))) == 1
    monkeypatch.delattr(migration, "_rebuild")
    assert_answers(run)
    assert {path: path.stat().st_mtime_ns for path in [run, *run.rglob("*")]} == before
