"""Passes on two ranks, under each real launcher, against one process. All are in fp32."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from prism.data.corpus import Corpus
from tests import every_pass, world
from training import prepare
from training.loop.metrics import read_metrics

TIMES = ("estimated_seconds", "fit_seconds")


@pytest.fixture(scope="module")
def inputs(shared, facts_run):
    """Enough text and items for several batches, and no two documents that start alike."""

    def build(folder):
        shutil.copytree(facts_run, folder / "run")
        draw = random.Random(0)
        words = [*world.ANIMALS, *world.PLACES, *world.CITIES, *world.LANDS]
        texts = [" ".join(draw.choices(words, k=50)) for _ in range(120)]
        prepare(texts, folder / "corpus", tokenizer=str(facts_run / "model"), holdout=0.1)
        for name, records in (
            ("text", world.stories(400, 9)),
            ("task", world.animal_questions(400, 0)),
        ):
            (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
        torch.manual_seed(world.SEED)
        shape = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 48, "vocab_size": 450}
        config = AutoConfig.for_model(
            "gpt2", **shape, initializer_range=0.2, bos_token_id=0, eos_token_id=0
        )
        AutoModelForCausalLM.from_config(config).save_pretrained(folder / "source")
        Corpus(folder / "corpus").tokenizer.save(folder / "source")

    return shared("inputs", build)


@pytest.fixture(scope="module")
def alone(shared, inputs):
    def build(out):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PRISM_PRECISION", "fp32")
            found = every_pass.calls(inputs, out, all_ranks=False)
        (out / "rank-0.json").write_text(json.dumps(found))

    return shared("alone", build)


@pytest.fixture(scope="module")
def launched(shared, inputs, launch):
    def get(launcher, way):
        def build(out):
            out.mkdir(exist_ok=True)
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("PRISM_PRECISION", "fp32")
                process = launch(Path(every_pass.__file__), way, inputs, out, launcher=launcher)
            output, _ = process.communicate(timeout=300)
            assert process.returncode == 0, output
            (out / "output.txt").write_text(output)

        return shared(f"{launcher}-{way}", build)

    return get


def found(folder, rank=0):
    return json.loads((folder / f"rank-{rank}.json").read_text())


def leaves(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {
        name: leaf
        for key, part in parts
        if key not in TIMES
        for name, leaf in leaves(part, f"{path}/{key}").items()
    }


def assert_same(ours, theirs):
    assert leaves(ours) == {
        name: pytest.approx(leaf, rel=1e-4, abs=1e-4) if isinstance(leaf, float) else leaf
        for name, leaf in leaves(theirs).items()
    }


def assert_shared(folder, alone, name):
    """Each rank read some of the text, and neither read all."""
    for rank in range(2):
        assert 0.1 < found(folder, rank)[name]["tokens"] / found(alone)[name]["tokens"] < 0.9


def assert_one_run_like(folder, alone):
    ours, theirs = folder / "converted", alone / "converted"
    assert world.largest_difference(ours, theirs) < 1e-3
    assert_same(*(read_metrics(run / "metrics.jsonl") for run in (ours, theirs)))
    assert {p.name for p in ours.iterdir()} | {"index"} == {p.name for p in theirs.iterdir()}


@pytest.mark.parametrize("name", ["convert", "evaluate", "validate", "calibrate", "index"])
def test_two_ranks_share_a_pass_and_each_gets_the_result_of_one_process(launched, alone, name):
    folder = launched("deepspeed", "python")
    assert_shared(folder, alone, name)
    for rank in range(2):
        assert_same(found(folder, rank)[name]["result"], found(alone)[name]["result"])


def test_converting_on_two_ranks_writes_the_run_of_one_process(launched, alone):
    assert_one_run_like(launched("deepspeed", "python"), alone)


def test_under_a_launcher_the_first_rank_can_make_a_call_alone(launched, alone):
    lone = found(launched("deepspeed", "python"))["lone"]
    assert_same(lone, found(alone)["evaluate"]["result"] | {"tasks": [], "notes": lone["notes"]})


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_commands_on_two_ranks_give_one_run_and_one_report(launched, alone, launcher):
    folder = launched(launcher, "commands")
    lines = (folder / "output.txt").read_text().splitlines()
    reports = [json.loads(line) for line in lines if line.startswith("{")]
    for name, report in zip(("convert", "evaluate"), reports, strict=True):
        assert [found(folder, rank)[name]["status"] for rank in range(2)] == [0, 0]
        assert_shared(folder, alone, name)
        assert_same(report, found(alone)[name]["result"])
    assert_one_run_like(folder, alone)
