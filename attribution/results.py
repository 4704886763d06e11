"""What `attribute` returns."""

import csv
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from prism.errors import PrismError
from prism.terminal import printable


@dataclass(frozen=True, kw_only=True)
class Source:
    """A passage, a document or a metadata value, shown by its best passage.

    `score` is the sum over its tokens, and `share` its part of all the positive scores in its
    list. `text` is the document's own, from character `start`; `marks` are the [start, end) in
    `text` of the tokens that matched. `times_trained` counts how often the best one was trained on.
    """

    id: str
    score: float
    share: float
    text: str
    marks: list[tuple[int, int]]
    start: int
    document: str
    title: str | None
    origin: str
    metadata: dict[str, Any]
    trained: bool
    times_trained: int


@dataclass(frozen=True, kw_only=True)
class Attribution:
    """`sources` holds only text that the model trained on; other indexed text is `evidence`.

    Both are best first. `bounded` says that not every matching entry was read, so that totals
    are understated.
    """

    method: str
    by: str
    prompt: str
    completion: str
    sources: list[Source]
    evidence: list[Source]
    bounded: bool
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """A new file with a row for each result. No cell can be taken for a formula."""
        rows = [
            {"kind": "source" if result.trained else "evidence", "method": self.method}
            | {name: _cell(getattr(result, name)) for name in _CSV_FIELDS}
            for result in (*self.sources, *self.evidence)
        ]
        if Path(path).exists():
            raise PrismError(f"{path} already exists. Choose another name, or remove it.")
        # Without the byte-order mark, Excel reads UTF-8 as the local code page.
        with Path(path).open("x", encoding="utf-8-sig", newline="") as file:
            writer = csv.DictWriter(file, ["kind", "method", *_CSV_FIELDS], quoting=csv.QUOTE_ALL)
            writer.writeheader()
            writer.writerows(rows)


_CSV_FIELDS = ("id", "score", "share", "document", "title", "origin", "start", "text", "metadata")
_FORMULA_STARTS = tuple("=+-@＝＋－＠")


def _cell(value: Any) -> Any:
    if isinstance(value, dict):
        value = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    text = "\n".join(map(printable, value.split("\n")))
    return "'" + text if text.lstrip().startswith(_FORMULA_STARTS) else text
