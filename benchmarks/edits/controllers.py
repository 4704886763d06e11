"""A controller on each task, beside four controls. The test items are scored once."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from attribution.controllers.controller import Fit
from attribution.controllers.task_states import SCORINGS, TaskStates
from attribution.sample_text import Passage, SampleText
from benchmarks.edits.encyclopedia import converted, split_by_article
from benchmarks.publish import Table
from benchmarks.workspace import kept
from prism.compute.runtime import Runtime
from prism.data.tasks import Task
from prism.edits.editor import Editor
from prism.head.bank import Bank
from prism.inference.lm import LanguageModel, load
from prism.uncertainty import ratio_interval
from training import read_task

# The models are well above chance on each.
TASKS = ("arc_easy", "piqa", "blimp")
MOST_DAMAGE = 0.05
_BANK_CHARACTERS = 16_000
_DRAWN_ITEMS = 4000
_PARAGRAPHS = 6


def fit_and_test(folder: Path) -> tuple[Task, Task]:
    """A task with no test split has its items drawn into two halves."""

    def items(split: str) -> list[Any]:
        return read_task(str(folder / f"{split}.jsonl.gz")).items

    if folder.name == "arc_easy":
        return Task("fit", items("train") + items("validation")), Task("test", items("test"))
    whole = items("validation")
    drawn = [whole[n] for n in np.random.default_rng(0).permutation(len(whole))[:_DRAWN_ITEMS]]
    return Task("fit", drawn[: len(drawn) // 2]), Task("test", drawn[len(drawn) // 2 :])


def accuracies(lm: LanguageModel, folder: Path, texts: list[SampleText]) -> dict[str, Any]:
    """`texts` are ordinary: one to fit on, one to hold the limit on, and one to report on."""
    runtime = Runtime.start("auto", all_ranks=False)
    fitting, test = (TaskStates.read(lm, task, None, runtime) for task in fit_and_test(folder))
    bank = lm.model.frozen_bank()
    random = _random_directions(bank)
    ours, control = (
        Fit(fitting, texts[0], texts[1], one).controller(MOST_DAMAGE) for one in (bank, random)
    )

    def right(editor: Editor | None, scoring: str = ours.scoring) -> np.ndarray:
        chosen = test.answers(lm.model.readout().with_editor(editor))[scoring]
        return (chosen == test.labels_I.cpu().numpy()).astype(float)

    bonus = right(Editor(bank, [ours.bonus]))
    by_chance = right(Editor(random, control.operations))
    linked = right(Editor(bank, ours.operations))

    def gain(other: np.ndarray) -> list[float]:
        points = 100 * (linked - other)
        return [points.mean(), *(ratio_interval(points, np.ones(len(points))) or ())]

    accuracy = {
        "Unedited, by the better scoring": max(right(None, one).mean() for one in SCORINGS),
        "A length bonus": bonus.mean(),
        "And the overall gains": right(Editor(bank, ours.plain)).mean(),
        "And links between random directions": by_chance.mean(),
        "**And links between prototypes**": linked.mean(),
        "Its rise in loss on other text": texts[2].change(Editor(bank, ours.operations)).rise,
    }
    gains = {"Over the length bonus": gain(bonus), "Over random directions": gain(by_chance)}
    return {"accuracy": accuracy, "gains": gains}


def _random_directions(bank: Bank) -> Bank:
    """As many, and as long, but drawn evenly from all directions in the bank's metric."""
    assert bank.metric_DD is not None
    drawn_KD = torch.randn(bank.placed_KD.shape, generator=torch.Generator().manual_seed(0))
    placed_KD = torch.nn.functional.normalize(drawn_KD).to(bank.metric_DD) * bank.lengths_K[:, None]
    inverse_DD = torch.linalg.inv(bank.metric_DD.double()).float()
    return replace(bank, prototypes_KD=placed_KD @ inverse_DD)


def measure(
    model: str, data: Path, out: Path, small: bool, names: Sequence[str] = TASKS
) -> tuple[dict[str, Table], Any]:
    parts = split_by_article(data)
    lm = load(converted(model, parts["bank"], _BANK_CHARACTERS, out, small))
    texts = []
    for part in ("choosing", "judge", "reporting"):
        paragraphs = [text for some in parts[part].values() for text in some[:_PARAGRAPHS]]
        passages = [Passage.of(lm, one) for one in lm.corpus_tokenizer.encode_batch(paragraphs)]
        texts.append(SampleText.read(lm, passages, "ordinary text"))
    found = {
        task: kept(out / f"{task}.json", partial(accuracies, lm, data / "tasks" / task, texts))
        for task in names
    }
    tables: dict[str, Table] = {
        name: {row: {task: found[task][name][row] for task in names} for row in rows}
        for name, rows in found[names[0]].items()
    }
    return tables, {}
