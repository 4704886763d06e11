"""The paper's claim that prototypes localise curvature, against banks that were never trained."""

import shutil
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import torch
from torch import Tensor

from attribution import Attributor
from attribution.scorers.curvature import co_usage
from attribution.validation.validate import compare
from benchmarks.sources.quality import problem_of
from benchmarks.sources.scale import indexed_run, queries, recall
from benchmarks.sources.settings import DENSE_TWIN, SECOND_TUNING
from prism.data.corpus import Corpus
from prism.data.sequences import Sequences
from prism.head.bank import Bank
from prism.lm import load
from prism.model import PrismForCausalLM, save_model
from prism.runtime import Runtime
from prism.states import pass_over, spread_sequences

_TOKENS = 131_072
_DAMPING = 0.1


def _states(model: PrismForCausalLM, corpus: Corpus) -> Tensor:
    rows = Sequences(corpus, [corpus.train_span], model.config.max_position_embeddings)
    parts = pass_over(
        model.states, rows, spread_sequences(rows, _TOKENS), 32, Runtime(model.device)
    )
    return torch.cat([part.states_TD for part in parts])


def _plain_bank(states_TD: Tensor, like: Bank, rounds: int) -> Bank:
    """Centred states, drawn at random and then moved by this many rounds of k-means."""
    (size, width), centre_D = like.prototypes_KD.shape, states_TD.mean(0)
    centred_TD = states_TD - centre_D
    prototypes_KD = centred_TD[np.random.default_rng(0).choice(len(states_TD), size, replace=False)]
    if rounds:
        means = faiss.Kmeans(width, size, niter=rounds, min_points_per_centroid=1)
        means.train(centred_TD.numpy(), init_centroids=prototypes_KD.numpy())
        prototypes_KD = torch.from_numpy(means.centroids)
    return Bank(prototypes_KD, centre_D, like.active, metric_DD=torch.eye(width))


def gauss_newton(bank: Bank, states_TD: Tensor, output_VD: Tensor) -> dict[str, float]:
    """The matrix over prototypes is the sum of `a aᵀ ⊗ Wᵀ (diag p − p pᵀ) W`: a trace per block."""
    traces, squares_V = [], output_VD.square().sum(-1)
    for part in states_TD.split(512):
        probabilities = (part @ output_VD.T).softmax(-1)
        traces.append(probabilities @ squares_V - (probabilities @ output_VD).square().sum(-1))
    mixture = bank.mixture(states_TD)
    weights_Tk = mixture.weights * torch.cat(traces).clamp(min=0).sqrt()[:, None]
    matrix = co_usage(mixture.ids, weights_Tk, len(bank.prototypes_KD))
    used = matrix.diagonal() > 0
    matrix = matrix[used][:, used]
    values = torch.linalg.eigvalsh(matrix).clamp(min=0)
    shift = _DAMPING * values.mean()
    return {
        "used": float(used.float().mean()),
        "nonzero": float((matrix > 0).float().mean()),
        "on_diagonal": float(matrix.diagonal().square().sum() / matrix.square().sum()),
        "damped_condition": float((values[-1] + shift) / (values[0] + shift)),
    }


@torch.no_grad()
def localisation(out: Path) -> dict[str, Any]:
    """Banks are drawn on the pretraining text, and measured on text that no model has seen."""
    ours, dense = load(out / "base"), load(out / "dense")
    trained = ours.bank()
    seen, unseen = Corpus(out / "pretraining"), Corpus(out / "unseen")
    means = _plain_bank(_states(dense.model, seen), trained, 8)
    states_TD = _states(ours.model, unseen)
    matrices = {
        "trained bank": gauss_newton(trained, states_TD, ours.output_VD),
        "random bank": gauss_newton(
            _plain_bank(_states(ours.model, seen), trained, 0), states_TD, ours.output_VD
        ),
        "dense twin, k-means": gauss_newton(means, _states(dense.model, unseen), dense.output_VD),
    }
    measured = {}
    for name, setting in (("trained bank", SECOND_TUNING), ("dense twin, k-means", DENSE_TWIN)):
        problem = problem_of(setting, out)
        if setting is DENSE_TWIN:
            problem.lm.model.set_bank(means)
        scores = problem.ours(("influence", "curvature", "no context"))
        subsets_HR = setting.trial(out).subsets_HR
        measured[name] = compare(scores, subsets_HR, setting.outcomes(out), ("no context",))
    if not (out / "kmeans").exists():
        shutil.copytree(out / "dense", out / "kmeans", ignore=shutil.ignore_patterns("checkpoints"))
        dense.model.set_bank(means)
        save_model(dense.model, out / "kmeans/model")
    indexed = Attributor.open(indexed_run(out, "1M", "kmeans"))._indexed
    return {
        "matrices": matrices,
        "lds": measured,
        "dense_twin_recall": recall(indexed, queries(out, 16)),
    }
