"""A query: the text that is asked about, as the tokens that the model reads and predicts."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from prism import limits
from prism.data.chat import Rendered, chat_of
from prism.data.tokenizer import Tokenizer
from prism.data.turns import Conversation, conversation_of
from prism.errors import PrismError, arg
from prism.inference.generate import Sampling, draw
from prism.model.modeling import PrismForCausalLM
from prism.model.readout import Readout
from prism.terminal import quoted

Prompt = str | Conversation
Messages = list[dict[str, Any]] | dict[str, Any]
Span = str | int | tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class Query:
    """`tokens` holds the separator and prompt, or a rendered chat; from `start`, the completion.

    `places` are the indices in `tokens` that are scored, and the model reads from index `first`.
    `readout` has the edits of the model that is asked. `against` is the same prompt with another
    completion. `notes` says where the text may not be read as meant.
    """

    readout: Readout
    tokens: np.ndarray
    start: int
    places: np.ndarray
    first: int = 0
    prompt: str = ""
    completion: str = ""
    id: str | None = None
    is_chat: bool = False
    against: "Query | None" = None
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of_tokens(
        cls, readout: Readout, context: list[int], targets: list[int], **others: Any
    ) -> "Query":
        tokens = np.array(context + targets)
        places = np.arange(len(context), len(tokens))
        return cls(readout=readout, tokens=tokens, start=len(context), places=places, **others)

    @property
    def targets(self) -> np.ndarray:
        return self.tokens[self.places]

    @property
    def sides(self) -> list["Query"]:
        return [self, self.against] if self.against else [self]


def encode_query(
    model: PrismForCausalLM,
    tokenizer: Tokenizer,
    prompt: Prompt,
    completion: str | None = None,
    *,
    span: Span | None = None,
    against: str | None = None,
    id: str | None = None,
    max_new_tokens: int | None = None,
    **sampling: Any,
) -> Query:
    """A conversation may end with its completion. If there is none, the model writes it."""
    if completion is None and not has_answer(prompt):
        if max_new_tokens is None:
            # Room for a fact's few words, or for a short answer.
            max_new_tokens = 8 if isinstance(prompt, str) else 64
        settings = Sampling(max_new_tokens=max_new_tokens, **sampling)
        query = _written(model, tokenizer, prompt, settings)
    else:
        query = _given(model, tokenizer, prompt, completion)
    if against is None:
        return replace(query, id=id, places=query.places[_columns(tokenizer, query, span)])
    if span is not None:
        raise PrismError(f"{arg('against')} compares whole completions. Leave out the span.")
    if not against or against == query.completion:
        raise PrismError(
            f"{arg('against')} is empty, or is the completion itself. Give another answer."
        )
    other = _given(model, tokenizer, without_answer(prompt), against)
    return replace(query, id=id, against=other, notes=[*dict.fromkeys(query.notes + other.notes)])


@dataclass(frozen=True)
class Question:
    """What a user asks of `attribute_many`, `audit` or `select`, before it is tokenized.

    The first four fields are as in `Attributor.attribute`. `id` names the question in the results.
    """

    prompt: str | Messages
    completion: str | None = None
    against: str | None = None
    span: Span | None = None
    id: str | None = None


def _as_mapping(question: Any) -> Mapping[str, Any]:
    if isinstance(question, Question):
        return vars(question)
    if isinstance(question, Mapping):
        if "messages" in question:
            return {**question, "prompt": {key: question.get(key) for key in ("messages", "tools")}}
        if "prompt" in question:
            return question
    elif isinstance(question, str):
        return {"prompt": question}
    elif isinstance(question, list | tuple) and question:
        if all(isinstance(turn, Mapping) for turn in question):
            return {"prompt": question}
        if len(question) == 2:
            return {"prompt": question[0], "completion": question[1]}
    raise PrismError(
        f"cannot ask about {question!r:.60}. Give a prompt, a list of messages, a (prompt, "
        'completion) pair, or a mapping with a "prompt".'
    )


def as_query(
    model: PrismForCausalLM,
    tokenizer: Tokenizer,
    question: Any,
    chat: bool = False,
    max_new_tokens: int | None = None,
) -> Query:
    """From a prompt, a list of messages, a (prompt, completion) pair, or a mapping."""
    given = _as_mapping(question)
    parts = {name: given.get(name) for name in ("completion", "span", "against", "id")}
    prompt = as_prompt(given["prompt"], chat)
    return encode_query(model, tokenizer, prompt, max_new_tokens=max_new_tokens, **parts)


def as_queries(
    model: PrismForCausalLM,
    tokenizer: Tokenizer,
    questions: Iterable[Any],
    chat: bool,
    max_new_tokens: int | None,
    kind: str = "question",
) -> list[Query]:
    """Each is named by its id or its number. `kind` is what messages call one."""
    if isinstance(questions, str | Mapping | os.PathLike) or hasattr(questions, "iterrows"):
        raise PrismError(f"give the {kind}s as a list: of prompts, pairs or mappings.")
    queries = []
    for number, question in enumerate(questions, 1):
        is_mapping = isinstance(question, Mapping)
        given = question.get("id") if is_mapping else getattr(question, "id", None)
        name = str(number if given is None else given)
        try:
            named = {**_as_mapping(question), "id": name}
            queries.append(as_query(model, tokenizer, named, chat, max_new_tokens))
        except PrismError as error:
            raise PrismError(f"{kind} {name}: {error}") from None
    return queries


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


def without_answer(prompt: Prompt) -> Any:
    if isinstance(prompt, dict) and has_answer(prompt):
        return prompt | {"messages": prompt["messages"][:-1]}
    return prompt


def encode_prompt(tokenizer: Tokenizer, prompt: Prompt) -> tuple[list[int], list[str]]:
    """The tokens to continue from, and any notes."""
    if isinstance(prompt, dict):
        rendered = _rendered(tokenizer, without_answer(prompt), to_answer=True)
        notes = rendered.notes
        if has_answer(prompt):
            notes.append("The conversation's last answer was left out, and is written anew.")
        return rendered.tokens.tolist(), notes
    limits.check_text("prompt", prompt)
    notes = []
    if prompt.endswith(" "):
        notes.append(
            "The prompt ends in a space. Tokens carry their own leading space, so this changes "
            "what the model predicts."
        )
    notes += _typed_controls(tokenizer, prompt)
    return [tokenizer.separator, *tokenizer.encode(prompt)], notes


def encode_pair(tokenizer: Tokenizer, prompt: str, completion: str) -> tuple[list[int], list[int]]:
    """The tokens of the joined text, in two parts. One that spans the join is the completion's."""
    tokens = tokenizer.encode(prompt + completion)
    spans = tokenizer.spans(prompt + completion, tokens)
    assert spans is not None
    split = int((spans[:, 1] <= len(prompt)).sum())
    return tokens[:split], tokens[split:]


