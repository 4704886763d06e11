"""From a CSV or TSV file to its records.

Every cell stays the string that the file holds: "007" is not 7, nor "NA" null.
"""

import csv
import io
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice

from prism.data.fields import field_key
from prism.errors import PrismError, arg
from prism.storage.text_files import TextFile
from training.config.reading import ReadOptions
from training.data.readers.conversations import forms_of
from training.data.readers.records import BrokenRecord, Record, missing_text

# The header is looked for in this many lines, each cut to this many characters.
_TOP_LINES, _TOP_CHARACTERS = 50, 100_000
_DELIMITERS = ",;\t|"


def read_table(
    file: TextFile, kind: str, options: ReadOptions, note: Callable[[str], None]
) -> Iterator[Record]:
    csv.field_size_limit(sys.maxsize)
    top = [
        line[:_TOP_CHARACTERS] for line in islice(file.lines(), options.header_line or _TOP_LINES)
    ]
    if not any(map(str.strip, top)):
        return
    usual = "\t" if kind == "tsv" else ","
    delimiters = options.delimiter or usual + _DELIMITERS.replace(usual, "")
    columns: list[str] = []
    if options.no_header:
        # Excel's hint, as in "sep=;", is no row.
        first = 2 if top[0].startswith("sep=") else 1
        sample = "".join(top[first - 1 :])
        delimiter, width = _find_columns(file, sample, delimiters)
        columns = [str(number) for number in range(1, width + 1)]
        is_spaced = f'{delimiter} "' in sample and f'{delimiter}"' not in sample
        if delimiter != delimiters[0]:
            note(f"{file.path} was split into {width} columns at {delimiter!r}.")
    else:
        first, delimiter = _find_header(file, top, delimiters, options)
        is_spaced = f"{delimiter} " in top[first - 1]
    if above := [line for line in top[: first - 1] if line.strip(_DELIMITERS + " \n")]:
        note(f"{file.path}: {len(above)} line(s) above the table on line {first} left out.")
    if is_spaced:
        note(f"{file.path}: spaces after each {delimiter!r} were left out, unless quoted.")
    rows = csv.reader(
        islice(file.lines(), first - 1, None),
        delimiter=delimiter,
        skipinitialspace=is_spaced,
        quoting=csv.QUOTE_NONE if options.literal_quotes else csv.QUOTE_MINIMAL,
        strict=True,
    )
    header = None
    while True:
        line = first + rows.line_num
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            problem = _bad_quote(f"a quoted cell is not closed properly ({error})")
            # A quote that is never closed swallows the rows after it, which would go uncounted.
            if first + rows.line_num > line + 1 or not columns:
                raise PrismError(f"{file.path}, line {line}: {problem}.") from None
            yield Record(f"line {line}", problem)
            continue
        if not columns:
            header = cells
            columns = _column_names(f"{file.path}, line {line}", cells, note)
        elif cells == header and len(cells) > 1:
            note(f"{file.path}: its header is repeated below, and was not taken for a document.")
        elif any(map(str.strip, cells)):
            yield Record(f"line {line}", _fields(columns, cells, delimiter))


def unpadded(cells: list[str]) -> list[str]:
    """Without the empty cells with which a spreadsheet pads a row."""
    while cells and not cells[-1].strip():
        cells = cells[:-1]
    return cells


def _cells(line: str, delimiter: str) -> list[str]:
    return unpadded(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))


