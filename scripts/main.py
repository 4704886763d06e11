"""`prism NAME ...` runs scripts/NAME.py."""

import sys
from importlib import import_module

COMMANDS = {
    "demo": "train a small model on Python's own documentation, and trace its output",
    "prepare": "turn text into a corpus",
    "train": "train a model, or resume or continue a run",
    "convert": "give a pretrained model a bank of prototypes",
    "check": "check a machine or cluster before a long run",
    "verify": "read all of a run's files, and name any that are damaged",
    "index": "index a run's training text",
    "generate": "continue a prompt",
    "explain": "split each token's logit into prototypes, baseline and residual",
    "attribute": "trace a completion to the training text behind it",
    "audit": "trace many completions from a file, and total them by any field",
    "scan": "find planted behaviours and wrong answers among the records, with no query",
    "select": "keep or drop the records behind some questions, for the next training",
    "validate": "retrain, to prove one result or to measure how well attribution predicts",
    "prototypes": "list or search prototypes, or show one's card",
    "explore": "trace, read cards and edit in the browser, or write one query's page",
    "label": "label the prototypes, by their words or by a language model",
    "calibrate": "fit a controller on a multiple-choice task",
    "suppress": "find a behaviour's prototypes, and write an edit that suppresses it",
    "edit": "scale, boost or clamp prototypes, or combine edits",
    "trace": "trace an edit, or one corrected answer, to text",
    "export": "write a model folder to share, with its edits",
    "evaluate": "measure loss, faithfulness and task accuracy, or compare two runs",
    "harness": "run lm-eval's benchmarks",
}


def main() -> int:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in COMMANDS:
        return import_module(f"prism_scripts.{name}").main(arguments)
    if name == "--version":
        from prism import __version__

        print(__version__)
        return 0
    if name not in ("-h", "--help"):
        print(f"error: no command {name!a}. Choose from {', '.join(COMMANDS)}.", file=sys.stderr)
        return 2
    print("usage: prism COMMAND ...\n\nLanguage models that show their sources.\n")
    for command, summary in COMMANDS.items():
        print(f"  {command:<12}{summary}")
    print("\nEvery command takes --help and --json.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
