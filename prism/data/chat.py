"""A conversation as a model's chat template writes it, and which of its tokens are answers.

Only a template writes control tokens. One that stands in a message is tokenized as the text that it
is. Templates reorder, trim and drop what they are given, so nothing is assumed of one: it is run
again with a mark at the end of each part of each turn, and the marks show where that part went.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import count
from os.path import commonprefix
from typing import Any

import numpy as np
import tokenizers
from transformers import PreTrainedTokenizerFast

from prism import limits
from prism.data.tokenizer import Tokenizer
from prism.data.turns import (
    REASONING,
    REASONING_KEYS,
    Conversation,
    Message,
    has_loss,
    last_question,
    with_calls_as_text,
)
from prism.errors import PrismError, first_line

_PRIVATE_USE = 0xF0000
_THINK = "<think>"
_END_THINK = "</think>"
# These two notes tell of text that transformers would not have written.
TOOLS_AS_TEXT = "The chat template has no form for tools, so they were written as JSON in turns."
REASONING_AS_TEXT = (
    "The chat template would drop an answer's reasoning, so it was written before the answer, "
    f"between {_THINK} and {_END_THINK}."
)
_KNOWN_KEYS = {"role", "content", "tool_calls", "tool_call_id", "weight", REASONING}
# Letters and digits, which no template escapes.
_MARKS = re.compile(r"(zq\d+[a-z]+\d*qz)")

# What a template is tried on, to learn its forms.
_QUESTION = {"role": "user", "content": "a"}
_ANSWER = {"role": "assistant", "content": "b"}
_CALL = {"type": "function", "id": "123456789", "function": {"name": "c", "arguments": {"d": 1}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_REPLY = {"role": "tool", "content": "e", "name": "c", "tool_call_id": _CALL["id"]}
_SCHEMA = {"type": "object", "properties": {"d": {"type": "integer", "description": "f"}}}
_TOOLS = [
    {"type": "function", "function": {"name": "c", "description": "g", "parameters": _SCHEMA}}
]


@dataclass(frozen=True)
class Rendered:
    """`spans` are each token's [start, end) in `text`.

    `answers` has, for each token, the number of the answer that it is in, from 1, or else 0.
    `notes` tell of whatever was not written as it was given.
    """

    text: str
    tokens: np.ndarray
    spans: np.ndarray
    answers: np.ndarray
    notes: list[str] = field(default_factory=list)


def plain_template(tokenizer: Tokenizer) -> str:
    """For a model that has none. It starts as every query does."""
    start, end = (json.dumps(text) for text in (tokenizer.separator_text, tokenizer.end_text))
    return (
        f"{{{{ {start} }}}}{{% for turn in messages %}}"
        "{{ turn.role | capitalize }}: {{ turn.content | trim }}"
        f"{{{{ {end} if turn.role == 'assistant' }}}}"
        "{{ '\\n' }}{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
    )


@lru_cache(maxsize=4)
def chat_of(tokenizer: Tokenizer) -> "Chat":
    return Chat(tokenizer)


def stop_at_turn_ends(generation_config: Any, tokenizer: Tokenizer) -> None:
    """A base model's own end token is often not the one with which its template ends a turn."""
    if tokenizer.chat_template:
        given = generation_config.eos_token_id
        own = [] if given is None else np.ravel(given).tolist()
        if more := [end for end in chat_of(tokenizer).turn_ends if end not in own]:
            generation_config.eos_token_id = own + more


