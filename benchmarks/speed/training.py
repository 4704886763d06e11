"""Training steps: whole where the contenders fit in memory, and otherwise composed from parts."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from benchmarks.speed.contenders import CONTENDERS, Contender
from benchmarks.speed.memory import on_device, peak_bytes
from benchmarks.speed.presets import changed
from benchmarks.turns import Times, speed_against, summary, take_turns

# A model with this vocabulary and no bank is its blocks, and next to nothing else.
_NO_VOCABULARY = 16
_USABLE_SHARE = 0.8


def training(
    preset: Any, device: torch.device, rows: int, rounds: int, peak_flops: float | None
) -> dict[str, Any]:
    """A step is one micro-batch of random tokens, with clipping and the optimizer's update."""
    is_whole = _fits(preset, device, rows)
    times, peaks = (_whole if is_whole else _composed)(preset, device, rows, rounds)
    tokens = rows * preset.model.context
    speeds = {name: summary([tokens / one for one in seconds]) for name, seconds in times.items()}
    flops = _flops_per_token(preset) * speeds["prism"]["median"]
    return {
        "composed": not is_whole,
        "rows": rows,
        "rounds": rounds,
        "tokens_per_second": speeds,
        "peak_bytes": peaks,
        "speed_against_dense": {name: speed_against(times, name, "dense") for name in times},
        "speed_against_stock": speed_against(times, "prism", "stock"),
        "memory_against_dense": {name: peak / peaks["dense"] for name, peak in peaks.items()},
        "flops_per_second": flops,
        "utilisation": peak_flops and flops / peak_flops,
    }


def _whole(
    preset: Any, device: torch.device, rows: int, rounds: int, names: Iterable[str] = CONTENDERS
) -> tuple[Times, dict[str, int]]:
    draw = torch.Generator().manual_seed(0)
    shape = (rows, preset.model.context + 1)
    tokens_BL = torch.randint(preset.vocabulary, shape, generator=draw).to(device)
    contenders: dict[str, Contender] = {}

    def turn(name: str) -> AbstractContextManager[None]:
        if name not in contenders:
            contenders[name] = CONTENDERS[name](preset, device)
        return on_device(contenders[name], device)

    def step(name: str) -> float:
        return contenders[name].step(tokens_BL)

    times, peaks = take_turns({name: partial(step, name) for name in names}, rounds, turn), {}
    for name, contender in contenders.items():
        with turn(name):
            peaks[name] = peak_bytes(contender, tokens_BL)
    return times, peaks


def _composed(
    preset: Any, device: torch.device, rows: int, rounds: int
) -> tuple[Times, dict[str, int]]:
    """A model of one block at full width, with its head and output layer, plus the other blocks."""
    times, peaks = _whole(changed(preset, model={"layers": 1}), device, rows, rounds)
    (block_times, one), (_, two) = (
        _whole(bare, device, rows, turns, ("dense", "stock"))
        for bare, turns in (
            (changed(preset, _NO_VOCABULARY, model={"layers": 1}), rounds),
            (changed(preset, _NO_VOCABULARY, model={"layers": 2}), 0),
        )
    )
    others = preset.model.layers - 1
    for name in times:
        kind = "stock" if name == "stock" else "dense"
        times[name] = [a + others * b for a, b in zip(times[name], block_times[kind], strict=True)]
        peaks[name] += others * (two[kind] - one[kind])
    return times, peaks


def _parameters(preset: Any) -> int:
    """In matrices. The two architectures' blocks are about the same size."""
    return (12 * preset.model.layers * preset.model.width + preset.vocabulary) * preset.model.width


def _flops_per_token(preset: Any) -> int:
    """The dense model's, with causal attention counted as half of the whole square."""
    model = preset.model
    return 6 * _parameters(preset) + 6 * model.layers * model.width * model.context


def _fits(preset: Any, device: torch.device, rows: int) -> bool:
    model, size = preset.model, 2 if device.type == "cuda" else 4
    # The stock model keeps the most: about 32 vectors in each block, and all its logits in fp32.
    per_token = size * 32 * model.layers * model.width + 12 * preset.vocabulary
    working = 4 * _parameters(preset) + rows * model.context * per_token
    waiting = 12 * _parameters(preset) * len(CONTENDERS)
    host = _USABLE_SHARE * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if device.type != "cuda":
        return waiting + working < host
    card = _USABLE_SHARE * torch.cuda.get_device_properties(device).total_memory
    return waiting < host and 12 * _parameters(preset) + working < card
