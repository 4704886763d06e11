"""What the speed benchmark measures. Nothing here depends on how long anything takes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import machine
from benchmarks.speed import training
from benchmarks.speed.contenders import CONTENDERS, changed, read_preset

CPU = torch.device("cpu")


def small(name="tiny", layers=2):
    shape = {"width": 64, "layers": layers, "heads": 2, "context": 32}
    return changed(read_preset(name), 300, model=shape, head={"prototypes": 200})


def test_the_reference_contender_learns_what_the_tuned_one_does():
    tokens = torch.randint(300, (4, 33), generator=torch.Generator().manual_seed(0))
    preset = changed(small(), hardware={"precision": "fp32"})
    moments = []
    for name in ("prism", "reference"):
        contender = CONTENDERS[name](preset, CPU)
        contender.step(tokens)
        moments.append([state["exp_avg"] for state in contender.optimizer.state.values()])
    torch.testing.assert_close(*moments, atol=1e-6, rtol=1e-3)


def test_composed_memory_is_near_the_whole_models():
    preset = small("prism-130m", layers=6)
    whole, composed = (how(preset, CPU, 8, 0)[1] for how in (training._whole, training._composed))
    assert composed == pytest.approx(whole, rel=0.05)
    assert whole["prism"] - whole["dense"] >= 12 * 200 * 64


ALONE = """
import json, sys
for name in "deepspeed faiss datasets sklearn pandas".split():
    sys.modules[name] = None
import torch
from benchmarks.speed import __main__ as command
from benchmarks.speed.contenders import changed, read_preset
shape = {"width": 32, "layers": 1, "heads": 2, "context": 128}
command.read_preset = lambda name: changed(read_preset(name), 300, model=shape)
command.main(["--presets", "tiny", "--rounds", "2", "--rows", "1", "--out", sys.argv[1]])
"""


def test_timing_a_step_needs_neither_deepspeed_nor_faiss(tmp_path):
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", ALONE, tmp_path / "speed.json"], cwd=root, check=True)
    trained = json.loads((tmp_path / "speed.json").read_text())["details"]["by_preset"]["tiny"]
    assert trained["tokens_per_second"].keys() == {"prism", "reference", "dense", "stock"}


def test_a_part_of_the_machines_report_is_skipped_or_stopped_by_name(monkeypatch):
    monkeypatch.setattr(machine, "find_spec", lambda name: None if name == "faiss" else name)
    assert machine.outcome("indexing", [], 1) == {"skipped": "it needs faiss"}
    waiting = ["timeit", "import time; time.sleep(60)"]
    assert "did not end in 1 s" in machine.outcome("training", waiting, 1)["failed"]
    assert "No module named absent" in machine.outcome("training", ["absent"], 60)["failed"]
