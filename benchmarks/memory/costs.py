"""Time and bytes: training beside LoRA, generating beside the base, and ten times the data."""

import statistics
from functools import partial
from pathlib import Path
from typing import Any

import torch

from attribution import Attributor
from benchmarks import lora
from benchmarks.data import WIKI, Record, read
from benchmarks.memory.sources import RANK, RATE
from benchmarks.memory.tasks import Task, authors
from benchmarks.timing import interleaved_rounds, speed_against
from prism import load
from prism.run import Run
from prism.storage.files import folder_bytes, remove
from training import forget, train

_NEW_TOKENS = 64
_PASSAGE_WORDS = 96
# As many prototypes as conversations get, which is the harder case for the search.
_AS_FOR_FACTS = {"epochs": 1, "memory.tokens_per_prototype": 3}


def stored_bytes(run: Path) -> dict[str, float]:
    """For each token of the training text. The bank is the keys and values, in bf16."""
    memory = load(run).model.needed_memory()
    tokens = Run(run).corpus().train_tokens
    bank = 2 * (memory.keys.numel() + memory.values.numel())
    return {"Ledger": folder_bytes(run / "ledger") / tokens, "Bank": bank / tokens}


def beside_lora(name: str, task: Task, folder: Path) -> dict[str, float]:
    """Both start from the model's name. Only ours also saves a run."""
    run = folder / "timed"
    remove(run)

    def adapt() -> None:
        lora.fit(lora.with_adapter(name, RANK), lora.examples(task.train, name), RATE, task.epochs)

    work = {"LoRA": adapt, "Memory": lambda: train(name, task.train, run, memory=True)}
    seconds = interleaved_rounds(work, 1, warm=False)
    models = {"base": lora.pretrained(name), "ours": load(run).model}
    [example] = lora.examples(task.test[:1], name)
    prompt = example.tokens[None, :16].to(models["base"].device)
    settings: dict[str, Any] = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
    settings |= {"do_sample": False, "attention_mask": torch.ones_like(prompt), "pad_token_id": 0}
    writing = {key: lambda m=model: m.generate(prompt, **settings) for key, model in models.items()}
    return {
        "Training time, over LoRA's": seconds["Memory"][0] / seconds["LoRA"][0],
        "Generation speed, over the base's": speed_against(
            interleaved_rounds(writing, 5), "ours", "base"
        )["median"],
    } | {f"{key} bytes a token": value for key, value in stored_bytes(run).items()}


def forgetting_time(name: str, data: Path, size: int, folder: Path) -> dict[str, float]:
    """Of one record in a hundred, with the receipt."""
    records = authors(data, "report")[:size]
    train(name, records, folder / "whole", memory=True)
    where = {"id": [one["id"] for one in records[-max(1, size // 100) :]]}

    def forgotten(exact: bool) -> None:
        remove(folder / "less")
        forget(folder / "whole", folder / "less", where=where, exact=exact)

    work = {"forget": lambda: forgotten(False), "exact": lambda: forgotten(True)}
    seconds = interleaved_rounds(work, 2, warm=False)
    ours, exact = (statistics.mean(seconds[key]) for key in work)
    return {"`forget`, s": ours, "Training again, s": exact, "Ratio": ours / exact}


def _passages(data: Path, count: int) -> list[Record]:
    texts = (article["text"].split() for article in read(data / WIKI))
    cut = (
        words[at : at + _PASSAGE_WORDS] for words in texts for at in range(0, 1000, _PASSAGE_WORDS)
    )
    return [{"text": " ".join(words)} for words in cut if len(words) == _PASSAGE_WORDS][:count]


def at_scale(name: str, data: Path, passages: int, folder: Path) -> dict[str, dict[str, float]]:
    """One epoch on a tenth of the passages, and on all. Both are asked about the same ten."""
    records = _passages(data, passages)
    words = [one["text"].split() for one in records[: passages // 10][:10]]
    queries = [(" ".join(some[:16]), " " + " ".join(some[16:32])) for some in words]

    def ask(attributor: Attributor) -> None:
        for query in queries:
            attributor.attribute(*query)

    rows, asking = {}, {}
    for label, count in (("A tenth", passages // 10), ("All", passages)):
        run = folder / f"scale-{count}"
        result = train(name, records[:count], run, changes=_AS_FOR_FACTS, memory=True)
        rows[label] = {
            "Tokens": result["tokens"],
            "Prototypes": result["prototypes"],
            "Training, ms a token": 1000 * result["seconds"] / result["tokens"],
        }
        asking[label] = partial(ask, Attributor.open(run))
    for label, seconds in interleaved_rounds(asking, 3).items():
        rows[label]["A query, s"] = statistics.median(seconds) / len(queries)
    return rows | {"Ratio": {key: rows["All"][key] / one for key, one in rows["A tenth"].items()}}
