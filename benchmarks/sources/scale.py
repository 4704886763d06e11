"""A smaller and a larger index: their memory and their size."""

import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.sources.settings import SEQUENCE_TOKENS, Sizes
from benchmarks.timing import measure
from prism.data.corpus import Corpus, is_corpus
from prism.query import Query
from prism.readout import Readout
from prism.run import Run
from prism.storage import folder_bytes
from training import prepare


def corpus_of(out: Path, size: str, sizes: Sizes) -> Corpus:
    unseen, path = Corpus(out / "unseen"), out / f"text-{size}"
    if unseen.token_count <= sizes.indexes[size]:
        raise SystemExit(
            f"an index of {size} tokens needs more than the {unseen.token_count:,} that "
            "pretraining leaves. Give more text with --data, or pass --small."
        )

    def documents() -> Iterator[dict[str, Any]]:
        for number in range(int(unseen.locate(np.array([sizes.indexes[size]]))[0][0]) + 1):
            document = unseen.document(number)
            yield {"id": document.id, "text": document.text} | document.metadata

    if not is_corpus(path):
        prepare(documents(), path, tokenizer=str(unseen.path / "tokenizer"), holdout=0)
    return Corpus(path)


def indexed_run(out: Path, size: str, sizes: Sizes, model: str = "base") -> Path:
    """A copy of the run with an index of this much text, built by the command."""
    run = out / f"{model}-{size}"
    if not (run / "cost.json").exists():
        ignored = shutil.ignore_patterns("checkpoints", "index")
        shutil.copytree(out / model, run, ignore=ignored, dirs_exist_ok=True)
        flags = [run, "--data", corpus_of(out, size, sizes).path]
        cost = measure([sys.executable, "-m", "prism_scripts.index", *flags])
        (run / "cost.json").write_text(json.dumps({"peak_bytes": cost.peak_bytes}))
    return run


def queries(out: Path, readout: Readout, count: int, tokens: int = SEQUENCE_TOKENS) -> list[Query]:
    """Evenly spaced sequences of the second corpus, of which the last `tokens` are scored."""
    corpus, steps = Corpus(out / "second"), np.arange(SEQUENCE_TOKENS + 1)
    starts = np.linspace(0, corpus.token_count - SEQUENCE_TOKENS - 1, count).astype(int)
    sequences = corpus.tokens(starts[:, None] + steps).tolist()
    return [Query.of_tokens(readout, one[:-tokens], one[-tokens:]) for one in sequences]


def at_scale(out: Path, sizes: Sizes) -> dict[str, Any]:
    results = {}
    for size in sizes.indexes:
        run, tokens = indexed_run(out, size, sizes), corpus_of(out, size, sizes).token_count
        cost = json.loads((run / "cost.json").read_text())
        results[size] = cost | {"bytes_per_token": folder_bytes(Run(run).index_path) / tokens}
    return results
