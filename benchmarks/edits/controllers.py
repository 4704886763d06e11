"""A controller on each task, beside three controls. The test items are scored once."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from attribution.editing.calibrate import controller_for, measure
from attribution.editing.sample_text import SampleText
from attribution.editing.task_states import SCORINGS, Pulls, Responses, TaskStates
from benchmarks.edits.settings import Sizes
from prism.edits.editor import Editor
from prism.head.bank import Bank
from prism.lm import LanguageModel
from prism.runtime import Runtime
from prism.tasks import Task
from training import read_task

# As lm-eval puts them: two are questions, and two are sentences to finish.
TEMPLATES = {
    "arc_easy": None,
    "arc_challenge": None,
    "openbookqa": "{context}",
    "hellaswag": "{context}",
}
CONTENDERS = ("prism", "length_bonus", "random_directions", "no_questions")
_BONUSES = np.concatenate([[0], np.geomspace(0.05, 30, 30), -np.geomspace(0.05, 30, 30)])
_RESAMPLES = 2000


def read_part(folder: Path, name: str, part: str, sizes: Sizes) -> Task:
    """`part` is "fit" (training and validation), "bare" (those, with no question) or "test"."""
    if part == "bare":
        items = read_part(folder, name, "fit", sizes).items
        return Task(name, [replace(item, context="...") for item in items])
    if name == "hellaswag":
        items = read_task(str(folder / name / "validation.jsonl.gz")).items
        drawn = np.random.default_rng(0).permutation(len(items))[: 2 * sizes.hellaswag_items]
        return Task(name, [items[number] for number in np.split(drawn, 2)[part == "test"]])
    splits = ["test"] if part == "test" else ["train", "validation"]
    files = [str(folder / name / f"{split}.jsonl.gz") for split in splits]
    return Task(
        name, [item for file in files for item in read_task(file).items][: sizes.most_items]
    )


class CachedTasks:
    """States are kept on disk, since reading them is most of the benchmark's time."""

    def __init__(
        self, lm: LanguageModel, folder: Path, cache: Path, sizes: Sizes, runtime: Runtime
    ) -> None:
        self._lm, self._folder, self._cache = lm, folder, cache
        self._sizes, self._runtime = sizes, runtime

    def states(self, name: str, part: str) -> TaskStates:
        def read() -> TaskStates:
            task = read_part(self._folder, name, part, self._sizes)
            return TaskStates.read(self._lm, task, TEMPLATES[name], self._runtime)

        return TaskStates(**self._kept(f"{name}-{part}", read))

    def pulls(self, name: str, part: str) -> Pulls:
        def find() -> Pulls:
            return Pulls.of(self.states(name, part), self._lm.model.readout())

        return Pulls(**self._kept(f"{name}-{part}-pulls", find))

    def _kept(self, name: str, make: Callable[[], TaskStates | Pulls]) -> dict[str, Tensor]:
        path = self._cache / f"{name}.safetensors"
        if not path.exists():
            self._cache.mkdir(parents=True, exist_ok=True)
            save_file(vars(make()), path.with_suffix(".tmp"))
            path.with_suffix(".tmp").rename(path)
        return load_file(path, device=str(self._lm.model.device))


def controllers(
    name: str, tasks: CachedTasks, lm: LanguageModel, texts: tuple[SampleText, SampleText]
) -> dict[str, Any]:
    """`texts` are ordinary: one to limit the damage on, and one to report it on."""
    readout, test = lm.model.readout(), tasks.states(name, "test")
    labels = test.labels_I.cpu().numpy()
    unedited_T = readout.log_probabilities(test.states_TD, test.targets_T)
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
        controller = controller_for(responses, texts[0], bank, readout)
        editor = Editor(bank, [controller.operation])
        after = test.answers(readout.with_editor(editor))
        results[contender] = figures(after, controller.scoring) | {
            "penalty": controller.penalty,
            "prototypes": len(controller.operation.touched()),
            "text": texts[1].change(readout, editor),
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


def _answers(task: TaskStates, logs_T: Tensor, scoring: str, bonus: float = 0) -> np.ndarray:
    return task.table(logs_T.double() + bonus, scoring).argmax(1).cpu().numpy()


def _length_bonus(task: TaskStates, logs_T: Tensor) -> tuple[str, float]:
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
