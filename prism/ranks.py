"""Which process this is, its device, and the few things that processes do together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from prism.errors import JobFailed, PrismError

Result = TypeVar("Result")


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
class Ranks:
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
