"""Every method's scores: ours through the index, and the peers' for each setting of their grids."""

from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from attribution.index.build import passing_index
from attribution.index.coverage import Part
from attribution.index.search import Index
from attribution.scorers.scores import Scope
from attribution.validation.validate import method_scores, no_context_scores
from benchmarks.baselines import run_peer, write_job
from benchmarks.sources.trials import retraining_runtime
from benchmarks.workspace import kept_array
from prism.compute.runtime import Runtime
from prism.data.sequences import Batch, Sequences
from prism.inference.lm import LanguageModel
from prism.inference.query import Query
from prism.model.folder import load_model, save_model
from prism.storage.files import remove, replacing
from training.retraining import Retrainer

OURS = {
    "**`profile`, the default**": "profile",
    "`influence`": "influence",
    "`influence` without its context": "no-context",
    "`curvature`": "curvature",
    "`similarity`": "similarity",
}


@dataclass(frozen=True)
class Problem:
    """A model, the sequences that it trained on, and queries. Scores are kept in `folder`."""

    folder: Path
    lm: LanguageModel
    training: Sequences
    batch: Batch

    @classmethod
    def trained(
        cls, folder: Path, retrain: Retrainer, training: Sequences, batch: Batch
    ) -> "Problem":
        if not (folder / "trained").exists():
            folder.mkdir(exist_ok=True)
            with replacing(folder / "trained") as unfinished:
                save_model(retrain.on_all(training, retraining_runtime()), unfinished)
        lm = LanguageModel(load_model(folder / "trained"), training.corpus.path / "tokenizer")
        return cls(folder, lm, training, batch)

    @cached_property
    def queries(self) -> list[Query]:
        """Each is about the counted tokens of one sequence of `batch`."""
        queries = []
        tokens_QL = np.hstack([self.batch.inputs[:, :1], self.batch.targets])
        for tokens, counted in zip(tokens_QL.tolist(), self.batch.counted, strict=True):
            first, last = np.flatnonzero(counted)[[0, -1]] + 1
            readout = self.lm.model.readout()
            queries.append(Query.of_tokens(readout, tokens[:first], tokens[first : last + 1]))
        return queries

    @cached_property
    def index(self) -> Index:
        """In the precision that `prism index` would choose."""
        remove(self.folder / "indexed")
        runtime = Runtime(self.lm.model.device).at("auto")
        part = Part.of(self.training, trained=True)
        return passing_index(self.lm, part, self.folder / "indexed", runtime)

    def scores(self, method: str) -> np.ndarray:
        if method == "no-context":
            return no_context_scores(self.index, self.queries)
        return method_scores(self.index, method, self.queries, Scope(for_totals=True))

    def all_scores(self, python: Path | None, peers: list[str]) -> dict[str, dict[str, np.ndarray]]:
        """By method, and then by setting. Ours have no settings."""
        tried = {
            name: {"{}": kept_array(self.folder / f"{method}.npy", partial(self.scores, method))}
            for name, method in OURS.items()
        }
        if python:
            write_job(self.folder / "job", self.lm.model, self.training, self.batch)
            for peer in peers:
                tried[peer] = run_peer(python, peer, self.folder / "job", {}).scores
        return tried
