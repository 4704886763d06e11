"""Records, which every format's reader yields, and the values in their fields."""

import datetime
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from prism import limits
from prism.data.fields import field_key, field_names, field_paths, value_at
from prism.errors import arg
from prism.storage.text_files import UNDECODABLE, is_undecodable
from prism.terminal import log

_NOTES_KEPT = 20  # about a screenful
# Only to word a refusal: no field is read because it has such a name.
_LIKE_TEXT = "text|content|body|story|article|document|sentence|passage"
_LIKE_USER = "prompt|question|instruction|input|quer(y|ie)|request|problem|user|human"
_LIKE_ANSWER = "response|answer|output|completion|repl(y|ie)|solution|target|chosen|assistant|bot"


class Record(NamedTuple):
    """A string or a mapping of fields, and where it stands in its file, such as "line 12"."""

    place: str
    value: Any


class Stream(NamedTuple):
    """One file's records. `place` names it in messages, and `file` in ids.

    `is_whole` says that the file is one document.
    """

    records: Iterator[Record]
    place: str
    file: str
    is_whole: bool = False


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


def by_key(record: Mapping[Any, Any]) -> dict[str, Any]:
    return {field_key(str(name)): item for name, item in record.items()}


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


def missing_text(wanted: str, fields: dict[str, Any]) -> BrokenRecord:
    """The remedy depends on whether the record looks like a document or like an exchange."""
    present = field_names(fields)

    def first_like(words: str) -> str | None:
        pattern = rf"(^|[._])({words})s?($|_)"
        return next((name for name in present if re.search(pattern, field_key(name))), None)

    def templates(user: str, answer: str) -> str:
        return f"{arg('user_template', f'{{{user}}}')} {arg('answer_template', f'{{{answer}}}')}"

    turns = [name for name in fields if field_paths(fields[name], "role")]
    user, answer = first_like(_LIKE_USER), first_like(_LIKE_ANSWER)
    if wanted == "context":
        remedy = 'Name one "context" or "question"'
    elif wanted != "text":
        remedy = f"Check {arg('text_field')}"
    elif turns:
        remedy = f'If "{turns[0]}" holds a conversation, rename it to "messages"'
    elif user and answer and user != answer:
        remedy = f"To read it as a conversation, pass {templates(user, answer)}"
    elif text := first_like(_LIKE_TEXT):
        remedy = f"Pass {arg('text_field', text)}"
    else:
        remedy = f"Pass {arg('text_field', 'NAME')} or, for a conversation, {templates('A', 'B')}"
    return BrokenRecord(f'no "{wanted}" field (it has {names(present)})', remedy)


def take_text(fields: dict[str, Any], wanted: Sequence[str]) -> str:
    """Remove these fields, and give their texts in this order, with a line break between."""
    paths = []
    for name in wanted:
        if (path := _find(fields, name, "text_field")) is None:
            raise missing_text(name, fields)
        paths.append(path)
    texts = [text_of(value_at(fields, path), ".".join(map(str, path))) for path in paths]
    for path in dict.fromkeys(paths):
        _remove(fields, path)
    text = texts[0] if len(texts) == 1 else "\n".join(filter(str.strip, texts))
    if len(text) > limits.DOCUMENT_CHARACTERS:
        raise too_long()
    return text


def take_id(fields: dict[str, Any], wanted: str | None) -> str | None:
    """Remove the id's field and give its value. Only a field that the user named must be there."""
    path = _find(fields, wanted or "id", "id_field")
    if path is None:
        if wanted:
            cause = f'no "{wanted}" field (it has {names(field_names(fields))})'
            raise BrokenRecord(cause, f"Check {arg('id_field')}")
        return None
    value = plain(value_at(fields, path), lambda note: None)
    _remove(fields, path)
    if isinstance(value, list | dict):
        cause = f"its id is a {type(value).__name__}"
        raise BrokenRecord(cause, f"Choose another with {arg('id_field')}")
    # A data frame with one missing id saves all the others as 1.0, 2.0, ...
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return None if value is None else str(value).strip() or None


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
