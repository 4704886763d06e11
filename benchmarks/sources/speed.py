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
from accelerate.utils import patch_environment

from attribution import Attributor, build_index
from attribution.aggregate import Aggregator
from attribution.index.search import Index
from attribution.scorers import Scorer
from attribution.scorers.scores import Scope
from benchmarks.sources.methods import PEERS, run_peer, write_job
from benchmarks.sources.scale import corpus_of, indexed_run, queries
from benchmarks.sources.settings import SEQUENCE_TOKENS, SMALL, Sizes
from benchmarks.timing import measure
from prism.data.sequences import Batch, Sequences
from prism.lm import load
from prism.query import Query
from prism.run import Run
from prism.runtime import PRECISION_VARIABLE, Runtime, in_threads
from prism.states import pass_over

_TOP = 10
OTHER_METHODS = ("influence", "curvature", "similarity")


def _seconds(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


class Querier:
    """`ranking` gives what the peers give: the ten best places and their scores.

    `whole` is the public call: from text, with sources for and against, their text, the
    breakdown by token and the residual.
    """

    def __init__(self, out: Path, size: str, sizes: Sizes, method: str = "profile") -> None:
        run = Run(indexed_run(out, size, sizes))
        index = self._index = Index.open(run)
        self._attributor, self._scorer = Attributor(run, index), Scorer(method, index)
        self._method, self._queries = method, queries(out, index.readout, sizes.batch_queries)
        decoded = (index.tokenizer.decode(query.targets.tolist()) for query in self._queries)
        self._texts = [("Text:", " " + text.strip()) for text in decoded]

    def ranking(self, part: slice) -> None:
        index = self._index
        aggregator = Aggregator(index, [], self._scorer, "passage", None, _TOP)
        # The model has not seen this text, so its passages are evidence and not sources.
        [trained] = {segment.part.trained for segment in index.segments}

        def work(batch: list[Query]) -> Iterator[np.ndarray]:
            for _, scores in self._scorer(batch, Scope()):
                yield aggregator.totals(scores, trained).best(1, _TOP)

        if not sum(map(len, in_threads(work, self._queries[part]))):
            raise SystemExit(f"{self._method} ranked no passage, so its time means nothing")

    def whole(self, part: slice) -> None:
        list(self._attributor.attribute_many(self._texts[part], method=self._method))


def our_query_times(out: Path, sizes: Sizes) -> dict[str, float]:
    """Medians, with the two sizes interleaved. The index has been read before, so is in memory."""
    queriers = {size: Querier(out, size, sizes) for size in sizes.indexes}
    times: dict[str, list[float]] = {}
    singles, smaller = [slice(n, n + 1) for n in range(sizes.single_queries)], sizes.smaller_index
    for number, part in enumerate([slice(None), *[*singles, slice(None)] * sizes.rounds]):
        count = sizes.batch_queries if part.stop is None else 1
        for size, querier in queriers.items():
            for call in (querier.ranking, querier.whole):
                seconds = _seconds(call, part)
                if number:
                    times.setdefault(f"{call.__name__} {count} on {size}", []).append(seconds)
    for method in OTHER_METHODS:
        querier = Querier(out, smaller, sizes, method)
        times[f"{method} 1 on {smaller}"] = [_seconds(querier.ranking, p) for p in singles[:3]]
    return {name: median(some) for name, some in times.items()}


def build_times(out: Path, sizes: Sizes) -> dict[str, dict[str, float]]:
    """In fp32, as the peers build, and then in the precision that this hardware gets by default.

    The forward pass gives each token's loss. It has the build's precision, and runs on both sides.
    """
    run = indexed_run(out, sizes.smaller_index, sizes)
    corpus, lm = corpus_of(out, sizes.smaller_index, sizes), load(run)
    sequences, readout = Sequences(corpus, [corpus.train_span], lm.context), lm.model.readout()

    def forward(runtime: Runtime) -> None:
        for part in pass_over(lm.model.states, sequences, np.arange(len(sequences)), runtime):
            readout.log_probabilities(part.states_TD, part.targets_T)

    usual, times = Runtime(lm.model.device).at(Run(run).precision()), {}
    for precision in dict.fromkeys(["fp32", usual.precision]):
        with patch_environment(**{PRECISION_VARIABLE: precision}):
            times[precision] = {
                "forward_before": _seconds(forward, usual.at(precision)),
                "build": _seconds(lambda: build_index(run, data=corpus)),
                "forward_after": _seconds(forward, usual.at(precision)),
            }
    return times


def peer_costs(out: Path, python: Path, settings: dict[str, Any], sizes: Sizes) -> dict[str, Any]:
    corpus, model = corpus_of(out, sizes.smaller_index, sizes), load(out / "base").model
    tokens = np.stack([one.tokens for one in queries(out, model.readout(), sizes.batch_queries)])
    batch = Batch(tokens[:, :-1], tokens[:, 1:], tokens[:, 1:], np.ones_like(tokens[:, 1:], bool))
    write_job(out / "timing", model, Sequences(corpus, [corpus.train_span], SEQUENCE_TOKENS), batch)
    request = {"timed": [1, sizes.batch_queries]}
    return {
        name: run_peer(python, name, out / "timing", request | {"setting": settings[name]}).facts
        for name in PEERS
    }


def speed(out: Path, python: Path | None, settings: dict[str, Any], sizes: Sizes) -> dict[str, Any]:
    """Our queries are timed in a fresh process, as the peers' are."""
    peers = peer_costs(out, python, settings, sizes) if python else {}
    flags = ["--small"] * (sizes == SMALL)
    ours = json.loads(subprocess.check_output([sys.executable, "-m", __name__, out, *flags]))
    run = indexed_run(out, sizes.smaller_index, sizes)
    query = ["--prompt", "The Nile flows", "--completion", " north"]
    cost = measure([sys.executable, "-m", "prism_scripts.attribute", run, *query])
    return {
        "peers": peers,
        "ours": ours,
        "query_peak_bytes": cost.peak_bytes,
        "build_seconds": build_times(out, sizes),
    }


if __name__ == "__main__":
    timed = our_query_times(Path(sys.argv[1]), SMALL if "--small" in sys.argv[2:] else Sizes())
    print(json.dumps(timed))
