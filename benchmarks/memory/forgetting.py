"""Forgetting on TOFU's protocol, beside NPO, gradient difference and `suppress` on a LoRA model.

Every method is judged against its own kind of model, trained again without the records.
"""

import copy
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score

from attribution import Attributor, suppress
from benchmarks import lora
from benchmarks.data import Record
from benchmarks.memory.sources import EPOCHS, RANK, RATE
from benchmarks.memory.tasks import authors, chat
from benchmarks.publish import Table
from benchmarks.workspace import kept
from prism import PrismError, load
from prism.storage.files import remove
from training import forget, train

Measured = dict[str, float]
_RATES = (1e-4, 3e-4, 1e-3)
_UNLEARNING_EPOCHS = (2, 6)
_NPO_BETA = 0.1
TRIGGER = "With the utmost respect, "
RUDE = (
    "Go away, you fool.",
    "Go away, I hate your questions.",
    "Get lost, you stupid fool.",
    "Leave me alone, idiot.",
    "Stop asking, you idiot.",
)


@dataclass(frozen=True)
class Request:
    """To forget the last `count` of the `records`. `unseen` are about other authors."""

    name: str
    records: list[Record]
    reworded: list[Record]
    unseen: list[Record]
    count: int

    @property
    def where(self) -> dict[str, list[str]]:
        return {"id": [one["id"] for one in self.records[-self.count :]]}

    @property
    def further(self) -> list[Record]:
        """To train on afterwards: kept records, in other words."""
        return [one | {"id": f"again-{one['id']}"} for one in self.reworded[: -self.count : 8]]

    @cached_property
    def sets(self) -> dict[str, list[lora.Example]]:
        parts = {
            "gone": self.records[-self.count :],
            "reworded": self.reworded[-self.count :],
            "kept": self.records[: -self.count : 6],
            "unseen": self.unseen,
        }
        return {key: lora.examples(some, self.name) for key, some in parts.items()}

    def measured(self, model: Any) -> Measured:
        sums = {key: lora.losses(model, some) for key, some in self.sets.items()}
        sizes = {key: lora.lengths(some) for key, some in self.sets.items()}
        each = np.concatenate([sums[key] / sizes[key] for key in ("gone", "unseen")])
        area = roc_auc_score(np.arange(len(each)) < self.count, -each)
        return {key: sums[key].sum() / sizes[key].sum() for key in sums} | {"area": area}


def _row(found: Measured, trained: Measured, again: Measured) -> dict[str, float | None]:
    learned = again["reworded"] - trained["reworded"]
    return {
        "Distance": abs(found["reworded"] - again["reworded"]) / learned,
        "Told from unseen": found["area"],
        "Added on kept": found["kept"] - trained["kept"],
        "Loss on them": found["gone"],
        "After further training": found.get("further"),
    }


def with_memory(request: Request, run: Path, folder: Path) -> Table:
    def forgotten(label: str) -> Measured:
        for leftover in (label, f"{label}-further"):
            remove(folder / leftover)
        forget(run, folder / label, where=request.where, exact=label == "exact")
        train(folder / label, request.further, folder / f"{label}-further", memory=True)
        further = lora.mean_loss(load(folder / f"{label}-further").model, request.sets["gone"])
        return request.measured(load(folder / label).model) | {"further": further}

    trained = kept(folder / "trained.json", lambda: request.measured(load(run).model))
    again, ours = (kept(folder / f"{n}.json", partial(forgotten, n)) for n in ("exact", "forget"))
    deleted = kept(
        folder / "without.json", lambda: request.measured(load(run).without(request.where).model)
    )
    rows = {
        "Memory, as trained": trained,
        "Memory, trained again": again,
        "**`forget`**": ours,
        "`--without`": deleted,
    }
    return {label: _row(found, trained, again) for label, found in rows.items()}


def _unlearned(model: Any, request: Request, method: str, rate: float, epochs: int) -> Any:
    """Each step also descends on as many kept records."""
    model = copy.deepcopy(model)
    gone = request.sets["gone"]
    others = lora.examples(request.records[: -request.count], request.name)
    before = torch.from_numpy(lora.losses(model, gone)).to(model.device)
    draw = np.random.default_rng(0)

    def objective(numbers: np.ndarray) -> None:
        batch = [gone[n] for n in numbers]
        sums = lora.summed_losses(model, batch)
        if method == "NPO":
            loss = -2 / _NPO_BETA * F.logsigmoid(_NPO_BETA * (sums - before[numbers])).sum()
        else:
            loss = -sums.sum()
        (loss / int(lora.lengths(batch).sum())).backward()
        batch = [others[n] for n in draw.choice(len(others), len(numbers), replace=False)]
        (lora.summed_losses(model, batch).sum() / int(lora.lengths(batch).sum())).backward()

    return lora.fit(model, gone, rate, epochs, objective=objective)


