"""The four tasks, with their states kept on disk: reading them is most of the benchmark's time."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.torch import load_file, save_file
from torch import Tensor

from attribution.editing.task_states import Pulls, TaskStates
from prism.lm import LanguageModel
from prism.tasks import Task
from training import read_task

# As lm-eval puts them: two are questions, and two are sentences to finish.
TEMPLATES = {
    "arc_easy": None,
    "arc_challenge": None,
    "openbookqa": "{context}",
    "hellaswag": "{context}",
}
_HELLASWAG_ITEMS = 2000


def read_part(folder: Path, name: str, part: str) -> Task:
    """`part` is "fit" (training and validation items), "bare" (those, unasked) or "test"."""
    if part == "bare":
        items = read_part(folder, name, "fit").items
        return Task(name, [replace(item, context="...") for item in items])
    if name == "hellaswag":
        items = read_task(str(folder / name / "validation.jsonl.gz")).items
        drawn = np.random.default_rng(0).permutation(len(items))[: 2 * _HELLASWAG_ITEMS]
        return Task(name, [items[number] for number in np.split(drawn, 2)[part == "test"]])
    splits = ["test"] if part == "test" else ["train", "validation"]
    files = [str(folder / name / f"{split}.jsonl.gz") for split in splits]
    return Task(name, [item for file in files for item in read_task(file).items])


class CachedTasks:
    """What is kept depends on the backbone alone."""

    def __init__(self, lm: LanguageModel, folder: Path, cache: Path) -> None:
        self._lm, self._folder, self._cache = lm, folder, cache

    def states(self, name: str, part: str) -> TaskStates:
        def read() -> TaskStates:
            return TaskStates.read(self._lm, read_part(self._folder, name, part), TEMPLATES[name])

        return TaskStates(**self._kept(f"{name}-{part}", read))

    def pulls(self, name: str, part: str) -> Pulls:
        def find() -> Pulls:
            return Pulls.of(self.states(name, part), self._lm.output_VD)

        return Pulls(**self._kept(f"{name}-{part}-pulls", find))

    def _kept(self, name: str, make: Callable[[], TaskStates | Pulls]) -> dict[str, Tensor]:
        path = self._cache / f"{name}.safetensors"
        if not path.exists():
            self._cache.mkdir(parents=True, exist_ok=True)
            save_file(vars(make()), path.with_suffix(".tmp"))
            path.with_suffix(".tmp").rename(path)
        return load_file(path, device=str(self._lm.model.device))
