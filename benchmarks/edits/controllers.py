"""A controller on each task, beside four controls. The test items are scored once."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from attribution.editing.calibrate import paired_gain
from attribution.editing.controller import Fit
from attribution.editing.sample_text import SampleText
from attribution.editing.task_states import SCORINGS, Pulls, TaskStates
from benchmarks.edits.settings import Sizes
from prism import Edit
from prism.edits.editor import Editor
from prism.head.bank import Bank
from prism.lm import LanguageModel
from prism.runtime import Runtime
from prism.tasks import Task
from training import read_task

# The models are well above chance on each.
TASKS = ["arc_easy", "piqa", "blimp"]
CONTROLS = ("unedited", "length_bonus", "overall_gains", "random_directions")
MOST_DAMAGE = 0.05
_RESAMPLES = 2000


def read_part(folder: Path, name: str, part: str, sizes: Sizes) -> Task:
    """`part` is "fit" or "test". A task with no test split has its items drawn into two halves."""
    if name != "arc_easy":
        items = read_task(str(folder / name / "validation.jsonl.gz")).items
        drawn = np.random.default_rng(0).permutation(len(items))[: sizes.drawn_items]
        return Task(name, [items[number] for number in np.array_split(drawn, 2)[part == "test"]])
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
            return TaskStates.read(self._lm, task, None, self._runtime)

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
    readout, bank, test = lm.model.readout(), lm.model.frozen_bank(), tasks.states(name, "test")
    labels = test.labels_I.cpu().numpy()

    def fitted(one: Bank) -> Any:
        fit = Fit(tasks.states(name, "fit"), tasks.pulls(name, "fit"), texts[0], one, readout)
        return fit.controller(MOST_DAMAGE)

    ours = fitted(bank)
    logs_T = readout.log_probabilities(test.states_TD, test.targets_T).double()
    before = [test.table(logs_T, scoring).argmax(1).cpu().numpy() for scoring in SCORINGS]
    lengthened_IC = test.table(logs_T + ours.bonus.amount, ours.scoring)
    editors = {
        "overall_gains": Editor(bank, ours.plain),
        "prism": Editor(bank, ours.operations),
    }
    # With no residual, the model would predict from the other bank, and be another model.
    if bank.has_residual:
        random = _random_directions(bank)
        editors["random_directions"] = Editor(random, fitted(random).operations)
    answers = {
        "unedited": max(before, key=lambda chosen: (chosen == labels).sum()),
        "length_bonus": lengthened_IC.argmax(1).cpu().numpy(),
    } | {key: test.answers(readout.with_editor(one))[ours.scoring] for key, one in editors.items()}
    results: dict[str, Any] = {
        key: {"accuracy": (chosen == labels).mean()} for key, chosen in answers.items()
    }
    for key in filter(answers.__contains__, CONTROLS):
        changes = (answers["prism"] == labels).astype(int) - (answers[key] == labels)
        results[key] |= paired_gain(answers[key], answers["prism"], labels)
        results[key]["lost_same_won"] = np.bincount(changes + 1, minlength=3).tolist()
    for key in editors.keys() - {"overall_gains"}:
        results[key]["text"] = texts[1].change(readout, editors[key])
    results["prism"]["edit"] = Edit(lm.model.fingerprint(), ours.operations).to_dict()
    return results


def mean_gains(results: list[dict[str, Any]]) -> dict[str, Any]:
    """Over each control and the tasks, with an interval from resampling each task's items."""
    draw, means = np.random.default_rng(0), {}
    for control in filter(results[0].__contains__, CONTROLS):
        counts = [np.array(result[control]["lost_same_won"]) for result in results]
        drawn = [
            draw.multinomial(one.sum(), one / one.sum(), _RESAMPLES) / one.sum() for one in counts
        ]
        means[control] = {
            "gain": np.mean([result[control]["gain"] for result in results]),
            "interval": np.quantile(np.mean(drawn, 0) @ [-1, 0, 1], [0.025, 0.975]).tolist(),
        }
    return means


def _random_directions(bank: Bank) -> Bank:
    """As many, and as long, but drawn evenly from all directions in the bank's metric."""
    assert bank.metric_DD is not None
    drawn_KD = torch.randn(bank.placed_KD.shape, generator=torch.Generator().manual_seed(0))
    placed_KD = torch.nn.functional.normalize(drawn_KD).to(bank.metric_DD) * bank.lengths_K[:, None]
    inverse_DD = torch.linalg.inv(bank.metric_DD.double()).float()
    return replace(bank, prototypes_KD=placed_KD @ inverse_DD)
