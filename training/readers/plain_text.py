"""Text and Markdown: a document per file, or per separator."""

import re
from collections.abc import Callable, Iterator

from prism import limits
from prism.errors import PrismError
from training.readers.decoding import UNDECODABLE, TextFile, is_undecodable
from training.readers.options import ReadOptions
from training.readers.records import BrokenRecord, Record

TOO_LONG = f"it is over the limit of {limits.DOCUMENT_CHARACTERS:,} characters for a document"
_LEADING_BLANK_LINES = re.compile(r"\A\s*\n")


def read_text(
    file: TextFile, options: ReadOptions, note: Callable[[str], None]
) -> Iterator[Record]:
    separator = options.separator and options.separator.strip()
    boundary = {"blank": "", "line": None}.get(separator or "", separator)
    lines: list[str] = []
    first, size, broken, boundaries = 1, 0, False, 0
    for number, line in file.lines():
        if number == 1 and line and options.format is None:
            _refuse_json_lines(file, line, options.text_field)
        at_boundary = line is not None and line.strip() == boundary
        if not (at_boundary or broken):
            size += len(line or "")
            if problem := _problem(line, size):
                yield Record(f"line {number}", BrokenRecord(problem))
                broken = True
            elif line:
                lines.append(line)
                if separator is None and line.rstrip() == "<|endoftext|>":
                    note(f'{file.path} is one document. To split it: --separator "<|endoftext|>"')
        if at_boundary or separator == "line":
            boundaries += 1
            if not broken and (text := _trimmed(lines)):
                yield Record(f"line {first}", text)
            lines, first, size, broken = [], number + 1, 0, False
    if not broken and ((text := _trimmed(lines)) or not boundaries):
        yield Record(f"line {first}", text)
    if boundary and not boundaries:
        note(f'{file.path} has no line that is just "{boundary}", so it is one document.')


def _problem(line: str | None, size: int) -> str | None:
    if line is None or size > limits.DOCUMENT_CHARACTERS:
        return f"{TOO_LONG}. Split it with --separator"
    return UNDECODABLE if is_undecodable(line) else None


def _trimmed(lines: list[str]) -> str:
    """Editors add and drop blank lines at a file's ends, which must not change the document."""
    return _LEADING_BLANK_LINES.sub("", "".join(lines)).removesuffix("\x1a").rstrip()


def _refuse_json_lines(file: TextFile, line: str, text_field: str) -> None:
    if line.startswith("{") and line.rstrip().endswith("}") and f'"{text_field}"' in line:
        raise PrismError(
            f"{file.path} is named as text but looks like JSON Lines. Pass --format jsonl or "
            "--format text."
        )
