"""Records, which every format's reader yields, and how one becomes a document."""

import datetime
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from prism import limits
from prism.data.fields import field_key, field_names, field_paths, value_at
from prism.errors import arg
from prism.terminal import log
from training.readers.decoding import UNDECODABLE, is_undecodable

_NOTES_KEPT = 20
_LIKELY_TEXT_FIELDS = {
    "text",
    "content",
    "body",
    "story",
    "article",
    "document",
    "sentence",
    "passage",
}


@dataclass(frozen=True, slots=True)
class Record:
    """A string or a mapping of fields, and where it stands in its file, such as "line 12"."""

    place: str
    value: Any


class BrokenRecord(Exception):
    """A record that cannot be read. A reader that can go on yields this as the record's value."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}. {remedy}")
        self.cause = cause


@dataclass
class ReadStatistics:
    """Counts and notes of what was read and left out, so that nothing is dropped in silence.

    A corpus stores its notes, and shows them later to other callers. So a note spells no argument.
    """

    read: int = 0
    skipped: int = 0
    empty: int = 0
    excluded: int = 0
    files: int = 0
    ignored_files: int = 0
    notes: list[str] = field(default_factory=list)
    more_notes: int = 0

    def note(self, text: str) -> None:
        if text in self.notes:
            return
        if len(self.notes) < _NOTES_KEPT:
            self.notes.append(text)
        else:
            self.more_notes += 1

    def skip(self, place: str, problem: BrokenRecord) -> None:
        self.skipped += 1
        self.note(f"Skipped {place}: {problem.cause}.")

    def add(self, other: "ReadStatistics") -> None:
        for name, value in vars(other).items():
            if name != "notes":
                setattr(self, name, getattr(self, name) + value)
        for note in other.notes:
            self.note(note)

    def warn(self) -> None:
        for note in self.notes:
            log.warning(note)
        if self.more_notes:
            log.warning(f"... and {self.more_notes:,} more like these.")


def names(fields: Any) -> str:
    quoted = [f'"{str(name)[:40]}"' for name in fields]
    return ", ".join(quoted[:8]) + (", ..." if len(quoted) > 8 else "") or "no fields"


def too_long(remedy: str = "Split it") -> BrokenRecord:
    most = limits.DOCUMENT_CHARACTERS
    return BrokenRecord(f"it is over the limit of {most:,} characters for a document", remedy)


def too_deep() -> BrokenRecord:
    most = limits.NESTING_DEPTH
    return BrokenRecord(f"it is nested deeper than the limit of {most}", "Flatten it")


def undecodable() -> BrokenRecord:
    return BrokenRecord(UNDECODABLE, f"Mend it, or name one with {arg('encoding')}")


def missing_field(wanted: str, present: Iterable[str]) -> BrokenRecord:
    present = list(present)
    likely = [n for n in present if field_key(n.rpartition(".")[2]) in _LIKELY_TEXT_FIELDS]
    return BrokenRecord(
        f'no "{wanted}" field (it has {names(present)})',
        f"Pass {arg('text_field', likely[0] if likely else 'NAME')}",
    )


def split_record(
    value: Any, text_fields: Sequence[str], id_field: str | None, note: Callable[[str], None]
) -> tuple[str, str | None, dict[str, Any]]:
    """A record's text, its id if it has one, and its metadata. Raises `BrokenRecord`."""
    if isinstance(value, BrokenRecord):
        raise value
    if value is None or isinstance(value, str):
        return text_of(value, text_fields[0]), None, {}
    if not isinstance(value, Mapping):
        raise BrokenRecord(f"it is a {type(value).__name__}", "Give a string or an object")
    fields = {str(name): item for name, item in value.items()}
    text = take_text(fields, text_fields)
    identifier = _identifier(plain(take_id(fields, id_field), note))
    metadata: dict[str, Any] = {}
    keys = [field_key(name) for name in fields]
    for key, (name, item) in zip(keys, fields.items(), strict=True):
        item = plain(item, note)
        item = item.strip() if isinstance(item, str) else item
        # Formats differ in how they spell "nothing", and must not differ in the corpus.
        if item is not None and item != "":
            metadata[plain(name if keys.count(key) > 1 else key, note)] = item
    return text, identifier, dict(sorted(metadata.items()))


