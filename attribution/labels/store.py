"""`labels.json`: each prototype's label and category, and who wrote them."""

import threading
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from attribution.index.search import Index
from attribution.labels.words import described
from prism.errors import PrismError
from prism.run import Run
from prism.storage.files import damaged
from prism.storage.manifests import read_manifest, write_manifest
from prism.terminal import log, quoted

LONGEST_LABEL = 80
BY_WORDS = "words"
BY_USER = "user"


@dataclass(frozen=True)
class Label:
    """`by` is "words", "user", or "model: NAME". `topics` are the words around it."""

    label: str
    category: str
    by: str
    topics: list[str]


_STORED = TypeAdapter(list[Label])


def checked_text(text: str, what: str) -> str:
    text = " ".join(text.split())
    if not 0 < len(text) <= LONGEST_LABEL:
        raise PrismError(f"a {what} needs from 1 to {LONGEST_LABEL} characters. Give another.")
    return text


class Labels:
    """Made from the index's words on first use. Changes by other processes are seen and kept."""

    def __init__(self, run: Run, index: Index) -> None:
        self._path = run.labels_path
        self._index = index
        self._file_lock = FileLock(run.labels_path.with_name(".labels.lock"))
        self._lock = threading.RLock()
        self._labels: list[Label] = []
        self._stamp: object = None

    def all(self) -> list[Label]:
        with self._lock:
            if not self._labels and not self._path.exists():
                self._labels = self._from_words()
                try:
                    with self._file_lock:
                        if not self._path.exists():
                            self._write(self._labels)
                except OSError as error:
                    log.warning(f"The labels could not be kept in {self._path}: {error.strerror}.")
            if self._path.exists() and _stamp(self._path) != self._stamp:
                self._read()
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
            self._write(labels)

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
        path = self._path
        stamp = _stamp(path)
        stored = read_manifest(path, "labels")
        if stored.get("model_fingerprint") != self._index.manifest["model_fingerprint"]:
            raise PrismError(f"{path} is for other weights. Move it away, and new labels are made.")
        try:
            labels = _STORED.validate_python(stored.get("prototypes"))
        except ValidationError:
            labels = []
        if len(labels) != len(self._index.bank.prototypes_KD):
            raise damaged(path, "it does not have a label for each prototype")
        self._labels = labels
        self._stamp = stamp

    def _write(self, labels: list[Label]) -> None:
        """They become ours only once they are stored."""
        fingerprint = self._index.manifest["model_fingerprint"]
        content = {"model_fingerprint": fingerprint, "prototypes": list(map(asdict, labels))}
        write_manifest(self._path, "labels", content)
        self._labels = labels
        self._stamp = _stamp(self._path)


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size
