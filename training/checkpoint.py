"""Checkpoints as whole fp32 tensors in safetensors files.

DeepSpeed's own checkpoints are pickles, tied to a world size and a stage. These open under any
launcher, stage or number of ranks, and run no code.
"""

import errno
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from prism.errors import JobFailed, first_line
from prism.storage import (
    PARTIAL,
    checksum,
    damaged,
    fault_in,
    finish_writing,
    partial_name,
    read_manifest,
    remove,
    write_manifest,
)
from training.engine import MOMENTS, Engine

MANIFEST = "checkpoint.json"
RESUME_EARLIER = "Remove it to resume from the one before"
_FILE_ELEMENTS = 1 << 26


def saved_checkpoints(folder: Path) -> list[Path]:
    """Oldest first. A folder has its final name only once it is whole."""
    return sorted(path for path in folder.glob("step-*") if path.name[5:].isdigit())


def _entries(engine: Engine) -> Iterator[tuple[str, nn.Parameter, str | None]]:
    """What is frozen is not saved: the parent has it."""
    for name, parameter in engine.objective.model.named_parameters():
        for moment in (None, *MOMENTS) if parameter.requires_grad else ():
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
    runtime = engine.runtime
    final = folder / f"step-{step:09}"
    unfinished = partial_name(final)

    def begin() -> None:
        for leftover in folder.glob(f"step-*{PARTIAL}"):
            remove(leftover)
        unfinished.mkdir(parents=True)

    def finish(files: int) -> None:
        manifest = {"step": step, "files": files, "checksums": written}
        write_manifest(unfinished / MANIFEST, "checkpoint", manifest)
        unfinished.rename(final)
        for outdated in saved_checkpoints(folder)[:-keep]:
            remove(outdated.rename(partial_name(outdated)))

    def write(mine: tuple[Path, dict[str, Tensor]] | None) -> None:
        for some in runtime.each(partial(_write, mine, step)):
            written.update(some)

    written: dict[str, str] = {}
    runtime.leader(begin)
    try:
        # Each rank keeps one file in turn, then all write at once.
        files = 0
        mine = None
        for files, tensors in enumerate(_files(engine), 1):
            if (files - 1) % runtime.count == runtime.rank:
                mine = (unfinished / f"{files:05}.safetensors", _on_cpu(tensors))
            if files % runtime.count == 0:
                write(mine)
                mine = None
        write(mine)
        runtime.leader(partial(finish, files))
    except JobFailed:
        if runtime.leads:
            remove(unfinished)
        raise


def _on_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}


def _write(file: tuple[Path, dict[str, Tensor]] | None, step: int) -> dict[str, str]:
    if file is None:
        return {}
    path, tensors = file
    for key, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise diverged(key, step)
    try:
        save_file(tensors, path)
    except SafetensorError as error:
        raise OSError(errno.EIO, first_line(error), str(path)) from None
    finish_writing(path)
    return {path.name: checksum(path)}


def diverged(what: str, step: int) -> JobFailed:
    return JobFailed(
        f"{what} is not finite at step {step}. Training stopped, and earlier checkpoints are kept. "
        "Start a new run with a lower optimizer.learning_rate, or resume with "
        "hardware.precision=fp32."
    )


@torch.no_grad()
def load_checkpoint(path: Path, engine: Engine) -> int:
    """Restore an engine that has taken a step, and so has moments to overwrite. Gives the step."""
    manifest = read_manifest(path / MANIFEST, "checkpoint")

    def check_share() -> None:
        for name, expected in engine.runtime.share(list(manifest["checksums"].items())):
            if fault := fault_in(path / name, expected):
                raise damaged(path, f"{name}: {fault}", RESUME_EARLIER)

    engine.runtime.each(check_share)
    try:
        file_of: dict[str, safe_open] = {}
        for number in range(1, manifest["files"] + 1):
            file = safe_open(path / f"{number:05}.safetensors", "pt")
            file_of |= dict.fromkeys(file.keys(), file)
        for key, parameter, moment in _entries(engine):
            engine.write(parameter, file_of[key].get_tensor(key), moment)
        for key, buffer in _buffers(engine).items():
            buffer.copy_(file_of[key].get_tensor(key))
    except (OSError, SafetensorError, KeyError) as error:
        raise damaged(path, error, RESUME_EARLIER) from None
    engine.set_steps_taken(manifest["step"])
    return manifest["step"]
