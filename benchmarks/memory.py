"""`--dry-run`'s memory estimate against the measured peak of a short run on two CPU ranks."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import measure
from training import load_config
from training.check import reserved_port
from training.planning import plan

_RANKS = 2
_SHORT = {"optimizer.batch_rows": 4, "polish.tokens": 0, "hardware.micro_batch_rows": 1}
_SHORT |= {"log.evaluation_tokens": 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", required=True, type=Path, help="prepared with no held-out text")
    parser.add_argument("--preset", default="prism-130m", help="a preset or a YAML file")
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--stages", nargs="+", type=int, default=[0, 1, 2, 3])
    arguments = parser.parse_args()
    # Freed blocks go back to the system at once, so that the peak is that of live tensors.
    os.environ |= {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "65536"}

    def peak_and_estimate(preset: str, stage: int) -> tuple[int, int]:
        changes = _SHORT | {"hardware.zero": stage, "hardware.precision": arguments.precision}
        changes["tokens"] = 2 * 4 * load_config(preset).model.context
        with reserved_port() as port, tempfile.TemporaryDirectory() as out:
            launcher = [Path(sys.executable).with_name("deepspeed"), "--num_gpus", _RANKS]
            launcher += ["--master_addr", "127.0.0.1", "--master_port", port]
            launcher += ["--module", "prism_scripts.train", preset]
            flags = [f"--set={key}={value}" for key, value in changes.items()]
            cost = measure([*launcher, "--data", arguments.corpus, "--out", out, *flags])
        planned = plan(load_config(preset, changes), arguments.corpus, _RANKS)
        return cost.peak_bytes, planned["memory_bytes"][str(stage)]

    # What Python and its libraries take: the part of a tiny run's peak that is not tensors.
    peak, estimate = peak_and_estimate("tiny", 2)
    overhead = peak - estimate
    print(f"Overhead {overhead / 1e9:.2f} GB.")
    for stage in arguments.stages:
        peak, estimate = peak_and_estimate(arguments.preset, stage)
        measured = peak - overhead
        print(f"ZeRO-{stage}: estimate {estimate / 1e9:.2f} GB, measured {measured / 1e9:.2f}")


if __name__ == "__main__":
    main()
