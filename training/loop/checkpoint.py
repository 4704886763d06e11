"""An engine's weights, moments and buffers, to a checkpoint and back."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from training.checkpoints import read_checkpoint, write_checkpoint
from training.loop.engine import Engine

# A quarter of a gigabyte. A rank holds one file at a time.
_FILE_ELEMENTS = 1 << 26


def _entries(engine: Engine) -> Iterator[tuple[str, nn.Parameter, str | None]]:
    """What is frozen is not saved: the parent has it."""
    for name, parameter in engine.objective.model.named_parameters():
        if parameter.requires_grad:
            for moment in (None, *engine.optimizer.moments(parameter)):
                yield f"{moment or 'weight'}/{name}", parameter, moment


def _buffers(engine: Engine) -> dict[str, Tensor]:
    """The head's alone. A backbone's follow from its config, and their names change."""
    head = engine.objective.model.head
    return {f"buffer/{name}": b for name, b in head.named_buffers("head")} if head else {}


def _files(engine: Engine) -> Iterator[dict[str, Tensor]]:
    """All ranks gather each file's tensors together; no rank holds more than one file."""
    tensors = _buffers(engine)
    for key, parameter, moment in _entries(engine):
        tensors[key] = engine.read(parameter, moment)
        if sum(tensor.numel() for tensor in tensors.values()) >= _FILE_ELEMENTS:
            yield tensors
            tensors = {}
    if tensors:
        yield tensors


def save_checkpoint(folder: Path, engine: Engine, step: int, keep: int) -> None:
    write_checkpoint(folder, _files(engine), step, keep, engine.runtime)


@torch.no_grad()
def load_checkpoint(path: Path, engine: Engine) -> int:
    """Restore an engine that has taken a step, and so has moments to overwrite. Gives the step."""
    step, tensor = read_checkpoint(path, engine.runtime)
    for key, parameter, moment in _entries(engine):
        engine.write(parameter, tensor(key), moment)
    for key, buffer in _buffers(engine).items():
        buffer.copy_(tensor(key))
    engine.set_steps_taken(step)
    return step
