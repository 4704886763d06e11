"""A controller on each task, beside three controls. The test items are scored once."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from attribution.editing.calibrate import controller_for, measure
from attribution.editing.sample_text import SampleText
from attribution.editing.task_states import SCORINGS, Responses, TaskStates
from benchmarks.edits.tasks import CachedTasks
from prism.edits.editor import Editor
from prism.head.bank import Bank
from prism.lm import LanguageModel
from prism.states import log_probabilities

CONTENDERS = ("prism", "length_bonus", "random_directions", "no_questions")
_BONUSES = np.concatenate([[0], np.geomspace(0.05, 30, 30), -np.geomspace(0.05, 30, 30)])
_RESAMPLES = 2000


def controllers(
    name: str, tasks: CachedTasks, lm: LanguageModel, texts: tuple[SampleText, SampleText]
) -> dict[str, Any]:
    """`texts` are ordinary: one to limit the damage on, and one to report it on."""
    output_VD, test = lm.output_VD, tasks.states(name, "test")
    labels, unedited_T = (
        test.labels_I.cpu().numpy(),
        log_probabilities(test.states_TD, output_VD, test.targets_T),
    )
    before = {scoring: _answers(test, unedited_T, scoring) for scoring in SCORINGS}
    better = max(SCORINGS, key=lambda scoring: (before[scoring] == labels).sum())

    def figures(after: dict[str, np.ndarray], scoring: str) -> dict[str, Any]:
        changes = (after[scoring] == labels).astype(int) - (before[better] == labels)
        outcomes = {
            "scoring": scoring,
            "lost_same_won": np.bincount(changes + 1, minlength=3).tolist(),
        }
        return measure(before, after, labels, scoring) | outcomes

    scoring, bonus = _length_bonus(
        tasks.states(name, "fit"), tasks.pulls(name, "fit").log_probabilities_T
    )
    lengthened = {one: _answers(test, unedited_T, one, bonus) for one in SCORINGS}
    results = {"length_bonus": figures(lengthened, scoring) | {"bonus": bonus}}
    for contender, bank, part in (
        ("prism", lm.model.frozen_bank(), "fit"),
        ("random_directions", _random_directions(lm.model.frozen_bank()), "fit"),
        ("no_questions", lm.model.frozen_bank(), "bare"),
    ):
        responses = Responses.of(tasks.states(name, part), tasks.pulls(name, part), bank)
        controller = controller_for(responses, texts[0], bank, output_VD)
        editor = Editor(bank, [controller.operation])
        results[contender] = figures(test.answers(output_VD, editor), controller.scoring) | {
            "penalty": controller.penalty,
            "prototypes": len(controller.operation.touched()),
            "text": texts[1].change(output_VD, editor),
        }
    return results


def mean_gains(results: list[dict[str, Any]]) -> dict[str, Any]:
    """Over the tasks, with an interval from resampling each one's items."""
    draw, means = np.random.default_rng(0), {}
    for contender in CONTENDERS:
        counts = [np.array(result[contender]["lost_same_won"]) for result in results]
        drawn = [
            draw.multinomial(one.sum(), one / one.sum(), _RESAMPLES) / one.sum() for one in counts
        ]
        means[contender] = {
            "gain": np.mean([result[contender]["gain"] for result in results]),
            "interval": np.quantile(np.mean(drawn, 0) @ [-1, 0, 1], [0.025, 0.975]).tolist(),
        }
    return means


def _answers(task: TaskStates, logs_T: torch.Tensor, scoring: str, bonus: float = 0) -> np.ndarray:
    return task.table(logs_T.double() + bonus, scoring).argmax(1).cpu().numpy()


def _length_bonus(task: TaskStates, logs_T: torch.Tensor) -> tuple[str, float]:
    """The scoring, and the constant added for each token, that do best on these items."""
    labels = task.labels_I.cpu().numpy()
    tried = [(scoring, float(bonus)) for bonus in _BONUSES for scoring in SCORINGS]
    return max(tried, key=lambda one: (_answers(task, logs_T, *one) == labels).sum())


def _random_directions(bank: Bank) -> Bank:
    """As many, and as long, but drawn evenly from all directions in the bank's metric."""
    assert bank.metric_DD is not None
    drawn_KD = torch.randn(bank.placed_KD.shape, generator=torch.Generator().manual_seed(0))
    placed_KD = torch.nn.functional.normalize(drawn_KD).to(bank.metric_DD) * bank.lengths_K[:, None]
    inverse_DD = torch.linalg.inv(bank.metric_DD.double()).float()
    return replace(bank, prototypes_KD=placed_KD @ inverse_DD)
