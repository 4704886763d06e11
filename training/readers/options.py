"""How to read users' text. Each field is a flag, and a key under `data` in a config."""

import codecs
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, field_validator

from prism import limits
from training.settings import Count, Real, Settings, Whole, listed, path_text

Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"]


class ReadOptions(Settings):
    text_field: str = Field(default="text", description="the field or column that holds the text")
    id_field: str | None = Field(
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
    literal_quotes: bool = Field(default=False, description="quote marks in a table are only text")
    skip_broken: bool = Field(default=False, description="count broken records instead of stopping")
    max_documents: Count | None = Field(
        default=None, description="read at most this many documents from each --data"
    )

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
    text_field: str = Field(default="prompt", description="the field that holds the prompt")
    id_field: str | None = Field(
        default=None, description='the field that names a question (default: "id", if present)'
    )
    separator: str | None = Field(
        default=None, min_length=1, description="in text files (default: a prompt per line)"
    )


class TaskOptions(ReadOptions):
    labels: str | None = Field(
        default=None, description="index, from-1, letter or text (default: detected)"
    )


class DataOptions(ReadOptions):
    tokenizer: Annotated[str | None, BeforeValidator(path_text)] = Field(
        default=None, description="a hub name, folder or tokenizer.json (default: train a BPE)"
    )
    vocabulary: Count = Field(
        default=4096, ge=257, le=limits.VOCABULARY, description="the size of the BPE to train"
    )
    holdout: Real = Field(default=0.01, le=0.5, description="the share of documents held out")
    weights: Annotated[list[Annotated[Real, Field(gt=0)]], BeforeValidator(listed)] = Field(
        default=[], description="each --data's share of the training tokens (default: its size)"
    )


class EvaluationOptions(TaskOptions):
    tokens: Whole | None = Field(
        default=None,
        description="the most tokens of text to read (default: 100k, or 10k with only --task)",
    )
    context: Count | None = Field(
        default=None, description="the tokens in a row (default: as the run was trained)"
    )
    template: str | None = Field(
        default=None, description=r'the prompt (default: "Question: {context}\nAnswer:")'
    )
