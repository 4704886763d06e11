"""`labels.json`: each prototype's label and category, and who wrote them."""

import os
import threading
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from filelock import FileLock

from attribution.index.search import Index
from attribution.labels.words import described
from prism.errors import PrismError
from prism.run import Run
from prism.storage.files import damaged
from prism.storage.manifests import read_manifest, write_manifest
from prism.terminal import log, quoted

LONGEST_LABEL = 80
BY_WORDS, BY_USER = "words", "user"


@dataclass(frozen=True)
class Label:
    """`by` is "words", "user", or "model: NAME". `topics` are the words around it."""

    label: str
    category: str
    by: str
    topics: list[str]


def checked_text(text: str, what: str) -> str:
    text = " ".join(text.split())
    if not 0 < len(text) <= LONGEST_LABEL:
        raise PrismError(f"a {what} needs from 1 to {LONGEST_LABEL} characters. Give another.")
    return text


class Labels:
    """Made from the index's words on first use. Changes by other processes are seen and kept."""

    def __init__(self, run: Run, index: Index) -> None:
        self._run = run
        self._index = index
        self._file_lock = FileLock(run.labels_path.with_name(".labels.lock"))
        self._lock = threading.RLock()
        self._labels: list[Label] = []
        self._stamp: object = None

    def all(self) -> list[Label]:
        with self._lock:
            if self._run.labels_path.exists():
                self._read()
            elif not self._labels:
                self._labels = self._from_words()
                try:
                    with self._file_lock:
                        self._read() if self._run.labels_path.exists() else self._write()
                except OSError as error:
                    log.warning(
                        f"The labels could not be kept in {self._run.path}: {error.strerror}."
                    )
            return self._labels

    def check_ids(self, prototypes: list[int]) -> None:
        size = len(self.all())
        if stray := [prototype for prototype in prototypes if not 0 <= prototype < size]:
            raise PrismError(f"there is no prototype {stray[0]}. Ids run from 0 to {size - 1}.")

    def change(self, changes: Mapping[int, Mapping[str, str]], by: str) -> None:
        """A model never writes over a user. A category keeps the letter case that it has."""
        self.check_ids(list(changes))
        with self._lock, self._file_lock:
            labels = list(self.all())
            spelled = {one.category.casefold(): one.category for one in labels}
            for prototype, texts in changes.items():
                if texts and (by == BY_USER or labels[prototype].by != BY_USER):
                    checked: dict[str, Any] = {
                        key: checked_text(text, key) for key, text in texts.items()
                    }
                    if name := checked.get("category"):
                        checked["category"] = spelled.setdefault(name.casefold(), name)
                    labels[prototype] = replace(labels[prototype], by=by, **checked)
            self._labels = labels
            self._write()

    def in_category(self, name: str) -> list[int]:
        labels = self.all()
        wanted = name.strip().casefold()
        if found := [i for i, label in enumerate(labels) if label.category.casefold() == wanted]:
            return found
        some = "; ".join(map(quoted, sorted({label.category for label in labels})[:30]))
        raise PrismError(f"there is no category {quoted(name)}. Choose from: {some}.")

    def _from_words(self) -> list[Label]:
        log.info("Labelling the prototypes by their words.")
        return [
            Label(label[:LONGEST_LABEL], category[:LONGEST_LABEL], BY_WORDS, topics)
            for label, topics, category in zip(*described(self._index), strict=True)
        ]

    def _read(self) -> None:
        path = self._run.labels_path
        if (stamp := _stamp(path.stat())) == self._stamp:
            return
        stored = read_manifest(path, "labels")
        if stored.get("model_fingerprint") != self._index.manifest["model_fingerprint"]:
            raise PrismError(f"{path} is for other weights. Move it away, and new labels are made.")
        try:
            labels = [Label(**entry) for entry in stored["prototypes"]]
        except (KeyError, TypeError) as error:
            raise damaged(path, error) from None
        is_text = all(
            isinstance(t, str) for one in labels for t in (one.label, one.category, one.by)
        )
        if len(labels) != len(self._index.bank.prototypes_KD) or not is_text:
            raise damaged(path, "it does not have a label for each prototype")
        self._labels = labels
        self._stamp = stamp

    def _write(self) -> None:
        fingerprint = self._index.manifest["model_fingerprint"]
        content = {"model_fingerprint": fingerprint, "prototypes": list(map(asdict, self._labels))}
        write_manifest(self._run.labels_path, "labels", content)
        self._stamp = _stamp(self._run.labels_path.stat())


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_mtime_ns, status.st_size
