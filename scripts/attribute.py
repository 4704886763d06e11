"""Trace a completion to the training text behind it."""

import re
import sys
from argparse import Namespace
from pathlib import Path

import training
from prism.console.command import Report, run_command
from prism.console.flags import Parser, search_settings
from prism.errors import PrismError


def work(arguments: Namespace) -> Report:
    from attribution import Attributor
    from prism.console.sources import attribution_view
    from prism.storage import check_new

    if arguments.csv:
        check_new(arguments.csv)
    prompt = training.read_messages(arguments.messages) if arguments.messages else arguments.prompt
    result = (
        Attributor.open(arguments.run)
        .with_edits(*arguments.edits)
        .attribute(
            prompt,
            arguments.completion,
            span=arguments.span,
            against=arguments.against,
            **search_settings(arguments),
        )
    )
    if arguments.csv:
        result.to_csv(arguments.csv)
    data = result.to_dict()
    return Report(data, attribution_view(data, per_token=arguments.per_token))


def _token_numbers(text: str) -> int | tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,9})(?::(\d{1,9}))?", text.strip())):
        raise PrismError(f'--span-tokens is "{text}". Give a number, such as 0, or START:END.')
    return int(match[1]) if match[2] is None else (int(match[1]), int(match[2]))


def main(argv: list[str] | None = None) -> int:
    parser = Parser("attribute", __doc__)
    parser.add_run()
    parser.add_edits()
    parser.add_query()
    either = parser.add_mutually_exclusive_group().add_argument
    either("--span", metavar="TEXT", help="ask only about this part of the completion")
    either(
        "--span-tokens",
        dest="span",
        metavar="N[:END]",
        type=_token_numbers,
        help="the same, by tokens' numbers from 0",
    )
    either("--against", metavar="TEXT", help="ask why the completion, rather than this one")
    parser.add_top(5, "results")
    parser.add_search(by="passage")
    parser.add_argument("--per-token", action="store_true", help="show each token's scores too")
    parser.add_argument(
        "--csv", metavar="FILE", type=Path, help="also write the results to this new file"
    )
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
