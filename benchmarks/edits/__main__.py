"""Edits on the shipped defaults, each beside its controls.

Finished parts are kept in --out, so the same command goes on after a stop.
"""

import argparse
import logging
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.edits import controllers, subjects, taught
from benchmarks.publish import write_result
from benchmarks.workspace import claim
from prism.terminal import show_messages

# Each job, the model that its published figures are for, and the parts that --only can name.
JOBS: dict[str, tuple[Any, str, tuple[str, ...]]] = {
    "taught": (taught.measure, "EleutherAI/pythia-14m", taught.TABLES),
    "subjects": (subjects.measure, "distilbert/distilgpt2", (*subjects.SUBJECTS, subjects.TONE)),
    "controllers": (controllers.measure, "distilbert/distilgpt2", controllers.TASKS),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("job", choices=JOBS)
    add("--data", required=True, type=Path, help="the folder of benchmarks.data")
    add("--out", required=True, type=Path, help="a folder for runs and results")
    add("--model", help="(default: that of the published figures)")
    add("--only", nargs="+", metavar="PART", help="some of the job's parts (default: all)")
    add("--small", action="store_true", help="check that every part runs; the figures mean little")
    arguments = parser.parse_args()
    show_messages(logging.INFO)
    measure, model, parts = JOBS[arguments.job]
    model = arguments.model or model
    if arguments.only:
        if not set(arguments.only) <= set(parts):
            parser.error(f"--only takes, for this job: {', '.join(parts)}")
        measure = partial(measure, names=arguments.only)
    claim(arguments.out, {"model": model, "small": arguments.small})
    tables, details = measure(model, arguments.data, arguments.out, arguments.small)
    write_result(arguments.out / f"edits-{arguments.job}.json", tables, model=model, **details)


if __name__ == "__main__":
    main()
