"""Everything that the server and the saved page draw on."""

import os
from typing import Any

import numpy as np

from attribution.explorer.bank_views import BankViews
from attribution.explorer.traces import Traces, token_views
from attribution.fields import Fields, sampled_documents
from attribution.index.stored import Index, index_manifest
from attribution.methods.asking import Reader
from prism.edit import Edit
from prism.language_model import load
from prism.run import Run

_CARDS_PER_TOKEN = 6
_MOST_VALUES_TO_OFFER_FIRST = 40


class Workings:
    def __init__(self, run: str | os.PathLike[str], edits: tuple[Edit, ...] = ()) -> None:
        self.run = Run(run)
        index_manifest(self.run)
        lm = load(run).with_edits(*edits)
        self.reader = Reader(lm, Index.of(self.run, lm))
        self.fingerprint: str = self.reader.index.manifest["model_fingerprint"]
        self.bank = BankViews(self.run, self.reader)
        self.traces = Traces(self.bank, Fields(self.reader.index), self.run.exposures())
        self.bank.labels.all()

    def summary(self) -> dict[str, Any]:
        index = self.reader.index
        return {
            "name": self.run.path.resolve().name,
            "prototypes": len(self.reader.bank.prototypes_KD),
            "context": self.reader.lm.context,
            "indexed_tokens": sum(segment.part.positions.size for segment in index.segments),
            "has_sources": index.has_sources,
            "fields": self._fields(),
        }

    def bundle(self, prompt: str, completion: str | None) -> dict[str, Any]:
        """One query's answers, for a page with no server: each token's, and the whole's."""
        query, summary = self.reader.lm.query(prompt, completion), self.summary()
        count, field = len(query.targets), summary["fields"][0]
        traces = {
            f"{start}:{end}": self.traces.trace(
                self.reader, query.context, query.targets, (start, end), field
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
            "prompt": self.reader.lm.vocabulary.decode(query.context[1:]),
            "tokens": token_views(self.reader, query.targets),
            "traces": traces,
            "cards": {prototype: self.bank.card(prototype) for prototype in sorted(shown)},
        }

    def _fields(self) -> list[str]:
        """Those that sort the documents into a few groups come first."""
        values: dict[str, set[str]] = {"origin": set(), "file": set()}
        documents = [
            segment.corpus.document(number)
            for segment in self.reader.index.segments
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
