"""Standard benchmarks, run by lm-eval itself. The only module that imports it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prism.errors import PrismError, arg, first_line
from prism.inference.lm import load


def run_harness(
    run: Path,
    tasks: Sequence[str],
    include_path: Path | None,
    limit: int | None,
    shots: int | None,
    batch_size: int,
    edits: Sequence[Path] = (),
) -> dict[str, Any]:
    try:
        import lm_eval
        from lm_eval.models.huggingface import HFLM
        from lm_eval.tasks import TaskManager
    except ImportError as error:
        raise PrismError(f"{first_line(error)}. Run: pip install lm-eval") from None
    if include_path is not None and not include_path.is_dir():
        raise PrismError(f"{include_path} is not a folder. Check {arg('include_path')}.")
    lm = load(run).with_edits(*edits)
    # Listing lm-eval's own thousands of tasks takes many seconds. A group may need them.
    manager = TaskManager(include_path=include_path, include_defaults=False)
    if not set(tasks) <= set(manager.all_subtasks):
        manager = TaskManager(include_path=include_path)
    if unknown := [task for task in tasks if task not in manager.all_tasks]:
        raise PrismError(
            f'lm-eval has no task "{unknown[0]}". Check {arg("tasks")} and {arg("include_path")}.'
        )
    model = HFLM(lm.model, tokenizer=lm.tokenizer, batch_size=batch_size, max_length=lm.context)
    try:
        found = lm_eval.simple_evaluate(
            model,
            tasks=list(tasks),
            task_manager=manager,
            limit=limit,
            num_fewshot=shots,
            log_samples=False,
        )
    except Exception as error:  # lm-eval passes on the errors of the hub, datasets and each task
        raise PrismError(
            f"lm-eval failed ({first_line(error)}). Check the tasks, and that their data sets can "
            "be downloaded."
        ) from None
    kept = {key: found[key] for key in ("results", "versions", "n-shot", "n-samples")}
    return json.loads(json.dumps(kept, default=str), parse_constant=lambda _: None)
