"""From a file of plain text or JSON to its records.

JSON and JSON Lines may each be found under the other's ending.
"""

import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import chain
from typing import Any

from prism import limits
from prism.data.fields import field_paths
from prism.errors import PrismError, arg, first_line
from training.readers.conversations import forms_of
from training.readers.decoding import BLANK, TextFile, is_undecodable
from training.readers.options import ReadOptions
from training.readers.records import (
    BrokenRecord,
    Record,
    too_deep,
    too_long,
    undecodable,
)

_LEADING_BLANK_LINES = re.compile(r"\A\s*\n")

# What Python's json module and hand editing put into a file, in the terms of strict JSON.
_LENIENT = {"NaN": "null", "Infinity": "1e999", "\ufeff": " ", "\x1a": " "}
_LENIENT_TOKEN = re.compile("|".join(_LENIENT) + r"|,(?=\s*\])")
_UNESCAPED = re.compile(r"[\x00-\x1f\ud800-\udfff](?<!\\.)", re.DOTALL)
# Beyond this, Python cannot even print a value.
_DEEPEST_JSON = 500


def read_text(
    file: TextFile, options: ReadOptions, note: Callable[[str], None]
) -> Iterator[Record]:
    separator = options.separator and options.separator.strip()
    boundary = {"blank": "", "line": None}.get(separator or "", separator)
    lines = io.StringIO()
    first, size, broken, boundaries = 1, 0, False, 0
    for number, line in file.lines():
        if number == 1 and line and options.format is None:
            _refuse_json_lines(file, line, options.text_fields[0])
        at_boundary = line is not None and line.strip() == boundary
        if not (at_boundary or broken):
            size += len(line or "")
            if problem := _problem(line, size):
                yield Record(f"line {number}", problem)
                broken = True
            elif line:
                lines.write(line)
                if separator is None and line.rstrip() == "<|endoftext|>":
                    note(f'{file.path} is one document. The separator "<|endoftext|>" splits it.')
        if at_boundary or separator == "line":
            boundaries += 1
            if not broken and (text := _trimmed(lines)):
                yield Record(f"line {first}", text)
            lines, first, size, broken = io.StringIO(), number + 1, 0, False
    if not broken and ((text := _trimmed(lines)) or not boundaries):
        yield Record(f"line {first}", text)
    if boundary and not boundaries:
        note(f'{file.path} has no line that is just "{boundary}", so it is one document.')


def _problem(line: str | None, size: int) -> BrokenRecord | None:
    if line is None or size > limits.DOCUMENT_CHARACTERS:
        return too_long(f"Split it with {arg('separator')}")
    return undecodable() if is_undecodable(line) else None


def _trimmed(lines: io.StringIO) -> str:
    """Editors add and drop blank lines at a file's ends, which must not change the document."""
    return _LEADING_BLANK_LINES.sub("", lines.getvalue()).removesuffix("\x1a").rstrip()


def _refuse_json_lines(file: TextFile, line: str, text_field: str) -> None:
    if line.startswith("{") and line.rstrip().endswith("}") and f'"{text_field}"' in line:
        raise PrismError(
            f"{file.path} is named as text but looks like JSON Lines. Pass "
            f"{arg('format', 'jsonl')} or {arg('format', 'text')}."
        )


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
    first = next((piece.strip(BLANK) for piece in file.pieces() if piece.strip(BLANK)), "")
    by_line = not (first == "{" or first.startswith("["))
    if kind == "json":
        by_line = by_line and not isinstance(_parse(first), BrokenRecord)
    wanted = options.text_fields + [form[0] for form in forms_of(options)]
    for record in _by_line(file) if by_line else _by_value(file):
        wrapped = _wrapped_list(record.value, wanted) if kind == "json" else None
        if wrapped is None:
            yield record
            continue
        note(f'{file.path}: the documents were read from its "{wrapped}" list.')
        for number, value in enumerate(record.value[wrapped], 1):
            yield Record(f'item {number} of "{wrapped}"', value)


def _by_line(file: TextFile) -> Iterator[Record]:
    for number, line in file.lines():
        if line is None:
            yield Record(f"line {number}", too_long())
        elif line := line.strip(BLANK):
            yield Record(f"line {number}", _parse(line.removesuffix(",")))


