"""From text to a corpus, and from a corpus to a run."""

from training.config.schema import load_config
from training.conversion import convert
from training.data.preparing.prepare import prepare
from training.data.readers.questions import read_messages, read_questions
from training.data.readers.tasks import read_task
from training.evaluation.documents import read_texts
from training.evaluation.evaluate import evaluate
from training.forgetting import forget
from training.job import train
from training.retraining import replayer, retrainer

__all__ = [
    "convert",
    "evaluate",
    "forget",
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
