"""Older indexes, rebuilt as they are opened. No other module knows what they were like.

Format 1 has no checksums, profiles or n-grams, and no filing around its lists. PRISM 0.2 could add
segments to such an index, and left the profiles and n-grams out under a tight budget.
"""

import os
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import cached_assets_path

from attribution.index.blocks import Blocks
from attribution.index.codebook import Codebook
from attribution.index.coverage import Part
from attribution.index.folder import (
    MANIFEST,
    Disks,
    index_manifest,
    read_statistics,
    segment_path,
    shard_folders,
)
from attribution.index.geometry import GEOMETRY, Coding, Geometry, read_geometry
from attribution.index.lists import INDEX_FILE
from attribution.index.writer import Writer
from prism.compute.runtime import Runtime
from prism.data.sequences import PositionSet, Sequences
from prism.inference.lm import LanguageModel
from prism.run import Run
from prism.storage.checksums import checksum
from prism.storage.files import LOCK, PARTIAL, remove
from prism.storage.manifests import read_manifest
from prism.terminal import log, progress

# Its blocks lie apart from those of a build that was stopped, which may still be resumed.
MIGRATING = f"migrating{PARTIAL}"


def is_current(manifest: dict[str, Any]) -> bool:
    return all("passages" in segment for segment in manifest["segments"])


def added_pointers(manifest: dict[str, Any]) -> list[dict[str, Any]]:
    """Format 1 has no list of added text. It marks it by its two spans: training and held out."""
    if "added" in manifest:
        return manifest["added"]
    given = (one for one in manifest["segments"] if not one["trained"] and len(one["spans"]) == 2)
    return [segment["corpus"] for segment in given]


def current_index(run: Run, lm: LanguageModel) -> Path:
    """The folder of the run's index, in today's format. For a read-only run, a cached copy.

    A second process waits for the first. After a kill the old index is whole, and the work goes on.
    """
    if is_current(index_manifest(run)):
        return run.index_path
    home = run.path
    if not all(os.access(p, os.W_OK) for p in (home, run.index_path, home / LOCK) if p.exists()):
        name = "-".join(checksum(run.index_path / file)[:16] for file in (MANIFEST, GEOMETRY))
        home = cached_assets_path("prism", "indexes", name)
    folder = home / run.index_path.name
    with progress("Waiting for another job on this run", None):
        lock = FileLock(home / LOCK).acquire()
    with lock:
        if not (folder.exists() and is_current(read_manifest(folder / MANIFEST, "index"))):
            log.info(f"This index is from an older PRISM. It is rebuilt once, in {folder}.")
            _rebuild(run, lm, folder)
    return folder


def _rebuild(run: Run, lm: LanguageModel, folder: Path) -> None:
    """With the same text, codes and number of entries, so that it gives the scores that it gave."""
    old = read_manifest(run.index_path / MANIFEST, "index")
    parts = []
    for number, entry in enumerate(old["segments"]):
        sequences = Sequences.from_entry(run.follow(entry["corpus"]), entry)
        edges = read_statistics(segment_path(run.index_path, number))["edges"]
        parts.append(Part(sequences, PositionSet(edges), entry["trained"]))
    tensors = read_geometry(run.index_path, lm.model.device)
    geometry = Geometry.of({"passage_projection": tensors["projection"]} | tensors)
    homes = shard_folders(segment_path(run.index_path, 0))
    is_in_place = folder == run.index_path
    disks = Disks(
        [one.resolve().parent for one in homes if is_in_place and one.is_symlink()], folder
    )
    work = folder.with_name(MIGRATING)
    blocks = Blocks(work, lm, parts, Runtime(lm.model.device).at(run.precision()))
    blocks.begin(Coding(geometry, Codebook.open(homes[0] / INDEX_FILE, geometry.shrinkage)))
    blocks.encode()
    writer = Writer(blocks, run.pointer_to, None, list(map(run.follow, added_pointers(old))), disks)
    entries = sum(entry["entries"] for entry in old["segments"])
    writer.write(folder, old["trained_tokens"], None, entries)
    remove(work)
    disks.sweep()
