"""Attribution beside kronfluence's EK-FAC, bergson's gradient index and BM25.

Finished parts are kept in --out, so the same command goes on after a stop.
"""

import argparse
import logging
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.baselines import PEERS
from benchmarks.data import TALES
from benchmarks.publish import write_result
from benchmarks.sources.quality import datamodeling, fact_tracing
from benchmarks.sources.speed import speed
from benchmarks.sources.trials import FINE_TUNING, FROM_SCRATCH, PRETRAINED, SMALL, Sizes, pretrain
from benchmarks.workspace import claim
from prism.data.corpus import Corpus
from prism.run import Run
from prism.terminal import log, show_messages
from training import convert

_PARTS = ("fine-tuning", "from-scratch", "pretrained", "facts", "speed")


def measured(part: str, arguments: argparse.Namespace, sizes: Sizes) -> dict[str, Any]:
    out, split, python = arguments.out, arguments.split, arguments.peers
    folder = out / f"{part}-{split}"
    if part == "facts":
        return fact_tracing(split, out, python, sizes)
    if part == "speed":
        # Each peer is timed with the setting that gave its LDS.
        chosen = measured("fine-tuning", arguments, sizes)["chosen"] if python else {}
        settings = {name: picks[0]["setting"] for name, picks in chosen.items() if name in PEERS}
        return speed(out, python, settings, sizes)
    if part == "pretrained":
        run = out / f"converted-{split}"
        text = arguments.data / TALES if split == "report" else out / "choose.jsonl"
        convert(arguments.model, text, run, changes=sizes.converting)
        corpus = Run(run).corpus()
        return datamodeling(PRETRAINED.at(sizes), run, corpus, folder, python, ["EK-FAC", "BM25"])
    setting = (FINE_TUNING if part == "fine-tuning" else FROM_SCRATCH).at(sizes)
    return datamodeling(setting, out / "base", Corpus(out / split), folder, python, list(PEERS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", required=True, type=Path, help="the folder of benchmarks.data")
    add("--out", required=True, type=Path, help="a folder for runs and results")
    add("--split", choices=("choose", "report"), default="report", help="tune only on the first")
    add("--parts", nargs="+", choices=_PARTS, default=_PARTS[:-1], help="(default: all but speed)")
    add("--model", default="EleutherAI/pythia-14m", help="the pretrained model to fine-tune")
    add("--index-tokens", type=int, help="for the part called speed (default: 250000)")
    add("--peers", type=Path, help="a Python that has the peers (default: skip them)")
    add("--name", default="sources", help="of the raw result (default: sources)")
    add("--small", action="store_true", help="check that every part runs; the figures mean little")
    arguments = parser.parse_args()
    if arguments.peers and not shutil.which(arguments.peers):
        parser.error(f"--peers is {arguments.peers}, which cannot be run. Give peers/bin/python")
    show_messages(logging.INFO)
    if not arguments.peers:
        log.warning(f"Without --peers, these are skipped: {', '.join(PEERS)}.")
    sizes = SMALL if arguments.small else Sizes()
    sizes = replace(sizes, index_tokens=arguments.index_tokens or sizes.index_tokens)
    claim(arguments.out, {"small": arguments.small})
    pretrain(arguments.data, arguments.out, sizes)
    results = {part: measured(part, arguments, sizes) for part in arguments.parts}
    tables = {part: result.pop("table") for part, result in results.items()}
    write_result(arguments.out / f"{arguments.name}.json", tables, **results)


if __name__ == "__main__":
    main()
