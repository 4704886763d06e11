"""kronfluence's EK-FAC. It stores factors only, so each query reads all the training text again."""

import logging
from typing import Any

import torch
from kronfluence import Analyzer, FactorArguments, ScoreArguments, Task, prepare_model
from torch import Tensor
from torch.utils.data import TensorDataset

from benchmarks.peers.job import NO_LABEL, WIDEST, Job, folder_bytes, summed_loss

LAYERS = {"all": ("",), "blocks": ("layers.",), "mlp": ("mlp.",), "mlp+output": ("mlp.", "lm_head")}
_FITTING_SEQUENCES = 1024
_BATCH_SEQUENCES = 16


def _lengths(labels: Tensor) -> Tensor:
    return ((labels != NO_LABEL) * torch.arange(1, labels.shape[1] + 1)).amax(1)


def _unpadded(batch: Any) -> tuple[Tensor, Tensor]:
    longest = int(_lengths(batch[1]).max())
    return batch[0][:, :longest], batch[1][:, :longest]


class NextToken(Task):
    def __init__(self, layers: list[str]) -> None:
        self._layers = layers

    def compute_train_loss(self, batch: Any, model: Any, sample: bool = False) -> Tensor:
        return summed_loss(model, *_unpadded(batch), sample)

    def compute_measurement(self, batch: Any, model: Any) -> Tensor:
        return summed_loss(model, *_unpadded(batch))

    def get_influence_tracked_modules(self) -> list[str]:
        return self._layers

    def get_attention_mask(self, batch: Any) -> Tensor:
        labels = _unpadded(batch)[1]
        return torch.arange(1, labels.shape[1]) < _lengths(labels)[:, None]


def _chosen(names: Any, layers: str) -> list[str]:
    return [name for name in names if any(part in name for part in LAYERS[layers])]


def main() -> None:
    job = Job()
    request = job.request
    model = job.model()
    setting = request.get("setting", {"layers": "all"})
    linear = [
        name
        for name, part in model.named_modules()
        if isinstance(part, torch.nn.Linear) and part.out_features <= WIDEST
    ]
    task = NextToken(_chosen(linear, setting["layers"]))
    analyzer = Analyzer(
        "ekfac",
        prepare_model(model, task),
        task,
        cpu=True,
        log_level=logging.ERROR,
        disable_tqdm=True,
        output_dir=str(job.folder),
    )
    tokens, labels = job.part("training")
    # Sequences of like length share a batch. The factors are fitted on a fair draw.
    order = _lengths(labels).argsort(stable=True)
    drawn = torch.randperm(len(order), generator=torch.Generator().manual_seed(0))
    fitted = order[drawn[:_FITTING_SEQUENCES].sort().values]
    training, fitting = (TensorDataset(tokens[rows], labels[rows]) for rows in (order, fitted))

    def fit() -> str:
        name = setting["layers"]
        arguments = FactorArguments(
            use_empirical_fisher=False,
            covariance_max_examples=_FITTING_SEQUENCES,
            lambda_max_examples=_FITTING_SEQUENCES,
        )
        analyzer.fit_all_factors(name, fitting, _BATCH_SEQUENCES, factor_args=arguments)
        return name

    def score(factors: str, queries: int | None, **arguments: Any) -> dict[str, Tensor]:
        scored = TensorDataset(*job.part("query", queries))
        # All the queries' gradients are held, so that the training sequences are read once.
        batches = -(-len(scored) // _BATCH_SEQUENCES)
        most = 4 if model.config.vocab_size <= WIDEST else 2
        return analyzer.compute_pairwise_scores(
            "scores",
            factors,
            scored,
            training,
            _BATCH_SEQUENCES,
            (most if len(scored) > _BATCH_SEQUENCES else 1) * _BATCH_SEQUENCES,
            score_args=ScoreArguments(query_gradient_accumulation_steps=batches, **arguments),
            overwrite_output_dir=True,
        ) or analyzer.load_pairwise_scores("scores")

    if "setting" not in request:
        factors = fit()
        for damping in (None, 0.003, 0.03, 0.3):
            parts = score(factors, None, damping_factor=damping, compute_per_module_scores=True)
            for layers in LAYERS:
                total = torch.stack([parts[name] for name in _chosen(parts, layers)]).sum(0)
                job.keep({"layers": layers, "damping": damping}, total[:, order.argsort()])
    else:
        with job.timing("build_seconds"):
            factors = fit()
        job.facts["bytes"] = folder_bytes(analyzer.factors_output_dir(factors))
        for queries in request["timed"]:
            with job.timing(f"seconds_for_{queries}"):
                score(factors, queries, damping_factor=setting["damping"])
    job.finish()


if __name__ == "__main__":
    main()
