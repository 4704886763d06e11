"""Measure how well attribution predicts retraining, on your own model and text.

With --prompt or --messages it proves one result instead: it trains the run again without the top
sources, and without as many random documents.
"""

import sys
from argparse import SUPPRESS, Namespace
from pathlib import Path

from prism.console.command import Report, run_command
from prism.console.flags import METHODS, Parser
from prism.errors import PrismError, arg
from training.readers.options import ReadOptions
from training.settings import add_flags, given_flags

_SIZES = {
    "rows": "training rows (default: 512)",
    "queries": "other rows, whose likelihood is predicted (default: 128)",
    "halves": "random halves of the rows to retrain on (default: 48)",
    "row_tokens": "tokens in a row (default: 64)",
    "seed": "for drawing rows and halves (default: 0)",
}
_FOR_PROOF = ("completion", "chat", "top", "draws", "parent")
_FOR_LDS = (*list(_SIZES)[:-1], "data", "from_scratch", "passes", "learning_rate")


def work(arguments: Namespace) -> Report:
    is_proof = arguments.prompt is not None or arguments.messages is not None
    for name in _FOR_LDS if is_proof else _FOR_PROOF:
        if vars(arguments).get(name) not in (None, False):
            side = "is not for" if is_proof else "is only for"
            raise PrismError(f"{arg(name)} {side} a proof, which --prompt or --messages asks for.")
    return _proof(arguments) if is_proof else _datamodeling(arguments)


def _proof(arguments: Namespace) -> Report:
    import training
    from attribution import prove
    from prism.console.sources import proof_view

    if len(methods := arguments.method or ["profile"]) > 1:
        raise PrismError("a proof is of one method's sources. Give --method once.")
    prompt = training.read_messages(arguments.messages) if arguments.messages else arguments.prompt
    replay = training.replayer(arguments.run, parent=arguments.parent)
    names = ("chat", "top", "draws", "seed", "dry_run")
    settings = {name: value for name, value in vars(arguments).items() if name in names}
    settings |= {"method": methods[0], "all_ranks": True}
    result = prove(arguments.run, replay, prompt, arguments.completion, **settings)
    return Report(result, proof_view(result))


def _datamodeling(arguments: Namespace) -> Report:
    from attribution import validate
    from prism.console.sources import validation_view
    from training import retrainer
    from training.preparing.prepare import flagged_corpus

    retrain = retrainer(
        arguments.run,
        from_scratch=arguments.from_scratch,
        passes=arguments.passes,
        learning_rate=arguments.learning_rate,
    )
    settings = {name: value for name, value in vars(arguments).items() if name in _SIZES}
    settings["methods"] = list(dict.fromkeys(arguments.method or ["profile"]))
    options = given_flags(arguments, ReadOptions)
    with flagged_corpus(arguments.run, arguments.data, options) as data:
        result = validate(
            arguments.run, retrain, data=data, dry_run=arguments.dry_run, all_ranks=True, **settings
        )
    return Report(result, validation_view(result))


def main(argv: list[str] | None = None) -> int:
    parser = Parser("validate", __doc__)
    parser.add_run()
    parser.add_data(required=False)
    add = parser.add_argument
    add("--method", choices=METHODS, action="append", help="may be repeated (default: profile)")
    for name, text in _SIZES.items():
        add(f"--{name.replace('_', '-')}", metavar="N", type=int, default=SUPPRESS, help=text)
    add("--from-scratch", action="store_true", help="train new models, instead of fine-tuning")
    add("--passes", metavar="N", type=int, help="over the rows (default: 2, or 4 from scratch)")
    add("--learning-rate", metavar="RATE", type=float, help="default: from the run's own")
    add("--dry-run", action="store_true", help="print the cost, and stop")
    parser.add_query(required=False)
    for name, text in (("top", "sources (default: 5)"), ("draws", "random sets (default: 2)")):
        add(
            f"--{name}",
            metavar="N",
            type=int,
            default=SUPPRESS,
            help=f"for a proof: how many {text}",
        )
    add("--parent", metavar="RUN", type=Path, help="for a proof: the run's parent, if it has moved")
    add_flags(parser, ReadOptions, "reading raw text")
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
