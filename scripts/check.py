import sys
from pathlib import Path
from typing import Any

from prism_scripts.command import Report, run_command


def check(*, out: Path = Path("runs"), gpu: bool = False, keep: bool = False) -> Report:
    """Check that these ranks train, resume and export as one process does, before a long run.

    Start it exactly as you will start training. On its own, it starts ranks on this machine.

    Args:
        out: a folder that all ranks see
        gpu: fail unless every rank has a GPU
        keep: keep the check's small runs even if it passes
    """
    from prism.compute.ranks import is_launched
    from prism_scripts.views.runs import check_view
    from training.check import require_gpu, run_on_local_ranks

    if gpu:
        require_gpu()
    if is_launched():
        result = _on_these_ranks(out, keep)
    else:
        flags = ["--out", str(out), "--keep"] if keep else ["--out", str(out)]
        result = run_on_local_ranks("prism_scripts.check", flags)
    return Report(result, check_view(result), status=0 if result["passed"] else 1)


def _on_these_ranks(out: Path, keep: bool) -> dict[str, Any]:
    from attribution.index.codebook import coding_errors, missed_neighbours
    from training.check import Finding, check_training, summary
    from training.config.schema import HardwareSettings
    from training.loop.process import start_ranks

    ranks = start_ranks(HardwareSettings(timeout_minutes=5))
    findings = check_training(ranks, out, keep)
    missed_on_cpu = max(ranks.each(lambda: missed_neighbours(None)))
    errors = ranks.each(lambda: coding_errors(ranks.device))
    searched = max(error for _, error in errors)
    missed_on_gpu = coded_on_gpu = None
    if ranks.device.type == "cuda":
        missed_on_gpu = max(ranks.each(lambda: missed_neighbours(ranks.device.index)))
        coded_on_gpu = max(error for error, _ in errors)
    findings += [
        Finding("FAISS on the CPU against NumPy, neighbours missed", missed_on_cpu, 0.01),
        Finding("FAISS on the GPU against the CPU, neighbours missed", missed_on_gpu, 0.01),
        Finding("FAISS's codes on the GPU against the CPU, ratio of errors", coded_on_gpu, 1.05),
        Finding("FAISS's search of a list against a scan, cosines", searched, 0.01),
    ]
    return summary(ranks, findings)


if __name__ == "__main__":
    sys.exit(run_command(check))
