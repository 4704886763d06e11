"""PRISM against its dense twin, with and without a residual, and beside the paper's form.

Every run has the same corpus, order, budget and seed as its twin. Finished runs are reused.
"""

import argparse
import logging
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.data import BLIMP, WIKI
from benchmarks.publish import Table, write_result
from benchmarks.workspace import claim, kept, read_documents, split_by_hash
from prism.data.corpus import is_corpus
from prism.terminal import show_messages
from training import convert, evaluate, load_config, prepare, train

_CHANGES: dict[str, dict[str, Any]] = {
    "dense": {"model.dense": True},
    "prism": {},
    "no-residual": {"head.residual": False},
    "paper": {"head.form": "paper", "head.stride": 1},
}
_HEADINGS = {
    "dense": "The dense twin",
    "prism": "PRISM",
    "no-residual": "With no residual",
    "paper": "The paper's form",
    "converted": "The twin, converted afterwards",
}
_FAITHFULNESS = {
    "prototype_kl": "KL without the residual",
    "top1_agreement": "Top-1 agreement",
    "random_bank_top1_agreement": "A random bank's",
    "r1": "R1",
    "r2": "R2",
    "coherence": "Coherence",
}
# The default share is held out for validation, and as much again for testing.
_TEST_DRAWS = (0.01, 0.02)


def prepared_text(path: Path, out: Path) -> None:
    """As `corpus`, which has its own validation text, and `test.jsonl`."""
    if not is_corpus(out / "corpus"):
        documents = read_documents(str(path), out)
        split_by_hash(documents, _TEST_DRAWS, out / "test.jsonl", out / "rest.jsonl")
        prepare(out / "rest.jsonl", out / "corpus")


def measured(kind: str, seed: int, arguments: argparse.Namespace) -> dict[str, Any]:
    out = arguments.out
    run = out / f"{kind}-{seed}"
    if kind == "converted":
        convert(out / f"dense-{seed}", out / "corpus", run)
    else:
        changes = {"tokens": arguments.tokens, "seed": seed} | _CHANGES[kind]
        train(load_config("tiny", changes), out / "corpus", run)
    tasks = [str(arguments.data / BLIMP)]
    result = evaluate(run, data=out / "test.jsonl", tasks=tasks, tokens=arguments.test_tokens)
    figures = {key: result.get(key) for key in ("loss", *_FAITHFULNESS)}
    return figures | {"accuracy": result["tasks"][0]["accuracy"]}


def table(results: dict[str, list[dict[str, Any]]]) -> Table:
    """Means over the seeds. Each loss is compared with the twin's of the same seed."""
    rows = {}
    for kind, seeds in results.items():
        pairs = zip(seeds, results["dense"], strict=False)
        row = {
            "Seeds": len(seeds),
            "Loss": np.mean([one["loss"] for one in seeds]),
            "Against the twin": np.mean([one["loss"] / twin["loss"] - 1 for one, twin in pairs]),
            "BLiMP": np.mean([one["accuracy"] for one in seeds]),
        }
        for key, heading in _FAITHFULNESS.items():
            if seeds[0][key] is not None:
                row[heading] = np.mean([one[key] for one in seeds])
        rows[_HEADINGS[kind]] = row
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", required=True, type=Path, help="the folder of benchmarks.data")
    add("--out", required=True, type=Path, help="a folder for runs and results")
    add("--tokens", default="5M")
    add("--test-tokens", default="100k")
    add("--seeds", type=int, default=3, help="the paper's form and the converted twin get one")
    arguments = parser.parse_args()
    show_messages(logging.INFO)
    out = arguments.out
    claim(out, {"tokens": arguments.tokens, "test_tokens": arguments.test_tokens})
    prepared_text(arguments.data / WIKI, out)
    results = {}
    for kind in _HEADINGS:
        seeds = range(1 if kind in ("paper", "converted") else arguments.seeds)
        results[kind] = [
            kept(out / f"{kind}-{seed}.json", partial(measured, kind, seed, arguments))
            for seed in seeds
        ]
    write_result(out / "quality.json", {"models": table(results)}, by_seed=results)


if __name__ == "__main__":
    main()
