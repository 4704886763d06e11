"""Turn text into a corpus. After a kill, the same command carries on.

Under a launcher the ranks share the files.
"""

import sys
from argparse import Namespace
from pathlib import Path

from prism.console.command import Report, run_command
from prism.console.flags import Parser
from training.readers.options import DataOptions
from training.settings import add_flags, given_flags


def work(arguments: Namespace) -> Report:
    from prism.console.render import lines_view
    from training import prepare
    from training.preparing.prepare import corpus_lines
    from training.readers.origins import named_paths

    options = given_flags(arguments, DataOptions)
    corpus = prepare(named_paths(arguments.data), arguments.out, all_ranks=True, **options)
    return Report(corpus.manifest["summary"], lines_view(corpus_lines(corpus)))


def main(argv: list[str] | None = None) -> int:
    parser = Parser("prepare", __doc__)
    parser.add_data(required=True)
    parser.add_argument("--out", required=True, metavar="CORPUS", type=Path, help="a new folder")
    add_flags(parser, DataOptions, "reading and tokenizing")
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
