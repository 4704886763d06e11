"""Which process this is, its device, and the few things that processes do together."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from prism.errors import JobFailed, PrismError, first_line

Result = TypeVar("Result")
# Long enough for the first rank to tokenize a corpus. A rank that dies ends the wait at once.
PATIENCE = timedelta(days=7)
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_TASK_COUNTS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_TIME_TO_MEET = timedelta(minutes=15)
# Elements in a temporary: small enough to stay in a CPU's cache, large enough to fill a GPU.
_CHUNK_ELEMENTS = {"cpu": 1 << 19}
_ACCELERATOR_CHUNK_ELEMENTS = 1 << 26


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # Without instructions for it, a CPU is slower in bf16 than in fp32.
    return device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()


@dataclass(frozen=True)
class Runtime:
    """One process of `count`. `patient_group` waits out slow disk work by another rank."""

    device: torch.device
    rank: int = 0
    count: int = 1
    patient_group: Any = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        return self._reduce(tensor, "SUM")

    def max(self, tensor: Tensor) -> Tensor:
        return self._reduce(tensor, "MAX")

    def _reduce(self, tensor: Tensor, operation: str) -> Tensor:
        if self.count > 1:
            tensor = tensor.clone()
            dist.all_reduce(tensor, getattr(dist.ReduceOp, operation))
        return tensor

    def each(self, work: Callable[[], Result]) -> list[Result]:
        """Run `work` on every rank. If one fails, all raise its error, so none is left waiting."""
        outcome: Any
        try:
            outcome = work()
        except PrismError as error:
            outcome = error
        except OSError as error:
            place = f"{error.filename}: " if error.filename else ""
            outcome = JobFailed(
                f"{place}{error.strerror or error}. What was saved before is kept. "
                "Free some space or mend the folder, then run the same command."
            )
        outcomes = [outcome] * self.count
        if self.count > 1:
            dist.all_gather_object(outcomes, outcome, group=self.patient_group)
        for outcome in outcomes:
            if isinstance(outcome, PrismError):
                raise outcome
        return outcomes

    def leader(self, work: Callable[[], Result]) -> Result:
        """Run `work` on the first rank, and hand every rank its result or its error."""
        result: Any = self.each(lambda: work() if self.leads else None)[0]
        return result


def is_launched() -> bool:
    return all(name in os.environ for name in _LAUNCHER_VARIABLES)


def lone_rank() -> Runtime:
    for name in _TASK_COUNTS:
        if os.environ.get(name, "1") not in ("", "1"):
            raise PrismError(
                f"{name} is {os.environ[name]}, but no launcher joined these processes, so each "
                "would work alone. Start them with deepspeed or torchrun."
            )
    return Runtime(default_device())


def share_cores() -> None:
    """torchrun limits each rank's threads. deepspeed does not, and they then fight over cores."""
    if "OMP_NUM_THREADS" not in os.environ:
        ranks_here = int(os.environ.get("LOCAL_SIZE", "1"))
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks_here))


@contextmanager
def meeting() -> Iterator[None]:
    """Around the making of process groups. Ranks exchange messages by Gloo, on GPUs too."""
    try:
        yield
    except RuntimeError as error:
        if "gloo" in str(error).lower():
            # By default Gloo listens where the host's name points, which is often loopback.
            remedy = "Set GLOO_SOCKET_IFNAME to the network interface that joins the nodes"
        elif isinstance(error, dist.DistError):
            remedy = "Give the launcher a free --master_port that all nodes reach"
        else:
            raise
        place = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise PrismError(
            f"the ranks could not meet at {place} ({first_line(error)}). {remedy}."
        ) from None


@cache
def _joined_group() -> Any:
    share_cores()
    with meeting():
        if not dist.is_initialized():
            dist.init_process_group("gloo", timeout=_TIME_TO_MEET)
        return dist.new_group(backend="gloo", timeout=PATIENCE)


def independent_ranks() -> Runtime:
    """Each has its own device, and they exchange only messages (`each` and `leader`)."""
    if not is_launched():
        return lone_rank()
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    group = _joined_group()
    return Runtime(default_device(), dist.get_rank(), dist.get_world_size(), group)


def chunks(rows: int, row_elements: int, device: torch.device, least: int = 1) -> list[slice]:
    budget = _CHUNK_ELEMENTS.get(device.type, _ACCELERATOR_CHUNK_ELEMENTS)
    step = max(least, budget // row_elements)
    return [slice(start, start + step) for start in range(0, rows, step)]


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The precision for large matrix products: autocast's if it is on, or the tensor's own."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype
