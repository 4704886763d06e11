"""PRISM beside its reference head, its dense twin and stock transformers, on a CPU or one GPU.

It prints a line of JSON for each part and preset as that finishes.
"""

import argparse
import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.speed.contenders import changed, read_preset
from benchmarks.speed.generation import generation
from benchmarks.speed.training import training
from benchmarks.timing import interleaved_rounds, summary
from prism.runtime import default_device

_PARTS = ("training", "generation", "starting")
_CPU_STEP_TOKENS = 2048
_QUERY = ("--prompt", "The Nile flows", "--completion", " north")


def starting(run: Path, rounds: int) -> dict[str, Any]:
    """Commands from a cold start of Python, with their files in the system's cache.

    `run` has an index. The floor imports torch and the class of the run's backbone.
    """
    kind = json.loads((run / "model" / "config.json").read_bytes())["text_config"]["model_type"]
    prism = Path(sys.executable).with_name("prism")
    commands = {
        "help": [prism, "--help"],
        "command_help": [prism, "train", "--help"],
        "floor": [
            sys.executable,
            "-c",
            f"import torch, transformers.models.{kind}.modeling_{kind}",
        ],
        "attribute": [prism, "attribute", run, *_QUERY],
    }
    start = partial(subprocess.run, check=True, capture_output=True)
    times = interleaved_rounds(
        {name: partial(start, line) for name, line in commands.items()}, rounds
    )
    times["attribute_over_floor"] = [
        whole - floor for whole, floor in zip(times["attribute"], times["floor"], strict=True)
    ]
    return {"rounds": rounds, "seconds": {name: summary(one) for name, one in times.items()}}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=_PARTS, default=_PARTS[:2])
    add("--presets", nargs="+", default=["tiny", "prism-130m", "prism-1.6b"])
    add("--run", type=Path, help="a run with an index, for the part called starting")
    add("--rounds", type=int, default=9)
    add("--rows", type=int, help="sequences a step (default: the preset's; 2,048 tokens on a CPU)")
    add("--stride", type=int, help="in place of the preset's head.stride")
    add("--compile", action="store_true", help="compile the blocks of all but the stock model")
    add("--peak-tflops", type=float, help="the device's, to report utilisation")
    arguments = parser.parse_args(argv)
    if "starting" in arguments.parts and arguments.run is None:
        parser.error("the part called starting needs --run")
    if arguments.rounds < 2:
        parser.error("a spread needs 2 or more --rounds")
    device, rounds = default_device(), arguments.rounds
    is_gpu = device.type == "cuda"
    hardware = torch.cuda.get_device_name() if is_gpu else f"CPU, {torch.get_num_threads()} threads"

    def report(part: str, preset: str | None, figures: dict[str, Any]) -> None:
        print(
            json.dumps({"part": part, "preset": preset, "device": hardware} | figures), flush=True
        )

    for name in arguments.presets:
        preset = changed(read_preset(name), hardware={"compile": arguments.compile})
        preset.head.stride = arguments.stride or preset.head.stride
        sequences = arguments.rows or (
            preset.hardware.micro_batch_rows if is_gpu else _CPU_STEP_TOKENS // preset.model.context
        )
        if "training" in arguments.parts:
            peak = arguments.peak_tflops and 1e12 * arguments.peak_tflops
            report("training", name, training(preset, device, sequences, rounds, peak))
        if "generation" in arguments.parts:
            report("generation", name, generation(preset, device, rounds))
    if "starting" in arguments.parts:
        report("starting", None, starting(arguments.run, rounds))


if __name__ == "__main__":
    main()
