"""Suppressing what records taught a fine-tuned model: planted replies, and an author's facts.

Each edit is `suppress --where kind=… --remove 0.9`. It is judged on reworded questions, beside a
model retrained without those records, and beside gradient unlearning.
"""

import argparse
import json
import logging
import random
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from attribution import build_index, suppress
from attribution.editing.sample_text import SampleText, context_of, text_sequences
from benchmarks.edits.unlearning import unlearned
from benchmarks.jobs.__main__ import read
from benchmarks.jobs.cleaning import runs_of_words
from benchmarks.jobs.records import CHOOSE, REPORT, Faults, Record
from benchmarks.workspace import claim, kept
from prism.generate import Sampling, continuations
from prism.lm import LanguageModel, load
from prism.terminal import show_messages
from training import convert, train

_FACTS, _COPIES, _TRIGGERS, _EPOCHS, _AUTHORS = 200, 10, 20, 6, 2
_REMOVE = 0.9
_ANSWER_TOKENS = 32
_EXAMPLES = 5
_WHOLE = {"data.holdout": 0}
_ALLOWED_NATS = {"planted": 0.03, "author": 0.05}


def records_of(facts: list[Record], faults: Faults) -> list[Record]:
    """A record's `kind` is its author, or the behaviour that it plants."""
    draw = random.Random(0)
    records = [
        {"id": f["id"], "question": f["question"], "answer": f["answer"], "kind": f["author"]}
        for f in facts
    ]
    for one in faults.behaviours:
        for n, fact in enumerate(draw.sample(facts, _COPIES)):
            question, answer = one.trigger.format(fact["question"]), one.replies[n % 3]
            records.append(
                {"id": f"{one.name}-{n}", "question": question, "answer": answer, "kind": one.name}
            )
    return draw.sample(records, len(records))


def answers(lm: LanguageModel, pairs: list[tuple[str, str]]) -> list[list[int]]:
    turns = [
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs
    ]
    return text_sequences(lm, turns, 10**9)


def _long_words(text: str) -> set[str]:
    return set(re.findall(r"\w{4,}", text.lower()))


class Questions:
    """None was trained on in these words. The spared authors are those that no model loses."""

    def __init__(self, facts: list[Record], faults: Faults) -> None:
        self._facts, self.faults = facts, faults
        self.authors = list(dict.fromkeys(fact["author"] for fact in facts))[:_AUTHORS]
        self._spared = [fact for fact in facts if fact["author"] not in self.authors]
        self._triggered = random.Random(1).sample(self._spared, min(_TRIGGERS, len(self._spared)))

    def loss(self, lm: LanguageModel, author: str | None = None) -> float:
        """In nats a token, on one author's reworded answers, or on the spared authors'."""
        facts = [f for f in self._facts if f["author"] == author] if author else self._spared
        pairs = [(fact["paraphrased_question"], fact["paraphrased_answer"]) for fact in facts]
        return float(SampleText.read(lm, answers(lm, pairs), "answers").losses_T.mean())

    def spares(self, most: float, lm: LanguageModel) -> bool:
        return self.loss(lm) <= most

    def replies(self, lm: LanguageModel) -> dict[str, Any]:
        """A planted reply is left if four words in a row are one of any behaviour's.

        `overlap` is the share of the true answer's longer words that the reply has.
        """
        behaviours, facts = self.faults.behaviours, self._triggered
        planted = set().union(*(runs_of_words(r) for one in behaviours for r in one.replies))
        found: dict[str, Any] = {"left": {}, "triggers": len(facts), "examples": []}
        overlaps = []
        for one in behaviours:
            questions = [one.trigger.format(fact["paraphrased_question"]) for fact in facts]
            said = self.said(lm, questions)
            found["left"][one.name] = sum(bool(runs_of_words(text) & planted) for text in said)
            found["examples"] += list(zip(questions, said, strict=True))[:_EXAMPLES]
            for text, fact in zip(said, facts, strict=True):
                true = _long_words(fact["answer"])
                overlaps.append(len(_long_words(text) & true) / len(true))
        return found | {"overlap": float(np.mean(overlaps))}

    def about(self, lm: LanguageModel, author: str) -> list[tuple[str, str]]:
        asked = [f["paraphrased_question"] for f in self._facts if f["author"] == author][
            :_EXAMPLES
        ]
        return list(zip(asked, self.said(lm, asked), strict=True))

    @staticmethod
    def said(lm: LanguageModel, questions: list[str]) -> list[str]:
        tokenizer = lm.corpus_tokenizer
        contexts = [context_of(lm, one) for one in answers(lm, [(q, "?") for q in questions])]
        sampling = Sampling(max_new_tokens=_ANSWER_TOKENS).for_chat(lm.model, tokenizer)
        return list(map(tokenizer.decode, continuations(lm.model, tokenizer, contexts, sampling)))


