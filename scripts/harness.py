import sys
from pathlib import Path

from prism_scripts.command import Report, run_command
from prism_scripts.flags import Edits, Run, Whole

PAPER_TASKS = "hellaswag,openbookqa,winogrande,arc_easy,arc_challenge,boolq,piqa"


def harness(
    run: Run,
    /,
    *,
    tasks: str = PAPER_TASKS,
    include_path: Path | None = None,
    limit: Whole | None = None,
    shots: Whole | None = None,
    batch_size: Whole = 8,
    edits: Edits | None = None,
) -> Report:
    """Run lm-eval's benchmarks on a run: by default, the seven that the paper reports.

    Args:
        tasks: with commas between
        include_path: a folder of your own lm-eval task files
        limit: only this many items of each task
        shots: solved examples before each item
        batch_size: items in each pass of the model
        edits: apply this edit; may be repeated
    """
    from prism.limits import check_count
    from prism_scripts.views.runs import harness_view
    from training.evaluation.harness import run_harness

    check_count("batch_size", batch_size, 100_000)
    if limit is not None:
        check_count("limit", limit, 10**9)
    names = tasks.replace(",", " ").split()
    result = run_harness(run, names, include_path, limit, shots, batch_size, edits or [])
    return Report(result, harness_view(result))


if __name__ == "__main__":
    sys.exit(run_command(harness))
