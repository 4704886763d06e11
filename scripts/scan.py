"""Find planted behaviours and wrong answers among a run's records, with no query."""

import sys
from argparse import Namespace

from prism.console.command import Report, run_command
from prism.console.flags import Parser
from training.readers.options import ReadOptions
from training.settings import add_flags, given_flags


def work(arguments: Namespace) -> Report:
    from attribution import scan
    from prism.console.sources import scan_view
    from training.preparing.prepare import flagged_corpus

    options = given_flags(arguments, ReadOptions)
    with flagged_corpus(arguments.run, arguments.data, options) as data:
        result = scan(arguments.run, top=arguments.top, data=data)
    return Report(result, scan_view(result))


def main(argv: list[str] | None = None) -> int:
    parser = Parser("scan", __doc__)
    parser.add_run()
    parser.add_argument("--top", metavar="N", type=int, default=20, help="how many (default: 20)")
    parser.add_data(required=False)
    add_flags(parser, ReadOptions, "reading --data, to scan in place of the run's own")
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
