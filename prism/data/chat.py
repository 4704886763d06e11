"""Conversations: checking their turns, and rendering them by a model's chat template.

A conversation is `{"messages": [...], "tools": [...]}`, or `{"prompt": ..., "completion": ...}`,
whose two texts are joined as they are. Only a template writes control tokens. One that stands in
a message is tokenized as the text that it is.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import count
from os.path import commonprefix
from typing import Any

import numpy as np
import tokenizers

from prism import limits
from prism.data.fields import field_key
from prism.data.tokenizer import Tokenizer
from prism.errors import PrismError, first_line
from prism.terminal import quoted

Conversation = dict[str, Any]
Message = dict[str, Any]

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
_PRIVATE_USE = 0xF0000
_MARK = "\U0010fffd"


def conversation_of(messages: Any, tools: Any = None) -> Conversation:
    """In the form that transformers' templates take. ShareGPT's names are understood too."""
    messages, tools = _unless_json(messages), _unless_json(tools or None)
    if not isinstance(messages, list | tuple) or not messages:
        raise PrismError('it has no list of messages. Give each turn a "role" and a "content".')
    turns: list[Message] = []
    for number, given in enumerate(messages, 1):
        try:
            turn = _message(given)
        except PrismError as error:
            raise PrismError(f"turn {number} {error}") from None
        role, before = turn["role"], turns[-1]["role"] if turns else None
        goes_on = role == before and ("tool_calls" in turn or "tool_calls" in turns[-1])
        if before not in _MAY_FOLLOW[role] and not goes_on:
            raise PrismError(
                f'turn {number} is out of order: "{role}" cannot '
                f"""{f'follow "{before}"' if before else "come first"}. After any system turn, """
                "user and assistant take turns."
            )
        turns.append(turn)
    if tools is not None and not isinstance(tools, list):
        raise PrismError('its "tools" are not a list. Give a list of JSON schemas.')
    return {"messages": turns} | ({"tools": tools} if tools else {})


def _unless_json(value: Any) -> Any:
    """A table's cell, and a tool call's arguments, hold JSON as text."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _message(given: Any) -> Message:
    if not isinstance(given, Mapping):
        raise PrismError(f'is a {type(given).__name__}. Give an object with "role" and "content".')
    # Arrow gives every turn the fields of all, with None where it had none.
    turn = {field_key(str(key)): value for key, value in given.items() if value is not None}
    name = str(turn.pop("role", None) or turn.pop("from", "")).strip().lower()
    content = turn.pop("content") if "content" in turn else turn.pop("value", None)
    if name not in _ROLES:
        cause = f"has the role {quoted(name[:40])}" if name else 'has no "role"'
        raise PrismError(f"{cause}. Use system, user, assistant or tool.")
    calls = turn.pop("tool_calls", None) or turn.pop("function_call", None)
    if name == "function_call":
        calls, content = content, None
    if calls := _unless_json(calls):
        turn["tool_calls"] = list(map(_tool_call, calls if isinstance(calls, list) else [calls]))
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
            raise PrismError("has a part that is not text, such as an image. Leave it out.")
        content = "".join(str(part.get("text") or "") for part in content)
    elif isinstance(content, int | float | Mapping):
        content = json.dumps(content, ensure_ascii=False)
    if not isinstance(content, str) and not calls:
        raise PrismError('has no "content". Give it text.')
    return {"role": _ROLES[name], "content": content or ""} | turn


def _tool_call(given: Any) -> dict[str, Any]:
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping) or not function.get("name"):
        raise PrismError('has a tool call with no "name". Give its name and its arguments.')
    call = {"name": function["name"], "arguments": _unless_json(function.get("arguments") or {})}
    return {"type": "function", "function": call} | {k: given[k] for k in ["id"] if given.get(k)}


def plain_text(conversation: Conversation) -> str:
    """What was said, with no template."""
    if "prompt" in conversation:
        return conversation["prompt"] + conversation["completion"]
    return "\n".join(_with_calls_as_text(turn)["content"] for turn in conversation["messages"])


def answer_text(conversation: Conversation) -> str:
    """What there is to learn in it."""
    turns = (one for one in conversation.get("messages", ()) if one["role"] == "assistant")
    answers = (_with_calls_as_text(one)["content"] for one in turns if one.get("weight", 1))
    return "".join(answers) + conversation.get("completion", "")


def _with_calls_as_text(turn: Message) -> Message:
    calls = (json.dumps(one["function"], ensure_ascii=False) for one in turn.get("tool_calls", ()))
    texts = [turn["content"], *(f"<tool_call>{call}</tool_call>" for call in calls)]
    rest = {key: value for key, value in turn.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, texts))}


def _alike(one: str, other: str) -> int:
    """How many characters they start with in common."""
    return len(commonprefix([one, other]))  # noqa: RUF071


