"""A run's model and index, opened together for queries.

The commands, the explorer, `select` and the proof all ask through it.
"""

import copy
import math
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from attribution.aggregate import Aggregator
from attribution.audit import accumulate, check_stream, run_audit
from attribution.blame import Shares
from attribution.cards import Card, by_words, make_card
from attribution.fields import Fields
from attribution.index.search import Index
from attribution.ledger import LedgerAggregator, LedgerIndex, LedgerScorer
from attribution.results import Attribution, Audit
from attribution.scorers import SAMPLED, Scorer, check_method
from attribution.scorers.change import Change
from attribution.scorers.scores import Scope
from prism import limits
from prism.compute.runtime import in_threads
from prism.data.fields import Conditions
from prism.edits.edit import GivenEdit
from prism.errors import PrismError, arg
from prism.inference.lm import LanguageModel, load
from prism.inference.query import Messages, Query, Question, Span, as_queries, as_query
from prism.run import Run
from prism.terminal import progress


class Attributor:
    """A run's model and index. Made by `Attributor.open`."""

    def __init__(self, run: Run, index: Index) -> None:
        self.run = run
        self.index = index
        self.fields = Fields(index)
        self._lm = index.lm
        self._scorers: dict[str, Scorer] = {}
        self._lock = threading.Lock()
        self._change = None if run.has_memory() else Change.of(run, index)
        self._good: Shares | None = None

    @classmethod
    def open(cls, run: str | os.PathLike[str], *, device: str | None = None) -> "Attributor":
        """For a run that has an index or a memory. By default the model goes on any GPU."""
        home = Run(run)
        if home.has_memory():
            return cls(home, LedgerIndex(home, load(run, device=device)))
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

    def sparing(self, good: Iterable[Any], *, chat: bool = False) -> "Attributor":
        """The same, but it spares the records that do more for these answers than for a query.

        `good` are as the questions of `attribute_many`. This one is not changed.
        """
        self.check_blames(arg("good"))
        if not (queries := self.queries(good, chat, None, "good answer")):
            raise PrismError(f"{arg('good')} is empty. Give at least one answer.")
        tally = accumulate(self.aggregator("document"), "Tracing the good answers", queries)
        twin = copy.copy(self)
        twin._good = Shares(*tally.sources.leading(sys.maxsize))
        return twin

    def check_blames(self, what: str) -> None:
        if not self.run.has_memory() and not (self._change and self._change.changes.has_base):
            raise PrismError(
                f"{what} needs a run that knows its base model, to say which records are to blame. "
                f"Convert it with {arg('base')} and {arg('trained_on', True)}, or train a memory."
            )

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
        top: int | None = None,
        method: str | None = None,
        where: Conditions = None,
        exclude: Conditions = None,
        entries: int | None = None,
        exhaustive: bool = False,
    ) -> Attribution:
        """The text behind a completion; by default, behind the model's own likeliest one.

        `prompt` is a text or a list of messages. If those end with an answer, that is the
        completion. With `chat`, a text is a user's turn.
        `span` narrows the query to part of the completion: some of its text, one token's number,
        or a (start, end) of token numbers, counted from 0 and without the end.
        `against` is another completion, and asks why the model prefers one to the other.
        `by` is "passage", "document", "origin", "subfolder", "folder", "file" or a metadata field.
        `where` and `exclude` map fields to a value or a list of values.
        `entries` is how much of the index to read, and `exhaustive` reads all that could score.
        `top` is how many to list, by default 5.
        The default `method` is "change" for a pretrained model that was tuned once, on
        conversations or with a base, and else "profile".
        Their scores are estimates. A memory has only "ledger", whose nats sum to the `gain`.
        """
        aggregator = self.aggregator(by, top, method, where, exclude, entries, exhaustive)
        question = Question(prompt, completion, against, span)
        query = as_query(self.lm.model, self.lm.corpus_tokenizer, question, chat, max_new_tokens)
        [result] = aggregator.results([query])
        return result

    def attribute_many(
        self,
        questions: Iterable[Any],
        *,
        chat: bool = False,
        max_new_tokens: int | None = None,
        **settings: Any,
    ) -> Iterator[Attribution]:
        """As `attribute`, for `Question`s, prompts, (prompt, completion) pairs or mappings.

        All are checked first. The results come in order, as they are found.
        `settings` are those of `attribute`, from `by` to `exhaustive`.
        """
        aggregator = self.aggregator(**settings)
        return in_threads(aggregator.results, self.queries(questions, chat, max_new_tokens))

    def score_matrix(
        self,
        questions: Iterable[Any],
        *,
        chat: bool = False,
        max_new_tokens: int | None = None,
        **settings: Any,
    ) -> np.ndarray:
        """Every score as one array, with a row for each question and a column for each record.

        The records are the run's own, in the order of your files and of `record_ids`. One that was
        never trained on scores 0. `settings` are `attribute`'s, from `method` on.
        """
        aggregator = self.aggregator("document", **settings)
        queries = self.queries(questions, chat, max_new_tokens)
        corpus = self.run.corpus()
        own = [one for one in self.index.basis if one.corpus.fingerprint == corpus.fingerprint]
        order = corpus.as_read()

        def rows(batch: list[Query]) -> Iterator[np.ndarray]:
            for _, scores in aggregator.scorer(batch, aggregator.scope):
                pairs = scores.within(own)
                yield np.bincount(pairs.documents, pairs.weighted, len(corpus))[order]

        matrix = np.empty((len(queries), len(corpus)), np.float32)
        with progress("Scoring", len(queries)) as report:
            for number, row in enumerate(in_threads(rows, queries)):
                matrix[number] = row
                report(number + 1, f"{number + 1:,} questions")
        return matrix

    def record_ids(self) -> list[str]:
        """Of the run's own records, in the order of your files."""
        corpus = self.run.corpus()
        return corpus.fields(corpus.as_read(), "id")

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
        **settings: Any,
    ) -> Audit:
        """Total many questions by document or by a field. `out` gets each one's own result.

        `controls` are ordinary questions to compare with; by default, from held-out text.
        `out` is a new .jsonl or .csv file. `settings` are `attribute`'s, from `method` on.
        """
        if by == "passage":
            raise PrismError(
                f"an audit totals by document or by a field. Choose another {arg('by')}."
            )
        check_stream(out)
        aggregator = self.aggregator(by, top, **settings)
        queries = self.queries(questions, chat, max_new_tokens)
        if not queries:
            raise PrismError("there are no questions. Give at least one.")
        if controls is not None:
            controls = self.queries(controls, chat, max_new_tokens, "control")
        return run_audit(aggregator, queries, controls, out)

    def card(self, prototype: int, *, contexts: int = 5) -> Card:
        """One prototype, with its nearest contexts from different documents."""
        limits.check_count("top", contexts, limits.RESULTS)
        return make_card(self.index, prototype, contexts)

    def prototypes(self, search: str | None = None, *, top: int = 20) -> list[Card]:
        """Cards without contexts: the most used, or those under which these words were written."""
        limits.check_count("top", top, limits.RESULTS)
        sizes = self.index.sizes_K
        if search is None:
            largest = np.argsort(-sizes, kind="stable")[:top].tolist()
            return [make_card(self.index, prototype, 0) for prototype in largest]
        found = by_words(self.index, search, top).items()
        return [replace(make_card(self.index, one, 0), matches=count) for one, count in found]

    def queries(
        self, given: Iterable[Any], chat: bool, new_tokens: int | None, kind: str = "question"
    ) -> list[Query]:
        return as_queries(self.lm.model, self.lm.corpus_tokenizer, given, chat, new_tokens, kind)

    def aggregator(
        self,
        by: str = "passage",
        top: int | None = None,
        method: str | None = None,
        where: Conditions = None,
        exclude: Conditions = None,
        entries: int | None = None,
        exhaustive: bool = False,
    ) -> Aggregator:
        """What scores and totals queries under these settings."""
        if top is not None:
            limits.check_count("top", top, limits.RESULTS)
        check_method(method)
        has_ledger = isinstance(self.index, LedgerIndex)
        method = method or ("ledger" if has_ledger else "change" if self._change else "profile")
        if has_ledger and method != "ledger":
            raise PrismError(f"a memory's sources are in its ledger. Leave out {arg('method')}.")
        if entries is not None:
            limits.check_count("entries", entries, limits.POSITIONS)
            if method not in SAMPLED or exhaustive:
                raise PrismError(
                    f"{arg('entries')} bounds change, profile and influence alone, and not with "
                    f"{arg('exhaustive')}."
                )
        field = None if by in ("passage", "document") else self.fields.field(by, "by")
        only = self.fields.filter(where, exclude)
        scope = Scope(math.inf if exhaustive else entries, only, for_totals=by != "passage")
        if isinstance(self.index, LedgerIndex):
            scorer = LedgerScorer(self.index, self.lm)
            return LedgerAggregator(
                self.index, scorer, scope, by, field, top, self._good, bool(self.lm.edits)
            )
        with self._lock:
            if method not in self._scorers:
                self._scorers[method] = Scorer(method, self.index, self._change)
        return Aggregator(self.index, self._scorers[method], scope, by, field, top, self._good)
