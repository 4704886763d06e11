"""The passes over a corpus, as Python calls or as commands, for a launcher to run on its ranks.

`folder` holds the inputs. Each rank leaves what it found in `out`, under its own number.
"""

import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

CONVERTING = {"head.prototypes": 32, "head.active": 4, "polish.batch_tokens": 255}
CONVERTING |= {"polish.learning_rate": 0.01, "hardware.precision": "fp32"}
TEMPLATE = "{context}"


@contextmanager
def counting_tokens():
    """Notes the size of each batch that any model embeds in this process."""
    from torch import nn

    sizes = []

    def note(module, inputs):
        if isinstance(module, nn.Embedding):
            sizes.append(inputs[0].numel())

    with nn.modules.module.register_module_forward_pre_hook(note):
        yield sizes


def calls(folder, out, all_ranks):
    """Each call's result, and the tokens that this process read for it."""
    import attribution
    import training
    from tests import world

    run, task, ranks = folder / "run", folder / "task.jsonl", {"all_ranks": all_ranks}
    changes = CONVERTING | {"seed": world.SEED}
    sizes = {"rows": 16, "queries": 4, "halves": 8, "row_tokens": 8}
    work = {
        "convert": lambda: training.convert(
            folder / "source", folder / "corpus", out / "converted", changes=changes, **ranks
        ),
        "evaluate": lambda: training.evaluate(
            run, data=folder / "text.jsonl", tasks=[task], template=TEMPLATE, **ranks
        ),
        "validate": lambda: attribution.validate(
            run, training.retrainer(run, passes=1), data=folder / "corpus", **sizes, **ranks
        ),
        "calibrate": lambda: (
            attribution.calibrate(
                run,
                training.read_task(task),
                template=TEMPLATE,
                text_tokens=200,
                most_damage=0.99,
                **ranks,
            ).report
        ),
        "index": lambda: attribution.build_index(out / "converted"),
    }
    found = {}
    for name, call in work.items():
        # The first rank alone reads the index's sample, which would be all of so short a text.
        with counting_tokens() as read, patch("attribution.index.geometry._FEWEST_MIXTURES", 256):
            found[name] = {"result": call(), "tokens": sum(read)}
    return found


def python(folder, out):
    import training

    found = {}
    if os.environ["RANK"] == "0":
        found["lone"] = training.evaluate(folder / "run", data=folder / "text.jsonl")
    return found | calls(folder, out, all_ranks=True)


def commands(folder, out):
    from prism_scripts.command import run_command
    from prism_scripts.convert import convert
    from prism_scripts.evaluate import evaluate
    from tests import world

    converting = [folder / "source", "--data", folder / "corpus", "--out", out / "converted"]
    converting += ["--seed", world.SEED, *(f"--set={k}={v}" for k, v in CONVERTING.items())]
    evaluating = [folder / "run", "--data", folder / "text.jsonl", "--task", folder / "task.jsonl"]
    found = {}
    for name, command, flags in (
        ("convert", convert, converting),
        ("evaluate", evaluate, [*evaluating, "--template", TEMPLATE]),
    ):
        with counting_tokens() as read:
            found[name] = {
                "status": run_command(command, [*map(str, flags), "--json"]),
                "tokens": sum(read),
            }
    return found


if __name__ == "__main__":
    # In place of this script's folder, whose `prism` and `training` would hide the packages.
    sys.path[0] = str(Path(__file__).parent.parent)
    way, folder, out = sys.argv[-3], *map(Path, sys.argv[-2:])
    found = {"python": python, "commands": commands}[way](folder, out)
    (out / f"rank-{os.environ['RANK']}.json").write_text(json.dumps(found))
