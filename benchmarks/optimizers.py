"""Muon against AdamW on `tiny`: choosing each one's rates, and the time to the same loss.

Runs are kept in --out, so the same command goes on after a stop. `choose` looks only at the
validation text, and `race` only at the test text.
"""

import argparse
import json
import shutil
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from benchmarks.data import WIKI
from benchmarks.publish import Table, write_result
from benchmarks.quality import prepared_text
from benchmarks.timing import interleaved_rounds, speed_against
from benchmarks.workspace import kept
from prism.compute.runtime import Runtime, default_device
from prism.data.corpus import Corpus
from training import evaluate, load_config, train
from training.config.schema import OptimizerSettings
from training.data.order import DataOrder
from training.job import starting_model
from training.loop.trainer import Trainer

Changes = dict[str, Any]
# The defaults of a config that names no optimizer, which release 0.2's `tiny` had.
ADAMW = {f"optimizer.{key}": value for key, value in OptimizerSettings().model_dump().items()}
# The best that `choose` found for AdamW.
TUNED_ADAMW = ADAMW | {"optimizer.embedding_rate_ratio": 5}
# With a residual, polishing changes no loss.
_TRAINING_ALONE = {"polish.tokens": 0, "log.evaluate_every_steps": "1B"}
_TEST_TOKENS = "100k"
_TIMED_STEPS = 20


def losses(out: Path, changes: Changes) -> dict[str, Any]:
    name = xxhash.xxh3_64_hexdigest(load_config("tiny", changes).model_dump_json().encode())

    def trained() -> dict[str, Any]:
        result = train("tiny", out / "corpus", out / name, changes=_TRAINING_ALONE | changes)
        test = evaluate(out / name, data=out / "test.jsonl", tokens=_TEST_TOKENS)
        shutil.rmtree(out / name)
        return {"changes": changes, "validation": result["loss"], "test": test["loss"]}

    return kept(out / f"{name}.json", trained)


def all_losses(out: Path, runs: list[Changes], workers: int) -> list[dict[str, Any]]:
    with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        return list(pool.map(partial(losses, out), runs))


def choose(given: Any) -> Table:
    """On the dense twin, which is the quicker."""
    shared = ADAMW | {"tokens": given.tokens, "model.dense": True}
    tried = [{f"optimizer.{k}": v for k, v in json.loads(one).items()} for one in given.settings]
    found = all_losses(given.out, [shared | one for one in tried], given.workers)
    return {
        name: {"Loss": one["validation"]} for name, one in zip(given.settings, found, strict=True)
    }


def step_ratio(out: Path, shape: Changes) -> float:
    """The time of the preset's step over AdamW's."""
    runtime = Runtime(default_device())

    def stepping(changes: Changes) -> Any:
        config = load_config("tiny", shape | changes)
        order = DataOrder.of(Corpus(out / "corpus"), config)
        return Trainer(
            starting_model(config, order, None, runtime), config, order, runtime
        ).take_step

    times = interleaved_rounds({"ours": stepping({}), "adamw": stepping(ADAMW)}, _TIMED_STEPS)
    return speed_against(times, "adamw", "ours")["median"]


def race(given: Any) -> dict[str, Table]:
    """Each run has its own whole schedule. Between two lengths, loss is linear in log tokens.

    The first seed has both lengths, and gives that slope for the others.
    """
    shape = {"model.width": given.width, "model.heads": given.width // 32}
    short, longer = (round(share * given.tokens) for share in given.shares)
    seeds = [shape | {"seed": seed} for seed in range(given.seeds)]
    runs = {
        "adamw": [ADAMW | one | {"tokens": given.tokens} for one in seeds],
        "tuned": [TUNED_ADAMW | seeds[0] | {"tokens": given.tokens}],
        "ours": [one | {"tokens": short} for one in seeds],
        "longer": [seeds[0] | {"tokens": longer}],
        "twin": [one | {"tokens": short, "model.dense": True} for one in seeds[: given.twins]],
    }
    results = iter(all_losses(given.out, list(chain(*runs.values())), given.workers))
    found = {name: np.array([next(results)["test"] for _ in some]) for name, some in runs.items()}
    slope = (found["longer"][0] - found["ours"][0]) / np.log(longer / short)
    step = step_ratio(given.out, shape)
    table = {}
    for name, key in (("AdamW, as in 0.2", "adamw"), ("AdamW, tuned again", "tuned")):
        theirs, ours = found[key], found["ours"][: len(found[key])]
        needed = short / given.tokens * np.exp((theirs - ours) / slope)
        times = step * needed
        table[name] = {
            "Seeds": len(theirs),
            "Its loss": theirs.mean(),
            f"Ours on {given.shares[0]:.0%} of the tokens": ours.mean(),
            "Our tokens to its loss": needed.mean(),
            "Our step's time": step,
            "Our time to its loss": (times.mean(), times.min(), times.max())
            if len(times) > 1
            else times[0],
        }
    if not given.twins:
        return {"race": table}
    ours, twins = found["ours"][: given.twins], found["twin"]
    row = {"Seeds": given.twins, "Loss": ours.mean(), "The twin's": twins.mean()}
    row["Against the twin"] = np.mean(ours / twins) - 1
    return {"race": table, "twin": {f"{short / 1e6:g}M tokens": row}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("part", choices=("choose", "race"))
    add("--data", required=True, type=Path, help="the folder of benchmarks.data")
    add("--out", required=True, type=Path, help="a folder for runs and results")
    add("--tokens", type=int, default=5_000_000)
    add("--settings", nargs="+", default=[], help="to choose from: the optimizer's keys, as JSON")
    add("--shares", type=float, nargs=2, default=(0.5, 0.65), help="of the tokens, for Muon")
    add("--width", type=int, default=128)
    add("--seeds", type=int, default=3)
    add("--twins", type=int, default=0, help="how many of the seeds get a dense twin")
    add("--workers", type=int, default=1, help="runs at once; steps are timed after them all")
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    prepared_text(given.data / WIKI, given.out)
    name = "optimizers-choosing" if given.part == "choose" else f"optimizers-{given.width}"
    tables = {"choose": choose(given)} if given.part == "choose" else race(given)
    write_result(given.out / f"{name}.json", tables)


if __name__ == "__main__":
    main()
