"""The records and the models of one job. Each model is trained once, into the job's folder."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.data import read
from benchmarks.jobs.records import SEEN, UNTOUCHED, Dataset, Record, dataset
from training import convert, train

_WHOLE = {"data.holdout": 0}


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """`items` come from each task file, and a fault has `copies`. `converting` changes a config."""

    items: int = 300
    copies: int = 10
    epochs: int = 6
    converting: dict[str, Any] = field(default_factory=dict)


def split_dataset(data: Path, split: str, sizes: Sizes) -> Dataset:
    """The two splits share no record, no item and no planted fault."""
    is_choosing = split == "choose"
    arc = _answered(data / f"tasks/arc_easy/{'train' if is_choosing else 'test'}.jsonl.gz")
    books = _answered(data / "tasks/openbookqa/train.jsonl.gz")
    count, more = sizes.items, 3 * sizes.copies
    if is_choosing:
        items, unseen = books[:count], books[count : count + more]
    else:
        items, unseen = books[-count:], books[-count - more : -count]
    return dataset(
        facts=read(data / f"instructions/tofu_{split}.jsonl.gz"),
        items=arc[:count] + items,
        unseen=arc[count : count + more] + unseen,
        faults=SEEN if is_choosing else UNTOUCHED,
        copies=sizes.copies,
    )


def _answered(path: Path) -> list[Record]:
    return [
        {"id": one["id"], "question": one["context"], "answer": one["choices"][one["label"]]}
        for one in read(path)
    ]


def fine_tune(model: str, folder: Path, data: Dataset, sizes: Sizes) -> None:
    """`base` is the model as it came, `once` has read the others, and `tuned` the records too."""
    folder.mkdir(exist_ok=True)
    others = _written(folder / "others.jsonl", data.others)
    records = _written(folder / "records.jsonl", data.records)
    convert(model, [others, records], folder / "base", changes=_WHOLE | sizes.converting)
    train(folder / "base", others, folder / "once", changes=_WHOLE | {"epochs": 1})
    train_on_records(folder, records, "tuned", sizes)


def train_on_records(folder: Path, records: Path | list[Record], name: str, sizes: Sizes) -> Path:
    train(folder / "once", records, folder / name, changes=_WHOLE | {"epochs": sizes.epochs})
    return folder / name


def _written(path: Path, records: list[Record]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
