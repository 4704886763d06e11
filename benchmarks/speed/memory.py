"""The most that a contender's tensors take during a step, by the allocator's own count."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor

from benchmarks.speed.contenders import Contender


def peak_bytes(contender: Contender, tokens_BL: Tensor) -> int:
    """Call it after a first step, in which the optimizer makes its moments."""
    held = sum({tensor.data_ptr(): tensor.nbytes for tensor in contender.tensors()}.values())
    if tokens_BL.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        contender.step(tokens_BL)
        return held + torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        contender.step(tokens_BL)
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return held + max(accumulate(event.nbytes() for event in events))


@contextmanager
def on_device(contender: Contender, device: torch.device) -> Iterator[None]:
    """Between its turns a contender waits in the host's memory, so that each has the whole GPU."""
    _move(contender, device)
    yield
    _move(contender, torch.device("cpu"))


def _move(contender: Contender, device: torch.device) -> None:
    for tensor in contender.tensors():
        if tensor.device != device:
            tensor.data = tensor.data.to(device)
