"""Building on several ranks, after a kill, and within a budget."""

import os
import shutil
import signal
import subprocess
import sys

import faiss
import numpy as np
import pytest
import torch

from attribution import Attributor, build_index, verify
from attribution.index import blocks, lists
from attribution.index.budget import parse_size
from prism.errors import PrismError
from prism.storage import files as storage
from prism.storage.checksums import checksum
from tests import world
from training import prepare

KILLED_IN_THE_FOURTH_BLOCK = """
import os, signal, sys
import numpy
from attribution import build_index

save, saved = numpy.savez, []

def dying(file, **arrays):
    saved.extend(arrays.keys() & {"passages"})
    save(file, **arrays)
    if len(saved) == 4:
        file.truncate(file.tell() // 2)
        os.kill(os.getpid(), signal.SIGKILL)

numpy.savez = dying
build_index(sys.argv[1])
"""


def index_files(run):
    return {path.relative_to(run): data for path, data in world.snapshot(run / "index").items()}


def test_two_ranks_under_the_launcher_build_the_index_of_one(copy_of_run, facts_run, launch):
    (copy_of_run / "index").rename(copy_of_run.parent / "put aside")
    process = launch("scripts/index.py", copy_of_run, "--json")
    output, _ = process.communicate(timeout=240)
    assert process.returncode == 0, output
    assert output.count('{"tokens"') == 1
    assert index_files(copy_of_run) == index_files(facts_run)


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_build_keeps_the_old_index_and_goes_on(copy_of_run, facts_run, monkeypatch):
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_THE_FOURTH_BLOCK, copy_of_run])
    assert killed.returncode == -signal.SIGKILL
    assert index_files(copy_of_run) == index_files(facts_run)
    done = {path.name for path in (copy_of_run / "indexing").glob("block-*.npz")}
    assert len(done) == 3

    encode, encoded = blocks.Blocks._encode, []

    def noting(self, some):
        encoded.extend(block.path.name for block in some)
        encode(self, some)

    monkeypatch.setattr(blocks.Blocks, "_encode", noting)
    (copy_of_run / "index").rename(copy_of_run.parent / "put aside")
    build_index(copy_of_run)
    assert encoded
    assert done.isdisjoint(encoded)
    assert index_files(copy_of_run) == index_files(facts_run)
    assert not (copy_of_run / "indexing").exists()


