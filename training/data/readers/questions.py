"""Files of questions for an audit: a prompt each, and perhaps a completion."""

from collections.abc import Mapping
from typing import Any

from prism.errors import PrismError
from prism.terminal import log
from training.config.reading import QuestionOptions, ReadOptions
from training.config.settings import validate
from training.data.readers.conversations import take_conversation
from training.data.readers.origins import only_origin
from training.data.readers.records import (
    BrokenRecord,
    Record,
    Stream,
    by_key,
    names,
    take_id,
    take_text,
    text_of,
)

# Left unread, one of these would turn a question into one about the model's own likeliest text.
_LIKE_COMPLETION = ("answer", "response", "output", "target", "continuation", "generation")


def read_questions(data: Any, **options: Any) -> list[dict[str, Any]]:
    """A file of questions, for `Attributor.audit`. `options` say how to read it, as for `prepare`.

    Text is kept exactly, with its spaces. A question with no id is named by its place. In a table
    with no header, the prompt is the first column and the completion is the other. A record that is
    a conversation has that as its prompt, and its last answer is the completion.
    """
    settings = validate(
        QuestionOptions, options | {"separator": options.get("separator") or "line"}
    )

    def parse(stream: Stream, record: Record, _: int) -> dict[str, Any]:
        return {"id": f"{stream.file}, {record.place}"} | _question(record.value, settings)

    questions = only_origin(data, settings).read_all(parse, "questions")
    bare = [question["id"] for question in questions if not _has_completion(question)]
    if 0 < len(bare) < len(questions):
        log.warning(
            f"{len(bare):,} question(s) have no completion, and are about the model's likeliest "
            f"one. The first is {bare[0]}."
        )
    return questions


def _has_completion(question: dict[str, Any]) -> bool:
    if isinstance(question["prompt"], dict):
        return question["prompt"]["messages"][-1]["role"] == "assistant"
    return "completion" in question


def _question(value: Any, options: ReadOptions) -> dict[str, Any]:
    if isinstance(value, str):
        return {"prompt": value}
    if found := take_conversation(value, options, log.warning):
        conversation, value = found
        asked = conversation if "prompt" in conversation else {"prompt": conversation}
    elif not isinstance(value, Mapping):
        raise BrokenRecord("it is neither text nor a record", 'Give each question a "prompt"')
    fields = by_key(value)
    beside = {name: text_of(fields.get(name), name) for name in ("against", "span")}
    beside["id"] = take_id(fields, options.id_field) or ""
    if not found:
        asked = _prompt_and_completion(fields, options)
    return {name: text for name, text in beside.items() if text} | asked


def _prompt_and_completion(fields: dict[str, Any], options: ReadOptions) -> dict[str, Any]:
    is_numbered = options.no_header and all(map(str.isdigit, fields))
    wanted = ["1"] if is_numbered and options.text_field == "prompt" else options.text_fields
    if isinstance(turns := fields.get(wanted[0]), list):
        later = fields.get("completion") or []
        later = later if isinstance(later, list) else [{"role": "assistant", "content": later}]
        return _question({"messages": turns + later, "tools": fields.get("tools")}, ReadOptions())
    prompt = take_text(fields, wanted)
    if not prompt.strip():
        raise BrokenRecord("its prompt is empty", "Mend it")
    if is_numbered:
        others = [name for name in fields if fields[name].strip()]
        if len(others) > 1:
            cause = f"the columns {names(others)} could each be the completion"
            raise BrokenRecord(cause, "Add a header that names them")
        fields["completion"] = fields[others[0]] if others else None
    if "completion" not in fields and (alike := [n for n in _LIKE_COMPLETION if n in fields]):
        raise BrokenRecord(f'it has "{alike[0]}" and no "completion"', "Rename it, or remove it")
    completion = text_of(fields.get("completion"), "completion")
    return {"prompt": prompt} | ({"completion": completion} if completion else {})


def read_conversations(path: Any) -> list[dict[str, Any]]:
    """A file that is one list of messages, or whose records are conversations."""
    origin = only_origin(path, ReadOptions())
    records = origin.read_all(lambda stream, record, number: record, "messages")
    values = [record.value for record in records]
    if all(isinstance(one, dict) and {"role", "from"} & one.keys() for one in values):
        records = [Record("its messages", values)]
    found = []
    for record in records:
        place = f"{path}, {record.place}"
        try:
            taken = take_conversation(record.value, ReadOptions(), log.warning)
            if not taken or "messages" not in taken[0]:
                raise BrokenRecord("it is no conversation", 'Give turns with "role" and "content"')
            conversation, fields = taken
            found.append(conversation | {"id": take_id(fields, None) or place})
        except BrokenRecord as problem:
            raise PrismError(f"{place}: {problem}.") from None
    return found


def read_messages(path: Any) -> dict[str, Any]:
    """The one conversation in a file, as a prompt for `generate`, `explain` or `attribute`."""
    if len(found := read_conversations(path)) > 1:
        raise PrismError(
            f"{path} holds {len(found):,} conversations. Give one, or trace all with prism audit."
        )
    return found[0]
