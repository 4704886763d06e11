"""What the explorer shows of a completion. It works in tokens, as the model wrote them."""

import os
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from attribution.aggregate import Grouping
from attribution.answering import Reporter, answers
from attribution.explorer.bank_views import BankViews
from attribution.fields import Fields, sampled_documents
from attribution.indexed_model import IndexedModel
from attribution.query import Posed, Question
from attribution.scorers.asking import Asked
from attribution.scorers.influence import Scope, influence
from prism.edits.edit import Edit
from prism.edits.editor import Editor
from prism.errors import PrismError
from prism.explain import TokenExplanation
from prism.query import Query
from prism.run import Exposure, Run

_SOURCES = 8
_CARDS_PER_TOKEN = 6
_MOST_VALUES_TO_OFFER_FIRST = 40


def token_views(indexed: IndexedModel, tokens: list[int]) -> list[dict[str, Any]]:
    return [{"id": token, "text": indexed.lm.tokenizer.label(token)} for token in tokens]


class Traces:
    def __init__(self, bank: BankViews, fields: Fields, exposures: list[Exposure]) -> None:
        self._bank, self._fields, self._exposures = bank, fields, exposures

    def trace(
        self,
        indexed: IndexedModel,
        context: list[int],
        tokens: list[int],
        span: tuple[int, int],
        field: str,
    ) -> dict[str, Any]:
        lm, (start, end) = indexed.lm, span
        if not 0 <= start < end <= len(tokens):
            raise PrismError(
                f"the span is {start}:{end}. Give one within the {len(tokens)} tokens."
            )
        if max(*context, *tokens) >= lm.tokenizer.size or len(context) + end - 1 > lm.context:
            raise PrismError("these tokens are not this model's, or are too many. Generate again.")
        asked = Asked(np.array(context + tokens), len(context) + np.arange(start, end))
        completion = lm.tokenizer.continuation(context, tokens)
        posed = Posed(
            Question(lm.tokenizer.decode(context[1:])), completion, [asked], len(context), []
        )
        [answer] = answers(indexed, influence, Scope(), [posed])
        reporter = Reporter(
            indexed, self._exposures, "influence", Grouping("passage", None), _SOURCES, False
        )
        groupings = {
            "passage": reporter.grouping,
            "document": Grouping("document", None),
            "field": Grouping(field, self._fields.field(field, "field")),
        }
        results = {}
        for name, grouping in groupings.items():
            one = replace(reporter, grouping=grouping)
            results[name] = one.report(answer, one.totals(answer)).to_dict()
        query = Query("", "", context + tokens[:start], tokens[start:end], [])
        editor = lm.model.editor() or Editor(indexed.bank, ())
        explained = indexed.explainer.explain(
            query, answer.predictions[0].states_TD, editor, with_signatures=False
        )
        return {"logit": self._logit(explained.tokens), "by": results}

    def _logit(self, tokens: list[TokenExplanation]) -> dict[str, Any]:
        """Summed over the span."""
        parts: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(2))
        for part in (part for token in tokens for part in token.prototypes):
            parts[part.id] += part.contribution, part.weight / len(tokens)
        ids = sorted(parts, key=lambda i: -abs(parts[i][0]))
        summed = {
            name: sum(getattr(t, name) for t in tokens)
            for name in ("logit", "baseline", "residual", "edit")
        }
        return summed | {
            "probability": float(np.prod([token.probability for token in tokens])),
            "prototype_probability": float(np.prod([t.prototype_probability for t in tokens])),
            "prototypes": [
                one | {"contribution": parts[one["id"]][0], "weight": parts[one["id"]][1]}
                for one in self._bank.briefs(ids)
            ],
        }


class Explorer:
    def __init__(self, run: str | os.PathLike[str], edits: tuple[Edit, ...] = ()) -> None:
        self.run = Run(run)
        unedited = IndexedModel.open(self.run)
        self.indexed = unedited.asked_by(unedited.lm.with_edits(*edits))
        self.fingerprint: str = self.indexed.index.manifest["model_fingerprint"]
        self.bank = BankViews(self.run, self.indexed)
        self.traces = Traces(self.bank, Fields(self.indexed.index), self.run.exposures())
        self.bank.labels.all()

    def summary(self) -> dict[str, Any]:
        index = self.indexed.index
        return {
            "name": self.run.path.resolve().name,
            "prototypes": len(self.indexed.bank.prototypes_KD),
            "context": self.indexed.lm.context,
            "indexed_tokens": sum(segment.part.positions.size for segment in index.segments),
            "has_sources": index.has_sources,
            "fields": self._fields(),
        }

    def bundle(self, prompt: str, completion: str | None) -> dict[str, Any]:
        """One query's answers, for a page with no server: each token's, and the whole's."""
        query, summary = self.indexed.lm.query(prompt, completion), self.summary()
        count, field = len(query.targets), summary["fields"][0]
        traces = {
            f"{start}:{end}": self.traces.trace(
                self.indexed, query.context, query.targets, (start, end), field
            )
            for start, end in dict.fromkeys([(0, count), *((n, n + 1) for n in range(count))])
        }
        shown = {
            p["id"]
            for trace in traces.values()
            for p in trace["logit"]["prototypes"][:_CARDS_PER_TOKEN]
        }
        return {
            "run": summary,
            "prompt": self.indexed.lm.tokenizer.decode(query.context[1:]),
            "tokens": token_views(self.indexed, query.targets),
            "traces": traces,
            "cards": {prototype: self.bank.card(prototype) for prototype in sorted(shown)},
        }

    def _fields(self) -> list[str]:
        """Those that sort the documents into a few groups come first."""
        values: dict[str, set[str]] = {"origin": set(), "file": set()}
        documents = [
            segment.corpus.document(number)
            for segment in self.indexed.index.segments
            for number in np.unique(sampled_documents(segment)[::10]).tolist()
        ]
        for document in documents:
            for name, value in (
                {"origin": document.origin, "file": document.file} | document.metadata
            ).items():
                if value is not None:
                    values.setdefault(name, set()).add(str(value))
        most = min(_MOST_VALUES_TO_OFFER_FIRST, len(documents) // 2)
        return sorted(
            values.keys() - {"passage", "document"},
            key=lambda n: (not 1 < len(values[n]) <= most, n != "origin", n),
        )
