"""What a peer is given, and what it hands back.

A job's folder has `model/`, a stock transformers model, and `sequences.npz`: tokens, and labels
that are -100 where a token is padding or only context.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

NO_LABEL = -100
# A factor is square in a layer's width: for a vocabulary of 50,000 it would take 10 GB.
WIDEST = 16_384


class Job:
    def __init__(self) -> None:
        self.folder = Path(sys.argv[1])
        self.out = Path(sys.argv[2])
        self.request: dict[str, Any] = json.loads(sys.argv[3])
        self.sequences = dict(np.load(self.folder / "sequences.npz"))
        self.facts: dict[str, float] = {}
        self.scores: dict[str, np.ndarray] = {}

    def model(self) -> Any:
        from transformers import AutoModelForCausalLM

        folder, attention = self.folder / "model", self.request.get("attention")
        return AutoModelForCausalLM.from_pretrained(folder, attn_implementation=attention).eval()

    def part(self, name: str, most: int | None = None) -> tuple[Tensor, Tensor]:
        tokens, labels = (self.sequences[f"{name}_{kind}"][:most] for kind in ("tokens", "labels"))
        return torch.from_numpy(tokens), torch.from_numpy(labels)

    def keep(self, setting: dict[str, Any], scores_QR: Any) -> None:
        self.scores[json.dumps(setting, sort_keys=True)] = np.asarray(scores_QR, np.float32)

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.facts[name] = time.perf_counter() - started

    def time_repeatedly(self, name: str, work: Callable[[int], object], repeats: int) -> None:
        seconds = []
        for number in range(repeats + 1):
            with self.timing(name):
                work(number)
            seconds.append(self.facts[name])
        self.facts[name] = float(np.median(seconds[1:]))

    def finish(self) -> None:
        np.savez(self.out, allow_pickle=False, facts=json.dumps(self.facts), **self.scores)


def summed_loss(model: Any, tokens: Tensor, labels: Tensor, sample: bool = False) -> Tensor:
    """With `sample`, against the model's own draws, which gives the true Fisher information."""
    targets = labels[:, 1:].flatten()
    if model.config.vocab_size <= WIDEST:
        logits = model(tokens[:, :-1], use_cache=False).logits.flatten(0, 1)
    else:
        # The output layer is not tracked, so it need not see the tokens that have no loss.
        states = model.base_model(tokens[:, :-1], use_cache=False).last_hidden_state.flatten(0, 1)
        logits = model.get_output_embeddings()(states[targets != NO_LABEL])
        targets = targets[targets != NO_LABEL]
    if sample:
        drawn = logits.detach().softmax(-1).multinomial(1)[:, 0]
        targets = drawn.where(targets != NO_LABEL, NO_LABEL)
    return F.cross_entropy(logits, targets, reduction="sum")


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
