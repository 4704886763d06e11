"""Trace an edit to text: the prototypes that it moves, or those behind one item's answer."""

import sys
from argparse import Namespace
from functools import reduce
from operator import add

from prism.console.command import Report, run_command
from prism.console.flags import Parser, named
from prism.errors import PrismError
from training.readers.options import NOT_FOR_TASKS, TaskOptions
from training.settings import add_flags, given_flags


def work(arguments: Namespace) -> Report:
    from prism.edits.edit import as_edits
    from training import read_task

    if not arguments.edits:
        raise PrismError("give the edit to trace, with --edit. See: prism trace --help")
    edit = reduce(add, as_edits(arguments.edits))
    task = arguments.task and read_task(arguments.task, **given_flags(arguments, TaskOptions))
    from attribution import trace_edit
    from prism.console.edits import trace_view

    settings = named(arguments, "item", "template", "top", "text_tokens")
    trace = trace_edit(arguments.run, edit, task=task, **settings)
    return Report(trace, trace_view(trace))


def main(argv: list[str] | None = None) -> int:
    parser = Parser("trace", __doc__)
    parser.add_run()
    parser.add_edits("the edit to trace")
    flag = parser.add_argument
    flag("--task", metavar="FILE", help="a multiple-choice file")
    flag("--item", metavar="N", type=int, help="the item in it, counted from 1")
    flag("--template", metavar="TEXT", help="the prompt (default: the one that it was fitted with)")
    parser.add_top(5, "prototypes")
    parser.add_text_tokens()
    add_flags(parser, TaskOptions, "reading tasks", without=NOT_FOR_TASKS)
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
