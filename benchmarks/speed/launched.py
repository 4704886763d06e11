"""The step that `prism train` takes under the launcher, beside the dense twin's, on every rank.

It has the preset's batch, ZeRO stage and compiling, and reads its batches from a corpus.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.speed.contenders import changed, read_preset
from benchmarks.speed.indexing import random_corpus
from benchmarks.speed.training import flops_per_token
from benchmarks.timing import interleaved_rounds, speed_against, summary
from prism.compute.runtime import Runtime
from prism.data.corpus import Corpus
from prism.model.modeling import PrismForCausalLM
from training.config.schema import Config
from training.data.order import DataOrder
from training.finetune.backbones import model_config
from training.loop.planning import memory_by_stage
from training.loop.process import start_ranks
from training.loop.trainer import Trainer


def trainer_for(preset: Config, corpus: Corpus, runtime: Runtime) -> Trainer:
    torch.manual_seed(0)
    with runtime.device:
        model = PrismForCausalLM(model_config(preset, preset.data.vocabulary, 0))
    return Trainer(model, preset, DataOrder.of(corpus, preset), runtime)


def steps(preset: Config, corpus: Corpus, runtime: Runtime, rounds: int) -> dict[str, Any]:
    """Both models stay in memory, so that their steps can take turns."""
    ours = trainer_for(preset, corpus, runtime)
    estimate = memory_by_stage(ours.config, ours.model, runtime.count)
    for _ in range(2):
        ours.take_step()
    peak = torch.cuda.max_memory_allocated() if runtime.device.type == "cuda" else None
    twin = trainer_for(changed(preset, model={"dense": True}), corpus, runtime)
    twin.take_step()
    times = interleaved_rounds(
        {"prism": ours.take_step, "dense": twin.take_step}, rounds, warm=False
    )
    tokens = preset.optimizer.batch_rows * preset.model.context
    speed = summary([tokens / seconds for seconds in times["prism"]])
    return {
        "ranks": runtime.count,
        "zero": ours.config.hardware.zero,
        "compiled": ours.config.hardware.compile,
        "rows": preset.optimizer.batch_rows,
        "tokens_per_second": speed,
        "speed_against_dense": speed_against(times, "prism", "dense"),
        "flops_per_second": flops_per_token(preset) * speed["median"] / runtime.count,
        "peak_bytes": peak,
        "estimated_bytes": estimate[str(ours.config.hardware.zero)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, help="in a step (default: the preset's)")
    arguments, _ = parser.parse_known_args()
    preset = read_preset(arguments.preset)
    preset = changed(
        preset, optimizer={"batch_rows": arguments.rows or preset.optimizer.batch_rows}
    )
    runtime = start_ranks(preset.hardware)
    tokens = preset.optimizer.batch_rows * preset.model.context
    with tempfile.TemporaryDirectory() as folder:
        corpus = random_corpus(tokens, preset.data.vocabulary, Path(folder))
        result = steps(preset, corpus, runtime, arguments.rounds)
    if runtime.leads:
        print(json.dumps(result))


if __name__ == "__main__":
    main()
