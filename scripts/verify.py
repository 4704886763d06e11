"""Read every file of a run, a corpus or a model. Name each damaged one, and how to remake it."""

import sys
from argparse import Namespace

from prism.console.command import Report, run_command
from prism.console.flags import Parser


def work(arguments: Namespace) -> Report:
    from attribution import verify
    from prism.console.runs import verification_view

    result = verify(arguments.run)
    return Report(result, verification_view(result), status=0 if result["passed"] else 1)


def main(argv: list[str] | None = None) -> int:
    parser = Parser("verify", __doc__)
    parser.add_run()
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
