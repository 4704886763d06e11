"""What a memory learns, and what it harms, beside LoRA at several ranks and rates."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import lora
from benchmarks.memory.tasks import Task
from benchmarks.publish import Table
from benchmarks.workspace import kept
from prism import load
from training import train

Measured = dict[str, float]
# More active prototypes than there are, so that every token reads all of them.
_DENSE = 4096


def measured(model: Any, name: str, task: Task) -> Measured:
    return {
        "loss": lora.mean_loss(model, lora.examples(task.test, name)),
        "unrelated": lora.mean_loss(model, lora.examples(task.unrelated, name)),
    }


def untuned(name: str, task: Task, folder: Path) -> Measured:
    return kept(folder / "untuned.json", lambda: measured(lora.pretrained(name), name, task))


def adapted(name: str, task: Task, folder: Path, rank: int, rate: float) -> Measured:
    def run() -> Measured:
        started = time.process_time()
        model = lora.with_adapter(name, rank)
        lora.fit(model, lora.examples(task.train, name), rate, task.epochs)
        return {"seconds": time.process_time() - started} | measured(model, name, task)

    return kept(folder / f"lora-{rank}-{rate:g}.json", run)


def memorised(name: str, task: Task, folder: Path, label: str, changes: dict[str, Any]) -> Measured:
    """The time is the whole call's: preparing, sampling, drawing prototypes, writing and saving."""

    def run() -> Measured:
        started = time.process_time()
        train(name, task.train, folder / label, changes=changes, memory=True)
        seconds = time.process_time() - started
        return {"seconds": seconds} | measured(load(folder / label).model, name, task)

    return kept(folder / f"{label}.json", run)


def learning(
    name: str, task: Task, folder: Path, grid: list[tuple[int, float]], dense_rates: list[float]
) -> tuple[Table, dict[str, float]]:
    """Every run's figures; and ours against LoRA's best, which is chosen on the test text."""
    folder.mkdir(parents=True, exist_ok=True)
    base = untuned(name, task, folder)
    loras = {
        f"LoRA, rank {rank}, rate {rate:g}": adapted(name, task, folder, rank, rate)
        for rank, rate in grid
    }
    ours = memorised(name, task, folder, "memory", {})
    rows = {"Untuned": base, **loras, "**Memory**": ours}
    for rate in dense_rates:
        dense = {"memory.active": _DENSE, "memory.rate": rate}
        rows[f"Dense code, rate {rate:g}"] = memorised(name, task, folder, f"dense-{rate:g}", dense)

    def harm(one: Measured) -> float:
        return one["unrelated"] - base["unrelated"]

    best = min(loras.values(), key=lambda one: one["loss"])
    # Equal learning: the point at our loss on the line through LoRA's least harmful runs.
    front = [base]
    for one in sorted(loras.values(), key=harm):
        if one["loss"] < front[-1]["loss"]:
            front.append(one)
    equal = np.interp(-ours["loss"], [-one["loss"] for one in front], list(map(harm, front)))
    table = {
        label: {"Test loss": one["loss"], "Added on unrelated text": harm(one)}
        for label, one in rows.items()
    }
    against = {
        "Memory": ours["loss"],
        "Best LoRA": best["loss"],
        "Untuned": base["loss"],
        "Share of LoRA's gain": (base["loss"] - ours["loss"]) / (base["loss"] - best["loss"]),
        "Harm": harm(ours),
        "LoRA's harm at equal learning": float(equal),
    }
    return table, against
