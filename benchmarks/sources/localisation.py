"""The paper's claim that prototypes localise curvature, against banks that were never trained."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import torch
from torch import Tensor

from attribution.index.search import Index
from attribution.scorers.curvature import co_usage
from attribution.validation.validate import compare
from benchmarks.scale.recall import recall
from benchmarks.sources.methods import Problem
from benchmarks.sources.scale import indexed_run, queries
from benchmarks.sources.settings import DENSE_TWIN, SECOND_TUNING, Sizes
from prism.data.corpus import Corpus
from prism.data.sequences import Sequences
from prism.head.bank import Bank
from prism.lm import load
from prism.model import PrismForCausalLM
from prism.model_folder import save_model
from prism.readout import Readout
from prism.run import Run
from prism.runtime import Runtime
from prism.states import pass_over, spread_sequences

_DAMPING = 0.1


def _states(model: PrismForCausalLM, corpus: Corpus, tokens: int) -> Tensor:
    sequences = Sequences(corpus, [corpus.train_span], model.config.max_position_embeddings)
    numbers = spread_sequences(sequences, tokens)
    parts = pass_over(model.states, sequences, numbers, Runtime(model.device))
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


def gauss_newton(bank: Bank, states_TD: Tensor, readout: Readout) -> dict[str, float]:
    """The matrix over prototypes is the sum of `a aᵀ ⊗ Wᵀ (diag p − p pᵀ) W`: a trace per block."""
    traces, squares_V = [], readout.rows().square().sum(-1)
    for _, logits_TV in readout.in_chunks(states_TD):
        probabilities_TV = logits_TV.softmax(-1)
        means_TD = readout.backward(probabilities_TV) - readout.mean_row_D
        traces.append(probabilities_TV @ squares_V - means_TD.square().sum(-1))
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
def localisation(out: Path, sizes: Sizes) -> dict[str, Any]:
    """Banks are drawn on the pretraining text, and measured on text that no model has seen."""
    ours, dense = load(out / "base").model, load(out / "dense").model
    trained, states = ours.frozen_bank(), partial(_states, tokens=sizes.curvature_tokens)
    seen, unseen = Corpus(out / "pretraining"), Corpus(out / "unseen")
    drawn = _plain_bank(states(ours, seen), trained, 0)
    means = _plain_bank(states(dense, seen), trained, 8)
    states_TD = states(ours, unseen)
    matrices = {
        "trained bank": gauss_newton(trained, states_TD, ours.readout()),
        "random bank": gauss_newton(drawn, states_TD, ours.readout()),
        "dense twin, k-means": gauss_newton(means, states(dense, unseen), dense.readout()),
    }
    measured = {}
    for name, setting in (
        ("trained bank", SECOND_TUNING.at(sizes)),
        ("dense twin, k-means", DENSE_TWIN.at(sizes)),
    ):
        problem = Problem.of(setting, out)
        if setting.start == "dense":
            problem.lm.model.set_bank(means)
        scores = problem.ours(("influence", "curvature", "no context"))
        subsets_HR = setting.trial(out).subsets_HR
        measured[name] = compare(scores, subsets_HR, setting.outcomes(out), ("no context",))
    if not (out / "kmeans").exists():
        shutil.copytree(out / "dense", out / "kmeans", ignore=shutil.ignore_patterns("checkpoints"))
        dense.set_bank(means)
        save_model(dense, out / "kmeans/model")
    index = Index.open(Run(indexed_run(out, sizes.smaller_index, sizes, "kmeans")))
    return {
        "matrices": matrices,
        "lds": measured,
        "dense_twin_recall": recall(index, queries(out, index.readout, sizes.recall_queries)),
    }
