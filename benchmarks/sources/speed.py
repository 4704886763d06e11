"""Times, side by side on the same cores. Nothing here is extrapolated. Run nothing beside it."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from attribution.answering import answers
from attribution.query import Posed, Question
from attribution.scorers.named import make_method
from attribution.threads import in_batches

from attribution import Attributor, build_index
from attribution.aggregate import Grouping, Totals
from attribution.scorers.influence import Scope
from benchmarks.processes import measure
from benchmarks.sources.peer_jobs import PEERS, run_peer, write_job
from benchmarks.sources.quality import PEER_BYTES_PER_TOKEN
from benchmarks.sources.scale import SIZES, corpus_of, indexed_run, queries
from benchmarks.sources.settings import ROW_TOKENS
from prism.data.sequences import Batch, Sequences
from prism.lm import load
from prism.runtime import Runtime
from prism.states import log_probabilities, pass_over, sequences_at_once

_BATCH = 100
_SINGLES = 30
_ROUNDS = 3


def _seconds(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


class Asker:
    """`ranking` gives what the peers give: the ten best places and their scores.

    `whole` is the public call: from text, with sources for and against, their text, the
    breakdown by token and the residual.
    """

    def __init__(self, out: Path, size: str, method: str = "influence") -> None:
        self._attributor, self._name = Attributor.open(indexed_run(out, size)), method
        self._method = make_method(method, self._attributor._indexed)
        asked, tokenizer = queries(out, _BATCH), self._attributor._indexed.lm.corpus_tokenizer
        self._posed = [Posed(Question(""), "", [one], 1, []) for one in asked]
        self._texts = [
            ("Text:", " " + tokenizer.decode(one.targets.tolist()).strip()) for one in asked
        ]

    def ranking(self, part: slice) -> None:
        def work(batch: list[Posed]) -> Iterator[np.ndarray]:
            for answer in answers(self._attributor._indexed, self._method, Scope(), batch):
                yield Totals(answer.findings.hits, Grouping("passage", None), ROW_TOKENS).best(
                    1, 10
                )

        list(in_batches(work, self._posed[part]))

    def whole(self, part: slice) -> None:
        list(self._attributor.attribute_many(self._texts[part], method=self._name))


def our_query_times(out: Path) -> dict[str, float]:
    """Medians, with the two sizes taking turns. The index has been read before, so is in memory."""
    askers = {size: Asker(out, size) for size in SIZES}
    times: dict[str, list[float]] = {}
    singles = [slice(n, n + 1) for n in range(_SINGLES)]
    for number, part in enumerate([slice(None), *[*singles, slice(None)] * _ROUNDS]):
        for size, asker in askers.items():
            for call in (asker.ranking, asker.whole):
                seconds, count = _seconds(call, part), _BATCH if part.stop is None else 1
                if number:
                    times.setdefault(f"{call.__name__} {count} on {size}", []).append(seconds)
    for method in ("curvature", "similarity"):
        asker = Asker(out, "1M", method)
        times[f"{method} 1 on 1M"] = [_seconds(asker.ranking, part) for part in singles[:3]]
    return {name: median(some) for name, some in times.items()}


@torch.no_grad()
def build_times(out: Path) -> dict[str, float]:
    """The forward pass gives each token's loss, by our own chunked code, and runs on both sides."""
    run, corpus = indexed_run(out, "1M"), corpus_of(out, "1M")
    lm = load(run)
    rows, device = Sequences(corpus, [corpus.train_span], lm.context), lm.model.device

    def forward() -> None:
        numbers, batch_rows = np.arange(len(rows)), sequences_at_once(rows, device)
        for part in pass_over(lm.model.states, rows, numbers, batch_rows, Runtime(device)):
            log_probabilities(part.states_TD, lm.output_VD, part.targets_T)

    before, build = _seconds(forward), _seconds(lambda: build_index(run, data=corpus))
    return {"forward_before": before, "build": build, "forward_after": _seconds(forward)}


def peer_costs(out: Path, python: Path, settings: dict[str, Any]) -> dict[str, Any]:
    corpus, tokens = corpus_of(out, "1M"), np.stack([one.tokens for one in queries(out, _BATCH)])
    asked = Batch(tokens[:, :-1], tokens[:, 1:], tokens[:, 1:], np.ones_like(tokens[:, 1:], bool))
    rows = Sequences(corpus, [corpus.train_span], ROW_TOKENS)
    write_job(out / "timing", load(out / "base").model, rows, asked)
    request = {"timed": [1, _BATCH], "bytes_per_token": PEER_BYTES_PER_TOKEN}
    return {
        name: run_peer(python, name, out / "timing", request | {"setting": settings[name]}).facts
        for name in PEERS
    }


def speed(out: Path, python: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Our queries are timed in a fresh process, as the peers' are."""
    peers = peer_costs(out, python, settings)
    ours = json.loads(subprocess.check_output([sys.executable, "-m", __name__, out]))
    question = [indexed_run(out, "1M"), "--prompt", "The Nile flows", "--completion", " north"]
    cost = measure([sys.executable, "-m", "prism_scripts.attribute", *question])
    return {"peers": peers, "ours": ours, "query_peak_bytes": cost.peak_bytes} | build_times(out)


if __name__ == "__main__":
    print(json.dumps(our_query_times(Path(sys.argv[1]))))
