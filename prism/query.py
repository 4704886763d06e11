"""A query: the text that is asked about, its tokens, and the states that predict them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from prism import limits
from prism.data.chat import Rendered, chat_of
from prism.data.tokenizer import Tokenizer
from prism.data.turns import Conversation, conversation_of
from prism.errors import PrismError, arg
from prism.generate import Sampling, steps
from prism.head.bank import Bank, Mixture
from prism.model import PrismForCausalLM
from prism.readout import Readout
from prism.runtime import by_length
from prism.terminal import quoted

RIVALS = 3
_TOKENS_TOGETHER = 512
Prompt = str | Conversation


def completion_tokens(prompt: Prompt, asked: int | None) -> int:
    """How many to write, of a completion that is left to the model."""
    return asked if asked is not None else 8 if isinstance(prompt, str) else 64


@dataclass(frozen=True)
class Reading:
    """What the bank and the output layer make of a query's states, and of those `before`.

    A token's rivals are the likeliest other tokens.
    """

    mixture: Mixture
    before: Mixture
    probabilities_T: np.ndarray
    rivals_TR: np.ndarray
    rival_probabilities_TR: np.ndarray
    cosines_TK: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Query:
    """`tokens` holds the separator and prompt, or a rendered chat; from `start`, the completion.

    `places` are the indices in `tokens` that are scored. `states_TD` has the state that predicts
    each, once `with_states` has run, and `before_TD` those of a few places before, if asked for.
    Edits leave states alone, and act in `readout`. `against` is the same prompt with another
    completion. `notes` says where the text may not be read as meant.
    """

    readout: Readout
    tokens: np.ndarray
    start: int
    places: np.ndarray
    prompt: str = ""
    completion: str = ""
    id: str | None = None
    is_chat: bool = False
    against: "Query | None" = None
    notes: list[str] = field(default_factory=list)
    states_TD: Tensor = field(default_factory=lambda: torch.empty(0))
    before_TD: Tensor | None = None
    _reading: Reading | None = None

    @classmethod
    def of_tokens(cls, readout: Readout, context: list[int], targets: list[int]) -> "Query":
        start, tokens = len(context), np.array(context + targets)
        return cls(
            readout=readout, tokens=tokens, start=start, places=np.arange(start, len(tokens))
        )

    @property
    def targets(self) -> np.ndarray:
        return self.tokens[self.places]

    @property
    def targets_T(self) -> Tensor:
        return torch.from_numpy(self.targets).to(self.states_TD.device)

    @property
    def sides(self) -> list["Query"]:
        return [self, self.against] if self.against else [self]

    def only(self, columns: np.ndarray) -> "Query":
        """About some of its places."""
        has_states = len(self.states_TD) > 0
        states_TD = self.states_TD[torch.from_numpy(columns)] if has_states else self.states_TD
        return replace(
            self, places=self.places[columns], states_TD=states_TD, before_TD=None, _reading=None
        )

    @property
    def reading(self) -> Reading:
        assert self._reading is not None, "the query has not been through with_readings"
        return self._reading


def as_prompt(given: Any, chat: bool = False) -> Prompt:
    """With `chat`, a text is a user's turn. A list of messages is a conversation."""
    if isinstance(given, str) or not isinstance(given, list | tuple | Mapping):
        limits.check_text("prompt", given)
        return conversation_of([{"role": "user", "content": given}]) if chat else given
    parts = (given.get("messages"), given.get("tools")) if isinstance(given, Mapping) else [given]
    try:
        return conversation_of(*parts)
    except PrismError as error:
        raise PrismError(f"the conversation: {error}") from None


def has_answer(prompt: Prompt) -> bool:
    return isinstance(prompt, dict) and prompt["messages"][-1]["role"] == "assistant"


def without_answer(prompt: Conversation) -> Conversation:
    return prompt | {"messages": prompt["messages"][:-1]} if has_answer(prompt) else prompt


def _rendered(
    tokenizer: Tokenizer, conversation: Conversation, to_answer: bool
) -> tuple[Rendered, list[str]]:
    chat = chat_of(tokenizer)
    note = "This model has no chat template, and was not trained on the plain one that was used."
    try:
        rendered = chat.render(conversation, to_answer)
    except PrismError as error:
        raise PrismError(f"the conversation: {error}") from None
    return rendered, rendered.notes + [note] * (not tokenizer.chat_template)


