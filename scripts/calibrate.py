import sys
from pathlib import Path
from typing import Literal

from prism_scripts.command import Report, run_command
from prism_scripts.flags import ReadingTasks, Run, Share, Whole


def calibrate(
    run: Run,
    /,
    *,
    task: str,
    out: Path,
    test: str | None = None,
    template: str | None = None,
    scoring: Literal["plain", "normalised"] | None = None,
    most_damage: Share = 0.25,
    text_tokens: Whole = 12_000,
    seed: Whole = 0,
    reading: ReadingTasks = ReadingTasks(),
) -> Report:
    r"""Fit a sparse controller on a multiple-choice task, with the model frozen, and trace it.

    Args:
        task: the file of items to fit on
        out: a new JSON file, for the edit
        test: the file of items to measure on (default: a fifth of --task)
        template: the prompt (default: "Question: {context}\nAnswer:")
        scoring: to fit for (default: the better)
        most_damage: the most that the loss on ordinary text may rise
        text_tokens: of ordinary text, to measure on
        seed: for splitting the items
    """
    import attribution
    from prism.compute.runtime import Runtime
    from prism.storage.files import check_new
    from prism_scripts.views.edits import calibration_view
    from training import read_task

    check_new(out)
    found = attribution.calibrate(
        run,
        read_task(task, **reading.options()),
        test=read_task(test, **reading.options()) if test else None,
        template=template,
        scoring=scoring,
        most_damage=most_damage,
        text_tokens=text_tokens,
        seed=seed,
        all_ranks=True,
    )
    Runtime.start("fp32", all_ranks=True).leader(lambda: found.edit.save(out))
    return Report(found.report, calibration_view(found.report, out))


if __name__ == "__main__":
    sys.exit(run_command(calibrate))
