"""`verify`: read every file of a run, and name each that is damaged with the way to remake it."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from attribution.index import changes
from attribution.index.folder import MANIFEST
from prism.data.corpus import Corpus, is_corpus
from prism.data.shard import PREPARE_AGAIN
from prism.edits.edit import Edit
from prism.errors import PrismError
from prism.exporting import CHECKSUMS
from prism.inference.lm import load
from prism.memory.ledger import MANIFEST as LEDGER
from prism.model.base import load_base
from prism.model.folder import RETRAIN
from prism.run import REBUILD, RESTORE_RECORD, Run
from prism.storage.checksums import fault_in
from prism.storage.files import Damaged, Unreadable, damaged, is_ours
from prism.storage.fingerprint import WEIGHTS, are_weights_whole
from prism.storage.manifests import read_manifest
from prism.terminal import progress

# transformers reads these if they are there, and they override what was exported.
_OVERRIDING = (
    "chat_template.*",
    "additional_chat_templates",
    "special_tokens_map.json",
    "added_tokens.json",
    "adapter_config.json",
)
_RESUME = "The command that began it resumes it"
_EXPORT_AGAIN = "Restore it from a copy, or export the model again"


def verify(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Check a run with its corpora and index, a corpus, or an export. Nothing is changed.

    It has `passed` if `damaged`, `unreadable` and `unfinished` are all empty. Each lists a `file`
    with its `cause` and `remedy`. `unchecked` lists files that were stored with no checksum, in
    which some damage could not be seen.
    """
    folder = Path(path)
    run = Run(folder)
    found = _Findings()
    if is_corpus(folder):
        with found.reading(folder):
            _corpus(Corpus(folder), found)
    elif run.manifest_path.is_file():
        with found.reading(run.manifest_path):
            _run(run, found)
    elif (folder / CHECKSUMS).is_file() or is_ours(folder):
        with found.reading(folder / CHECKSUMS):
            _export(run, found)
    elif any(folder.glob("*config.json")):
        raise PrismError(
            f"{folder} is no PRISM model and has no {CHECKSUMS}, so there is nothing to check it "
            "against. Export it again to get one."
        )
    else:
        raise PrismError(f"{folder} is not a run, a corpus or a model. Check the path.")
    found.compare_checksums()
    faults = found.faults.values()
    return {
        "passed": not faults and not found.unfinished,
        "files": len(found.expected.keys() | found.read),
        "damaged": [_entry(one) for one in faults if not isinstance(one, Unreadable)],
        "unreadable": [_entry(one) for one in faults if isinstance(one, Unreadable)],
        "unfinished": [_entry(one) for one in found.unfinished],
        "unchecked": [str(file) for file in found.unchecked if file not in found.faults],
    }


def _entry(fault: Damaged) -> dict[str, str]:
    return {"file": str(fault.path), "cause": fault.cause, "remedy": fault.remedy}


@dataclass
class _Findings:
    expected: dict[Path, tuple[str, str]] = field(default_factory=dict)
    read: set[Path] = field(default_factory=set)
    faults: dict[Path, Damaged] = field(default_factory=dict)
    unfinished: list[Damaged] = field(default_factory=list)
    unchecked: list[Path] = field(default_factory=list)

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """An error is noted and not raised, since one bad file must not hide the next."""
        if path.is_file():
            self.read.add(path)
        try:
            yield
        except Damaged as error:
            self.note(error)
        except PrismError as error:
            cause, _, remedy = str(error).removesuffix(".").rpartition(". ")
            self.note(damaged(path, cause, remedy))

    def expect(self, folder: Path, checksums: dict[str, str], remedy: str) -> None:
        for name, checksum in checksums.items():
            self.expected[folder / name] = checksum, remedy

    def compare_checksums(self) -> None:
        with progress("Verifying", len(self.expected)) as report:
            for done, (path, (checksum, remedy)) in enumerate(self.expected.items(), 1):
                if fault := fault_in(path, checksum):
                    self.note(damaged(path, fault, remedy))
                report(done, f"{done:,} files")

    def note(self, fault: Damaged) -> None:
        self.faults[fault.path] = fault