class Chat:
    """A tokenizer's template, or the plain one. transformers runs it, in Jinja's sandbox."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        template = tokenizer.chat_template or plain_template(tokenizer)
        self.is_plain = template == plain_template(tokenizer)
        if isinstance(template, list):
            template = {one["name"]: one["template"] for one in template}
        self._backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
        self._backend.encode_special_tokens = False
        named = {k: v for k, v in tokenizer.saved_settings().items() if k.endswith("_token")}
        self._templated = PreTrainedTokenizerFast(
            tokenizer_object=self._backend, chat_template=template, **named
        )
        # Answers hold the two tags of reasoning, even where a tokenizer calls them special.
        tags = (_THINK, _END_THINK)
        self.controls = {n: text for n, text in tokenizer.controls.items() if text not in tags}
        # With no control token, an empty pattern would match everywhere.
        self._control = re.compile("|".join(map(re.escape, self.controls.values())) or "(?!)")
        self._takes_parts = False
        # Some templates of multimodal models read only a list of parts.
        self._takes_parts = _mark(0) not in self._tried([_QUESTION])

    def has_controls(self, text: str) -> bool:
        return self._control.search(text) is not None

    def render(self, conversation: Conversation, to_answer: bool = False) -> Rendered:
        """With `to_answer`, it ends where the assistant's next turn begins."""
        stored = json.dumps(conversation, ensure_ascii=False, default=str)
        limits.check_text("conversation", stored)
        if "prompt" in conversation:
            return self._pair(conversation["prompt"], conversation["completion"])
        if "text" in conversation:
            text = conversation["text"]
            tokens, spans = self._encode(text, text)
            return Rendered(text, tokens, spans, (np.arange(len(tokens)) > 0).astype(np.int32))
        # While the template runs, a typed control token has another first character.
        firsts = {"<", *(found[0] for found in self._control.findall(stored))}
        unused = (chr(code) for code in count(_PRIVATE_USE) if chr(code) not in stored)
        masks = dict(zip(sorted(firsts), unused, strict=False))
        hidden = json.loads(self._control.sub(lambda m: masks[m[0][0]] + m[0][1:], stored))
        turns, tools, notes = self._in_its_forms(hidden, masks["<"])

        masked = self._write(turns, tools, to_answer)
        marked, places = self._find_turns(turns, tools, to_answer, masked)
        notes += _left_out(marked, places, to_answer)
        notes += self._unread_keys(turns, tools, to_answer, masked)
        if turns[-1]["role"] == "assistant" and not to_answer:
            masked += self._missing_stop("tool_calls" in turns[-1])

        text = masked.translate({ord(mask): first for first, mask in masks.items()})
        tokens, spans = self._encode(text, masked)
        answers = np.zeros(len(tokens), np.int32)
        learned = [] if to_answer else [n for n, turn in enumerate(turns) if has_loss(turn)]
        for answer, number in enumerate(learned, 1):
            for start, end in self._answer_spans(marked[: number + 1], tools, masked, places):
                answers[(spans[:, 1] > start) & (spans[:, 0] < end)] = answer
        answers[0] = 0
        return Rendered(text, tokens, spans, answers, list(dict.fromkeys(notes)))

    def said(self, conversation: Conversation) -> np.ndarray:
        """Of its tokens as a prompt, those that hold a message's content and not the template's.

        A message is found by changing it, since its words may stand in the template too.
        """
        whole = self.render(conversation, to_answer=True)
        turns = conversation["messages"]
        is_said = np.zeros(len(whole.tokens), bool)
        for number, turn in enumerate(turns):
            changed = [*turns[:number], turn | {"content": "\U0010fffd"}, *turns[number + 1 :]]
            other = self.render(conversation | {"messages": changed}, to_answer=True).text
            start = _alike(whole.text, other)
            end = len(whole.text) - _alike(whole.text[start:][::-1], other[::-1])
            if start < end:
                is_said |= (whole.spans[:, 1] > start) & (whole.spans[:, 0] < end)
        return np.flatnonzero(is_said)

    def _pair(self, prompt: str, completion: str) -> Rendered:
        """It starts as a query does, and ends as the model ends a text."""
        tokenizer = self._tokenizer
        text = prompt + completion
        tokens = tokenizer.encode(text)
        found = tokenizer.spans(text, tokens, extra=1)
        assert found is not None
        spans = np.concatenate([[(0, 0)], found])
        whole = np.array([tokenizer.separator, *tokens, tokenizer.end])
        return Rendered(text, whole, spans, (spans[:, 1] > len(prompt)).astype(np.int32))

    def _encode(self, text: str, masked: str) -> tuple[np.ndarray, np.ndarray]:
        encoding = self._backend.encode(text, add_special_tokens=False)
        tokens = []
        spans = []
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

    # Running the template

    def _write(self, turns: list[Message], tools: Any = None, to_answer: bool = False) -> str:
        given = []
        for turn in turns:
            if REASONING in turn:
                turn = turn | dict.fromkeys(REASONING_KEYS, turn[REASONING])
            if self._takes_parts:
                turn = turn | {"content": [{"type": "text", "text": turn["content"]}]}
            given.append(turn)
        try:
            return self._templated.apply_chat_template(
                given, tools=tools, add_generation_prompt=to_answer, tokenize=False
            )
        except Exception as error:  # a template may raise anything
            raise PrismError(
                f"the model's chat template fails on it ({first_line(error)}). Give it the turns "
                "that the template takes, or mend the template."
            ) from None

    def _tried(self, turns: list[Message], tools: Any = None) -> str:
        """What the template writes for these turns, with marks; nothing if it fails on them."""
        try:
            return self._write(_marked(turns), tools)
        except PrismError:
            return ""

    def _find_turns(
        self, turns: list[Message], tools: Any, to_answer: bool, text: str
    ) -> tuple[list[Message], dict[str, int]]:
        """The turns with marks, and where in `text` each mark first stands."""
        marked = _marked(turns)
        # A template may act on a system turn that is empty, or is only a switch like "/no_think".
        but_system = [
            turn if turn["role"] in ("system", "developer") else other
            for turn, other in zip(turns, marked, strict=True)
        ]
        for attempt in (marked, but_system):
            pieces = _MARKS.split(self._write(attempt, tools, to_answer))
            if "".join(pieces[::2]) == text:
                ends = np.cumsum([len(piece) for piece in pieces[::2]]).tolist()
                return attempt, dict(reversed(list(zip(pieces[1::2], ends, strict=False))))
        raise PrismError(
            "its turns cannot be found in what the model's chat template writes. Remove any empty "
            "turn, or split it into single exchanges."
        )

    # What the template has no form for

    def _unread_keys(
        self, turns: list[Message], tools: Any, to_answer: bool, text: str
    ) -> list[str]:
        """A note on each key of a turn whose value makes no difference to `text`."""
        keys = {key for turn in turns if turn["role"] != "tool" for key in turn if turn[key] != ""}
        notes = []
        for key in sorted(keys - _KNOWN_KEYS):
            changed = [turn | {key: _mark(0)} if key in turn else turn for turn in turns]
            with suppress(PrismError):
                if self._write(changed, tools, to_answer) == text:
                    notes.append(f'A turn\'s "{key}" is not used: the chat template ignores it.')
        if any(turn.get("weight") and not has_loss(turn) for turn in turns):
            notes.append("Turns that are no answers are marked for a loss. That takes loss=all.")
        return notes

    def _in_its_forms(
        self, conversation: Conversation, mask: str
    ) -> tuple[list[Message], Any, list[str]]:
        """Turns, tools and notes. What the template would drop becomes a turn's text."""
        turns = list(conversation["messages"])
        tools = conversation.get("tools")
        notes = []
        if any("tool_calls" in turn for turn in turns):
            turns = [self._call_form(turn) if "tool_calls" in turn else turn for turn in turns]
            if self._call_form is with_calls_as_text:
                notes.append(TOOLS_AS_TEXT)
        if tools and not self._writes_tools:
            listed = f"Tools: {json.dumps(tools, ensure_ascii=False)}\n\n"
            turns[0] = turns[0] | {"content": listed + turns[0]["content"]}
            tools = None
            notes.append(TOOLS_AS_TEXT)
        thought = _mark(1, "thought")
        for number in range(last_question(turns) + 1, len(turns)):
            turn = turns[number]
            if _reasoning(turn) and thought not in self._tried([_QUESTION, turn], tools):
                turns[number] = _with_reasoning_as_text(turn, mask)
                notes.append(REASONING_AS_TEXT)
        return turns, tools, notes

    @cached_property
    def _writes_tools(self) -> bool:
        return self._tried([_QUESTION], _TOOLS) not in ("", self._tried([_QUESTION]))

    @cached_property
    def _call_form(self) -> Callable[[Message], Message]:
        tools = _TOOLS if self._writes_tools else None
        for form in (dict, _with_arguments_as_text):
            if _mark(1, "call0") in self._tried([_QUESTION, form(_CALLING)], tools):
                return form
        return with_calls_as_text

    # Where an answer starts and stops

    def _answer_spans(
        self, marked: list[Message], tools: Any, text: str, places: dict[str, int]
    ) -> list[tuple[int, int]]:
        """What a model would write for the last of these turns, with the token that stops it."""
        number = len(marked) - 1
        before = _last_mark(marked, number - 1)
        own = _last_mark(marked, number)
        # It starts after as much of the generation prompt as the text has too. That prompt may
        # open reasoning, with a tag that the turn lacks.
        opening = _after(before, self._write(marked[:-1], tools, to_answer=True))
        shared = opening[: _alike(opening, text[places[before] :])]
        if shared != opening:
            shared = re.sub(r"<[^<>]*\Z", "", shared)
        closing = _after(own, self._write(marked, tools))
        spans = [(places[before] + len(shared), self._end(text, places[own], closing))]
        # Gemma 4 writes a turn's text after the replies to its calls.
        if (late := places.get(_mark(number), 0)) > spans[0][1]:
            start = late - len(marked[number]["content"].replace(_mark(number), "").strip())
            stop = self._control.match(text, late)
            spans.append((start, stop.end() if stop and stop[0] in self._stops else late))
        return spans

    def _end(self, text: str, place: int, closing: str) -> int:
        """`closing` is what the template writes from this place on if no turn follows."""
        end = place + _alike(closing.rstrip(), text[place:])
        # The turn may be closed otherwise than a last one is, or only by the next turn's opening.
        is_closed = text.startswith(closing.rstrip(), place) and not self._missing_stop(False)
        for control in self._control.finditer(text, place):
            if control.end() > end:
                return end if is_closed or not self._stops else control.end()
            if control[0] in self._stops:
                return control.end()
        return end

    def _missing_stop(self, is_call: bool) -> str:
        """GLM closes no turn. Its models stop by writing the token that opens the next."""
        if self.has_controls(self._closings[0]):
            return ""
        return "".join(self._call_stops if is_call else self._stops)

    @cached_property
    def _closings(self) -> tuple[str, str]:
        """What follows an answer if it is the last turn, and if another question comes."""
        last = _after(_mark(1), self._tried([_QUESTION, _ANSWER]))
        earlier = self._tried([_QUESTION, _ANSWER, _QUESTION]).partition(_mark(2))[0]
        return last.rstrip(), _after(_mark(1), earlier)

    @cached_property
    def _stops(self) -> list[str]:
        """The control tokens that end an answer, and that never stand within one."""
        last, earlier = self._closings
        if self.has_controls(last) and earlier.startswith(last):
            return self._control.findall(last)[-1:]
        stops = self._control.findall(last)[:1] + self._control.findall(earlier)[:1]
        thinking = self._tried([_QUESTION, _ANSWER | {REASONING: "h"}]).partition(_mark(1))[0]
        return [stop for stop in stops if stop not in _after(_mark(1, "thought"), thinking)]

    @cached_property
    def _call_stops(self) -> list[str]:
        """The control token that ends a turn of tool calls, if there is one."""
        if self._call_form is with_calls_as_text:
            return self._stops
        turns = [_QUESTION, self._call_form(_CALLING), _REPLY]
        last = _after(_mark(1, "call0"), self._tried(turns[:2])).rstrip()
        earlier = _after(_mark(1, "call0"), self._tried(turns))
        if self.has_controls(self._closings[0]):
            return self._control.findall(last)[-1:]
        return self._control.findall(earlier.removeprefix(last))[:1]

    @property
    def turn_ends(self) -> list[int]:
        """The tokens at which a model's answer is over."""
        stops = self._stops + self._call_stops
        return [token for token, text in self.controls.items() if text in stops]


