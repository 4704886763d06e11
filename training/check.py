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
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from prism.errors import Interrupted, JobFailed, PrismError, arg
from prism.lm import load
from prism.model_folder import load_model
from prism.run import Run
from prism.runtime import Runtime
from prism.terminal import log
from training.config import Config, load_config
from training.job import train_on
from training.metrics import read_metrics
from training.preparing.prepare import prepare
from training.trainer import Trainer
from training.zero import ZeroEngine

_STEPS = 8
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


def weight_difference(one: Run, other: Run) -> float:
    ours, theirs = (load_model(run.model_path).state_dict() for run in (one, other))
    return max(float((ours[name] - theirs[name]).abs().max()) for name in ours)


def metric_difference(one: Run, other: Run, key: str) -> float:
    pairs = zip(read_metrics(one.metrics_path), read_metrics(other.metrics_path), strict=True)
    return max(abs(ours[key] - theirs[key]) for ours, theirs in pairs if key in ours)


def check_training(runtime: Runtime, out: Path, keep: bool) -> list[Finding]:
    def make_folder() -> Path:
        out.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="check-", dir=out))

    folder = runtime.leader(make_folder)
    level = log.level
    log.setLevel(max(level, logging.WARNING))
    try:
        findings = _Checks(runtime, folder).all()
    finally:
        log.setLevel(level)
    if not keep and not any(finding.failed for finding in findings):
        runtime.leader(lambda: shutil.rmtree(folder))
    return findings


class _Checks:
    def __init__(self, runtime: Runtime, folder: Path) -> None:
        self._runtime, self._folder = runtime, folder
        self._corpus = folder / "corpus"
        # A GPU sums in an order that depends on the shape of the batch.
        self._tolerance = 1e-5 if runtime.device.type == "cpu" else 1e-4
        self._held_share = 1.0

    def all(self) -> list[Finding]:
        runtime, tolerance = self._runtime, self._tolerance
        runtime.leader(self._prepare)
        alone = self._train_alone("alone", {})
        findings = []
        for stage in range(4):
            run = self._train(f"zero{stage}", {"hardware.zero": stage})
            findings.append(self._same_weights(f"ZeRO-{stage} against one process", run, alone))
        # Clipping would hide a gradient of the wrong size from the weights.
        runs = [Run(self._folder / f"zero{stage}") for stage in range(4)]
        findings.append(
            self._measure(
                "All stages against one process, gradient norm",
                tolerance * 100,
                lambda: max(metric_difference(run, alone, "gradient_norm") for run in runs),
            )
        )
        if runtime.count > 1:
            name = "ZeRO-3, the share of parameters that a rank holds"
            findings.append(Finding(name, self._held_share, 1 / runtime.count + 0.01))
        offloaded = self._train("offload", {"hardware.zero": 3, "hardware.offload": "all"})
        findings.append(self._same_weights("ZeRO-3 with offloading", offloaded, alone))
        findings.append(
            self._measure(
                "Exported model on one CPU, logits",
                tolerance * 10,
                lambda: _logit_difference(run, alone),
            )
        )

        blocks = {"model.architecture": "gpt2", "hardware.zero": 3}
        pair = self._train("gpt2", blocks), self._train_alone("gpt2-alone", blocks)
        findings.append(self._same_weights("GPT-2's blocks in ZeRO-3 against one process", *pair))

        self._train("resumed", {"hardware.zero": 3}, stop_after=2)
        stopped = self._train("resumed", {"hardware.zero": 2}, stop_after=5)
        runtime.leader(lambda: shutil.copytree(stopped.path, self._folder / "resumed-alone"))
        resumed = self._train("resumed", {"hardware.zero": 1})
        findings.append(self._same_weights("Resumed from ZeRO-3 to 2 to 1", resumed, alone))
        resumed = self._train_alone("resumed-alone", {})
        findings.append(self._same_weights("Saved on all ranks, resumed on one", resumed, alone))

        polished = self._train("polished", _POLISHING | {"hardware.zero": 3})
        reference = self._train_alone("polished-alone", _POLISHING)
        findings.append(
            self._measure(
                "Polished after ZeRO-3 against one process, KL",
                tolerance * 100,
                lambda: metric_difference(polished, reference, "prototype_kl"),
            )
        )

        for stage in range(4):
            low = self._train(
                f"bf16-{stage}", {"hardware.zero": stage, "hardware.precision": "bf16"}
            )
            difference = runtime.leader(partial(metric_difference, low, alone, "train_loss"))
            findings.append(Finding(f"ZeRO-{stage} in bf16 against fp32, loss", difference, 2e-2))
        return findings

    def _prepare(self) -> None:
        draw = random.Random(0)
        words = ["".join(draw.choices("aeioklmnrst", k=draw.randint(2, 6))) for _ in range(50)]
        texts = [" ".join(draw.choices(words, k=draw.randint(20, 60))) for _ in range(100)]
        prepare(texts, self._corpus, vocabulary=301, holdout=0.1)

    def _config(self, changes: dict[str, Any]) -> Config:
        # Two micro-batches on each rank, one of them padded.
        size = 4 * self._runtime.count - 1
        shape = {
            "tokens": _STEPS * size * _CONTEXT,
            "optimizer.batch_rows": size,
            "hardware.micro_batch_rows": 2,
        }
        return load_config("tiny", _SETTINGS | shape | changes)

    def _train(self, name: str, changes: dict[str, Any], stop_after: int | None = None) -> Run:
        def watch(trainer: Trainer) -> bool:
            assert isinstance(trainer.engine, ZeroEngine)
            self._held_share = trainer.engine.held_share()
            return trainer.step == stop_after

        run = Run(self._folder / name)
        with suppress(Interrupted) if stop_after else nullcontext():
            train_on(self._runtime, self._config(changes), self._corpus, run, should_stop=watch)
        return run

    def _train_alone(self, name: str, changes: dict[str, Any]) -> Run:
        run = Run(self._folder / name)
        config = self._config(changes | {"hardware.micro_batch_rows": 1 << 20})
        self._runtime.leader(
            lambda: train_on(Runtime(self._runtime.device), config, self._corpus, run)
        )
        return run

    def _same_weights(self, name: str, run: Run, reference: Run) -> Finding:
        return self._measure(
            f"{name}, weights", self._tolerance, lambda: weight_difference(run, reference)
        )

    def _measure(self, name: str, limit: float, measure: Callable[[], float]) -> Finding:
        return Finding(name, self._runtime.leader(measure), limit)


def _logit_difference(one: Run, other: Run) -> float:
    ours, theirs = (load(run.path, device="cpu").explain("lo ka", " mine") for run in (one, other))
    return max(abs(a.logit - b.logit) for a, b in zip(ours.tokens, theirs.tokens, strict=True))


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
