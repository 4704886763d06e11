"""One report on a new machine: `prism check`, then training and indexing speed at 130M and 1.6B.

Training is the real step, under the launcher and with the preset's batch.

Each part is a process with a share of the time. One that fails, runs out of time or lacks a
library is named in the report, and the rest still run. Nothing is downloaded.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks.speed.contenders import read_preset
from benchmarks.speed.training import CPU_STEP_TOKENS
from training import load_config
from training.check import reserved_port

# Dense bf16 TFLOPS from the makers' sheets, by the first of these that the card's name has.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
_READING = ("datasets", "faiss")
_NEEDS = {
    "check": (*_READING, "deepspeed"),
    "training": ("datasets", "deepspeed"),
    "indexing": _READING,
}
# Each part's claim on the time. What one leaves goes to those after it.
_CLAIMS = {"check": 2, "training": 4, "indexing": 1}
_GPU_INDEX_TOKENS = 1 << 17


def indexing(name: str) -> dict[str, Any]:
    from benchmarks.speed.indexing import build_time

    tokens = _GPU_INDEX_TOKENS if torch.cuda.is_available() else 2 * CPU_STEP_TOKENS
    return build_time(load_config(name), read_preset(name).data.vocabulary, tokens, 2)


def launched(name: str, rows: int | None, port: int) -> list[str]:
    """On every GPU, or on one CPU rank."""
    flags = ["deepspeed.launcher.runner", "--master_addr", "127.0.0.1", "--master_port", str(port)]
    flags += [] if torch.cuda.is_available() else ["--num_gpus", "1"]
    flags += ["--module", "benchmarks.speed.launched", name]
    return flags + (["--rows", str(rows)] if rows else [])


def outcome(part: str, flags: list[str], seconds: float) -> dict[str, Any]:
    if missing := [name for name in _NEEDS[part] if find_spec(name) is None]:
        return {"skipped": f"it needs {', '.join(missing)}"}
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            [sys.executable, "-m", *flags],
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        ) as process,
    ):
        try:
            lines = process.communicate(timeout=seconds)[0].splitlines()
        except subprocess.TimeoutExpired:
            return {"failed": f"it did not end in {seconds:.0f} s. Raise --minutes"}
        finally:
            if process.poll() is None:
                # The launcher's ranks too.
                os.killpg(process.pid, signal.SIGKILL)
        errors.seek(0)
        found = [json.loads(line) for line in lines if line.startswith("{")] or [{}]
        return found[-1] | ({"failed": errors.read()[-2000:]} if process.returncode else {})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("machine.json"), help="(default: machine.json)")
    add("--minutes", type=float, default=15, help="for all the parts (default: 15)")
    add("--presets", nargs="+", default=["prism-130m", "prism-1.6b"])
    add("--peak-tflops", type=float, help="for utilisation (known for the A100, H100 and H200)")
    add("--rows", type=int, help="sequences in a training step (default: the preset's)")
    add("--indexing", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    end = time.monotonic() + 60 * arguments.minutes - 10
    is_gpu = torch.cuda.is_available()
    card = torch.cuda.get_device_name() if is_gpu else f"CPU, {torch.get_num_threads()} threads"
    peak = arguments.peak_tflops or next((p for name, p in _PEAKS.items() if name in card), None)
    if arguments.indexing:
        print(json.dumps(indexing(arguments.presets[0])))
        return 0
    checking = ["scripts.check", "--json", "--out", str(arguments.out.absolute().parent)]
    if is_gpu:
        checking.append("--gpu")
    parts = [("check", "", checking)]
    parts += [("training", name, []) for name in arguments.presets]
    own = ["benchmarks.machine", "--indexing", "--presets"]
    parts += [("indexing", name, [*own, name]) for name in arguments.presets]
    report: dict[str, Any] = {"device": card, "torch": torch.__version__, "peak_tflops": peak}
    results = report["parts"] = {}
    for number, (part, name, flags) in enumerate(parts):
        started = time.monotonic()
        title = f"{part} {name}".strip()
        share = _CLAIMS[part] / sum(_CLAIMS[later] for later, *_ in parts[number:])
        with reserved_port() as port:
            command = flags or launched(name, arguments.rows, port)
            results[title] = result = outcome(part, command, share * (end - started))
        done = "done"
        if "flops_per_second" in result and peak:
            result["utilisation"] = result["flops_per_second"] / (1e12 * peak)
            done = f"utilisation {result['utilisation']:.1%}"
        result["seconds"] = round(time.monotonic() - started)
        arguments.out.write_text(json.dumps(report, indent=1) + "\n")
        state = next(
            (f"{key}: {result[key]}" for key in ("skipped", "failed") if key in result), done
        )
        print(f"{title}, {result['seconds']} s, {state}", file=sys.stderr)
    print(f"Wrote {arguments.out}.", file=sys.stderr)
    return int(any("failed" in result for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
