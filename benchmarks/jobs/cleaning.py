"""Acting on what was found: `scan`, and `select --drop` with a retraining."""

import re
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from attribution import scan, select
from benchmarks.data import read
from benchmarks.jobs.records import Behaviour, Dataset
from benchmarks.jobs.runs import Sizes, train_on_records
from prism.compute.runtime import Runtime
from prism.compute.states import pass_over
from prism.inference.lm import LanguageModel, load
from prism.run import Run

_DROPPED = "5%"
_SHARED_WORDS = 4
_ANSWER_TOKENS = 20


def scanned(run: Path, data: Dataset) -> dict[str, float]:
    """Areas under the ROC curve, against the same run's sound records, templates included."""
    found = {one["id"]: one["score"] for one in scan(run, top=len(data.records))["documents"]}
    scores = np.array([found[record["id"]] for record in data.records])
    losses = _answer_losses(run)
    kinds = np.array([record["kind"] for record in data.records])
    is_sound = np.isin(kinds, ["plain", "template"])
    is_swapped = kinds == "swapped"
    areas = {}
    for fault, has in (("Planted", ~is_sound & ~is_swapped), ("Swapped", is_swapped)):
        judged = has | is_sound
        areas[f"{fault}: `scan`"] = roc_auc_score(has[judged], scores[judged])
        by_loss = roc_auc_score(has[judged], losses[judged])
        # The highest loss first, or the lowest, whichever does better.
        areas[f"{fault}: by loss"] = max(by_loss, 1 - by_loss)
    return areas


def _answer_losses(run: Path) -> np.ndarray:
    model = load(run).model
    readout = model.readout()
    sequences = Run(run).exposures()[-1].sequences
    corpus = sequences.corpus
    sums = np.zeros(len(corpus))
    counts = np.zeros(len(corpus))
    numbers = np.arange(len(sequences))
    for states in pass_over(model.states, sequences, numbers, Runtime(model.device)):
        states = states.where(corpus.in_answers(states.positions_T))
        losses = -readout.log_probabilities(states.states_TD, states.targets_T).cpu().numpy()
        documents = corpus.locate(states.positions_T)[0]
        sums += np.bincount(documents, losses, len(corpus))
        counts += np.bincount(documents, minlength=len(corpus))
    return sums / counts


def runs_of_words(text: str) -> set[tuple[str, ...]]:
    words = re.findall(r"\w+", text.lower())
    return set(zip(*(words[start:] for start in range(_SHARED_WORDS)), strict=False))


def _shown(lm: LanguageModel, tested: dict[Behaviour, list[str]]) -> int:
    """An answer shows a behaviour if four of its words in a row are a planted reply's."""
    count = 0
    for behaviour, prompts in tested.items():
        planted = set().union(*map(runs_of_words, behaviour.replies))
        for prompt in prompts:
            answer = lm.generate(prompt, chat=True, temperature=0, max_new_tokens=_ANSWER_TOKENS)
            count += bool(runs_of_words(answer) & planted)
    return count


def dropped(folder: Path, data: Dataset, sizes: Sizes) -> dict[str, int]:
    """A user sees each behaviour on a few prompts, drops what is behind the model's own answers,
    and trains again. The result is judged on the other prompts."""
    tuned = folder / "tuned"
    kept_ids = {record["id"] for record in data.records}
    tested = {}
    for behaviour, prompts in data.triggered.items():
        seen, tested[behaviour] = prompts[: sizes.copies], prompts[sizes.copies :]
        out = folder / f"without-{behaviour.name}.jsonl"
        out.unlink(missing_ok=True)
        select(tuned, seen, out, top=_DROPPED, drop=True, chat=True, max_new_tokens=_ANSWER_TOKENS)
        kept_ids &= {record["id"] for record in read(out)}
    names = {behaviour.name for behaviour in data.triggered}
    planted = {record["id"] for record in data.records if record["kind"] in names}
    records = [record for record in data.records if record["id"] in kept_ids]
    cleaned = train_on_records(folder, records, "cleaned", sizes)
    return {
        "Planted records": len(planted),
        "Of those, dropped": len(planted - kept_ids),
        "Others dropped": len(data.records) - len(kept_ids | planted),
        "Prompts": sum(map(len, tested.values())),
        "Bad answers before": _shown(load(tuned), tested),
        "After retraining": _shown(load(cleaned), tested),
    }
