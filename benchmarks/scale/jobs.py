"""Whole commands on stand-in runs: indexing on one rank and two, planning, and resuming.

A stand-in has the base run's weights, and the record of a training that never took place. Its
corpus is links to a few real shards.
"""

import json
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

from accelerate.utils import patch_environment

from benchmarks.scale.indexes import repeated
from benchmarks.timing import measure
from prism.data.corpus import Corpus
from prism.errors import Interrupted
from prism.model_folder import load_model
from prism.ranks import Ranks
from prism.run import Run
from prism.runtime import Runtime
from prism.storage import remove
from training.check import reserved_port
from training.checkpoint import MANIFEST, saved_checkpoints
from training.config import Config, load_config
from training.job import train_on
from training.run_folder import data_order, finish_run, record_reading, start_run

# The paper's, so that there are as many sequences.
_CONTEXT = 1024
_INDEX = ("prism_scripts.index",)


def _corpus(out: Path, tokens: int) -> Corpus:
    text = Corpus(out / "text")
    shards = max(1, round(tokens / text.train_tokens * len(text.manifest["shards"])))
    return repeated(text, shards, out / f"links-{shards}", lambda to, at: at.symlink_to(to))


def stand_in(out: Path, corpus: Corpus, changes: dict[str, Any], share: float = 1) -> Run:
    """As if it had read this share of its corpus."""
    run, config = Run(out / "stand-in"), load_config(out / "base", changes)
    remove(run.path)
    run.path.mkdir()
    order = data_order(run, start_run(run, config, corpus, None))
    record_reading(run, order, int(share * len(order)), Ranks())
    finish_run(run, load_model(out / "base/model"), corpus.tokenizer, order, {})
    return run


def on_ranks(out: Path, tokens: int) -> dict[str, Any]:
    """From the command's start to its end, with one thread for each rank."""
    corpus = _corpus(out, tokens)
    run, launcher = stand_in(out, corpus, {}), Path(sys.executable).with_name("deepspeed")
    with patch_environment(omp_num_threads=1, mkl_num_threads=1), reserved_port() as port:
        one = measure([sys.executable, "-m", *_INDEX, run.path])
        remove(run.index_path)
        flags = ["--num_gpus", 2, "--master_addr", "127.0.0.1", "--master_port", port]
        two = measure([launcher, *flags, "--module", *_INDEX, run.path])
    costs = {"one": asdict(one), "two": asdict(two)}
    return {"tokens": corpus.token_count, **costs, "speed_up": one.seconds / two.seconds}


def starting(out: Path, tokens: int, rounds: int) -> dict[str, Any]:
    """`index --dry-run` after an epoch and after half of one, and a step of a resumed run."""

    def cost(*command: object) -> dict[str, float]:
        costs = [asdict(measure([sys.executable, "-m", *command])) for _ in range(rounds)]
        return {key: median(one[key] for one in costs) for key in costs[0]}

    corpus, changes, found = _corpus(out, tokens), {"model.context": _CONTEXT}, {}
    for name, share in (("planning", 1), ("planning_half_an_epoch", 0.5)):
        found[name] = cost(*_INDEX, stand_in(out, corpus, changes, share).path, "--dry-run")
    changes |= {"tokens": corpus.token_count, "optimizer.batch_rows": 2}
    run, config = Run(out / "stopped"), load_config(out / "base", changes)
    remove(run.path)
    _one_step(run, config, corpus)
    [saved] = saved_checkpoints(run.checkpoints_path)
    step = config.steps - 2 * rounds - 1
    manifest = json.loads((saved / MANIFEST).read_text()) | {"step": step}
    (saved / MANIFEST).write_text(json.dumps(manifest | {"tokens": 2 * _CONTEXT * step}))
    saved.rename(saved.with_name(f"step-{step:09}"))
    found["resuming"] = cost(__name__, run.path, corpus.path)
    return {"tokens": corpus.token_count, "shards": len(corpus.shard_paths)} | found


def _one_step(run: Run, config: Config, corpus: Corpus) -> None:
    with suppress(Interrupted):
        runtime = Runtime.start("fp32", all_ranks=False)
        train_on(runtime, config, corpus, run, should_stop=lambda trainer: True)


if __name__ == "__main__":
    stopped = Run(sys.argv[1])
    _one_step(stopped, Config.model_validate(stopped.manifest()["config"]), Corpus(sys.argv[2]))
