"""The ways to score the indexed text for a query, by the names that users give as `method`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from attribution.index.search import Index, Segment
from attribution.scorers import curvature, influence, profile, similarity
from attribution.scorers.change import Change
from attribution.scorers.scores import Match, Scope, Scores
from prism.errors import PrismError
from prism.inference.query import Query
from prism.inference.reading import Reading, read

_SIGNED = (
    "A positive score says that training on the text makes the completion likelier, and a negative "
    "one less likely. Sizes have no unit: compare them within one result. They are estimates from "
    "the last layer, not proof of copying."
)
MEANINGS = {
    "change": (
        "A positive score says that the text taught the model this completion, and a negative one "
        "that it taught something else. Sizes have no unit: compare them within one result. They "
        "are estimates from what fine-tuning changed, not proof."
    ),
    "profile": _SIGNED,
    "influence": _SIGNED,
    "curvature": _SIGNED,
    "ledger": (
        "A score is in nats: what the text's rows in the memory added to the completion's "
        "log-probability, over the base model's. All the records' nats sum to the gain."
    ),
    "similarity": (
        "A score is the share of the prediction that rests on contexts like this one, at most 1 "
        "for each token. It shows resemblance, not cause or copying."
    ),
}
_MAKERS: dict[str, Callable[[Index], Callable[[Reading, Scope], Scores]]] = {
    "profile": profile.Profile,
    "influence": influence.Influence,
    "curvature": curvature.Curvature,
    "similarity": lambda index: partial(similarity.similarity, index),
}
_NEEDS = {
    "ledger": "only a memory has a ledger",
    "change": (
        "change is for a pretrained model that was fine-tuned once, on conversations or with a "
        "base, and was indexed by this release"
    ),
}
# These draw a sample of what they do not read. The others rank a shortlist.
SAMPLED = ("change", "profile", "influence")


def check_method(name: str | None) -> None:
    if name is not None and name not in MEANINGS:
        raise PrismError(f'there is no method "{name}". Choose from {", ".join(MEANINGS)}.')


def _opposed(other: Scores, query: Query) -> Scores:
    """The other completion's scores are negated, and have the columns after the first one's."""
    return replace(other, columns=other.columns + len(query.places), values=-other.values)


class Scorer:
    """Keep it for later queries: a method may have factored a matrix."""

    def __init__(self, method: str, index: Index, change: Change | None = None) -> None:
        check_method(method)
        makers = _MAKERS | ({"change": lambda index: change} if change else {})
        if method not in makers:
            raise PrismError(f"{_NEEDS[method]}. Choose from {', '.join(makers)}.")
        self.method = method
        self._index = index
        self._score = makers[method](index)

    def __call__(self, queries: list[Query], scope: Scope) -> Iterator[tuple[Reading, Scores]]:
        """Each query's reading and scores. They share the model's passes."""
        index = self._index
        before = profile.CONTEXT_TOKENS if self.method in ("change", "profile") else 0
        for reading in read(index.lm.model, index.bank, queries, before):
            yield reading, self._scores(reading, scope)

    @property
    def completes(self) -> bool:
        """`change` cannot, but samples only for its least term."""
        return self.method in ("profile", "influence")

    def at(self, reading: Reading, scope: Scope, segment: Segment, positions: np.ndarray) -> Scores:
        """Every pair of the passages that these positions fill, each with a count of 0."""
        assert isinstance(self._score, profile.Profile | influence.Influence)
        found = list(self._score.at(reading, scope, segment, positions))
        if reading.against is not None:
            others = self._score.at(reading.against, scope, segment, positions)
            found += [_opposed(one, reading.query) for one in others]
        return Scores.joined(found, is_bounded=False)

    def _scores(self, reading: Reading, scope: Scope) -> Scores:
        query = reading.query
        scores = self._score(reading, scope)
        if reading.against is not None:
            other = _opposed(self._score(reading.against, scope), query)
            both = Scores.joined([scores, other], scores.is_bounded or other.is_bounded)
            gain = scores.gain.rather_than(other.gain) if scores.gain and other.gain else None
            scores = replace(both, usage=scores.usage, stands_out=scores.stands_out, gain=gain)
        return replace(scores, matches=list(self._verbatim(query, scope)))

    def _verbatim(self, query: Query, scope: Scope) -> Iterator[Match]:
        asked = range(query.places[0], query.places[-1] + 1)
        for segment in self._index.segments:
            passes = partial(scope.filter, segment) if scope.filter else None
            spans = sorted(segment.ngrams.spans(query.tokens, asked, passes))
            documents = segment.corpus.locate(np.array([span.position for span in spans], int))[0]
            for document, span in zip(documents.tolist(), spans, strict=True):
                yield Match(segment, document, *span)
