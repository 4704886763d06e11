"""From a file of plain text or JSON to its records.

JSON and JSON Lines may each be found under the other's ending.
"""

import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from prism import limits
from prism.data.fields import field_paths
from prism.errors import PrismError, arg
from prism.storage.text_files import TextFile, is_undecodable
from training.config.reading import ReadOptions
from training.data.readers.conversations import forms_of
from training.data.readers.records import BrokenRecord, Record, too_deep, too_long, undecodable

# Files that were joined have byte-order marks in their midst.
_BLANK = " \t\n\ufeff"
_BETWEEN_VALUES = re.compile(f"[,{_BLANK}]+")


def read_text(
    file: TextFile, options: ReadOptions, note: Callable[[str], None]
) -> Iterator[Record]:
    separator = options.separator and options.separator.strip()
    boundary = {"blank": "", "line": None}.get(separator or "", separator)
    as_record = rf'\{{(?=.*"{re.escape(options.text_fields[0])}").*\}}\s*'
    text = io.StringIO()
    problem: Record | None = None
    first = 1
    boundaries = 0
    for number, line in enumerate(file.lines(), 1):
        if number == 1 and options.format is None and re.fullmatch(as_record, line):
            raise PrismError(
                f"{file.path} is named as text but looks like JSON Lines. Pass "
                f"{arg('format', 'jsonl')} or {arg('format', 'text')}."
            )
        if separator is None and line.rstrip() == "<|endoftext|>":
            note(f'{file.path} is one document. The separator "<|endoftext|>" splits it.')
        at_boundary = line.strip() == boundary
        if not (at_boundary or problem):
            text.write(line)
            if text.tell() > limits.DOCUMENT_CHARACTERS:
                problem = Record(f"line {number}", too_long(f"Split it with {arg('separator')}"))
            elif is_undecodable(line):
                problem = Record(f"line {number}", undecodable())
            if problem:
                yield problem
        if at_boundary or separator == "line":
            if not problem and (document := _trimmed(text)):
                yield Record(f"line {first}", document)
            text = io.StringIO()
            problem = None
            first = number + 1
            boundaries += 1
    if not problem and ((document := _trimmed(text)) or not boundaries):
        yield Record(f"line {first}", document)
    if boundary and not boundaries:
        note(f'{file.path} has no line that is just "{boundary}", so it is one document.')


def _trimmed(text: io.StringIO) -> str:
    """Editors add and drop blank lines at a file's ends, which must not change the document."""
    return re.sub(r"\A\s*\n", "", text.getvalue()).rstrip()


def _checked_object(pairs: list[tuple[str, Any]]) -> Any:
    fields = dict(pairs)
    if len(fields) == len(pairs):
        return fields
    [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
    return BrokenRecord(f'it has the field "{repeated}" twice', "Keep one")


_DECODER = json.JSONDecoder(object_pairs_hook=_checked_object, strict=False)


def read_json(
    file: TextFile, kind: str, options: ReadOptions, note: Callable[[str], None]
) -> Iterator[Record]:
    first = next(filter(None, (line.strip(_BLANK) for line in file.lines())), "")
    by_line = not (first == "{" or first.startswith("["))
    if kind == "json":
        by_line = by_line and not isinstance(_parse(first), BrokenRecord)
    wanted = options.text_fields + [form[0] for form in forms_of(options)]
    for record in _by_line(file) if by_line else _by_value(file):
        if kind == "json" and (key := _list_of_records(record.value, wanted)):
            note(f'{file.path}: the documents were read from its "{key}" list.')
            for number, value in enumerate(record.value[key], 1):
                yield Record(f'item {number} of "{key}"', value)
        else:
            yield record


def _list_of_records(value: Any, wanted: list[str]) -> str | None:
    """The key of the one list of records in `{"version": 2, "data": [...]}`."""
    for name in wanted if isinstance(value, dict) else ():
        if field_paths(value, name):
            return None
        keys = [key for key, one in value.items() if type(one) is list and field_paths(one, name)]
        if len(keys) == 1:
            return keys[0]
    return None


def _by_line(file: TextFile) -> Iterator[Record]:
    for number, line in enumerate(file.lines(), 1):
        if line := line.strip(_BLANK):
            yield Record(f"line {number}", _parse(line.removesuffix(",")))


def _parse(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        return _invalid(error)


def _invalid(error: Exception) -> BrokenRecord:
    if isinstance(error, RecursionError):
        return too_deep()
    complaint = "a number is too long"
    if isinstance(error, json.JSONDecodeError):
        complaint = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return BrokenRecord(f"it is not valid JSON ({complaint})", "Mend it")


def _by_value(file: TextFile) -> Iterator[Record]:
    """Top-level values, or the items of top-level arrays. The file's text is held in memory."""
    text = "".join(file.lines())
    start = 0
    line = 1
    in_array = needs_comma = False
    while start < len(text):
        if gap := _BETWEEN_VALUES.match(text, start):
            needs_comma &= "," not in gap[0]
            end = gap.end()
        elif text[start] == ("]" if in_array else "["):
            in_array = not in_array
            needs_comma = False
            end = start + 1
        else:
            try:
                if needs_comma:
                    raise json.JSONDecodeError("Expecting ',' delimiter", text, start)
                value, end = _DECODER.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                place = f"{file.path}, line {getattr(error, 'lineno', line)}"
                raise PrismError(f"{place}: {_invalid(error)}: it cannot be skipped.") from None
            needs_comma = in_array
            yield Record(f"line {line}", value)
        line += text.count("\n", start, end)
        start = end
    if in_array:
        raise PrismError(f"{file.path}, line {line}: its array is cut off. Copy the file again.")
