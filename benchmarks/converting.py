"""How much of a pretrained model's prediction a bank carries with no residual, at each budget."""

import argparse
import logging
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.data import WIKI
from benchmarks.publish import Table, write_result
from benchmarks.quality import prepared_text
from benchmarks.workspace import SMALL_CONVERSION, claim, kept
from prism.terminal import show_messages
from training import convert, evaluate

_TEST_TOKENS = "20k"


def measured(budget: str, given: argparse.Namespace) -> dict[str, Any]:
    run = given.out / budget
    changes = SMALL_CONVERSION if given.small else {}
    convert(given.model, given.out / "rest.jsonl", run, budget=budget, changes=changes)
    return evaluate(run, data=given.out / "test.jsonl", tokens=_TEST_TOKENS)


def table(results: dict[str, dict[str, Any]]) -> Table:
    def row(result: dict[str, Any], prefix: str) -> dict[str, float]:
        own = "" if prefix == "prototype_" else prefix
        return {
            "Loss": result[f"{prefix}loss"],
            "KL": result[f"{prefix}kl"],
            "Top-1 agreement": result[f"{own}top1_agreement"],
            "On content words": result[f"{own}content_agreement"],
        }

    first = next(iter(results.values()))
    rows = {"The model itself": {"Loss": first["loss"]}}
    for budget, result in results.items():
        rows[f"`{budget}`"] = row(result, "prototype_")
        rows[f"A random bank of `{budget}`'s size"] = row(result, "random_bank_")
    return rows | {"The mean state alone": row(first, "baseline_")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", required=True)
    add("--data", required=True, type=Path, help="the folder of benchmarks.data")
    add("--out", required=True, type=Path, help="a folder for runs and results")
    add("--budgets", nargs="+", default=["quick", "thorough"])
    add("--small", action="store_true", help="check that every part runs; the figures mean little")
    given = parser.parse_args()
    show_messages(logging.INFO)
    claim(given.out, {"model": given.model, "small": given.small})
    prepared_text(given.data / WIKI, given.out)
    results = {
        budget: kept(given.out / f"{budget}.json", partial(measured, budget, given))
        for budget in given.budgets
    }
    write_result(given.out / "converting.json", {"budgets": table(results)}, model=given.model)


if __name__ == "__main__":
    main()
