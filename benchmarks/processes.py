"""The time and memory of a command, measured from outside it."""

import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Cost:
    """`peak_bytes` is the most private memory of any one process. Mapped files do not count."""

    seconds: float
    peak_bytes: int


def measure(command: list[object]) -> Cost:
    started, peak = time.perf_counter(), 0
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