def _export(run: Run, found: _Findings) -> None:
    """A PRISM model, a plain backbone or an adapter."""
    folder = run.path
    if (folder / CHECKSUMS).exists():
        try:
            recorded = dict(json.loads((folder / CHECKSUMS).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise damaged(folder / CHECKSUMS, error, _EXPORT_AGAIN) from None
        found.expect(folder, recorded, _EXPORT_AGAIN)
        for pattern in _OVERRIDING:
            for path in set(folder.glob(pattern)) - found.expected.keys():
                found.note(damaged(path, "it was added, and changes the model", "Remove it"))
    else:
        found.unchecked += sorted(folder.glob("*.json"))
        _model(folder, None, found)
    _additions(run, [], found)


def _run(run: Run, found: _Findings) -> None:
    manifest = run.manifest()
    found.expect(run.path, manifest["checksums"], RETRAIN)
    if "result" in manifest:
        _model(run.model_path, manifest["model_fingerprint"], found)
    else:
        found.unfinished.append(Damaged(run.path, "it has no model yet", _RESUME))
    if "result" in manifest and run.has_memory():
        with found.reading(run.ledger_path / LEDGER):
            ledger = read_manifest(run.ledger_path / LEDGER, "ledger", RESTORE_RECORD)
            found.expect(run.ledger_path, ledger["checksums"], RESTORE_RECORD)
            if ledger.get("model_fingerprint") != manifest["model_fingerprint"]:
                raise damaged(run.ledger_path / LEDGER, "it is another model's", RESTORE_RECORD)
    if "result" in manifest and manifest.get("base"):
        found.read.add(run.base_path / WEIGHTS)
        with found.reading(run.base_path / WEIGHTS):
            load_base(run, torch.device("cpu"))
    if run.changes_path.exists():
        with found.reading(run.changes_path / changes.MANIFEST):
            stored = read_manifest(run.changes_path / changes.MANIFEST, "changes", changes.REMAKE)
            found.expect(run.changes_path, stored["checksums"], changes.REMAKE)
    records = {run.times_path(number): entry for number, entry in enumerate(manifest["trained"])}
    records |= {run.fitted_path: manifest["fitted"]} if "fitted" in manifest else {}
    for path, entry in records.items():
        if entry["checksum"]:
            found.expected[path] = entry["checksum"], RESTORE_RECORD
        else:
            found.unchecked.append(path)
            with found.reading(path):
                run.times(entry, path)
    for folder in sorted(run.checkpoints_path.glob("step-*[0-9]")):
        with found.reading(folder / "checkpoint.json"):
            checksums = read_manifest(folder / "checkpoint.json", "checkpoint")["checksums"]
            remedy = f"Remove {folder}. An unfinished run resumes from the one before"
            found.expect(folder, checksums, remedy)
            if not checksums:
                found.unchecked += sorted(folder.glob("*.safetensors"))
    _additions(run, [manifest["corpus"], *(entry["corpus"] for entry in records.values())], found)


def _additions(run: Run, pointers: list[dict[str, Any]], found: _Findings) -> None:
    """What a run or an export may have gained, and the corpora that it or `pointers` lead to."""
    if run.indexing_path.exists():
        found.unfinished.append(Damaged(run.indexing_path, "indexing has not ended", _RESUME))
    if run.labels_path.exists():
        with found.reading(run.labels_path):
            read_manifest(run.labels_path, "labels")
    for path in sorted(run.edits_path.glob("*.json")):
        with found.reading(path):
            Edit.load(path)
    if (index := run.index_path).exists():
        with found.reading(index / MANIFEST):
            manifest = read_manifest(index / MANIFEST, "index", REBUILD)
            found.expect(index, manifest["checksums"], REBUILD)
            files = {*index.glob("segment-*[0-9]/*"), *index.glob("*.safetensors")}
            found.unchecked += sorted(files - found.expected.keys())
            pointers = pointers + [segment["corpus"] for segment in manifest["segments"]]
    corpora: dict[Path, Corpus] = {}
    for pointer in filter(None, pointers):
        with found.reading(run.path / pointer["paths"][0]):
            corpus = run.follow(pointer)
            corpora.setdefault(corpus.path.resolve(), corpus)
    for folder in filter(is_corpus, sorted(run.evidence_path.glob("*"))):
        with found.reading(folder):
            corpora.setdefault(folder.resolve(), Corpus(folder))
    for corpus in corpora.values():
        _corpus(corpus, found)


def _model(folder: Path, fingerprint: str | None, found: _Findings) -> None:
    found.read.add(folder / WEIGHTS)
    with found.reading(folder / "config.json"):
        lm = load(folder, device="cpu")
        has_checksum = are_weights_whole(folder) is not None
        if fingerprint is not None and lm.model.fingerprint() != fingerprint:
            path = folder / ("config.json" if has_checksum else WEIGHTS)
            raise damaged(path, "this is not the model that the run made", RETRAIN)
        if fingerprint is None and not has_checksum and not lm.edits:
            found.unchecked.append(folder / WEIGHTS)


def _corpus(corpus: Corpus, found: _Findings) -> None:
    found.expect(corpus.path, corpus.manifest["checksums"], PREPARE_AGAIN)
    if not corpus.manifest["checksums"]:
        with progress("Verifying a corpus", len(corpus.shard_paths)) as report:
            for number, path in enumerate(corpus.shard_paths):
                with found.reading(path):
                    corpus.check_shard(number)
                report(number + 1, f"{number + 1:,} shards")
