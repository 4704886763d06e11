"""`prism NAME ...` runs scripts/NAME.py."""

import sys
from importlib import import_module
from importlib.metadata import version

from prism_scripts.command import Command, run_command

JOBS = {
    "Get a model": {
        "demo": "train a small model, ask why it gives an answer, and forget that answer",
        "prepare": "turn text into a corpus",
        "train": "train a model, or resume or continue a run",
        "convert": "give a pretrained model a bank of prototypes",
        "index": "index a run's training text",
    },
    "Find the sources of what it writes": {
        "generate": "continue a prompt",
        "explain": "split each token's logit into prototypes, baseline and residual",
        "attribute": "trace a completion to the training text behind it",
        "audit": "trace many completions from a file, and total them by any field",
        "explore": "trace, read cards and edit in the browser, or write one query's page",
        "prototypes": "list or search prototypes, or show one's card",
        "label": "label the prototypes, by their words or by a language model",
    },
    "Clean its data": {
        "scan": "find planted behaviours and wrong answers among the records, with no query",
        "forget": "write a run without some records, with a receipt",
        "select": "keep or drop the records behind some questions, for the next training",
        "validate": "retrain, to prove one result or to measure how well attribution predicts",
    },
    "Edit it, and hand it on": {
        "suppress": "find a behaviour's prototypes, and write an edit that suppresses it",
        "calibrate": "fit a controller on a multiple-choice task",
        "edit": "scale, boost or clamp prototypes, or combine edits",
        "trace": "trace an edit, or one corrected answer, to text",
        "export": "write a model folder to share, with its edits",
    },
    "Check it": {
        "evaluate": "measure loss, faithfulness and task accuracy, or compare two runs",
        "harness": "run lm-eval's benchmarks",
        "check": "check a machine or cluster before a long run",
        "verify": "read all of a run's files, and name any that are damaged",
    },
}
COMMANDS = {name: summary for job in JOBS.values() for name, summary in job.items()}


def command_named(name: str) -> Command:
    return getattr(import_module(f"prism_scripts.{name}"), name)


def main() -> int:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in COMMANDS:
        return run_command(command_named(name), arguments)
    if name == "--version":
        print(version("prism-lm"))
        return 0
    if name not in ("-h", "--help"):
        print(f"error: no command {name!a}. Choose from {', '.join(COMMANDS)}.", file=sys.stderr)
        return 2
    print("usage: prism COMMAND ...\n\nLanguage models that show their sources.")
    for job, commands in JOBS.items():
        print(f"\n{job}")
        for command, summary in commands.items():
            print(f"  {command:<12}{summary}")
    print("\nEvery command takes --help and --json.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
