"""Measure how well attribution predicts retraining, on your own model and text."""

import sys
from argparse import SUPPRESS, Namespace
from contextlib import ExitStack

from prism.console.command import Report, run_command
from prism.console.flags import METHODS, Parser
from training.readers.options import ReadOptions
from training.settings import add_flags, given_flags

_SIZES = {
    "rows": "training rows (default: 512)",
    "queries": "other rows, whose likelihood is predicted (default: 128)",
    "halves": "random halves of the rows to retrain on (default: 48)",
    "row_tokens": "tokens in a row (default: 64)",
    "seed": "for drawing rows and halves (default: 0)",
}


def work(arguments: Namespace) -> Report:
    from attribution import validate
    from prism.console.render import validation_view
    from prism.run import Run
    from training import retrainer
    from training.preparing.prepare import passing_corpus
    from training.readers.origins import named_paths

    retrain = retrainer(
        arguments.run,
        from_scratch=arguments.from_scratch,
        passes=arguments.passes,
        learning_rate=arguments.learning_rate,
    )
    settings = {name: value for name, value in vars(arguments).items() if name in _SIZES}
    settings["methods"] = list(dict.fromkeys(arguments.method or ["influence"]))
    with ExitStack() as stack:
        if arguments.data:
            data, options = named_paths(arguments.data), given_flags(arguments, ReadOptions)
            settings["data"] = stack.enter_context(
                passing_corpus(Run(arguments.run), data, options)
            )
        result = validate(
            arguments.run, retrain, dry_run=arguments.dry_run, all_ranks=True, **settings
        )
    return Report(result, validation_view(result))


def main(argv: list[str] | None = None) -> int:
    parser = Parser("validate", __doc__)
    parser.add_run()
    parser.add_data(required=False)
    add = parser.add_argument
    add("--method", choices=METHODS, action="append", help="may be repeated (default: influence)")
    for name, text in _SIZES.items():
        add(f"--{name.replace('_', '-')}", metavar="N", type=int, default=SUPPRESS, help=text)
    add("--from-scratch", action="store_true", help="train new models, instead of fine-tuning")
    add("--passes", metavar="N", type=int, help="over the rows (default: 2, or 4 from scratch)")
    add("--learning-rate", metavar="RATE", type=float, help="default: from the run's own")
    add("--dry-run", action="store_true", help="print the cost, and stop")
    add_flags(parser, ReadOptions, "reading raw text")
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