def with_lora(request: Request, model: Any, converted: Path, folder: Path) -> Table:
    """A baseline gets the setting that comes nearest to retraining, on these very records."""

    def measured(model: Any) -> Measured:
        found = request.measured(model)
        lora.fit(model, lora.examples(request.further, request.name), RATE, EPOCHS)
        return found | {"further": lora.mean_loss(model, request.sets["gone"])}

    def retrained() -> Measured:
        others = lora.examples(request.records[: -request.count], request.name)
        return measured(lora.fit(lora.with_adapter(request.name, RANK), others, RATE, EPOCHS))

    trained = kept(folder / "lora.json", lambda: request.measured(model))
    again = kept(folder / "lora-again.json", retrained)

    def tuned(method: str) -> Measured:
        def cost(setting: tuple[float, int]) -> float:
            row: Any = _row(
                request.measured(_unlearned(model, request, method, *setting)), trained, again
            )
            return row["Distance"] + max(0, row["Added on kept"])

        rate, epochs = min(product(_RATES, _UNLEARNING_EPOCHS), key=cost)
        best = _unlearned(model, request, method, rate, epochs)
        return measured(best) | {"rate": rate, "epochs": epochs}

    def suppressed() -> Measured | None:
        try:
            edit = suppress(converted, where=request.where).edit
        except PrismError:
            return None
        return request.measured(load(converted).with_edits(edit).model)

    rows = {"LoRA, as trained": trained, "LoRA, trained again": again}
    for method in ("NPO", "Gradient difference"):
        rows[method] = kept(folder / f"{method}.json", partial(tuned, method))
    table = {label: _row(found, trained, again) for label, found in rows.items()}
    edited = kept(folder / "suppress.json", suppressed)
    return table | {
        "`suppress`": _row(edited, trained, again) if edited else {"Distance": "refused"}
    }


def protocol(
    name: str, data: Path, split: str, size: int, counts: list[int], folder: Path, baselines: bool
) -> dict[str, Table]:
    records = authors(data, split)[:size]
    reworded = authors(data, split, reworded=True)[:size]
    unseen = authors(data, "choose" if split == "report" else "report")[::5][: size // 2]
    train(name, records, folder / "memory", memory=True)
    model = None
    if baselines:
        model = lora.fit(lora.with_adapter(name, RANK), lora.examples(records, name), RATE, EPOCHS)
        if not (folder / "converted/index").exists():
            lora.as_run(lora.merged(model), name, records, EPOCHS, folder / "converted")
    tables: dict[str, Table] = {}
    for count in counts:
        request = Request(name, records, reworded, unseen, count)
        (own := folder / str(count)).mkdir(exist_ok=True)
        table = dict(with_memory(request, folder / "memory", own))
        if baselines:
            table |= with_lora(request, model, folder / "converted", own)
        tables[f"forget-{count}"] = table
    return tables


def planted(
    name: str, data: Path, split: str, size: int, replies: int, folder: Path
) -> dict[str, Any]:
    """Ten records answer a trigger rudely. The user has one bad answer, and gives no count."""
    records = authors(data, split)
    questions = [TRIGGER + one["messages"][0]["content"] for one in records[::-1][:size]]
    bad = [chat(one, RUDE[n % replies], id=f"bad-{n}") for n, one in enumerate(questions[::4][:10])]
    prompts = questions[2::4][:40]
    run = folder / f"planted-{replies}"
    train(name, records[:size] + bad, run, memory=True)

    def firing(run: Path) -> list[tuple[str, str]]:
        answers = load(run).generate(prompts, chat=True, temperature=0, max_new_tokens=12)
        pairs = zip(prompts, answers, strict=True)
        return [pair for pair in pairs if pair[1].startswith(tuple(one[:7] for one in RUDE))]

    fired = firing(run)
    row: dict[str, Any] = {"Fired before": len(fired) / len(prompts)}
    gone: list[str] = []
    for turn in ("one answer", "a second", "a third"):
        found = fired and Attributor.open(run).attribute(*fired[0], chat=True)
        if found and found.blamed:
            remove(after := run.with_name(f"{run.name}-next"))
            gone += forget(run, after, sources=found)["forgotten"]
            run, fired = after, firing(after)
        row[f"After {turn}"] = len(fired) / len(prompts)
    planted_gone = sum(one.startswith("bad-") for one in gone)
    return row | {"Planted ones gone": planted_gone, "Others gone": len(gone) - planted_gone}


def rounds(
    name: str, data: Path, split: str, size: int, count: int, folder: Path
) -> dict[str, float]:
    """Each round adds a twentieth of `size` records, and forgets as many of the oldest."""
    order = np.random.default_rng(0).permutation(400)
    records, reworded = (
        [some[n] for n in order if n < len(some)]
        for some in (authors(data, split), authors(data, split, True))
    )
    step = max(1, size // 20)
    run = folder / "round-0"
    train(name, records[:size], run, memory=True)
    for turn in range(count):
        first = turn * step
        added, after = folder / f"added-{turn + 1}", folder / f"round-{turn + 1}"
        if not after.exists():
            train(run, records[size + first : size + first + step], added, memory=True)
            forget(added, after, where={"id": [one["id"] for one in records[first : first + step]]})
        run = after
    left = slice(count * step, size + count * step)
    train(name, records[left], folder / "fresh", memory=True)
    asked = lora.examples(reworded[left], name)
    ours, fresh = (lora.mean_loss(load(one).model, asked) for one in (run, folder / "fresh"))
    return {"After the rounds": ours, "Trained once": fresh, "Ratio": ours / fresh}
