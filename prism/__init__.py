"""Language models that show their sources.

Importing this package is instant: torch and transformers load when a model is first asked for.
"""

from typing import TYPE_CHECKING

from prism.auto_classes import register_when_transformers_loads
from prism.errors import PrismError
from prism.lazy import exports

if TYPE_CHECKING:
    from prism.edit import Edit
    from prism.explanation import Explanation
    from prism.exporting import export
    from prism.language_model import LanguageModel, load
    from prism.model import PrismConfig, PrismForCausalLM

__all__ = [
    "Edit",
    "Explanation",
    "LanguageModel",
    "PrismConfig",
    "PrismError",
    "PrismForCausalLM",
    "export",
    "load",
]

_HOMES = {
    "Edit": "prism.edit",
    "export": "prism.exporting",
    "Explanation": "prism.explanation",
    "LanguageModel": "prism.language_model",
    "load": "prism.language_model",
    "PrismConfig": "prism.model",
    "PrismForCausalLM": "prism.model",
}
__getattr__ = exports(__name__, _HOMES)


register_when_transformers_loads()
