"""A training step beside the reference head's, the dense twin's and stock transformers'.

It runs on a CPU or one GPU, and needs neither DeepSpeed nor FAISS.
"""

import argparse
from pathlib import Path
from typing import Any

from benchmarks.publish import Table, write_result
from benchmarks.speed.contenders import changed, read_preset
from benchmarks.speed.training import step_rows, training
from prism.compute.runtime import default_device


def table(results: dict[str, dict[str, Any]]) -> Table:
    """Medians, with quartiles."""

    def spread(summary: dict[str, float]) -> list[float]:
        return [summary[key] for key in ("median", "lower_quartile", "upper_quartile")]

    return {
        f"{name}, composed" if result["composed"] else name: {
            "Tokens a second": result["tokens_per_second"]["prism"]["median"],
            "Against the dense twin": spread(result["speed_against_dense"]["prism"]),
            "The reference head's": spread(result["speed_against_dense"]["reference"]),
            "Against stock": spread(result["speed_against_stock"]),
            "Memory against the twin": result["memory_against_dense"]["prism"],
        }
        for name, result in results.items()
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--presets", nargs="+", default=["tiny", "prism-130m", "prism-1.6b"])
    add("--rounds", type=int, default=9)
    add("--rows", type=int, help="sequences a step (default: the preset's; 2,048 tokens on a CPU)")
    add("--stride", type=int, help="in place of the preset's head.stride")
    add("--compile", action="store_true", help="compile all but the stock model")
    add("--peak-tflops", type=float, help="the device's, to report utilisation")
    add("--out", type=Path, default=Path("speed.json"), help="(default: speed.json)")
    arguments = parser.parse_args(argv)
    if arguments.rounds < 2:
        parser.error("a spread needs 2 or more --rounds")
    device = default_device()
    peak_flops = arguments.peak_tflops and 1e12 * arguments.peak_tflops
    results = {}
    for name in arguments.presets:
        preset = changed(read_preset(name), hardware={"compile": arguments.compile})
        preset = changed(preset, head={"stride": arguments.stride or preset.head.stride})
        rows = arguments.rows or step_rows(preset, device)
        results[name] = training(preset, device, rows, arguments.rounds, peak_flops)
    write_result(arguments.out, {"training": table(results)}, by_preset=results)


if __name__ == "__main__":
    main()
