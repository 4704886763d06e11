"""How this process was started: alone, by a launcher, or in a way that would mislead."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prism.errors import PrismError
from prism.ranks import Ranks, default_device
from training.config import HardwareSettings

_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_TASK_COUNTS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def is_launched() -> bool:
    return all(name in os.environ for name in _LAUNCHER_VARIABLES)


def start_ranks(hardware: HardwareSettings) -> Ranks:
    if "ACCELERATE_DYNAMO_BACKEND" in os.environ or "ACCELERATE_USE_DEEPSPEED" in os.environ:
        raise PrismError(
            "accelerate launch is not supported: its sharding and precision settings would be "
            "ignored. Start the same script with deepspeed or torchrun."
        )
    if is_launched():
        from training.sharded import join_ranks

        return join_ranks(hardware.timeout_minutes)
    for name in _TASK_COUNTS:
        if os.environ.get(name, "1") not in ("", "1"):
            raise PrismError(
                f"{name} is {os.environ[name]}, but no launcher joined these processes, so each "
                "would train alone. Start them with deepspeed or torchrun."
            )
    if hardware.offload != "none" or hardware.deepspeed_json:
        raise PrismError(
            "hardware.offload and hardware.deepspeed_json need DeepSpeed. Start the job with: "
            "deepspeed --num_gpus 1 --module prism_scripts.train ..."
        )
    return Ranks(default_device())


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Turn SIGTERM and Ctrl-C into a question that the loop asks between steps."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield lambda: False
        return

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    before = {number: signal.signal(number, note) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
