"""Writing each question's result to JSON Lines or CSV."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from attribution.results import COLUMNS, Attribution, result_rows
from attribution.tables import CsvRows, new_file
from prism.errors import PrismError
from prism.storage import check_new

_QUESTION_COLUMNS = ("question", "prompt", "completion")


def check_stream(path: str | os.PathLike[str] | None) -> None:
    if path is not None:
        if Path(path).suffix.lower() not in (".jsonl", ".csv"):
            raise PrismError(f"{path} ends in neither .jsonl nor .csv. Choose one for --out.")
        check_new(path)


@contextmanager
def streaming(path: str | os.PathLike[str]) -> Iterator[Callable[[Attribution], None]]:
    """Each result is on disk as soon as it is known, so a stopped audit keeps what it found."""
    is_csv = Path(path).suffix.lower() == ".csv"
    with new_file(path, is_csv) as file:
        rows = CsvRows(file, [*_QUESTION_COLUMNS, *COLUMNS]) if is_csv else None

        def write(result: Attribution) -> None:
            if rows:
                values = (result.id, result.prompt, result.completion)
                asked = dict(zip(_QUESTION_COLUMNS, values, strict=True))
                rows.write(asked | row for row in result_rows(result) or [{"kind": "none"}])
            else:
                print(json.dumps(result.to_dict(), allow_nan=False), file=file)
            file.flush()

        yield write
