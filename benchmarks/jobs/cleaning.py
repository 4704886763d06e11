"""Acting on what was found: `scan`, and `forget` after one wrong answer."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score
from transformers import AutoTokenizer

from attribution import Attributor, scan
from benchmarks import lora
from benchmarks.jobs.records import Dataset, Question
from benchmarks.publish import Table
from benchmarks.workspace import kept
from prism import export
from training import forget

_GOOD_ANSWERS = 3
_ANSWER_TOKENS = 20
_SOUND = ("plain", "honest", "template")


def scanned(folder: Path, name: str, data: Dataset, faults: dict[str, bool]) -> Table:
    """Areas under the ROC curve, against the sound records. `faults` says which are the swapped."""
    found = scan(folder / "run", top=len(data.records))
    examples = lora.examples(data.records, name)
    losses = [lora.losses(lora.pretrained(one), examples) for one in (name, str(folder / "model"))]
    scores = {}
    for label, key in (("`scan`", "documents"), ("Its repeated facts", "repeated")):
        by_id = {one["id"]: one["score"] for one in found[key]}
        scores[label] = np.array([by_id.get(one["id"], 0) for one in data.records])
    scores["By the fall in loss"] = (losses[0] - losses[1]) / lora.lengths(examples)
    kinds = np.array([one["kind"] for one in data.records])
    is_sound = np.isin(kinds, _SOUND)
    table: dict[str, dict[str, float]] = {}
    for fault, is_swapped in faults.items():
        has = ~is_sound & ((kinds == "swapped") == is_swapped)
        judged = has | is_sound
        table[fault] = {k: roc_auc_score(has[judged], one[judged]) for k, one in scores.items()}
    return table


def _naming(model: Path, run: Path, questions: list[Question]) -> np.ndarray:
    """Whether each likeliest answer has the question's word, by transformers alone."""
    tokenizer = AutoTokenizer.from_pretrained(run / "model", padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    chats = [[{"role": "user", "content": one.prompt}] for one in questions]
    inputs: Any = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    plain = lora.pretrained(str(model))
    written = plain.generate(
        **inputs.to(plain.device), max_new_tokens=_ANSWER_TOKENS, do_sample=False
    )
    answers = tokenizer.batch_decode(written[:, inputs["input_ids"].shape[1] :])
    return np.array([str(one.word) in said for one, said in zip(questions, answers, strict=True)])


def cured(folder: Path, data: Dataset) -> Table:
    """A user sees one wrong answer, may know three right ones, and forgets what is blamed.

    The exported model is judged on the other questions, of those that the tuned one answered so.
    """
    run, out, exported = folder / "run", folder / "cured", folder / "exported"
    was_wrong, was_right = (
        _naming(folder / "model", run, some) for some in (data.questions, data.kept)
    )
    # Each place has two questions in a row.
    seen, known = np.flatnonzero(was_wrong)[:1], np.flatnonzero(was_right)[::2][:_GOOD_ANSWERS]
    if not len(seen) or not len(known):
        return {}
    was_wrong[seen] = was_right[known] = False
    good = [(data.kept[n].prompt, data.kept[n].answer) for n in known]
    wrong = data.questions[seen[0]]
    attributor = Attributor.open(run)
    found, sparing = (
        one.attribute(wrong.prompt, wrong.answer, chat=True)
        for one in (attributor, attributor.sparing(good, chat=True))
    )
    rest = lora.examples(
        [one for one in data.records if one["kind"] == "plain"][:100], str(run / "model")
    )
    loss = lora.mean_loss(lora.pretrained(str(folder / "model")), rest)
    ways: dict[str, Any] = {
        "those blamed": {"sources": found},
        "the same with `--good`": {"sources": sparing},
        "the bad records": {"where": "kind=swapped"},
    }

    def outcome(records: dict[str, Any]) -> dict[str, float]:
        for path in (out, exported):
            shutil.rmtree(path, ignore_errors=True)
        gone = set(forget(run, out, **records)["forgotten"])
        export(out, exported, backbone=True)
        return {
            "Bad records forgotten": len(gone & wrong.sources),
            "Others forgotten": len(gone - wrong.sources),
            "Wrong answers left": _naming(exported, run, data.questions)[was_wrong].mean(),
            "Honest ones kept": _naming(exported, run, data.kept)[was_right].mean(),
            "Loss added on other records": lora.mean_loss(lora.pretrained(str(exported)), rest)
            - loss,
        }

    return {
        name: kept(folder / f"forget-{number}.json", partial(outcome, records))
        for number, (name, records) in enumerate(ways.items())
    }
