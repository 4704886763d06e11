"""A run: the folder that holds a model, and the record of exactly what it trained on."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from prism.data.corpus import Corpus, is_corpus
from prism.data.sequences import PositionSet, Sequences
from prism.errors import PrismError
from prism.storage.checksums import CHEAP_BYTES, check_files
from prism.storage.files import damaged
from prism.storage.manifests import read_manifest

MANIFEST = "run.json"
_USUAL_CONTEXT = 512
REBUILD = "Make the index again with prism index"
RESTORE_RECORD = "Restore it from a copy, or train the run again into a new folder"
NOT_FOR_A_MEMORY = (
    "this needs a bank of prototypes at the head, and the model has a memory instead. A memory "
    "needs no index, and takes generate, explain, attribute, audit, select, prototypes, edit, "
    "evaluate, explore, export and forget."
)


@dataclass(frozen=True)
class Exposure:
    """How often one training job read each sequence of its corpus.

    A declared one rests on the user's word, and counts each sequence once for each epoch.
    """

    run_name: str
    sequences: Sequences
    times: np.ndarray
    is_declared: bool = False
    loss_on_prompts: bool = False

    @property
    def corpus(self) -> Corpus:
        return self.sequences.corpus

    def positions(self) -> PositionSet:
        return self.sequences.marked(self.times)

    def text_hashes(self) -> Iterator[np.ndarray]:
        """Of the documents that were read, wholly or in part, a shard at a time."""
        read = self.positions()
        for hashes, edges in self.corpus.hashes_and_edges():
            yield hashes[read.touches(edges[:-1], edges[1:])]

    def times_at(self, positions: np.ndarray) -> np.ndarray:
        is_read = self._readable.contains(positions)
        times = np.zeros(len(positions), int)
        times[is_read] = self.times[self.sequences.locate(positions[is_read])[0]]
        return times

    def had_loss(self, positions: np.ndarray) -> np.ndarray:
        is_counted = self.loss_on_prompts | self.corpus.in_answers(positions)
        return is_counted & (self.times_at(positions) > 0)

    @cached_property
    def _readable(self) -> PositionSet:
        return self.sequences.positions()


class Run:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.manifest_path = self.path / MANIFEST
        self.is_export = (self.path / "config.json").is_file() and not self.manifest_path.exists()
        self.model_path = self.path if self.is_export else self.path / "model"
        self.adapter_path = self.path / "adapter"
        self.index_path = self.path / "index"
        self.base_path = self.path / "base"
        self.changes_path = self.path / "changes"
        self.ledger_path = self.path / "ledger"
        self.indexing_path = self.path / "indexing"
        self.labels_path = self.path / "labels.json"
        self.edits_path = self.path / "edits"
        self.checkpoints_path = self.path / "checkpoints"
        # Where raw text that is given to the index is kept, once tokenized.
        self.evidence_path = self.path / "evidence"
        self.fitted_path = self.path / "trained" / "fitted.npy"
        self.metrics_path = self.path / "metrics.jsonl"
        self._corpora: dict[str, Corpus] = {}

    def manifest(self) -> dict[str, Any]:
        if self.is_export:
            raise PrismError(
                f"{self.path} is a model alone, which serves to generate, explain, edit, evaluate "
                "and index your own text. This needs the whole run: give that folder."
            )
        if not self.manifest_path.is_file():
            cause = (
                f"is not a run (it has no {MANIFEST})" if self.path.exists() else "does not exist"
            )
            raise PrismError(f"{self.path} {cause}. Give a folder that prism train wrote.")
        return read_manifest(self.manifest_path, "run")

    def finished_manifest(self) -> dict[str, Any]:
        manifest = self.manifest()
        if "result" not in manifest:
            raise PrismError(
                f"{self.path} has not finished training. The command that began it resumes it."
            )
        return manifest

    def record(self) -> dict[str, Any]:
        """The finished manifest; or, for an exported model, that nothing is known of its past."""
        if not self.is_export:
            return self.finished_manifest()
        if (self.path.parent / MANIFEST).is_file() and self.path.name == "model":
            whole = self.path.parent
            raise PrismError(f"{self.path} is a model alone. Give its whole run: {whole}")
        model = {"architecture": "pretrained", "memory": False}
        settings = {"hardware": {"precision": "auto"}, "model": model}
        unknown = dict.fromkeys(("corpus", "parent", "model_fingerprint"))
        return {"config": settings, "trained": [], **unknown}

    def context(self, longest: int) -> int:
        """The length of its sequences, given the most that its model reads."""
        return self.record()["config"]["model"].get("context", min(_USUAL_CONTEXT, longest))

    def is_pretrained(self) -> bool:
        return self.record()["config"]["model"]["architecture"] == "pretrained"

    def has_memory(self) -> bool:
        """An export has no ledger, so it counts as having none."""
        return self.record()["config"]["model"]["memory"]

    def precision(self) -> str:
        """For passes over a finished run: fp32 if it was made so, or else what the hardware has."""
        return "fp32" if self.record()["config"]["hardware"]["precision"] == "fp32" else "auto"

    def times_path(self, number: int) -> Path:
        return self.path / "trained" / f"{number}.npy"

    def exposures(self) -> list[Exposure]:
        """What the model trained on: its oldest ancestor's text first, this run's own last."""
        entries = enumerate(self.record()["trained"])
        return [self._exposure(entry, self.times_path(number)) for number, entry in entries]

    def fitted(self) -> list[Exposure]:
        """For a converted run, the text that its bank was fitted on and its backbone only read."""
        entry = self.record().get("fitted")
        return [self._exposure(entry, self.fitted_path)] if entry else []

    def times(self, entry: dict[str, Any], path: Path) -> np.ndarray:
        """How often each sequence was read, by the manifest's entry for it."""
        if entry["checksum"]:
            check_files({path: entry["checksum"]}, RESTORE_RECORD)
        try:
            times = np.load(path, mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise damaged(path, error, RESTORE_RECORD) from None
        if times.nbytes <= CHEAP_BYTES and not times.any():
            raise damaged(path, "it records no training", RESTORE_RECORD)
        return times

    def _exposure(self, entry: dict[str, Any], path: Path) -> Exposure:
        sequences = Sequences.from_entry(self.follow(entry["corpus"]), entry)
        if (times := self.times(entry, path)).shape != (len(sequences),):
            raise damaged(path, "it does not fit the corpus", RESTORE_RECORD)
        return Exposure(entry["run"], sequences, times, "declared" in entry, entry["loss"] == "all")

    def pointer_to(self, corpus: Corpus) -> dict[str, Any]:
        """A corpus inside the run moves with it. A shared one is sought by either of two paths."""
        target, home = corpus.path.resolve(), self.path.resolve()
        paths = [Path(os.path.relpath(target, home)).as_posix()]
        if not target.is_relative_to(home):
            paths.append(str(target))
        return {"fingerprint": corpus.fingerprint, "paths": paths}

    def follow(self, pointer: dict[str, Any]) -> Corpus:
        fingerprint = pointer["fingerprint"]
        if fingerprint not in self._corpora:
            self._corpora[fingerprint] = self._find_corpus(fingerprint, pointer["paths"])
        return self._corpora[fingerprint]

    def corpus(self, given: Corpus | str | os.PathLike[str] | None = None) -> Corpus:
        """Its own, unless a prepared corpus is given in its place."""
        if given is not None:
            return given if isinstance(given, Corpus) else Corpus(given)
        return self.follow(self.manifest()["corpus"])

    def carried_corpus_path(self, fingerprint: str) -> Path:
        return self.path / "corpora" / fingerprint[:16]

    def _find_corpus(self, fingerprint: str, paths: list[str]) -> Corpus:
        carried = self.carried_corpus_path(fingerprint)
        for place in [*(self.path / path for path in paths), carried]:
            if is_corpus(place) and (corpus := Corpus(place)).fingerprint == fingerprint:
                return corpus
        raise PrismError(
            f"{self.path} needs the corpus that was at {self.path / paths[-1]}, which is gone or "
            f"holds other text now. Put it back, or copy or link it to {carried}."
        )
