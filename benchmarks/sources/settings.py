"""What every part starts from: sizes, corpora, pretrained models and retraining trials.

Each trial is retrained once, and all methods are judged on its outcomes.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from attribution.validation.lds import Trial, draw_trial, outcome
from benchmarks.workspace import read_documents, split_by_hash
from prism.data.corpus import Corpus, is_corpus
from prism.data.sequences import PositionSet
from prism.model import PrismForCausalLM
from prism.model_folder import load_model
from prism.runtime import Runtime, default_device
from prism.storage import replacing
from training import prepare, train
from training.backbones import model_config
from training.config import Config, OptimizerSettings, load_config
from training.retraining import Retrainer

SEQUENCE_TOKENS = 64
# Of the schools Wikipedia, this is about 5M tokens.
_PRETRAINING_SHARE = 0.2


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """The defaults are those of docs/results.md.

    `changes` are to the `tiny` preset, `converting` to a conversion, and `trials` to every
    `Setting`. `facts` says how many are told so many times.
    `indexes` names the tokens of a smaller and a larger index.
    """

    changes: dict[str, Any] = field(default_factory=lambda: {"tokens": "3M"})
    converting: dict[str, Any] = field(default_factory=dict)
    trials: dict[str, Any] = field(default_factory=dict)
    tuning_queries: int = 96
    facts: dict[int, int] = field(default_factory=lambda: {1: 48, 10: 24, 100: 12})
    background_sequences: int = 300
    fact_tokens: int = 40
    indexes: dict[str, int] = field(default_factory=lambda: {"1M": 1_000_000, "10M": 10_000_000})
    recall_queries: int = 16
    curvature_tokens: int = 131_072
    batch_queries: int = 100
    single_queries: int = 30
    rounds: int = 3

    @property
    def config(self) -> Config:
        return load_config("tiny", self.changes)

    @property
    def smaller_index(self) -> str:
        return next(iter(self.indexes))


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
    converting={"polish.tokens": 2000, "head.prototypes": 64, "log.evaluation_tokens": 200},
    trials={"sequences": 24, "queries": 8, "subsets": 8, "repeats": 2},
    tuning_queries=6,
    facts={1: 8, 4: 4},
    background_sequences=12,
    # A small vocabulary spells out the names.
    fact_tokens=64,
    indexes={"4k": 4000, "12k": 12_000},
    recall_queries=2,
    curvature_tokens=2048,
    batch_queries=4,
    single_queries=3,
    rounds=1,
)


def prepare_corpora(data: str, others: dict[str, list[Path]], out: Path, sizes: Sizes) -> None:
    """Split `data` into "pretraining" and "unseen". All corpora get the first one's tokenizer."""
    documents, tokenizer = read_documents(data, out), str(out / "pretraining/tokenizer")
    if not is_corpus(out / "unseen"):
        seen, unseen = out / "pretraining.jsonl", out / "unseen.jsonl"
        split_by_hash(documents, (0, _PRETRAINING_SHARE), seen, unseen)
        prepare(seen, out / "pretraining", vocabulary=sizes.config.data.vocabulary)
        prepare(unseen, out / "unseen", tokenizer=tokenizer, holdout=0)
    for name, paths in others.items():
        prepare(paths, out / name, tokenizer=tokenizer, holdout=0)


def pretrain(out: Path, sizes: Sizes, with_twin: bool) -> None:
    for name in ("base", "dense") if with_twin else ("base",):
        changes = {"model.dense": name == "dense"}
        train(sizes.config, out / "pretraining", out / name, changes=changes)


def retraining_runtime() -> Runtime:
    """In fp32 on any hardware, since every method is judged against what retraining gives."""
    return Runtime(default_device())


@dataclass(frozen=True, kw_only=True)
class Setting:
    """`start` names the run that is fine-tuned. Without one, training is from scratch."""

    name: str
    corpus: str
    start: str | None
    sequences: int
    queries: int
    subsets: int
    repeats: int
    passes: int
    learning_rate: float

    def at(self, sizes: Sizes) -> "Setting":
        return replace(self, **sizes.trials)

    def trial(self, out: Path) -> Trial:
        corpus = Corpus(out / self.corpus)
        return draw_trial(
            corpus,
            PositionSet.of([0], [corpus.token_count]),
            rows=self.sequences,
            queries=self.queries,
            row_tokens=SEQUENCE_TOKENS,
            halves=self.subsets,
            seed=0,
        )

    def retrainer(self, out: Path) -> Retrainer:
        if self.start:
            model = load_model(out / self.start / "model")
        else:
            tokenizer, config = Corpus(out / self.corpus).tokenizer, load_config(out / "base")
            torch.manual_seed(0)
            model = PrismForCausalLM(model_config(config, tokenizer.size, tokenizer.separator))
        settings = OptimizerSettings(learning_rate=self.learning_rate)
        return Retrainer(
            start=model, passes=self.passes, settings=settings, from_scratch=not self.start
        )

    def outcomes(self, out: Path) -> np.ndarray:
        """Each retraining is kept as it finishes, so a stopped benchmark goes on."""
        folder, trial, retrain = out / self.name / "outcomes", self.trial(out), self.retrainer(out)
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / f"{number}.npy" for number in range(self.subsets + self.repeats)]
        for number, path in enumerate(paths):
            if not path.exists():
                with replacing(path) as partial, partial.open("wb") as file:
                    np.save(file, outcome(trial, retrain, number, retraining_runtime()))
        return np.stack([np.load(path) for path in paths])


def _fine_tuning(name: str, corpus: str, start: str, subsets: int, repeats: int) -> Setting:
    return Setting(
        name=name,
        corpus=corpus,
        start=start,
        sequences=512,
        queries=256,
        subsets=subsets,
        repeats=repeats,
        passes=2,
        learning_rate=1e-3,
    )


def _from_scratch(name: str, corpus: str, subsets: int, repeats: int) -> Setting:
    return Setting(
        name=name,
        corpus=corpus,
        start=None,
        sequences=1024,
        queries=256,
        subsets=subsets,
        repeats=repeats,
        passes=4,
        learning_rate=3e-3,
    )


# The peers' settings are chosen on the first of each pair, and the second is reported.
FINE_TUNING = (
    _fine_tuning("tune-fine", "unseen", "base", 48, 0),
    _fine_tuning("report-fine", "report", "base", 48, 6),
)
FROM_SCRATCH = (
    _from_scratch("tune-scratch", "unseen", 28, 0),
    _from_scratch("report-scratch", "report", 32, 4),
)
# Our constants were chosen on the tuning trials and on this one, whose text is full of markup.
SECOND_TUNING = _fine_tuning("second-fine", "second", "base", 56, 6)
DENSE_TWIN = _fine_tuning("second-dense", "second", "dense", 56, 0)
# A pretrained model, at the learning rate that `prism validate` gives it. No constant saw it.
PRETRAINED = Setting(
    name="report-pretrained",
    corpus="pretrained/corpus",
    start="pretrained",
    sequences=256,
    queries=128,
    subsets=32,
    repeats=4,
    passes=2,
    learning_rate=5e-5,
)
