"""bergson's index of each sequence's projected gradient, at the bytes that our index takes."""

import math
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from bergson import Attributor, CollectorComputer, GradientCollector, GradientProcessor, IndexConfig
from bergson.config import InversionConfig
from bergson.hessians.autocorrelation import AutocorrelationCollector
from datasets import Dataset

from benchmarks.peers.job import NO_LABEL, Job, summed_loss

LAYERS = {"all": "", "mlp": "mlp.", "output": "lm_head"}
# It keeps fp32 beside an fp32 model. It is charged for fp16, which would serve as well.
_BYTES_PER_NUMBER = 2
_BATCH_SEQUENCES = 32
_FITTING_SEQUENCES = 4096


def build(job: Job, model: Any, layers: str, with_curvature: bool) -> tuple[Path, Path]:
    tokens, labels = job.part("training")
    names = {
        name
        for name, part in model.named_modules()
        if isinstance(part, torch.nn.Linear) and LAYERS[layers] in name
    }
    sequence_bytes = (
        job.request["bytes_per_token"] * float((labels != NO_LABEL).sum()) / len(labels)
    )
    side = math.ceil(math.sqrt(sequence_bytes / _BYTES_PER_NUMBER / len(names)))
    job.facts["bytes"] = len(labels) * len(names) * side**2 * _BYTES_PER_NUMBER
    paths = []
    for kind, count in (
        ("gradients", len(labels)),
        ("curvature", _FITTING_SEQUENCES * with_curvature),
    ):
        config = IndexConfig(str(job.folder / f"bergson-{layers}-{kind}"), projection_dim=side)
        paths.append(config.partial_run_path)
        if not count:
            continue
        paths[-1].mkdir(exist_ok=True)
        data = Dataset.from_dict(
            {"input_ids": tokens[:count].tolist(), "labels": labels[:count].tolist()}
        )
        processor = GradientProcessor(projection_dim=side)
        processor.save(paths[-1])
        shared = {"model": model, "data": data, "processor": processor, "target_modules": names}
        if kind == "gradients":
            collector = GradientCollector(cfg=config, **shared)
        else:
            collector = AutocorrelationCollector(path=str(paths[-1]), **shared)
        numbers = range(len(data))
        batches = [
            list(numbers[start : start + _BATCH_SEQUENCES]) for start in numbers[::_BATCH_SEQUENCES]
        ]
        CollectorComputer(
            model=model, data=data, collector=collector, batches=batches, cfg=config
        ).run_with_collector_hooks()
    return paths[0], paths[1]


def open_index(paths: tuple[Path, Path], setting: dict[str, Any]) -> Any:
    return Attributor(
        paths[0],
        unit_norm=setting["unit_norm"],
        hessian_path=paths[1] if setting["damping"] else None,
        inversion_cfg=InversionConfig(damping_factor=setting["damping"] or 1),
    )


def search(index: Any, model: Any, tokens: Any, labels: Any, top: int | None) -> Any:
    with index.trace(model, top, modules=set(index.ordered_modules)) as found:
        summed_loss(model, tokens, labels).backward()
    model.zero_grad()
    return found


def all_scores(job: Job, index: Any, model: Any) -> np.ndarray:
    tokens, labels = job.part("query")
    parts = []
    for batch in zip(tokens.split(_BATCH_SEQUENCES), labels.split(_BATCH_SEQUENCES), strict=True):
        found = search(index, model, *batch, None)
        parts.append(torch.empty_like(found.scores).scatter(1, found.indices, found.scores))
    return torch.cat(parts).numpy()


def main() -> None:
    job = Job()
    model = job.model().requires_grad_(False)
    # Its hooks need a backward pass through the activations, and no gradient of a weight.
    model.get_input_embeddings().requires_grad_(True)
    if "setting" not in job.request:
        for layers in LAYERS:
            paths = build(job, model, layers, True)
            for damping, unit_norm in product((None, 0.1, 1.0), (False, True)):
                setting = {"layers": layers, "damping": damping, "unit_norm": unit_norm}
                job.keep(setting, all_scores(job, open_index(paths, setting), model))
        return job.finish()
    setting = job.request["setting"]
    with job.timing("build_seconds"):
        index = open_index(build(job, model, setting["layers"], bool(setting["damping"])), setting)
    tokens, labels = job.part("query")
    for count in job.request["timed"]:

        def work(first: int, count: int = count) -> None:
            for some in (
                (torch.arange(count) + first).remainder(len(tokens)).split(_BATCH_SEQUENCES)
            ):
                search(index, model, tokens[some], labels[some], 10)

        job.time_repeatedly(f"seconds_for_{count}", work, max(3, 30 // count))
    job.finish()


if __name__ == "__main__":
    main()
