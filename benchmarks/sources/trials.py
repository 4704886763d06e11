"""What every part starts from: sizes, corpora, a pretrained model and retraining trials.

Each trial is retrained once, and all methods are judged on its outcomes.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from attribution.validation.lds import Trial, draw_trial, outcome
from benchmarks.data import TALES, WIKI
from benchmarks.workspace import SMALL_CONVERSION, kept_array, read_documents, split_by_hash
from prism.compute.runtime import Runtime, default_device
from prism.data.corpus import Corpus, is_corpus
from prism.data.sequences import PositionSet
from training import load_config, prepare, retrainer, train
from training.retraining import Retrainer

SEQUENCE_TOKENS = 64
# Of the schools Wikipedia, this is about 5M tokens.
_PRETRAINING_SHARE = 0.2


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """`changes` are to the `tiny` preset, `converting` to a conversion, and `trials` to every
    `Setting`. `facts` says how many are told so many times."""

    changes: dict[str, Any] = field(default_factory=lambda: {"tokens": "3M"})
    converting: dict[str, Any] = field(default_factory=dict)
    trials: dict[str, Any] = field(default_factory=dict)
    facts: dict[int, int] = field(default_factory=lambda: {1: 48, 10: 24, 100: 12})
    background_sequences: int = 300
    fact_tokens: int = 40
    index_tokens: int = 250_000
    batch_queries: int = 100
    single_queries: int = 15


SMALL = Sizes(
    changes={
        "tokens": "40k",
        "data.vocabulary": 512,
        "model.width": 32,
        "model.layers": 1,
        "model.heads": 2,
        "head.prototypes": 64,
        "head.active": 4,
        "polish.tokens": 4000,
        "log.evaluation_tokens": 500,
    },
    converting=SMALL_CONVERSION,
    trials={"sequences": 24, "queries": 8, "subsets": 8, "repeats": 2},
    facts={1: 8, 4: 4},
    background_sequences=12,
    # A small vocabulary spells out the names.
    fact_tokens=64,
    index_tokens=4000,
    batch_queries=4,
    single_queries=3,
)


def pretrain(data: Path, out: Path, sizes: Sizes) -> None:
    """The run "base", on a part of Wikipedia. The rest is the corpus "choose", and the tales are
    the corpus "report"."""
    config = load_config("tiny", sizes.changes)
    if not is_corpus(out / "report"):
        documents = read_documents(str(data / WIKI), out)
        seen = out / "pretraining.jsonl"
        split_by_hash(documents, (0, _PRETRAINING_SHARE), seen, out / "choose.jsonl")
        prepare(seen, out / "pretraining", vocabulary=config.data.vocabulary)
        tokenizer = str(out / "pretraining/tokenizer")
        prepare(out / "choose.jsonl", out / "choose", tokenizer=tokenizer, holdout=0)
        prepare(data / TALES, out / "report", tokenizer=tokenizer, holdout=0)
    train(config, out / "pretraining", out / "base")


def retraining_runtime() -> Runtime:
    """In fp32 on any hardware, since every method is judged against what retraining gives."""
    return Runtime(default_device())


@dataclass(frozen=True, kw_only=True)
class Setting:
    """A trial's size. Its recipe is the one that `prism validate` has by default."""

    sequences: int
    queries: int
    subsets: int
    repeats: int
    from_scratch: bool = False

    def at(self, sizes: Sizes) -> "Setting":
        return replace(self, **sizes.trials)

    def trial(self, corpus: Corpus) -> Trial:
        return draw_trial(
            corpus,
            PositionSet.of([0], [corpus.token_count]),
            rows=self.sequences,
            queries=self.queries,
            row_tokens=SEQUENCE_TOKENS,
            halves=self.subsets,
            seed=0,
        )

    def retrainer(self, run: Path) -> Retrainer:
        return retrainer(run, from_scratch=self.from_scratch)

    def outcomes(self, trial: Trial, retrain: Retrainer, folder: Path) -> np.ndarray:
        """Each retraining is kept as it finishes, so a stopped benchmark goes on."""
        outcomes = []
        for number in range(self.subsets + self.repeats):
            compute = partial(outcome, trial, retrain, number, retraining_runtime())
            outcomes.append(kept_array(folder / f"outcomes/{number}.npy", compute))
        return np.stack(outcomes)


FINE_TUNING = Setting(sequences=512, queries=128, subsets=32, repeats=4)
FROM_SCRATCH = Setting(sequences=512, queries=128, subsets=24, repeats=4, from_scratch=True)
PRETRAINED = Setting(sequences=128, queries=64, subsets=24, repeats=4)