def encode_prompt(tokenizer: Tokenizer, prompt: Prompt) -> tuple[list[int], list[str]]:
    """The tokens to continue from, and any notes."""
    if isinstance(prompt, dict):
        rendered, notes = _rendered(tokenizer, without_answer(prompt), to_answer=True)
        note = "The conversation's last answer was left out, and is written anew."
        return rendered.tokens.tolist(), notes + [note] * has_answer(prompt)
    limits.check_text("prompt", prompt)
    note = (
        "The prompt ends in a space. Tokens carry their own leading space, so this changes what "
        "the model predicts."
    )
    notes = [note] * prompt.endswith(" ") + _typed_controls(tokenizer, prompt)
    return [tokenizer.separator, *tokenizer.encode(prompt)], notes


def _typed_controls(tokenizer: Tokenizer, prompt: str) -> list[str]:
    if not tokenizer.chat_template or not chat_of(tokenizer).has_controls(prompt):
        return []
    return [f"Control tokens in a prompt are read as text. For a user's turn: {arg('chat', True)}"]


def _encode_answer(model: PrismForCausalLM, tokenizer: Tokenizer, whole: Conversation) -> Query:
    """Its last turn, tokenized as in training, without the token that ends it."""
    last = {key: value for key, value in whole["messages"][-1].items() if key != "weight"}
    whole = whole | {"messages": [*whole["messages"][:-1], last]}
    rendered, notes = _rendered(tokenizer, whole, to_answer=False)
    places = np.flatnonzero(rendered.answers == rendered.answers.max())
    is_ended = len(places) > 1 and rendered.tokens[places[-1]] in chat_of(tokenizer).controls
    start, end = places[0], places[-1] + (not is_ended)
    cut, stop = rendered.spans[start, 0], rendered.spans[end - 1, 1]
    tokens = rendered.tokens.tolist()
    query = Query.of_tokens(model.readout(), tokens[:start], tokens[start:end])
    prompt, completion = rendered.text[:cut], rendered.text[cut:stop]
    return replace(query, prompt=prompt, completion=completion, is_chat=True, notes=notes)


def encode_query(
    model: PrismForCausalLM, tokenizer: Tokenizer, prompt: Prompt, completion: str | None
) -> Query:
    """Tokenized as one text, as in training. A conversation may end with its own completion."""
    if completion is not None:
        limits.check_text("completion", completion)
    if isinstance(prompt, str):
        query = _encode_texts(model, tokenizer, prompt, completion or "")
    elif completion is not None and has_answer(prompt):
        raise PrismError(f"the conversation ends with an answer. Leave out {arg('completion')}.")
    else:
        answer = [] if completion is None else [{"role": "assistant", "content": completion}]
        query = _encode_answer(model, tokenizer, prompt | {"messages": prompt["messages"] + answer})
    if not 0 < (count := len(query.places)) <= limits.QUERY_TOKENS:
        raise PrismError(
            f"the completion has {count:,} tokens, and 1 to {limits.QUERY_TOKENS:,} can be "
            "scored. Give some words, or ask about it in parts."
        )
    if (length := len(query.tokens) - 1) > (context := model.config.max_position_embeddings):
        query.notes.append(
            f"The query has {length:,} tokens and the model reads {context:,}, so it is scored in "
            f"windows. Each token is predicted from at least {context // 2:,} before it."
        )
    return query


def _encode_texts(
    model: PrismForCausalLM, tokenizer: Tokenizer, prompt: str, completion: str
) -> Query:
    limits.check_text("prompt", prompt)
    before, after = encode_pair(tokenizer, prompt, completion)
    notes = _typed_controls(tokenizer, prompt)
    if prompt[-1].isalnum() and completion[0].isalnum() and completion[0].isascii():
        notes.append(
            f"The completion has no leading space, so it is read as part of the word "
            f"{quoted(prompt.split()[-1] + completion.split()[0])}."
        )
    query = Query.of_tokens(model.readout(), [tokenizer.separator, *before], after)
    return replace(query, prompt=prompt, completion=completion, notes=notes)


def encode_pair(tokenizer: Tokenizer, prompt: str, completion: str) -> tuple[list[int], list[int]]:
    """The tokens of the joined text, in two parts. One that spans the join is the completion's."""
    tokens = tokenizer.encode(prompt + completion)
    spans = tokenizer.spans(prompt + completion, tokens)
    assert spans is not None
    split = int((spans[:, 1] <= len(prompt)).sum())
    return tokens[:split], tokens[split:]


