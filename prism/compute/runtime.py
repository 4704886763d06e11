"""The device, the precision and the ranks on which a pass over a corpus runs.

accelerate joins the ranks that `deepspeed`, `torchrun` or `accelerate launch` started, and gives
each its device. Training joins through DeepSpeed first (training/loop/zero.py), then comes here.
"""

import atexit
import contextvars
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from prism.compute.ranks import Item, Ranks, Result, is_launched
from prism.errors import PrismError, first_line
from prism.terminal import log

PRECISION_VARIABLE = "PRISM_PRECISION"
# A scheduler can start nodes minutes apart.
_TIME_TO_MEET = timedelta(minutes=15)
# Long enough for the first rank to tokenize a corpus. A rank that dies ends the wait at once.
_PATIENCE = timedelta(days=7)
# Elements in a temporary: small enough to stay in a CPU's cache, large enough to fill a GPU.
_CHUNK_ELEMENTS = {"cpu": 1 << 19, "gpu": 1 << 26}
# A batch ends at a sequence under this share of its longest, once it has enough tokens.
_LEAST_SHARE = 0.85
_FEWEST_TOKENS = 512
# Threads share Python's lock, and each holds a batch of queries in memory.
_MOST_THREADS = 4
_THREAD_BATCH = 12


@dataclass(frozen=True)
class Runtime(Ranks):
    """One process of `count`. `Runtime(device)` works alone and in fp32, as queries do.

    `patient_group` waits out another rank's slow work. It is None if no launcher is involved.
    """

    device: torch.device
    rank: int = 0
    count: int = 1
    patient_group: Any = None
    bf16: bool = False

    @classmethod
    def start(cls, precision: str, all_ranks: bool) -> "Runtime":
        """With `all_ranks`, every process that a launcher started must make this call."""
        runtime = _join() if all_ranks and is_launched() else cls(default_device())
        return runtime.at(precision)

    def at(self, precision: str) -> "Runtime":
        return replace(self, bf16=uses_bf16(precision, self.device))

    def alone(self) -> "Runtime":
        """For work that this rank does with no other."""
        return Runtime(self.device, bf16=self.bf16)

    @property
    def precision(self) -> str:
        return "bf16" if self.bf16 else "fp32"

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    @contextmanager
    def tf32(self) -> Iterator[None]:
        """For the products that stay out of bf16, such as the readout's."""
        if not self.bf16 or self.device.type != "cuda":
            yield
            return
        matmul = torch.backends.cuda.matmul
        before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
        try:
            yield
        finally:
            matmul.fp32_precision = before

    def sum(self, tensor: Tensor) -> Tensor:
        return self._reduce(tensor, dist.ReduceOp.SUM)

    def max(self, tensor: Tensor) -> Tensor:
        return self._reduce(tensor, dist.ReduceOp.MAX)

    def _reduce(self, tensor: Tensor, operation: Any) -> Tensor:
        if self.count > 1:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(tensor, operation)
        return tensor


def default_device() -> torch.device:
    """Not accelerate's choice, which may be Apple's MPS: that has no float64."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    _warn_of_idle_gpus()
    return torch.device("cpu")


@cache
def _warn_of_idle_gpus() -> None:
    """torch counts GPUs through the driver's own library, so it sees those that it cannot use."""
    if count := torch.cuda.device_count():
        log.warning(
            f"This runs on the CPU, though there are {count} GPU(s). torch {torch.__version__} is "
            f"built for CUDA {torch.version.cuda}, and the driver may be too old for that. Update "
            "the driver, or install torch for the CUDA version that nvidia-smi shows."
        )


def batch_tokens(device: torch.device) -> int:
    """How many tokens to read at once when there is no gradient."""
    return 4096 if device.type == "cpu" else 32_768


