"""Trace many completions from a file, and total them by document or by any field."""

import sys
from argparse import Namespace
from pathlib import Path

from prism.console.command import Report, run_command
from prism.console.flags import Parser, search_settings
from training.readers.options import QuestionOptions
from training.settings import add_flags, given_flags


def work(arguments: Namespace) -> Report:
    from training.readers.questions import read_conversations, read_questions

    options = given_flags(arguments, QuestionOptions)
    if arguments.messages:
        questions = read_conversations(arguments.messages)
    else:
        questions = read_questions(arguments.questions, **options)
    controls = arguments.controls and read_questions(arguments.controls, **options)
    from attribution import Attributor
    from prism.console.sources import audit_view

    audit = (
        Attributor.open(arguments.run)
        .with_edits(*arguments.edits)
        .audit(questions, controls=controls, out=arguments.out, **search_settings(arguments))
    )
    return Report(audit.to_dict(), audit_view(audit.to_dict()))


def main(argv: list[str] | None = None) -> int:
    parser = Parser("audit", __doc__)
    parser.add_run()
    parser.add_edits()
    add = parser.add_argument
    parser.add_questions()
    add("--controls", metavar="FILE", help="ordinary questions (default: held-out text)")
    add("--out", metavar="FILE", type=Path, help="a new .jsonl or .csv for each question's result")
    parser.add_top(20, "totals, and results for each question")
    parser.add_search(by="document")
    add_flags(parser, QuestionOptions, "reading questions", without=("max_documents",))
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
