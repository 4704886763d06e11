"""Run lm-eval's benchmarks on a run: by default, the seven that the paper reports."""

import sys
from argparse import Namespace
from pathlib import Path

from prism.console.command import Report, run_command
from prism.console.flags import Parser
from prism.limits import check_count

PAPER_TASKS = "hellaswag,openbookqa,winogrande,arc_easy,arc_challenge,boolq,piqa"


def work(arguments: Namespace) -> Report:
    from prism.console.runs import harness_view
    from training.evaluation.harness import run_harness

    check_count("batch_size", arguments.batch_size, 100_000)
    if arguments.limit is not None:
        check_count("limit", arguments.limit, 10**9)
    result = run_harness(
        arguments.run,
        arguments.tasks.replace(",", " ").split(),
        arguments.include_path,
        arguments.limit,
        arguments.shots,
        arguments.batch_size,
        arguments.edits,
    )
    return Report(result, harness_view(result))


def main(argv: list[str] | None = None) -> int:
    parser = Parser("harness", __doc__)
    parser.add_run()
    parser.add_edits()
    add = parser.add_argument
    add("--tasks", default=PAPER_TASKS, help=f"with commas between (default: {PAPER_TASKS})")
    add("--include-path", metavar="FOLDER", type=Path, help="your own lm-eval task files")
    add("--limit", metavar="N", type=int, help="only this many items of each task")
    add("--shots", metavar="N", type=int, help="solved examples before each item")
    add("--batch-size", metavar="N", type=int, default=8, help="default: 8")
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
