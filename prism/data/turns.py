"""Conversations as data: from the forms in which they are published to the one that templates take.

A conversation is one of three things:
- `{"messages": [...], "tools": [...]}`. A turn has a `role` and a `content`, and perhaps
  `tool_calls`, `reasoning_content`, and a `weight` that is 0 if it has no loss.
- `{"prompt": ..., "completion": ...}`, whose two texts are joined as they are.
- `{"text": ...}`, which a template wrote beforehand. All of it has a loss.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from prism.data.fields import field_key
from prism.errors import PrismError
from prism.terminal import quoted

Conversation = dict[str, Any]
Message = dict[str, Any]

REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "thinking", "reasoning")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
_MAY_FOLLOW = {
    **dict.fromkeys(("system", "developer"), (None, "system", "developer")),
    "user": (None, "system", "developer", "assistant", "tool"),
    "assistant": ("user", "tool"),
    "tool": ("assistant", "tool"),
}
# Keys that say whether a turn has a loss, each with its value for "it has".
_LOSS_KEYS = {"weight": True, "loss": True, "train": True, "training": True, "masked": False}
_ABOUT_LOSS = re.compile("(?<![a-z])(loss|mask|train|weight)")


def conversation_of(messages: Any, tools: Any = None) -> Conversation:
    messages = _parsed(messages)
    tools = _parsed(tools or None)
    if not isinstance(messages, list | tuple) or not messages:
        raise PrismError('it has no list of messages. Give each turn a "role" and a "content".')
    if tools is not None and not isinstance(tools, list):
        raise PrismError('its "tools" are not a list. Give a list of JSON schemas.')
    turns: list[Message] = []
    for number, given in enumerate(messages, 1):
        try:
            turn = _message(given)
            _check_order(turns[-1] if turns else {}, turn)
        except PrismError as error:
            raise PrismError(f"turn {number} {error}") from None
        turns.append(turn)
    return {"messages": turns} | ({"tools": tools} if tools else {})


def _check_order(before: Message, turn: Message) -> None:
    role = turn["role"]
    goes_on = role == before.get("role") and "tool_calls" in before | turn
    if before.get("role") not in _MAY_FOLLOW[role] and not goes_on:
        place = f'follow "{before["role"]}"' if before else "come first"
        raise PrismError(
            f'is out of order: "{role}" cannot {place}. After any system turn, user and assistant '
            "take turns."
        )


def _parsed(value: Any) -> Any:
    """A table's cell, and a tool call's arguments, hold JSON as text."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _fields(given: Mapping[Any, Any]) -> dict[str, Any]:
    """Arrow gives every turn, part and call the keys of all, with None where it had none."""
    return {field_key(str(key)): value for key, value in given.items() if value is not None}


def _take(fields: dict[str, Any], *names: str) -> Any:
    """Remove a value that goes by any of these names."""
    values = {name: fields.pop(name) for name in names if name in fields}
    filled = [name for name, value in values.items() if value not in ("", [], {})]
    if any(values[name] != values[filled[0]] for name in filled):
        raise PrismError(f'has both "{filled[0]}" and "{filled[-1]}". Keep one.')
    return values[filled[0]] if filled else next(iter(values.values()), None)


def _message(given: Any) -> Message:
    if not isinstance(given, Mapping):
        raise PrismError(f'is a {type(given).__name__}. Give an object with "role" and "content".')
    fields = _fields(given)
    name = str(fields.pop("role", None) or fields.pop("from", "")).strip().lower()
    if name not in _ROLES:
        cause = f"has the role {quoted(name[:40])}" if name else 'has no "role"'
        raise PrismError(f"{cause}. Use system, user, assistant or tool.")
    content = _take(fields, "content", "value")
    calls = _parsed(_take(fields, "tool_calls", "function_call"))
    if name == "function_call":
        calls = _parsed(content)
        content = None
    reasoning = _take(fields, *REASONING_KEYS) or ""
    if not isinstance(reasoning, str):
        raise PrismError(f'has reasoning that is not text. Give "{REASONING}" as text.')
    if isinstance(content, list):
        parts = [_part(part) for part in content]
        reasoning += "".join(text for kind, text in parts if kind in REASONING_KEYS)
        content = "".join(text for kind, text in parts if kind not in REASONING_KEYS)
    elif isinstance(content, int | float | Mapping):
        content = json.dumps(content, ensure_ascii=False)
    if not isinstance(content, str) and not calls:
        raise PrismError('has no "content". Give it text.')
    turn: Message = {"role": _ROLES[name], "content": content or ""}
    if (weight := _take_weight(fields)) is not None:
        turn["weight"] = weight
    if reasoning.strip():
        turn[REASONING] = reasoning
    if calls:
        turn["tool_calls"] = list(map(_tool_call, calls if isinstance(calls, list) else [calls]))
    return turn | fields


