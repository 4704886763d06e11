"""A user's question, and the tokens that it comes to."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from attribution.scorers.asking import Asked
from prism.errors import PrismError, arg
from prism.query import Query
from prism.terminal import quoted
from prism.token_model import TokenModel

Span = str | int | tuple[int, int]


@dataclass(frozen=True)
class Question:
    """With no `completion`, it is about the model's likeliest one.

    `span` narrows it to part of the completion: some of its text, one token's number, or a
    (start, end) of token numbers, counted from 0 and without the end. `against` is another
    completion, and asks why the model prefers one to the other.
    """

    prompt: str
    completion: str | None = None
    against: str | None = None
    span: Span | None = None
    id: str | None = None


def as_question(value: Any) -> Question:
    if isinstance(value, Question):
        return value
    if isinstance(value, str):
        return Question(value)
    if isinstance(value, Mapping) and "prompt" in value:
        return Question(**{f.name: value[f.name] for f in fields(Question) if f.name in value})
    if isinstance(value, tuple | list) and len(value) == 2:
        return Question(*value)
    raise PrismError(
        f"cannot ask about {value!r:.60}. Give a prompt, a (prompt, completion) pair, or a "
        'mapping with a "prompt".'
    )


@dataclass(frozen=True)
class Posed:
    """`sides` is the completion's tokens, and then the other completion's if there is one."""

    question: Question
    completion: str
    sides: list[Asked]
    prompt_tokens: int
    notes: list[str]


def pose(lm: TokenModel, question: Question, new_tokens: int | None = None) -> Posed:
    query = lm.query(question.prompt, question.completion, new_tokens)
    sides, notes = [_asked(query, _columns(lm, query, question.span))], list(query.notes)
    if question.against is not None:
        if question.span is not None:
            raise PrismError(f"{arg('against')} compares whole completions. Leave out the span.")
        if not question.against or question.against == query.completion:
            raise PrismError(
                f"{arg('against')} is empty, or is the completion itself. Give another answer."
            )
        other = lm.query(question.prompt, question.against)
        sides.append(_asked(other, np.arange(len(other.targets))))
        notes += other.notes
    return Posed(question, query.completion, sides, len(query.context), notes)


def _asked(query: Query, columns: np.ndarray) -> Asked:
    return Asked(np.array(query.context + query.targets), len(query.context) + columns)


def _columns(lm: TokenModel, query: Query, span: Span | None) -> np.ndarray:
    count = len(query.targets)
    if span is None:
        return np.arange(count)
    if isinstance(span, str):
        return _covering(lm, query, span)
    start, end = (span, span + 1) if isinstance(span, int) else span
    if not 0 <= start < end <= count:
        raise PrismError(
            f"the span is {start}:{end}, and the completion has {count} token(s). Give "
            f"START:END with 0 <= START < END <= {count}, or one token's number."
        )
    return np.arange(start, end)


def _covering(lm: TokenModel, query: Query, words: str) -> np.ndarray:
    """The tokens that overlap these words."""
    text = lm.tokenizer.continuation(query.context, query.targets)
    if not words or (times := text.count(words)) != 1:
        cause = f"stands {times} times in" if words and times else "is not in"
        raise PrismError(
            f"the span {quoted(words)} {cause} the completion {quoted(text[:200])}. Give words "
            f"that stand there once, or give the tokens' numbers."
        )
    tokens = [*query.context[1:], *query.targets]
    whole = lm.tokenizer.continuation(query.context[:1], tokens)
    spans = lm.tokenizer.spans(whole, tokens)
    if spans is None:
        raise PrismError(
            "the completion's tokens do not follow its text. Give the tokens' numbers."
        )
    start = len(whole) - len(text) + text.index(words)
    starts, ends = spans[len(query.context) - 1 :].T
    return np.flatnonzero((ends > start) & (starts < start + len(words)))
