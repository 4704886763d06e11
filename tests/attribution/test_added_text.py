"""Text that was given to the index is never lost, and a job that fails leaves nothing broken."""

import json
import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from attribution import Attributor, build_index
from attribution.index import build
from prism import PrismError
from prism.data.corpus import Corpus
from tests import world
from tests.promises.examples import EXAMPLES, QUESTION
from training import prepare

TEXTS = {"one": "The fox swam in the harbour.", "two": "The owl dreamed of the mountain."}


@pytest.fixture
def run(tmp_path, monkeypatch, prism_command):
    """A stored run with an index of its own text alone, beside a file for each of `TEXTS`."""
    monkeypatch.chdir(shutil.copytree(EXAMPLES / "0.1.0", tmp_path / "copy"))
    for folder in ("run/index", "run/evidence"):
        shutil.rmtree(folder)
    build_index("run")
    for name, text in TEXTS.items():
        Path(f"{name}.jsonl").write_text(json.dumps({"id": name, "text": text}))
    return Path("run")


def evidence(run):
    result = Attributor.open(run).attribute("The", " fox", by="document", top=99, exhaustive=True)
    period = Attributor.open(run).attribute("The fox", ".", by="document", top=99, exhaustive=True)
    return {
        one.id for found in (result, period) for one in found.evidence + found.opposing_evidence
    }


def kept_texts(run):
    return sorted(one.text for folder in (run / "evidence").iterdir() for one in Corpus(folder))


def test_a_rebuild_keeps_added_text_until_it_is_dropped(run, prism_command):
    for name in ("one", "two", "one"):
        added = prism_command("index", run, "--add", f"{name}.jsonl", "--json").json
    assert prism_command("index", run, "--json").json["evidence_tokens"] == added["evidence_tokens"]
    assert evidence(run) == {"one", "two"}
    assert kept_texts(run) == sorted(TEXTS.values())

    shutil.rmtree(run / "index")
    build_index(run)
    assert evidence(run) == {"one", "two"}

    assert prism_command("index", run, "--drop-added", "--json").json["evidence_tokens"] == 0
    assert kept_texts(run) == []


def test_indexing_other_text_instead_loses_neither_text(run, prism_command):
    shared = prepare(
        [{"id": "shared", "text": "The crow sang."}], "shared", tokenizer=run, holdout=0
    )
    build_index(run, add=shared)
    assert prism_command("index", run, "--add", "one.jsonl").status == 0
    assert prism_command("index", run, "--data", "two.jsonl").status == 0
    assert evidence(run) == {"two"}
    build_index(run)
    assert evidence(run) == {"one", "shared"}
    assert kept_texts(run) == sorted(TEXTS.values())

    shutil.rmtree("shared")
    assert "--drop-added" in prism_command("index", run).error


def test_an_export_is_not_said_to_have_dropped_its_only_text(run, prism_command):
    assert prism_command("index", "exported", "--add", "one.jsonl").status == 0
    assert "--data" in prism_command("index", "exported", "--drop-added").error
    assert prism_command("index", "exported", "--drop-added", "--data", "two.jsonl").status == 0
    assert kept_texts(Path("exported")) == [TEXTS["two"]]


def test_a_second_job_is_refused_and_leaves_the_first_ones_work_alone(
    run, prism_command, monkeypatch
):
    finish, second = build._finish, []

    def finish_after_a_second_job(*arguments):
        monkeypatch.setattr(build, "_finish", finish)
        before = world.snapshot(run)
        second.append(prism_command("index", run, "--add", "two.jsonl").error)
        assert world.snapshot(run) == before
        return finish(*arguments)

    monkeypatch.setattr(build, "_finish", finish_after_a_second_job)
    assert prism_command("index", run, "--add", "one.jsonl").status == 0
    assert "another job is writing" in second[0]
    assert prism_command("index", run, "--add", "two.jsonl").status == 0
    assert evidence(run) == {"one", "two"}


@pytest.mark.parametrize("flags", [[], ["--add", "one.jsonl"], ["--data", "one.jsonl"]])
def test_a_dry_run_writes_nothing_so_a_run_may_be_read_only(run, prism_command, flags):
    # Rights do not stop root, so what is tested is that no folder is so much as touched.
    (run / ".lock").unlink(missing_ok=True)
    before = {path: path.stat().st_mtime_ns for path in [run, *run.rglob("*")]}
    assert prism_command("index", run, "--dry-run", "--json", *flags).json["tokens"] > 0
    assert {path: path.stat().st_mtime_ns for path in [run, *run.rglob("*")]} == before


def test_a_short_text_is_read_by_the_model_once(run, monkeypatch):
    from prism import PrismForCausalLM

    states, read = PrismForCausalLM.states, []
    monkeypatch.setattr(
        PrismForCausalLM,
        "states",
        lambda model, ids: read.append(ids.numel()) or states(model, ids),
    )
    tokens = build_index(run)["tokens"]
    assert tokens <= sum(read) < 1.2 * tokens


@contextmanager
def disk_full_after(size):
    """The system itself refuses to write a file beyond this size."""
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_leaves_no_csv_file(run):
    result, before = Attributor.open(run).attribute(*QUESTION), set(Path().iterdir())
    with pytest.raises(OSError, match="too large"), disk_full_after(300):
        result.to_csv("result.csv")
    assert set(Path().iterdir()) == before
    result.to_csv("result.csv")
    with pytest.raises(PrismError, match="already exists"):
        result.to_csv("result.csv")


@pytest.mark.parametrize(("ending", "start"), [("csv", b'\n"3",'), ("jsonl", b'\n{"method"')])
def test_a_full_disk_leaves_an_audits_file_with_whole_results_only(run, ending, start):
    attributor, whole, cut = Attributor.open(run), Path(f"whole.{ending}"), Path(f"cut.{ending}")
    attributor.audit([QUESTION] * 5, controls=[], out=whole)
    with pytest.raises(OSError, match="too large"), disk_full_after(whole.stat().st_size // 2):
        attributor.audit([QUESTION] * 5, controls=[], out=cut)
    assert whole.read_bytes().startswith(cut.read_bytes() + start[1:])
    assert cut.read_bytes().endswith(start[:1])
