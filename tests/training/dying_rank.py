"""`prism train`, where one rank gets SIGKILL in `step:N`, `save:N` or `polish:`, or SIGTERM in
`stop:N`. Before polishing, it prints how many optimizers each rank still holds."""

import gc
import os
import signal
import sys

import torch

from prism.compute.runtime import Runtime
from prism_scripts.command import run_command
from prism_scripts.train import train
from training import checkpoints, job
from training.loop import checkpoint
from training.loop.trainer import Trainer

[moment] = [one for one in sys.argv if one.startswith(("step:", "save:", "stop:", "polish:"))]
sys.argv.remove(moment)
# Several files for each rank, as a large model has.
checkpoint._FILE_ELEMENTS = 12_000
learn, write, polish = Trainer._learn, checkpoints._write, job.polish


def dying_learn(trainer, *arguments):
    if zero := getattr(trainer.engine, "_engine", None):
        waits = zero.data_parallel_group._get_backend(torch.device("cpu")).options._timeout
        assert waits.total_seconds() == 60 * trainer.config.hardware.timeout_minutes
    if moment == f"step:{trainer.step}" and trainer.runtime.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    if moment == f"stop:{trainer.step}" and trainer.runtime.rank == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    return learn(trainer, *arguments)


def dying_write(file, step):
    written = write(file, step)
    if moment == f"save:{step}" and file is not None:
        os.truncate(file[0], file[0].stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)
    return written


def dying_polish(*arguments):
    [runtime] = [one for one in arguments if isinstance(one, Runtime)]
    held = runtime.each(
        lambda: sum(issubclass(type(one), torch.optim.Optimizer) for one in gc.get_objects())
    )
    runtime.leader(lambda: print(f"optimizers held: {held}", flush=True))
    if moment == "polish:" and runtime.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return polish(*arguments)


Trainer._learn, checkpoints._write, job.polish = dying_learn, dying_write, dying_polish
sys.exit(run_command(train))
