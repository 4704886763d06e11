"""From a text file to its records: plain text, JSON and tables.

JSON and JSON Lines may each be found under the other's ending. In a table, every cell stays the
string that the file holds: "007" is not 7, nor "NA" null.
"""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import chain, islice
from typing import Any

from prism import limits
from prism.data.fields import field_key, field_paths
from prism.errors import PrismError, arg, first_line
from training.readers.conversations import forms_of
from training.readers.decoding import TextFile, is_undecodable
from training.readers.options import ReadOptions
from training.readers.records import (
    BrokenRecord,
    Record,
    missing_field,
    too_deep,
    too_long,
    undecodable,
)

_LEADING_BLANK_LINES = re.compile(r"\A\s*\n")

_BLANK = " \t\r\n\ufeff\x1a"
# What Python's json module and hand editing put into a file, in the terms of strict JSON.
_LENIENT = {"NaN": "null", "Infinity": "1e999", "\ufeff": " ", "\x1a": " "}
_LENIENT_TOKEN = re.compile("|".join(_LENIENT) + r"|,(?=\s*\])")
_UNESCAPED = re.compile(r"[\x00-\x1f\ud800-\udfff](?<!\\.)", re.DOTALL)
# Beyond this, Python cannot even print a value.
_DEEPEST_JSON = 500

_HEADER_SEARCH_LINES = 50
_HEADER_SEARCH_CHARACTERS = 1_000_000
_DELIMITERS = ",;\t|"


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
    first = next((piece.strip(_BLANK) for piece in file.pieces() if piece.strip(_BLANK)), "")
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
        elif line := line.strip(_BLANK):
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


class NoHeader(PrismError):
    """No line near the top of a table names a wanted column. `columns` is its likeliest header."""

    def __init__(self, file: TextFile, wanted: str, columns: list[str], or_line: int = 0) -> None:
        self.path, self.columns = file.path, columns
        self.remedy = f"If it has no header, pass {arg('no_header', True)}"
        where = f"check {arg('header_line')} and {arg('delimiter')}"
        if or_line:
            where = f"if line {or_line} is the header, pass {arg('header_line', or_line)}"
        self.otherwise = f"Otherwise, {where}"
        super().__init__(
            f"{file.path}, header: {missing_field(wanted, columns)}. {self.remedy}, which names "
            f"the columns 1, 2, 3. {self.otherwise}."
        )


def read_table(
    file: TextFile, kind: str, options: ReadOptions, note: Callable[[str], None]
) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.DOCUMENT_CHARACTERS))
    top = _top_lines(file, options.header_line or _HEADER_SEARCH_LINES)
    if not any(line.strip(_BLANK) for line in top):
        return
    usual = "\t" if kind == "tsv" else ","
    delimiters = options.delimiter or usual + _DELIMITERS.replace(usual, "")
    header: list[str] = []
    columns: list[str] = []
    if options.no_header:
        first = 2 if top[0].startswith("sep=") else 1
        delimiter, width, is_spaced = _find_columns(file, top[first - 1 :], delimiters, options)
        columns = [str(number) for number in range(1, width + 1)]
        if delimiter != delimiters[0]:
            note(f"{file.path} was split into {width} columns at {delimiter!r}.")
    else:
        first, delimiter = _find_any_header(file, top, delimiters, options)
        is_spaced = delimiter + " " in top[first - 1]
    if above := [line for line in top[: first - 1] if line.strip(_DELIMITERS + " \n")]:
        note(f"{file.path}: {len(above)} line(s) above the table on line {first} left out.")
    if is_spaced:
        note(
            f"{file.path}: spaces after each {delimiter!r} were left out. Quoted cells keep theirs."
        )
    rows = _rows(islice(_lines(file), first - 1, None), delimiter, is_spaced, options)
    while True:
        line = first + rows.line_num
        try:
            cells = next(rows, None)
        except csv.Error as error:
            # A quote that is never closed swallows the rows after it, which would go uncounted.
            last = first + rows.line_num - 1
            problem = _bad_quote(f"a quoted cell is not closed properly ({error})")
            if "field limit" in str(error):
                problem = too_long("Split it, or close its quotes")
            if last > line or not columns:
                raise PrismError(f"{file.path}, line {line}: {problem}.") from None
            yield Record(f"line {line}", problem)
            continue
        if cells is None:
            return
        if not columns:
            header, columns = cells, _column_names(file, cells, line)
            if not options.header_line and (odd := next(filter(_is_like_data, columns), None)):
                note(
                    f'{file.path}: line {line} was read as the header, though "{odd:.40}" looks '
                    "like data. Check that the file has a header."
                )
        elif cells == header and len(header) > 1:
            note(f"{file.path}: its header is repeated below, and was not taken for a document.")
        elif any(map(str.strip, cells)):
            yield Record(f"line {line}", _fields(columns, cells, delimiter))


def _top_lines(file: TextFile, count: int) -> list[str]:
    """Bounded in characters too, so that a file of huge lines is refused as quickly as any."""
    lines, size = [""], 0
    for piece in file.pieces():
        lines[-1] += piece
        size += len(piece)
        if size > _HEADER_SEARCH_CHARACTERS or (piece.endswith("\n") and len(lines) == count):
            break
        if piece.endswith("\n"):
            lines.append("")
    return lines


def _lines(file: TextFile) -> Iterator[str]:
    for number, line in file.lines():
        if line is None:
            raise PrismError(f"{file.path}, line {number}: {too_long()}.")
        yield "\n" if line == "\x1a" else line