def plain_template(tokenizer: Tokenizer) -> str:
    """For a model that has none. It starts as every query does."""
    start, end = (json.dumps(text) for text in (tokenizer.separator_text, tokenizer.end_text))
    return (
        f"{{{{ {start} }}}}{{% for turn in messages %}}"
        "{{ turn.role | capitalize }}: {{ turn.content | trim }}"
        f"{{{{ {end} if turn.role == 'assistant' }}}}"
        "{{ '\\n' }}{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
    )


@dataclass(frozen=True)
class Rendered:
    """`spans` are each token's [start, end) in `text`.

    `answers` has, for each token, the number of the answer that it is in, from 1, or else 0.
    """

    text: str
    tokens: np.ndarray
    spans: np.ndarray
    answers: np.ndarray


@lru_cache(maxsize=4)
def chat_of(tokenizer: Tokenizer) -> "Chat":
    return Chat(tokenizer)


def stop_at_turn_ends(generation_config: Any, tokenizer: Tokenizer) -> None:
    """A base model's own end token is often not the one with which its template ends a turn."""
    if tokenizer.chat_template:
        own = generation_config.eos_token_id
        ends = [*np.ravel([] if own is None else own).tolist(), *chat_of(tokenizer).turn_ends]
        generation_config.eos_token_id = list(dict.fromkeys(ends)) or None


