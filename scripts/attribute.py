"""Trace a completion to the training text behind it."""

import sys
from argparse import Namespace
from pathlib import Path

from prism.cli import Parser, Report, run_command


def work(arguments: Namespace) -> Report:
    from attribution import Attributor
    from attribution.display import attribution_view

    result = Attributor.open(arguments.run).attribute(
        arguments.prompt,
        arguments.completion,
        by=arguments.by,
        top=arguments.top,
        method=arguments.method,
        exhaustive=arguments.exhaustive,
    )
    if arguments.csv:
        result.to_csv(arguments.csv)
    return Report(result.to_dict(), attribution_view(result))


def main(argv: list[str] | None = None) -> int:
    parser = Parser("attribute", __doc__)
    parser.add_run()
    parser.add_query()
    add = parser.add_argument
    add("--by", default="passage", help="passage (default), document, origin, file or a field")
    parser.add_top(5, "results")
    add(
        "--method",
        choices=("influence", "similarity"),
        default="influence",
        help="the text that made the tokens likelier (default), or the contexts most like this one",
    )
    add("--exhaustive", action="store_true", help="read every matching entry; slower")
    add("--csv", metavar="FILE", type=Path, help="also write the results to this new file")
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
