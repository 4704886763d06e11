"""Make `AutoModelForCausalLM` know PRISM after a bare `import prism`, at no cost in start-up time.

Registering needs transformers and torch, which take seconds to import. Commands that only read
text or print help should not pay that, so registration waits for someone to import transformers.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType


class _RegisteringLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        import_module("prism.model")


class _TransformersFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "transformers":
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _RegisteringLoader(name, spec.loader.path)
        return spec


def register_when_transformers_loads() -> None:
    if "transformers" in sys.modules:
        import_module("prism.model")
    else:
        sys.meta_path.insert(0, _TransformersFinder())
