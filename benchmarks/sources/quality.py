"""LDS and fact tracing. Each peer's settings are the best of a grid on the tuning corpus."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from attribution.indexed_model import IndexedModel
from attribution.scorers.asking import asked_rows

from attribution.index.lists import DATA_FILE
from attribution.scorers.influence import Scope
from attribution.validation.lds import interval, lds, noise_ceiling, resampled_lds
from attribution.validation.validate import (
    compare,
    index_sequences,
    method_scores,
    no_context_scores,
)
from benchmarks.sources import facts
from benchmarks.sources.peer_jobs import PEERS, run_peer, write_job
from benchmarks.sources.settings import ROW_TOKENS, Setting
from prism.data.corpus import Corpus
from prism.data.sequences import Batch, Sequences
from prism.lm import LanguageModel
from prism.model import PrismForCausalLM, load_model, save_model
from prism.storage import folder_bytes, replacing
from prism.uncertainty import ratio_interval
from training import retrainer

# The target for our index, and more than it takes.
PEER_BYTES_PER_TOKEN = 40
_TUNING_QUERIES = 96
_EXACT_CODE_BYTES = 136
_BASELINES = ("EK-FAC", "Gradient index", "BM25", "no context")


@dataclass(frozen=True)
class Problem:
    """A model, the rows that it trained on, and queries. Scores are kept in `folder`."""

    folder: Path
    lm: LanguageModel
    training: Sequences
    queries: Batch

    @classmethod
    def trained(
        cls,
        folder: Path,
        train: Callable[[Sequences], PrismForCausalLM],
        training: Sequences,
        queries: Batch,
    ) -> "Problem":
        if not (folder / "trained").exists():
            folder.mkdir(exist_ok=True)
            with replacing(folder / "trained") as unfinished:
                save_model(train(training), unfinished)
        lm = LanguageModel(load_model(folder / "trained"), training.corpus.path / "tokenizer")
        return cls(folder, lm, training, queries)

    def peer(self, python: Path, name: str, request: dict[str, Any]) -> dict[str, np.ndarray]:
        write_job(self.folder / "job", self.lm.model, self.training, self.queries)
        request = request | {"bytes_per_token": PEER_BYTES_PER_TOKEN}
        return run_peer(python, name, self.folder / "job", request).scores

    def kept(self, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        path = self.folder / f"{name}.npy"
        if not path.exists():
            np.save(path, compute())
        return np.load(path)

    def ours(self, names: tuple[str, ...]) -> dict[str, np.ndarray]:
        return {name: self.kept(name, partial(self._score, name)) for name in names}

    def _score(self, name: str) -> np.ndarray:
        method, _, variant = name.partition(", ")
        asked = asked_rows(self.queries)
        with tempfile.TemporaryDirectory() as folder:
            code_bytes = _EXACT_CODE_BYTES if variant == "exact" else None
            indexed = index_sequences(self.lm, self.training, Path(folder, "whole"), code_bytes)
            if variant == "half kept":
                indexed = index_sequences(
                    self.lm, self.training, Path(folder, "half"), None, _half(indexed)
                )
            if method == "no context":
                return no_context_scores(indexed, asked)
            return method_scores(
                indexed, method, asked, Scope(np.inf if variant == "exact" else None)
            )


def _half(indexed: IndexedModel) -> int:
    """The budget that leaves half of the bytes which grow with the text."""
    segment = indexed.index.folder / "segment-0"
    growing = sum((segment / name).stat().st_size for name in (DATA_FILE, "stretches.npy"))
    return folder_bytes(indexed.index.folder) - growing // 2


OURS = (
    "influence",
    "influence, exact",
    "influence, half kept",
    "curvature",
    "similarity",
    "no context",
)


def _with_peers(
    python: Path,
    tuning: Problem,
    judge: Callable[[np.ndarray], float],
    report: Problem,
    queries: int | None,
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    scores, chosen = report.ours(OURS), {}
    for name in PEERS:
        tried = tuning.peer(python, name, {"queries": queries})
        chosen[name] = json.loads(max(tried, key=lambda setting: judge(tried[setting])))
        [scores[name]] = report.peer(python, name, {"setting": chosen[name]}).values()
    return scores, chosen


def problem_of(setting: Setting, out: Path) -> Problem:
    trial = setting.trial(out)
    queries = trial.queries.read(np.arange(setting.queries))
    return Problem.trained(
        out / setting.name, setting.retrainer(out).on_all, trial.training, queries
    )


def datamodeling(pair: tuple[Setting, Setting], out: Path, python: Path) -> dict[str, Any]:
    tuning, report = pair
    tuning_halves, tuning_outcomes = tuning.trial(out).subsets_HR, tuning.outcomes(out)

    def judge(scores_QR: np.ndarray) -> float:
        return lds(scores_QR, tuning_halves, tuning_outcomes[:, : len(scores_QR)])

    problems = problem_of(tuning, out), problem_of(report, out)
    scores, chosen = _with_peers(python, problems[0], judge, problems[1], _TUNING_QUERIES)
    measured = report.trial(out).subsets_HR, report.outcomes(out)
    ours, theirs = scores["influence"], scores["EK-FAC"]
    share = lds(ours, *measured) / lds(theirs, *measured)
    drawn = resampled_lds(ours, *measured) / resampled_lds(theirs, *measured)
    return {
        "methods": compare(scores, *measured, _BASELINES),
        "share_of_ekfac": [share, *interval(share, drawn)],
        "ceiling": noise_ceiling(measured[1], report.halves),
        "settings": chosen,
    }


def cost_of_the_bound(setting: Setting, out: Path) -> list[dict[str, Any]]:
    """A trial is so small that the bound hardly acts. Here its rows lie hidden in their corpus."""
    problem, trial = problem_of(setting, out), setting.trial(out)
    corpus, asked = trial.training.corpus, asked_rows(problem.queries)
    everything = Sequences(corpus, [(0, corpus.token_count)], ROW_TOKENS)
    columns = everything.locate(trial.training.bounds(np.arange(setting.rows))[0])[0]

    def score() -> np.ndarray:
        with tempfile.TemporaryDirectory() as folder:
            indexed = index_sequences(problem.lm, everything, Path(folder))
            scopes = (Scope(), Scope(np.inf))
            return np.stack(
                [method_scores(indexed, "influence", asked, s)[:, columns] for s in scopes]
            )

    scores = dict(zip(("bounded", "exhaustive"), problem.kept("hidden", score), strict=True))
    return compare(scores, trial.subsets_HR, setting.outcomes(out), ("exhaustive",))


def fact_tracing(out: Path, python: Path) -> dict[str, Any]:
    def prepared(name: str, corpus: str, seed: int) -> tuple[facts.Planted, Problem]:
        planted = facts.plant(Corpus(out / corpus), out / name / "corpus", seed)
        train = retrainer(out / "base", learning_rate=2e-3).on_all
        return planted, Problem.trained(out / name, train, planted.training, planted.queries)

    (tuning, first), (planted, second) = (
        prepared("tune-facts", "unseen", 1),
        prepared("report-facts", "report", 2),
    )

    def judge(scores_QR: np.ndarray) -> float:
        return facts.reciprocal_ranks(scores_QR, tuning.tells_QR).mean()

    scores, chosen = _with_peers(python, first, judge, second, None)
    ranks = {name: facts.reciprocal_ranks(some, planted.tells_QR) for name, some in scores.items()}

    def over_facts(values_Q: np.ndarray) -> list[float] | None:
        return ratio_interval(np.bincount(planted.fact_Q, values_Q), np.bincount(planted.fact_Q))

    rows = []
    for name, ranks_Q in ranks.items():
        row = {"name": name, "mrr": ranks_Q.mean(), "mrr_interval": over_facts(ranks_Q)}
        row |= {f"told {n}": ranks_Q[planted.repeats_Q == n].mean() for n in facts.FACTS_BY_REPEATS}
        for other in ("EK-FAC", "BM25"):
            row[f"over_{other}"] = (ranks_Q - ranks[other]).mean()
            row[f"over_{other}_interval"] = over_facts(ranks_Q - ranks[other])
        rows.append(row)
    return {"methods": rows, "settings": chosen}
