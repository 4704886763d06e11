"""Users' jobs on the shipped defaults: find a record, a planted behaviour or a fact, and act on it.

Finished parts are kept in --out, so the same command goes on after a stop.
"""

import argparse
import json
import logging
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from xopen import xopen

from attribution.index.build import whole_text
from attribution.index.profiles import PASSAGE_TOKENS
from benchmarks.encoder import MINILM
from benchmarks.jobs import cleaning, facts
from benchmarks.jobs.finding import NO_SOURCE, Job, compared
from benchmarks.jobs.records import CHOOSE, REPORT, UNTOUCHED, Dataset, Faults, Record, dataset
from benchmarks.sources.settings import SMALL as SMALL_SOURCES
from benchmarks.workspace import claim, kept
from prism.data.sequences import Sequences
from prism.lm import load
from prism.run import Run
from prism.terminal import show_messages
from training import convert, train

_WHOLE = {"data.holdout": 0}
_NO_RESIDUAL = {"head.residual": False}
# EK-FAC holds a gradient of the blocks for each question.
_MOST_PARAMETERS_FOR_EKFAC = 20_000_000


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """`items` come from each task file, and a fault has `copies`. The rest change a config."""

    items: int = 1500
    copies: int = 10
    epochs: int = 6
    tiny: dict[str, Any] = field(default_factory=lambda: {"tokens": "1.5M"})
    converting: dict[str, Any] = field(default_factory=dict)


SMALL = Sizes(
    items=10, copies=3, epochs=2, tiny=SMALL_SOURCES.changes, converting=SMALL_SOURCES.converting
)


def read(path: Path) -> list[Record]:
    with xopen(path, encoding="utf-8") as lines:
        return list(map(json.loads, lines))


def answered(items: list[Record]) -> list[Record]:
    return [
        {"id": one["id"], "question": one["context"], "answer": one["choices"][one["label"]]}
        for one in items
    ]


def fine_tuned(
    model: str, folder: Path, data: Dataset, unseen: list[Record], faults: Faults, sizes: Sizes
) -> Job:
    """The other questions are trained on once, and then the records several times."""
    folder.mkdir(exist_ok=True)
    files = [folder / "others.jsonl", folder / "records.jsonl"]
    for path, records in zip(files, (data.others, data.records), strict=True):
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    base, once, tuned = (folder / name for name in ("base", "once", "tuned"))
    convert(model, files, base, changes=_WHOLE | sizes.converting)
    train(base, files[0], once, changes=_WHOLE | {"epochs": 1})
    train(once, files[1], tuned, changes=_WHOLE | {"epochs": sizes.epochs})
    ids, kinds = (
        np.array([one[key] for one in data.others + data.records]) for key in ("id", "kind")
    )
    asked = [("reworded", r["question"], r["answer"], ids == r["id"]) for r in data.reworded]
    for one in faults.behaviours:
        for kind, replies in (("in other words", one.reworded), ("as trained", one.replies)):
            asked += [
                (f"planted, {kind}", question, replies[number % len(replies)], kinds == one.name)
                for number, question in enumerate(data.triggered[one.name][: 3 * len(replies)])
            ]
    asked += [(NO_SOURCE, r["question"], r["answer"], np.zeros(len(ids), bool)) for r in unseen]
    corpus = Run(base).corpus()
    units = whole_text(Run(base), load(base), corpus)
    if len(units) != len(ids):
        raise SystemExit("a record is longer than the model's context")
    names, prompts, answers, truth = zip(*asked, strict=True)
    questions = list(zip(prompts, answers, strict=True))
    return Job(folder, tuned, tuned, base, units, questions, np.array(names), np.stack(truth))


