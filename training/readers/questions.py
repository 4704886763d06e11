"""Files of questions for an audit: a prompt each, and perhaps a completion."""

from collections.abc import Mapping
from typing import Any

from prism.data.fields import field_key, field_names, field_paths
from prism.errors import PrismError, arg
from prism.terminal import log
from training.readers.conversations import take_conversation
from training.readers.options import QuestionOptions, ReadOptions
from training.readers.origins import origins_of
from training.readers.records import (
    BrokenRecord,
    ReadStatistics,
    Record,
    names,
    take_id,
    take_text,
    text_of,
)
from training.settings import validate

_OPTIONAL = ("completion", "against", "span")
# Left unread, one of these would turn a question into one about the model's own likeliest text.
_LIKE_COMPLETION = ("answer", "response", "output", "target", "continuation", "generation")


def read_questions(data: Any, **options: Any) -> list[dict[str, Any]]:
    """A file of questions, for `Attributor.audit`. `options` say how to read it, as for `prepare`.

    Text is kept exactly, with its spaces. A question with no id is named by its place. In a table
    with no header, the prompt is the first column and the completion is the other. A record that is
    a conversation has that as its prompt, and its last answer is the completion.
    """
    return _questions(data, validate(QuestionOptions, options))


def _questions(data: Any, options: ReadOptions) -> list[dict[str, Any]]:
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
                place = f"{stream.place}, {record.place}"
                if not options.skip_broken:
                    raise PrismError(f"{place}: {problem}.") from None
                statistics.skip(place, problem)
    statistics.warn()
    if not questions:
        raise PrismError(f"{data} holds no questions. Check the file.")
    bare = [question["id"] for question in questions if not _has_completion(question)]
    if 0 < len(bare) < len(questions):
        log.warning(
            f"{len(bare):,} question(s) have no completion, and are about the model's likeliest "
            f"one. The first is {bare[0]}."
        )
    return questions


def _has_completion(question: dict[str, Any]) -> bool:
    prompt = question["prompt"]
    is_chat = isinstance(prompt, dict)
    return prompt["messages"][-1]["role"] == "assistant" if is_chat else "completion" in question


def read_conversations(path: Any) -> list[dict[str, Any]]:
    """A file that is one list of messages, or whose records are conversations."""
    options, statistics = ReadOptions(), ReadStatistics()
    [origin] = origins_of(path, options)
    origin.check()
    records = [record for stream in origin.streams(statistics) for record in stream.records]
    values = [record.value for record in records]
    if values and all(isinstance(one, dict) and {"role", "from"} & one.keys() for one in values):
        records = [Record("its messages", values)]
    found = []
    for record in records:
        try:
            if isinstance(record.value, BrokenRecord):
                raise record.value
            taken = take_conversation(record.value, options, statistics.note)
            if not taken or "messages" not in taken[0]:
                raise BrokenRecord("it is no conversation", 'Give turns with "role" and "content"')
        except BrokenRecord as problem:
            raise PrismError(f"{path}, {record.place}: {problem}.") from None
        found.append(taken[0] | {"id": str(taken[1].get("id") or f"{path}, {record.place}")})
    statistics.warn()
    if not found:
        raise PrismError(f"{path} holds no messages. Check the file.")
    return found


def read_messages(path: Any) -> dict[str, Any]:
    """The one conversation in a file, as a prompt for `generate`, `explain` or `attribute`."""
    if len(found := read_conversations(path)) > 1:
        raise PrismError(
            f"{path} holds {len(found):,} conversations. Give one, or trace all with prism audit."
        )
    return found[0]


def _question(value: Any, options: ReadOptions) -> dict[str, Any]:
    if isinstance(value, BrokenRecord):
        raise value
    if isinstance(value, str):
        return {"prompt": value}
    if found := take_conversation(value, options, log.warning):
        conversation, beside = found
        kept = {name: text_of(beside.get(name), name) for name in ("id", "against", "span")}
        asked = conversation if "prompt" in conversation else {"prompt": conversation}
        return {name: text for name, text in kept.items() if text} | asked
    if not isinstance(value, Mapping):
        raise BrokenRecord("it is neither text nor a record", 'Give each question a "prompt"')
    fields = {field_key(str(name)): item for name, item in value.items()}
    is_numbered = options.no_header and all(map(str.isdigit, fields))
    prompts = ["1"] if is_numbered and options.text_field == "prompt" else options.text_fields
    if absent := [name for name in prompts if not field_paths(fields, name)]:
        raise BrokenRecord(
            f'no "{absent[0]}" field (it has {names(field_names(value))})',
            f"Name it with {arg('text_field')}",
        )
    rest = dict(fields)
    has_id = field_paths(fields, options.id_field or "id")
    identifier = take_id(dict(fields), options.id_field) if has_id else None
    if isinstance(rest.get(prompts[0]), list):
        later = fields.get("completion") or []
        later = later if isinstance(later, list) else [{"role": "assistant", "content": later}]
        beside = {name: fields.get(name) for name in ("against", "span", "tools")}
        return _question(beside | {"id": identifier, "messages": rest[prompts[0]] + later}, options)
    text = take_text(rest, prompts)
    if is_numbered:
        others = [name for name in rest if name != options.id_field and rest[name].strip()]
        if len(others) > 1:
            cause = f"the columns {names(others)} could each be the completion"
            raise BrokenRecord(cause, "Add a header that names them")
        fields["completion"] = rest[others[0]] if others else None
    if "completion" not in fields and (alike := [n for n in _LIKE_COMPLETION if n in rest]):
        raise BrokenRecord(f'it has "{alike[0]}" and no "completion"', "Rename it, or remove it")
    question = {name: text_of(fields.get(name), name) for name in _OPTIONAL}
    if identifier is not None:
        question["id"] = str(identifier).strip()
    if not text.strip():
        raise BrokenRecord("its prompt is empty", f"Mend it, or pass {arg('skip_broken', True)}")
    return {name: text for name, text in question.items() if text} | {"prompt": text}
