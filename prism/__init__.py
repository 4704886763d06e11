"""Language models that show their sources.

Importing this package is instant: torch and transformers load when a model is first asked for.
"""

from typing import TYPE_CHECKING

from prism.auto_classes import register_when_transformers_loads
from prism.errors import PrismError
from prism.lazy import exports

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
__getattr__ = exports(__name__, _HOMES)


register_when_transformers_loads()
