"""Commands from a cold start of Python, with their files in the system's cache."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.turns import summary, take_turns

_QUESTION = ("--prompt", "The Nile flows", "--completion", " north")


def starting(run: Path, rounds: int) -> dict[str, Any]:
    """`run` has an index. The floor imports torch and the class of the run's backbone."""
    kind = json.loads((run / "model" / "config.json").read_bytes())["text_config"]["model_type"]
    prism = Path(sys.executable).with_name("prism")
    commands = {
        "help": [prism, "--help"],
        "command_help": [prism, "train", "--help"],
        "floor": [
            sys.executable,
            "-c",
            f"import torch, transformers.models.{kind}.modeling_{kind}",
        ],
        "attribute": [prism, "attribute", run, *_QUESTION],
    }
    start = partial(subprocess.run, check=True, capture_output=True)
    times = take_turns({name: partial(start, line) for name, line in commands.items()}, rounds)
    times["attribute_over_floor"] = [
        whole - floor for whole, floor in zip(times["attribute"], times["floor"], strict=True)
    ]
    return {"rounds": rounds, "seconds": {name: summary(one) for name, one in times.items()}}
