"""Agreement with retraining (LDS), and fact tracing, with every method at its best.

Shape suffixes: Q queries, R training sequences, H subsets, N retrainings.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

from attribution.validation.lds import (
    POWERS,
    chosen_apart,
    interval,
    lds,
    noise_ceiling,
    powered,
    resampled_lds,
)
from benchmarks.baselines import PEERS
from benchmarks.sources import facts
from benchmarks.sources.methods import OURS, Problem
from benchmarks.sources.trials import Setting, Sizes
from prism.data.corpus import Corpus
from prism.uncertainty import ratio_interval
from training import retrainer

_DEFAULT = next(iter(OURS))


def retrained(
    setting: Setting, run: Path, corpus: Corpus, folder: Path
) -> tuple[Problem, np.ndarray, np.ndarray]:
    """The problem to score, the subsets, and what retraining on each gave."""
    trial = setting.trial(corpus)
    retrain = setting.retrainer(run)
    batch = trial.queries.read(np.arange(setting.queries))
    problem = Problem.trained(folder, retrain, trial.training, batch)
    return problem, trial.subsets_HR, setting.outcomes(trial, retrain, folder)


def datamodeling(
    setting: Setting, run: Path, corpus: Corpus, folder: Path, python: Path | None, peers: list[str]
) -> dict[str, Any]:
    """No query is judged with a setting or a power that was chosen on it."""
    problem, *measured = retrained(setting, run, corpus, folder)
    tried = problem.all_scores(python, peers)
    table: dict[str, dict[str, Any]] = {}
    values, drawn, chosen = {}, {}, {}
    for name, by_setting in tried.items():
        labels = [(json.loads(one), power) for one in by_setting for power in POWERS]
        candidates = [powered(one, power) for one in by_setting.values() for power in POWERS]
        best_QR, picks = chosen_apart(candidates, *measured)
        plain_QR, _ = chosen_apart(list(by_setting.values()), *measured)
        chosen[name] = [{"setting": labels[pick][0], "power": labels[pick][1]} for pick in picks]
        values[name] = lds(best_QR, *measured)
        drawn[name] = resampled_lds(best_QR, *measured)
        table[name] = {
            "As it comes": lds(plain_QR, *measured),
            "Best power": " and ".join(dict.fromkeys(f"{labels[pick][1]:g}" for pick in picks)),
            "At that power": (values[name], *interval(values[name], drawn[name])),
        }
        if name != _DEFAULT:
            lead = values[_DEFAULT] - values[name]
            table[name]["Our lead"] = (lead, *interval(lead, drawn[_DEFAULT] - drawn[name]))
    ceiling = noise_ceiling(measured[1], setting.subsets)
    table["The ceiling that retraining's noise sets"] = {"At that power": ceiling}
    return {"table": table, "chosen": chosen}


def planted_facts(split: str, out: Path, sizes: Sizes) -> tuple[facts.Planted, Problem]:
    folder = out / f"facts-{split}"
    seed = 1 if split == "choose" else 2
    planted = facts.plant(Corpus(out / split), folder / "corpus", seed, sizes)
    retrain = retrainer(out / "base", learning_rate=2e-3)
    return planted, Problem.trained(folder, retrain, planted.training, planted.queries)


def fact_tracing(split: str, out: Path, python: Path | None, sizes: Sizes) -> dict[str, Any]:
    """A peer gets its best setting on these very facts. A power would change no rank."""
    planted, problem = planted_facts(split, out, sizes)
    ranks = {
        name: max(
            (facts.reciprocal_ranks(one, planted.tells_QR) for one in tried.values()), key=sum
        )
        for name, tried in problem.all_scores(python, list(PEERS)).items()
    }
    table: dict[str, dict[str, Any]] = {}
    for name, ranks_Q in ranks.items():
        table[name] = {"Mean reciprocal rank": ranks_Q.mean()}
        if name != _DEFAULT:
            leads_Q = ranks[_DEFAULT] - ranks_Q
            by_fact = np.bincount(planted.fact_Q, leads_Q)
            ends = ratio_interval(by_fact, np.bincount(planted.fact_Q)) or (0, 0)
            table[name]["Our lead"] = (leads_Q.mean(), *ends)
    return {"table": table}
