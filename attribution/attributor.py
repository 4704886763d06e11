"""A run's model and index, opened together for questions."""

import os
from dataclasses import replace

import numpy as np

from attribution.cards import Card, make_card, neighbourhood_sizes, word_counts
from attribution.hits import Findings
from attribution.index import Index, index_manifest
from attribution.influence import ENTRIES_PER_TOKEN, influence
from attribution.results import Attribution
from attribution.similarity import similarity
from attribution.totals import rank
from prism import limits
from prism.errors import PrismError
from prism.language_model import LanguageModel, load
from prism.query import Query
from prism.run import Run
from prism.terminal import quoted

_METHODS = {"influence": influence, "similarity": similarity}


class Attributor:
    """Made by `Attributor.open`. `lm` is the run's language model."""

    def __init__(self, run: Run, lm: LanguageModel) -> None:
        self.lm = lm
        self._index = Index(run, lm)
        self._exposures = run.exposures()

    @classmethod
    def open(cls, run: str | os.PathLike[str], *, device: str | None = None) -> "Attributor":
        index_manifest(Run(run))
        return cls(Run(run), load(run, device=device))

    def attribute(
        self,
        prompt: str,
        completion: str | None = None,
        *,
        by: str = "passage",
        top: int = 5,
        method: str = "influence",
        exhaustive: bool = False,
    ) -> Attribution:
        """The text behind a completion; by default, behind the model's own likeliest one.

        `by` is "passage", "document", "origin", "file" or a metadata field. A score is an
        estimate from the last layer, not proof of copying. `exhaustive` reads every matching
        entry, which is slower.
        """
        limits.check_count("--top", top, limits.RESULTS)
        if method not in _METHODS:
            raise PrismError(f'there is no method "{method}". Choose from {", ".join(_METHODS)}.')
        query = self.lm.query(prompt, completion)
        states_TD = self.lm.states(query)
        findings = _METHODS[method](self.lm, self._index, states_TD, query.targets, exhaustive)
        return Attribution(
            method=method,
            by=by,
            prompt=prompt,
            completion=query.completion,
            sources=rank(self._index, self._exposures, findings.hits, True, by, top),
            evidence=rank(self._index, self._exposures, findings.hits, False, by, top),
            bounded=bool(findings.bounded),
            notes=query.notes + self._notes(query, findings),
        )

    def card(self, prototype: int, *, contexts: int = 5) -> Card:
        """One prototype, with its nearest contexts from different documents."""
        limits.check_count("--top", contexts, limits.RESULTS)
        return make_card(self.lm, self._index, prototype, contexts)

    def prototypes(self, search: str | None = None, *, top: int = 20) -> list[Card]:
        """Cards without contexts: the most used, or those under which these words were written."""
        limits.check_count("--top", top, limits.RESULTS)
        sizes = neighbourhood_sizes(self._index)
        if search is None:
            largest = np.argsort(-sizes, kind="stable")[:top].tolist()
            return [make_card(self.lm, self._index, prototype, 0) for prototype in largest]
        counts = word_counts(self.lm, self._index, search)
        # The count alone favours large neighbourhoods, and the rate alone favours chance.
        best = np.argsort(-(counts**2) / sizes.clip(min=1), kind="stable")[:top].tolist()
        return [
            replace(make_card(self.lm, self._index, prototype, 0), matches=round(counts[prototype]))
            for prototype in best
            if counts[prototype]
        ]

    def _notes(self, query: Query, findings: Findings) -> list[str]:
        def tokens(places: set[int]) -> str:
            labels = (self.lm.vocabulary.label(query.targets[place]) for place in sorted(places))
            return ", ".join(map(quoted, dict.fromkeys(labels)))

        notes = []
        if findings.unmatched:
            notes.append(f"The index holds nothing for {tokens(findings.unmatched)}.")
        if findings.bounded:
            notes.append(
                f"For {tokens(findings.bounded)}, only the nearest {ENTRIES_PER_TOKEN:,} or so "
                "entries were read, so totals are understated. --exhaustive reads all."
            )
        return notes
