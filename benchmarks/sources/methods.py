"""Every method's scores: ours through the index, and the peers' in their own Python."""

import json
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from attribution.index.build import passing_index
from attribution.index.coverage import Part
from attribution.index.lists import DATA_FILE, SLICES_FILE
from attribution.index.search import Index, segment_path
from attribution.scorers.scores import Scope
from attribution.validation.validate import method_scores, no_context_scores
from benchmarks.sources.settings import Setting, retraining_runtime
from benchmarks.timing import measure
from prism.data.sequences import Batch, Sequences
from prism.lm import LanguageModel
from prism.model import PrismForCausalLM, plain_backbone
from prism.model_folder import load_model, save_model
from prism.query import Query
from prism.readout import NO_TARGET
from prism.runtime import Runtime
from prism.storage import folder_bytes, replacing
from training.retraining import Retrainer

OURS = (
    "profile",
    "influence",
    "influence, exact",
    "influence, half kept",
    "curvature",
    "similarity",
    "no context",
)
PEERS = {"EK-FAC": "ekfac", "Gradient index": "gradient_index", "BM25": "lexical"}
# The target for our index, and more than it takes.
_PEER_BYTES_PER_TOKEN = 40
_EXACT_CODE_BYTES = 136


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

    @classmethod
    def of(cls, setting: Setting, out: Path) -> "Problem":
        trial = setting.trial(out)
        batch = trial.queries.read(np.arange(setting.queries))
        return cls.trained(out / setting.name, setting.retrainer(out), trial.training, batch)

    def queries(self) -> list[Query]:
        """Each is about the counted tokens of one sequence of `batch`."""
        batch, readout = self.batch, self.lm.model.readout()
        tokens_QL = np.hstack([batch.inputs[:, :1], batch.targets])
        scored = (np.flatnonzero(counted) + 1 for counted in batch.counted)
        return [
            Query(readout=readout, tokens=tokens, start=int(places[0]), places=places)
            for tokens, places in zip(tokens_QL, scored, strict=True)
        ]

    def index(
        self,
        sequences: Sequences,
        folder: Path,
        code_bytes: int | None = None,
        budget: int | None = None,
    ) -> Index:
        """In the precision that `prism index` would choose."""
        runtime = Runtime(self.lm.model.device).at("auto")
        return passing_index(self.lm, Part.of(sequences, True), folder, runtime, code_bytes, budget)

    def peer(self, python: Path, name: str, request: dict[str, Any]) -> dict[str, np.ndarray]:
        write_job(self.folder / "job", self.lm.model, self.training, self.batch)
        return run_peer(python, name, self.folder / "job", request).scores

    def kept(self, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        path = self.folder / f"{name}.npy"
        if not path.exists():
            np.save(path, compute())
        return np.load(path)

    def ours(self, names: tuple[str, ...]) -> dict[str, np.ndarray]:
        return {name: self.kept(name, partial(self._score, name)) for name in names}

    def _score(self, name: str) -> np.ndarray:
        method, _, variant = name.partition(", ")
        with tempfile.TemporaryDirectory() as folder:
            code_bytes = _EXACT_CODE_BYTES if variant == "exact" else None
            index = self.index(self.training, Path(folder, "whole"), code_bytes)
            if variant == "half kept":
                index = self.index(self.training, Path(folder, "half"), budget=_half(index))
            if method == "no context":
                return no_context_scores(index, self.queries())
            scope = Scope(np.inf if variant == "exact" else None)
            return method_scores(index, method, self.queries(), scope)


def _half(index: Index) -> int:
    """The budget that leaves half of the bytes which grow with the text."""
    segment = segment_path(index.folder, 0)
    growing = sum((segment / name).stat().st_size for name in (DATA_FILE, SLICES_FILE))
    return folder_bytes(index.folder) - growing // 2


@dataclass(frozen=True)
class PeerResult:
    """`scores` has a queries x sequences array for each setting tried, named by its JSON."""

    scores: dict[str, np.ndarray]
    facts: dict[str, float]


def write_job(folder: Path, model: PrismForCausalLM, training: Sequences, queries: Batch) -> None:
    """The output layer is untied, so that the peers can treat it as the linear layer that it is."""
    if (folder / "sequences.npz").exists():
        return
    plain_backbone(model, is_tied=False).save_pretrained(folder / "model")
    shutil.copy(training.corpus.path / "tokenizer/tokenizer.json", folder)
    arrays = {}
    for name, batch in (("training", training.read(np.arange(len(training)))), ("query", queries)):
        first = batch.inputs[:, :1]
        arrays[f"{name}_tokens"] = np.hstack([first, batch.targets])
        has_loss = batch.counted.copy()
        if batch is not queries:
            has_loss[batch.counted] = training.corpus.in_answers(batch.positions[batch.counted])
        labels = np.where(has_loss, batch.targets, NO_TARGET)
        arrays[f"{name}_labels"] = np.hstack([np.full_like(first, NO_TARGET), labels])
    np.savez(folder / "sequences.npz", allow_pickle=False, **arrays)


def run_peer(python: Path, peer: str, folder: Path, request: dict[str, Any]) -> PeerResult:
    out, cost_path = folder / f"{PEERS[peer]}.npz", folder / f"{PEERS[peer]}.json"
    if not cost_path.exists():
        module = f"benchmarks.sources.peers.{PEERS[peer]}"
        request = request | {"bytes_per_token": _PEER_BYTES_PER_TOKEN}
        cost = measure([python, "-m", module, folder, out, json.dumps(request)])
        cost_path.write_text(json.dumps({"peak_bytes": cost.peak_bytes}))
    scores = dict(np.load(out))
    facts = json.loads(str(scores.pop("facts"))) | json.loads(cost_path.read_text())
    return PeerResult(scores, facts)