def _take_weight(fields: dict[str, Any]) -> int | None:
    weights = set()
    for key in [key for key in fields if _ABOUT_LOSS.search(key)]:
        value = fields.pop(key)
        if key not in _LOSS_KEYS or value not in (0, 1):
            raise PrismError(
                f'has a "{key}" whose meaning for the loss is not known. Mark a turn that has no '
                'loss with "weight": 0, and remove that key.'
            )
        weights.add(int(value == _LOSS_KEYS[key]))
    if len(weights) > 1:
        raise PrismError("is marked both with and without a loss. Keep one mark.")
    return weights.pop() if weights else None


def _part(given: Any) -> tuple[str, str]:
    """Its type and its text."""
    fields = _fields(given) if isinstance(given, Mapping) else {"text": given}
    kind = fields.pop("type", "text")
    if kind not in ("text", "input_text", "output_text", *REASONING_KEYS):
        raise PrismError("has a part that is not text, such as an image. Leave it out.")
    text = _take(fields, "text", "content", "value", kind)
    if not isinstance(text, str):
        raise PrismError('has a part with no text. Give it as {"type": "text", "text": ...}.')
    if marks := list(filter(_ABOUT_LOSS.search, fields)):
        raise PrismError(f'has a part with its own "{marks[0]}". Mark the whole turn instead.')
    return kind, text


def _tool_call(given: Any) -> dict[str, Any]:
    fields = _fields(given) if isinstance(given, Mapping) else {}
    if isinstance(function := _parsed(fields.pop("function", None)), Mapping):
        fields |= _fields(function)
    if not (name := fields.pop("name", None)):
        raise PrismError('has a tool call with no "name". Give its name and its arguments.')
    arguments = _parsed(_take(fields, "arguments", "parameters", "args", "input") or {})
    if unknown := sorted(fields.keys() - {"id", "type", "index"}):
        raise PrismError(f'has a tool call with "{unknown[0]}". Give it "name" and "arguments".')
    call = {"type": "function", "function": {"name": str(name), "arguments": arguments}}
    return call | ({"id": fields["id"]} if fields.get("id") else {})


def has_loss(turn: Message) -> bool:
    return turn["role"] == "assistant" and bool(turn.get("weight", 1))


def last_question(turns: list[Message]) -> int:
    """The number of the last user's turn. Templates leave out the reasoning before it."""
    return max((number for number, turn in enumerate(turns) if turn["role"] == "user"), default=0)


def with_calls_as_text(turn: Message) -> Message:
    calls = (json.dumps(one["function"], ensure_ascii=False) for one in turn.get("tool_calls", ()))
    texts = [turn["content"], *(f"<tool_call>{call}</tool_call>" for call in calls)]
    rest = {key: value for key, value in turn.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, texts))}


def plain_text(conversation: Conversation) -> str:
    """What was said, with no template."""
    if "text" in conversation:
        return conversation["text"]
    if "prompt" in conversation:
        return conversation["prompt"] + conversation["completion"]
    return "\n".join(with_calls_as_text(turn)["content"] for turn in conversation["messages"])


def answer_text(conversation: Conversation) -> str:
    """What there is to learn in it."""
    if "text" in conversation:
        return conversation["text"]
    if "prompt" in conversation:
        return conversation["completion"]
    turns = conversation["messages"]
    texts = [turn.get(REASONING, "") for turn in filter(has_loss, turns[last_question(turns) :])]
    texts += [with_calls_as_text(turn)["content"] for turn in filter(has_loss, turns)]
    return "".join(texts)
