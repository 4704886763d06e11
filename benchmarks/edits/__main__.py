"""Controllers and suppression on a converted model, each beside its controls.

Finished parts are kept in --out, so the same command goes on after a stop.
"""

import argparse
import json
import logging
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from attribution import build_index
from attribution.editing.sample_text import SampleText, sequence_tokens
from benchmarks.edits.controllers import controllers, mean_gains
from benchmarks.edits.subjects import split_by_article, write_bank_text
from benchmarks.edits.suppression import SUBJECTS, Suppression
from benchmarks.edits.tasks import TEMPLATES, CachedTasks
from benchmarks.edits.times import times
from prism.lm import load
from prism.terminal import show_messages
from training import convert

_ORDINARY_ROWS_PER_SUBJECT = 6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", required=True, help="an encyclopedia, with a subject for each article")
    add("--tasks", required=True, type=Path, help="a folder with TASK/SPLIT.jsonl.gz")
    add("--out", required=True, type=Path, help="a folder for the run and the results")
    add("--model", default="openai-community/gpt2")
    add("--judge", default="HuggingFaceTB/SmolLM2-135M", help="for the samples' perplexity")
    add("--parts", nargs="+", choices=[*TEMPLATES, *SUBJECTS, "times"], help="(default: all)")
    arguments = parser.parse_args()
    show_messages(logging.INFO)
    out, run, paragraphs = arguments.out, arguments.out / "model", split_by_article(arguments.data)
    if not (run / "index").exists():
        out.mkdir(parents=True, exist_ok=True)
        write_bank_text(paragraphs["bank"], out / "bank.jsonl")
        convert(arguments.model, out / "bank.jsonl", run, changes={"model.context": 128})
        build_index(run)
    lm = load(run)
    tasks = CachedTasks(lm, arguments.tasks, out / "states")

    @cache
    def ordinary(part: str) -> SampleText:
        texts = [t for some in paragraphs[part].values() for t in some[:_ORDINARY_ROWS_PER_SUBJECT]]
        rows = [row[: sequence_tokens(lm)] for row in lm.corpus_tokenizer.encode_batch(texts)]
        return SampleText.read(lm, rows, f"text for {part}")

    def controlled(task: str) -> Any:
        return controllers(task, tasks, lm, (ordinary("choosing"), ordinary("reporting")))

    suppression = cache(partial(Suppression, run, lm, paragraphs, arguments.judge))
    parts: dict[str, Callable[[], Any]] = {
        **{task: partial(controlled, task) for task in TEMPLATES},
        **{name: partial(lambda one: suppression().measure(one), name) for name in SUBJECTS},
        "times": lambda: times(run, lm, tasks, ordinary("choosing")),
    }
    results = {}
    for name in arguments.parts or parts:
        if not (path := out / f"{name}.json").exists():
            path.write_text(json.dumps(parts[name](), indent=1))
        results[name] = json.loads(path.read_text())
    if results.keys() >= TEMPLATES.keys():
        results["mean_gains"] = mean_gains([results[task] for task in TEMPLATES])
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
