"""From a CSV or TSV file to its records.

Every cell stays the string that the file holds: "007" is not 7, nor "NA" null.
"""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from prism import limits
from prism.data.fields import field_key
from prism.errors import PrismError, arg
from training.readers.conversations import forms_of
from training.readers.decoding import BLANK, TextFile
from training.readers.options import ReadOptions
from training.readers.records import (
    BrokenRecord,
    Record,
    missing_field,
    too_long,
)

_HEADER_SEARCH_LINES = 50
_HEADER_SEARCH_CHARACTERS = 1_000_000
_DELIMITERS = ",;\t|"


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
    if not any(line.strip(BLANK) for line in top):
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
                widths[len(cells)] += any(cell.strip(BLANK) for cell in cells)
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
