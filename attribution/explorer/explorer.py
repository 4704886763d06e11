"""What the server and the saved page draw on. It works in tokens, as the model wrote them."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, tee
from typing import Any

import numpy as np
import torch

from attribution.aggregate import Aggregator
from attribution.editing.behaviours import from_documents, from_prototypes
from attribution.editing.suppress import Wish, find_suppression
from attribution.explorer.bank_views import CONTEXTS, BankViews
from attribution.fields import Fields, sampled_documents
from attribution.index.search import Index
from attribution.results import FoundEdit
from attribution.scanning import check_size, suspects
from attribution.scorers import Scorer
from attribution.scorers.scores import Scope
from attribution.selection import record_lines
from prism import limits
from prism.data.corpus import Corpus
from prism.data.shard import Document
from prism.data.tokenizer import Tokenizer
from prism.errors import PrismError, arg
from prism.explain import Explainer, TokenExplanation
from prism.lm import ANSWER_TOKENS, NEW_TOKENS, LanguageModel
from prism.prompt_parts import after_deleting, own_places, spans_of
from prism.query import Prompt, Query, without_answer
from prism.run import Run

_SOURCES = 8
_CARDS_PER_TOKEN = 6
# A card's nearest contexts each take a pass of the model, so a saved page has them on few cards.
_CARDS_WITH_NEAREST = 4
_SUSPECTS = 30
_MOST_TOKENS_TO_DOWNLOAD = 100_000_000
_MOST_VALUES_TO_OFFER_FIRST = 40


@dataclass(frozen=True)
class Written:
    """A prompt's tokens and a completion's. `own` are the places that the user wrote."""

    context: list[int]
    tokens: list[int]
    own: list[int]
    is_chat: bool

    @classmethod
    def of(
        cls, lm: LanguageModel, prompt: Prompt, context: list[int], tokens: list[int]
    ) -> "Written":
        query = Query.of_tokens(lm.model.readout(), context, tokens)
        own = own_places(lm.corpus_tokenizer, prompt, query).tolist()
        return cls(context, tokens, own, not isinstance(prompt, str))


class Explorer:
    def __init__(self, run: str | os.PathLike[str]) -> None:
        self.run = Run(run)
        self.index = index = Index.open(self.run)
        self.fingerprint: str = index.manifest["model_fingerprint"]
        self.bank = BankViews(self.run, index)
        self._explainer = Explainer(index.bank, index.readout, index.tokenizer)
        self._known_fields = Fields(index)
        self._scorer = Scorer("profile", index)
        self.bank.labels.all()

    def token_views(self, tokens: Iterable[int]) -> Iterator[dict[str, Any]]:
        """One that is `unfinished` ends within a character, which is in a later one's `text`."""
        ids, read = tee(tokens)
        for token, (text, is_unfinished) in zip(ids, self.index.tokenizer.texts(read), strict=True):
            yield {"id": token, "text": text} | ({"unfinished": True} if is_unfinished else {})

    def _whole(self, lm: LanguageModel, text: Written) -> Query:
        tokenizer = self.index.tokenizer
        if (
            max(*text.context, *text.tokens) >= tokenizer.size
            or len(text.tokens) > limits.QUERY_TOKENS
        ):
            raise PrismError("these tokens are not this model's, or are too many. Generate again.")
        if not all(0 < place < len(text.context) for place in text.own):
            raise PrismError(f"{arg('own')} has a place outside the prompt. Generate again.")
        return replace(
            Query.of_tokens(lm.model.readout(), text.context, text.tokens),
            prompt=tokenizer.decode(text.context[not text.is_chat :]),
            completion=tokenizer.continuation(text.context, text.tokens),
            is_chat=text.is_chat,
        )

    def trace(
        self, lm: LanguageModel, text: Written, span: tuple[int, int], field: str
    ) -> dict[str, Any]:
        """`lm` is the index's model, with any edits."""
        index, (start, end) = self.index, span
        if not 0 <= start < end <= len(text.tokens):
            raise PrismError(
                f"the span is {start}:{end}. Give one within the {len(text.tokens)} tokens."
            )
        query = self._whole(lm, text).only(np.arange(start, end))
        [(query, scores)] = self._scorer([query], Scope(for_totals=True))
        groupings = {
            "passage": ("passage", None),
            "document": ("document", None),
            "field": (field, self._known_fields.field(field, "field")),
        }
        results = {
            name: Aggregator(index, self._scorer, *grouping, _SOURCES)
            .result(query, scores)
            .to_dict()
            for name, grouping in groupings.items()
        }
        tokens = self._explainer.explain(query, with_signatures=False).tokens
        texts = index.tokenizer.whole_texts(text.tokens)[start:end]
        [logs_T] = self._without(
            lm, replace(text, tokens=text.tokens[:end]), [np.array(text.own, int)]
        )
        whole_T = np.array([token.probability for token in tokens]).clip(min=1e-300)
        carried_T = np.array([token.prototype_probability for token in tokens]) / whole_T
        shares = {
            "from_prompt": float((1 - np.exp(logs_T[start:]) / whole_T).clip(0, 1).mean()),
            "carried": float(carried_T.clip(0, 1).mean()),
            "not_carried": [w for w, token in zip(texts, tokens, strict=True) if not token.carried],
        }
        sources = (one for by in results.values() for one in by["sources"] + by["evidence"])
        linked = self.bank.briefs([link["id"] for one in sources for link in one["prototypes"]])
        labels = {one["id"]: one["label"] for one in linked}
        return {"logit": self._logit(tokens) | shares, "by": results, "labels": labels}

    def prompt_parts(self, lm: LanguageModel, text: Written) -> dict[str, Any]:
        """For each part of the prompt: the fall in each token's log-probability without it."""
        spans = spans_of(np.array(text.own, int))
        logs_NT = self._without(lm, text, [np.empty(0, int), *spans])
        own = [piece for piece, _ in self.index.tokenizer.texts(text.context)]
        return {
            "parts": [
                {
                    "text": "".join(own[place] for place in some),
                    "falls": (logs_NT[0] - logs_T).tolist(),
                }
                for some, logs_T in zip(spans, logs_NT[1:], strict=True)
            ]
        }

    def _without(self, lm: LanguageModel, text: Written, deletions: list[np.ndarray]) -> np.ndarray:
        no_ids = torch.zeros(len(text.tokens), 0, dtype=torch.long, device=lm.model.device)
        return after_deleting(lm.model, self._whole(lm, text), deletions, no_ids).logs_NT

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

    @cached_property
    def suspects(self) -> dict[str, Any]:
        if self.run.is_export:
            raise PrismError("this is a model alone, with no records to scan. Open a run.")
        return suspects(self.run, self.index.lm, check_size(self.run.corpus()), _SUSPECTS)

    def document(self, fingerprint: str, number: int) -> tuple[Corpus, Document]:
        corpora = [segment.corpus for segment in self.index.segments]
        corpora += map(self.run.follow, filter(None, [self.run.record()["corpus"]]))
        corpus = next((one for one in corpora if one.fingerprint == fingerprint), None)
        if corpus is None or not 0 <= number < len(corpus):
            raise PrismError("the index has no such document. Trace the token again.")
        return corpus, corpus.document(number)

    def records_without(self, fingerprint: str, numbers: list[int]) -> tuple[int, Iterator[str]]:
        """How many are dropped, with every copy of these documents' texts; and the others."""
        [corpus] = {self.document(fingerprint, number)[0] for number in numbers}
        if corpus.token_count > _MOST_TOKENS_TO_DOWNLOAD:
            raise PrismError(
                f"this corpus has {corpus.token_count:,} tokens, which is too much for a browser. "
                "Train with these ids under data.exclude."
            )
        hashes = corpus.hashes(np.arange(len(corpus)))
        is_dropped = np.isin(hashes, hashes[numbers])
        return int(is_dropped.sum()), record_lines(corpus, ~is_dropped)

    def summary(self) -> dict[str, Any]:
        index = self.index
        return {
            "name": self.run.path.resolve().name,
            "prototypes": len(self.index.bank.prototypes_KD),
            "context": self.index.lm.context,
            "indexed_tokens": sum(segment.part.positions.size for segment in index.segments),
            "has_sources": index.has_sources,
            "fields": self._fields(),
            "model": self.fingerprint,
            "is_chat": bool(index.tokenizer.chat_template),
            "new_tokens": {"text": NEW_TOKENS, "chat": ANSWER_TOKENS},
        }

    def bundle(self, lm: LanguageModel, prompt: Prompt, query: Query) -> dict[str, Any]:
        """One query's answers, for a page with no server: each token's, and the whole's."""
        summary = self.summary()
        text = Written.of(lm, prompt, query.tokens[: query.start].tolist(), query.targets.tolist())
        views = list(self.token_views(text.tokens))
        ends = [at for at, view in enumerate(views, 1) if "unfinished" not in view]
        traces = {
            f"{start}:{end}": self.trace(lm, text, (start, end), summary["fields"][0])
            for start, end in dict.fromkeys(
                [(0, len(views)), *pairwise(sorted({0, *ends, len(views)}))]
            )
        }
        shown = dict.fromkeys(
            one["id"]
            for trace in traces.values()
            for one in trace["logit"]["prototypes"][:_CARDS_PER_TOKEN]
        )
        return {
            "run": summary,
            **head_of(self.index.tokenizer, prompt, text, query.notes),
            "tokens": views,
            "traces": traces,
            "cards": {
                one: self.bank.card(one, CONTEXTS * (rank < _CARDS_WITH_NEAREST))
                for rank, one in enumerate(shown)
            },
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


def head_of(
    tokenizer: Tokenizer, prompt: Prompt, text: Written, notes: list[str]
) -> dict[str, Any]:
    """What the page shows before a completion, and sends back to trace it."""
    head = {"context": text.context, "own": text.own, "chat": text.is_chat, "notes": notes}
    turns = None if isinstance(prompt, str) else without_answer(prompt)["messages"]
    return head | {"prompt": tokenizer.decode(text.context[not text.is_chat :]), "turns": turns}
