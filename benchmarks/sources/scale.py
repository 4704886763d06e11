"""Indexes of 1M and 10M tokens: their memory, their size, and what the bound on work loses."""

import json
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from attribution.indexed_model import IndexedModel
from attribution.scorers.asking import Asked, Prediction

from attribution import Attributor
from attribution.aggregate import PASSAGE_TOKENS
from attribution.index.geometry import floored_errors
from attribution.scorers.influence import WINDOW, NgramOverlap, Scope, influence, kernel, terms_of
from benchmarks.processes import measure
from benchmarks.sources.settings import ROW_TOKENS
from prism.data.corpus import Corpus, is_corpus
from prism.runtime import Runtime
from prism.states import log_probabilities, states_at
from prism.storage import folder_bytes
from training import prepare

SIZES = {"1M": 1_000_000, "10M": 10_000_000}
_TOP = 10
_RESCORED_PASSAGES = 40
_RECALL_QUERIES = 16
_VERBATIM_QUERIES, _VERBATIM_TOKENS = 100, 24


def corpus_of(out: Path, size: str) -> Corpus:
    unseen, path = Corpus(out / "unseen"), out / f"text-{size}"

    def documents() -> Iterator[dict[str, Any]]:
        for number in range(int(unseen.locate(np.array([SIZES[size]]))[0][0]) + 1):
            document = unseen.document(number)
            yield {"id": document.id, "text": document.text} | document.metadata

    if not is_corpus(path):
        prepare(documents(), path, tokenizer=str(unseen.path / "tokenizer"), holdout=0)
    return Corpus(path)


def indexed_run(out: Path, size: str, model: str = "base") -> Path:
    """A copy of the run with an index of this much text, built by the command."""
    run = out / f"{model}-{size}"
    if not (run / "cost.json").exists():
        ignored = shutil.ignore_patterns("checkpoints", "index")
        shutil.copytree(out / model, run, ignore=ignored, dirs_exist_ok=True)
        flags = [run, "--data", corpus_of(out, size).path]
        cost = measure([sys.executable, "-m", "prism_scripts.index", *flags])
        (run / "cost.json").write_text(json.dumps({"peak_bytes": cost.peak_bytes}))
    return run


def queries(out: Path, count: int, tokens: int = ROW_TOKENS) -> list[Asked]:
    """Evenly spaced rows of the second corpus, of which the last `tokens` are asked about."""
    corpus = Corpus(out / "second")
    starts = np.linspace(0, corpus.token_count - ROW_TOKENS - 1, count).astype(int)
    places = np.arange(ROW_TOKENS + 1)[-tokens:]
    return [Asked(corpus.tokens(start + np.arange(ROW_TOKENS + 1)), places) for start in starts]


def _best_passages(
    indexed: IndexedModel, prediction: Prediction, scope: Scope, top: int
) -> list[int]:
    """By their first positions."""
    totals = np.zeros(indexed.index.segments[0].corpus.token_count)
    for hits in influence(indexed, prediction, scope).hits:
        np.add.at(totals, hits.positions - hits.offsets % PASSAGE_TOKENS, hits.scores.astype(float))
    best = np.argpartition(-totals, top)[:top]
    return best[np.argsort(-totals[best])].tolist()


@torch.no_grad()
def _rescored(indexed: IndexedModel, prediction: Prediction, passages: list[int]) -> list[int]:
    """The best of these passages by the formula itself, on states that the model computes anew."""
    [segment], lm, weights = indexed.index.segments, indexed.lm, indexed.index.weights
    corpus, terms = segment.corpus, terms_of(prediction, indexed.index)
    positions = np.unique(np.add.outer(passages, np.arange(PASSAGE_TOKENS)))
    positions = positions[positions < corpus.token_count]
    offsets, tokens = corpus.locate(positions)[1], corpus.tokens(positions)
    states_ND = states_at(
        lm.model.states, segment.part.sequences, positions, 32, Runtime(lm.model.device)
    )
    errors = floored_errors(
        log_probabilities(states_ND, lm.output_VD, torch.from_numpy(tokens)).exp()
    )
    entry, term = np.nonzero(tokens[:, None] == terms.tokens)
    columns, wording = (
        terms.columns[term],
        NgramOverlap(prediction.asked, weights.rarity_V, lm.corpus_tokenizer.separator),
    )
    windows = corpus.tokens_before(positions, offsets, WINDOW)[entry]
    directions = indexed.index.whitening.directions(states_ND).numpy()[entry]
    bracket = kernel(
        weights.output_V[tokens[entry]],
        terms.errors[term],
        weights.reach_V[tokens[entry]],
        (directions * prediction.directions_TE[columns]).sum(1),
        wording.overlaps(columns, windows),
        weights.input_V[windows[:, -1]] * (windows[:, -1] == wording.windows_TW[columns, -1]),
    )
    totals: Counter[int] = Counter()
    starts = (positions - offsets % PASSAGE_TOKENS)[entry].tolist()
    for start, score in zip(
        starts, terms.errors[term] * errors.numpy()[entry] * bracket, strict=True
    ):
        totals[start] += score
    return sorted(passages, key=lambda start: -totals[start])[:_TOP]


def recall(indexed: IndexedModel, asked: list[Asked]) -> dict[str, float]:
    """Of the ten best passages. Exact scoring reads every entry, then rescores the best forty."""
    found = []
    for read in indexed.states(asked):
        prediction = indexed.predict(*read)
        bounded = set(_best_passages(indexed, prediction, Scope(), _TOP))
        whole = _best_passages(indexed, prediction, Scope(np.inf), _RESCORED_PASSAGES)
        exact = _rescored(indexed, prediction, whole)
        found.append([len(bounded & set(best)) / _TOP for best in (whole[:_TOP], exact)])
    return dict(zip(("of_exhaustive", "of_exact"), np.mean(found, 0).tolist(), strict=True))


def verbatim_recall(indexed: IndexedModel) -> float:
    """How often a stretch of the indexed text is flagged at its own place."""
    corpus, found = indexed.index.segments[0].corpus, []
    for start in np.linspace(0, corpus.token_count - 99, _VERBATIM_QUERIES).astype(int).tolist():
        tokens = np.append(
            corpus.tokenizer.separator, corpus.tokens(start + np.arange(_VERBATIM_TOKENS))
        )
        if corpus.tokenizer.separator not in tokens[1:]:
            [read] = indexed.states([Asked(tokens, np.arange(2, len(tokens)))])
            matches = influence(indexed, indexed.predict(*read), Scope()).matches
            found.append(any(match.position == start for match in matches))
    return float(np.mean(found))


def at_scale(out: Path) -> dict[str, Any]:
    results = {}
    for size in SIZES:
        run = indexed_run(out, size)
        indexed = Attributor.open(run)._indexed
        results[size] = json.loads((run / "cost.json").read_text()) | {
            "bytes_per_token": folder_bytes(run / "index") / corpus_of(out, size).token_count,
            "recall": recall(indexed, queries(out, _RECALL_QUERIES)),
            "recall_for_one_token": recall(indexed, queries(out, _RECALL_QUERIES, 1)),
            "verbatim_found": verbatim_recall(indexed),
        }
    return results
