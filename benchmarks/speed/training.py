"""Training steps: whole where the contenders fit in memory, and otherwise composed from parts."""

import os
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from benchmarks.speed.contenders import CONTENDERS, Contender, changed
from benchmarks.timing import Times, interleaved_rounds, speed_against, summary

# A model with this vocabulary and no bank is its blocks, and next to nothing else.
_NO_VOCABULARY = 16
_USABLE_SHARE = 0.8
CPU_STEP_TOKENS = 2048


def step_rows(preset: Any, device: torch.device) -> int:
    if device.type == "cuda":
        return preset.hardware.micro_batch_rows
    return CPU_STEP_TOKENS // preset.model.context


def training(
    preset: Any,
    device: torch.device,
    sequences: int,
    rounds: int,
    peak_flops: float | None,
    names: Collection[str] = CONTENDERS,
) -> dict[str, Any]:
    """A step is one micro-batch of random tokens, with clipping and the optimizer's update."""
    is_whole = _fits(preset, device, sequences, names)
    times, peaks = (_whole if is_whole else _composed)(preset, device, sequences, rounds, names)
    tokens = sequences * preset.model.context
    speeds = {name: summary([tokens / one for one in seconds]) for name, seconds in times.items()}
    flops = flops_per_token(preset) * speeds["prism"]["median"]
    return {
        "composed": not is_whole,
        "rows": sequences,
        "rounds": rounds,
        "tokens_per_second": speeds,
        "peak_bytes": peaks,
        "speed_against_dense": {name: speed_against(times, name, "dense") for name in times},
        "speed_against_stock": speed_against(times, "prism", "stock") if "stock" in times else None,
        "memory_against_dense": {name: peak / peaks["dense"] for name, peak in peaks.items()},
        "flops_per_second": flops,
        "utilisation": peak_flops and flops / peak_flops,
    }


def _whole(
    preset: Any,
    device: torch.device,
    sequences: int,
    rounds: int,
    names: Collection[str] = CONTENDERS,
) -> tuple[Times, dict[str, int]]:
    draw = torch.Generator().manual_seed(0)
    shape = (sequences, preset.model.context + 1)
    tokens_BL = torch.randint(preset.data.vocabulary, shape, generator=draw).to(device)
    contenders: dict[str, Contender] = {}

    def placed(name: str) -> AbstractContextManager[None]:
        if name not in contenders:
            contenders[name] = CONTENDERS[name](preset, device)
        return on_device(contenders[name], device)

    def step(name: str) -> float:
        return contenders[name].step(tokens_BL)

    times = interleaved_rounds({name: partial(step, name) for name in names}, rounds, placed)
    peaks = {}
    for name, contender in contenders.items():
        with placed(name):
            peaks[name] = peak_bytes(contender, tokens_BL)
    return times, peaks


def _composed(
    preset: Any,
    device: torch.device,
    sequences: int,
    rounds: int,
    names: Collection[str] = CONTENDERS,
) -> tuple[Times, dict[str, int]]:
    """A model of one block at full width, with its head and output layer, plus the other blocks."""
    times, peaks = _whole(changed(preset, model={"layers": 1}), device, sequences, rounds, names)
    kinds = [name for name in ("dense", "stock") if name in names]
    one_block = changed(preset, _NO_VOCABULARY, model={"layers": 1})
    block_times, one = _whole(one_block, device, sequences, rounds, kinds)
    _, two = _whole(changed(one_block, model={"layers": 2}), device, sequences, 0, kinds)
    others = preset.model.layers - 1
    for name in times:
        kind = "stock" if name == "stock" else "dense"
        times[name] = [a + others * b for a, b in zip(times[name], block_times[kind], strict=True)]
        peaks[name] += others * (two[kind] - one[kind])
    return times, peaks


def peak_bytes(contender: Contender, tokens_BL: Tensor) -> int:
    """By the allocator's own count. Call it after a first step, which makes the moments."""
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
    """Between its steps a contender waits in the host's memory, so that each has the whole GPU."""
    _move(contender, device)
    yield
    _move(contender, torch.device("cpu"))


def _move(contender: Contender, device: torch.device) -> None:
    for tensor in contender.tensors():
        if tensor.device != device:
            tensor.data = tensor.data.to(device)


def _parameters(preset: Any) -> int:
    """In matrices. The two architectures' blocks are about the same size."""
    return (
        12 * preset.model.layers * preset.model.width + preset.data.vocabulary
    ) * preset.model.width


def flops_per_token(preset: Any) -> int:
    """The dense model's, with causal attention counted as half of the whole square."""
    model = preset.model
    return 6 * _parameters(preset) + 6 * model.layers * model.width * model.context


def _fits(preset: Any, device: torch.device, sequences: int, names: Collection[str]) -> bool:
    model = preset.model
    size = 2 if device.type == "cuda" else 4
    # The stock model keeps the most: about 32 vectors in each block, and all its logits in fp32.
    per_token = size * 32 * model.layers * model.width + 12 * preset.data.vocabulary
    working = 4 * _parameters(preset) + sequences * model.context * per_token
    waiting = 12 * _parameters(preset) * len(names)
    host = _USABLE_SHARE * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if device.type != "cuda":
        return waiting + working < host
    card = _USABLE_SHARE * torch.cuda.get_device_properties(device).total_memory
    return waiting < host and 12 * _parameters(preset) + working < card
