"""The retraining trials. Each is retrained once, and all methods are judged on its outcomes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from attribution.validation.lds import Trial, draw_trial, outcome
from prism.data.corpus import Corpus
from prism.data.sequences import PositionSet
from prism.model import PrismForCausalLM, load_model
from prism.storage import replacing
from training.backbones import model_config
from training.config import OptimizerSettings, load_config
from training.retraining import Retrainer

ROW_TOKENS = 64


@dataclass(frozen=True, kw_only=True)
class Setting:
    """`start` names the run that is fine-tuned. Without one, training is from scratch."""

    name: str
    corpus: str
    start: str | None
    rows: int
    queries: int
    halves: int
    repeats: int
    passes: int
    learning_rate: float

    def trial(self, out: Path) -> Trial:
        corpus = Corpus(out / self.corpus)
        return draw_trial(
            corpus,
            PositionSet.of([0], [corpus.token_count]),
            rows=self.rows,
            queries=self.queries,
            row_tokens=ROW_TOKENS,
            halves=self.halves,
            seed=0,
        )

    def retrainer(self, out: Path) -> Retrainer:
        if self.start:
            model = load_model(out / self.start / "model")
        else:
            tokenizer, config = Corpus(out / self.corpus).tokenizer, load_config("tiny")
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
        paths = [folder / f"{number}.npy" for number in range(self.halves + self.repeats)]
        for number, path in enumerate(paths):
            if not path.exists():
                with replacing(path) as partial, partial.open("wb") as file:
                    np.save(file, outcome(trial, retrain, number))
        return np.stack([np.load(path) for path in paths])


def _fine_tuning(name: str, corpus: str, start: str, halves: int, repeats: int) -> Setting:
    return Setting(
        name=name,
        corpus=corpus,
        start=start,
        rows=512,
        queries=256,
        halves=halves,
        repeats=repeats,
        passes=2,
        learning_rate=1e-3,
    )


def _from_scratch(name: str, corpus: str, halves: int, repeats: int) -> Setting:
    return Setting(
        name=name,
        corpus=corpus,
        start=None,
        rows=1024,
        queries=256,
        halves=halves,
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
