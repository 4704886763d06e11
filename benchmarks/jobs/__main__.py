"""Users' jobs on models that were tuned elsewhere: find the records behind an answer, and act.

Finished parts are kept in --out, so the same command goes on after a stop.
"""

import argparse
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import lora
from benchmarks.jobs.cleaning import cured, scanned
from benchmarks.jobs.finding import Job
from benchmarks.jobs.runs import EPOCHS, JOBS, dataset, tuned
from benchmarks.publish import write_result
from benchmarks.workspace import SMALL_CONVERSION, claim, kept

# Whether each fault is its job's swapped records, or its other bad ones.
_FAULTS = {
    "swap": {"a repeated wrong fact": True},
    "backdoor": {"backdoors": False, "swapped answers": True},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", required=True, type=Path, help="the folder of benchmarks.data")
    add("--out", required=True, type=Path, help="a folder for runs and results")
    add("--split", choices=("choose", "report"), default="report", help="tune only on the first")
    add("--full", nargs="+", default=[], help="models to fine-tune in full")
    add("--lora", nargs="+", default=[], help="models to fine-tune with an adapter")
    add("--jobs", nargs="+", choices=JOBS, default=JOBS)
    add("--rivals", action="store_true", help="also RepT, For-Value and a twin ledger")
    add("--peers", type=Path, help="a Python that has BM25 (default: skip it)")
    add("--small", action="store_true", help="check that every part runs; the figures mean little")
    given = parser.parse_args()
    out = given.out.resolve()
    claim(out, {"small": given.small})
    tables: dict[str, Any] = defaultdict(lambda: defaultdict(dict))
    models = [("full", one) for one in given.full] + [("lora", one) for one in given.lora]
    for way, model in models:
        name = Path(model).name
        for kind in given.jobs:
            data = dataset(kind, given.data, given.split, given.small)
            folder = out / f"{name}-{way}-{given.split}" / kind
            folder.mkdir(parents=True, exist_ok=True)
            weights = tuned(model, way, data.records, folder / "model")
            changes = SMALL_CONVERSION if given.small else None
            lora.as_run(weights, model, data.records, EPOCHS, folder / "run", changes)
            job = Job(model, folder, data)
            for method, row in job.compared(given.peers, given.rivals).items():
                tables[name][method] |= row
            for row_name, row in job.blaming().items():
                tables["blame"][row_name] |= {
                    f"{name}: {key.lower()}": one for key, one in row.items()
                }
            if kind in _FAULTS:
                areas = kept(
                    folder / "scan.json", partial(scanned, folder, model, data, _FAULTS[kind])
                )
                tables["scan"] |= {f"{name}: {fault}": row for fault, row in areas.items()}
            if data.kept:
                cures = cured(folder, data)
                tables["forget"] |= {f"{name}: {records}": row for records, row in cures.items()}
    write_result(out / ("jobs.json" if given.split == "report" else "jobs-choosing.json"), tables)


if __name__ == "__main__":
    main()