class Chat:
    """A tokenizer's template, or the plain one. transformers runs it, in Jinja's sandbox."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        from transformers import PreTrainedTokenizerFast

        self._tokenizer, template = tokenizer, tokenizer.chat_template or plain_template(tokenizer)
        self.is_plain, self._source = template == plain_template(tokenizer), json.dumps(template)
        if isinstance(template, list):
            template = {one["name"]: one["template"] for one in template}
        self._backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
        self._backend.encode_special_tokens = False
        named = {k: v for k, v in tokenizer.saved_settings().items() if k.endswith("_token")}
        self._templated = PreTrainedTokenizerFast(
            tokenizer_object=self._backend, chat_template=template, **named
        )
        added = self._backend.get_added_tokens_decoder()
        self.controls = {number: token.content for number, token in added.items() if token.special}
        self._control = re.compile("|".join(map(re.escape, self.controls.values())))

    @cached_property
    def turn_ends(self) -> list[int]:
        """The control tokens that the template writes after a last answer, and an earlier one."""
        asked = {"role": "user", "content": "a"}
        ends: list[Any] = []
        marked = [asked, {"role": "assistant", "content": _MARK}]
        for turns in (marked, [*marked, asked, {"role": "assistant", "content": "b"}]):
            with suppress(PrismError):
                if found := self._control.search(self._text(turns, None).rpartition(_MARK)[2]):
                    ends.append(self._backend.token_to_id(found[0]))
        return ends

    def has_controls(self, text: str) -> bool:
        return self._control.search(text) is not None

    def notes(self, conversation: Conversation) -> list[str]:
        _, has_calls, has_tools = self._unwritten(conversation)
        note = "The chat template has no form for tools, so they were written as JSON in the turns."
        return [note] * (has_calls or has_tools)

    def _unwritten(self, conversation: Conversation) -> tuple[list[Message], bool, bool]:
        """A template that knows no tools would drop them without a word."""
        turns = conversation.get("messages", [])
        has_calls = "tool_calls" not in self._source and any("tool_calls" in one for one in turns)
        has_tools = "tools" not in self._source and "tools" in conversation
        turns = list(map(_with_calls_as_text, turns) if has_calls else turns)
        if has_tools:
            tools = f"Tools: {json.dumps(conversation['tools'], ensure_ascii=False)}\n\n"
            turns[0] = turns[0] | {"content": tools + turns[0]["content"]}
        return turns, has_calls, has_tools

    def render(self, conversation: Conversation, to_answer: bool = False) -> Rendered:
        """With `to_answer`, it ends where the assistant's next turn begins."""
        stored = json.dumps(conversation, ensure_ascii=False, default=str)
        limits.check_text("conversation", stored)
        if "prompt" in conversation:
            return self._pair(conversation["prompt"], conversation["completion"])
        typed = {found[0] for found in self._control.findall(stored)}
        unused = (chr(code) for code in count(_PRIVATE_USE) if chr(code) not in stored)
        masks = dict(zip(sorted(typed), unused, strict=False))
        # While the template runs, a typed control token has another first character.
        hidden = json.loads(self._control.sub(lambda m: masks[m[0][0]] + m[0][1:], stored))
        turns, tools = self._unwritten(hidden)[0], hidden.get("tools")
        masked = self._text(turns, tools, to_answer)
        _check_whole(turns, masked)
        text = masked.translate({ord(mask): first for first, mask in masks.items()})
        tokens, spans = self._encode(text, masked)
        answers = np.zeros(len(tokens), np.int32)
        for number, turn in enumerate(turns):
            if turn["role"] == "assistant" and turn.get("weight", 1) and not to_answer:
                start, end = self._answer_span(turns, tools, number, masked)
                answers[(spans[:, 1] > start) & (spans[:, 0] < end)] = answers.max() + 1
        answers[0] = 0
        return Rendered(text, tokens, spans, answers)

    def said(self, conversation: Conversation) -> np.ndarray:
        """Of its tokens as a prompt, those that hold a message's content and not the template's.

        A message is found by changing it, since its words may stand in the template too.
        """
        whole, turns = self.render(conversation, to_answer=True), conversation["messages"]
        is_said = np.zeros(len(whole.tokens), bool)
        for number, turn in enumerate(turns):
            changed = [*turns[:number], turn | {"content": _MARK}, *turns[number + 1 :]]
            other = self.render(conversation | {"messages": changed}, to_answer=True).text
            start = _alike(whole.text, other)
            end = len(whole.text) - _alike(whole.text[start:][::-1], other[::-1])
            if start < end:
                is_said |= (whole.spans[:, 1] > start) & (whole.spans[:, 0] < end)
        return np.flatnonzero(is_said)

    def _pair(self, prompt: str, completion: str) -> Rendered:
        """It starts as a query does, and ends as the model ends a text."""
        tokenizer, text = self._tokenizer, prompt + completion
        tokens = tokenizer.encode(text)
        found = tokenizer.spans(text, tokens, extra=1)
        assert found is not None
        spans = np.concatenate([[(0, 0)], found])
        whole = np.array([tokenizer.separator, *tokens, tokenizer.end])
        return Rendered(text, whole, spans, (spans[:, 1] > len(prompt)).astype(np.int32))

    def _text(self, turns: list[Message], tools: Any, to_answer: bool = False) -> str:
        try:
            text = self._templated.apply_chat_template(
                turns, tools=tools, add_generation_prompt=to_answer, tokenize=False
            )
        except Exception as error:  # a template may raise anything
            raise PrismError(
                f"the model's chat template fails on it ({first_line(error)}). Give it the turns "
                "that the template takes, or mend the template."
            ) from None
        if not text:
            raise PrismError("the model's chat template writes nothing for it. Mend the template.")
        return text

    def _encode(self, text: str, masked: str) -> tuple[np.ndarray, np.ndarray]:
        encoding = self._backend.encode(text, add_special_tokens=False)
        tokens, spans = [], []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self.controls and text[start:end] != masked[start:end]:
                typed = self._tokenizer.backend.encode(text[start:end], add_special_tokens=False)
                tokens += typed.ids
                spans += [(start + first, start + last) for first, last in typed.offsets]
            else:
                tokens.append(token)
                spans.append((start, end))
        found = np.array(spans, np.int32)
        # Some tokenizers leave a token's leading space out of its span.
        found[1:, 0] = np.minimum(found[1:, 0], found[:-1, 1])
        return np.array(tokens), found

    def _answer_span(
        self, turns: list[Message], tools: Any, number: int, text: str
    ) -> tuple[int, int]:
        """What the model would write in this turn, with the token that ends it.

        Most templates write a conversation's start alike whatever follows. For the others, the
        turn is found by changing it, and ends at the next control token that ends turns.
        """

        def start_of(turn: int) -> int:
            changed = [*turns]
            changed[turn] = turns[turn] | {"content": _MARK + turns[turn]["content"]}
            return _alike(text, self._text(changed, tools))

        before = self._text(turns[:number], tools, to_answer=True)
        start = len(before) if text.startswith(before) else start_of(number)
        through = text if number == len(turns) - 1 else self._text(turns[: number + 1], tools)
        end = len(through.rstrip()) if text.startswith(through) else None
        limit = end or start_of(number + 1)
        endings = [self.controls[token] for token in self.turn_ends]
        if found := [
            text.index(one, start) + len(one) for one in endings if one in text[start:limit]
        ]:
            end = (
                min(found) if end is None or text[min(found) : end].count(endings[0]) == 0 else end
            )
        if end is None or end <= start:
            raise PrismError(
                f"the answer in turn {number + 1} cannot be found in what the model's chat "
                "template writes. Split the conversation into single exchanges."
            )
        return start, end


def _check_whole(turns: list[Message], text: str) -> None:
    """An answer's text is not checked, since templates take the reasoning out of earlier ones."""
    for number, turn in enumerate(turns, 1):
        if any(call["function"]["name"] not in text for call in turn.get("tool_calls", ())):
            raise PrismError(
                f"the model's chat template leaves out the tool call in turn {number}. Write the "
                "call as that turn's text."
            )
        said = turn["content"].strip()
        spellings = (said, json.dumps(said, ensure_ascii=False)[1:-1])
        if turn["role"] != "assistant" and not any(one in text for one in spellings):
            raise PrismError(
                f'the model\'s chat template leaves out turn {number}, a "{turn["role"]}" turn. '
                "Move its text into a user's turn."
            )
