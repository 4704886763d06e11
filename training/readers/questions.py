"""Files of questions for an audit: a prompt each, and perhaps a completion."""

from collections.abc import Mapping
from typing import Any

from prism.data.fields import field_key
from prism.errors import PrismError
from prism.terminal import log
from training.readers.fields import text_of
from training.readers.options import QuestionOptions, ReadOptions
from training.readers.origins import origins_of
from training.readers.records import BrokenRecord, ReadStatistics, names
from training.settings import validate

_OPTIONAL = ("completion", "against", "span")
# Left unread, one of these would turn a question into one about the model's own likeliest text.
_LIKE_COMPLETION = ("answer", "response", "output", "target", "continuation", "generation")


def read_questions(data: Any, **options: Any) -> list[dict[str, str]]:
    """A file of questions, for `Attributor.audit`. `options` are the reading flags of that command.

    Text is kept exactly, with its spaces. A question with no id is named by its place.
    """
    return _questions(data, validate(QuestionOptions, options))


def _questions(data: Any, options: ReadOptions) -> list[dict[str, str]]:
    separator = options.separator or "line"
    [origin] = origins_of(data, options.model_copy(update={"separator": separator}))
    origin.check()
    statistics, questions = ReadStatistics(), []
    for stream in origin.streams(statistics):
        for record in stream.records:
            try:
                questions.append(
                    {"id": f"{stream.file}, {record.place}"} | _question(record.value, options)
                )
            except BrokenRecord as problem:
                message = f"{stream.place}, {record.place}: {problem}."
                if not options.skip_broken:
                    raise PrismError(message) from None
                statistics.note(f"Skipped {message}")
    statistics.warn()
    if not questions:
        raise PrismError(f"{data} holds no questions. Check the file.")
    bare = [question["id"] for question in questions if "completion" not in question]
    if 0 < len(bare) < len(questions):
        log.warning(
            f"{len(bare):,} question(s) have no completion, and are about the model's likeliest "
            f"one. The first is {bare[0]}."
        )
    return questions


def _question(value: Any, options: ReadOptions) -> dict[str, str]:
    if isinstance(value, BrokenRecord):
        raise value
    if isinstance(value, str):
        return {"prompt": value}
    if not isinstance(value, Mapping):
        raise BrokenRecord('it is neither text nor a record. Give each question a "prompt"')
    fields = {field_key(str(name)): item for name, item in value.items()}
    prompt, identifier = field_key(options.text_field), field_key(options.id_field or "id")
    if prompt not in fields:
        raise BrokenRecord(
            f'no "{options.text_field}" field (it has {names(value)}). Name it with --text-field'
        )
    if "completion" not in fields and (
        alike := [n for n in _LIKE_COMPLETION if n in fields and n != prompt]
    ):
        raise BrokenRecord(f'it has "{alike[0]}" and no "completion". Rename it, or remove it')
    question = {name: text_of(fields.get(name), name) for name in _OPTIONAL}
    if fields.get(identifier) is not None:
        question["id"] = str(fields[identifier]).strip()
    question = {name: text for name, text in question.items() if text}
    if not (text := text_of(fields[prompt], "prompt")).strip():
        raise BrokenRecord("its prompt is empty. Mend it, or pass --skip-broken")
    return question | {"prompt": text}
