"""Index the tokens that a run trained on. Any other text is indexed as evidence."""

import sys
from argparse import Namespace

from prism.cli import Parser, Report, run_command
from training.reading.options import ReadOptions
from training.settings import add_flags, given_flags


def work(arguments: Namespace) -> Report:
    from prism.errors import PrismError
    from prism.run import Run
    from training.preparing import corpus_for_run
    from training.reading.origins import named_paths

    run = Run(arguments.run)
    run.finished_manifest()
    if arguments.data and arguments.add:
        raise PrismError("--data replaces the index and --add extends it. Choose one.")
    text = {}
    if paths := arguments.data or arguments.add:
        options = given_flags(arguments, ReadOptions)
        text["data" if arguments.data else "add"] = corpus_for_run(run, named_paths(paths), options)
    from attribution import build_index
    from attribution.display import index_view

    summary = build_index(run.path, batch_rows=arguments.batch_rows, **text)
    return Report(summary, index_view(summary))


def main(argv: list[str] | None = None) -> int:
    parser = Parser("index", __doc__)
    parser.add_run()
    parser.add_data(required=False)
    parser.add_argument("--add", nargs="+", action="extend", metavar="DATA", help="add this text")
    parser.add_argument("--batch-rows", metavar="N", type=int, help="rows in each model pass")
    add_flags(parser, ReadOptions, "reading raw text")
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
