"""The index as it grows: size, recall, query time, build time, ranks, and planning for 50B tokens.

Finished parts are kept in --out, so the same command goes on after a stop. All but the first two
are timed, so run nothing beside them.
"""

import argparse
import json
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from attribution.index.search import Index
from attribution.scorers.scores import Scope
from benchmarks.scale import jobs
from benchmarks.scale.building import GPT2_VOCABULARY, build_time
from benchmarks.scale.indexes import Indexes
from benchmarks.scale.queries import against_faiss, query_times
from benchmarks.scale.recall import best_passages, recall, verbatim_recall
from benchmarks.sources.scale import queries
from benchmarks.sources.settings import SEQUENCE_TOKENS
from benchmarks.sources.settings import SMALL as SMALL_SOURCES
from benchmarks.workspace import claim, kept
from prism.data.corpus import is_corpus
from prism.storage import files_in, folder_bytes
from prism.terminal import show_messages
from training import load_config, prepare, train

_PARTS = ("recall", "smaller", "queries", "faiss", "build", "ranks", "starting")


@dataclass(frozen=True)
class Sizes:
    """`changes` are to `tiny`, and `shape` to `prism-130m`. The rest count tokens or repeats."""

    changes: dict[str, Any] = field(default_factory=lambda: {"tokens": "3M"})
    shape: dict[str, Any] = field(default_factory=dict)
    real: tuple[int, ...] = (3_000_000, 10_000_000, 25_000_000)
    synthetic: int = 100_000_000
    bytes_per_token: int = 24
    building: int = 16_384
    ranks: int = 5_000_000
    starting: tuple[int, ...] = (50_000_000, 50_000_000_000)
    queries: int = 16
    rounds: int = 3


SMALL = Sizes(
    changes=SMALL_SOURCES.changes,
    shape={"model.width": 32, "model.layers": 1, "model.heads": 2, "head.prototypes": 64},
    real=(20_000, 25_000, 30_000),
    synthetic=60_000,
    bytes_per_token=40,
    building=2048,
    ranks=1,
    starting=(1, 1_000_000),
    queries=2,
    rounds=2,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", required=True, help="text to train on and to index: 25M tokens or more")
    add("--second", required=True, help="other text, for the queries")
    add("--out", required=True, type=Path, help="a folder for runs and results, with 12 GB free")
    add("--parts", nargs="+", choices=_PARTS, default=_PARTS, help="(default: all)")
    add("--small", action="store_true", help="check that every part runs; the figures mean little")
    arguments = parser.parse_args()
    out, sizes = arguments.out.resolve(), SMALL if arguments.small else Sizes()
    show_messages(logging.INFO)
    claim(out, {"small": arguments.small})
    config = load_config("tiny", sizes.changes)
    if not is_corpus(out / "second"):
        prepare(arguments.data, out / "text", vocabulary=config.data.vocabulary)
        prepare(arguments.second, out / "second", tokenizer=str(out / "text"), holdout=0)
    train(config, out / "text", out / "base")
    indexes, (least, middle, most) = Indexes(out, sizes.real[-1]), sizes.real
    asked = queries(out, indexes.lm.model.readout(), sizes.queries)

    def judged(index: Index, tokens: int) -> dict[str, Any]:
        """Against reading all of the default index of this size."""
        found: dict[str, Any] = {
            "bytes_per_token": folder_bytes(index.folder) / tokens,
            "by_file": {path.name: path.stat().st_size / tokens for path in files_in(index.folder)},
            "verbatim_found": verbatim_recall(index, 6 * sizes.queries),
        }
        for length in (SEQUENCE_TOKENS, 1):
            some = queries(out, index.readout, sizes.queries, length)
            whole = partial(best_passages, indexes.of(tokens), some, Scope(math.inf))
            truth = kept(out / f"best-{tokens}-{length}.json", whole)
            found[f"recall_for_{length}"] = recall(index, some, truth)
        return found

    def smaller() -> dict[str, Any]:
        ways = {
            "budget": indexes.of(least, budget=sizes.bytes_per_token * least),
            "code_bytes_8": indexes.read(least, code_bytes=8),
        }
        return {name: judged(one, least) for name, one in ways.items()}

    parts: dict[str, Callable[[], Any]] = {
        "recall": lambda: {size: judged(indexes.of(size), size) for size in sizes.real},
        "smaller": smaller,
        "queries": lambda: query_times(
            {str(size): indexes.of(size) for size in (middle, sizes.synthetic)}, asked
        ),
        "faiss": lambda: against_faiss(indexes.of(most), asked[:8], sizes.rounds),
        "build": lambda: build_time(
            load_config("prism-130m", sizes.shape), GPT2_VOCABULARY, sizes.building, sizes.rounds
        ),
        "ranks": lambda: jobs.on_ranks(out, sizes.ranks),
        "starting": lambda: [jobs.starting(out, size, sizes.rounds) for size in sizes.starting],
    }
    results = {name: kept(out / f"{name}.json", parts[name]) for name in arguments.parts}
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
