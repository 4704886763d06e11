"""Indexing against a forward pass, at a preset's shape, with random weights and text."""

import random
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from attribution.index.blocks import Blocks
from attribution.index.build import passing_index
from attribution.index.coverage import Part
from attribution.index.search import Index
from benchmarks.timing import interleaved_rounds, speed_against, summary
from prism.compute.runtime import Runtime
from prism.compute.states import pass_over
from prism.data.corpus import Corpus
from prism.data.sequences import Sequences
from prism.head.bank import Bank
from prism.inference.lm import LanguageModel
from prism.model.modeling import PrismForCausalLM
from prism.storage.files import remove
from training import prepare
from training.config.schema import Config
from training.finetune.backbones import model_config


def random_corpus(tokens: int, vocabulary: int, folder: Path) -> Corpus:
    """It has at least so many tokens."""
    draw = random.Random(0)
    words = ["".join(draw.choices("aeioklmnrst", k=4)) for _ in range(2000)]
    texts = (" ".join(draw.choices(words, k=500)) for _ in range(tokens // 500 + 1))
    return prepare(texts, folder / "text", vocabulary=min(vocabulary, 1024), holdout=0)


def _host_seconds(index: Index, part: Part, runtime: Runtime, folder: Path) -> float | None:
    """How long a GPU idles in turning one batch's states into entries."""
    if runtime.device.type != "cuda":
        return None
    blocks = Blocks(folder, index.lm, [part], runtime)
    for states in pass_over(
        index.lm.model.states, part.sequences, np.arange(len(part.sequences)), runtime
    ):
        work = partial(blocks.coded, index.coding, index.bank, index.readout, part, states)
        seconds = min(interleaved_rounds({"coded": work}, 3)["coded"])
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            work()
        return seconds - sum(one.self_device_time_total for one in profile.key_averages()) / 1e6
    return None


def build_time(config: Config, vocabulary: int, tokens: int, rounds: int) -> dict[str, Any]:
    """The forward pass gives each token's loss. The build includes the merge and the checksums.

    Fitting the geometry and the codes costs the same for any corpus, so it is timed apart, in a
    first build.
    """
    runtime = Runtime.start("auto", all_ranks=False)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        corpus = random_corpus(tokens, vocabulary, folder)
        torch.manual_seed(0)
        with runtime.device:
            model = PrismForCausalLM(model_config(config, vocabulary, corpus.tokenizer.separator))
        size, width = config.head.prototypes, config.model.width
        tensors = torch.randn(size, width), torch.zeros(width)
        model.set_bank(Bank(*tensors, config.head.active, metric_DD=torch.eye(width)))
        lm = LanguageModel(model.to(runtime.device), corpus.path / "tokenizer")
        sequences = Sequences(corpus, [(0, tokens)], lm.context)
        readout = model.readout()
        part = Part.of(sequences, trained=True)
        started = time.perf_counter()
        first = passing_index(lm, part, folder / "first", runtime)
        first_seconds = time.perf_counter() - started

        def forward() -> None:
            for some in pass_over(model.states, sequences, np.arange(len(sequences)), runtime):
                readout.log_probabilities(some.states_TD, some.targets_T)

        def build() -> None:
            remove(folder / "again")
            passing_index(lm, part, folder / "again", runtime, like=first)

        times = interleaved_rounds({"forward": forward, "build": build}, rounds, warm=False)
        return {
            "tokens": tokens,
            "precision": runtime.precision,
            "first_build_seconds": first_seconds,
            "tokens_per_second": summary([tokens / seconds for seconds in times["build"]]),
            "host_seconds_in_a_batch": _host_seconds(first, part, runtime, folder),
            "against_forward": speed_against(times, "forward", "build"),
        }
