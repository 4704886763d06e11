"""The options for reading documents, queries and tasks, and for preparing a corpus.

Each field is a keyword argument, a flag and, for `DataOptions`, a key under `data` in a config.
Every command's help imports this module, so it imports nothing heavy.
"""

import codecs
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from prism import limits
from prism.data.fields import value_text
from prism.errors import arg
from training.settings import Count, Real, Settings, Whole, listed, path_text

HOLDOUT = 0.01
NOT_FOR_TASKS = (
    *("text_field", "id_field", "separator"),
    *("user_template", "answer_template", "control_tokens"),
)
Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"]


def _field_name(value: Any) -> Any:
    """The columns of a table with no header have numbers for names."""
    return str(value) if type(value) is int else value


def _field_names(value: Any) -> str | list[str]:
    """One name stays a string, as stored configs and corpora have it."""
    given = [_field_name(name) for name in (value if isinstance(value, list | tuple) else [value])]
    if not given or not all(isinstance(name, str) for name in given):
        raise ValueError("should be a field's name, or a list of names")
    given = list(dict.fromkeys(given))
    return given[0] if len(given) == 1 else given


def _conditions(value: Any) -> Any:
    """From Python, a mapping from fields to a value or a list of values will do too."""
    if isinstance(value, Mapping):
        return [f"{name}={value_text(one)}" for name in value for one in listed(value[name])]
    if not all(isinstance(one, str) and "=" in one[1:] for one in listed(value)):
        raise ValueError("should be FIELD=VALUE")
    return listed(value)


FieldName = Annotated[str | None, BeforeValidator(_field_name)]
FieldNames = Annotated[str | list[str], BeforeValidator(_field_names)]


class ReadOptions(Settings):
    text_field: FieldNames = Field(
        default="text",
        description="the field or column that holds the text; repeat it to join several",
    )
    id_field: FieldName = Field(
        default=None, description='the field that names a document (default: "id", if present)'
    )
    format: Format | None = Field(
        default=None,
        description="text, jsonl, json, csv, tsv, parquet or arrow (default: by the file's ending)",
    )
    encoding: str | None = Field(
        default=None, description="such as cp1251 (default: UTF-8, UTF-16 or Windows-1252)"
    )
    separator: str | None = Field(
        default=None,
        min_length=1,
        description='in text files, the line between documents, or "line" or "blank" for a '
        "document per line or paragraph (default: a document per file)",
    )
    delimiter: str | None = Field(
        default=None, description='between cells: one character, or "tab" (default: detected)'
    )
    header_line: Count | None = Field(
        default=None, description="the line of a table's header (default: detected)"
    )
    no_header: bool = Field(
        default=False, description="a table has no header: its columns are named 1, 2, 3"
    )
    literal_quotes: bool = Field(default=False, description="quote marks in a table are only text")
    skip_broken: bool = Field(default=False, description="count broken records instead of stopping")
    max_documents: Count | None = Field(
        default=None, description="read at most this many documents from each origin"
    )

    user_template: str | None = Field(
        default=None, description='makes a conversation of other fields: such as "Sum up: {body}"'
    )
    answer_template: str | None = Field(
        default=None, description='the answer in that conversation, such as "{title}"'
    )
    control_tokens: Literal["tokens", "text"] | None = Field(
        default=None,
        description='in a text, these are "tokens" if it was templated beforehand, or else "text"',
    )

    @property
    def text_fields(self) -> list[str]:
        return listed(self.text_field)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.no_header and self.header_line:
            raise ValueError(f"give {arg('no_header', True)} or {arg('header_line')}, not both")
        if bool(self.user_template) != bool(self.answer_template):
            raise ValueError(f"give both {arg('user_template')} and {arg('answer_template')}")
        if self.user_template and self.text_field not in ("text", "prompt"):
            raise ValueError(f"give {arg('text_field')} or the two templates, not both")
        return self

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        if name is None:
            return None
        try:
            "".encode(name)
            return codecs.lookup(name).name
        except LookupError:
            raise ValueError("should name an encoding, such as utf-8 or cp1252") from None

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, delimiter: str | None) -> str | None:
        if delimiter in ("tab", "\\t"):
            return "\t"
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
            raise ValueError('should be one character, or "tab"')
        return delimiter


class QuestionOptions(ReadOptions):
    text_field: FieldNames = Field(
        default="prompt", description="the field that holds the prompt; repeat it to join several"
    )
    id_field: FieldName = Field(
        default=None, description='the field that names a question (default: "id", if present)'
    )
    separator: str | None = Field(
        default=None, min_length=1, description="in text files (default: a prompt per line)"
    )
    control_tokens: ClassVar[None] = None  # type: ignore[misc]


class TaskOptions(ReadOptions):
    labels: Literal["index", "from-1", "letter", "text"] | None = Field(
        default=None, description="index, from-1, letter or text (default: detected)"
    )


class DataOptions(ReadOptions):
    tokenizer: Annotated[str | None, BeforeValidator(path_text)] = Field(
        default=None, description="a hub name, folder or tokenizer.json (default: train a BPE)"
    )
    vocabulary: Count = Field(
        default=4096, ge=257, le=limits.VOCABULARY, description="the size of the BPE to train"
    )
    holdout: Real = Field(default=HOLDOUT, le=0.5, description="the share of documents held out")
    weights: Annotated[list[Annotated[Real, Field(gt=0)]], BeforeValidator(listed)] = Field(
        default=[], description="each origin's share of the training tokens (default: its size)"
    )
    exclude: Annotated[list[str], BeforeValidator(_conditions)] = Field(
        default=[], description="leave out documents with this value; may be repeated"
    )


class EvaluationOptions(TaskOptions):
    tokens: Whole | None = Field(
        default=None,
        description="the most tokens of text to read (default: 100k, or 10k with only tasks)",
    )
    context: Count | None = Field(
        default=None, description="the tokens in a sequence (default: as the run was trained)"
    )
    template: str | None = Field(
        default=None, description=r'the prompt (default: "Question: {context}\nAnswer:")'
    )
