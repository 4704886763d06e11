"""Fit a sparse controller on a multiple-choice task, with the model frozen, and trace it."""

import sys
from argparse import Namespace

from prism.console.command import Report, run_command
from prism.console.flags import Parser, named
from training.readers.options import NOT_FOR_TASKS, TaskOptions
from training.settings import add_flags, given_flags


def work(arguments: Namespace) -> Report:
    from training import read_task

    options = given_flags(arguments, TaskOptions)
    task = read_task(arguments.task, **options)
    test = arguments.test and read_task(arguments.test, **options)
    from attribution import calibrate
    from prism.console.edits import calibration_view
    from prism.runtime import Runtime

    settings = named(arguments, "template", "scoring", "most_damage", "text_tokens", "seed")
    found = calibrate(arguments.run, task, test=test, all_ranks=True, **settings)
    Runtime.start("fp32", all_ranks=True).leader(lambda: found.edit.save(arguments.out))
    return Report(found.report, calibration_view(found.report, arguments.out))


def main(argv: list[str] | None = None) -> int:
    parser = Parser("calibrate", __doc__)
    parser.add_run()
    add = parser.add_argument
    add("--task", metavar="FILE", required=True, help="the items to fit on")
    parser.add_new_edit()
    add("--test", metavar="FILE", help="the items to measure on (default: a fifth of --task)")
    add("--template", metavar="TEXT", help=r'the prompt (default: "Question: {context}\nAnswer:")')
    add("--scoring", choices=("plain", "normalised"), help="to fit for (default: the better)")
    parser.add_most_damage(0.25)
    parser.add_text_tokens()
    add("--seed", metavar="N", type=int, default=0, help="for splitting the items")
    add_flags(parser, TaskOptions, "reading tasks", without=NOT_FOR_TASKS)
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
