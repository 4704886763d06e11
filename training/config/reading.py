"""The options for reading documents, queries and tasks, and for preparing a corpus.

Each field is a keyword argument, a flag and, for `DataOptions`, a key under `data` in a config.
`scripts/flags.py` says what each is for.
"""

import codecs
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from prism import limits
from prism.data.fields import value_text
from prism.errors import arg
from training.config.settings import Count, Real, Settings, Whole, listed, path_text

HOLDOUT = 0.01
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
    text_field: FieldNames = "text"
    id_field: FieldName = None
    format: Format | None = None
    encoding: str | None = None
    separator: str | None = Field(default=None, min_length=1)
    delimiter: str | None = None
    header_line: Count | None = None
    no_header: bool = False
    literal_quotes: bool = False
    skip_broken: bool = False
    max_documents: Count | None = None

    user_template: str | None = None
    answer_template: str | None = None
    control_tokens: Literal["tokens", "text"] | None = None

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
    text_field: FieldNames = "prompt"
    control_tokens: ClassVar[None] = None  # type: ignore[misc]


class TaskOptions(ReadOptions):
    labels: Literal["index", "from-1", "letter", "text"] | None = None


class DataOptions(ReadOptions):
    tokenizer: Annotated[str | None, BeforeValidator(path_text)] = None
    vocabulary: Count = Field(default=4096, ge=257, le=limits.VOCABULARY)
    holdout: Real = Field(default=HOLDOUT, le=0.5)
    weights: Annotated[list[Annotated[Real, Field(gt=0)]], BeforeValidator(listed)] = Field(
        default=[]
    )
    exclude: Annotated[list[str], BeforeValidator(_conditions)] = Field(default=[])


class EvaluationOptions(TaskOptions):
    tokens: Whole | None = None
    context: Count | None = None
    template: str | None = None
