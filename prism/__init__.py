"""Language models that show their sources.

Importing this package is instant: torch and transformers load when a model is first asked for.
"""

from typing import TYPE_CHECKING

from prism.errors import PrismError
from prism.lazy import exports, register_when_transformers_loads
from prism.version import __version__

if TYPE_CHECKING:
    from prism.edits.edit import Edit
    from prism.explain import Explanation
    from prism.exporting import export
    from prism.lm import LanguageModel, load
    from prism.model import PrismConfig, PrismForCausalLM

__all__ = [
    "Edit",
    "Explanation",
    "LanguageModel",
    "PrismConfig",
    "PrismError",
    "PrismForCausalLM",
    "__version__",
    "export",
    "load",
]

_HOMES = {
    "Edit": "prism.edits.edit",
    "Explanation": "prism.explain",
    "LanguageModel": "prism.lm",
    "PrismConfig": "prism.model",
    "PrismForCausalLM": "prism.model",
    "export": "prism.exporting",
    "load": "prism.lm",
}

__getattr__, __dir__ = exports(__name__, _HOMES)

register_when_transformers_loads()
