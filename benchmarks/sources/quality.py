"""LDS and fact tracing. Each peer's settings are the best of a grid on the tuning corpus."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from attribution.scorers.scores import Scope
from attribution.validation.lds import interval, lds, noise_ceiling, resampled_lds
from attribution.validation.validate import compare, method_scores
from benchmarks.sources import facts
from benchmarks.sources.methods import OURS, PEERS, Problem
from benchmarks.sources.settings import PRETRAINED, SEQUENCE_TOKENS, Setting, Sizes
from prism.data.corpus import Corpus
from prism.data.sequences import Sequences
from prism.uncertainty import ratio_interval
from training import convert, retrainer

_BASELINES = (*PEERS, "no context")


def _peer_scores(
    python: Path,
    tuning: Problem,
    judge: Callable[[np.ndarray], float],
    report: Problem,
    queries: int | None,
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """With the setting that was chosen for each."""
    scores, chosen = {}, {}
    for name in PEERS:
        tried = tuning.peer(python, name, {"queries": queries})
        chosen[name] = json.loads(max(tried, key=lambda setting: judge(tried[setting])))
        [scores[name]] = report.peer(python, name, {"setting": chosen[name]}).values()
    return scores, chosen


def datamodeling(
    pair: tuple[Setting, Setting], out: Path, python: Path | None, sizes: Sizes
) -> dict[str, Any]:
    tuning, report = (setting.at(sizes) for setting in pair)
    problem, measured = (
        Problem.of(report, out),
        (report.trial(out).subsets_HR, report.outcomes(out)),
    )
    scores = problem.ours(OURS)
    result: dict[str, Any] = {"ceiling": noise_ceiling(measured[1], report.subsets)}
    if python:
        subsets_HR, outcomes_NQ = tuning.trial(out).subsets_HR, tuning.outcomes(out)

        def judge(scores_QR: np.ndarray) -> float:
            return lds(scores_QR, subsets_HR, outcomes_NQ[:, : len(scores_QR)])

        peers, result["settings"] = _peer_scores(
            python, Problem.of(tuning, out), judge, problem, sizes.tuning_queries
        )
        scores |= peers
    return _table(scores, *measured) | result


def pretrained(
    model: str, text: list[Path], out: Path, python: Path | None, sizes: Sizes
) -> dict[str, Any]:
    """There is no tuning trial here, so each peer gets its best setting on the reported one."""
    report = PRETRAINED.at(sizes)
    convert(model, text, out / "pretrained", changes=sizes.converting)
    problem, subsets_HR = Problem.of(report, out), report.trial(out).subsets_HR
    measured, settings = (subsets_HR, report.outcomes(out)), {}
    scores = problem.ours(("profile", "influence", "no context"))
    for name in ("EK-FAC", "BM25") if python else ():
        tried = problem.peer(python or Path(), name, {"queries": None})
        settings[name] = max(tried, key=lambda setting: lds(tried[setting], *measured))
        scores[name] = tried[settings[name]]
    ceiling = noise_ceiling(measured[1], report.subsets)
    return _table(scores, *measured) | {"ceiling": ceiling, "settings": settings}


def _table(scores: dict[str, np.ndarray], *measured: np.ndarray) -> dict[str, Any]:
    subsets_HR, outcomes_NQ = measured
    baselines = tuple(name for name in _BASELINES if name in scores)
    shares = {}
    for name in ("profile", "influence") if "EK-FAC" in scores else ():
        ours, theirs = scores[name], scores["EK-FAC"]
        share = lds(ours, *measured) / lds(theirs, *measured)
        drawn = resampled_lds(ours, *measured) / resampled_lds(theirs, *measured)
        shares[name] = [share, *interval(share, drawn)]
    return {
        "methods": compare(scores, subsets_HR, outcomes_NQ, baselines),
        "share_of_ekfac": shares,
    }


def cost_of_the_bound(setting: Setting, out: Path) -> list[dict[str, Any]]:
    """A trial is so small that the bound hardly acts. Here it lies hidden in its whole corpus."""
    problem, trial = Problem.of(setting, out), setting.trial(out)
    corpus, queries = trial.training.corpus, problem.queries()
    everything = Sequences(corpus, [(0, corpus.token_count)], SEQUENCE_TOKENS)
    columns = everything.locate(trial.training.bounds(np.arange(setting.sequences))[0])[0]

    def score() -> np.ndarray:
        with tempfile.TemporaryDirectory() as folder:
            index, scopes = problem.index(everything, Path(folder)), (Scope(), Scope(np.inf))
            return np.stack(
                [method_scores(index, "influence", queries, s)[:, columns] for s in scopes]
            )

    scores = dict(zip(("bounded", "exhaustive"), problem.kept("hidden", score), strict=True))
    return compare(scores, trial.subsets_HR, setting.outcomes(out), ("exhaustive",))


def fact_tracing(out: Path, python: Path | None, sizes: Sizes) -> dict[str, Any]:
    def prepared(name: str, corpus: str, seed: int) -> tuple[facts.Planted, Problem]:
        planted = facts.plant(Corpus(out / corpus), out / name / "corpus", seed, sizes)
        retrain = retrainer(out / "base", learning_rate=2e-3)
        return planted, Problem.trained(out / name, retrain, planted.training, planted.queries)

    planted, problem = prepared("report-facts", "report", 2)
    scores, result = problem.ours(OURS), {}
    if python:
        tuning, tuning_problem = prepared("tune-facts", "unseen", 1)

        def judge(scores_QR: np.ndarray) -> float:
            return facts.reciprocal_ranks(scores_QR, tuning.tells_QR).mean()

        peers, result["settings"] = _peer_scores(python, tuning_problem, judge, problem, None)
        scores |= peers
    ranks = {name: facts.reciprocal_ranks(some, planted.tells_QR) for name, some in scores.items()}

    def over_facts(values_Q: np.ndarray) -> list[float] | None:
        return ratio_interval(np.bincount(planted.fact_Q, values_Q), np.bincount(planted.fact_Q))

    table = []
    for name, ranks_Q in ranks.items():
        row = {"name": name, "mrr": ranks_Q.mean(), "mrr_interval": over_facts(ranks_Q)}
        row |= {f"told {n}": ranks_Q[planted.repeats_Q == n].mean() for n in sizes.facts}
        for other in ("EK-FAC", "BM25") if python else ():
            row[f"over_{other}"] = (ranks_Q - ranks[other]).mean()
            row[f"over_{other}_interval"] = over_facts(ranks_Q - ranks[other])
        table.append(row)
    return {"methods": table} | result
