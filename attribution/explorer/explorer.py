"""What the server and the saved page draw on. It works in tokens, as the model wrote them."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from functools import cached_property
from itertools import count, pairwise, tee
from typing import Any

import numpy as np

from attribution.attributor import Attributor
from attribution.cleaning.scanning import check_size, suspects
from attribution.cleaning.selection import record_lines
from attribution.explorer.bank_views import CONTEXTS, BankViews
from attribution.fields import sampled_documents
from attribution.sample_text import SampleText, ordinary_text
from prism import limits
from prism.data.corpus import Corpus
from prism.data.shard import Document
from prism.edits.edit import Edit, check_fits
from prism.errors import PrismError
from prism.inference.explain import Explainer, TokenExplanation
from prism.inference.lm import ANSWER_TOKENS, NEW_TOKENS, LanguageModel
from prism.inference.prompt_parts import after_deleting, own_places, spans_of
from prism.inference.query import Prompt, Query, without_answer
from prism.run import NOT_FOR_A_MEMORY

_SOURCES = 8
_CARDS_PER_TOKEN = 6
# A card's nearest contexts each take a pass of the model, so a saved page has them on few cards.
_CARDS_WITH_NEAREST = 4
_SUSPECTS = 30
_ORDINARY_TOKENS = 10_000
_RECORD_CHARACTERS = 240
_MOST_TOKENS_TO_DOWNLOAD = 100_000_000
_MOST_VALUES_TO_OFFER_FIRST = 40

# `training.forget`, which this package may not import.
Forget = Callable[..., dict[str, Any]]
Place = tuple[str, int]


class Explorer:
    """In its methods, `own` are the places in a query's prompt that the user wrote."""

    def __init__(self, run: str | os.PathLike[str], forget: Forget | None = None) -> None:
        self.attributor = Attributor.open(run)
        self.run = self.attributor.run
        self.index = index = self.attributor.index
        self.has_memory = self.run.has_memory()
        self.fingerprint = index.lm.model.fingerprint()
        self._forget = forget
        self._bank = None
        if not self.has_memory:
            self._bank = BankViews(self.run, index)
            self._explainer = Explainer(index.bank, index.readout, index.tokenizer)
            self._bank.labels.all()

    @property
    def bank(self) -> BankViews:
        if self._bank is None:
            raise PrismError(NOT_FOR_A_MEMORY)
        return self._bank

    def without(self, lm: LanguageModel, places: list[Place]) -> LanguageModel:
        if not places:
            return lm
        numbers = self._own_numbers(places)
        return lm._without(lambda corpus: np.isin(np.arange(len(corpus)), numbers))

    def _own_numbers(self, places: list[Place]) -> list[int]:
        corpus = self.run.corpus()
        if any(home != corpus.fingerprint or number >= len(corpus) for home, number in places):
            raise PrismError("some of these records are not this run's own. Untick those.")
        return [number for _, number in places]

    @property
    def can_forget(self) -> bool:
        return self._forget is not None and (self.has_memory or bool(self.run.record().get("base")))

    def forget(self, places: list[Place]) -> dict[str, Any]:
        """Into a new folder beside the run."""
        if self._forget is None or not self.can_forget:
            raise PrismError("this run has no memory and no base model. Use prism forget.")
        self._own_numbers(places)
        home = self.run.path.resolve()
        folders = (home.with_name(f"{home.name}-forgot-{number}") for number in count(1))
        out = next(folder for folder in folders if not folder.exists())
        blamed = {"by": "document", "sources": [], "blamed_places": places}
        return self._forget(self.run.path, out, sources=blamed)

    @cached_property
    def _ordinary(self) -> SampleText:
        return ordinary_text(self.run, self.index.lm, _ORDINARY_TOKENS)

    def cost(self, operations: list[dict[str, Any]]) -> dict[str, Any]:
        editor = self.edited(operations).model.editor()
        if editor is None:
            raise PrismError("the edit is empty. Suppress or boost a prototype first.")
        return asdict(self._ordinary.change(editor))

    def edit(self, stored: dict[str, Any]) -> Edit:
        """Checked against the index's fingerprint, which spares a pass over the weights."""
        edit = Edit.from_dict(stored)
        check_fits(edit, self.index.lm.model.config, self.fingerprint)
        return edit

    def edit_of(self, operations: list[dict[str, Any]]) -> Edit:
        head = {"format": "prism-edit", "version": 1, "model": self.fingerprint}
        return self.edit(head | {"operations": operations, "made": {"by": "explore"}})

    def edited(self, operations: list[dict[str, Any]]) -> LanguageModel:
        if not operations:
            return self.index.lm
        lm = self.index.lm.with_edits()
        lm.model.edits += (self.edit_of(operations),)
        return lm

    def head(self, prompt: Prompt, context: list[int], notes: list[str]) -> dict[str, Any]:
        """What the page shows before a completion, and sends back to trace it."""
        is_chat = not isinstance(prompt, str)
        return {
            "context": context,
            "own": own_places(self.index.tokenizer, prompt, len(context)).tolist(),
            "chat": is_chat,
            "notes": notes,
            "prompt": self._prompt_text(context, is_chat),
            "turns": without_answer(prompt)["messages"] if is_chat else None,
        }

    def _prompt_text(self, context: list[int], is_chat: bool) -> str:
        """A text's separator is left out."""
        return self.index.tokenizer.decode(context if is_chat else context[1:])

    def token_views(self, tokens: Iterable[int]) -> Iterator[dict[str, Any]]:
        """One that is `unfinished` ends within a character, which is in a later one's `text`."""
        ids, read = tee(tokens)
        for token, (text, is_unfinished) in zip(ids, self.index.tokenizer.texts(read), strict=True):
            yield {"id": token, "text": text} | ({"unfinished": True} if is_unfinished else {})

    def check_tokens(self, tokens: list[int]) -> None:
        if max(tokens, default=0) >= self.index.tokenizer.size:
            raise PrismError("these tokens are not this model's. Generate again.")

    def query(
        self, lm: LanguageModel, context: list[int], tokens: list[int], is_chat: bool
    ) -> Query:
        self.check_tokens(context + tokens)
        if len(tokens) > limits.QUERY_TOKENS:
            raise PrismError(f"{limits.QUERY_TOKENS:,} tokens can be traced. Ask for fewer.")
        return Query.of_tokens(
            lm.model.readout(),
            context,
            tokens,
            prompt=self._prompt_text(context, is_chat),
            completion=self.index.tokenizer.continuation(context, tokens),
            is_chat=is_chat,
        )

    def trace(
        self, whole: Query, own: np.ndarray, span: tuple[int, int], field: str
    ) -> dict[str, Any]:
        start, end = span
        if not 0 <= start < end <= len(whole.places):
            raise PrismError(
                f"the span is {start}:{end}. Give one within the {len(whole.places)} tokens."
            )
        self.attributor.fields.field(field, "field")
        query = replace(whole, places=whole.places[start:end])
        aggregator = self.attributor.aggregator("document")
        [(reading, scores)] = aggregator.scorer([query], aggregator.scope)
        results = {}
        for name, by in (("passage", "passage"), ("document", "document"), ("field", field)):
            aggregator = self.attributor.aggregator(by, _SOURCES)
            results[name] = aggregator.result(reading, scores).to_dict()
        found = {"by": results, "gain": self._gain(results["document"])}
        if self.has_memory:
            return found | {"logit": None, "labels": {}}
        tokens = self._explainer.explain(query, reading.states_TD, with_signatures=False).tokens
        texts = self.index.tokenizer.whole_texts(whole.targets.tolist())[start:end]
        up_to_end = replace(whole, places=whole.places[:end])
        [(_, logs_T)] = after_deleting(self.index.lm.model, up_to_end, [own])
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
        return found | {"logit": self._logit(tokens) | shares, "labels": labels}

    def _gain(self, result: dict[str, Any]) -> dict[str, Any] | None:
        """With the listed records, and then any others that are blamed."""
        if result["gain"] is None:
            return None
        blamed = list(map(tuple, result["blamed_places"]))
        records = {
            tuple(one["place"]): {"id": one["document"]}
            | {key: one[key] for key in ("text", "nats")}
            for one in result["sources"] + result["opposing"]
        }
        for place in blamed:
            if place not in records:
                document = self.document(*place)[1]
                text = document.text[:_RECORD_CHARACTERS]
                records[place] = {"id": document.id, "text": text, "nats": None}
        return {
            "nats": result["gain"],
            "records": [one | {"place": at, "blamed": at in blamed} for at, one in records.items()],
        }

    def prompt_parts(self, query: Query, own: np.ndarray) -> list[dict[str, Any]]:
        """For each part of the prompt: the fall in each token's log-probability without it."""
        spans = spans_of(own)
        found = after_deleting(self.index.lm.model, query, [own[:0], *spans])
        whole_T, *without = (logs_T for _, logs_T in found)
        context = query.tokens[: query.start].tolist()
        pieces = [piece for piece, _ in self.index.tokenizer.texts(context)]
        return [
            {"text": "".join(pieces[place] for place in some), "falls": (whole_T - logs_T).tolist()}
            for some, logs_T in zip(spans, without, strict=True)
        ]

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

    @cached_property
    def suspects(self) -> dict[str, Any]:
        if self.run.is_export:
            raise PrismError("this is a model alone, with no records to scan. Open a run.")
        return suspects(self.run, self.index.lm, check_size(self.run.corpus()), _SUSPECTS)

    def document(self, fingerprint: str, number: int) -> tuple[Corpus, Document]:
        corpora = [segment.corpus for segment in self.index.segments]
        if own := self.run.record()["corpus"]:
            corpora.append(self.run.follow(own))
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
            "prototypes": len(index.sizes_K),
            "context": self.index.lm.context,
            "indexed_tokens": sum(segment.part.positions.size for segment in index.segments),
            "has_sources": index.has_sources,
            "fields": self._fields(),
            "model": self.fingerprint,
            "is_chat": bool(index.tokenizer.chat_template),
            "has_memory": self.has_memory,
            "can_forget": self.can_forget,
            "controls": sorted(
                {*index.tokenizer.controls.values(), index.tokenizer.separator_text}
            ),
            "new_tokens": {"text": NEW_TOKENS, "chat": ANSWER_TOKENS},
        }

    def bundle(self, prompt: Prompt, query: Query) -> dict[str, Any]:
        """One query's answers, for a page with no server: each token's, and the whole's."""
        summary = self.summary()
        head = self.head(prompt, query.tokens[: query.start].tolist(), query.notes)
        own = np.array(head["own"], int)
        views = list(self.token_views(query.targets.tolist()))
        ends = [at for at, view in enumerate(views, 1) if "unfinished" not in view]
        spans = dict.fromkeys([(0, len(views)), *pairwise(sorted({0, *ends, len(views)}))])
        query = replace(query, notes=[])
        field = summary["fields"][0]
        traces = {f"{span[0]}:{span[1]}": self.trace(query, own, span, field) for span in spans}
        shown = dict.fromkeys(
            one["id"]
            for trace in traces.values()
            if trace["logit"]
            for one in trace["logit"]["prototypes"][:_CARDS_PER_TOKEN]
        )
        cards = {
            one: self.bank.card(one, CONTEXTS if rank < _CARDS_WITH_NEAREST else 0)
            for rank, one in enumerate(shown)
        }
        return {"run": summary, **head, "tokens": views, "traces": traces, "cards": cards}

    def _fields(self) -> list[str]:
        """Those that sort the documents into a few groups come first."""
        values: dict[str, set[str]] = defaultdict(set, origin=set(), file=set())
        documents = [
            segment.corpus.document(number)
            for segment in self.index.segments
            for number in np.unique(sampled_documents(segment)[::10]).tolist()
        ]
        for one in documents:
            for name, value in ({"origin": one.origin, "file": one.file} | one.metadata).items():
                if value is not None:
                    values[name].add(str(value))
        most = min(_MOST_VALUES_TO_OFFER_FIRST, len(documents) // 2)
        return sorted(
            values.keys() - {"passage", "document"},
            key=lambda n: (not 1 < len(values[n]) <= most, n != "origin", n),
        )
