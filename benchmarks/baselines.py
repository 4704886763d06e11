"""Handing a job to a method of `peers/`, which runs in a Python of its own."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import measure
from prism import load
from prism.data.sequences import Batch, Sequences
from prism.model.modeling import PrismForCausalLM, plain_backbone
from prism.model.readout import NO_TARGET
from prism.run import Run
from training import prepare

PEERS = {"EK-FAC": "ekfac", "Gradient index": "gradient_index", "BM25": "lexical"}
# A little more than our index takes.
_BYTES_PER_TOKEN = 40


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
    text = training.read(np.arange(len(training)))
    had_loss = text.counted.copy()
    had_loss[text.counted] = training.corpus.in_answers(text.positions[text.counted])
    arrays = {}
    for name, batch, counted in (("training", text, had_loss), ("query", queries, queries.counted)):
        first = batch.inputs[:, :1]
        labels = np.where(counted, batch.targets, NO_TARGET)
        arrays[f"{name}_tokens"] = np.hstack([first, batch.targets])
        arrays[f"{name}_labels"] = np.hstack([np.full_like(first, NO_TARGET), labels])
    np.savez(folder / "sequences.npz", allow_pickle=False, **arrays)


def peers_job(run: Path, queries: list[dict[str, Any]], folder: Path) -> Path:
    """For a converted run's own records, and some conversations whose answers are asked about."""
    corpus = prepare(queries, folder / "queries", tokenizer=str(run), holdout=0)
    [exposure] = Run(run).exposures()
    asked = Sequences(corpus, [corpus.train_span], exposure.sequences.context, by_document=True)
    batch = asked.read(np.arange(len(asked)))
    batch.counted[batch.counted] = corpus.in_answers(batch.positions[batch.counted])
    write_job(folder, load(run).model, exposure.sequences, batch)
    return folder


def run_peer(python: Path, peer: str, folder: Path, request: dict[str, Any]) -> PeerResult:
    """With a `setting` in the request the peer is timed, and with none it tries its whole grid."""
    out = folder / f"{PEERS[peer]}.npz"
    cost_path = out.with_suffix(".json")
    if not cost_path.exists():
        request = request | {"bytes_per_token": _BYTES_PER_TOKEN}
        module = f"benchmarks.peers.{PEERS[peer]}"
        cost = measure([python, "-m", module, folder, out, json.dumps(request)])
        cost_path.write_text(json.dumps({"peak_bytes": cost.peak_bytes}))
    scores = dict(np.load(out))
    facts = json.loads(str(scores.pop("facts"))) | json.loads(cost_path.read_text())
    return PeerResult(scores, facts)
