"""Documents' metadata, read once each: for grouping by a field, and for filters."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np

from attribution.index.search import Index, Segment
from prism.data.corpus import Corpus
from prism.data.fields import (
    NO_VALUE,
    OUR_FIELDS,
    Conditions,
    conditions_of,
    field_names,
    item_texts,
    value_text,
)
from prism.errors import PrismError, arg
from prism.terminal import quoted

_DOCUMENTS_AT_ONCE = 10_000


def sampled_documents(segment: Segment) -> np.ndarray:
    """The documents of evenly spaced positions, so that each counts by its length."""
    return segment.corpus.locate(segment.spaced)[0]


class Field:
    """Gives each value a number, the same in all corpora. "document" is another name for "id".

    A list is one value, so that totals by field count each document once. To a filter, a list
    also has each of its items.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.values = [NO_VALUE]
        self._key = "id" if name == "document" else name
        self._number_of = {NO_VALUE: 0}
        self._lists_with: dict[str, list[int]] = {}
        self._known: dict[str, np.ndarray] = {}
        self._lock = threading.Lock()

    def numbers(self, corpus: Corpus, documents: np.ndarray) -> np.ndarray:
        with self._lock:
            if corpus.fingerprint not in self._known:
                self._known[corpus.fingerprint] = np.full(len(corpus), -1, np.int32)
            known = self._known[corpus.fingerprint]
            for some in _batches(np.unique(documents[known[documents] < 0])):
                known[some] = list(map(self._number, corpus.fields(some, self._key)))
            return known[documents]

    def _number(self, value: Any) -> int:
        text = value_text(value)
        if text not in self._number_of:
            self._number_of[text] = len(self.values)
            self.values.append(text)
            for item in item_texts(value):
                self._lists_with.setdefault(item, []).append(self._number_of[text])
        return self._number_of[text]

    def is_among(self, values: list[str], corpus: Corpus, documents: np.ndarray) -> np.ndarray:
        numbers = self.numbers(corpus, documents)
        wanted = [self._number_of.get(value, -1) for value in values]
        wanted += [number for value in values for number in self._lists_with.get(value, ())]
        return np.isin(numbers, wanted)

    def has_met(self, value: str | None) -> bool:
        """Whether a document read so far has this value or, given None, any value."""
        if value is None:
            return len(self.values) > 1
        return value in self._number_of or value in self._lists_with

    def search(self, corpus: Corpus, value: str | None) -> bool:
        """The same for a whole corpus, of which only the likely documents are read."""
        for candidates in corpus.candidates(self._key, value):
            for some in _batches(candidates):
                self.numbers(corpus, some)
                if self.has_met(value):
                    return True
        return False

    def examples(self) -> list[str]:
        singles = (value for value in self.values[1:] if not value.startswith("["))
        return (
            list(islice(dict.fromkeys(chain(self._lists_with, singles)), 12)) or self.values[1:13]
        )


def _batches(documents: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(documents), _DOCUMENTS_AT_ONCE):
        yield documents[start : start + _DOCUMENTS_AT_ONCE]


class Fields:
    """The fields of an index's documents. A name or value that none has is refused."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._fields: dict[str, Field] = {}

    def field(self, name: str, argument: str, values: Iterable[str] = ()) -> Field:
        field = self._fields.setdefault(name, Field(name))
        if not self._exists(field, None):
            raise self._unknown(name, argument)
        for value in sorted(values):
            if not self._exists(field, value):
                some = ", ".join(quoted(example[:40]) for example in field.examples())
                raise PrismError(
                    f"no document has {name} {quoted(value)}. Give {arg(argument)} one such as "
                    f"{some}."
                )
        return field

    def _exists(self, field: Field, value: str | None) -> bool:
        if field.has_met(value):
            return True
        segments = self._index.segments
        for segment in segments:
            field.numbers(segment.corpus, sampled_documents(segment))
        corpora = {segment.corpus.fingerprint: segment.corpus for segment in segments}
        return field.has_met(value) or any(field.search(one, value) for one in corpora.values())

    def _unknown(self, name: str, argument: str) -> PrismError:
        names = {
            name
            for segment in self._index.segments
            for number in np.unique(sampled_documents(segment))[:200].tolist()
            for name in field_names(segment.corpus.document(number).metadata)
        }
        ours = ["passage", "document"] if argument == "by" else ["document"]
        choices = ", ".join([*ours, *OUR_FIELDS[1:], *sorted(names)])
        return PrismError(f'no document has a "{name}" field. {arg(argument)} takes: {choices}.')

    def filter(self, where: Conditions, exclude: Conditions) -> "Filter | None":
        conditions = [
            (self.field(name, argument, values), values, argument == "where")
            for argument, given in (("where", where), ("exclude", exclude))
            for name, values in conditions_of(given, argument).items()
        ]
        return Filter(conditions) if conditions else None


@dataclass(frozen=True, eq=False)
class Filter:
    """A document passes if it meets every condition: a field is, or is not, among some values."""

    conditions: list[tuple[Field, list[str], bool]]

    def __call__(self, segment: Segment, positions: np.ndarray) -> np.ndarray:
        return self.passes_at(segment.corpus, positions)

    def passes_at(self, corpus: Corpus, positions: np.ndarray) -> np.ndarray:
        documents = corpus.locate(positions)[0]
        passes = np.ones(len(documents), bool)
        for field, values, is_wanted in self.conditions:
            passes &= field.is_among(values, corpus, documents) == is_wanted
        return passes
