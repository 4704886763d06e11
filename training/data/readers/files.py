"""The files that a path or a glob stands for, and the format of each."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from prism.data.corpus import is_corpus
from prism.errors import PrismError, arg
from prism.storage.files import LOCK
from training.data.readers.records import ReadStatistics

_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_ENDINGS = {
    "text": (".txt", ".text", ".md", ".markdown", ".mdx", ".rst"),
    "jsonl": (".jsonl", ".ndjson", ".jsonlines"),
    "json": (".json",),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".feather"),
}


class File(NamedTuple):
    """`name` is the path below the folder that the user gave, so it does not depend on the cwd."""

    path: Path
    name: str
    kind: str


def display_name(path: Path | str) -> str:
    """File names need not be valid Unicode, but ids must."""
    return os.fsencode(Path(path).as_posix()).decode(errors="backslashreplace")


def find_files(given: str, forced_kind: str | None, statistics: ReadStatistics) -> Iterator[File]:
    """In sorted order, so that the corpus does not depend on the file system."""
    path = Path(given).expanduser()
    entered = {path.resolve()}

    def walk(entries: list[Path], root: Path) -> Iterator[File]:
        folders: set[Path] = set()
        for entry in sorted(entries):
            # A glob with ** lists a folder and then what is in it.
            if not folders.isdisjoint(entry.parents):
                continue
            if entry.is_dir():
                folders.add(entry)
            is_ours = (entry / LOCK).exists() or (entry / "run.json").exists() or is_corpus(entry)
            if entry.name.startswith((".", "~$", "__MACOSX")) or is_ours:
                leave_out(entry, "it is hidden, or is PRISM's own output")
            elif kind := _kind(entry, forced_kind):
                yield File(entry, display_name(entry.relative_to(root)), kind)
            elif not entry.is_dir():
                leave_out(entry, "its ending names no format. If it is text, name its format")
            elif entry.resolve() in entered:
                leave_out(entry, "it links to a folder that was read")
            else:
                entered.add(entry.resolve())
                yield from walk(list(entry.iterdir()), root)

    def leave_out(entry: Path, reason: str) -> None:
        statistics.ignored_files += 1
        statistics.note(f"{entry} was left out: {reason}.")

    if kind := _kind(path, forced_kind):
        yield File(path, display_name(path.absolute().name), kind)
    elif path.is_dir():
        yield from walk(list(path.iterdir()), path)
    elif path.is_file():
        raise PrismError(
            f"{path}: its ending names no format that is read. Pass {arg('format')} with "
            f"one of {', '.join(_ENDINGS)}."
        )
    elif path.exists():
        raise PrismError(f"{path} is not a regular file. Save its text to one.")
    elif matches := glob.glob(str(path), recursive=True):  # noqa: PTH207
        root = next(parent for parent in path.parents if not glob.has_magic(str(parent)))
        yield from walk(list(map(Path, matches)), root)
    else:
        problem = "matches no file" if glob.has_magic(given) else "does not exist"
        raise PrismError(f"{given} {problem}. Check the path given to {arg('data')}.")


def _kind(path: Path, forced_kind: str | None) -> str | None:
    if path.is_file():
        name = Path(path.name.lower())
        ending = Path(name.stem).suffix if name.suffix in _COMPRESSED else name.suffix
        return forced_kind or next((kind for kind in _ENDINGS if ending in _ENDINGS[kind]), None)
    if is_corpus(path):
        return "corpus"
    has_state = (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    return "saved" if has_state or (path / "dataset_dict.json").is_file() else None
