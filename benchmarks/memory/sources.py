"""Whether the ledger's nats predict retraining, sum to the gain, and tell what was taught.

Shape suffixes: Q queries, R records, H random halves of the records.
"""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from attribution import Attribution, Attributor
from attribution.validation.lds import POWERS, chosen_apart, interval, lds, powered, resampled_lds
from benchmarks import lora
from benchmarks.baselines import peers_job, run_peer
from benchmarks.data import Record
from benchmarks.memory.tasks import authors
from benchmarks.publish import Table
from benchmarks.workspace import kept, kept_array
from prism.compute.runtime import Runtime
from prism.data.sequences import PositionSet
from prism.run import Run
from training import replayer, train

# LoRA's best on facts in the learning benchmark, for SmolLM2. On pythia-14m, rank 64 learns more.
RANK, RATE, EPOCHS = 16, 1e-3, 4


def _attributed(run: Path, queries: list[Record], ids: list[str]) -> dict[str, Any]:
    """Every record's score for each query; and on a memory, what else the results say."""
    asked = Attributor.open(run).attribute_many(queries, by="document", top=len(ids))
    results: list[Attribution] = list(asked)
    scores = [{one.id: one.score for one in found.sources + found.opposing} for found in results]
    return {
        "scores": [[own.get(name, 0.0) for name in ids] for own in scores],
        "gains": [found.gain for found in results],
        "losses": [-sum(math.log(one.probability) for one in found.tokens) for found in results],
        "unexplained": [found.unexplained for found in results],
        "blamed": [found.blamed for found in results],
    }


def _queries(data: Path, split: str, size: int) -> tuple[list[Record], list[Record], list[Record]]:
    """The records; a quarter of them, reworded; and as many about other authors."""
    records = authors(data, split)
    reworded = authors(data, split, reworded=True)[:size:4]
    return records[:size], reworded, records[::-1][:size:4]


def accounts(data: Path, split: str, size: int, run: Path, folder: Path) -> dict[str, float]:
    """Of a memory that has the first `size` of TOFU's records."""
    _, reworded, unseen = _queries(data, split, size)
    ids = [one.id for one in Run(run).corpus()]
    found = kept(folder / "ledger.json", lambda: _attributed(run, reworded + unseen, ids))
    scores_QR = np.array(found["scores"])
    is_taught = np.arange(len(scores_QR)) < len(reworded)
    own = [ids.index(one["id"]) for one in reworded]
    blamed = found["blamed"]
    gains = np.array(found["gains"])
    return {
        "Gain left unexplained": np.abs(found["unexplained"]).sum() / np.abs(gains).sum(),
        "Taught or not, by the best source": roc_auc_score(is_taught, scores_QR.max(1)),
        "By the gain's share of the base's loss": roc_auc_score(
            is_taught, gains / (gains + found["losses"])
        ),
        "Own record first": np.mean(scores_QR[is_taught].argmax(1) == own),
        "Own record blamed": np.mean(
            [ids[n] in some for n, some in zip(own, blamed, strict=False)]
        ),
        "Untaught that blame one": np.mean(list(map(bool, blamed[len(reworded) :]))),
    }


def datamodeling(
    name: str, data: Path, split: str, size: int, halves: int, folder: Path, python: Path | None
) -> Table:
    """A method is judged by retraining its own model, at a power chosen on other queries."""
    records, reworded, unseen = _queries(data, split, size)
    queries = reworded + unseen
    ids = [one["id"] for one in records]
    run = folder / "memory"
    train(name, records, run, memory=True)
    subsets_HR = np.random.default_rng(0).permuted(
        np.tile(np.arange(size) % 2 == 0, (halves, 1)), axis=1
    )
    examples, asked = lora.examples(records, name), lora.examples(queries, name)
    corpus = Run(run).corpus()
    runtime = Runtime.start("auto", all_ranks=False)

    def with_memory(number: int) -> np.ndarray:
        spans = [corpus.document_span(one) for one in np.flatnonzero(~subsets_HR[number]).tolist()]
        return -lora.losses(replayer(run)(PositionSet.of(*np.array(spans).T), runtime), asked)

    def with_lora(number: int) -> np.ndarray:
        half = [examples[one] for one in np.flatnonzero(subsets_HR[number])]
        return -lora.losses(lora.fit(lora.with_adapter(name, RANK), half, RATE, EPOCHS), asked)

    def retrained(kind: str, work: Callable[[int], np.ndarray]) -> np.ndarray:
        return np.stack(
            [kept_array(folder / kind / f"{n}.npy", partial(work, n)) for n in range(halves)]
        )

    outcomes = {"with-memory": retrained("with-memory", with_memory)}
    outcomes["with-lora"] = retrained("with-lora", with_lora)
    if not (folder / "converted/index").exists():
        adapted = lora.fit(lora.with_adapter(name, RANK), examples, RATE, EPOCHS)
        lora.as_run(lora.merged(adapted), name, records, EPOCHS, folder / "converted")

    def ours(label: str, run: Path) -> list[np.ndarray]:
        found = kept(folder / f"{label}.json", lambda: _attributed(run, queries, ids))
        return [np.array(found["scores"])]

    def on_lora(method: str) -> list[np.ndarray]:
        attributor = Attributor.open(folder / "converted")
        return [attributor.score_matrix(queries, method=method)]

    rows = {
        "**The ledger**, on the memory": (ours("ledger", run), "with-memory"),
        "`change`, on LoRA": (on_lora("change"), "with-lora"),
        "`profile`, on LoRA": (on_lora("profile"), "with-lora"),
    }
    if python:
        job = peers_job(folder / "converted", queries, folder / "peers")
        bm25 = list(run_peer(python, "BM25", job, {}).scores.values())
        ekfac = list(run_peer(python, "EK-FAC", job, {"attention": "eager"}).scores.values())
        rows["EK-FAC, on LoRA"] = ekfac, "with-lora"
        rows["BM25, on LoRA"] = bm25, "with-lora"
        rows["BM25, on the memory"] = bm25, "with-memory"
    table: dict[str, dict[str, Any]] = {label: {} for label in rows}
    parts = {"Reworded": slice(len(reworded)), "Unseen": slice(len(reworded), None)}
    for label, (settings, kind) in rows.items():
        for heading, part in parts.items():
            measured = subsets_HR, outcomes[kind][:, part]
            plain = [one[part] for one in settings]
            best_QR, _ = chosen_apart([powered(one, p) for one in plain for p in POWERS], *measured)
            value = lds(best_QR, *measured)
            table[label][heading] = lds(chosen_apart(plain, *measured)[0], *measured)
            table[label][f"{heading}, at its best power"] = (
                value,
                *interval(value, resampled_lds(best_QR, *measured)),
            )
    return table
