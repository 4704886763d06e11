"""The ways to score the indexed text for a query, by the names that users give as `method`."""

from collections.abc import Callable
from dataclasses import replace

from attribution.index.search import Index
from attribution.scorers import curvature, influence, similarity
from attribution.scorers.scores import Scope, Scores
from prism.errors import PrismError
from prism.query import Query

_SIGNED = (
    "A positive score says that training on the text makes the completion likelier, and a negative "
    "one less likely. Sizes have no unit: compare them within one result. They are estimates from "
    "the last layer, not proof of copying."
)
MEANINGS = {
    "influence": _SIGNED,
    "curvature": _SIGNED,
    "similarity": (
        "A score is the share of the prediction that rests on contexts like this one, at most 1 "
        "for each token. It shows resemblance, not cause or copying."
    ),
}


def check_method(name: str) -> None:
    if name not in MEANINGS:
        raise PrismError(f'there is no method "{name}". Choose from {", ".join(MEANINGS)}.')


class Scorer:
    """Keep it for later queries: a method may have factored a matrix."""

    def __init__(self, method: str, index: Index) -> None:
        check_method(method)
        self._index = index
        self._score: Callable[[Index, Query, Scope], Scores] = influence.influence
        if method == "curvature":
            self._score = curvature.Curvature(index)
        elif method == "similarity":
            self._score = similarity.similarity

    def __call__(self, query: Query, scope: Scope) -> Scores:
        """The other completion's scores are negated, and have the columns after the first one's."""
        scores = self._score(self._index, query, scope)
        if query.against is None:
            return scores
        other = self._score(self._index, query.against, scope)
        negated = replace(other, columns=other.columns + len(query.places), values=-other.values)
        return Scores.joined(
            [scores, negated], scores.matches, scores.is_bounded or other.is_bounded
        )
