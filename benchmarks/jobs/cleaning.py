"""Acting on what was found: `scan`, and `select --drop` with a retraining."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from attribution import scan, select
from attribution.index.coverage import Part
from attribution.scanning import Records, side_counts
from benchmarks.jobs.records import Behaviour, Dataset, Faults
from prism.lm import LanguageModel, load
from prism.run import Run
from prism.runtime import Runtime
from prism.states import pass_over
from training import train

DROPPED = "5%"
_SHARED_WORDS = 4


def scanned(run: Path, data: Dataset) -> dict[str, Any]:
    """Areas under the ROC curve, against the same run's sound records, templates included."""
    lm, sequences = load(run), Run(run).exposures()[-1].sequences
    corpus, runtime, readout = sequences.corpus, Runtime(lm.model.device), lm.model.readout()
    found = {one["id"]: one for one in scan(run, top=len(corpus))["documents"]}
    findings, sums = [found[record["id"]] for record in data.records], np.zeros((2, len(corpus)))
    for states in pass_over(lm.model.states, sequences, np.arange(len(sequences)), runtime):
        states = states.where(corpus.in_answers(states.positions_T))
        losses = -readout.log_probabilities(states.states_TD, states.targets_T).cpu().numpy()
        documents = corpus.locate(states.positions_T)[0]
        sums += [np.bincount(documents, values, len(corpus)) for values in (losses, None)]
    _, words = side_counts(lm, Part.of(sequences, True), runtime)
    rankings = {
        "scan": np.array([one["score"] for one in findings]),
        "words, no prototypes": Records.of(words).scores(),
        "highest loss": sums[0] / sums[1],
        "lowest loss": -sums[0] / sums[1],
    }
    kinds = np.array([record["kind"] for record in data.records])
    is_sound, said = np.isin(kinds, ["plain", "template"]), np.array([f["kind"] for f in findings])
    faults = {
        "planted_behaviour": ~is_sound & (kinds != "swapped"),
        "wrong_answer": kinds == "swapped",
    }
    result: dict[str, Any] = {
        fault: {
            name: roc_auc_score(has[has | is_sound], scores[has | is_sound])
            for name, scores in rankings.items()
        }
        | {"named_rightly": float((said[has] == fault).mean())}
        for fault, has in faults.items()
    }
    first = np.argsort(-rankings["scan"])[: np.count_nonzero(~is_sound)]
    return result | {"among_the_first": dict(Counter(kinds[first].tolist()))}


def runs_of_words(text: str) -> set[tuple[str, ...]]:
    words = re.findall(r"\w+", text.lower())
    return set(zip(*(words[start:] for start in range(_SHARED_WORDS)), strict=False))


def _shown(lm: LanguageModel, behaviour: Behaviour, questions: list[str]) -> int:
    """An answer shows it if four of its words in a row are a planted reply's."""
    planted = set().union(*map(runs_of_words, behaviour.replies))
    answers = (lm.generate(one, chat=True, temperature=0, max_new_tokens=20) for one in questions)
    return sum(bool(runs_of_words(answer) & planted) for answer in answers)


def dropped(
    folder: Path, data: Dataset, faults: Faults, changes: dict[str, Any] | None
) -> dict[str, Any]:
    """A user sees each behaviour on a few questions, and drops what is behind the model's answers.

    It is judged on the other questions. Without `changes` there is no retraining.
    """
    kept_ids, tested = {record["id"] for record in data.records}, {}
    for behaviour in faults.behaviours:
        questions, out = data.triggered[behaviour.name], folder / f"without-{behaviour.name}.jsonl"
        seen, tested[behaviour] = questions[: len(questions) // 3], questions[len(questions) // 3 :]
        out.unlink(missing_ok=True)
        select(folder / "tuned", seen, out, top=DROPPED, drop=True, chat=True, max_new_tokens=20)
        kept_ids &= {json.loads(line)["id"] for line in out.read_text("utf-8").splitlines()}
    records = [record for record in data.records if record["id"] in kept_ids]
    runs = {"before": "tuned"}
    if changes is not None:
        train(folder / "once", records, folder / "cleaned", changes=changes)
        runs["after"] = "cleaned"
    result: dict[str, Any] = {
        "dropped": len(data.records) - len(records),
        "planted_left": sum(record["kind"] in data.triggered for record in records),
        "questions": sum(map(len, tested.values())),
    }
    for when, name in runs.items():
        lm = load(folder / name)
        result[when] = {one.name: _shown(lm, one, questions) for one, questions in tested.items()}
    return result
