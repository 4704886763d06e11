"""The index that ties prototypes to training text, and the questions that it answers."""

from typing import TYPE_CHECKING

from prism.lazy import exports

if TYPE_CHECKING:
    from attribution.attributor import Attributor
    from attribution.building import build_index
    from attribution.cards import Card
    from attribution.results import Attribution, Source

__all__ = ["Attribution", "Attributor", "Card", "Source", "build_index"]

_HOMES = {
    "Attribution": "attribution.results",
    "Attributor": "attribution.attributor",
    "Card": "attribution.cards",
    "Source": "attribution.results",
    "build_index": "attribution.building",
}
__getattr__ = exports(__name__, _HOMES)
