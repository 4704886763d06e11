"""Handing a model and rows to a peer, in the peers' own Python."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.processes import measure
from prism.data.sequences import Batch, Sequences
from prism.exporting import plain_backbone
from prism.model import PrismForCausalLM
from prism.readout import NO_TARGET

PEERS = {"EK-FAC": "ekfac", "Gradient index": "gradient_index", "BM25": "lexical"}


@dataclass(frozen=True)
class PeerResult:
    """`scores` has a queries x rows array for each setting that was tried, named by its JSON."""

    scores: dict[str, np.ndarray]
    facts: dict[str, float]


def write_job(folder: Path, model: PrismForCausalLM, training: Sequences, queries: Batch) -> None:
    """The output layer is untied, so that the peers can treat it as the linear layer that it is."""
    if (folder / "rows.npz").exists():
        return
    plain_backbone(model, is_tied=False).save_pretrained(folder / "model")
    shutil.copy(training.corpus.path / "tokenizer/tokenizer.json", folder)
    arrays = {}
    for name, batch in (("training", training.read(np.arange(len(training)))), ("query", queries)):
        first = batch.inputs[:, :1]
        arrays[f"{name}_tokens"] = np.hstack([first, batch.targets])
        labels = np.where(batch.counted, batch.targets, NO_TARGET)
        arrays[f"{name}_labels"] = np.hstack([np.full_like(first, NO_TARGET), labels])
    np.savez(folder / "rows.npz", allow_pickle=False, **arrays)


def run_peer(python: Path, peer: str, folder: Path, request: dict[str, Any]) -> PeerResult:
    out, cost_path = folder / f"{PEERS[peer]}.npz", folder / f"{PEERS[peer]}.json"
    if not cost_path.exists():
        module = f"benchmarks.sources.peers.{PEERS[peer]}"
        cost = measure([python, "-m", module, folder, out, json.dumps(request)])
        cost_path.write_text(json.dumps({"peak_bytes": cost.peak_bytes}))
    scores = dict(np.load(out))
    facts = json.loads(str(scores.pop("facts"))) | json.loads(cost_path.read_text())
    return PeerResult(scores, facts)
