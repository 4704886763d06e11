"""What attribution, audits and edits return, and their tables. In CSV, users' text stays text."""

import csv
import json
import os
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from html import escape
from typing import IO, Any

from attribution.page import framed_html
from prism.edits.edit import Edit
from prism.storage.files import check_new, creating
from prism.terminal import printable, shown

_SOURCE_COLUMNS = (
    *("id", "score", "share", "document", "title", "origin", "start", "text", "metadata"),
    *("copies", "verbatim_tokens", "declared", "with_loss"),
)
COLUMNS = ("kind", "method", *_SOURCE_COLUMNS)
# Without the byte-order mark, Excel reads UTF-8 as the local code page.
CSV_ENCODING = "utf-8-sig"
_FORMULA_STARTS = tuple("=+-@＝＋－＠")


@dataclass(frozen=True, kw_only=True)
class Link:
    """A prototype that both the query and a source's best passage use.

    `share` is its part of the cosine of their profiles. `tokens` are those of the query in whose
    prediction it weighs most. On a memory, `share` is its part of the passage's positive nats.
    """

    id: int
    share: float
    tokens: list[str]


@dataclass(frozen=True, kw_only=True)
class Source:
    """A passage, a document or a metadata value, shown by its best passage.

    `score` sums its tokens, each as often as it had a loss, and `by_token` splits it by the
    result's `tokens`. `share` is its part of all the scores of its sign. `text` is the document's
    own, from character `start`; `marks` are the [start, end) in `text` of the tokens that scored.
    `times_trained` counts how often the best one was trained on. `copies` names other documents
    with the same text, whose scores are included. `verbatim_tokens` is its longest verbatim match,
    or 0. `place` is the corpus's fingerprint and the document's number in it.

    `with_loss` are the [start, end) in `text` of what had a loss; a prompt is read without one.
    A `declared` source was trained on elsewhere, by the user's word.
    `prototypes` link it to the query, strongest first. `profile`, `change` and `ledger` give them.
    On a memory, `nats` is the score: what it added to the completion's log-probability. `by_token`
    is then empty.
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
    by_token: list[float]
    copies: list[str]
    verbatim_tokens: int
    place: tuple[str, int]
    declared: bool
    with_loss: list[tuple[int, int]]
    prototypes: list[Link]
    nats: float | None = None


@dataclass(frozen=True, kw_only=True)
class TokenScore:
    """One token that was asked about. `against` marks those of the other completion.

    `support` and `opposition` sum its positive and its negative scores, over the sources if the
    index has any, or else over the evidence. `occurrences` counts its entries there.
    `residual_share` is `|residual| / (|residual| + |prototypes' contributions|)` in its logit.
    On a memory that is None. `gain` is the token's part of the result's, and on a memory it is also
    the token's `support` or its `opposition`.
    """

    token: str
    token_id: int
    against: bool
    probability: float
    residual_share: float | None
    support: float
    opposition: float
    occurrences: int
    gain: float | None = None


@dataclass(frozen=True, kw_only=True)
class Verbatim:
    """A run of `tokens` tokens that stands in a document as it does in the question.

    `completion_tokens` of them are in the completion. The rest are as in `Source`.
    """

    tokens: int
    completion_tokens: int
    text: str
    marks: list[tuple[int, int]]
    start: int
    document: str
    title: str | None
    trained: bool
    place: tuple[str, int]


@dataclass(frozen=True, kw_only=True)
class Attribution:
    """`sources` and `opposing` hold only text that the model trained on, strongest first.

    Other indexed text is in `evidence` and `opposing_evidence`. `meaning` says how to read the
    scores. `bounded` says that not everything which could score was read. `indexed_share` is the
    part of the training tokens that the index holds. `stands_out` says that some text is more like
    the query than chance explains. Only `profile` and `change` tell. `context` has the ids of the
    tokens that were read before the first of `tokens`. `top` is the count that was asked for, if
    any.

    The last four are None without a base model. `gain` is the completion's log-probability less the
    base's. `blamed` has the ids of the records that account for it, perhaps none, and
    `blamed_places` their places. On a memory, all the records' nats sum to the gain, but for what
    is `unexplained`.
    """

    method: str
    by: str
    id: str | None
    prompt: str
    completion: str
    against: str | None
    sources: list[Source]
    opposing: list[Source]
    evidence: list[Source]
    opposing_evidence: list[Source]
    verbatim: list[Verbatim]
    context: list[int]
    tokens: list[TokenScore]
    residual_share: float | None
    indexed_share: float | None
    bounded: bool
    meaning: str
    notes: list[str]
    stands_out: bool | None = None
    top: int | None = None
    gain: float | None = None
    unexplained: float | None = None
    blamed: list[str] | None = None
    blamed_places: list[tuple[str, int]] | None = None

    def to_dict(self) -> dict[str, Any]:
        """What the command's `--json` prints."""
        return asdict(self)

    def to_frame(self) -> Any:
        """A pandas data frame with a row for each result."""
        return frame(result_rows(self), COLUMNS)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """A new file with a row for each result. No cell can be taken for a formula."""
        check_new(path)
        with creating(path) as new, new.open("w", encoding=CSV_ENCODING, newline="") as file:
            CsvRows(file, COLUMNS).write(result_rows(self))

    def _repr_html_(self) -> str:
        asked = "".join(token.token for token in self.tokens if not token.against)
        if asked not in self.completion:
            # A token that is part of a character is labelled by its bytes.
            spelled = re.sub(
                rb"\\x([89a-f][0-9a-f])",
                lambda byte: bytes.fromhex(byte[1].decode()),
                asked.encode(),
            )
            asked = spelled.decode(errors="ignore")
        before = self.completion[: max(0, self.completion.find(asked))]
        tokens = [{"text": asked}]
        if self.against:
            tokens.append({"text": f" (rather than{self.against})"})
        traces = {f"0:{len(tokens)}": {"by": {"passage": self.to_dict()}}}
        shown = {"prompt": self.prompt + before, "tokens": tokens, "traces": traces}
        return framed_html({"run": {"fields": []}, "cards": {}} | shown)


