"""An index's folder: the names of its files, and the shards that lie on other disks.

A segment with shards has a link, `shard-N`, to a folder on each disk.
"""

import os
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import xxhash
from filelock import FileLock

from prism.errors import PrismError, arg
from prism.model.folder import read_config
from prism.run import NOT_FOR_A_MEMORY, REBUILD, Run
from prism.storage.files import LOCK, damaged, partial_name, remove
from prism.storage.manifests import read_manifest

MANIFEST = "index.json"
STATISTICS = "statistics.npz"


def segment_path(folder: Path, number: int) -> Path:
    return folder / f"segment-{number}"


def index_manifest(run: Run) -> dict[str, Any]:
    if run.is_export and read_config(run.model_path).memory:
        raise PrismError(f"{run.path} is a memory without its ledger. Give the whole run.")
    if run.has_memory():
        raise PrismError(NOT_FOR_A_MEMORY)
    finish_replacing(run)
    if run.is_export and not run.index_path.exists():
        raise PrismError(
            f"{run.path} is a model alone. Index your own text for it with prism index."
        )
    if not run.index_path.exists():
        raise PrismError(f"{run.path} has no index. Run: prism index {run.path}")
    return read_manifest(run.index_path / MANIFEST, "index", REBUILD)


def finish_replacing(run: Run) -> None:
    """Replacing a folder takes two renames. A job may be between them, or have died there."""
    whole = partial_name(run.index_path)
    if not run.index_path.exists() and whole.exists():
        with FileLock(run.path / LOCK):
            if not run.index_path.exists():
                whole.rename(run.index_path)
                remove(run.indexing_path)


def read_statistics(segment: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(segment / STATISTICS) as stored:
            return {name: stored[name] for name in ("edges", "counts", "squared_errors")}
    except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
        raise damaged(segment / STATISTICS, error, REBUILD) from None


def shard_folders(segment: Path) -> list[Path]:
    """Where its lists are. With no shards, that is the segment's own folder."""
    links = sorted(segment.glob("shard-*"))
    for link in links:
        if link.is_symlink() and not link.is_dir():
            remedy = "Mount that disk, or point the link to where the folder is now"
            raise damaged(link, f"it leads to {link.readlink()}", remedy)
    return links or [segment]


class Disks:
    """The folders that take an index's new shards. There may be none.

    A shard's name says which index made it, so rebuilding a copy of a run removes none of the
    original's.
    """

    def __init__(self, folders: Iterable[str | os.PathLike[str]], index: Path) -> None:
        if isinstance(folders, str | os.PathLike):
            raise PrismError(f"give {arg('shards')} as a list of folders.")
        self.folders = [Path(folder).resolve() for folder in folders]
        self._index = index
        self._prefix = f"prism-shard-{xxhash.xxh3_64_hexdigest(os.fsencode(index.resolve()))}-"
        self._places = {*self.folders, *(shard.parent for shard in self._linked(index))}

    def check(self) -> None:
        for folder in self.folders:
            if not folder.is_dir() or folder.is_relative_to(self._index.resolve().parent):
                raise PrismError(
                    f"{arg('shards')} has {folder}. Give folders that exist, outside the run, and "
                    "that every rank sees."
                )

    def link(self, segment: Path) -> None:
        for number, folder in enumerate(self.folders):
            (shard := folder / f"{self._prefix}{uuid.uuid4().hex[:12]}").mkdir()
            (segment / f"shard-{number}").symlink_to(shard, target_is_directory=True)

    def sweep(self, *also_kept: Path) -> None:
        """Remove this index's shards to which neither it nor these folders have a link."""
        kept = {shard for folder in (self._index, *also_kept) for shard in self._linked(folder)}
        for place in self._places:
            for shard in set(place.glob(f"{self._prefix}*")) - kept:
                remove(shard)

    @staticmethod
    def _linked(index: Path) -> list[Path]:
        return [link.resolve() for link in index.glob("segment-*/shard-*")]
