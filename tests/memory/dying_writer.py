"""`prism train`, where the second rank gets SIGKILL in a memory's 25th step."""

import os
import signal
import sys
from itertools import count

from prism_scripts.command import run_command
from prism_scripts.train import train
from training.memory.writer import Writer

stepped, steps = Writer._stepped, count(1)


def dying(writer, *arguments):
    if writer.runtime.rank == 1 and next(steps) == 25:
        os.kill(os.getpid(), signal.SIGKILL)
    return stepped(writer, *arguments)


Writer._stepped = dying
sys.exit(run_command(train))
