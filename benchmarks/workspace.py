"""A benchmark's folder: the text that it splits there, and the parts that it has finished."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from prism.data.corpus import Corpus
from prism.storage.files import replacing
from training import prepare
from training.data.preparing.shards import holdout_draw

SMALL_CONVERSION = {"polish.tokens": 2000, "head.prototypes": 64, "log.evaluation_tokens": 200}


def read_documents(data: str, folder: Path) -> Corpus:
    """All of them, in their order and with their fields. Other text in this folder is refused."""
    return prepare(data, folder / "documents", holdout=0)


def split_by_hash(documents: Corpus, draws: tuple[float, float], inside: Path, rest: Path) -> None:
    """Write as JSON Lines the documents whose holdout draw is in this range, and the others."""
    with inside.open("w") as inside_file, rest.open("w") as rest_file:
        for document in documents:
            is_inside = draws[0] <= holdout_draw(document.text.encode()) < draws[1]
            record = {"id": document.id, "text": document.text} | document.metadata
            print(json.dumps(record), file=inside_file if is_inside else rest_file)


def claim(folder: Path, settings: dict[str, Any]) -> None:
    """Finished parts are reused, so those that other settings made must not pass for these."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, stored in kept(folder / "settings.json", lambda: settings).items():
        if stored != settings.get(name):
            raise SystemExit(
                f"{folder} holds results for which {name} is {stored}, not {settings.get(name)}. "
                "Choose another --out."
            )


def kept(path: Path, compute: Callable[[], Any]) -> Any:
    """A result as JSON, computed only if no earlier run left it."""
    if not path.exists():
        text = json.dumps(compute(), indent=1)
        with replacing(path) as partial:
            partial.write_text(text)
    return json.loads(path.read_text())


def kept_array(path: Path, compute: Callable[[], np.ndarray]) -> np.ndarray:
    if not path.exists():
        array = compute()
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial, partial.open("wb") as file:
            np.save(file, array)
    return np.load(path)
