"""Timing: of functions in interleaved rounds, and of a whole command from outside it."""

import statistics
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass

import psutil
import torch

Times = dict[str, list[float]]


def interleaved_rounds(
    work: Mapping[str, Callable[[], object]],
    rounds: int,
    around: Callable[[str], AbstractContextManager[object]] = lambda name: nullcontext(),
    warm: bool = True,
) -> Times:
    """Seconds in each round. With `warm`, one that is not counted comes first.

    Every other round runs backward, so that the machine's drift falls on all contenders alike.
    """
    times: Times = {name: [] for name in work}
    for number in range(rounds + warm):
        for name in list(work)[:: 1 if number % 2 else -1]:
            with around(name):
                _wait()
                started = time.perf_counter()
                work[name]()
                _wait()
                times[name].append(time.perf_counter() - started)
    return {name: seconds[warm:] for name, seconds in times.items()}


def _wait() -> None:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()


def summary(values: list[float]) -> dict[str, float]:
    low, median, high = statistics.quantiles(values, method="inclusive")
    return {"median": median, "lower_quartile": low, "upper_quartile": high}


def speed_against(times: Times, name: str, other: str) -> dict[str, float]:
    """Ratios are taken within each round."""
    return summary([theirs / ours for ours, theirs in zip(times[name], times[other], strict=True)])


@dataclass(frozen=True)
class Cost:
    """`peak_bytes` is the most private memory of any one process. Mapped files do not count."""

    seconds: float
    peak_bytes: int


def measure(command: list[object]) -> Cost:
    started = time.perf_counter()
    peak = 0
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            for member in (process, *process.children(recursive=True)):
                memory = member.memory_info()
                peak = max(peak, memory.rss - getattr(memory, "shared", 0))
        time.sleep(0.1)
    if process.returncode:
        raise SystemExit(f"{command} ended with status {process.returncode}")
    return Cost(time.perf_counter() - started, peak)
