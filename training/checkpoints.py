"""Checkpoints as whole fp32 tensors in safetensors files.

DeepSpeed's own checkpoints are pickles, tied to a world size and a stage. These open under any
launcher, stage or number of ranks, and run no code.
"""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from prism.compute.runtime import Runtime
from prism.errors import JobFailed, first_line
from prism.storage.checksums import checksum, fault_in
from prism.storage.files import damaged, finish_writing, partial_name, remove
from prism.storage.manifests import read_manifest, write_manifest

MANIFEST = "checkpoint.json"
RESUME_EARLIER = "Remove it to resume from the one before"


def saved_checkpoints(folder: Path) -> list[Path]:
    """Oldest first. A folder has its final name only once it is whole."""
    return sorted(path for path in folder.glob("step-*") if path.name[5:].isdigit())


def write_checkpoint(
    folder: Path, contents: Iterator[dict[str, Tensor]], step: int, keep: int, runtime: Runtime
) -> None:
    """Every rank gives the same `contents`: each file's tensors."""
    final = folder / f"step-{step:09}"
    unfinished = partial_name(final)

    def begin() -> None:
        for leftover in folder.glob("step-*partial"):
            remove(leftover)
        unfinished.mkdir(parents=True)

    def finish() -> None:
        manifest = {"step": step, "files": len(written), "checksums": written}
        write_manifest(unfinished / MANIFEST, "checkpoint", manifest)
        unfinished.rename(final)
        for outdated in saved_checkpoints(folder)[:-keep]:
            remove(outdated.rename(partial_name(outdated)))

    written: dict[str, str] = {}
    files = enumerate(contents, 1)
    runtime.leader(begin)
    try:
        while True:
            # Each rank keeps one of the next few files, then all write at once.
            mine = None
            for rank, (number, tensors) in enumerate(islice(files, runtime.count)):
                if rank == runtime.rank:
                    on_cpu = {key: one.detach().cpu().contiguous() for key, one in tensors.items()}
                    mine = (unfinished / f"{number:05}.safetensors", on_cpu)
            if not any(by_rank := runtime.each(partial(_write, mine, step))):
                break
            written.update(item for some in by_rank for item in some.items())
        runtime.leader(finish)
    except JobFailed:
        if runtime.leads:
            remove(unfinished)
        raise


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


def read_checkpoint(path: Path, runtime: Runtime) -> tuple[int, Callable[[str], Tensor]]:
    """Its step, and a function that reads one tensor."""
    manifest = read_manifest(path / MANIFEST, "checkpoint")

    def check_share() -> None:
        for name, expected in runtime.share(list(manifest["checksums"].items())):
            if fault := fault_in(path / name, expected):
                raise damaged(path, f"{name}: {fault}", RESUME_EARLIER)

    @contextmanager
    def reading() -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError, KeyError) as error:
            raise damaged(path, error, RESUME_EARLIER) from None

    def tensor(key: str) -> Tensor:
        with reading():
            return file_of[key].get_tensor(key)

    runtime.each(check_share)
    file_of: dict[str, safe_open] = {}
    with reading():
        for number in range(1, manifest["files"] + 1):
            file = safe_open(path / f"{number:05}.safetensors", "pt")
            file_of |= dict.fromkeys(file.keys(), file)
    return manifest["step"], tensor
