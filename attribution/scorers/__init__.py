"""The ways to score the indexed text for a query, by the names that users give as `method`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from attribution.index.search import Index
from attribution.scorers import curvature, influence, profile, similarity
from attribution.scorers.scores import Match, Scope, Scores
from prism.errors import PrismError
from prism.query import Query, with_readings, with_states

_SIGNED = (
    "A positive score says that training on the text makes the completion likelier, and a negative "
    "one less likely. Sizes have no unit: compare them within one result. They are estimates from "
    "the last layer, not proof of copying."
)
MEANINGS = {
    "profile": _SIGNED,
    "influence": _SIGNED,
    "curvature": _SIGNED,
    "similarity": (
        "A score is the share of the prediction that rests on contexts like this one, at most 1 "
        "for each token. It shows resemblance, not cause or copying."
    ),
}
NO_PROFILES = (
    "This index has no profiles, so it answers by influence, which finds fewer sources. "
    "prism index upgrades it."
)


def check_method(name: str) -> None:
    if name not in MEANINGS:
        raise PrismError(f'there is no method "{name}". Choose from {", ".join(MEANINGS)}.')


class Scorer:
    """Keep it for later queries: a method may have factored a matrix.

    `method` is the one that the index can serve, and `notes` says if that is not the one asked for.
    """

    def __init__(self, method: str, index: Index) -> None:
        check_method(method)
        is_lacking = method == "profile" and not index.has_profiles
        self.method, self.notes = "influence" if is_lacking else method, [NO_PROFILES] * is_lacking
        self._index = index
        self._score: Callable[[Index, Query, Scope], Scores] = influence.influence
        if self.method == "profile":
            self._score = profile.Profile(index)
        elif method == "curvature":
            self._score = curvature.Curvature(index)
        elif method == "similarity":
            self._score = similarity.similarity

    def __call__(self, queries: list[Query], scope: Scope) -> Iterator[tuple[Query, Scores]]:
        """Each query with its states, and its scores. They share the model's passes."""
        index, before = self._index, profile.CONTEXT_TOKENS if self.method == "profile" else None
        for query in with_readings(index.bank, with_states(index.lm.model, queries, before)):
            yield query, self._scores(query, scope)

    def _scores(self, query: Query, scope: Scope) -> Scores:
        """The other completion's scores are negated, and have the columns after the first one's."""
        scores = self._score(self._index, query, scope)
        matches = scores.matches + self._verbatim(query, scope)
        if query.against is None:
            return replace(scores, matches=matches)
        other = self._score(self._index, query.against, scope)
        negated = replace(other, columns=other.columns + len(query.places), values=-other.values)
        return replace(
            Scores.joined([scores, negated], matches, scores.is_bounded or other.is_bounded),
            usage=scores.usage,
            stands_out=scores.stands_out,
        )

    def _verbatim(self, query: Query, scope: Scope) -> list[Match]:
        """In a segment with no table for them, `influence` finds those that it comes across."""
        asked, matches = range(query.places[0], query.places[-1] + 1), []
        for segment in self._index.segments:
            if segment.ngrams is not None:
                passes = partial(scope.filter.passes_at, segment.corpus) if scope.filter else None
                matches += Match.all_of(segment, segment.ngrams.spans(query.tokens, asked, passes))
        return matches