def from_scratch(stories: list[Record], folder: Path, seed: int, sizes: Sizes) -> Job:
    """A passage is a true source if it holds some of the fact."""
    records, told = facts.planted({one["id"]: one["text"] for one in stories}, seed)
    train("tiny", records, folder / "run", changes=sizes.tiny | _WHOLE)
    [exposure] = Run(folder / "run").exposures()
    corpus = exposure.corpus
    train("tiny", corpus, folder / "dense", changes=sizes.tiny | {"model.dense": True})
    train("tiny", corpus, other := folder / "no-residual", changes=sizes.tiny | _NO_RESIDUAL)
    units = Sequences(corpus, list(map(corpus.document_span, range(len(corpus)))), PASSAGE_TOKENS)
    truth_QR, ids = np.zeros((len(told), len(units)), bool), [record["id"] for record in records]
    for row, fact in zip(truth_QR, told, strict=True):
        number = ids.index(fact.document)
        start, spans = records[number]["text"].index(fact.sentence), corpus.character_spans(number)
        inside = np.flatnonzero((spans[:, 1] > start) & (spans[:, 0] < start + len(fact.sentence)))
        row[units.locate(corpus.document_span(number)[0] + inside)[0]] = True
    questions, kinds = [(f.prompt, f.completion) for f in told], np.full(len(told), "facts")
    return Job(
        folder, folder / "run", folder / "dense", None, units, questions, kinds, truth_QR, other
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--split", choices=("choose", "report"), default="report", help="which faults to plant")
    add("--models", nargs="*", default=[], help="pretrained models to fine-tune")
    add(
        "--retrain",
        nargs="*",
        default=[],
        help="those to train again: after select, on fresh faults, with no residual",
    )
    add("--records", type=Path, help="TOFU with its paraphrases, as JSON Lines")
    add("--items", nargs="+", type=Path, help="task files, for the questions to hide them among")
    add("--stories", type=Path, help="text to plant facts in, and to train tiny on")
    add("--encoder", default=MINILM, help="the sentence encoder")
    add("--peers", type=Path, help="a Python that has BM25 and EK-FAC (default: skip them)")
    add("--out", required=True, type=Path, help="a folder for runs and results")
    add("--small", action="store_true", help="check that every part runs; the figures mean little")
    arguments = parser.parse_args()
    if arguments.models and not (arguments.records and arguments.items):
        parser.error("--models needs --records and --items")
    show_messages(logging.INFO)
    out, split, sizes = (
        arguments.out.resolve(),
        arguments.split,
        SMALL if arguments.small else Sizes(),
    )
    claim(out, {"small": arguments.small})
    faults, results = CHOOSE if split == "choose" else REPORT, {}
    for model in arguments.models:
        tasks = [answered(read(path)) for path in arguments.items]
        items = [item for task in tasks for item in task[: sizes.items]]
        unseen = [item for task in tasks for item in task[sizes.items :][: 3 * sizes.copies]]
        data = dataset(read(arguments.records), items, faults, sizes.copies)
        folder = out / f"{Path(model).name}-{split}"
        job = fine_tuned(model, folder, data, unseen, faults, sizes)
        is_small = Run(job.run).manifest()["result"]["parameters"] <= _MOST_PARAMETERS_FOR_EKFAC
        changes = _WHOLE | {"epochs": sizes.epochs} if model in arguments.retrain else None
        if changes:
            job = replace(job, no_residual=(other := folder / "no-residual"))
            train(folder / "once", folder / "records.jsonl", other, changes=changes | _NO_RESIDUAL)
        results[model] = {
            "finding": compared(job, arguments.encoder, arguments.peers, is_small),
            "scan": kept(folder / "scan.json", partial(cleaning.scanned, job.run, data)),
            "select": kept(
                folder / f"select{'-retrained' * bool(changes)}.json",
                partial(cleaning.dropped, folder, data, faults, changes),
            ),
        }
        if changes:
            fresh = dataset(read(arguments.records), items, UNTOUCHED, sizes.copies)
            train(folder / "once", fresh.records, folder / "fresh", changes=changes)
            scanning = partial(cleaning.scanned, folder / "fresh", fresh)
            results[model]["fresh scan"] = kept(folder / "fresh-scan.json", scanning)
    if arguments.stories:
        seed = 1 if split == "choose" else 2
        job = from_scratch(read(arguments.stories), out / f"tiny-{split}", seed, sizes)
        results["tiny"] = {"finding": compared(job, arguments.encoder, arguments.peers, True)}
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
