"""Timing contenders in turns, so that the machine's drift falls on all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch

Times = dict[str, list[float]]


def take_turns(
    work: Mapping[str, Callable[[], object]],
    rounds: int,
    around: Callable[[str], AbstractContextManager[object]] = lambda name: nullcontext(),
) -> Times:
    """Seconds in each round, after one that is not counted. Every other round runs backward."""
    times: Times = {name: [] for name in work}
    for number in range(rounds + 1):
        for name in list(work)[:: 1 if number % 2 else -1]:
            with around(name):
                _wait()
                started = time.perf_counter()
                work[name]()
                _wait()
                times[name].append(time.perf_counter() - started)
    return {name: seconds[1:] for name, seconds in times.items()}


def _wait() -> None:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()


def summary(values: list[float]) -> dict[str, float]:
    low, median, high = statistics.quantiles(values, method="inclusive")
    return {"median": median, "lower_quartile": low, "upper_quartile": high}


def speed_against(times: Times, name: str, other: str) -> dict[str, float]:
    """Ratios are taken within each round."""
    return summary([theirs / ours for ours, theirs in zip(times[name], times[other], strict=True)])
