"""Language models that show their sources.

Importing this package teaches transformers' `AutoModelForCausalLM` to open them.
"""

from prism.edits.edit import Edit
from prism.errors import PrismError
from prism.exporting import export
from prism.inference.explain import Explanation
from prism.inference.lm import LanguageModel, load
from prism.model.modeling import PrismConfig, PrismForCausalLM
from prism.version import __version__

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
