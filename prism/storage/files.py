"""Writes that are either whole or absent after a crash, and the errors of files that are not."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from numpy.lib.format import open_memmap

from prism.errors import PrismError, arg, first_line

# Files with this ending are deleted without asking, so it is one that no user's file has.
PARTIAL = ".prism-partial"
LOCK = ".lock"
RESTORE = "Restore it, or make it again"
# The folders of a run that PRISM replaces whole, or prunes.
_REWRITTEN = (
    "index",
    "indexing",
    "model",
    "adapter",
    "checkpoints",
    "ledger",
    "base",
    "changes",
    "polishing",
)


class Damaged(PrismError):
    def __init__(self, path: Path, cause: str, remedy: str) -> None:
        # As arguments, so that it can be sent to another rank.
        super().__init__(path, cause, remedy)
        self.path = path
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.path} is missing or damaged ({self.cause}). {self.remedy}."


class Unreadable(Damaged):
    """The file may be sound, so nothing should advise making it again."""

    def __str__(self) -> str:
        return f"{self.path} cannot be read ({self.cause}). {self.remedy}."


def damaged(path: Path, error: BaseException | str, remedy: str = RESTORE) -> Damaged:
    """The error for a file or folder that did not open. Libraries hide a lack of rights."""
    for file in [path, *files_in(path)]:
        try:
            os.close(os.open(file, os.O_RDONLY))
        except PermissionError:
            return Unreadable(file, "permission denied", "Ask its owner to let you read it")
        except OSError:
            continue
    return Damaged(path, error if isinstance(error, str) else first_line(error), remedy)


def partial_name(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    """Without this, a power cut can keep a rename and lose the data that it points to."""
    for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
        with file.open("rb+" if os.name == "nt" else "rb") as handle:
            os.fsync(handle.fileno())


def finish_writing(path: Path) -> None:
    """Make a new file or folder ready to be renamed into its place."""
    # That library keeps its files from all other accounts. They get the mode of any new file.
    for weights in filter(lambda file: file.suffix == ".safetensors", [path, *files_in(path)]):
        usual = partial_name(weights)
        usual.touch()
        shutil.copymode(usual, weights)
        usual.unlink()
    flush_to_disk(path)


def copy_folder(source: Path, target: Path) -> None:
    """Without the source's modes, which may be read-only. Shards never change, so are linked."""
    for file in files_in(source):
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if file.suffix == ".arrow":
            with suppress(OSError):
                copy.hardlink_to(file)
        if not copy.exists():
            shutil.copyfile(file, copy)


def write_at(path: Path, offset: int, array: np.ndarray) -> None:
    """Not through a map, whose whole pages would write over another node's part of the file."""
    with path.open("rb+") as file:
        file.seek(offset)
        file.write(array.tobytes() if array.dtype.names else array.data)
        file.flush()
        os.fsync(file.fileno())


def new_file(path: Path, size: int) -> None:
    """With its room taken now, and not hours into the job."""
    with path.open("ab") as file:
        file.truncate(size)
        if size and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)


def new_array(path: Path, dtype: np.dtype, count: int) -> None:
    """A .npy file for `write_rows` to fill."""
    open_memmap(path, "w+", dtype, (count,))
    new_file(path, path.stat().st_size)


def write_rows(path: Path, first: int, rows: np.ndarray) -> None:
    stored = open_memmap(path, "r")
    if first + len(rows) > len(stored):
        raise RuntimeError(f"{path} has no room for rows {first} to {first + len(rows)}")
    write_at(path, stored.offset + first * stored.itemsize, rows.astype(stored.dtype))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a name to write a file or folder under; it becomes `path` if all goes well.

    This is for PRISM's own files, in a folder that the job holds. A user's go through `creating`.
    """
    partial = partial_name(path)
    remove(partial)
    try:
        yield partial
        finish_writing(partial)
    except BaseException:
        remove(partial)
        raise
    outdated = path.with_name(path.name + ".old" + PARTIAL)
    remove(outdated)
    if path.is_dir():
        path.rename(outdated)
    partial.replace(path)
    remove(outdated)


@contextmanager
def creating(path: str | os.PathLike[str], *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a name to write under, for a file or folder that the user named.

    It appears whole, at the far end of any link. Of two jobs that name one place, the second is
    refused. A folder may take the place of an empty one.
    """
    _check_folder_of(Path(path))
    target = Path(path).resolve()
    partial = target.with_name(f".{uuid.uuid4().hex[:12]}{PARTIAL}")
    try:
        yield partial
        finish_writing(partial)
        if target.exists():
            shutil.copymode(target, partial)
        try:
            if partial.is_file() and not overwrite:
                target.touch(exist_ok=False)
            partial.replace(target)
        except OSError as error:
            if error.errno in (errno.EEXIST, errno.ENOTEMPTY, errno.EISDIR):
                raise _taken(path) from None
            raise
    finally:
        remove(partial)


def _taken(path: str | os.PathLike[str]) -> PrismError:
    return PrismError(f"{path} already exists. Choose another name, or remove it.")


def check_new(path: str | os.PathLike[str]) -> None:
    """Refuse, before the work is done, a file that `creating` would refuse after it."""
    if Path(path).exists():
        raise _taken(path)
    _check_folder_of(Path(path))


def _check_folder_of(path: Path) -> None:
    check_place(path)
    if not path.resolve().parent.is_dir():
        raise PrismError(f"there is no folder {path.parent}. Make it, or choose another.")


def check_place(path: Path) -> None:
    """Refuse an output where a later job would delete it."""
    for folder in (path.resolve(), *path.resolve().parents):
        if folder.name in _REWRITTEN and is_ours(folder.parent):
            raise PrismError(
                f"PRISM rewrites {folder}, so {path} would be lost. Choose a place outside it."
            )


def is_ours(folder: Path) -> bool:
    """Whether it is a run, or an exported model, which may be indexed too."""
    marks = {"run.json": b'"prism-run"', "config.json": b'"model_type": "prism"'}
    return any(
        os.access(folder / name, os.R_OK) and mark in (folder / name).read_bytes()
        for name, mark in marks.items()
    )


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in files_in(folder))


def files_in(folder: Path) -> list[Path]:
    """With those behind links to other folders."""
    walk = os.walk(folder, followlinks=True)
    return sorted(filter(Path.is_file, (Path(at, name) for at, _, names in walk for name in names)))


def holds_files(folder: Path) -> bool:
    """Whether a folder has anything in it besides our lock and our unfinished writes."""
    return folder.is_dir() and any(
        entry.name != LOCK and not entry.name.endswith(PARTIAL) for entry in folder.iterdir()
    )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make `folder` and keep other jobs from writing to it. A killed job's `flock` lapses."""
    if folder.exists() and not folder.is_dir():
        raise PrismError(
            f"{folder} is a file, and a folder is needed. Choose another {arg('out')}."
        )
    check_place(folder)
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise PrismError(
            # Where a file system has no `flock`, a job that died on another node leaves its lock.
            f"another job is writing to {folder}. Wait for it, or stop it. If no job is running on "
            f"any node, remove {folder / LOCK}."
        ) from None
    try:
        yield
    finally:
        lock.release()
