"""Give a pretrained causal model a bank of prototypes. Its predictions do not change."""

import sys
from argparse import SUPPRESS, Namespace
from pathlib import Path

from prism.console.command import Report, run_command
from prism.console.flags import Parser, named
from training.readers.options import DataOptions
from training.settings import add_flags, given_flags, validate


def work(arguments: Namespace) -> Report:
    from training.config_file import parse_assignment
    from training.readers.origins import check_paths, named_paths

    reading = given_flags(arguments, DataOptions)
    data = named_paths(arguments.data)
    check_paths(data, validate(DataOptions, reading))
    flags = {f"data.{key}": value for key, value in reading.items()}
    flags |= {"polish.tokens": arguments.tokens, "head.prototypes": arguments.prototypes}
    flags["seed"] = arguments.seed
    changes = dict(map(parse_assignment, arguments.set))
    changes |= {key: value for key, value in flags.items() if value is not None}
    from prism.console.runs import conversion_view
    from training import convert

    result = convert(
        arguments.model,
        data,
        arguments.out,
        changes=changes,
        all_ranks=True,
        **named(arguments, "trained_on", "epochs", "chat_template", "base", "budget"),
    )
    return Report(result, conversion_view(result, arguments.out))


def main(argv: list[str] | None = None) -> int:
    parser = Parser("convert", __doc__)
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a model or adapter, by its name on the hub or its folder; or a dense run",
    )
    parser.add_data(required=True)
    add("--out", required=True, metavar="RUN", type=Path, help="a new folder")
    add("--trained-on", action="store_true", help="your word that it was trained on --data")
    add("--epochs", metavar="N", type=float, help="how often (default: its Trainer's count, or 1)")
    add("--chat-template", metavar="FILE", type=Path, help="Jinja, in place of the tokenizer's")
    add("--base", metavar="MODEL", help="an adapter's base (default: the one that it names)")
    add("--tokenizer", metavar="NAME", default=SUPPRESS, help="for a model saved without its own")
    add(
        "--budget",
        choices=("quick", "thorough"),
        default="quick",
        help="thorough takes longer, and carries more content words (default: quick)",
    )
    add("--tokens", metavar="N", help="how many to fit the bank on (default: 300k; thorough: 600k)")
    add("--prototypes", metavar="N", help="default: 4096; thorough: 16384; fewer for a short text")
    add("--seed", metavar="N", help="for the choice of text and of the first prototypes")
    add("--set", metavar="KEY=VALUE", action="append", default=[], help="change any config key")
    add_flags(parser, DataOptions, "reading raw text", without=("tokenizer", "vocabulary"))
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
