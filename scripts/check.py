"""Check that these ranks train, resume and export as one process does, before a long run.

Start it exactly as you will start training. On its own, it starts ranks on this machine.
"""

import sys
from argparse import Namespace
from pathlib import Path

from prism.console.command import Report, run_command
from prism.console.flags import Parser


def work(arguments: Namespace) -> Report:
    from attribution.index.codebook import coding_errors, missed_neighbours
    from prism.console.runs import check_view
    from prism.ranks import is_launched
    from training.check import Finding, check_training, require_gpu, run_on_local_ranks, summary
    from training.config import HardwareSettings
    from training.job import start_ranks

    if arguments.gpu:
        require_gpu()
    if is_launched():
        ranks = start_ranks(HardwareSettings(timeout_minutes=5))
        findings = check_training(ranks, arguments.out, arguments.keep)
        on_cpu = max(ranks.each(lambda: missed_neighbours(None)))
        on_gpu = None
        if ranks.device.type == "cuda":
            on_gpu = max(ranks.each(lambda: missed_neighbours(ranks.device.index)))
        findings.append(Finding("FAISS on the CPU against NumPy, neighbours missed", on_cpu, 0.01))
        findings.append(
            Finding("FAISS on the GPU against the CPU, neighbours missed", on_gpu, 0.01)
        )
        coded, searched = map(
            max, zip(*ranks.each(lambda: coding_errors(ranks.device)), strict=True)
        )
        name = "FAISS's codes on the GPU against the CPU, ratio of errors"
        findings.append(Finding(name, None if on_gpu is None else coded, 1.05))
        findings.append(Finding("FAISS's search of a list against a scan, cosines", searched, 1e-2))
        result = summary(ranks, findings)
    else:
        flags = ["--out", str(arguments.out), *["--keep"] * arguments.keep]
        result = run_on_local_ranks("prism_scripts.check", flags)
    return Report(result, check_view(result), status=0 if result["passed"] else 1)


def main(argv: list[str] | None = None) -> int:
    parser = Parser("check", __doc__)
    add = parser.add_argument
    add("--out", metavar="FOLDER", type=Path, default=Path("runs"), help="one that all ranks see")
    add("--gpu", action="store_true", help="fail unless every rank has a GPU")
    add("--keep", action="store_true", help="keep the check's small runs even if it passes")
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
