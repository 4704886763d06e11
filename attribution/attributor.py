"""A run's model and index, opened together for questions."""

import copy
import math
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from attribution.aggregate import Grouping
from attribution.answering import Answer, Reporter, answers
from attribution.audit import Auditor, check_stream, held_out_controls
from attribution.cards import Card, by_words, make_card, neighbourhood_sizes
from attribution.fields import Fields
from attribution.indexed_model import IndexedModel
from attribution.query import Posed, Question, Span, as_question, pose
from attribution.results import Attribution, Audit
from attribution.scorers.influence import Scope
from attribution.scorers.named import Method, check_method, make_method
from attribution.threads import in_batches
from prism import limits
from prism.errors import PrismError, arg
from prism.lm import LanguageModel
from prism.run import Run

if TYPE_CHECKING:
    from prism.edits.edit import GivenEdit

Conditions = Mapping[str, Any] | None


class Attributor:
    """A run's model and index. Made by `Attributor.open`."""

    def __init__(self, run: Run, indexed: IndexedModel) -> None:
        self._indexed, self._index = indexed, indexed.index
        self._exposures = run.exposures()
        self._fields = Fields(self._index)
        self._methods: dict[str, Method] = {}
        self._lock = threading.Lock()

    @classmethod
    def open(cls, run: str | os.PathLike[str], *, device: str | None = None) -> "Attributor":
        """For a run that has an index. By default the model goes on a GPU if there is one."""
        home = Run(run)
        return cls(home, IndexedModel.open(home, device))

    @property
    def lm(self) -> LanguageModel:
        """The model that the questions are put to."""
        return LanguageModel(self._indexed.lm)

    def with_edits(self, *edits: "GivenEdit") -> "Attributor":
        """The same index, asked by an edited model. This one is not changed."""
        twin = copy.copy(self)
        twin._indexed = self._indexed.asked_by(self._indexed.lm.with_edits(*edits))
        return twin

    def attribute(
        self,
        prompt: str,
        completion: str | None = None,
        *,
        span: Span | None = None,
        against: str | None = None,
        max_new_tokens: int | None = None,
        by: str = "passage",
        top: int = 5,
        method: str = "influence",
        where: Conditions = None,
        exclude: Conditions = None,
        entries: int | None = None,
        exhaustive: bool = False,
    ) -> Attribution:
        """The text behind a completion; by default, behind the model's own likeliest one.

        `span` and `against` are as in `Question`. `by` is "passage", "document", "origin", "file"
        or a metadata field. `where` and `exclude` map fields to a value or a list of values.
        `entries` is how much of the index to read, and `exhaustive` reads all that could score.
        A score is an estimate from the last layer, not proof of copying.
        """
        reporter, scope = self._settings(by, top, method, where, exclude, entries, exhaustive)
        posed = pose(self._indexed.lm, Question(prompt, completion, against, span), max_new_tokens)
        [answer] = self._answers(method, scope, [posed])
        return reporter.report(answer, reporter.totals(answer))

    def attribute_many(
        self,
        questions: Iterable[Any],
        *,
        max_new_tokens: int | None = None,
        by: str = "passage",
        top: int = 5,
        method: str = "influence",
        where: Conditions = None,
        exclude: Conditions = None,
        entries: int | None = None,
        exhaustive: bool = False,
    ) -> Iterator[Attribution]:
        """As `attribute`, for `Question`s, prompts, (prompt, completion) pairs or mappings.

        All are checked first. The results come in order, as they are found.
        """
        reporter, scope = self._settings(by, top, method, where, exclude, entries, exhaustive)

        def results(batch: list[Posed]) -> Iterator[Attribution]:
            for answer in self._answers(method, scope, batch):
                yield reporter.report(answer, reporter.totals(answer))

        return in_batches(results, self._posed(questions, max_new_tokens, "question"))

    def audit(
        self,
        questions: Iterable[Any],
        *,
        controls: Iterable[Any] | None = None,
        out: str | os.PathLike[str] | None = None,
        max_new_tokens: int | None = None,
        by: str = "document",
        top: int = 20,
        method: str = "influence",
        where: Conditions = None,
        exclude: Conditions = None,
        entries: int | None = None,
        exhaustive: bool = False,
    ) -> Audit:
        """Total many questions by document or by a field. `out` gets each one's own result.

        `controls` are ordinary questions to compare with; by default, stretches of held-out text.
        `out` is a new .jsonl or .csv file.
        """
        if by == "passage":
            raise PrismError(
                f"an audit totals by document or by a field. Choose another {arg('by')}."
            )
        check_stream(out)
        reporter, scope = self._settings(by, top, method, where, exclude, entries, exhaustive)
        posed = self._posed(questions, max_new_tokens, "question")
        if not posed:
            raise PrismError("there are no questions. Give at least one.")
        if controls is None:
            usual = held_out_controls(self._index, posed)
        else:
            usual = self._posed(controls, max_new_tokens, "control")
        auditor = Auditor(reporter, partial(self._answers, method, scope))
        return auditor.audit(posed, usual, controls is None, out)

    def card(self, prototype: int, *, contexts: int = 5) -> Card:
        """One prototype, with its nearest contexts from different documents."""
        limits.check_count("top", contexts, limits.RESULTS)
        return make_card(self._indexed, prototype, contexts)

    def prototypes(self, search: str | None = None, *, top: int = 20) -> list[Card]:
        """Cards without contexts: the most used, or those under which these words were written."""
        limits.check_count("top", top, limits.RESULTS)
        sizes = neighbourhood_sizes(self._index)
        if search is None:
            largest = np.argsort(-sizes, kind="stable")[:top].tolist()
            return [make_card(self._indexed, prototype, 0) for prototype in largest]
        found = by_words(self._indexed, search, top).items()
        return [replace(make_card(self._indexed, one, 0), matches=count) for one, count in found]

    def _settings(
        self,
        by: str,
        top: int,
        method: str,
        where: Conditions,
        exclude: Conditions,
        entries: int | None,
        exhaustive: bool,
    ) -> tuple[Reporter, Scope]:
        limits.check_count("top", top, limits.RESULTS)
        check_method(method)
        if entries is not None:
            limits.check_count("entries", entries, limits.POSITIONS)
            if method != "influence" or exhaustive:
                raise PrismError(
                    f"{arg('entries')} bounds influence alone, and not with {arg('exhaustive')}."
                )
        field = None if by in ("passage", "document") else self._fields.field(by, "by")
        scope = Scope(math.inf if exhaustive else entries, self._fields.filter(where, exclude))
        grouping, is_filtered = Grouping(by, field), scope.filter is not None
        return Reporter(self._indexed, self._exposures, method, grouping, top, is_filtered), scope

    def _posed(self, questions: Iterable[Any], new_tokens: int | None, kind: str) -> list[Posed]:
        if isinstance(questions, str | Mapping | os.PathLike) or hasattr(questions, "iterrows"):
            raise PrismError(f"give the {kind}s as a list: of prompts, pairs or mappings.")
        posed = []
        for number, value in enumerate(questions, 1):
            name = str(number)
            try:
                question = as_question(value)
                name = name if question.id is None else str(question.id)
                posed.append(pose(self._indexed.lm, replace(question, id=name), new_tokens))
            except PrismError as error:
                raise PrismError(f"{kind} {name}: {error}") from None
        return posed

    def _answers(self, method: str, scope: Scope, posed: list[Posed]) -> Iterator[Answer]:
        with self._lock:
            if method not in self._methods:
                self._methods[method] = make_method(method, self._indexed)
        return answers(self._indexed, self._methods[method], scope, posed)
