"""The flags that several commands share, and the kinds of value that flags take."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter
from cyclopts.validators import LimitedChoice

__all__ = ["Parameter"]


def read_by(read: Callable[[str], Any], metavar: str) -> Parameter:
    """One word, which `read` turns into the value or refuses with a ValueError."""
    return Parameter(
        converter=lambda _, words: read(words[-1].value),
        metavar=metavar,
        n_tokens=1,
        accepts_keys=False,
    )


def each_read_by(read: Callable[[str], Any], metavar: str) -> Parameter:
    """The same, for a flag that may be repeated."""
    return Parameter(converter=lambda _, words: [read(one.value) for one in words], metavar=metavar)


def one_of(least: int = 0) -> Parameter:
    """Of the flags that share this mark, no more than one may be given."""
    return Parameter(group=("Parameters", Group(validator=LimitedChoice(least, 1))))


def given(**flags: Any) -> dict[str, Any]:
    """A flag that was left out leaves the library its own default."""
    return {name: one for name, one in flags.items() if one is not None and one is not False}


def _whole_number(text: str) -> int:
    """cyclopts would round 2.5."""
    try:
        return int(text)
    except ValueError:
        raise ValueError(f'"{text}" is not a whole number. Give one, in digits.') from None


def _share(text: str) -> float:
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        raise ValueError(f'"{text}" is not a share. Give one such as 0.05 or 5%.') from None


def prototype_ids(text: str) -> list[int]:
    ids = text.replace(",", " ").split()
    if not ids or not all(one.isascii() and one.isdigit() for one in ids):
        raise ValueError(f'"{text}" is not a list of prototypes. Give their ids, such as 12,340.')
    return list(map(int, ids))


def _run_folder(text: str) -> Path:
    if not Path(text).is_dir():
        cause = "is not a folder" if Path(text).exists() else "does not exist"
        raise ValueError(f"{text} {cause}. Give a folder that prism train wrote.")
    return Path(text)


def _file(text: str) -> Path:
    if not Path(text).is_file():
        raise ValueError(f"{text} is not a file. Check the path.")
    return Path(text)


def _pair(text: str) -> str:
    if "=" not in text or not text.partition("=")[0].strip():
        raise ValueError(f'"{text}" names no field. Give FIELD=VALUE.')
    return text


def by_field(pairs: list[str] | None) -> dict[str, list[str]] | None:
    """Repeated FIELD=VALUE, as a mapping from each field to its values."""
    values: dict[str, list[str]] = {}
    for pair in pairs or ():
        field, _, value = pair.partition("=")
        values.setdefault(field.strip(), []).append(value)
    return values or None


Whole = Annotated[int, read_by(_whole_number, "N")]
# The library reads these, as it does in a config: 5M, 3e-4, 10%.
Number = Annotated[str, Parameter(metavar="N")]
Share = Annotated[float, read_by(_share, "SHARE")]
Ids = Annotated[list[int], read_by(prototype_ids, "IDS")]
Several = Annotated[list[str], Parameter(consume_multiple=1)]
Pairs = Annotated[list[str], each_read_by(_pair, "FIELD=VALUE")]
Method = Literal["change", "profile", "influence", "curvature", "similarity", "ledger"]
Run = Annotated[Path, read_by(_run_folder, "RUN"), Parameter(help="a folder made by prism train")]
Edits = Annotated[list[Path], each_read_by(_file, "FILE"), Parameter(name="--edit")]
Data = Annotated[
    Several, Parameter(help="files, folders, globs, a prepared corpus or hf:NAME[:CONFIG[:SPLIT]]")
]
Changes = Annotated[
    list[str], Parameter(name="--set", metavar="KEY=VALUE", help="change any config key")
]

_ASKED = one_of(least=1)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Prompt:
    """
    Args:
        prompt: the text before
        messages: or: a conversation, as JSON
        chat: --prompt is a user's turn, in the model's chat template
    """

    prompt: Annotated[str | None, _ASKED] = None
    messages: Annotated[Path | None, _ASKED] = None
    chat: bool = False

    def read(self) -> Any:
        if self.messages is None:
            return self.prompt
        from training import read_messages

        return read_messages(self.messages)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Questions:
    """
    Args:
        questions: a file of records, each with a "prompt" and a "completion"
        messages: or: a file of conversations
        chat: each prompt is a user's turn, in the model's chat template
    """

    questions: Annotated[str | None, _ASKED] = None
    messages: Annotated[Path | None, _ASKED] = None
    chat: bool = False

    def read(self, **options: Any) -> Any:
        from training.data.readers.questions import read_conversations, read_questions

        if self.questions is None:
            return read_conversations(self.messages)
        return read_questions(self.questions, **options)


@Parameter(name="*", group="Searching")
@dataclass(frozen=True, kw_only=True)
class Search:
    """
    Args:
        method: how sources are scored (default: what suits the run)
        where: only documents with this value; may be repeated
        exclude: leave out documents with this value; may be repeated
        entries: how much of the index to read for a question
        exhaustive: read all that could score; slower
        max_new_tokens: of a completion that is left to the model (default: 8, or 64 in a chat)
    """

    method: Method | None = None
    where: Pairs | None = None
    exclude: Pairs | None = None
    entries: Whole | None = None
    exhaustive: bool = False
    max_new_tokens: Whole | None = None

    def settings(self) -> dict[str, Any]:
        return asdict(self) | {"where": by_field(self.where), "exclude": by_field(self.exclude)}


@dataclass(frozen=True, kw_only=True)
class _Files:
    """
    Args:
        format: text, jsonl, json, csv, tsv, parquet or arrow (default: by the file's ending)
        encoding: such as cp1251 (default: UTF-8, UTF-16 or Windows-1252)
        delimiter: between cells: one character, or "tab" (default: detected)
        header_line: the line of a table's header (default: detected)
        no_header: a table has no header: its columns are named 1, 2, 3
        literal_quotes: quote marks in a table are only text
        skip_broken: count broken records instead of stopping
    """

    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header_line: Number | None = None
    no_header: bool = False
    literal_quotes: bool = False
    skip_broken: bool = False

    def options(self) -> dict[str, Any]:
        """For the readers, which check them."""
        return given(**asdict(self))


@Parameter(name="*", group="Reading files")
@dataclass(frozen=True, kw_only=True)
class ReadingQuestions(_Files):
    """
    Args:
        text_field: the field or column that holds the text or prompt; repeat it to join several
        id_field: the field that names a record (default: "id", if present)
        separator: in text files, the line between records, or "line", or "blank" for paragraphs
        user_template: makes a conversation of other fields, such as "Sum up: {body}"
        answer_template: the answer in that conversation, such as "{title}"
    """

    text_field: list[str] | None = None
    id_field: str | None = None
    separator: str | None = None
    user_template: str | None = None
    answer_template: str | None = None


@dataclass(frozen=True, kw_only=True)
class Reading(ReadingQuestions):
    """
    Args:
        max_documents: read at most this many documents from each origin
        control_tokens: "tokens" for text that was templated beforehand, or else "text"
    """

    control_tokens: str | None = None
    max_documents: Number | None = None


@dataclass(frozen=True, kw_only=True)
class Preparing(Reading):
    """
    Args:
        tokenizer: a hub name, folder or tokenizer.json (default: the model's own, or a new BPE)
        holdout: the share of documents held out (default: 0.01)
        weights: each origin's share of the training tokens (default: its size)
        exclude: leave out documents with this value; may be repeated
    """

    tokenizer: str | None = None
    holdout: Number | None = None
    weights: Several | None = None
    exclude: Pairs | None = None


@Parameter(name="*", group="Reading files")
@dataclass(frozen=True, kw_only=True)
class ReadingTasks(_Files):
    """
    Args:
        labels: index, from-1, letter or text (default: detected)
        max_documents: read at most this many items
    """

    labels: str | None = None
    max_documents: Number | None = None
