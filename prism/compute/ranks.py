"""Sharing work among the processes that a launcher started."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from prism.errors import JobFailed, PrismError

Item = TypeVar("Item")
Result = TypeVar("Result")

_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_TASK_COUNTS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


class Ranks:
    """As it is, one process. `Runtime.start` joins several."""

    rank: int = 0
    count: int = 1
    patient_group: Any = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """This rank's part of a list of work."""
        return items[self.rank :: self.count]

    def map(
        self, work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]
    ) -> list[Result]:
        """`work` gives a result for each item of a share. Every rank gets them all, in order."""
        shares = self.each(lambda: work(self.share(items)))
        return [shares[n % self.count][n // self.count] for n in range(len(items))]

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


def refuse_unjoined_ranks() -> None:
    """Under a bare `srun` or `mpirun`, each process would write the same files alone."""
    for name in () if is_launched() else _TASK_COUNTS:
        if os.environ.get(name, "1") not in ("", "1"):
            raise PrismError(
                f"{name} is {os.environ[name]}, but no launcher joined these processes, so each "
                "would work alone. Start them with deepspeed or torchrun."
            )
