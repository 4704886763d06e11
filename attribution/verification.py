"""`verify`: read every file of a run, and name each that is damaged with the way to remake it."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from attribution.index.search import MANIFEST, Index
from prism.data.corpus import Corpus, is_corpus
from prism.data.shard import PREPARE_AGAIN
from prism.edits.edit import Edit
from prism.errors import PrismError
from prism.fingerprint import WEIGHTS, are_weights_whole
from prism.lm import load
from prism.model_folder import RETRAIN
from prism.run import REBUILD, RESTORE_RECORD, Run
from prism.storage import Damaged, damaged, fault_in, read_manifest
from prism.terminal import progress


def verify(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Check a run with its corpora and index, a corpus, or a model's folder. Nothing is changed.

    `damaged` lists each bad `file` with its `cause` and `remedy`. `unchecked` lists files from
    before checksums were stored, in which some damage could not be seen.
    """
    folder, found = Path(path), _Findings()
    if is_corpus(folder):
        found.attempt(folder, lambda: _corpus(Corpus(folder), found))
    elif (folder / "config.json").is_file() and not Run(folder).index_path.exists():
        _model(folder, None, found)
    elif not (Run(folder).manifest_path.is_file() or Run(folder).is_export):
        raise PrismError(f"{folder} is not a run, a corpus or a model. Check the path.")
    else:
        found.attempt(Run(folder).manifest_path, lambda: _run(Run(folder), found))
    found.compare_checksums()
    return {
        "passed": not found.damaged,
        "files": len(found.expected.keys() | found.read),
        "damaged": list(found.damaged.values()),
        "unchecked": [str(file) for file in found.unchecked if file not in found.damaged],
    }


@dataclass
class _Findings:
    expected: dict[Path, tuple[str, str]] = field(default_factory=dict)
    read: set[Path] = field(default_factory=set)
    damaged: dict[Path, dict[str, str]] = field(default_factory=dict)
    unchecked: list[Path] = field(default_factory=list)

    def attempt(self, path: Path, check: Callable[[], object]) -> None:
        """One bad file must not hide the next."""
        self.read.update([path] * path.is_file())
        try:
            check()
        except Damaged as error:
            self._note(error.path, error.cause, error.remedy)
        except PrismError as error:
            cause, _, remedy = str(error).removesuffix(".").rpartition(". ")
            self._note(path, cause, remedy)

    def expect(self, folder: Path, manifest: dict[str, Any], remedy: str) -> None:
        for name, checksum in manifest.get("checksums", {}).items():
            self.expected[folder / name] = checksum, remedy

    def compare_checksums(self) -> None:
        with progress("Verifying", len(self.expected)) as report:
            for done, (path, (checksum, remedy)) in enumerate(self.expected.items(), 1):
                if fault := fault_in(path, checksum):
                    self._note(path, fault, remedy)
                report(done, f"{done:,} files")

    def _note(self, path: Path, cause: str, remedy: str) -> None:
        self.damaged[path] = {"file": str(path), "cause": cause, "remedy": remedy}


def _run(run: Run, found: _Findings) -> None:
    manifest = run.record() if run.is_export else run.manifest()
    found.expect(run.path, manifest, RETRAIN)
    if "result" in manifest or run.is_export:
        _model(run.model_path, manifest["model_fingerprint"], found)
    records = {run.times_path(number): entry for number, entry in enumerate(manifest["trained"])}
    records |= {run.fitted_path: manifest["fitted"]} if "fitted" in manifest else {}
    for path, entry in records.items():
        if "checksum" in entry:
            found.expected[path] = entry["checksum"], RESTORE_RECORD
        else:
            found.unchecked.append(path)
            found.attempt(path, partial(run.times, entry, path))
    for folder in sorted(run.checkpoints_path.glob("step-*[0-9]")):
        found.attempt(folder / "checkpoint.json", partial(_checkpoint, folder, found))
    if run.labels_path.exists():
        found.attempt(run.labels_path, lambda: read_manifest(run.labels_path, "labels"))
    for path in sorted(run.edits_path.glob("*.json")):
        found.attempt(path, partial(Edit.load, path))

    pointers = [manifest["corpus"], *(entry["corpus"] for entry in records.values())]
    if run.index_path.exists():
        found.attempt(run.index_path / MANIFEST, lambda: pointers.extend(_index(run, found)))
    corpora: dict[Path, Corpus] = {}

    def include(find: Callable[[], Corpus]) -> None:
        corpus = find()
        corpora.setdefault(corpus.path.resolve(), corpus)

    for pointer in filter(None, pointers):
        found.attempt(
            run.path / pointer["paths"][0], partial(include, partial(run.follow, pointer))
        )
    for folder in filter(is_corpus, sorted(run.evidence_path.glob("*"))):
        found.attempt(folder, partial(include, partial(Corpus, folder)))
    for corpus in corpora.values():
        _corpus(corpus, found)


def _model(folder: Path, fingerprint: str | None, found: _Findings) -> None:
    def check() -> None:
        lm = load(folder, device="cpu")
        has_checksum = are_weights_whole(folder) is not None
        if fingerprint is not None and lm.model.fingerprint() != fingerprint:
            path = folder / ("config.json" if has_checksum else WEIGHTS)
            raise damaged(path, "this is not the model that the run made", RETRAIN)
        if fingerprint is None and not has_checksum and not lm.edits:
            found.unchecked.append(folder / WEIGHTS)

    found.read.add(folder / WEIGHTS)
    found.attempt(folder / "config.json", check)


def _checkpoint(folder: Path, found: _Findings) -> None:
    manifest = read_manifest(folder / "checkpoint.json", "checkpoint")
    found.expect(
        folder, manifest, f"Remove {folder}. An unfinished run resumes from the one before"
    )
    if "checksums" not in manifest:
        found.unchecked += sorted(folder.glob("*.safetensors"))


def _index(run: Run, found: _Findings) -> list[dict[str, Any]]:
    """Returns the pointers to its corpora."""
    manifest = read_manifest(run.index_path / MANIFEST, "index", REBUILD)
    found.expect(run.index_path, manifest, REBUILD)
    files = [*run.index_path.glob("segment-*[0-9]/*"), *run.index_path.glob("*.safetensors")]
    if bare := sorted(set(files) - found.expected.keys()):
        found.unchecked += bare
        if not found.damaged:
            found.attempt(run.index_path, lambda: Index.open(run, "cpu").check_lists())
    return [segment["corpus"] for segment in manifest["segments"]]


def _corpus(corpus: Corpus, found: _Findings) -> None:
    found.expect(corpus.path, corpus.manifest, PREPARE_AGAIN)
    if "checksums" not in corpus.manifest:
        with progress("Verifying a corpus", len(corpus.shard_paths)) as report:
            for number, path in enumerate(corpus.shard_paths):
                found.attempt(path, partial(corpus.check_shard, number))
                report(number + 1, f"{number + 1:,} shards")
