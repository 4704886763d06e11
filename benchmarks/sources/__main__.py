"""Attribution beside kronfluence's EK-FAC, bergson's gradient index and BM25.

Finished parts are kept in --out, so the same command goes on after a stop.
"""

import argparse
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.sources import picture, quality, scale, speed
from benchmarks.sources.localisation import localisation
from benchmarks.sources.models import pretrained, split_corpora
from benchmarks.sources.settings import FINE_TUNING, FROM_SCRATCH, SECOND_TUNING
from prism.terminal import show_messages
from training import prepare

_PRETRAINING_TOKENS = "3M"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="text to pretrain and to tune on")
    parser.add_argument("--second", required=True, nargs="+", type=Path, help="more to tune on")
    parser.add_argument("--report", required=True, nargs="+", type=Path, help="text to report on")
    parser.add_argument("--peers", required=True, type=Path, help="a Python that has the peers")
    parser.add_argument("--out", required=True, type=Path, help="a folder for runs and results")
    parser.add_argument("--parts", nargs="+", help="only these, such as facts (default: all)")
    arguments = parser.parse_args()
    out, python = arguments.out.resolve(), arguments.peers
    show_messages(logging.INFO)
    seen, _ = split_corpora(arguments.data, out)
    for name in ("second", "report"):
        tokenizer = str(seen.path / "tokenizer")
        prepare(getattr(arguments, name), out / name, tokenizer=tokenizer, holdout=0)
    for dense in (False, True):
        pretrained(out, _PRETRAINING_TOKENS, dense)

    def result(name: str) -> Any:
        path = out / f"{name}.json"
        if not path.exists():
            path.write_text(json.dumps(parts[name](), indent=1))
        return json.loads(path.read_text())

    parts: dict[str, Callable[[], Any]] = {
        "fine_tuning": lambda: quality.datamodeling(FINE_TUNING, out, python),
        "from_scratch": lambda: quality.datamodeling(FROM_SCRATCH, out, python),
        "facts": lambda: quality.fact_tracing(out, python),
        "bound": lambda: quality.cost_of_the_bound(SECOND_TUNING, out),
        "scale": lambda: scale.at_scale(out),
        "localisation": lambda: localisation(out),
        "speed": lambda: speed.speed(out, python, result("fine_tuning")["settings"]),
    }
    results = {name: result(name) for name in arguments.parts or parts}
    print(json.dumps(results, indent=1))
    if not arguments.parts:
        picture.draw(results, out / "quality-against-time.png")


if __name__ == "__main__":
    main()
