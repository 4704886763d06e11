"""CSV and TSV. Every cell stays the string that the file holds: "007" is not 7, nor "NA" null."""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import islice

from prism import limits
from prism.data.fields import field_key
from prism.errors import PrismError
from training.readers.decoding import TextFile
from training.readers.fields import missing_field
from training.readers.options import ReadOptions
from training.readers.plain_text import TOO_LONG
from training.readers.records import BrokenRecord, Record

_HEADER_SEARCH_LINES = 50
_DELIMITERS = ",;\t|"
_QUOTE_REMEDY = "Mend its quotes or, if the file never quotes cells, pass --literal-quotes"


class NoHeader(PrismError):
    """No line near the top names the wanted column."""


def read_table(
    file: TextFile, kind: str, options: ReadOptions, note: Callable[[str], None]
) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.DOCUMENT_CHARACTERS))
    top = [
        line or "" for _, line in islice(file.lines(), options.header_line or _HEADER_SEARCH_LINES)
    ]
    if not any(map(str.strip, top)):
        return
    header_line, delimiter = _find_header(file, top, kind, options)
    if above := [line for line in top[: header_line - 1] if line.strip(_DELIMITERS + " \n")]:
        note(f"{file.path}: {len(above)} line(s) above the header on line {header_line} left out.")
    rows = csv.reader(
        islice(_lines(file), header_line - 1, None),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=delimiter + " " in top[header_line - 1],
        quoting=csv.QUOTE_NONE if options.literal_quotes else csv.QUOTE_MINIMAL,
    )
    header: list[str] = []
    while True:
        line = header_line + rows.line_num
        try:
            cells = next(rows, None)
        except csv.Error as error:
            # A quote that is never closed swallows the rows after it, which would go uncounted.
            last = header_line + rows.line_num - 1
            problem = f"a quoted cell is not closed properly ({error}). {_QUOTE_REMEDY}"
            if last > line or not header:
                raise PrismError(f"{file.path}, line {line}: {problem}.") from None
            yield Record(f"line {line}", BrokenRecord(problem))
            continue
        if cells is None:
            return
        if not header:
            header, columns = cells, _column_names(file, cells, line)
        elif cells == header and len(header) > 1:
            note(f"{file.path}: its header is repeated below, and was not taken for a document.")
        elif any(map(str.strip, cells)):
            yield Record(f"line {line}", _fields(columns, cells, delimiter))


def _lines(file: TextFile) -> Iterator[str]:
    for number, line in file.lines():
        if line is None:
            raise PrismError(f"{file.path}, line {number}: {TOO_LONG}. Split it.")
        yield "\n" if line == "\x1a" else line


def _find_header(
    file: TextFile, top: list[str], kind: str, options: ReadOptions
) -> tuple[int, str]:
    """The first line that names the text column, and the delimiter under which it does."""
    usual = "\t" if kind == "tsv" else ","
    delimiters = options.delimiter or usual + _DELIMITERS.replace(usual, "")
    widest: list[str] = []
    for number, line in enumerate(top, 1):
        if options.header_line not in (None, number):
            continue
        splits = {
            d: next(csv.reader([line], delimiter=d, skipinitialspace=True)) for d in delimiters
        }
        naming = [
            d
            for d, cells in splits.items()
            if field_key(options.text_field) in map(field_key, cells)
        ]
        if len(naming) > 1 and len(splits[naming[0]]) > 1:
            raise PrismError(
                f"{file.path}, line {number}: the header splits at both {naming[0]!r} and "
                f"{naming[1]!r}. Choose with --delimiter."
            )
        if naming:
            return number, naming[0]
        if len(widest) < 2:
            widest = max(widest, *splits.values(), key=len)
    problem = missing_field(options.text_field, [cell.strip() for cell in widest])
    raise NoHeader(f"{file.path}, header: {problem}, or --header-line or --delimiter.")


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
            f"it has {len(cells)} cell(s) and the header has {len(columns)}. Quote cells that hold "
            f"{delimiter!r} or a line break, or check --delimiter and --header-line"
        )
    if delimiter == "\t" and len(columns) > 1 and any(map(_swallowed_rows, cells)):
        return BrokenRecord(
            f"a quoted cell seems to have swallowed the rows below. {_QUOTE_REMEDY}"
        )
    return dict(zip(columns, cells, strict=False))


def _swallowed_rows(cell: str) -> bool:
    """Many TSV files never quote, and then a text that opens with a quote mark runs on."""
    return re.search(r"\n[^\t\n]+\t", cell) is not None
