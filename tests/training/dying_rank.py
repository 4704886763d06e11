"""`prism train`, where one rank gets SIGKILL in `step:N` or `save:N`, or SIGTERM in `stop:N`."""

import os
import signal
import sys

from prism_scripts.train import main

from training import checkpoints, loop

[moment] = [argument for argument in sys.argv if argument.startswith(("step:", "save:", "stop:"))]
sys.argv.remove(moment)
learn, write = loop.Trainer._learn, checkpoints._write


def dying_learn(trainer, *arguments):
    if moment == f"step:{trainer.step}" and trainer.ranks.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    if moment == f"stop:{trainer.step}" and trainer.ranks.rank == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    return learn(trainer, *arguments)


def dying_write(file, step):
    write(file, step)
    if moment == f"save:{step}" and file is not None:
        os.truncate(file[0], file[0].stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)


loop.Trainer._learn, checkpoints._write = dying_learn, dying_write
sys.exit(main())
