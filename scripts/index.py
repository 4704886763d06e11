"""Index the tokens that a run trained on. Any other text is indexed as evidence.

Under a launcher the ranks share the work. The same command resumes it.
"""

import sys
from argparse import Namespace
from functools import partial

from prism.console.command import Report, run_command
from prism.console.flags import Parser, named
from training.readers.options import ReadOptions
from training.settings import add_flags, given_flags


def work(arguments: Namespace) -> Report:
    from attribution import build_index
    from prism.console.sources import index_view
    from prism.run import Run
    from training.preparing.prepare import corpus_for_run
    from training.readers.origins import named_paths

    names = ("drop_added", "budget", "code_bytes", "batch_rows", "shards", "dry_run")
    settings = named(arguments, *names)
    options = given_flags(arguments, ReadOptions)
    for name in ("data", "add"):
        if paths := getattr(arguments, name):
            settings[name] = partial(
                corpus_for_run, Run(arguments.run), named_paths(paths), options
            )
    summary = build_index(arguments.run, **settings)
    return Report(summary, index_view(summary))


def main(argv: list[str] | None = None) -> int:
    parser = Parser("index", __doc__)
    parser.add_run()
    parser.add_data(required=False)
    parser.add_argument("--add", nargs="+", action="extend", metavar="DATA", help="add this text")
    parser.add_argument("--drop-added", action="store_true", help="rebuild, and delete added text")
    parser.add_argument(
        "--budget", metavar="SIZE", help="the most bytes for the index, such as 2GB"
    )
    parser.add_argument(
        "--code-bytes",
        metavar="N",
        type=int,
        help="more give more exact scores (default: 16 or 24)",
    )
    parser.add_argument(
        "--shards",
        nargs="+",
        default=[],
        metavar="FOLDER",
        help="spread the lists over these disks",
    )
    parser.add_argument("--dry-run", action="store_true", help="estimate the size, and stop")
    parser.add_argument("--batch-rows", metavar="N", type=int, help="sequences in each model pass")
    add_flags(parser, ReadOptions, "reading raw text")
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
