"""Users' jobs on the shipped defaults: find a record or a planted behaviour, and act on it.

Finished parts are kept in --out, so the same command goes on after a stop.
"""

import argparse
import logging
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.encoder import MINILM
from benchmarks.jobs.cleaning import dropped, scanned
from benchmarks.jobs.finding import Job, compared
from benchmarks.jobs.runs import Sizes, fine_tune, split_dataset
from benchmarks.publish import write_result
from benchmarks.workspace import SMALL_CONVERSION, claim, kept
from prism.terminal import show_messages

SMALL = Sizes(items=10, copies=3, epochs=2, converting=SMALL_CONVERSION)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", required=True, type=Path, help="the folder of benchmarks.data")
    add("--out", required=True, type=Path, help="a folder for runs and results")
    add("--split", choices=("choose", "report"), default="report", help="tune only on the first")
    add("--models", nargs="+", default=["EleutherAI/pythia-14m"], help="models to fine-tune")
    add("--retrain", nargs="+", default=[], help="those to train again after select --drop")
    add("--quick", nargs="+", default=[], help="those to spare the two controls that need an index")
    add("--items", type=int, help="from each task, to hide the records among (default: 300)")
    add("--encoder", default=MINILM, help="the sentence encoder")
    add("--peers", type=Path, help="a Python that has BM25 (default: skip it)")
    add("--small", action="store_true", help="check that every part runs; the figures mean little")
    arguments = parser.parse_args()
    show_messages(logging.INFO)
    out = arguments.out.resolve()
    sizes = SMALL if arguments.small else Sizes()
    sizes = replace(sizes, items=arguments.items or sizes.items)
    claim(out, {"small": arguments.small})
    data = split_dataset(arguments.data, arguments.split, sizes)
    tables: dict[str, Any] = defaultdict(dict)
    by_behaviour = {}
    for model in arguments.models:
        name = Path(model).name
        folder = out / f"{name}-{arguments.split}"
        fine_tune(model, folder, data, sizes)
        job = Job(folder, data, sizes.epochs)
        is_quick = model in arguments.quick
        tables[name], behind = compared(job, arguments.encoder, arguments.peers, is_quick)
        tables["warned"][name] = behind["warned"]
        by_behaviour[name] = behind["by_behaviour"]
        tables["scan"][name] = kept(folder / "scan.json", partial(scanned, folder / "tuned", data))
        if model in arguments.retrain:
            cure = partial(dropped, folder, data, sizes)
            tables["select"][name] = kept(folder / "select.json", cure)
    result = "jobs.json" if arguments.split == "report" else "jobs-choosing.json"
    write_result(out / result, tables, by_behaviour=by_behaviour)


if __name__ == "__main__":
    main()
