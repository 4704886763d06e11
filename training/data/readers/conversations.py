"""Records that are conversations, in the forms in which instruction data is published."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from prism.data.fields import field_key, field_names, field_of, value_text
from prism.data.turns import Conversation, answer_text, conversation_of
from prism.errors import PrismError, arg
from training.config.reading import ReadOptions
from training.data.readers.records import BrokenRecord, names, plain, text_of

# The fields by which a record is known for one. The first of each is the user's side.
_PAIR = ("chosen", "rejected")
_FORMS = (
    *((name,) for name in ("messages", "conversations", "conversation")),
    *(("instruction", name) for name in ("output", "response")),
    *(("prompt", name) for name in ("completion", "response")),
    ("question", "answer"),
    _PAIR,
)
_PASSAGES = ("context", "passage", "article")
_PLACEHOLDER = re.compile(r"\{([^{}\n\"']+)\}")


def forms_of(options: ReadOptions) -> tuple[tuple[str, ...], ...]:
    """None, if the user has named the field that holds the text."""
    if named := _PLACEHOLDER.findall(f"{options.user_template}{options.answer_template}"):
        return ((field_key(named[0]),),)
    return _FORMS if options.text_field == type(options).model_fields["text_field"].default else ()


def take_conversation(
    value: Any, options: ReadOptions, note: Callable[[str], None]
) -> tuple[Conversation, dict[str, Any]] | None:
    """A record's conversation and other fields; None if it is not one. Raises `BrokenRecord`."""
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        value = {"messages": value}
    if not isinstance(value, Mapping) or not forms_of(options):
        return None
    fields = {field_key(str(name)): item for name, item in value.items() if item is not None}
    all_names = {field_key(str(name)) for name in value}
    if options.answer_template and options.user_template:
        used: set[str] = set()
        texts = (options.user_template, options.answer_template)
        turns: Any = _exchange(*(_filled(template, fields) for template in texts))
    elif options.text_fields[0] in fields:
        return None
    elif _is_pair(fields):
        used = {*_PAIR, "prompt", "messages"}
        chosen, rejected = (
            side if isinstance(side, dict) else _checked(side, fields, used)
            for side in _sides(fields)
        )
        turns = chosen | {"rejected": rejected}
        note("These are preference pairs. Training here would read only the chosen answers.")
    elif form := next((form for form in _FORMS if fields.keys() >= set(form)), None):
        before = set(fields)
        turns = _turns(form, fields)
        used = before - fields.keys()
    elif options.text_fields[0] in all_names:
        return None
    elif form := next((form for form in _FORMS if all_names >= set(form)), None):
        raise BrokenRecord(f"its {names(set(form) - fields.keys())} is null", "Give it text")
    else:
        return None
    conversation = turns if isinstance(turns, dict) else _checked(turns, fields, used)
    # It refuses what is not valid text, or is nested too deeply.
    conversation = plain(conversation, note)
    used.add(options.text_fields[0])
    return conversation, {k: item for k, item in value.items() if field_key(str(k)) not in used}


def _is_pair(fields: dict[str, Any]) -> bool:
    """Some sets repeat the chosen side as "messages". Any other form comes first."""
    others = dict(fields)
    if others.get("messages") == others.get("chosen"):
        others.pop("messages", None)
    return next((form for form in _FORMS if others.keys() >= set(form)), None) == _PAIR


def _sides(fields: dict[str, Any]) -> list[Any]:
    """As TRL reads a pair: two texts or two lists of turns, after a prompt or with it inside."""
    sides = [fields[name] for name in _PAIR]
    prompt = fields.get("prompt")
    are_turns = [isinstance(side, list) for side in sides]
    if are_turns[0] != are_turns[1] or (isinstance(prompt, list) and not are_turns[0]):
        raise BrokenRecord(
            'its "prompt", "chosen" and "rejected" mix text with lists of turns',
            "Give them one form",
        )
    if are_turns[0]:
        if not isinstance(prompt, list):
            shared = _shared(*sides)
            prompt, sides = sides[0][:shared], [side[shared:] for side in sides]
        return [_turns(("prompt", "chosen"), {"prompt": prompt, "chosen": side}) for side in sides]
    sides = [text_of(side, name) for side, name in zip(sides, _PAIR, strict=True)]
    if prompt is None:
        if stray := fields.keys() & {"question", "instruction", "input"}:
            raise BrokenRecord(f"its {names(stray)} would be left out", 'Rename that to "prompt"')
        # A token carries its own leading space.
        prompt = sides[0][: _shared(*sides)].removesuffix(" ")
        sides = [side[len(prompt) :] for side in sides]
    return [{"prompt": text_of(prompt, "prompt"), "completion": side} for side in sides]


def _shared(chosen: Sequence[Any], rejected: Sequence[Any]) -> int:
    """How long the start is that both have, short of the whole of either."""
    pairs = enumerate(zip(chosen, rejected, strict=False))
    return next((n for n, (a, b) in pairs if a != b), max(0, min(len(chosen), len(rejected)) - 1))


def _exchange(user: str, answer: str) -> list[Any]:
    return [{"role": "user", "content": user}, {"role": "assistant", "content": answer}]


def _turns(form: tuple[str, ...], fields: dict[str, Any]) -> Any:
    """It takes out of `fields` what it uses."""

    def text(name: str) -> str:
        return text_of(fields.pop(name, None), name)

    if len(form) == 1:
        turns = fields.pop(form[0])
        return [turns] if isinstance(turns, Mapping) else turns
    if choices := fields.keys() & {"choices", "options"}:
        raise BrokenRecord(
            f"its {names(choices)} would be left out of the conversation",
            f"Say what each side says, with {arg('user_template')} and {arg('answer_template')}",
        )
    if all(isinstance(fields[name], list) for name in form):
        earlier, later = (fields.pop(name) for name in form)
        return [
            {**one, "weight": 0} if isinstance(one, Mapping) else one for one in earlier
        ] + later
    if form == ("prompt", "completion"):
        return {name: text(name) for name in form}
    history = fields.pop("history", None) or []
    if not isinstance(history, list) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in history
    ):
        raise BrokenRecord('its "history" is not a list of pairs', "Give [user, answer] pairs")
    parts = [*map(text, _PASSAGES), text(form[0]), text("input")]
    last = _exchange("\n\n".join(filter(str.strip, parts)), text(form[1]))
    return [*(turn for pair in history for turn in _exchange(*pair)), *last]


def _checked(turns: Any, fields: dict[str, Any], used: set[str]) -> Conversation:
    used |= {"system", "tools"}
    try:
        conversation = conversation_of(turns, fields.get("tools"))
    except PrismError as error:
        raise broken(error) from None
    messages = conversation["messages"]
    system = text_of(fields.get("system"), "system")
    if system.strip() and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return conversation


def broken(error: PrismError) -> BrokenRecord:
    cause, _, remedy = str(error).removesuffix(".").rpartition(". ")
    return BrokenRecord(cause, remedy)


def check_answered(conversation: Conversation) -> None:
    if not answer_text(conversation).strip():
        raise BrokenRecord("it has no assistant turn with an answer to learn", "Add one")


def _filled(template: str, fields: dict[str, Any]) -> str:
    def value(match: re.Match[str]) -> str:
        if (found := field_of(fields, match[1])) is None:
            cause = f'no "{match[1]}" field (it has {names(field_names(fields))})'
            raise BrokenRecord(cause, f"Check {arg('user_template')} and {arg('answer_template')}")
        return value_text(plain(found, lambda note: None))

    return _PLACEHOLDER.sub(value, template.replace("\\n", "\n"))
