"""The index that ties prototypes to training text, and the questions that it answers."""

from typing import TYPE_CHECKING

from prism.lazy import exports

if TYPE_CHECKING:
    from attribution.attributor import Attributor
    from attribution.audit.results import Audit
    from attribution.cards import Card
    from attribution.index.building import build_index
    from attribution.questions import Question
    from attribution.results import Attribution, Source
    from attribution.validation.measuring import validate

__all__ = [
    "Attribution",
    "Attributor",
    "Audit",
    "Card",
    "Question",
    "Source",
    "build_index",
    "validate",
]

_HOMES = {
    "Attribution": "attribution.results",
    "Attributor": "attribution.attributor",
    "Audit": "attribution.audit.results",
    "Card": "attribution.cards",
    "Question": "attribution.questions",
    "Source": "attribution.results",
    "build_index": "attribution.index.building",
    "validate": "attribution.validation.measuring",
}
__getattr__ = exports(__name__, _HOMES)