KILLED_IN_THE_MERGE = """
import os, signal, sys
from pathlib import Path
from attribution import build_index
from attribution.index import lists, merging

write = lists.write_at

def dying(path, offset, array):
    is_past_the_first = any(Path(sys.argv[1]).rglob("lists-0.npy"))
    write(path, offset, 0 * array if is_past_the_first else array)
    if is_past_the_first:
        os.kill(os.getpid(), signal.SIGKILL)

lists.write_at, merging._PORTION_ITEMS = dying, (1, 500)
build_index(sys.argv[1])
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_merge_goes_on_from_its_last_portion(copy_of_run, facts_run, monkeypatch):
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_THE_MERGE, copy_of_run])
    assert killed.returncode == -signal.SIGKILL
    assert index_files(copy_of_run) == index_files(facts_run)
    monkeypatch.setattr("attribution.index.merging._PORTION_ITEMS", (1, 500))
    write, written = lists.write_at, []
    monkeypatch.setattr(lists, "write_at", lambda *given: written.append(given[1]) or write(*given))
    (copy_of_run / "index").rename(copy_of_run.parent / "put aside")
    build_index(copy_of_run)
    assert written and 0 not in written
    assert index_files(copy_of_run) == index_files(facts_run)


@pytest.mark.parametrize("name", ["stretches", "ngrams", "profiles", "postings"])
def test_every_later_stage_of_the_merge_goes_on_too(copy_of_run, facts_run, monkeypatch, name):
    write, written = storage.write_at, []

    def stopping(path, offset, array):
        written.extend([offset] * (path.stem == name))
        is_stopped = path.stem == name and len(written) == 2
        write(path, offset, np.zeros_like(array) if is_stopped else array)
        if is_stopped:
            raise KeyboardInterrupt

    monkeypatch.setattr(storage, "write_at", stopping)
    monkeypatch.setattr("attribution.index.merging._PORTION_ITEMS", (1, 200))
    with pytest.raises(KeyboardInterrupt):
        build_index(copy_of_run)
    (copy_of_run / "index").rename(copy_of_run.parent / "put aside")
    build_index(copy_of_run)
    assert sorted(written[2:]) == sorted(set(written[1:]) - {written[0]})
    assert index_files(copy_of_run) == index_files(facts_run)


@pytest.mark.parametrize("name", ["entries.npy", "ngrams.npy", "npz"])
def test_a_damaged_block_is_named_and_made_again(copy_of_run, facts_run, monkeypatch, name):
    encode = blocks.Blocks.encode

    def spoiling(self):
        encode(self)
        path = self.folder / f"block-0-0.{name}"
        data = bytearray(path.read_bytes())
        data[len(data) // 4] ^= 1
        path.write_bytes(data)

    with monkeypatch.context() as patched:
        patched.setattr(blocks.Blocks, "encode", spoiling)
        with pytest.raises(PrismError, match=f"block-0-0.{name} is missing or damaged"):
            build_index(copy_of_run)
    build_index(copy_of_run)
    assert index_files(copy_of_run) == index_files(facts_run)


def test_the_blocks_of_another_job_are_not_used(copy_of_run, facts_run):
    with pytest.raises(PrismError, match="before any new entry"):
        build_index(copy_of_run, budget="1kB", code_bytes=8)
    assert any((copy_of_run / "indexing").glob("block-*"))
    assert index_files(copy_of_run) == index_files(facts_run)
    build_index(copy_of_run)
    assert index_files(copy_of_run) == index_files(facts_run)


@pytest.mark.parametrize("share", [0.9, 0.5])
def test_a_budget_is_kept_and_nearly_used_and_drops_the_least_first(copy_of_run, attributor, share):
    size = sum(map(len, index_files(copy_of_run).values()))
    summary = build_index(copy_of_run, budget=int(share * size))
    assert 0.9 * share * size < summary["bytes"] <= share * size
    assert summary["entries"] / summary["tokens"] < summary["worth_kept"] < 1

    def scores(one):
        result = one.attribute("The fox", " ran", span=0, top=9999, exhaustive=True)
        return [token.support for token in result.tokens]

    assert scores(Attributor.open(copy_of_run)) <= scores(attributor)


def test_added_text_fits_the_budget_and_rebuilds_nothing(copy_of_run, tmp_path):
    before = index_files(copy_of_run)
    more = prepare(world.stories(200, 5), tmp_path / "more", tokenizer=str(copy_of_run / "model"))
    budget = sum(map(len, before.values())) + 250_000
    summary = build_index(copy_of_run, add=more, budget=budget)
    assert summary["bytes"] <= budget
    assert summary["trained_tokens"] < summary["entries"] < summary["tokens"]
    after = index_files(copy_of_run)
    assert all(after[path] == data for path, data in before.items() if path.name != "index.json")


def test_a_dry_run_estimates_the_size_and_writes_nothing(copy_of_run, prism_command, tmp_path):
    before = world.snapshot(copy_of_run)
    estimate = prism_command("index", copy_of_run, "--dry-run", "--json").json
    assert estimate["bytes"] == pytest.approx(
        sum(map(len, index_files(copy_of_run).values())), rel=0.2
    )
    (tmp_path / "more.txt").write_text("The owl.")
    assert (
        "would take"
        in prism_command("index", copy_of_run, "--add", tmp_path / "more.txt", "--dry-run").out
    )
    assert world.snapshot(copy_of_run) == before


def test_sizes_are_read_as_people_write_them():
    sizes = ["500MB", "1.5 gb", "2GiB", "64k", 1000]
    assert list(map(parse_size, sizes)) == [500_000_000, 1_500_000_000, 2 << 30, 64_000, 1000]
    for size in ("1,5GB", "-1", "big", ""):
        with pytest.raises(PrismError, match="Give a size"):
            parse_size(size)


def test_shards_on_other_disks_give_the_same_answers(copy_of_run, attributor, tmp_path):
    def answers(one):
        found = one.attribute("The fox", " ran", method="similarity"), one.attribute("The", " owl")
        return [result.to_dict()["sources"] for result in found], one.prototypes(top=3)

    disks = [tmp_path / name for name in "abc"]
    with pytest.raises(PrismError, match="Give folders that exist"):
        build_index(copy_of_run, shards=disks)
    for disk in disks:
        disk.mkdir()
    summary = build_index(copy_of_run, shards=disks)
    sizes = [path.stat().st_size for disk in disks for path in disk.glob("*/lists.ivfdata")]
    assert len(sizes) == 3
    assert sum(sizes) < min(5 * min(sizes), summary["bytes"])
    assert not (copy_of_run / "index/segment-0/lists.ivfdata").exists()
    flags, joined = faiss.IO_FLAG_ONDISK_SAME_DIR, faiss.IndexShards(64, False, False)
    for path in copy_of_run.glob("index/segment-0/shard-*"):
        joined.add_shard(faiss.read_index(str(path / "lists.faiss"), flags))
    whole = faiss.read_index(str(attributor.index.folder / "segment-0/lists.faiss"), flags)
    states = attributor.lm.model.states(torch.arange(20)[None])[0].detach().numpy()
    assert joined.search(states, 3)[0] == pytest.approx(whole.search(states, 3)[0])
    assert answers(Attributor.open(copy_of_run)) == answers(attributor)
    assert verify(copy_of_run)["passed"]

    build_index(shutil.copytree(copy_of_run, tmp_path / "copy", symlinks=True))
    assert verify(copy_of_run)["passed"]
    disks[1].rename(tmp_path / "away")
    with pytest.raises(PrismError, match="Mount that disk"):
        Attributor.open(copy_of_run)
    (tmp_path / "away").rename(disks[1])
    build_index(copy_of_run, shards=disks[:1])
    assert [len(list(disk.iterdir())) for disk in disks] == [1, 0, 0]


def test_a_large_file_is_summed_in_pieces(copy_of_run, monkeypatch):
    monkeypatch.setattr("prism.storage.checksums._PIECE_BYTES", 5000)
    path = copy_of_run / "index/segment-0/lists.ivfdata"
    data, whole = path.read_bytes(), checksum(path)
    for place in (0, 4999, 5000, len(data) - 1):
        path.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        assert checksum(path) != whole
