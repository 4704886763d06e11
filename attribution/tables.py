"""Results as rows: in a data frame, or in a CSV file in which users' text stays text."""

import csv
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from prism.storage import check_new
from prism.terminal import printable

_FORMULA_STARTS = tuple("=+-@＝＋－＠")


def new_file(path: str | os.PathLike[str], is_csv: bool) -> IO[str]:
    check_new(path)
    # Without the byte-order mark, Excel reads UTF-8 as the local code page.
    return Path(path).open("x", encoding="utf-8-sig" if is_csv else "utf-8", newline="")


class CsvRows:
    def __init__(self, file: IO[str], columns: Iterable[str]) -> None:
        self._writer = csv.DictWriter(file, list(columns), quoting=csv.QUOTE_ALL)
        self._writer.writeheader()

    def write(self, rows: Iterable[dict[str, Any]]) -> None:
        self._writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)


def _cell(value: Any) -> Any:
    if isinstance(value, dict | list):
        value = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    text = "\n".join(map(printable, value.split("\n")))
    return "'" + text if text.lstrip().startswith(_FORMULA_STARTS) else text


def frame(rows: Iterable[dict[str, Any]], columns: Iterable[str]) -> Any:
    import pandas

    return pandas.DataFrame(list(rows), columns=list(columns))
