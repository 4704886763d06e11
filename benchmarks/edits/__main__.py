"""Controllers and suppression on a converted model, each beside its controls.

Finished parts are kept in --out, so the same command goes on after a stop.
"""

import argparse
import json
import logging
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from attribution import build_index, suppress
from attribution.editing.calibrate import controller_for
from attribution.editing.sample_text import SampleText
from attribution.editing.task_states import Responses
from benchmarks.edits.controllers import TEMPLATES, CachedTasks, controllers, mean_gains
from benchmarks.edits.settings import (
    SMALL,
    Sizes,
    read_paragraphs,
    split_by_article,
    write_bank_text,
)
from benchmarks.edits.suppression import SUBJECTS, Suppression
from benchmarks.timing import interleaved_rounds, speed_against
from benchmarks.workspace import claim, kept, read_documents
from prism import Edit
from prism.generate import Sampling, steps
from prism.lm import LanguageModel, load
from prism.query import encode_prompt
from prism.runtime import Runtime
from prism.terminal import show_messages
from training import convert

_PROMPT = "The first churches of the city were built"
_SAMPLING = Sampling(max_new_tokens=32, temperature=0.8, seed=0)


def times(
    run: Path, lm: LanguageModel, tasks: CachedTasks, text: SampleText, sizes: Sizes
) -> dict[str, Any]:
    """What edits cost in time. The controller is HellaSwag's, which has the most tokens."""
    states, pulls = tasks.states("hellaswag", "fit"), tasks.pulls("hellaswag", "fit")
    started, bank = time.perf_counter(), lm.model.frozen_bank()
    controller = controller_for(Responses.of(states, pulls, bank), text, bank, lm.model.readout())
    fitted = time.perf_counter()
    found = suppress(run, where={"subject": "Religion"}, text_tokens=sizes.suppress_tokens)
    suppressed = time.perf_counter()
    models = {
        "unedited": lm,
        "suppression": lm.with_edits(found.edit),
        "controller": lm.with_edits(Edit(found.edit.model, (controller.operation,))),
    }

    def write(one: LanguageModel) -> None:
        context, _ = encode_prompt(one.corpus_tokenizer, _PROMPT)
        list(steps(one.model, [context], _SAMPLING))

    writers = {name: partial(write, one) for name, one in models.items()}
    seconds = interleaved_rounds(writers, sizes.rounds)
    return {
        "fitting_a_controller": fitted - started,
        "finding_a_suppression": found.report["find_seconds"],
        "suppressing_with_the_report": suppressed - fitted,
        "suppression_report": found.report,
        "generation_speed": {name: speed_against(seconds, name, "unedited") for name in models},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", required=True, help="an encyclopedia, with a subject for each article")
    add("--tasks", required=True, type=Path, help="a folder with TASK/SPLIT.jsonl.gz")
    add("--out", required=True, type=Path, help="a folder for the run and the results")
    add("--model", default="openai-community/gpt2")
    add("--judge", default="HuggingFaceTB/SmolLM2-135M", help="for the samples' perplexity")
    add("--parts", nargs="+", choices=[*TEMPLATES, *SUBJECTS, "times"], help="(default: all)")
    add("--small", action="store_true", help="check that every part runs; the figures mean little")
    arguments = parser.parse_args()
    show_messages(logging.INFO)
    out, run, sizes = arguments.out, arguments.out / "model", SMALL if arguments.small else Sizes()
    # As `calibrate` reads a task.
    runtime = Runtime.start("auto", all_ranks=False)
    settings = {name: getattr(arguments, name) for name in ("small", "model", "judge")}
    settings["precision"] = runtime.precision
    claim(out, settings)
    paragraphs = split_by_article(read_documents(arguments.data, out))
    if not (run / "index").exists():
        write_bank_text(paragraphs["bank"], sizes.bank_characters, out / "bank.jsonl")
        changes = {"model.context": 128} | sizes.converting
        convert(arguments.model, out / "bank.jsonl", run, changes=changes)
        build_index(run)
    lm = load(run)
    tasks = CachedTasks(lm, arguments.tasks, out / "states", sizes, runtime)

    @cache
    def ordinary(part: str) -> SampleText:
        texts = [t for some in paragraphs[part].values() for t in some[: sizes.ordinary_sequences]]
        return read_paragraphs(lm, texts, part)

    def controlled(task: str) -> Any:
        return controllers(task, tasks, lm, (ordinary("choosing"), ordinary("reporting")))

    suppression = cache(partial(Suppression, run, lm, paragraphs, arguments.judge, sizes))
    parts: dict[str, Callable[[], Any]] = {
        **{task: partial(controlled, task) for task in TEMPLATES},
        **{name: partial(lambda one: suppression().measure(one), name) for name in SUBJECTS},
        "times": lambda: times(run, lm, tasks, ordinary("choosing"), sizes),
    }
    results = {name: kept(out / f"{name}.json", parts[name]) for name in arguments.parts or parts}
    if results.keys() >= TEMPLATES.keys():
        results["mean_gains"] = mean_gains([results[task] for task in TEMPLATES])
    print(json.dumps({"settings": settings} | results, indent=1))


if __name__ == "__main__":
    main()
