"""PRISM beside its reference head, its dense twin and stock transformers, on a CPU or one GPU.

It prints a line of JSON for each part and preset as that finishes.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from benchmarks.speed.generation import generation
from benchmarks.speed.presets import changed, read_preset
from benchmarks.speed.starting import starting
from benchmarks.speed.training import training
from prism.runtime import default_device

_PARTS = ("training", "generation", "starting")
_CPU_STEP_TOKENS = 2048


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=_PARTS, default=_PARTS[:2])
    add("--presets", nargs="+", default=["tiny", "prism-130m", "prism-1.6b"])
    add("--run", type=Path, help="a run with an index, for the part called starting")
    add("--rounds", type=int, default=9)
    add("--rows", type=int, help="in a step (default: the preset's, or 2,048 tokens on a CPU)")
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
        rows = (
            preset.hardware.micro_batch_rows if is_gpu else _CPU_STEP_TOKENS // preset.model.context
        )
        if "training" in arguments.parts:
            peak = arguments.peak_tflops and 1e12 * arguments.peak_tflops
            report("training", name, training(preset, device, arguments.rows or rows, rounds, peak))
        if "generation" in arguments.parts:
            report("generation", name, generation(preset, device, rounds))
    if "starting" in arguments.parts:
        report("starting", None, starting(arguments.run, rounds))


if __name__ == "__main__":
    main()
