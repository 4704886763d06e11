"""Keep or drop the records behind some questions, and write them as they were given.

With --data it ranks other text, to choose what to train on next.
"""

import sys
from argparse import Namespace
from pathlib import Path

from prism.console.command import Report, run_command
from prism.console.flags import Parser, named
from training.readers.options import ReadOptions
from training.settings import add_flags, given_flags


def work(arguments: Namespace) -> Report:
    from training.readers.questions import read_conversations, read_questions

    if arguments.messages:
        questions = read_conversations(arguments.messages)
    else:
        questions = read_questions(arguments.questions)
    from attribution.selection import check_out, count_of, select
    from prism.console.sources import selection_view
    from training.preparing.prepare import flagged_corpus

    check_out(arguments.out)
    count_of(arguments.top, 1)
    names = ("top", "drop", "chat", "max_new_tokens", "method")
    settings = named(arguments, *names)
    options = given_flags(arguments, ReadOptions)
    with flagged_corpus(arguments.run, arguments.data, options) as data:
        result = select(arguments.run, questions, arguments.out, data=data, **settings)
    return Report(result, selection_view(result))


def main(argv: list[str] | None = None) -> int:
    parser = Parser("select", __doc__)
    parser.add_run()
    parser.add_questions()
    add = parser.add_argument
    add("--top", metavar="N", required=True, help="how many records to choose, such as 50 or 5%%")
    add("--drop", action="store_true", help="write all but those")
    add("--out", metavar="FILE", type=Path, required=True, help="a new .jsonl file")
    parser.add_method()
    parser.add_data(required=False)
    add_flags(parser, ReadOptions, "reading --data, to rank in place of the run's own")
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
