"""What the server and the saved page draw on. It works in tokens, as the model wrote them."""

import os
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from attribution.aggregate import Aggregator
from attribution.editing.behaviours import from_documents, from_prototypes
from attribution.editing.suppress import Wish, find_suppression
from attribution.explorer.bank_views import BankViews
from attribution.fields import Fields, sampled_documents
from attribution.index.search import Index
from attribution.question import Question, encode_question
from attribution.results import FoundEdit
from attribution.scorers import Scorer
from attribution.scorers.scores import Scope
from prism import limits
from prism.errors import PrismError, arg
from prism.explain import Explainer, TokenExplanation
from prism.lm import LanguageModel
from prism.query import Query
from prism.run import Run

_SOURCES = 8
_CARDS_PER_TOKEN = 6
_MOST_VALUES_TO_OFFER_FIRST = 40


class Explorer:
    def __init__(self, run: str | os.PathLike[str]) -> None:
        self.run = Run(run)
        self.index = index = Index.open(self.run)
        self.fingerprint: str = index.manifest["model_fingerprint"]
        self.bank = BankViews(self.run, index)
        self._explainer = Explainer(index.bank, index.readout, index.tokenizer)
        self._known_fields, self._exposures = Fields(index), self.run.exposures()
        self._scorer = Scorer("profile", index)
        self.bank.labels.all()

    def token_views(self, tokens: list[int]) -> list[dict[str, Any]]:
        return [{"id": token, "text": self.index.tokenizer.label(token)} for token in tokens]

    def trace(
        self,
        lm: LanguageModel,
        context: list[int],
        tokens: list[int],
        span: tuple[int, int],
        field: str,
    ) -> dict[str, Any]:
        """`lm` is the index's model, with any edits."""
        index, (start, end) = self.index, span
        if not 0 <= start < end <= len(tokens):
            raise PrismError(
                f"the span is {start}:{end}. Give one within the {len(tokens)} tokens."
            )
        if max(*context, *tokens) >= index.tokenizer.size or end - start > limits.QUERY_TOKENS:
            raise PrismError("these tokens are not this model's, or are too many. Generate again.")
        query = replace(
            Query.of_tokens(lm.model.readout(), context, tokens).only(np.arange(start, end)),
            prompt=index.tokenizer.decode(context[1:]),
            completion=index.tokenizer.continuation(context, tokens),
        )
        [(query, scores)] = self._scorer([query], Scope())
        groupings = {
            "passage": ("passage", None),
            "document": ("document", None),
            "field": (field, self._known_fields.field(field, "field")),
        }
        results = {
            name: Aggregator(index, self._exposures, self._scorer, *grouping, _SOURCES)
            .result(query, scores)
            .to_dict()
            for name, grouping in groupings.items()
        }
        explained = self._explainer.explain(query, with_signatures=False)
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
            "not_carried": [token.token for token in tokens if not token.carried],
            "prototypes": [
                one | {"contribution": parts[one["id"]][0], "weight": parts[one["id"]][1]}
                for one in self.bank.briefs(ids)
            ],
        }

    def suppress(
        self, prototypes: list[int] | None, where: dict[str, list[str]] | None, remove: float | None
    ) -> FoundEdit:
        index, wish = self.index, Wish(remove)
        if prototypes is not None and where is None:
            behaviour = from_prototypes(index.lm, index, prototypes, wish.text_tokens)
        elif where is not None and prototypes is None:
            behaviour = from_documents(index, where, wish.text_tokens)
        else:
            raise PrismError(f"give exactly one of {arg('prototypes')}, {arg('where')}.")
        return find_suppression(self.run, index.lm, index, behaviour, wish)

    def summary(self) -> dict[str, Any]:
        index = self.index
        return {
            "name": self.run.path.resolve().name,
            "prototypes": len(self.index.bank.prototypes_KD),
            "context": self.index.lm.context,
            "indexed_tokens": sum(segment.part.positions.size for segment in index.segments),
            "has_sources": index.has_sources,
            "fields": self._fields(),
        }

    def bundle(self, lm: LanguageModel, prompt: str, completion: str | None) -> dict[str, Any]:
        """One query's answers, for a page with no server: each token's, and the whole's."""
        query, summary = encode_question(lm, Question(prompt, completion)), self.summary()
        context, targets = query.tokens[: query.start].tolist(), query.targets.tolist()
        count, field = len(query.targets), summary["fields"][0]
        traces = {
            f"{start}:{end}": self.trace(lm, context, targets, (start, end), field)
            for start, end in dict.fromkeys([(0, count), *((n, n + 1) for n in range(count))])
        }
        shown = {
            p["id"]
            for trace in traces.values()
            for p in trace["logit"]["prototypes"][:_CARDS_PER_TOKEN]
        }
        return {
            "run": summary,
            "prompt": self.index.tokenizer.decode(context[1:]),
            "tokens": self.token_views(targets),
            "traces": traces,
            "cards": {prototype: self.bank.card(prototype) for prototype in sorted(shown)},
        }

    def _fields(self) -> list[str]:
        """Those that sort the documents into a few groups come first."""
        values: dict[str, set[str]] = {"origin": set(), "file": set()}
        documents = [
            segment.corpus.document(number)
            for segment in self.index.segments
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
