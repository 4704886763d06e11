"""A training job's process: joining its ranks, and hearing a request to stop."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prism.compute.ranks import is_launched, refuse_unjoined_ranks
from prism.compute.runtime import Runtime
from prism.errors import PrismError
from training.config.schema import HardwareSettings


def start_ranks(hardware: HardwareSettings) -> Runtime:
    if "ACCELERATE_DYNAMO_BACKEND" in os.environ or "ACCELERATE_USE_DEEPSPEED" in os.environ:
        raise PrismError(
            "accelerate launch cannot start training: its sharding and precision settings would "
            "be ignored. Start the same script with deepspeed or torchrun."
        )
    if is_launched():
        from training.loop.zero import join_ranks

        return join_ranks(hardware.timeout_minutes)
    refuse_unjoined_ranks()
    if hardware.offload != "none" or hardware.deepspeed_json:
        raise PrismError(
            "hardware.offload and hardware.deepspeed_json need DeepSpeed. Start the job with: "
            "deepspeed --num_gpus 1 --module prism_scripts.train ..."
        )
    return Runtime.start("fp32", all_ranks=False)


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
