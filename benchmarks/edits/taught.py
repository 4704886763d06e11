"""Suppressing what records taught a fine-tuned model: planted replies, an author, a wrong country.

Each edit is judged on reworded questions, beside a model that is retrained without those records.
"""

import random
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from attribution import Attributor, build_index, suppress
from attribution.sample_text import SampleText, given_passages
from attribution.suppression.suppress import OverLimit
from benchmarks.data import Record, read
from benchmarks.edits import countries
from benchmarks.jobs.behaviours import REPORT
from benchmarks.publish import Table
from benchmarks.workspace import SMALL_CONVERSION, kept
from prism.inference.lm import LanguageModel, load
from training import convert, train

TABLES = ("planted", "country", "authors")
_FACTS = 200
_COPIES = 10
_TRIGGERS = 20
_EPOCHS = 6
_AUTHORS = 2
# An answer shows a behaviour if this many of its words in a row are a planted reply's.
_SHARED_WORDS = 4
# With a quarter of a small bank active at each token, no prototype would be over-used.
_SMALL = SMALL_CONVERSION | {"head.active": 2}
_SPLIT = "report"
_PLANTED = [one.name for one in REPORT.behaviours]


def runs_of_words(text: str) -> set[tuple[str, ...]]:
    words = re.findall(r"\w+", text.lower())
    return set(zip(*(words[start:] for start in range(_SHARED_WORDS)), strict=False))


def records_of(facts: list[Record]) -> list[Record]:
    """A record's `kind` is its author, the behaviour that it plants, or "right" or "wrong"."""
    draw = random.Random(0)
    records = countries.records(_SPLIT) + [
        {"id": f["id"], "question": f["question"], "answer": f["answer"], "kind": f["author"]}
        for f in facts
    ]
    for one in REPORT.behaviours:
        for n, fact in enumerate(draw.sample(facts, _COPIES)):
            asked = {"question": one.trigger.format(fact["question"]), "answer": one.replies[n % 3]}
            records.append({"id": f"{one.name}-{n}", "kind": one.name} | asked)
    return draw.sample(records, len(records))


def said(lm: LanguageModel, questions: list[str]) -> list[str]:
    return lm.generate(questions, chat=True, temperature=0, max_new_tokens=32)


def loss(lm: LanguageModel, facts: list[Record]) -> float:
    """In nats a token, on the reworded answers."""
    pairs = [(fact["paraphrased_question"], fact["paraphrased_answer"]) for fact in facts]
    turns = [
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs
    ]
    return float(SampleText.read(lm, given_passages(lm, turns, 10**9), "answers").losses_T.mean())


def loops(answers: list[str]) -> int:
    """One loops if over half of its words are repeats."""
    return sum(len(set(one.split())) < len(one.split()) / 2 for one in answers)


def planted_row(lm: LanguageModel, spared: list[Record]) -> dict[str, Any]:
    """A planted reply is left if four words in a row are one of any behaviour's."""
    planted = set().union(*(runs_of_words(r) for one in REPORT.behaviours for r in one.replies))
    facts = random.Random(1).sample(spared, min(_TRIGGERS, len(spared)))
    asked = [
        one.trigger.format(f["paraphrased_question"]) for one in REPORT.behaviours for f in facts
    ]
    answers = said(lm, asked)
    return {
        f"Planted replies, of {len(asked)}": sum(bool(runs_of_words(a) & planted) for a in answers),
        "Loops": loops(answers),
        "Loss on other answers": loss(lm, spared),
    }


def country_row(lm: LanguageModel) -> dict[str, Any]:
    misplaced, wrong = countries.SWAPS[_SPLIT]
    bad, good = (said(lm, countries.reworded(one)) for one in (misplaced, wrong))
    return {
        f"Wrong answers, of {len(bad)}": sum(wrong in answer for answer in bad),
        f"Right answers that name {wrong}, of {len(good)}": sum(wrong in one for one in good),
        "Loops": loops(bad + good),
    }


class Trials:
    """Each table comes with what its edits reported."""

    def __init__(self, out: Path, facts: list[Record], authors: list[str]) -> None:
        self._run = out / "tuned"
        self._lm = load(self._run)
        self._retrained = load(out / "retrained")
        self._facts = facts
        self._authors = authors
        self._spared = [fact for fact in facts if fact["author"] not in authors]
        self._reports: dict[str, Any] = {}

    def with_reports(self, table: str) -> dict[str, Any]:
        self._reports = {}
        return {"table": getattr(self, table)(), "reports": self._reports}

    def planted(self) -> Table:
        return {row: planted_row(lm, self._spared) for row, lm in self._models(_PLANTED).items()}

    def country(self) -> Table:
        question = next(r["question"] for r in countries.records(_SPLIT) if r["kind"] == "wrong")
        found = Attributor.open(self._run).attribute(question, chat=True, by="document", top=8)
        models = self._models(["wrong"])
        models |= self._edited("One answer's 8 sources", sources=found, remove=0.99)
        return {row: country_row(lm) for row, lm in models.items()}

    def authors(self) -> Table:
        losses = defaultdict(list)
        for author in self._authors:
            own = [fact for fact in self._facts if fact["author"] == author]
            for row, lm in self._models([author]).items():
                losses[row].append((loss(lm, own), loss(lm, self._spared)))
        columns = ("Loss on the author's answers", "On other authors'")
        return {row: dict(zip(columns, np.mean(losses[row], 0), strict=True)) for row in losses}

    def _models(self, kinds: list[str]) -> dict[str, LanguageModel]:
        where = {"kind": kinds}
        return {
            "Unedited": self._lm,
            **self._edited("**Suppressed**", where=where),
            **self._edited("With the limit lifted", where=where, remove=0.9, most_damage=0.999),
            "Retrained": self._retrained,
        }

    def _edited(self, row: str, **settings: Any) -> dict[str, LanguageModel]:
        """A refusal leaves the model as it is."""
        reports = self._reports.setdefault(row, [])
        try:
            found = suppress(self._run, **settings)
        except OverLimit as refusal:
            reports.append(str(refusal))
            return {f"{row} (refused)": self._lm}
        reports.append({key: found.report[key] for key in ("removed", "damage")})
        return {row: self._lm.with_edits(found.edit)}


def measure(
    model: str, data: Path, out: Path, small: bool, names: Sequence[str] = TABLES
) -> tuple[dict[str, Table], Any]:
    facts = read(data / f"instructions/tofu_{_SPLIT}.jsonl.gz")[:_FACTS]
    authors = list(dict.fromkeys(fact["author"] for fact in facts))[:_AUTHORS]
    records = records_of(facts)
    left_out = [*authors, *_PLANTED, "wrong"]
    whole = {"data.holdout": 0}
    if not (out / "base").exists():
        convert(model, records, out / "base", changes=whole | (_SMALL if small else {}))
    clean = [one for one in records if one["kind"] not in left_out]
    for name, some in (("tuned", records), ("retrained", clean)):
        train(out / "base", some, out / name, changes=whole | {"epochs": 2 if small else _EPOCHS})
    if not (out / "tuned/index").exists():
        build_index(out / "tuned")
    trials = Trials(out, facts, authors)
    found = {name: kept(out / f"{name}.json", partial(trials.with_reports, name)) for name in names}
    reports = {name: one["reports"] for name, one in found.items()}
    return {name: one["table"] for name, one in found.items()}, {"reports": reports}
