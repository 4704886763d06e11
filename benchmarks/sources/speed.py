"""Times, side by side on the same cores.

Nothing here is extrapolated. Run nothing beside it.
"""

import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from accelerate.utils import patch_environment

from attribution import Attributor, build_index
from benchmarks.baselines import run_peer, write_job
from benchmarks.sources.trials import SEQUENCE_TOKENS, Sizes
from prism.compute.runtime import PRECISION_VARIABLE
from prism.data.corpus import Corpus
from prism.data.sequences import Sequences
from training import prepare

_TOP = 10
_OURS = "**`profile`, the default**"


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _first_documents(corpus: Corpus, tokens: int, out: Path) -> Corpus:
    if corpus.token_count <= tokens:
        raise SystemExit(f"--index-tokens is {tokens:,}, and there are {corpus.token_count:,}.")
    last = int(corpus.locate(np.array([tokens]))[0][0])
    texts = [corpus.document(number).text for number in range(last + 1)]
    return prepare(texts, out, tokenizer=str(corpus.path / "tokenizer"), holdout=0)


def speed(out: Path, python: Path | None, settings: dict[str, Any], sizes: Sizes) -> dict[str, Any]:
    """Ours is the public call, from text to passages. A peer gives only places and scores.

    Each peer has its entry in `settings`. All build in fp32.
    """
    folder = out / f"speed-{sizes.index_tokens}"
    corpus = _first_documents(Corpus(out / "choose"), sizes.index_tokens, folder / "text")
    run = folder / "run"
    if not run.exists():
        shutil.copytree(out / "base", run, ignore=shutil.ignore_patterns("checkpoints"))
    with patch_environment(**{PRECISION_VARIABLE: "fp32"}):
        started = time.perf_counter()
        size = build_index(run, data=corpus)["bytes"]
        build_seconds = time.perf_counter() - started

    tales = Corpus(out / "report")
    starts = np.linspace(0, tales.token_count - SEQUENCE_TOKENS, sizes.batch_queries).astype(int)
    asked = Sequences(
        tales, [(at, at + SEQUENCE_TOKENS) for at in starts.tolist()], SEQUENCE_TOKENS
    )
    batch = asked.read(np.arange(len(asked)))
    questions = [
        ("Text:", " " + tales.tokenizer.decode(row).strip()) for row in batch.targets.tolist()
    ]
    attributor = Attributor.open(run)

    def ask(some: list[tuple[str, str]]) -> object:
        return list(attributor.attribute_many(some, top=_TOP))

    # This brings the index into memory.
    ask(questions[: sizes.single_queries])
    alone = [partial(ask, [one]) for one in questions[: sizes.single_queries]]
    many = f"seconds_for_{sizes.batch_queries}"
    costs = {
        _OURS: {
            "build_seconds": build_seconds,
            "bytes": size,
            "seconds_for_1": median(map(_seconds, alone)),
            many: _seconds(partial(ask, questions)),
        }
    }
    if python:
        text = Sequences(corpus, [corpus.train_span], SEQUENCE_TOKENS)
        write_job(folder / "job", attributor.lm.model, text, batch)
        for name, setting in settings.items():
            request = {"timed": [1, sizes.batch_queries], "setting": setting}
            costs[name] = run_peer(python, name, folder / "job", request).facts
    table = {
        name: {
            "Build, s": cost["build_seconds"],
            "Bytes a token": cost["bytes"] / corpus.token_count,
            "One query, s": cost["seconds_for_1"],
            f"{sizes.batch_queries} queries, s": cost[many],
        }
        for name, cost in costs.items()
    }
    return {"table": table, "tokens": corpus.token_count}
