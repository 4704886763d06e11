"""Indexing against a forward pass, at a preset's shape, with random weights and text."""

import argparse
import random
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from attribution.index.blocks import filed
from attribution.index.build import passing_index
from attribution.index.coverage import Part
from attribution.index.geometry import MOST_PASSAGE_DIMENSIONS
from benchmarks.publish import write_result
from benchmarks.timing import interleaved_rounds, speed_against, summary
from prism.compute.runtime import Runtime, batch_tokens, default_device
from prism.compute.states import States, pass_over
from prism.data.corpus import Corpus
from prism.data.sequences import Sequences
from prism.head.bank import Bank, Mixture
from prism.inference.lm import LanguageModel
from prism.model.modeling import PrismForCausalLM
from prism.storage.files import remove
from training import load_config, prepare
from training.config.schema import Config
from training.finetune.backbones import model_config


def random_corpus(tokens: int, vocabulary: int, folder: Path) -> Corpus:
    """It has at least so many tokens."""
    draw = random.Random(0)
    words = ["".join(draw.choices("aeioklmnrst", k=4)) for _ in range(2000)]
    texts = (" ".join(draw.choices(words, k=500)) for _ in range(tokens // 500 + 1))
    return prepare(texts, folder / "text", vocabulary=min(vocabulary, 1024), holdout=0)


def host_time(config: Config, rounds: int = 15) -> dict[str, float]:
    """Of turning a GPU's batch of codes and mixtures into entries and passages.

    The host's part is what is left without torch's operators, which a GPU runs if there is one.
    """
    device = default_device()
    count = batch_tokens(torch.device("cuda"))
    torch.manual_seed(0)
    shape = count, config.head.active
    weights_Tk = torch.rand(shape, device=device)
    ids_Tk = torch.randint(config.head.prototypes, shape, device=device)
    broad_TE = torch.randn(count, min(config.model.width, MOST_PASSAGE_DIMENSIONS), device=device)
    states = States(broad_TE, ids_Tk[:, 0], np.arange(count))
    given = states, np.zeros((count, 24), np.uint8), Mixture(ids_Tk, weights_Tk, weights_Tk)
    wholes, hosts = [], []
    with tempfile.TemporaryDirectory() as name:
        corpus = random_corpus(count, 1024, Path(name))
        work = {"": partial(filed, corpus, *given, broad_TE, config.head.prototypes)}
        for _ in range(rounds):
            with torch.profiler.profile() as profile:
                [seconds] = interleaved_rounds(work, 1, warm=False)[""]
            spent = "self_cpu_time_total" if device.type == "cpu" else "self_device_time_total"
            wholes.append(seconds)
            hosts.append(seconds - sum(getattr(one, spent) for one in profile.key_averages()) / 1e6)
    return {"All of it, s": median(wholes), "The host's part, s": median(hosts)}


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
            "filing_a_batch": host_time(config),
            "against_forward": speed_against(times, "forward", "build"),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description="The host's time in a batch of indexing.")
    parser.add_argument("--presets", nargs="+", default=["prism-1.6b"])
    parser.add_argument("--out", type=Path, default=Path("indexing.json"))
    given = parser.parse_args()
    write_result(given.out, {"host": {one: host_time(load_config(one)) for one in given.presets}})


if __name__ == "__main__":
    main()
