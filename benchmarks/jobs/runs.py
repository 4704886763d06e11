"""The models of one job. Each is trained once, and found again in the job's folder."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.jobs.records import Dataset, Record
from training import convert, train

_WHOLE = {"data.holdout": 0}


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """`items` come from each task file, and a fault has `copies`. `converting` changes a config."""

    items: int = 1500
    copies: int = 10
    epochs: int = 6
    converting: dict[str, Any] = field(default_factory=dict)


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
