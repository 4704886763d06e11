"""Index the tokens that a run trained on. Any other text is indexed as evidence.

Under deepspeed or torchrun the ranks share the work. The same command resumes it.
"""

import sys
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

from prism.console.command import Report, run_command
from prism.console.flags import Parser
from training.readers.options import ReadOptions
from training.settings import add_flags, given_flags


def work(arguments: Namespace) -> Report:
    from prism.errors import PrismError
    from prism.run import Run
    from training.preparing.prepare import corpus_for_run, passing_corpus
    from training.readers.origins import named_paths

    run = Run(arguments.run)
    run.finished_manifest()
    if arguments.data and arguments.add:
        raise PrismError("--data replaces the index and --add extends it. Choose one.")
    from attribution import build_index
    from attribution.index.writer import parse_size
    from prism.console.render import index_view
    from prism.runtime import Runtime

    settings = {
        "budget": None if arguments.budget is None else parse_size(arguments.budget),
        "code_bytes": arguments.code_bytes,
        "batch_rows": arguments.batch_rows,
        "dry_run": arguments.dry_run,
    }
    with ExitStack() as stack:

        def tokenized() -> Path:
            options = given_flags(arguments, ReadOptions)
            if arguments.dry_run:
                return stack.enter_context(passing_corpus(run, named_paths(paths), options)).path
            return corpus_for_run(run, named_paths(paths), options).path

        if paths := arguments.data or arguments.add:
            settings["data" if arguments.data else "add"] = Runtime.start(
                "fp32", all_ranks=True
            ).leader(tokenized)
        summary = build_index(run.path, **settings)
    return Report(summary, index_view(summary))


def main(argv: list[str] | None = None) -> int:
    parser = Parser("index", __doc__)
    parser.add_run()
    parser.add_data(required=False)
    parser.add_argument("--add", nargs="+", action="extend", metavar="DATA", help="add this text")
    parser.add_argument(
        "--budget", metavar="SIZE", help="the most bytes for the index, such as 2GB"
    )
    parser.add_argument(
        "--code-bytes",
        metavar="N",
        type=int,
        help="more give more exact scores (default: 16 or 24)",
    )
    parser.add_argument("--dry-run", action="store_true", help="estimate the size, and stop")
    parser.add_argument("--batch-rows", metavar="N", type=int, help="rows in each model pass")
    add_flags(parser, ReadOptions, "reading raw text")
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
