"""Attribution beside kronfluence's EK-FAC, bergson's gradient index and BM25.

Finished parts are kept in --out, so the same command goes on after a stop.
"""

import argparse
import json
import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.sources import quality, scale, speed
from benchmarks.sources.localisation import localisation
from benchmarks.sources.methods import PEERS
from benchmarks.sources.settings import (
    FINE_TUNING,
    FROM_SCRATCH,
    SECOND_TUNING,
    SMALL,
    Sizes,
    prepare_corpora,
    pretrain,
)
from benchmarks.workspace import claim, kept
from prism.runtime import Runtime
from prism.terminal import log, show_messages

_WITH_PEERS = ("fine_tuning", "from_scratch", "pretrained", "facts", "speed")
_PARTS = (*_WITH_PEERS[:-1], "bound", "scale", "localisation", "speed")
_OURS, _THEIRS = "#2a6fdb", "#777777"


def draw(results: dict[str, Any], size: str, path: Path) -> None:
    """Quality against the time for one query, on an index of this size."""
    ours, peers = results["speed"]["ours"], results["speed"]["peers"]
    seconds = {name: facts["seconds_for_1"] for name, facts in peers.items()}
    seconds["profile"] = ours[f"ranking 1 on {size}"]
    seconds |= {name: ours[f"{name} 1 on {size}"] for name in speed.OTHER_METHODS}
    figure = Figure(figsize=(11, 3.5), layout="constrained")
    panels = (
        ("fine_tuning", "lds", "LDS, fine-tuning"),
        ("from_scratch", "lds", "LDS, from scratch"),
        ("facts", "mrr", "Fact tracing, mean reciprocal rank"),
    )
    for axes, (part, key, title) in zip(figure.subplots(1, 3, sharey=True), panels, strict=True):
        for row in (row for row in results[part]["methods"] if row["name"] in seconds):
            name, value, (low, high) = row["name"], row[key], row[f"{key}_interval"]
            colour = _THEIRS if name in peers else _OURS
            axes.errorbar(seconds[name], value, [[value - low], [high - value]], fmt="o", c=colour)
            offset = (0, -18) if name in ("BM25", "influence") else (0, 9)
            axes.annotate(
                name,
                (seconds[name], value),
                offset,
                textcoords="offset points",
                ha="center",
                c=colour,
            )
        axes.set(
            xscale="log",
            title=title,
            ylim=(0, 1.1),
            xlabel=f"seconds for one query on {size} tokens",
        )
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", required=True, help="text to pretrain and to tune on")
    add("--second", required=True, nargs="+", type=Path, help="more to tune on")
    add("--report", required=True, nargs="+", type=Path, help="text to report on")
    add("--model", default="EleutherAI/pythia-14m", help="a pretrained model to fine-tune")
    add("--peers", type=Path, help="a Python that has the peers (default: skip them)")
    add("--out", required=True, type=Path, help="a folder for runs and results")
    add("--parts", nargs="+", choices=_PARTS, help="(default: all)")
    add("--small", action="store_true", help="check that every part runs; the figures mean little")
    arguments = parser.parse_args()
    out, python = arguments.out.resolve(), arguments.peers
    sizes, skipped = SMALL if arguments.small else Sizes(), [] if python else list(PEERS)
    if python and not shutil.which(python):
        parser.error(
            f"--peers is {python}, which cannot be run. Give a Python, such as peers/bin/python"
        )
    show_messages(logging.INFO)
    if skipped:
        log.warning(f"Without --peers, these are skipped: {', '.join(skipped)}.")
    precision = Runtime.start("auto", all_ranks=False).precision
    settings = {"small": arguments.small, "precision": precision}
    claim(out, settings)
    others = {"second": arguments.second, "report": arguments.report}
    prepare_corpora(arguments.data, others, out, sizes)
    pretrain(out, sizes, with_twin="localisation" in (arguments.parts or _PARTS))

    def result(name: str) -> Any:
        # Kept apart, so that a later run with the peers does not reuse a table that lacks them.
        suffix = "-no-peers" if skipped and name in _WITH_PEERS else ""
        return kept(out / f"{name}{suffix}.json", parts[name])

    def chosen_settings() -> dict[str, Any]:
        return result("fine_tuning")["settings"] if python else {}

    parts: dict[str, Callable[[], Any]] = {
        "fine_tuning": lambda: quality.datamodeling(FINE_TUNING, out, python, sizes),
        "from_scratch": lambda: quality.datamodeling(FROM_SCRATCH, out, python, sizes),
        "pretrained": lambda: quality.pretrained(
            arguments.model, arguments.report, out, python, sizes
        ),
        "facts": lambda: quality.fact_tracing(out, python, sizes),
        "bound": lambda: quality.cost_of_the_bound(SECOND_TUNING.at(sizes), out),
        "scale": lambda: scale.at_scale(out, sizes),
        "localisation": lambda: localisation(out, sizes),
        "speed": lambda: speed.speed(out, python, chosen_settings(), sizes),
    }
    results = {name: result(name) for name in arguments.parts or _PARTS}
    print(json.dumps({"settings": settings, "skipped_peers": skipped} | results, indent=1))
    if not arguments.parts:
        draw(results, sizes.smaller_index, out / "quality-against-time.png")


if __name__ == "__main__":
    main()
