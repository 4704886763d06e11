"""The methods, by name."""

from collections.abc import Callable

from attribution.indexed_model import IndexedModel
from attribution.scorers.asking import Prediction
from attribution.scorers.curvature import Curvature
from attribution.scorers.influence import Scope, influence
from attribution.scorers.scores import Findings
from attribution.scorers.similarity import similarity
from prism.errors import PrismError

Method = Callable[[IndexedModel, Prediction, Scope], Findings]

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


def make_method(name: str, indexed: IndexedModel) -> Method:
    check_method(name)
    if name == "curvature":
        return Curvature(indexed)
    return influence if name == "influence" else similarity