def complete(
    model: PrismForCausalLM, tokenizer: Tokenizer, prompt: Prompt, sampling: Sampling
) -> tuple[Query, Tensor]:
    """A query about the model's own completion, with its states; and the logits that it came from.

    If the model ends the document at once, that ending is the completion.
    """
    context, notes = encode_prompt(tokenizer, prompt)
    read, most = context, model.config.max_position_embeddings
    if len(context) > most:
        read = context[-max(most // 2, most + 1 - sampling.max_new_tokens) :]
        notes.append(
            f"The prompt has {len(context) - 1:,} tokens. Only its last {len(read):,} are read."
        )
    sampling = sampling if isinstance(prompt, str) else sampling.for_chat(model, tokenizer)
    coming = steps(model, [read], sampling)
    drawn = [next(coming)]
    if not sampling.is_end(int(drawn[0].tokens_B), tokenizer):
        drawn += takewhile(lambda step: not sampling.is_end(int(step.tokens_B), tokenizer), coming)
    targets = [int(step.tokens_B) for step in drawn]
    query = replace(
        Query.of_tokens(model.readout(), context, targets),
        prompt=prompt if isinstance(prompt, str) else tokenizer.decode(context),
        is_chat=not isinstance(prompt, str),
        completion=tokenizer.continuation(read, targets),
        notes=notes,
        states_TD=torch.cat([step.states_BD for step in drawn]),
    )
    return query, torch.cat([step.logits_BV for step in drawn])


@torch.no_grad()
def with_states(
    model: PrismForCausalLM, queries: Iterable[Query], before: int | None = None
) -> list[Query]:
    """The queries share the model's passes. One that has its states keeps them.

    With `before`, each also gets the states of that many places before its first.
    """

    def earlier(side: Query) -> np.ndarray:
        count = before if before and side.before_TD is None else 0
        return np.arange(max(1, side.places[0] - count), side.places[0])

    def lacking(side: Query) -> np.ndarray:
        return earlier(side) if len(side.states_TD) else np.append(earlier(side), side.places)

    queries, context = list(queries), model.config.max_position_embeddings
    sides = [side for query in queries for side in query.sides]
    windows = [(side, *window) for side in sides for window in _windows(lacking(side), context)]
    read = [torch.from_numpy(side.tokens[first : places[-1]]) for side, first, places in windows]
    found: dict[int, dict[int, Tensor]] = defaultdict(dict)
    for batch in by_length(np.array(list(map(len, read))), model.device):
        states_BLD = model.states(pad_sequence([read[n] for n in batch], True).to(model.device))
        for (side, first, places), row in zip((windows[n] for n in batch), states_BLD, strict=True):
            found[id(side)][first] = row[torch.from_numpy(places - first - 1)].float()

    def filled(query: Query) -> Query:
        parts = [part for _, part in sorted(found[id(query)].items())]
        states_TD = torch.cat(parts + [query.states_TD] * bool(len(query.states_TD)))
        count, against = len(earlier(query)), query.against and filled(query.against)
        before_TD = states_TD[:count] if before and query.before_TD is None else query.before_TD
        return replace(query, states_TD=states_TD[count:], before_TD=before_TD, against=against)

    return list(map(filled, queries))


@torch.no_grad()
def with_readings(bank: Bank, queries: list[Query]) -> Iterator[Query]:
    """Queries of one model, which have their states, each with its `reading`.

    A few at a time share the products with the output layer and the bank, which are slow for the
    rows of one.
    """
    ends = np.cumsum([sum(len(side.places) for side in query.sides) for query in queries])
    for _, pairs in groupby(zip(ends, queries, strict=True), lambda p: p[0] // _TOKENS_TOGETHER):
        group = [query for _, query in pairs]
        readings = _readings(bank, [side for query in group for side in query.sides])
        for query in group:
            reading = next(readings)
            against = query.against and replace(query.against, _reading=next(readings))
            yield replace(query, _reading=reading, against=against)


def _readings(bank: Bank, sides: list[Query]) -> Iterator[Reading]:
    states_TD = torch.cat([side.states_TD for side in sides])
    found = sides[0].readout.rivals(states_TD, torch.cat([s.targets_T for s in sides]), RIVALS)
    before = [side.before_TD for side in sides if side.before_TD is not None]
    cosines_TK, mixture = bank.cosines_and_mixture(torch.cat([states_TD, *before]))
    arrays = [tensor.cpu().numpy() for tensor in (*found, cosines_TK)]
    own, earlier = slice(0), slice(len(states_TD))
    for side in sides:
        own = slice(own.stop, own.stop + len(side.places))
        count = 0 if side.before_TD is None else len(side.before_TD)
        earlier = slice(earlier.stop, earlier.stop + count)
        yield Reading(mixture[own], mixture[earlier], *(array[own] for array in arrays))


def _windows(places: np.ndarray, context: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each window's first token and its places. After the first, they move by half a context."""
    stride = max(1, context // 2)
    firsts = stride * -(-(places - context).clip(min=0) // stride)
    for first in np.unique(firsts).tolist():
        yield first, places[firsts == first]