def by_length(lengths: np.ndarray, device: torch.device) -> list[np.ndarray]:
    """The numbers of some sequences, in batches of like length."""
    waiting = np.argsort(-lengths, kind="stable")
    batches = []
    while len(waiting):
        longest = lengths[waiting[0]]
        alike = np.count_nonzero(lengths[waiting[: batch_tokens(device)]] >= _LEAST_SHARE * longest)
        count = min(batch_tokens(device) // longest, max(alike, _FEWEST_TOKENS // longest)) or 1
        batches.append(waiting[:count])
        waiting = waiting[count:]
    return batches


def uses_bf16(precision: str, device: torch.device) -> bool:
    """The environment decides "auto" if it says, and otherwise the hardware does."""
    if precision == "auto":
        precision = os.environ.get(PRECISION_VARIABLE) or "auto"
    if precision not in ("auto", "fp32", "bf16"):
        raise PrismError(f'{PRECISION_VARIABLE} is "{precision}". Set it to fp32, bf16 or auto.')
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # Without instructions for it, a CPU is slower in bf16 than in fp32.
    return device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()


@cache
def _join() -> Runtime:
    from accelerate import PartialState
    from accelerate.utils import patch_environment

    if "OMP_NUM_THREADS" not in os.environ:
        # torchrun limits each rank's threads. deepspeed does not, and they then fight over cores.
        ranks_here = int(os.environ.get("LOCAL_SIZE", "1"))
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks_here))
    # Unless told that the ranks are on a CPU, accelerate leaves each of them alone, in silence.
    on_cpu = not torch.cuda.is_available()
    with meeting(), patch_environment(omp_num_threads=torch.get_num_threads()):
        state = PartialState(cpu=on_cpu, timeout=_TIME_TO_MEET)
        if state.num_processes != int(os.environ["WORLD_SIZE"]):
            raise PrismError(
                f"{state.num_processes} processes joined, but WORLD_SIZE is "
                f"{os.environ['WORLD_SIZE']}. Check the launcher's arguments."
            )
        patient_group = dist.new_group(backend="gloo", timeout=_PATIENCE)
    # A group's threads would outlive the interpreter, and now and then abort a finished job.
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    device = default_device() if on_cpu else state.device
    return Runtime(device, state.process_index, state.num_processes, patient_group)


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


class _PlainAttention:
    """A context in which attention is not fused, so that its gradient is right.

    A fused kernel recomputes its weights going backward. Where scores are as large as Pythia's, the
    rounding in that is larger than the gradient itself. torch's switch is the whole process's, so
    the threads that are inside are counted.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside = 0
        self._switch = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._switch.enter_context(sdpa_kernel(SDPBackend.MATH))
            self._inside += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._switch.close()


plain_attention = _PlainAttention()


def chunks(rows: int, row_elements: int, device: torch.device, least: int = 1) -> list[slice]:
    step = max(least, _CHUNK_ELEMENTS["cpu" if device.type == "cpu" else "gpu"] // row_elements)
    return [slice(start, start + step) for start in range(0, rows, step)]


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The precision for large matrix products: autocast's if it is on, or the tensor's own."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def in_threads(
    work: Callable[[list[Item]], Iterable[Result]], items: list[Item]
) -> Iterator[Result]:
    """Work on a few batches side by side. Results come in order, not far ahead of the reader.

    Half of a query's work is in NumPy, on one core. So a few threads, each with a share of torch's
    cores, are faster than one with all of them.
    """
    cores = torch.get_num_threads()
    batches = [items[at : at + _THREAD_BATCH] for at in range(0, len(items), _THREAD_BATCH)]
    if (threads := min(cores, _MOST_THREADS, len(batches))) < 2:
        for batch in batches:
            yield from work(batch)
        return

    def run(batch: list[Item]) -> list[Result]:
        return list(work(batch))

    def share_cores() -> None:
        # The first call sets this thread to the process's number, and would undo the second.
        torch.get_num_threads()
        torch.set_num_threads(cores // threads)

    waiting: deque[Future[list[Result]]] = deque()
    try:
        with ThreadPoolExecutor(threads, initializer=share_cores) as pool:
            for batch in batches:
                waiting.append(pool.submit(contextvars.copy_context().run, run, batch))
                if len(waiting) > threads:
                    yield from waiting.popleft().result()
            while waiting:
                yield from waiting.popleft().result()
    finally:
        torch.set_num_threads(cores)
