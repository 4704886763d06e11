"""Measure a run's loss, faithfulness and task accuracy, or compare two runs."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from prism.console.command import Report, run_command
from prism.console.flags import Parser
from training.readers.options import EvaluationOptions
from training.settings import add_flags, given_flags


def work(arguments: Namespace) -> Report:
    from prism.console.runs import evaluation_view
    from training import evaluate
    from training.readers.origins import named_paths

    result = evaluate(
        arguments.run,
        data=arguments.data and named_paths(arguments.data),
        tasks=arguments.tasks,
        against=arguments.other,
        edits=arguments.edits,
        all_ranks=True,
        **given_flags(arguments, EvaluationOptions),
    )
    return Report(result, evaluation_view(result))


def main(argv: list[str] | None = None) -> int:
    parser = Parser("evaluate", __doc__)
    parser.add_run()
    parser.add_edits()
    add = parser.add_argument
    add("other", metavar="OTHER", type=Path, nargs="?", help="a second run to compare it with")
    parser.add_data(required=False)
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    add("--task", dest="tasks", metavar="FILE", help="multiple choice", **several)
    add_flags(parser, EvaluationOptions, "reading and scoring")
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