def _parse(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except RecursionError:
        return too_deep()
    except ValueError as error:
        return BrokenRecord(f"it is not valid JSON ({_complaint(error)})", "Mend it")


def _complaint(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return "a number is too long"


def _wrapped_list(value: Any, text_fields: Sequence[str]) -> str | None:
    """The key of the one list of records in `{"version": 2, "data": [...]}`."""
    for name in text_fields if isinstance(value, dict) else ():
        if field_paths(value, name):
            return None
        keys = [
            key
            for key, items in value.items()
            if isinstance(items, list)
            and any(isinstance(item, dict) and field_paths(item, name) for item in items)
        ]
        if len(keys) == 1:
            return keys[0]
    return None


def _by_value(file: TextFile) -> Iterator[Record]:
    """Top-level values, or the items of top-level arrays, holding one at a time in memory."""
    # The contents of each open array or object. An object's keys and values alternate.
    stack: list[list[Any]] = []
    in_array, first, start = False, 1, 0
    for line, read, events in _json_events(file):
        for event, value in events:
            if not stack:
                first = line
                if event == "end_array" or (event == "start_array" and not in_array):
                    in_array = not in_array
                    continue
            if event in ("start_map", "start_array"):
                stack.append([])
                if len(stack) > _DEEPEST_JSON:
                    raise _unskippable(file, line, too_deep())
                continue
            if event == "end_map":
                items = stack.pop()
                value = _checked_object(list(zip(items[::2], items[1::2], strict=True)))
            elif event == "end_array":
                value = stack.pop()
            elif isinstance(value, Decimal):
                value = float(value)
            if stack:
                stack[-1].append(value)
            else:
                start = read
                yield Record(f"line {first}", value)
        if read - start > limits.DOCUMENT_CHARACTERS:
            raise _unskippable(file, first if stack else line, too_long("Save it as JSON Lines"))


def _json_events(file: TextFile) -> Iterator[tuple[int, int, list[tuple[str, Any]]]]:
    """For each piece of the file: its line, the characters read so far, and ijson's events."""
    import ijson

    events = ijson.sendable_list()
    # The C backend reads half of an escaped emoji as "?", and crashes on a very long number.
    parser = ijson.get_backend("python").basic_parse_coro(events, multiple_values=True)
    line, read, is_blank = 1, 0, True
    try:
        for line, size, text in _strict_json(file.pieces()):
            read += size
            is_blank = is_blank and not text.strip()
            # To the parser, nothing means the end.
            if text:
                parser.send(text.encode())
            yield line, read, events
            events.clear()
        if not is_blank:
            parser.close()
        yield line, read, events
    except (ijson.JSONError, ValueError) as error:
        # Where the parser places a fault, it counts in the rewritten text.
        complaint = re.sub(r"( at \d+|: line \d+ column .*)$", "", first_line(error))
        if isinstance(error, ijson.IncompleteJSONError):
            complaint = "the file may be cut off"
        problem = BrokenRecord(f"it is not valid JSON ({complaint})", "Mend the file")
        raise _unskippable(file, line, problem) from None
    finally:
        with suppress(ijson.JSONError, ValueError):
            parser.close()


def _strict_json(pieces: Iterable[str]) -> Iterator[tuple[int, int, str]]:
    """Each piece's line, size and text, without what JSON Lines may hold and ijson refuses.

    That is NaN, Infinity, a comma that ends an array, and raw control characters in a string.
    """
    line, held, in_string, ended_line = 1, "", False, False
    for piece in chain(pieces, [""]):
        line += ended_line and bool(piece)
        ended_line = piece.endswith("\n")
        # With these two spelled as codes, each quote mark opens or closes a string.
        text = (held + piece).replace("\\\\", "\\u005c").replace('\\"', "\\u0022")
        # What the next piece could complete waits for it.
        unfinished = re.search(r"(\\|,\s*|[NI][a-z]*)\Z", text[-100:]) if piece else None
        held = unfinished[0] if unfinished else ""
        parts = text[: len(text) - len(held)].split('"')
        for number, part in enumerate(parts):
            in_string ^= number > 0
            if in_string:
                parts[number] = _UNESCAPED.sub(lambda match: f"\\u{ord(match[0]):04x}", part)
            else:
                parts[number] = _LENIENT_TOKEN.sub(lambda match: _LENIENT.get(match[0], ""), part)
        yield line, len(piece), '"'.join(parts)


def _unskippable(file: TextFile, line: int, problem: BrokenRecord) -> PrismError:
    return PrismError(
        f"{file.path}, line {line}: {problem}: nothing after this point can be found, so it "
        "cannot be skipped."
    )