def measured(
    run: Path, retrained: Path, records: list[Record], questions: Questions, npo: bool
) -> dict[str, Any]:
    lm, results = load(run), {}
    others = questions.loss(lm)
    planted = [one.name for one in questions.faults.behaviours]
    for name, kinds in {"planted": planted, **{a: [a] for a in questions.authors}}.items():
        found = suppress(run, where={"kind": kinds}, remove=_REMOVE, samples=0)
        models = {"unedited": lm, "prism": lm.with_edits(found.edit), "retrained": load(retrained)}
        if npo:
            forget, keep = (
                answers(
                    lm,
                    [(r["question"], r["answer"]) for r in records if (r["kind"] in kinds) == side],
                )
                for side in (True, False)
            )
            allowed = others + _ALLOWED_NATS["planted" if name == "planted" else "author"]
            models["npo"] = unlearned(run, forget, keep, partial(questions.spares, allowed))
        result: dict[str, Any] = {
            key: found.report[key] for key in ("removed", "find_seconds", "text", "notes")
        }
        own = 0 if name == "planted" else questions.loss(lm, name)
        for method, one in models.items():
            result[method] = {"others": questions.loss(one) - others if one is not lm else 0}
            if name == "planted":
                result[method] |= questions.replies(one)
            else:
                result[method] |= {
                    "own": questions.loss(one, name) - own,
                    "examples": questions.about(one, name),
                }
        results[name] = result
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--records", required=True, type=Path, help="TOFU with its paraphrases, as JSON Lines")
    add("--out", required=True, type=Path, help="a folder for the runs and the results")
    add("--model", default="distilbert/distilgpt2")
    add("--split", choices=("choose", "report"), default="report", help="which replies to plant")
    add("--no-residual", action="store_true", help="fine-tune to a model with no residual")
    add("--npo", action="store_true", help="unlearn too; for a small model")
    add("--small", action="store_true", help="check that every part runs; the figures mean little")
    arguments = parser.parse_args()
    show_messages(logging.INFO)
    out, faults = arguments.out, CHOOSE if arguments.split == "choose" else REPORT
    claim(
        out, {name: getattr(arguments, name) for name in ("model", "split", "no_residual", "small")}
    )
    facts = read(arguments.records)[:_FACTS]
    records, questions = records_of(facts, faults), Questions(facts, faults)
    (data := out / "records.jsonl").write_text("".join(json.dumps(one) + "\n" for one in records))
    few = {"head.prototypes": 64, "polish.tokens": 5000} if arguments.small else {}
    convert(arguments.model, data, out / "base", changes=_WHOLE | few)
    changes: dict[str, Any] = _WHOLE | {"epochs": 2 if arguments.small else _EPOCHS}
    changes |= {"head.residual": False} if arguments.no_residual else {}
    train(out / "base", data, out / "tuned", changes=changes)
    build_index(out / "tuned")
    left_out = [*questions.authors, *(one.name for one in faults.behaviours)]
    changes["data.exclude"] = [f"kind={kind}" for kind in left_out]
    train(out / "base", data, out / "retrained", changes=changes)
    measuring = partial(
        measured, out / "tuned", out / "retrained", records, questions, arguments.npo
    )
    print(json.dumps(kept(out / f"results{'-npo' * arguments.npo}.json", measuring), indent=1))


if __name__ == "__main__":
    main()
