"""`validate`: how well scores predict what retraining does, on the user's own model and text."""

import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from attribution.index.build import passing_index
from attribution.index.changes import compared_text
from attribution.index.coverage import Part
from attribution.index.probes import ByPrototype
from attribution.index.search import Index, check_tokenizer
from attribution.scorers import Scorer, check_method
from attribution.scorers.influence import probes_of
from attribution.scorers.scores import Scope
from attribution.validation.lds import (
    POWERS,
    Retrain,
    Trial,
    chosen_apart,
    draw_trial,
    interval,
    lds,
    noise_ceiling,
    outcome,
    powered,
    resampled_lds,
    sequence_log_likelihoods,
    unseen_positions,
)
from prism.compute.runtime import Runtime
from prism.data.corpus import Corpus
from prism.data.sequences import PositionSet, Sequences
from prism.errors import PrismError, arg
from prism.inference.lm import LanguageModel, load
from prism.inference.query import Query
from prism.inference.reading import read
from prism.run import Exposure, Run
from prism.terminal import duration_text, log, progress

BASELINES = ("bm25", "no_context")
_LEAST = {"rows": 8, "queries": 4, "halves": 8, "row_tokens": 4, "seed": 0}
_SEQUENCE_TOKENS = 64
_TIMED_SEQUENCES = 16
# BM25's usual k1.
_SATURATION = 1.2