def _find_header(
    file: TextFile, top: list[str], delimiters: str, options: ReadOptions
) -> tuple[int, str]:
    """The first line that names a text column or a conversation's, and its delimiter.

    Only a title may stand above it. Below a line as wide as itself, it is a row of data in which
    a cell happens to hold the column's name.
    """
    forms = [{field_key(name)} for name in options.text_fields] + list(map(set, forms_of(options)))
    widest: list[str] = []
    header_line = None
    for number, line in islice(enumerate(top, 1), (options.header_line or 1) - 1, None):
        splits = {delimiter: _cells(line, delimiter) for delimiter in delimiters}
        keys = {delimiter: set(map(field_key, cells)) for delimiter, cells in splits.items()}
        naming = [one for one in delimiters if any(form <= keys[one] for form in forms)]
        if len(naming) > 1 and len(splits[naming[0]]) > 1:
            raise _two_delimiters(file, naming)
        if naming:
            above = [] if options.header_line else top[: number - 1]
            rows = [_cells(one, naming[0]) for one in above if not one.startswith("sep=")]
            as_wide = next((row for row in rows if len(row) >= len(splits[naming[0]])), [])
            in_a_cell = len(widest) > 1 and "".join(above).count('"') % 2
            if not (as_wide or in_a_cell):
                return number, naming[0]
            widest = max(widest, as_wide, key=len)
            header_line = number
            break
        if len(widest) < 2:
            widest = max(widest, *splits.values(), key=len)
    raise PrismError(
        f"{file.path}, header: {missing_text(options.text_fields[0], dict.fromkeys(widest))}. If "
        f"it has no header, pass {arg('no_header', True)}. Otherwise, check "
        f"{arg('header_line', header_line)} and {arg('delimiter')}."
    )


def _find_columns(file: TextFile, sample: str, delimiters: str) -> tuple[str, int]:
    """With no header: the delimiter that splits most rows alike, and into how many cells."""
    widths, shares = {}, {}
    for delimiter in delimiters:
        rows = csv.reader(io.StringIO(sample), delimiter=delimiter, skipinitialspace=True)
        counts = Counter(len(row) for row in rows if unpadded(row)) or Counter([1])
        [(widths[delimiter], count)] = counts.most_common(1)
        shares[delimiter] = count / counts.total() if widths[delimiter] > 1 else 0
    best = [one for one in delimiters if shares[one] == max(shares.values()) > 0.5]
    # Text often holds commas, and seldom tabs.
    if "\t" in best:
        best = ["\t"]
    if len(best) > 1:
        raise _two_delimiters(file, best)
    delimiter = best[0] if best else delimiters[0]
    return delimiter, widths[delimiter]


def _two_delimiters(file: TextFile, found: list[str]) -> PrismError:
    return PrismError(
        f"{file.path} splits at both {found[0]!r} and {found[1]!r}. Choose with {arg('delimiter')}."
    )


def _bad_quote(cause: str) -> BrokenRecord:
    flag = arg("literal_quotes", True)
    return BrokenRecord(cause, f"Mend its quotes or, if the file never quotes cells, pass {flag}")


def _column_names(place: str, header: list[str], note: Callable[[str], None]) -> list[str]:
    columns = [name.strip() or f"column_{n}" for n, name in enumerate(unpadded(header), 1)]
    for name in columns:
        if columns.count(name) > 1:
            raise PrismError(f'{place}: two columns are named "{name}". Rename one.')
    if odd := [name for name in columns if re.fullmatch(r"\d+|.* .* .*\.", name[:200])]:
        note(f'{place} was read as the header, though "{odd[0]:.40}" looks like data.')
    return columns


def _fields(columns: list[str], cells: list[str], delimiter: str) -> dict[str, str] | BrokenRecord:
    if not len(unpadded(cells)) <= len(columns) <= len(cells):
        return BrokenRecord(
            f"it has {len(cells)} cell(s) and the table has {len(columns)} column(s)",
            f"Quote cells that hold {delimiter!r} or a line break, or check {arg('delimiter')} "
            f"and {arg('header_line')}",
        )
    # Many TSV files never quote, and then a text that opens with a quote mark runs on.
    is_tabbed = delimiter == "\t" and len(columns) > 1
    if is_tabbed and any(re.search(r"\n[^\t\n]+\t", cell) for cell in cells):
        return _bad_quote("a quoted cell seems to have swallowed the rows below")
    return dict(zip(columns, cells, strict=False))
