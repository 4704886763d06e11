"""Controllers and suppression on a model, each beside its controls.

Finished parts are kept in --out, so the same command goes on after a stop.
"""

import argparse
import json
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from attribution.editing.sample_text import SampleText
from benchmarks.edits.controllers import TASKS, CachedTasks, controllers, mean_gains
from benchmarks.edits.settings import (
    SMALL,
    Sizes,
    read_paragraphs,
    split_by_article,
    write_bank_text,
)
from benchmarks.edits.suppression import SENTIMENT, SUBJECTS, Suppression
from benchmarks.timing import interleaved_rounds, speed_against
from benchmarks.workspace import claim, kept, read_documents
from prism import Edit
from prism.generate import Sampling, draw
from prism.lm import LanguageModel, load
from prism.query import encode_prompt
from prism.runtime import Runtime
from prism.terminal import show_messages
from training import convert
from training.config import is_run

_PROMPT = "The first churches of the city were built"
_SAMPLING = Sampling(max_new_tokens=32, temperature=0.8, seed=0)


def generation_speed(lm: LanguageModel, edits: dict[str, Any], rounds: int) -> dict[str, Any]:
    def write(one: LanguageModel) -> None:
        context, _ = encode_prompt(one.corpus_tokenizer, _PROMPT)
        draw(one.model, [context], _SAMPLING)

    models = {name: lm.with_edits(Edit.from_dict(edit)) for name, edit in edits.items()}
    writers = {name: partial(write, one) for name, one in ({"unedited": lm} | models).items()}
    seconds = interleaved_rounds(writers, rounds)
    return {name: speed_against(seconds, name, "unedited") for name in models}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", required=True, help="an encyclopedia, with a subject for each article")
    add("--tasks", type=Path, help="a folder with TASK/SPLIT.jsonl.gz")
    add("--prompts", type=Path, help="negative and neutral prompts, as JSON Lines")
    add("--out", required=True, type=Path, help="a folder for the run and the results")
    add("--model", default="openai-community/gpt2", help="a model to convert, or a run")
    add("--bank-characters", type=int, help="of each subject, to convert it on")
    add("--chat", action="store_true", help="ask it as a chat model, beside an instruction")
    add("--judge", default="HuggingFaceTB/SmolLM2-135M", help="for the samples' perplexity")
    add("--sentiment-judge", default="google/flan-t5-base")
    names = [*TASKS, *SUBJECTS, SENTIMENT, "speed"]
    add("--parts", nargs="+", choices=names, default=names, help="(default: all)")
    add("--small", action="store_true", help="check that every part runs; the figures mean little")
    arguments = parser.parse_args()
    for flag, needing in (("tasks", {*TASKS, "speed"}), ("prompts", {SENTIMENT})):
        if needing & set(arguments.parts) and not getattr(arguments, flag):
            parser.error(f"these parts need --{flag}")
    show_messages(logging.INFO)
    out, run, sizes = arguments.out, arguments.out / "model", SMALL if arguments.small else Sizes()
    sizes = replace(sizes, bank_characters=arguments.bank_characters or sizes.bank_characters)
    # As `calibrate` reads a task.
    runtime = Runtime.start("auto", all_ranks=False)
    settings = {
        name: getattr(arguments, name)
        for name in ("small", "model", "bank_characters", "chat", "judge", "sentiment_judge")
    }
    settings["precision"] = runtime.precision
    claim(out, settings)
    paragraphs = split_by_article(read_documents(arguments.data, out))
    if is_run(arguments.model):
        run = arguments.model
    elif not run.exists():
        write_bank_text(paragraphs["bank"], sizes.bank_characters, out / "bank.jsonl")
        changes = {"model.context": 128} | sizes.converting
        convert(arguments.model, out / "bank.jsonl", run, changes=changes)
    lm = load(run)

    @cache
    def ordinary(part: str) -> SampleText:
        texts = [t for some in paragraphs[part].values() for t in some[: sizes.ordinary_sequences]]
        return read_paragraphs(lm, texts, part)

    def controlled(task: str) -> Any:
        tasks = CachedTasks(lm, arguments.tasks, out / "states", sizes, runtime)
        return controllers(task, tasks, lm, (ordinary("choosing"), ordinary("reporting")))

    def result(name: str) -> Any:
        return kept(out / f"{name}.json", parts[name])

    def speed() -> Any:
        edits = {"suppression": result(SUBJECTS[0]), "controller": result(TASKS[0])}
        return generation_speed(lm, {k: v["prism"]["edit"] for k, v in edits.items()}, sizes.rounds)

    suppression = cache(
        partial(Suppression, lm, paragraphs, arguments.judge, sizes, arguments.chat)
    )
    parts: dict[str, Callable[[], Any]] = {
        **{task: partial(controlled, task) for task in TASKS},
        **{name: partial(lambda one: suppression().subject(one), name) for name in SUBJECTS},
        SENTIMENT: lambda: suppression().sentiment(arguments.prompts, arguments.sentiment_judge),
        "speed": speed,
    }
    results = {name: result(name) for name in arguments.parts}
    for one in results.values():
        one.get("prism", {}).pop("edit", None)
    if results.keys() >= set(TASKS):
        results["mean_gains"] = mean_gains([results[task] for task in TASKS])
    print(json.dumps({"settings": settings} | results, indent=1))


if __name__ == "__main__":
    main()
