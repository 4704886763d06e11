"""`calibrate`: a controller for a multiple-choice task, with the model frozen."""

import math
import os
import time
from dataclasses import asdict
from typing import Any

import numpy as np

from attribution.controllers.controller import Fit
from attribution.controllers.task_states import SCORINGS, TaskStates
from attribution.controllers.trace import Tracer
from attribution.results import FoundEdit
from attribution.sample_text import (
    TEXT_TOKENS,
    SampleText,
    check_settings,
    fit_and_check,
    ordinary_passages,
)
from prism.compute.runtime import Runtime
from prism.data.tasks import Task
from prism.edits.edit import Edit
from prism.edits.editor import Editor
from prism.errors import PrismError, arg
from prism.inference.lm import load
from prism.run import Run
from prism.terminal import log
from prism.uncertainty import ratio_interval

MOST_DAMAGE = 0.25
# Fewer cannot be split into folds and a test.
_FEWEST_ITEMS = 50
_CORRECTIONS_TRACED = 3


def calibrate(
    run: str | os.PathLike[str],
    task: Task,
    *,
    test: Task | None = None,
    template: str | None = None,
    scoring: str | None = None,
    most_damage: float = MOST_DAMAGE,
    text_tokens: int = TEXT_TOKENS,
    seed: int = 0,
    all_ranks: bool = False,
) -> FoundEdit:
    """Fit a controller on the multiple-choice `task`, and measure its gain on `test`.

    Without `test`, a fifth of the items is set aside for it. Tasks come from `training.read_task`.
    `scoring` is "plain" or "normalised", and by default is chosen with a length bonus. The loss on
    ordinary text may rise by the share `most_damage`. With `all_ranks`, the processes of a launcher
    share the reading of the tasks, and each must make this call.
    """
    _check(task, test, scoring, seed)
    check_settings(text_tokens, most_damage)
    home = Run(run)
    home.finished_manifest()
    runtime = Runtime.start(home.precision(), all_ranks)
    lm = load(run, device=str(runtime.device))
    fitting = TaskStates.read(lm, task, template, runtime)
    order = np.random.default_rng(seed).permutation(len(task.items))
    if test is None:
        tested, order = np.split(order, [math.ceil(len(order) / 5)])
        test = Task(task.name, [task.items[number] for number in np.sort(tested)])
        testing = fitting.only(np.sort(tested))
    else:
        testing = TaskStates.read(lm, test, template, runtime)
    fitting = fitting.only(order)
    text, checked = (
        SampleText.read(lm, passages, "ordinary text")
        for passages in fit_and_check(ordinary_passages(home, lm, 2 * text_tokens), text_tokens)
    )

    started = time.perf_counter()
    bank = lm.model.frozen_bank()
    fit = Fit(fitting, text, checked, bank)
    controller = fit.controller(most_damage, (scoring,) if scoring else SCORINGS, seed)
    seconds = time.perf_counter() - started
    scoring = controller.scoring
    made = {"by": "calibrate", "task": task.name, "items": len(fitting), "scoring": scoring}
    made |= {"template": template, "penalty": controller.penalty, "seed": seed}
    edit = Edit(lm.model.fingerprint(), controller.operations, made)

    editor = Editor(bank, edit.operations)
    before, plain, after = (
        testing.answers(text.readout.with_editor(one))
        for one in (None, Editor(bank, controller.plain), editor)
    )
    labels = testing.labels_I.cpu().numpy()
    better = max(SCORINGS, key=lambda name: (before[name] == labels).sum())
    corrected = np.flatnonzero((before[scoring] != labels) & (after[scoring] == labels)).tolist()
    tracer = Tracer(home, lm, edit)
    notes = tracer.notes
    if controller.links is None:
        notes.append(
            f"No links within {arg('most_damage')} helped on held-out items, so this edit moves no "
            "prototype."
        )
    report = {
        **made,
        "before": {name: float((before[name] == labels).mean()) for name in SCORINGS},
        "after": {name: float((after[name] == labels).mean()) for name in SCORINGS},
        **paired_gain(before[better], after[scoring], labels),
        "length_bonus": controller.bonus.amount,
        "without_prototypes": float((plain[scoring] == labels).mean()),
        "prototypes_add": paired_gain(plain[scoring], after[scoring], labels),
        "tested_on": test.name,
        "test_items": len(testing),
        "fit_seconds": seconds,
        "prototypes": len(edit.prototypes),
        "text": asdict(checked.change(editor)),
        "moved": tracer.moved(fitting.states_TD),
        "corrected": [test.items[number].place for number in corrected],
        "corrections": [
            tracer.correction(test, n, template, testing.only(np.array([n])), scoring)
            for n in corrected[:_CORRECTIONS_TRACED]
        ],
        "notes": notes,
    }
    return FoundEdit(edit, report)


def _check(task: Task, test: Task | None, scoring: str | None, seed: int) -> None:
    if not isinstance(task, Task) or not isinstance(test, Task | None):
        raise PrismError("give tasks as training.read_task returns them.")
    if scoring not in (None, *SCORINGS):
        raise PrismError(f'{arg("scoring")} is "{scoring}". Choose {" or ".join(SCORINGS)}.')
    if seed < 0:
        raise PrismError(f"{arg('seed')} is {seed}. Give 0 or more.")
    if len(task.items) < _FEWEST_ITEMS:
        raise PrismError(f"{task.name} has {len(task.items)} items. Give at least {_FEWEST_ITEMS}.")
    if test is not None:
        known = {(item.context, *sorted(item.choices)) for item in task.items}
        seen = sum((item.context, *sorted(item.choices)) in known for item in test.items)
        overlap = f"{seen:,} of the {arg('test')} items are in {arg('task')} too"
        if seen > len(test.items) / 2:
            raise PrismError(f"{overlap}. Give other items.")
        if seen:
            log.warning(f"{overlap}, which flatters the gain.")


def paired_gain(before: np.ndarray, after: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    gains = (after == labels).astype(float) - (before == labels)
    ends = ratio_interval(gains, np.ones_like(gains))
    return {
        "gain": float(gains.mean()),
        "gain_interval": ends,
        "is_noise": ends is None or ends[0] <= 0 <= ends[1],
    }