def _alike(one: str, other: str) -> int:
    """How many characters they start with in common."""
    return len(commonprefix([one, other]))  # noqa: RUF071


def _reasoning(turn: Message) -> str:
    """From its own field, or else from the start of an answer's text."""
    before, tag, _ = turn["content"].partition(_END_THINK)
    inline = before.replace(_THINK, "") if tag and turn["role"] == "assistant" else ""
    return turn.get(REASONING, inline).strip()


def _with_reasoning_as_text(turn: Message, mask: str) -> Message:
    """The closing tag is masked, or the template would cut the text there."""
    turn = dict(turn)
    content = turn["content"]
    if REASONING in turn:
        content = f"{_THINK}\n{turn.pop(REASONING).strip()}\n{_END_THINK}\n\n{content}"
    elif _THINK not in content:
        content = f"{_THINK}\n{content}"
    return turn | {"content": content.replace(_END_THINK, mask + _END_THINK[1:])}


def _with_arguments_as_text(turn: Message) -> Message:
    calls = []
    for call in turn["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return turn | {"tool_calls": calls}


def _mark(number: int, part: str = "text") -> str:
    return f"zq{number}{part}qz"


def _last_mark(turns: list[Message], number: int) -> str:
    calls = turns[number].get("tool_calls")
    return _mark(number, f"call{len(calls) - 1}") if calls else _mark(number)


def _marked(turns: list[Message]) -> list[Message]:
    """With a mark at the end of each turn's reasoning, its text, and the name of each call."""

    def ended(text: str, mark: str) -> str:
        # Before any spaces, which a template may trim.
        return text.rstrip() + mark + text[len(text.rstrip()) :]

    marked = json.loads(json.dumps(turns))
    for number, turn in enumerate(marked):
        if REASONING in turn:
            turn[REASONING] = ended(turn[REASONING], _mark(number, "thought"))
        elif _reasoning(turn):
            thought, tag, answer = turn["content"].partition(_END_THINK)
            turn["content"] = ended(thought, _mark(number, "thought")) + tag + answer
        if turn["role"] == "user" and turn["content"].endswith("</tool_response>"):
            # By this ending, Qwen's templates know a tool's reply that is given as a user's turn.
            start, tag, _ = turn["content"].rpartition("</tool_response>")
            turn["content"] = start + _mark(number) + tag
        elif "tool_calls" not in turn or turn["content"].rpartition(_END_THINK)[2].strip():
            turn["content"] = ended(turn["content"], _mark(number))
        for index, call in enumerate(turn.get("tool_calls", ())):
            call["function"]["name"] += _mark(number, f"call{index}")
    return marked


def _after(mark: str, marked_text: str) -> str:
    return _MARKS.sub("", marked_text.partition(mark)[2])


def _left_out(marked: list[Message], places: dict[str, int], is_prompt: bool) -> list[str]:
    """Notes on what templates leave out by design. Anything else that is missing is refused."""
    notes = []
    for number, turn in enumerate(marked):
        missing = set(_MARKS.findall(json.dumps(turn))) - places.keys()
        if any("call" in mark for mark in missing):
            raise PrismError(
                f"the model's chat template leaves out a tool call in turn {number + 1}. Write the "
                "call as that turn's text."
            )
        is_empty_system = turn["role"] == "system" and turn["content"].strip() == _mark(number)
        if _last_mark(marked, number) in missing and not is_empty_system:
            raise PrismError(
                f'the model\'s chat template leaves out turn {number + 1}, a "{turn["role"]}" '
                "turn. Move its text into a user's turn."
            )
        if _mark(number) in missing and "tool_calls" in turn:
            notes.append("The chat template leaves out the text that goes with a tool call.")
        if _mark(number, "thought") in missing and has_loss(turn) and not is_prompt:
            notes.append(
                "The chat template leaves out the reasoning of earlier answers. To learn it, give "
                "each as the last answer of a record."
            )
    return notes
