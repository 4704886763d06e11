"""A benchmark's folder: the text that it splits there, and the parts that it has finished."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prism.data.corpus import Corpus
from prism.run import Run
from prism.storage import replacing
from training import load_config, prepare, train
from training.checkpoint import saved_checkpoints
from training.preparing.shards import holdout_draw

# The default share is held out for validation, and as much again for testing.
_TEST_DRAWS = (0.01, 0.02)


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


def split_off_test(data: str, folder: Path) -> tuple[Path, Path]:
    """Write the text to prepare, which still holds the validation part, and the test text."""
    rest, test = folder / "rest.jsonl", folder / "test.jsonl"
    split_by_hash(read_documents(data, folder), _TEST_DRAWS, test, rest)
    return rest, test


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


def finish_anew(source: Path, out: Path, corpus: Path, changes: dict[str, Any]) -> None:
    """The same run, from its last checkpoint, with changes that only polishing sees."""
    config = load_config(source / "config.yaml", changes)
    if not out.exists():
        manifest = Run(source).manifest() | {"config": config.model_dump(), "trained": []}
        del manifest["result"]
        last = saved_checkpoints(source / "checkpoints")[-1]
        (out / "checkpoints").mkdir(parents=True)
        (out / "checkpoints" / last.name).symlink_to(last.resolve())
        (out / "metrics.jsonl").write_bytes((source / "metrics.jsonl").read_bytes())
        (out / "run.json").write_text(json.dumps(manifest))
    train(config, corpus, out)
