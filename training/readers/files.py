"""The files that a path or a glob stands for, and the format of each."""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from prism.data.corpus import is_corpus
from prism.errors import PrismError, arg
from prism.storage import LOCK
from training.readers import data_sets
from training.readers.records import ReadStatistics

_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".mdx", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines"), "jsonl"),
    ".json": "json",
    ".csv": "csv",
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
}


@dataclass(frozen=True)
class File:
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
    if path.exists():
        kind = _kind(path, forced_kind)
        if kind is not None:
            yield File(path, display_name(path.absolute().name), kind)
        elif path.is_dir():
            yield from _walk(
                sorted(path.iterdir()), path, forced_kind, statistics, {path.resolve()}
            )
        elif not path.is_file():
            raise PrismError(f"{path} is not a regular file. Save its text to one.")
        else:
            raise PrismError(
                f"{path}: its ending names no format that is read. Pass {arg('format')} with "
                f"one of {', '.join(dict.fromkeys(_FORMATS.values()))}."
            )
        return
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        problem = "matches no file" if glob.has_magic(given) else "does not exist"
        raise PrismError(f"{given} {problem}. Check the path given to {arg('data')}.")
    root = next(parent for parent in path.parents if not glob.has_magic(str(parent)))
    yield from _walk(matches, root, forced_kind, statistics, set())


def _kind(path: Path, forced_kind: str | None) -> str | None:
    if path.is_dir():
        return (
            "corpus" if is_corpus(path) else "saved" if data_sets.is_saved_data_set(path) else None
        )
    if not path.is_file():
        return None
    name = Path(path.name.lower())
    name = name.with_suffix("") if name.suffix in _COMPRESSED else name
    return forced_kind or _FORMATS.get(name.suffix)


def _walk(
    entries: list[Path],
    root: Path,
    forced_kind: str | None,
    statistics: ReadStatistics,
    entered: set[Path],
) -> Iterator[File]:
    listed: set[Path] = set()
    for entry in entries:
        # A glob with ** lists a folder and then what is in it.
        if not listed.isdisjoint(entry.parents):
            continue
        if entry.is_dir():
            listed.add(entry)
        kind = _kind(entry, forced_kind)
        is_our_output = (entry / LOCK).exists() or (entry / "run.json").exists() or kind == "corpus"
        if entry.name.startswith((".", "~$", "__MACOSX")) or is_our_output:
            reason = "it is hidden, or is PRISM's own output"
        elif kind is not None:
            yield File(entry, display_name(entry.relative_to(root)), kind)
            continue
        elif not entry.is_dir():
            reason = "its ending names no format. If it is text, name its format"
        elif entry.resolve() in entered:
            reason = "it links to a folder that was read"
        else:
            entered.add(entry.resolve())
            yield from _walk(sorted(entry.iterdir()), root, forced_kind, statistics, entered)
            continue
        statistics.ignored_files += 1
        statistics.note(f"{entry} was left out: {reason}.")
