"""Language models that show their sources.

Importing this package is instant: torch and transformers load when a model is first asked for.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from prism.auto_classes import register_when_transformers_loads
from prism.errors import PrismError

if TYPE_CHECKING:
    from prism.explanation import Explanation
    from prism.language_model import LanguageModel, load
    from prism.model import PrismConfig, PrismForCausalLM

__all__ = ["Explanation", "LanguageModel", "PrismConfig", "PrismError", "PrismForCausalLM", "load"]

_HOMES = {
    "Explanation": "prism.explanation",
    "LanguageModel": "prism.language_model",
    "load": "prism.language_model",
    "PrismConfig": "prism.model",
    "PrismForCausalLM": "prism.model",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'prism' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


register_when_transformers_loads()
