"""A run's model and index, opened together for queries."""

import copy
import math
import os
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from attribution.aggregate import Aggregator
from attribution.audit import check_stream, held_out_controls, run_audit
from attribution.cards import Card, by_words, make_card
from attribution.fields import Conditions, Fields
from attribution.index.search import Index
from attribution.question import Question, Span, encode_question, encode_questions
from attribution.results import Attribution, Audit
from attribution.scorers import Scorer, check_method
from attribution.scorers.scores import Scope
from prism import limits
from prism.errors import PrismError, arg
from prism.lm import LanguageModel, Messages
from prism.query import Query
from prism.run import Run
from prism.runtime import in_threads

if TYPE_CHECKING:
    from prism.edits.edit import GivenEdit


class Attributor:
    """A run's model and index. Made by `Attributor.open`."""

    def __init__(self, run: Run, index: Index) -> None:
        self._index, self._lm = index, index.lm
        self._fields = Fields(self._index)
        self._scorers: dict[str, Scorer] = {}
        self._lock = threading.Lock()

    @classmethod
    def open(cls, run: str | os.PathLike[str], *, device: str | None = None) -> "Attributor":
        """For a run that has an index. By default the model goes on a GPU if there is one."""
        home = Run(run)
        return cls(home, Index.open(home, device))

    @property
    def lm(self) -> LanguageModel:
        """The model that is asked."""
        return self._lm

    def with_edits(self, *edits: "GivenEdit") -> "Attributor":
        """The same index, asked by an edited model. This one is not changed."""
        twin = copy.copy(self)
        twin._lm = self._lm.with_edits(*edits)
        return twin

    def attribute(
        self,
        prompt: str | Messages,
        completion: str | None = None,
        *,
        chat: bool = False,
        span: Span | None = None,
        against: str | None = None,
        max_new_tokens: int | None = None,
        by: str = "passage",
        top: int = 5,
        method: str = "profile",
        where: Conditions = None,
        exclude: Conditions = None,
        entries: int | None = None,
        exhaustive: bool = False,
    ) -> Attribution:
        """The text behind a completion; by default, behind the model's own likeliest one.

        `prompt`, `span` and `against` are as in `Question`. With `chat`, a text is a user's turn.
        `by` is "passage", "document", "origin", "subfolder", "folder", "file" or a metadata field.
        `where` and `exclude` map fields to a value or a list of values.
        `entries` is how much of the index to read, and `exhaustive` reads all that could score.
        A score is an estimate from the last layer, not proof of copying.
        """
        aggregator, scope = self._settings(by, top, method, where, exclude, entries, exhaustive)
        question = Question(prompt, completion, against, span)
        query = encode_question(self._lm, question, max_new_tokens, chat)
        [(query, scores)] = aggregator.scorer([query], scope)
        return aggregator.result(query, scores)

    def attribute_many(
        self,
        questions: Iterable[Any],
        *,
        chat: bool = False,
        max_new_tokens: int | None = None,
        by: str = "passage",
        top: int = 5,
        method: str = "profile",
        where: Conditions = None,
        exclude: Conditions = None,
        entries: int | None = None,
        exhaustive: bool = False,
    ) -> Iterator[Attribution]:
        """As `attribute`, for `Question`s, prompts, (prompt, completion) pairs or mappings.

        All are checked first. The results come in order, as they are found.
        """
        aggregator, scope = self._settings(by, top, method, where, exclude, entries, exhaustive)

        def results(batch: list[Query]) -> Iterator[Attribution]:
            return (aggregator.result(*scored) for scored in aggregator.scorer(batch, scope))

        return in_threads(
            results, encode_questions(self._lm, questions, max_new_tokens, chat, "question")
        )

    def audit(
        self,
        questions: Iterable[Any],
        *,
        chat: bool = False,
        controls: Iterable[Any] | None = None,
        out: str | os.PathLike[str] | None = None,
        max_new_tokens: int | None = None,
        by: str = "document",
        top: int = 20,
        method: str = "profile",
        where: Conditions = None,
        exclude: Conditions = None,
        entries: int | None = None,
        exhaustive: bool = False,
    ) -> Audit:
        """Total many questions by document or by a field. `out` gets each one's own result.

        `controls` are ordinary questions to compare with; by default, from held-out text.
        `out` is a new .jsonl or .csv file.
        """
        if by == "passage":
            raise PrismError(
                f"an audit totals by document or by a field. Choose another {arg('by')}."
            )
        check_stream(out)
        aggregator, scope = self._settings(by, top, method, where, exclude, entries, exhaustive)
        queries = encode_questions(self._lm, questions, max_new_tokens, chat, "question")
        if not queries:
            raise PrismError("there are no questions. Give at least one.")
        if controls is None:
            usual = held_out_controls(self._index, queries)
        else:
            usual = encode_questions(self._lm, controls, max_new_tokens, chat, "control")
        return run_audit(aggregator, scope, queries, usual, controls is None, out)

    def card(self, prototype: int, *, contexts: int = 5) -> Card:
        """One prototype, with its nearest contexts from different documents."""
        limits.check_count("top", contexts, limits.RESULTS)
        return make_card(self._index, prototype, contexts)

    def prototypes(self, search: str | None = None, *, top: int = 20) -> list[Card]:
        """Cards without contexts: the most used, or those under which these words were written."""
        limits.check_count("top", top, limits.RESULTS)
        sizes = self._index.sizes_K
        if search is None:
            largest = np.argsort(-sizes, kind="stable")[:top].tolist()
            return [make_card(self._index, prototype, 0) for prototype in largest]
        found = by_words(self._index, search, top).items()
        return [replace(make_card(self._index, one, 0), matches=count) for one, count in found]

    def _settings(
        self,
        by: str,
        top: int,
        method: str,
        where: Conditions,
        exclude: Conditions,
        entries: int | None,
        exhaustive: bool,
    ) -> tuple[Aggregator, Scope]:
        limits.check_count("top", top, limits.RESULTS)
        check_method(method)
        if entries is not None:
            limits.check_count("entries", entries, limits.POSITIONS)
            if method not in ("profile", "influence") or exhaustive:
                raise PrismError(
                    f"{arg('entries')} bounds profile and influence alone, and not with "
                    f"{arg('exhaustive')}."
                )
        field = None if by in ("passage", "document") else self._fields.field(by, "by")
        only = self._fields.filter(where, exclude)
        scope = Scope(math.inf if exhaustive else entries, only, for_totals=by != "passage")
        is_filtered = scope.filter is not None
        with self._lock:
            if method not in self._scorers:
                self._scorers[method] = Scorer(method, self._index)
        scorer = self._scorers[method]
        return Aggregator(self._index, scorer, by, field, top, is_filtered), scope
