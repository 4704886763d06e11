"""`calibrate`: a sparse controller for a multiple-choice task, with the model frozen."""

import math
import os
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from attribution.editing.controller import Fit, Fitter, Responses
from attribution.editing.sample_text import TEXT_TOKENS, ordinary_text
from attribution.editing.task_states import SCORINGS, TaskStates
from attribution.editing.tracing import Tracer
from prism.edit import Edit
from prism.editor import Editor
from prism.errors import PrismError
from prism.language_model import load
from prism.run import Run
from prism.tasks import Task
from prism.terminal import log
from prism.uncertainty import ratio_interval

# From no prototype at all to many, each fit starting from the last.
_STRENGTHS = (1e4, 4.0, 2.0, 1.0, 0.5, 0.25, 0.12, 0.06)
_HELD_OUT_SHARE = 0.2
_FEWEST_ITEMS = 50
_CORRECTIONS_TRACED = 3


@dataclass(frozen=True)
class Found:
    """An edit, and what was measured of it. `report` is what the command's `--json` prints."""

    edit: Edit
    report: dict[str, Any]


def calibrate(
    run: str | os.PathLike[str],
    task: Task,
    *,
    test: Task | None = None,
    template: str | None = None,
    scoring: str | None = None,
    text_tokens: int = TEXT_TOKENS,
    seed: int = 0,
) -> Found:
    """Fit on `task`, choosing the penalty on a fifth of its items, and measure on `test`.

    Without `test`, another fifth of the items is set aside for it. Tasks come from
    `training.read_task`. `scoring` is "plain" or "normalised"; by default, whichever the unedited
    model does better with on the fitting items.
    """
    _check(task, test, scoring, seed)
    home = Run(run)
    home.finished_manifest()
    lm = load(run)
    bank, output_VD = lm.bank(), lm.output_VD
    fitting, order = (
        TaskStates.read(lm, task, template),
        np.random.default_rng(seed).permutation(len(task.items)),
    )
    if test is None:
        tested, order = np.split(order, [math.ceil(_HELD_OUT_SHARE * len(order))])
        test = Task(task.name, [task.items[number] for number in np.sort(tested)])
        testing = fitting.only(np.sort(tested))
    else:
        testing = TaskStates.read(lm, test, template)
    fitting = fitting.only(order)
    responses = Responses.of(fitting, bank, output_VD)
    started = time.perf_counter()
    scoring = scoring or _better_scoring(responses)
    strength, fit = fit_controller(responses, scoring)
    seconds, gains = time.perf_counter() - started, fit.gains()
    made = {"by": "calibrate", "task": task.name, "items": len(fitting), "scoring": scoring}
    made |= {"template": template, "penalty": strength, "seed": seed}
    edit, editor = Edit(lm.model.fingerprint(), (gains,), made), Editor(bank, [gains])

    before, after = (testing.answers(output_VD, one) for one in (None, editor))
    labels = testing.labels_I.cpu().numpy()
    measured = measure(before, after, labels, scoring)
    corrected = np.flatnonzero((before[scoring] != labels) & (after[scoring] == labels)).tolist()
    tracer = Tracer(home, lm, edit)
    report = (
        made
        | measured
        | {"tested_on": test.name, "test_items": len(testing), "fit_seconds": seconds}
    )
    report |= {
        "prototypes": len(gains.gains),
        "text": ordinary_text(home, lm, text_tokens).change(output_VD, editor),
        "moved": tracer.moved(fitting.states_TD),
        "corrected": [test.items[number].place for number in corrected],
        "corrections": [
            tracer.correction(test.items[n], testing.only(np.array([n])), scoring)
            for n in corrected[:_CORRECTIONS_TRACED]
        ],
        "notes": tracer.notes,
    }
    return Found(edit, report)


def _check(task: Task, test: Task | None, scoring: str | None, seed: int) -> None:
    if not isinstance(task, Task) or not isinstance(test, Task | None):
        raise PrismError("give tasks as training.read_task returns them.")
    if scoring not in (None, *SCORINGS):
        raise PrismError(f'--scoring is "{scoring}". Choose {" or ".join(SCORINGS)}.')
    if seed < 0:
        raise PrismError(f"--seed is {seed}. Give 0 or more.")
    if len(task.items) < _FEWEST_ITEMS:
        raise PrismError(f"{task.name} has {len(task.items)} items. Give at least {_FEWEST_ITEMS}.")
    if test is not None:
        known = {(item.context, *sorted(item.choices)) for item in task.items}
        seen = sum((item.context, *sorted(item.choices)) in known for item in test.items)
        if seen > len(test.items) / 2:
            raise PrismError(f"{seen:,} of the --test items are in --task too. Give other items.")
        if seen:
            log.warning(f"{seen:,} of the --test items are in --task too, which flatters the gain.")


def _better_scoring(responses: Responses) -> str:
    task, nothing = responses.task, responses.odds_TN.new_zeros(responses.size)

    def right(scoring: str) -> int:
        return int(
            (responses.scores(nothing, nothing[:3], scoring).argmax(1) == task.labels_I).sum()
        )

    return max(SCORINGS, key=right)


def fit_controller(responses: Responses, scoring: str) -> tuple[float, Fit]:
    """The penalty with the least loss on the first fifth of the items, then fitted on them all."""
    fitter, count = Fitter(responses, scoring), len(responses.task)
    choosing_I = (np.arange(count) < _HELD_OUT_SHARE * count).astype(float)
    fit, tried = Fit.nothing(responses.size), []
    for strength in _STRENGTHS:
        fit = fitter.fit(strength, 1 - choosing_I, fit)
        tried.append((fitter.loss(fit, choosing_I), strength, fit))
        if len(tried) > 3 and tried[-1][0] > tried[-2][0] > tried[-3][0]:
            break
    _, strength, fit = min(tried, key=lambda one: one[0])
    return strength, fitter.fit(strength, np.ones(count), fit)


def measure(
    before: dict[str, np.ndarray], after: dict[str, np.ndarray], labels: np.ndarray, scoring: str
) -> dict[str, Any]:
    """The gain is over the unedited model's better scoring on these very items."""
    better = max(SCORINGS, key=lambda name: (before[name] == labels).sum())
    gains = (after[scoring] == labels).astype(float) - (before[better] == labels)
    ends = ratio_interval(gains, np.ones_like(gains))
    return {
        "before": {name: float((before[name] == labels).mean()) for name in SCORINGS},
        "after": {name: float((after[name] == labels).mean()) for name in SCORINGS},
        "gain": float(gains.mean()),
        "gain_interval": ends,
        "is_noise": ends is None or ends[0] <= 0 <= ends[1],
    }