def validate(
    run: str | os.PathLike[str],
    retrain: Retrain,
    *,
    data: Corpus | str | os.PathLike[str] | None = None,
    methods: tuple[str, ...] | list[str] = ("profile",),
    rows: int = 512,
    queries: int = 128,
    halves: int = 48,
    row_tokens: int | None = None,
    seed: int = 0,
    dry_run: bool = False,
    all_ranks: bool = False,
) -> dict[str, Any]:
    """Measure the linear datamodeling score, beside BM25 and `influence` without its context.

    `retrain` comes from `training.retrainer`. Sequences are drawn from `data`, a prepared corpus,
    or else from the run's own. `dry_run` only gives the cost. The run is not changed.
    With `all_ranks`, the processes of a launcher share the work, and each must make this call.
    """
    home = Run(run)
    manifest = home.finished_manifest()
    runtime = Runtime.start(home.precision(), all_ranks)
    lm = load(run, device="cpu")
    lm.model.frozen_bank()
    row_tokens = min(_SEQUENCE_TOKENS, lm.context) if row_tokens is None else row_tokens
    sizes = dict(zip(_LEAST, (rows, queries, halves, row_tokens, seed), strict=True))
    for name, least in _LEAST.items():
        if sizes[name] < least:
            raise PrismError(f"{arg(name)} is {sizes[name]}. Give {least} or more.")
    for method in methods:
        check_method(method)
        if method in ("change", "ledger"):
            raise PrismError(
                f"a trial is on plain text with no base, which {method} does not score. Prove one "
                f"of its results instead, with {arg('prompt')}."
            )
    if row_tokens > lm.context:
        raise PrismError(
            f"{arg('row_tokens')} is {row_tokens}, and the model reads {lm.context}. Lower it."
        )
    corpus = home.corpus(data)
    check_tokenizer(corpus, lm)
    positions = PositionSet.of([0], [corpus.token_count])
    if not retrain.from_scratch:
        positions = unseen_positions(corpus, home.exposures())
    trial = draw_trial(corpus, positions, **sizes)
    retrainings = halves + max(4, halves // 8)
    is_pretrained = manifest["config"]["model"]["architecture"] == "pretrained"
    result: dict[str, Any] = {"validated": _what_is_validated(retrain, sizes, is_pretrained)}
    if compared_text(home):
        result["validated"] += " Nor is it of change, this run's default method."
    result |= sizes | runtime.leader(lambda: _cost(trial, retrain, retrainings, runtime))
    log.info(
        f"This takes {result['retrainings']} retrainings, on {result['training_tokens']:,} tokens "
        f"in all: about {duration_text(result['estimated_seconds'])} on this machine."
    )
    if dry_run:
        return result
    return result | _measure(lm, trial, retrain, retrainings, list(methods), runtime)


def _what_is_validated(retrain: Retrain, sizes: dict[str, int], is_pretrained: bool) -> str:
    sequences = f"{sizes['rows']:,} sequences of {sizes['row_tokens']} tokens"
    if retrain.from_scratch:
        return (
            f"Attribution for a new model of this shape, trained from scratch on {sequences}. It "
            f"is not a measurement of this run's own training."
        )
    unseen = "is not known to have seen" if is_pretrained else "has not seen"
    return (
        f"Attribution of fine-tuning this model on {sequences} that it {unseen}. It is not a "
        "measurement of attribution to its pretraining text."
    )


def _cost(trial: Trial, retrain: Retrain, retrainings: int, runtime: Runtime) -> dict[str, Any]:
    """From a short retraining, after one that warms up.

    A query costs a third of a training sequence.
    """
    sequences = trial.training
    numbers = np.arange(min(_TIMED_SEQUENCES, len(sequences)))
    for _ in range(2):
        started = time.perf_counter()
        retrain(sequences, numbers, 0, runtime.alone())
    seconds = (time.perf_counter() - started) / len(numbers) / retrain.passes
    trained = retrain.passes * (retrainings * (len(sequences) // 2) + len(sequences))
    work = trained + retrainings * len(trial.queries) / 3
    return {
        "retrainings": retrainings + 1,
        "training_tokens": trained * sequences.context,
        "estimated_seconds": seconds * work / runtime.count,
    }


def _measure(
    lm: LanguageModel,
    trial: Trial,
    retrain: Retrain,
    retrainings: int,
    methods: list[str],
    runtime: Runtime,
) -> dict[str, Any]:
    training = trial.training
    alone = runtime.alone()

    def scores_and_losses() -> tuple[dict[str, np.ndarray], list[float]]:
        trained = LanguageModel(retrain.on_all(training, alone), lm.folder)
        queries = sequence_queries(trained, trial.queries)
        part = Part.of(training, trained=True)
        once = np.ones(len(training), int)
        job = Exposure("trial", training, once, loss_on_prompts=retrain.loss == "all")
        with tempfile.TemporaryDirectory() as folder:
            index = passing_index(trained, part, Path(folder), alone, exposures=(job,))
            scores = {name: method_scores(index, name, queries, Scope()) for name in methods}
            stored = list(training.read(np.arange(len(training))).targets)
            scores["bm25"] = bm25_scores(stored, [query.targets for query in queries])
            scores["no_context"] = no_context_scores(index, queries)
        models = (retrain.start, trained.model)
        sums = (sequence_log_likelihoods(model, trial.queries, alone) for model in models)
        return scores, [float(-some.mean() / trial.queries.context) for some in sums]

    def outcomes(numbers: Sequence[int]) -> list[np.ndarray]:
        found = []
        with progress("Retraining", len(numbers)) as report:
            for number in numbers:
                found.append(outcome(trial, retrain, number, alone))
                report(len(found), f"{len(found)} of {len(numbers)}")
        return found

    scores, (before, after) = runtime.leader(scores_and_losses)
    outcomes_NQ = np.stack(runtime.map(outcomes, range(retrainings)))
    # BM25's scale is arbitrary, so it is judged at its best power. Ours is judged as users get it.
    sharpened = [powered(scores["bm25"], power) for power in POWERS]
    scores["bm25"], _ = chosen_apart(sharpened, trial.subsets_HR, outcomes_NQ)
    return {
        "methods": compare(scores, trial.subsets_HR, outcomes_NQ, BASELINES),
        "ceiling": noise_ceiling(outcomes_NQ, len(trial.subsets_HR)),
        "query_loss_before": before,
        "query_loss_after": after,
    }


def sequence_queries(lm: LanguageModel, sequences: Sequences) -> list[Query]:
    """Each is about all the tokens that its sequence predicts."""
    batch = sequences.read(np.arange(len(sequences)))
    readout = lm.model.readout()
    return [
        Query.of_tokens(readout, inputs[:1].tolist(), targets[counted].tolist())
        for inputs, targets, counted in zip(batch.inputs, batch.targets, batch.counted, strict=True)
    ]


def compare(
    scores: dict[str, np.ndarray],
    subsets_HR: np.ndarray,
    outcomes_NQ: np.ndarray,
    baselines: tuple[str, ...],
) -> list[dict[str, Any]]:
    """Each method's LDS, and its lead over each baseline, with paired 95% intervals."""
    values = {name: lds(some, subsets_HR, outcomes_NQ) for name, some in scores.items()}
    drawn = {name: resampled_lds(some, subsets_HR, outcomes_NQ) for name, some in scores.items()}
    table = []
    for name, value in values.items():
        row = {"name": name, "lds": value, "lds_interval": interval(value, drawn[name])}
        for other in () if name in baselines else baselines:
            row[f"over_{other}"] = lead = value - values[other]
            row[f"over_{other}_interval"] = interval(lead, drawn[name] - drawn[other])
        table.append(row)
    return table


def method_scores(index: Index, name: str, queries: list[Query], scope: Scope) -> np.ndarray:
    """Each query's summed score for each training sequence."""
    sequences = index.segments[0].part.sequences
    found = (scores for _, scores in Scorer(name, index)(queries, scope))
    return np.stack(
        [np.bincount(sequences.locate(s.positions)[0], s.values, len(sequences)) for s in found]
    )


def no_context_scores(index: Index, queries: list[Query]) -> np.ndarray:
    """The first term of `influence` with every context alike, and with no bound on its work."""
    size = len(index.sizes_K)
    sequences = index.segments[0].part.sequences
    no_directions_KE = np.zeros((size, 1), np.float32)
    errors_VR = sparse.csr_array((len(index.readout), len(sequences)))
    for entries in index.search(ByPrototype(np.arange(size), np.inf), no_directions_KE):
        cells = entries.tokens, sequences.locate(entries.positions)[0]
        errors_VR += sparse.csr_array((entries.errors, cells), shape=errors_VR.shape)
    found = (probes_of(index, one, Scope()) for one in read(index.lm.model, index.bank, queries))
    output_V = index.weights.output_V
    return np.stack(
        [(errors * output_V[one.tokens]) @ errors_VR[one.tokens] for one, errors in found]
    )


def bm25_scores(training: list[np.ndarray], queries: list[np.ndarray]) -> np.ndarray:
    """Over tokens and pairs of tokens, its best unit in our benchmark.

    Sequences are of one length.
    """
    texts = [
        np.concatenate([sequence, (sequence[:-1] + 1 << 32) + sequence[1:]])
        for sequence in (*training, *queries)
    ]
    owners = np.repeat(np.arange(len(texts)), list(map(len, texts)))
    terms = np.unique(np.concatenate(texts), return_inverse=True)[1]
    counts = sparse.csr_array((np.ones(len(terms)), (owners, terms)))
    stored, asked = counts[: len(training)], counts[len(training) :]
    having = np.bincount(stored.indices, minlength=counts.shape[1])
    rarity = np.log1p((len(training) - having + 0.5) / (having + 0.5))
    stored.data = rarity[stored.indices] * stored.data / (stored.data + _SATURATION)
    return (asked @ stored.T).toarray()