def take_text(fields: dict[str, Any], wanted: Sequence[str]) -> str:
    """Remove these fields, and give their texts in this order, with a line break between."""
    paths = []
    for name in wanted:
        if (path := _find(fields, name, "text_field")) is None:
            raise missing_field(name, field_names(fields))
        paths.append(path)
    texts = [text_of(value_at(fields, path), ".".join(map(str, path))) for path in paths]
    for path in dict.fromkeys(paths):
        _remove(fields, path)
    text = texts[0] if len(texts) == 1 else "\n".join(filter(str.strip, texts))
    if len(text) > limits.DOCUMENT_CHARACTERS:
        raise too_long()
    return text


def take_id(fields: dict[str, Any], wanted: str | None) -> Any:
    """Remove the id's field and give its value. Only a field that the user named must be there."""
    path = _find(fields, wanted or "id", "id_field")
    if path is None:
        if wanted:
            cause = f'no "{wanted}" field (it has {names(field_names(fields))})'
            raise BrokenRecord(cause, f"Check {arg('id_field')}")
        return None
    value = value_at(fields, path)
    _remove(fields, path)
    return value


def _find(fields: dict[str, Any], wanted: str, argument: str) -> tuple[Any, ...] | None:
    if wanted in fields:
        return (wanted,)
    paths = field_paths(fields, wanted)
    if len(paths) > 1:
        found = names(".".join(map(str, path)) for path in paths)
        raise BrokenRecord(f'{found} could each be "{wanted}"', f"Choose one with {arg(argument)}")
    return paths[0] if paths else None


def _remove(holder: Any, path: tuple[Any, ...]) -> None:
    """What is nested is copied first, since it may be the caller's own."""
    key, *rest = path
    if rest:
        inner = holder[key]
        holder[key] = dict(inner) if isinstance(inner, Mapping) else list(inner)
        _remove(holder[key], tuple(rest))
    if not rest or holder[key] == {}:
        del holder[key]


def text_of(value: Any, name: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, BrokenRecord):
        raise value
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    elif isinstance(value, int | float) and not isinstance(value, bool):
        value = str(value)
    if not isinstance(value, str):
        raise BrokenRecord(
            f'its "{name}" is a {type(value).__name__}, not text',
            f"Mend it, or check {arg('text_field')}",
        )
    if len(value) > limits.DOCUMENT_CHARACTERS:
        raise too_long()
    if is_undecodable(value):
        raise undecodable()
    return value


def _identifier(value: Any) -> str | None:
    if isinstance(value, list | dict):
        raise BrokenRecord(
            f"its id is a {type(value).__name__}", f"Choose another with {arg('id_field')}"
        )
    # A data frame with one missing id saves all the others as 1.0, 2.0, ...
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return None if value is None else str(value).strip() or None


def plain(value: Any, note: Callable[[str], None], depth: int = 1) -> Any:
    """The value as JSON can hold it."""
    if isinstance(value, str):
        if is_undecodable(value):
            raise undecodable()
        return value
    if value is None or isinstance(value, bool | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if isinstance(value, BrokenRecord):
        raise value
    if depth > limits.NESTING_DEPTH:
        raise too_deep()
    if isinstance(value, Mapping):
        return {plain(str(key), note): plain(item, note, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, note, depth + 1) for item in value]
    if isinstance(value, bytes):
        note("Binary fields, such as images, were left out of the metadata.")
        return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return plain(value.tolist(), note, depth + 1) if hasattr(value, "tolist") else str(value)
