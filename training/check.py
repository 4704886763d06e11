"""`prism check`: short runs on the user's own ranks, compared with one process."""

import json
import logging
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from prism.compute.runtime import Runtime
from prism.errors import Interrupted, JobFailed, PrismError, arg
from prism.inference.lm import load
from prism.model.folder import load_model
from prism.run import Run
from prism.terminal import log
from training.config.schema import Config, load_config
from training.data.preparing.prepare import prepare
from training.job import train_on
from training.loop.metrics import read_metrics
from training.loop.trainer import Trainer
from training.loop.zero import ZeroEngine

_STEPS = 8
# A fifth of the tied embedding. A real model's also exceeds its bucket, and takes another path.
_BUCKET_ELEMENTS = 2000
_CONTEXT = 16
_SETTINGS: dict[str, Any] = {
    "model.width": 32,
    "model.layers": 2,
    "model.heads": 2,
    "model.context": _CONTEXT,
    # Many prototypes for so few tokens, so that some die and are re-seeded.
    "head.prototypes": 255,
    "head.active": 8,
    "head.stride": 3,
    "head.least_ramp_steps": 1,
    "head.dead_after_tokens": 1,
    "head.reseed_every_steps": 3,
    # Adam ignores a gradient's scale and magnifies its rounding. A large epsilon undoes both.
    "optimizer.epsilon": 1e-2,
    # Rounding grows with each large step. These still move weights by hundreds of tolerances.
    "optimizer.learning_rate": 1e-3,
    "optimizer.bank_learning_rate": 1e-2,
    "optimizer.muon": True,
    "optimizer.muon_rate_ratio": 2,
    # Polishing would magnify the rounding that the checks of weights allow. It has its own.
    "polish.tokens": 0,
    "hardware.precision": "fp32",
    "log.every_steps": 1,
    "log.evaluation_tokens": 200,
}
_POLISHING = {"polish.tokens": "1M", "polish.batch_tokens": 63, "polish.learning_rate": 1e-2}


@dataclass(frozen=True)
class Finding:
    """A check passes if `measured` is at most `limit`. With no measurement, it did not run."""

    name: str
    measured: float | None
    limit: float

    @property
    def failed(self) -> bool:
        return self.measured is not None and not self.measured <= self.limit


def summary(runtime: Runtime, findings: list[Finding]) -> dict[str, Any]:
    is_gpu = runtime.device.type == "cuda"
    return {
        "passed": not any(finding.failed for finding in findings),
        "ranks": runtime.count,
        "device": torch.cuda.get_device_name(runtime.device) if is_gpu else runtime.device.type,
        "checks": [asdict(finding) | {"failed": finding.failed} for finding in findings],
    }


def _logit_difference(one: Run, other: Run) -> float:
    ours, theirs = (load(run.path, device="cpu").explain("lo ka", " mine") for run in (one, other))
    return max(abs(a.logit - b.logit) for a, b in zip(ours.tokens, theirs.tokens, strict=True))


def check_training(runtime: Runtime, out: Path, keep: bool) -> list[Finding]:
    def make_folder() -> Path:
        out.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="check-", dir=out))

    folder = runtime.leader(make_folder)
    level = log.level
    log.setLevel(max(level, logging.WARNING))
    try:
        findings = list(_Checks(runtime, folder).all())
    finally:
        log.setLevel(level)
    if not keep and not any(finding.failed for finding in findings):
        runtime.leader(lambda: shutil.rmtree(folder))
    return findings


