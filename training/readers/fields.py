"""From a record's fields to a document's text, id and metadata."""

import datetime
import math
import shlex
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from prism import limits
from prism.data.fields import field_key
from training.readers.decoding import UNDECODABLE, is_undecodable
from training.readers.options import ReadOptions
from training.readers.plain_text import TOO_LONG
from training.readers.records import BrokenRecord, names

TOO_DEEP = f"it is nested deeper than the limit of {limits.NESTING_DEPTH}. Flatten it"
_LIKELY_TEXT_FIELDS = ("content", "body", "story", "article", "document", "sentence", "passage")


def missing_field(wanted: str, present: Iterable[str]) -> str:
    present = list(present)
    likely = [name for name in present if field_key(name) in (*_LIKELY_TEXT_FIELDS, "text")]
    example = shlex.quote(likely[0]) if likely else "NAME"
    return f'no "{wanted}" field (it has {names(present)}). Pass --text-field {example}'


def split_record(
    value: Any, options: ReadOptions, note: Callable[[str], None]
) -> tuple[str, str | None, dict[str, Any]]:
    """A record's text, its id if it has one, and its metadata. Raises `BrokenRecord`."""
    if isinstance(value, BrokenRecord):
        raise value
    if value is None or isinstance(value, str):
        return text_of(value, options.text_field), None, {}
    if not isinstance(value, Mapping):
        raise BrokenRecord(f"it is a {type(value).__name__}. Give a string or an object")
    fields = {str(name): item for name, item in value.items()}
    text_name = find_field(fields, options.text_field, "--text-field")
    if text_name is None:
        raise BrokenRecord(missing_field(options.text_field, fields))
    id_name = find_field(fields, options.id_field or "id", "--id-field")
    if id_name is None and options.id_field:
        raise BrokenRecord(
            f'no "{options.id_field}" field (it has {names(fields)}). Check --id-field'
        )
    text = text_of(fields.pop(text_name), text_name)
    identifier = _identifier(_plain(fields.pop(id_name, None), note)) if id_name else None
    metadata: dict[str, Any] = {}
    keys = [field_key(name) for name in fields]
    for key, (name, item) in zip(keys, fields.items(), strict=True):
        item = _plain(item, note)
        item = item.strip() if isinstance(item, str) else item
        # Formats differ in how they spell "nothing", and must not differ in the corpus.
        if item is not None and item != "":
            metadata[_plain(name if keys.count(key) > 1 else key, note)] = item
    return text, identifier, dict(sorted(metadata.items()))


def find_field(fields: dict[str, Any], wanted: str, flag: str) -> str | None:
    if wanted in fields:
        return wanted
    matches = [name for name in fields if field_key(name) == field_key(wanted)]
    if len(matches) > 1:
        raise BrokenRecord(f'{names(matches)} could each be "{wanted}". Choose with {flag}')
    return matches[0] if matches else None


def text_of(value: Any, name: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    elif isinstance(value, int | float) and not isinstance(value, bool):
        value = str(value)
    if not isinstance(value, str):
        raise BrokenRecord(
            f'its "{name}" is a {type(value).__name__}, not text. Mend it, or check --text-field'
        )
    if len(value) > limits.DOCUMENT_CHARACTERS:
        raise BrokenRecord(f"{TOO_LONG}. Split it")
    if is_undecodable(value):
        raise BrokenRecord(UNDECODABLE)
    return value


def _identifier(value: Any) -> str | None:
    if isinstance(value, list | dict):
        raise BrokenRecord(f"its id is a {type(value).__name__}. Choose another with --id-field")
    # A data frame with one missing id saves all the others as 1.0, 2.0, ...
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return None if value is None else str(value).strip() or None


def _plain(value: Any, note: Callable[[str], None], depth: int = 1) -> Any:
    """The value as JSON can hold it."""
    if isinstance(value, str):
        if is_undecodable(value):
            raise BrokenRecord(UNDECODABLE)
        return value
    if value is None or isinstance(value, bool | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if isinstance(value, BrokenRecord):
        raise value
    if depth > limits.NESTING_DEPTH:
        raise BrokenRecord(TOO_DEEP)
    if isinstance(value, Mapping):
        return {
            _plain(str(key), note): _plain(item, note, depth + 1) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_plain(item, note, depth + 1) for item in value]
    if isinstance(value, bytes):
        note("Binary fields, such as images, were left out of the metadata.")
        return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return _plain(value.tolist(), note, depth + 1) if hasattr(value, "tolist") else str(value)