def result_rows(result: Attribution) -> list[dict[str, Any]]:
    listed = result.sources + result.opposing + result.evidence + result.opposing_evidence
    return [
        {"kind": "source" if found.trained else "evidence", "method": result.method}
        | {name: getattr(found, name) for name in _SOURCE_COLUMNS}
        for found in listed
    ]


@dataclass(frozen=True, kw_only=True)
class Total:
    """One document or field value, over all the questions. Intervals are 95%, over questions.

    `score` is the mean for a question, support less opposition. `share` is the mean of its share
    in each question's support, so a long question counts no more than a short one.
    `score_per_token` divides by its `indexed_tokens`. `enrichment` is its share over its share for
    the control questions; it, or the top of its interval, is None where that is 0.
    """

    id: str
    score: float
    score_interval: list[float] | None
    share: float
    share_interval: list[float] | None
    indexed_tokens: int
    score_per_token: float
    control_share: float | None
    enrichment: float | None
    enrichment_interval: list[float | None] | None


@dataclass(frozen=True, kw_only=True)
class Audit:
    """Totals by share, of the sources and of the evidence. `verbatim` counts flagged questions."""

    method: str
    by: str
    questions: int
    controls: int
    verbatim: int
    sources: list[Total]
    evidence: list[Total]
    bounded: bool
    meaning: str
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        """What the command's `--json` prints."""
        return asdict(self)

    def to_frame(self) -> Any:
        """A pandas data frame with a row for each total."""
        kinds = (("source", self.sources), ("evidence", self.evidence))
        rows = ({"kind": kind} | asdict(total) for kind, totals in kinds for total in totals)
        return frame(rows, ["kind", *(one.name for one in fields(Total))])

    def _repr_html_(self) -> str:
        totals = self.to_frame().map(lambda cell: shown(cell) if isinstance(cell, str) else cell)
        table = totals.to_html(index=False, float_format="{:.3g}".format)
        remarks = "".join(f"<p>{escape(shown(text))}</p>" for text in (self.meaning, *self.notes))
        # Jupyter would read text between dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}{remarks}</div>'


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


@dataclass(frozen=True)
class FoundEdit:
    """An edit, and what was measured of it. `report` is what the command's `--json` prints."""

    edit: "Edit"
    report: dict[str, Any]
