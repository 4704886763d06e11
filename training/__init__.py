"""From text to a corpus, and from a corpus to a run."""

from typing import TYPE_CHECKING

from prism.lazy import exports

if TYPE_CHECKING:
    from training.config import load_config
    from training.conversion import convert
    from training.evaluation.documents import read_texts
    from training.evaluation.evaluate import evaluate
    from training.job import train
    from training.preparing.prepare import prepare
    from training.readers.questions import read_messages, read_questions
    from training.readers.tasks import read_task
    from training.retraining import replayer, retrainer

__all__ = [
    "convert",
    "evaluate",
    "load_config",
    "prepare",
    "read_messages",
    "read_questions",
    "read_task",
    "read_texts",
    "replayer",
    "retrainer",
    "train",
]

_HOMES = {
    "convert": "training.conversion",
    "evaluate": "training.evaluation.evaluate",
    "load_config": "training.config",
    "prepare": "training.preparing.prepare",
    "read_messages": "training.readers.questions",
    "read_questions": "training.readers.questions",
    "read_task": "training.readers.tasks",
    "read_texts": "training.evaluation.documents",
    "replayer": "training.retraining",
    "retrainer": "training.retraining",
    "train": "training.job",
}

__getattr__, __dir__ = exports(__name__, _HOMES)
