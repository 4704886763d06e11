"""From text to a corpus, and from a corpus to a run."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from training.config import load_config
    from training.converting import convert
    from training.evaluation.report import evaluate
    from training.job import train
    from training.preparing import prepare

__all__ = ["convert", "evaluate", "load_config", "prepare", "train"]

# Loaded on first use, so that preparing text does not import torch.
_HOMES = {
    "convert": "training.converting",
    "evaluate": "training.evaluation.report",
    "load_config": "training.config",
    "prepare": "training.preparing",
    "train": "training.job",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'training' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
