"""JSON Lines and JSON, streamed. Either may be found under the other's ending."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from prism import limits
from prism.data.fields import field_key
from prism.errors import PrismError
from training.readers.decoding import TextFile
from training.readers.fields import TOO_DEEP
from training.readers.options import ReadOptions
from training.readers.plain_text import TOO_LONG
from training.readers.records import BrokenRecord, Record

_BLANK = " \t\r\n\ufeff\x1a"
_NOT_BLANK = re.compile(f"[^{_BLANK}]")


def _checked_object(pairs: list[tuple[str, Any]]) -> Any:
    fields = dict(pairs)
    if len(fields) == len(pairs):
        return fields
    [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
    return BrokenRecord(f'it has the field "{repeated}" twice. Keep one')


_DECODER = json.JSONDecoder(object_pairs_hook=_checked_object, strict=False)


def read_json(
    file: TextFile, kind: str, options: ReadOptions, note: Callable[[str], None]
) -> Iterator[Record]:
    first = next((piece.strip(_BLANK) for piece in file.pieces() if piece.strip(_BLANK)), "")
    by_line = not (first == "{" or first.startswith("["))
    if kind == "json":
        by_line = by_line and not isinstance(_parse(first), BrokenRecord)
    for record in _by_line(file) if by_line else _JsonStream(file).records():
        wrapped = _wrapped_list(record.value, options.text_field) if kind == "json" else None
        if wrapped is None:
            yield record
            continue
        note(f'{file.path}: the documents were read from its "{wrapped}" list.')
        for number, value in enumerate(record.value[wrapped], 1):
            yield Record(f'item {number} of "{wrapped}"', value)


def _by_line(file: TextFile) -> Iterator[Record]:
    for number, line in file.lines():
        if line is None:
            yield Record(f"line {number}", BrokenRecord(f"{TOO_LONG}. Split it"))
        elif line := line.strip(_BLANK):
            yield Record(f"line {number}", _parse(line.removesuffix(",")))


def _parse(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except RecursionError:
        return BrokenRecord(TOO_DEEP)
    except ValueError as error:
        return BrokenRecord(f"it is not valid JSON ({_complaint(error)}). Mend it")


def _complaint(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return "a number is too long"


def _wrapped_list(value: Any, text_field: str) -> str | None:
    """The key of the one list of records in `{"version": 2, "data": [...]}`."""

    def has_text(item: Any) -> bool:
        return isinstance(item, dict) and field_key(text_field) in map(field_key, item)

    if not isinstance(value, dict) or has_text(value):
        return None
    keys = [
        key for key, items in value.items() if isinstance(items, list) and any(map(has_text, items))
    ]
    return keys[0] if len(keys) == 1 else None


class _JsonStream:
    """Top-level values, or the items of top-level arrays, holding one at a time in memory."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._pieces = file.pieces()
        self._buffer = ""
        self._at = 0
        self._line = 1

    def records(self) -> Iterator[Record]:
        while mark := self._peek():
            if mark != "[":
                yield self._value()
                continue
            self._advance(self._at + 1)
            while self._peek() != "]":
                yield self._value()
                if self._peek() == ",":
                    self._advance(self._at + 1)
                elif self._peek() != "]":
                    raise self._fail('a "," or "]" is missing; the file may be cut off')
            self._advance(self._at + 1)

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        parts, size = [self._buffer[self._at :]], 0
        for piece in self._pieces:
            parts.append(piece)
            size += len(piece)
            if size > max(len(parts[0]), 1 << 16):
                break
        self._buffer, self._at = "".join(parts), 0
        return size > 0

    def _peek(self) -> str:
        while not (match := _NOT_BLANK.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(match.start())
        return match[0]

    def _value(self) -> Record:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except RecursionError:
                raise self._fail(TOO_DEEP) from None
            except ValueError as error:
                where = getattr(error, "pos", self._at)
                may_go_on = "Unterminated" in str(error) or where > len(self._buffer) - 16
                below = self._buffer.count("\n", self._at, where)
                if len(self._buffer) - self._at > limits.DOCUMENT_CHARACTERS:
                    raise self._fail(f"{TOO_LONG}. Save it as JSON Lines") from None
                if may_go_on and self._read_more():
                    continue
                raise self._fail(f"it is not valid JSON ({_complaint(error)})", below) from None
            record = Record(f"line {self._line}", value)
            self._advance(end)
            return record

    def _fail(self, problem: str, lines_below: int = 0) -> PrismError:
        return PrismError(
            f"{self._file.path}, line {self._line + lines_below}: {problem}. Mend the file: "
            "nothing after this point can be found, so it cannot be skipped."
        )