def _rows(lines: Iterable[str], delimiter: str, is_spaced: bool, options: ReadOptions) -> Any:
    quoting: Any = csv.QUOTE_NONE if options.literal_quotes else csv.QUOTE_MINIMAL
    return csv.reader(
        lines, delimiter=delimiter, strict=True, skipinitialspace=is_spaced, quoting=quoting
    )


def _cells(line: str, delimiter: str) -> list[str]:
    """One line's cells, without the empty ones with which a spreadsheet pads it."""
    cells = [
        cell.strip()
        for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    ]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _find_any_header(
    file: TextFile, top: list[str], delimiters: str, options: ReadOptions
) -> tuple[int, str]:
    """One that names the text column, or else the columns of a conversation."""
    try:
        return _find_header(file, top, delimiters, options)
    except NoHeader:
        for form in forms_of(options):
            with suppress(NoHeader):
                wanted = options.model_copy(update={"text_field": form[0]})
                line, delimiter = _find_header(file, top, delimiters, wanted)
                if set(form) <= set(map(field_key, _cells(top[line - 1], delimiter))):
                    return line, delimiter
        raise


def _find_header(
    file: TextFile, top: list[str], delimiters: str, options: ReadOptions
) -> tuple[int, str]:
    """The first line that names a text column, and the delimiter under which it does.

    Only a title may stand above it. Below a line as wide as itself, it is a row of data in which
    a cell happens to hold the column's name.
    """
    wanted = set(map(field_key, options.text_fields))
    widest: list[str] = []
    for number, line in enumerate(top, 1):
        if options.header_line not in (None, number):
            continue
        splits = {d: _cells(line[:_HEADER_SEARCH_CHARACTERS], d) for d in delimiters}
        naming = [d for d, cells in splits.items() if wanted & {field_key(c[:999]) for c in cells}]
        if len(naming) > 1 and len(splits[naming[0]]) > 1:
            raise PrismError(
                f"{file.path}, line {number}: the header splits at both {naming[0]!r} and "
                f"{naming[1]!r}. Choose with {arg('delimiter')}."
            )
        if naming:
            above = [] if options.header_line else top[: number - 1]
            rows = (_cells(line, naming[0]) for line in above if not line.startswith("sep="))
            as_wide = next((row for row in rows if len(row) >= len(splits[naming[0]])), None)
            in_a_cell = len(widest) > 1 and "".join(above).count('"') % 2
            if as_wide or in_a_cell:
                raise NoHeader(
                    file, options.text_fields[0], max(widest, as_wide or [], key=len), number
                )
            return number, naming[0]
        if len(widest) < 2:
            widest = max(widest, *splits.values(), key=len)
    raise NoHeader(file, options.text_fields[0], widest)


def _find_columns(
    file: TextFile, top: list[str], delimiters: str, options: ReadOptions
) -> tuple[str, int, bool]:
    """With no header: the delimiter that splits most rows alike, and into how many cells.

    The last value says whether a space follows each delimiter.
    """
    shapes, shares = {}, {}
    for delimiter in delimiters:
        is_spaced = re.search(re.escape(delimiter) + ' "', "".join(top)) is not None and (
            re.search(re.escape(delimiter) + '"', "".join(top)) is None
        )
        rows = _rows(top, delimiter, is_spaced, options)
        widths: Counter[int] = Counter()
        while rows.line_num < len(top):
            try:
                cells = next(rows)
            except csv.Error:
                widths[0] += 1
            else:
                widths[len(cells)] += any(cell.strip(_BLANK) for cell in cells)
        width = max(widths, key=lambda width: (width > 0, widths[width]), default=0)
        shapes[delimiter] = (delimiter, width or 1, is_spaced)
        shares[delimiter] = widths[width] / max(widths.total(), 1) if width > 1 else 0
    best = [d for d in delimiters if shares[d] == max(shares.values()) > 0.5]
    # Text often holds commas, and seldom tabs.
    if len(best) > 1 and "\t" not in best:
        raise PrismError(
            f"{file.path}: its rows split at both {best[0]!r} and {best[1]!r}. Choose with "
            f"{arg('delimiter')}."
        )
    return shapes["\t" if "\t" in best else best[0] if best else delimiters[0]]


def _is_like_data(name: str) -> bool:
    return name.isdigit() or (name.endswith(".") and name.count(" ") > 1)


def _bad_quote(cause: str) -> BrokenRecord:
    flag = arg("literal_quotes", True)
    return BrokenRecord(cause, f"Mend its quotes or, if the file never quotes cells, pass {flag}")


def _column_names(file: TextFile, header: list[str], line: int) -> list[str]:
    while not header[-1].strip():
        header = header[:-1]
    columns = [name.strip() or f"column_{number}" for number, name in enumerate(header, 1)]
    if repeated := [name for name in columns if columns.count(name) > 1]:
        raise PrismError(
            f'{file.path}, line {line}: two columns are named "{repeated[0]}". Rename one.'
        )
    return columns


def _fields(columns: list[str], cells: list[str], delimiter: str) -> dict[str, str] | BrokenRecord:
    if len(cells) < len(columns) or any(map(str.strip, cells[len(columns) :])):
        return BrokenRecord(
            f"it has {len(cells)} cell(s) and the table has {len(columns)} column(s)",
            f"Quote cells that hold {delimiter!r} or a line break, or check {arg('delimiter')} "
            f"and {arg('header_line')}",
        )
    if delimiter == "\t" and len(columns) > 1 and any(map(_swallowed_rows, cells)):
        return _bad_quote("a quoted cell seems to have swallowed the rows below")
    return dict(zip(columns, cells, strict=False))


def _swallowed_rows(cell: str) -> bool:
    """Many TSV files never quote, and then a text that opens with a quote mark runs on."""
    return re.search(r"\n[^\t\n]+\t", cell) is not None