def _rendered(tokenizer: Tokenizer, conversation: Conversation, to_answer: bool) -> Rendered:
    chat = chat_of(tokenizer)
    try:
        rendered = chat.render(conversation, to_answer)
    except PrismError as error:
        raise PrismError(f"the conversation: {error}") from None
    if not tokenizer.chat_template:
        rendered.notes.append(
            "This model has no chat template, and was not trained on the plain one that was used."
        )
    return rendered


def _typed_controls(tokenizer: Tokenizer, prompt: str) -> list[str]:
    if not tokenizer.chat_template or not chat_of(tokenizer).has_controls(prompt):
        return []
    return [f"Control tokens in a prompt are read as text. For a user's turn: {arg('chat', True)}"]


def _written(
    model: PrismForCausalLM, tokenizer: Tokenizer, prompt: Prompt, sampling: Sampling
) -> Query:
    """If the model ends the document at once, that ending is the completion."""
    context, notes = encode_prompt(tokenizer, prompt)
    read = context
    if len(context) > (most := model.config.max_position_embeddings):
        read = context[-max(most // 2, most + 1 - sampling.max_new_tokens) :]
        notes.append(
            f"The prompt has {len(context) - 1:,} tokens. Only its last {len(read):,} are read."
        )
    if not isinstance(prompt, str):
        sampling = sampling.for_chat(model, tokenizer)
    ends = [*tokenizer.ends, *sampling.ends]
    [targets] = draw(model, [read], sampling, ends)
    if len(targets) > 1 and targets[-1] in ends:
        targets.pop()
    return Query.of_tokens(
        model.readout(),
        context,
        targets,
        first=len(context) - len(read),
        prompt=prompt if isinstance(prompt, str) else tokenizer.decode(context),
        completion=tokenizer.continuation(read, targets),
        is_chat=not isinstance(prompt, str),
        notes=notes,
    )


def _given(
    model: PrismForCausalLM, tokenizer: Tokenizer, prompt: Prompt, completion: str | None
) -> Query:
    """Tokenized as one text, as in training."""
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
    context = [tokenizer.separator, *before]
    return Query.of_tokens(
        model.readout(), context, after, prompt=prompt, completion=completion, notes=notes
    )


def _encode_answer(model: PrismForCausalLM, tokenizer: Tokenizer, whole: Conversation) -> Query:
    """Its last turn, tokenized as in training, without the token that ends it."""
    last = {key: value for key, value in whole["messages"][-1].items() if key != "weight"}
    whole = whole | {"messages": [*whole["messages"][:-1], last]}
    rendered = _rendered(tokenizer, whole, to_answer=False)
    places = np.flatnonzero(rendered.answers == rendered.answers.max())
    is_ended = len(places) > 1 and rendered.tokens[places[-1]] in chat_of(tokenizer).controls
    start = places[0]
    end = places[-1] if is_ended else places[-1] + 1
    cut = rendered.spans[start, 0]
    return Query.of_tokens(
        model.readout(),
        rendered.tokens[:start].tolist(),
        rendered.tokens[start:end].tolist(),
        prompt=rendered.text[:cut],
        completion=rendered.text[cut : rendered.spans[end - 1, 1]],
        is_chat=True,
        notes=rendered.notes,
    )


def _columns(tokenizer: Tokenizer, query: Query, span: Span | None) -> np.ndarray:
    count = len(query.places)
    if span is None:
        return np.arange(count)
    if isinstance(span, str):
        return _covering(tokenizer, query, span)
    start, end = (span, span + 1) if isinstance(span, int | np.integer) else span
    if not 0 <= start < end <= count:
        raise PrismError(
            f"the span is {start}:{end}, and the completion has {count} token(s). Give "
            f"START:END with 0 <= START < END <= {count}, or one token's number."
        )
    return np.arange(start, end)


def _covering(tokenizer: Tokenizer, query: Query, words: str) -> np.ndarray:
    """The tokens that overlap these words."""
    pieces = [tokenizer.token_bytes[token] for token in query.targets.tolist()]
    text = b"".join(pieces)
    wanted = words.encode(errors="replace")
    if (times := text.count(wanted) if words else 0) != 1:
        cause = f"stands {times} times in" if times else "is not in"
        raise PrismError(
            f"the span {quoted(words)} {cause} the completion {quoted(query.completion[:200])}. "
            "Give words that stand there once, or give the tokens' numbers."
        )
    start = text.index(wanted)
    sizes = np.array(list(map(len, pieces)))
    ends = sizes.cumsum()
    return np.flatnonzero((ends > start) & (ends - sizes < start + len(wanted)))