class _Checks:
    """The first rank compares the runs: another node may not see their files at once."""

    def __init__(self, runtime: Runtime, folder: Path) -> None:
        self._runtime = runtime
        self._folder = folder
        self._corpus = folder / "corpus"
        # A GPU sums in an order that depends on the shape of the batch.
        self._tolerance = 1e-5 if runtime.device.type == "cpu" else 1e-4
        # What was seen of the engines while they trained.
        self._held_share = 0.0
        self._bucket_share = 0.0
        self._rounded_buffers = 0

    def all(self) -> Iterator[Finding]:
        runtime = self._runtime
        tolerance = self._tolerance
        runtime.leader(self._prepare)
        alone = self._train_alone("alone", {})

        stages = [self._train(f"zero{stage}", {"hardware.zero": stage}) for stage in range(4)]
        for stage, run in enumerate(stages):
            yield self._same_weights(f"ZeRO-{stage} against one process", run, alone)
        # Clipping would hide a gradient of the wrong size from the weights.
        norms = max(self._metric_difference(run, alone, "gradient_norm") for run in stages)
        yield Finding("All stages against one process, gradient norm", norms, 100 * tolerance)
        name = "ZeRO-1 to 3, the share of the embedding that a bucket holds"
        yield Finding(name, self._bucket_share, 0.5)
        if runtime.count > 1:
            name = "ZeRO-3, the share of parameters that a rank holds"
            yield Finding(name, self._held_share, 1 / runtime.count + 0.01)
        offloaded = self._train("offload", {"hardware.zero": 3, "hardware.offload": "all"})
        yield self._same_weights("ZeRO-3 with offloading", offloaded, alone)
        logits = runtime.leader(lambda: _logit_difference(stages[3], alone))
        yield Finding("Exported model on one CPU, logits", logits, 10 * tolerance)

        blocks = {"model.architecture": "gpt2", "hardware.zero": 3}
        pair = self._train("gpt2", blocks), self._train_alone("gpt2-alone", blocks)
        yield self._same_weights("GPT-2's blocks in ZeRO-3 against one process", *pair)

        self._train("resumed", {"hardware.zero": 3}, stop_after=2)
        stopped = self._train("resumed", {"hardware.zero": 2}, stop_after=5)
        runtime.leader(lambda: shutil.copytree(stopped.path, self._folder / "resumed-alone"))
        resumed = self._train("resumed", {"hardware.zero": 1})
        yield self._same_weights("Resumed from ZeRO-3 to 2 to 1", resumed, alone)
        resumed = self._train_alone("resumed-alone", {})
        yield self._same_weights("Saved on all ranks, resumed on one", resumed, alone)

        polished = self._train("polished", _POLISHING | {"hardware.zero": 3})
        reference = self._train_alone("polished-alone", _POLISHING)
        kl = self._metric_difference(polished, reference, "prototype_kl")
        yield Finding("Polished after ZeRO-3 against one process, KL", kl, 100 * tolerance)

        for stage in range(4):
            changes = {"hardware.zero": stage, "hardware.precision": "bf16"}
            run = self._train(f"bf16-{stage}", changes)
            loss = self._metric_difference(run, alone, "train_loss")
            yield Finding(f"ZeRO-{stage} in bf16 against fp32, loss", loss, 2e-2)
        # Rotary frequencies in bf16 blur positions, though not yet at this context.
        yield Finding("ZeRO-0 to 3 in bf16, buffers that were rounded", self._rounded_buffers, 0)

    def _prepare(self) -> None:
        draw = random.Random(0)
        words = ["".join(draw.choices("aeioklmnrst", k=draw.randint(2, 6))) for _ in range(50)]
        texts = [" ".join(draw.choices(words, k=draw.randint(20, 60))) for _ in range(100)]
        prepare(texts, self._corpus, vocabulary=301, holdout=0.1)
        buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), _BUCKET_ELEMENTS)
        (self._folder / "deepspeed.json").write_text(json.dumps({"zero_optimization": buckets}))

    def _config(self, changes: dict[str, Any]) -> Config:
        # Two micro-batches on each rank, one of them padded.
        size = 4 * self._runtime.count - 1
        shape = {
            "tokens": _STEPS * size * _CONTEXT,
            "optimizer.batch_rows": size,
            "hardware.micro_batch_rows": 2,
            "hardware.deepspeed_json": self._folder / "deepspeed.json",
        }
        return load_config("tiny", _SETTINGS | shape | changes)

    def _train(self, name: str, changes: dict[str, Any], stop_after: int | None = None) -> Run:
        def should_stop(trainer: Trainer) -> bool:
            self._inspect(trainer)
            return trainer.step == stop_after

        run = Run(self._folder / name)
        with suppress(Interrupted) if stop_after else nullcontext():
            train_on(self._runtime, self._config(changes), self._corpus, run, should_stop)
        return run

    def _inspect(self, trainer: Trainer) -> None:
        engine, model = trainer.engine, trainer.model
        assert isinstance(engine, ZeroEngine)
        self._held_share = engine.held_share()
        if trainer.config.hardware.zero != 0:
            share = engine.bucket_elements() / (model.config.vocab_size * model.config.hidden_size)
            self._bucket_share = max(self._bucket_share, share)
        rounded = sum(buffer.dtype == torch.bfloat16 for buffer in model.buffers())
        self._rounded_buffers = max(self._rounded_buffers, rounded)

    def _train_alone(self, name: str, changes: dict[str, Any]) -> Run:
        run = Run(self._folder / name)
        alone = Runtime(self._runtime.device)
        config = self._config(changes | {"hardware.micro_batch_rows": 1 << 20})
        self._runtime.leader(lambda: train_on(alone, config, self._corpus, run))
        return run

    def _metric_difference(self, one: Run, other: Run, key: str) -> float:
        lines = self._runtime.leader(lambda: [read_metrics(r.metrics_path) for r in (one, other)])
        pairs = zip(*lines, strict=True)
        return max(abs(ours[key] - theirs[key]) for ours, theirs in pairs if key in ours)

    def _same_weights(self, name: str, run: Run, reference: Run) -> Finding:
        def difference() -> float:
            ours, theirs = (load_model(one.model_path).state_dict() for one in (run, reference))
            return max(float((ours[key] - theirs[key]).abs().max()) for key in ours)

        return Finding(f"{name}, weights", self._runtime.leader(difference), self._tolerance)


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise PrismError(
            f"{arg('gpu')} was given, but torch {torch.__version__} sees no GPU here. Check the "
            f"driver, CUDA_VISIBLE_DEVICES, and that torch is a CUDA build."
        )


@contextmanager
def reserved_port() -> Iterator[int]:
    """A port that the system gives to no one else meanwhile. The first rank can still listen on
    it, since both sockets allow the address to be reused and this one does not listen."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def run_on_local_ranks(module: str, flags: list[str]) -> dict[str, Any]:
    """Run a command under DeepSpeed's launcher, on every GPU or on two CPU ranks, for its JSON."""
    launcher = [sys.executable, "-m", "deepspeed.launcher.runner"]
    environment = dict(os.environ)
    if not torch.cuda.is_available():
        launcher += ["--num_gpus", "2"]
        environment.setdefault("OMP_NUM_THREADS", "1")
    with reserved_port() as port:
        launcher += ["--master_addr", "127.0.0.1", "--master_port", str(port)]
        command = [*launcher, "--module", module, *flags, "--json"]
        finished = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    for line in reversed(finished.stdout.splitlines()):
        if line.startswith("{"):
            return json.loads(line)
    raise JobFailed(f"the launcher ended with status {finished.returncode}. Its errors are above.")
