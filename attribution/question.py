"""A `Question` is how a user writes a query. This turns one into its tokens."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from prism.data.tokenizer import Tokenizer
from prism.errors import PrismError, arg
from prism.generate import Sampling
from prism.lm import LanguageModel, Messages
from prism.query import (
    Query,
    as_prompt,
    complete,
    completion_tokens,
    encode_query,
    has_answer,
    without_answer,
)
from prism.terminal import quoted

Span = str | int | tuple[int, int]


@dataclass(frozen=True)
class Question:
    """With no `completion`, it is about the model's likeliest one.

    `prompt` is a text or a list of messages. If those end with an answer, that is the completion.

    `span` narrows it to part of the completion: some of its text, one token's number, or a
    (start, end) of token numbers, counted from 0 and without the end. `against` is another
    completion, and asks why the model prefers one to the other.
    """

    prompt: str | Messages
    completion: str | None = None
    against: str | None = None
    span: Span | None = None
    id: str | None = None


def as_question(value: Any) -> Question:
    if isinstance(value, Question):
        return value
    is_turns = isinstance(value, list) and value and all(isinstance(v, Mapping) for v in value)
    if isinstance(value, str) or is_turns:
        return Question(value)
    if isinstance(value, Mapping) and "messages" in value:
        value = {**value, "prompt": {key: value.get(key) for key in ("messages", "tools")}}
    if isinstance(value, Mapping) and "prompt" in value:
        return Question(**{f.name: value[f.name] for f in fields(Question) if f.name in value})
    if isinstance(value, tuple | list) and len(value) == 2:
        return Question(*value)
    raise PrismError(
        f"cannot ask about {value!r:.60}. Give a prompt, a list of messages, a (prompt, "
        'completion) pair, or a mapping with a "prompt".'
    )


def encode_question(
    lm: LanguageModel, question: Question, new_tokens: int | None = None, chat: bool = False
) -> Query:
    model, tokenizer, prompt = lm.model, lm.corpus_tokenizer, as_prompt(question.prompt, chat)
    if question.completion is None and not has_answer(prompt):
        sampling = Sampling(max_new_tokens=completion_tokens(prompt, new_tokens))
        query, _ = complete(model, tokenizer, prompt, sampling)
    else:
        query = encode_query(model, tokenizer, prompt, question.completion)
    if question.span is not None:
        if question.against is not None:
            raise PrismError(f"{arg('against')} compares whole completions. Leave out the span.")
        query = query.only(_columns(tokenizer, query, question.span))
    if question.against is not None:
        if not question.against or question.against == query.completion:
            raise PrismError(
                f"{arg('against')} is empty, or is the completion itself. Give another answer."
            )
        asked = prompt if isinstance(prompt, str) else without_answer(prompt)
        other = encode_query(model, tokenizer, asked, question.against)
        query = replace(query, against=other, notes=list(dict.fromkeys(query.notes + other.notes)))
    return replace(query, id=question.id)


def _columns(tokenizer: Tokenizer, query: Query, span: Span) -> np.ndarray:
    count = len(query.targets)
    if isinstance(span, str):
        return _covering(tokenizer, query, span)
    start, end = (span, span + 1) if isinstance(span, int) else span
    if not 0 <= start < end <= count:
        raise PrismError(
            f"the span is {start}:{end}, and the completion has {count} token(s). Give "
            f"START:END with 0 <= START < END <= {count}, or one token's number."
        )
    return np.arange(start, end)


def _covering(tokenizer: Tokenizer, query: Query, words: str) -> np.ndarray:
    """The tokens that overlap these words."""
    pieces = [tokenizer.token_bytes[token] for token in query.targets.tolist()]
    text, wanted = b"".join(pieces), words.encode(errors="replace")
    if not words or (times := text.count(wanted)) != 1:
        cause = f"stands {times} times in" if words and times else "is not in"
        raise PrismError(
            f"the span {quoted(words)} {cause} the completion {quoted(query.completion[:200])}. "
            "Give words that stand there once, or give the tokens' numbers."
        )
    start, sizes = text.index(wanted), np.array(list(map(len, pieces)))
    ends = sizes.cumsum()
    return np.flatnonzero((ends > start) & (ends - sizes < start + len(wanted)))


def encode_questions(
    lm: LanguageModel, questions: Iterable[Any], new_tokens: int | None, chat: bool, kind: str
) -> list[Query]:
    """Each is named by its id or its number. `kind` is what messages call one."""
    if isinstance(questions, str | Mapping | os.PathLike) or hasattr(questions, "iterrows"):
        raise PrismError(f"give the {kind}s as a list: of prompts, pairs or mappings.")
    queries = []
    for number, value in enumerate(questions, 1):
        name = str(number)
        try:
            question = as_question(value)
            name = name if question.id is None else str(question.id)
            queries.append(encode_question(lm, replace(question, id=name), new_tokens, chat))
        except PrismError as error:
            raise PrismError(f"{kind} {name}: {error}") from None
    return queries
