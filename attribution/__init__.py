"""The index that ties prototypes to training text, and the questions that it answers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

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


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'attribution' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
