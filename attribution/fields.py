"""Documents' metadata, read once each: for grouping by a field, and for filters."""

import json
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from attribution.index.search import Index, Segment
from prism.data.corpus import Corpus
from prism.errors import PrismError, arg
from prism.terminal import quoted

NO_VALUE = "(none)"
_SAMPLED_POSITIONS = 2000
_MOST_WIDENING = 256


def value_text(value: Any) -> str:
    if value is None:
        return NO_VALUE
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def sampled_documents(segment: Segment) -> np.ndarray:
    """The documents of evenly spaced positions, so that each counts by its length."""
    positions = segment.part.positions
    ranks = np.linspace(0, positions.size - 1, min(positions.size, _SAMPLED_POSITIONS)).astype(int)
    return segment.corpus.locate(positions.at(ranks))[0]


class Field:
    """Gives each value a number, the same in all corpora. "document" is another name for "id"."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.values = [NO_VALUE]
        self._number_of = {NO_VALUE: 0}
        self._known: dict[str, np.ndarray] = {}
        self._lock = threading.Lock()

    def numbers(self, corpus: Corpus, documents: np.ndarray) -> np.ndarray:
        with self._lock:
            return self._numbers(corpus, documents)

    def _numbers(self, corpus: Corpus, documents: np.ndarray) -> np.ndarray:
        if corpus.fingerprint not in self._known:
            self._known[corpus.fingerprint] = np.full(len(corpus), -1, np.int32)
        known = self._known[corpus.fingerprint]
        for document in np.unique(documents[known[documents] < 0]).tolist():
            value = value_text(
                corpus.field(document, "id" if self.name == "document" else self.name)
            )
            if value not in self._number_of:
                self._number_of[value] = len(self.values)
                self.values.append(value)
            known[document] = self._number_of[value]
        return known[documents]

    def is_among(self, values: list[str], corpus: Corpus, documents: np.ndarray) -> np.ndarray:
        numbers = self.numbers(corpus, documents)
        return np.isin(numbers, [self._number_of.get(value, -1) for value in values])


class Fields:
    """The fields of an index's documents. A name or value that none has is refused."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._fields: dict[str, Field] = {}

    def field(self, name: str, argument: str, values: Iterable[str] = ()) -> Field:
        field = self._fields.setdefault(name, Field(name))

        def missing() -> list[str]:
            return sorted(set(values) - set(field.values))

        for is_thorough in (None, False, True):
            for segment in self._index.segments if is_thorough is not None else ():
                corpus = segment.corpus
                documents = np.arange(len(corpus)) if is_thorough else sampled_documents(segment)
                field.numbers(corpus, documents)
            if len(field.values) > 1 and not missing():
                return field
        if len(field.values) > 1:
            some = ", ".join(quoted(value[:40]) for value in field.values[1:13])
            raise PrismError(
                f"no document has {name} {quoted(missing()[0])}. Give {arg(argument)} one such as "
                f"{some}."
            )
        names = {
            name
            for segment in self._index.segments
            for number in np.unique(sampled_documents(segment))[:200].tolist()
            for name in segment.corpus.document(number).metadata
        }
        ours = ["passage"] * (argument == "by") + ["document", "origin", "file"]
        choices = ", ".join([*ours, *sorted(names)])
        raise PrismError(f'no document has a "{name}" field. {arg(argument)} takes: {choices}.')

    def filter(
        self, where: Mapping[str, Any] | None, exclude: Mapping[str, Any] | None
    ) -> "Filter | None":
        conditions = []
        for argument, given in (("where", where), ("exclude", exclude)):
            for name, wanted in (given or {}).items():
                listed = wanted if isinstance(wanted, list | tuple | set) else [wanted]
                values = list(map(value_text, listed))
                conditions.append((self.field(name, argument, values), values, argument == "where"))
        return Filter(conditions) if conditions else None


class Filter:
    """A document passes if it meets every condition: a field is, or is not, among some values."""

    def __init__(self, conditions: list[tuple[Field, list[str], bool]]) -> None:
        self._conditions = conditions
        self._widenings: dict[Segment, float] = {}

    def passes(self, corpus: Corpus, documents: np.ndarray) -> np.ndarray:
        passes = np.ones(len(documents), bool)
        for field, values, is_wanted in self._conditions:
            passes &= field.is_among(values, corpus, documents) == is_wanted
        return passes

    def passes_at(self, corpus: Corpus, positions: np.ndarray) -> np.ndarray:
        return self.passes(corpus, corpus.locate(positions)[0])

    def widening(self, segment: Segment) -> float:
        """How many times more entries to read, so that as many are left as with no filter."""
        if segment not in self._widenings:
            share = self.passes(segment.corpus, sampled_documents(segment)).mean()
            self._widenings[segment] = 1 / max(share, 1 / _MOST_WIDENING)
        return self._widenings[segment]
