"""PRISM against its dense twin, and the steps from the paper's form to ours.

Every run has the same corpus, order, budget and seed as its twin. Finished runs are reused.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.workspace import finish_anew, split_off_test
from prism.lm import load
from prism.runtime import Runtime
from prism.scoring import encode_task
from prism.uncertainty import ratio_interval
from training import convert, evaluate, load_config, prepare, read_task, train
from training.evaluation.evaluate import score_task

_TRAINED: dict[str, dict[str, Any]] = {
    "prism": {},
    "dense": {"model.dense": True},
    "paper": {"head.form": "paper", "head.stride": 1},
}
_COLUMNS = (
    *("loss", "prototype_kl", "top1_agreement", "content_agreement"),
    *("random_bank_content_agreement", "r1", "r2", "coherence", "duplicate_share"),
)


def train_and_measure(job: tuple[str, int], arguments: argparse.Namespace) -> dict[str, Any]:
    """At the first seed, the twin is also converted, and our bank is also measured unpolished."""
    torch.set_num_threads(arguments.threads)
    name, seed = job
    folder, corpus = arguments.out, arguments.out / "corpus"
    config = load_config("tiny", {"tokens": arguments.tokens, "seed": seed} | _TRAINED[name])
    runs = {name: folder / f"{name}-{seed}"}
    train(config, corpus, runs[name])
    if name == "dense" and seed == 0:
        runs["converted"] = folder / f"converted-{seed}"
        convert(runs[name], corpus, runs["converted"])
    if name == "prism" and seed == 0:
        runs["unpolished"] = folder / f"unpolished-{seed}"
        finish_anew(runs[name], runs["unpolished"], corpus, {"polish.tokens": 0})
    measured = {}
    for kind, run in runs.items():
        result = evaluate(run, data=folder / "test.jsonl", tokens=arguments.test_tokens)
        if kind != "dense":
            result["duplicate_share"] = result["duplicate_prototypes"] / result["prototypes"]
        if kind in ("prism", "dense"):
            lm, task = load(run), read_task(arguments.task)
            runtime = Runtime(lm.model.device).at(result["precision"])
            scores = score_task(lm, task, encode_task(lm, task, None), runtime)
            result["right"] = scores.right["accuracy"].tolist()
        measured[kind] = result
    return measured


def report(results: dict[str, list[dict[str, Any]]]) -> None:
    print("| model | seeds |", " | ".join(_COLUMNS), "|")
    for kind, seeds in results.items():
        cells: list[list[Any]] = [[seed.get(column) for seed in seeds] for column in _COLUMNS]
        means = ["" if None in cell else f"{np.mean(cell):.4f}" for cell in cells]
        print(f"| {kind} | {len(seeds)} |", " | ".join(means), "|")
    ours, dense = results["prism"], results["dense"]
    costs = [one["loss"] / twin["loss"] - 1 for one, twin in zip(ours, dense, strict=True)]
    print(f"Loss against the twin: {np.mean(costs):+.2%};", *(f"{cost:+.2%}" for cost in costs))
    shares = [seed["duplicate_share"] for seed in ours]
    print(f"Duplicate prototypes: {np.mean(shares):.2%};", *(f"{share:.2%}" for share in shares))
    right, twins = (np.array([seed["right"] for seed in seeds], float) for seeds in (ours, dense))
    gains = (right - twins).mean(0)
    print(f"Task accuracy: {right.mean():.2%} against {twins.mean():.2%}.")
    print("Paired interval over items:", ratio_interval(gains, np.ones_like(gains)))
    print("Difference by seed:", (right - twins).mean(1).round(4).tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the text to train on")
    parser.add_argument("--task", required=True, help="a multiple-choice file, such as BLiMP")
    parser.add_argument("--out", required=True, type=Path, help="a folder for the runs")
    parser.add_argument("--tokens", default="5M")
    parser.add_argument("--test-tokens", default="100k")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    parser.add_argument("--threads", type=int, default=1, help="for each run")
    arguments = parser.parse_args()
    rest, _ = split_off_test(arguments.data, arguments.out)
    prepare(rest, arguments.out / "corpus")
    jobs = [(name, seed) for name in ("prism", "dense") for seed in range(arguments.seeds)]
    results: dict[str, list[dict[str, Any]]] = {}
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
        work = partial(train_and_measure, arguments=arguments)
        for measured in pool.map(work, [("paper", 0), *jobs]):
            for kind, result in measured.items():
                results.setdefault(kind, []).append(result)
            (arguments.out / "results.json").write_text(json.dumps(results))
    report(results)


if __name__ == "__main__":
    main()
