"""Measure fine-tuning with a memory. Each part keeps what it has finished in --out."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.memory import costs, forgetting, learning, sources
from benchmarks.memory.tasks import task
from benchmarks.publish import write_result
from benchmarks.workspace import claim, kept

# LoRA's ranks and rates.
_GRID = [(16, 3e-4), (16, 1e-3), (16, 3e-3), (64, 5e-4)]


def _learning(given: Any) -> dict[str, Any]:
    tables: dict[str, Any] = {"against": {}}
    for name in ("facts",) if given.dense_rates else ("facts", "text", "skill"):
        chosen = task(name, given.data, given.split, given.size)
        tables[name], tables["against"][name.capitalize()] = learning.learning(
            given.model, chosen, given.out / name, _GRID, given.dense_rates
        )
    facts = given.out / "facts"
    row = sources.accounts(given.data, given.split, given.size, facts / "memory", facts)
    return tables | {"accounts": {given.model: row}}


def _sources(given: Any) -> dict[str, Any]:
    shared = given.data, given.split, given.size
    table = sources.datamodeling(given.model, *shared, given.halves, given.out, given.peers)
    row = sources.accounts(*shared, given.out / "memory", given.out)
    return {"lds": table, "accounts": {given.model: row}}


def _forgetting(given: Any) -> dict[str, Any]:
    shared = given.model, given.data, given.split
    tables = forgetting.protocol(*shared, given.size, given.forget, given.out, not given.alone)
    if given.alone:
        return tables
    half = given.size // 2
    planted = partial(forgetting.planted, *shared, half, folder=given.out)
    tables["planted"] = {
        label: kept(given.out / f"planted-{replies}.json", partial(planted, replies))
        for label, replies in (("One reply", 1), ("Five replies", 5))
    }
    tables["rounds"] = {"Reworded loss": forgetting.rounds(*shared, half, given.rounds, given.out)}
    return tables


def _costs(given: Any) -> dict[str, Any]:
    facts = task("facts", given.data, given.split, given.size)
    return {"costs": {given.model: costs.beside_lora(given.model, facts, given.out)}}


def _scale(given: Any) -> dict[str, Any]:
    row = costs.forgetting_time(given.model, given.data, given.size, given.out)
    return {
        "forgetting": {given.model: row},
        "scale": costs.at_scale(given.model, given.data, given.passages, given.out),
    }


PARTS = {
    "learning": _learning,
    "sources": _sources,
    "forgetting": _forgetting,
    "costs": _costs,
    "scale": _scale,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--size", type=int, required=True, help="how many of TOFU's records")
    parser.add_argument("--split", choices=("choose", "report"), default="report")
    parser.add_argument("--name", help="of the result (default: memory-PART)")
    parser.add_argument(
        "--dense-rates", type=float, nargs="*", default=[], help="the control, on facts alone"
    )
    parser.add_argument("--halves", type=int, default=32)
    parser.add_argument("--peers", type=Path, help="a Python that has BM25 and EK-FAC")
    parser.add_argument("--forget", type=int, nargs="+", default=[4, 20, 40], help="records")
    parser.add_argument("--alone", action="store_true", help="forget with no baselines or rounds")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--passages", type=int, default=8000)
    given = parser.parse_args()
    claim(given.out, {key: getattr(given, key) for key in ("part", "model", "size", "split")})
    name = given.name or f"memory-{given.part}"
    write_result(given.out / f"{name}.json", PARTS[given.part](given))


if __name__ == "__main__":
    main()
