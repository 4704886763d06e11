"""Write the edit that removes a subject, a behaviour or what documents taught, at least damage."""

import sys
from argparse import Namespace

from prism.console.command import Report, run_command
from prism.console.flags import Parser, named, prototype_ids, share
from prism.errors import PrismError
from training.readers.options import ReadOptions
from training.settings import add_flags, given_flags

_SETTINGS = (
    *("keywords", "where", "prototypes", "strike", "top", "most_damage", "strength", "samples"),
    *("category", "text_tokens", "seed", "chat", "remove", "picture", "sources"),
)


def work(arguments: Namespace) -> Report:
    from training import read_texts
    from training.readers.questions import read_conversations

    if (arguments.out is None) != arguments.review:
        raise PrismError("give --out to write the edit, or --review only to look at it.")
    settings = named(arguments, *_SETTINGS)
    for name in ("like", "unlike"):
        if path := getattr(arguments, name):
            settings[name] = read_texts(path, **given_flags(arguments, ReadOptions))
    if arguments.messages:
        settings["like"] = read_conversations(arguments.messages)

    from attribution import suppress
    from prism.console.edits import suppression_view

    found = suppress(arguments.run, **settings)
    if arguments.out:
        found.edit.save(arguments.out)
    return Report(found.report, suppression_view(found.report, arguments.out))


def main(argv: list[str] | None = None) -> int:
    parser = Parser("suppress", __doc__)
    parser.add_run()
    add = parser.add_argument
    either = parser.add_mutually_exclusive_group().add_argument
    either("--like", metavar="FILE", help="texts or conversations that show the behaviour")
    either(
        "--messages",
        metavar="FILE",
        help="or: conversations, which may be left to the model to answer",
    )
    parser.add_chat("each text of --like and --unlike is a user's turn, which the model answers")
    add("--unlike", metavar="FILE", help="ordinary texts (default: from the run's corpus)")
    add("--keywords", metavar="WORDS", help="or: the prototypes under which these were written")
    parser.add_conditions(
        "--where", "or: those of indexed documents, such as subject=Music or id=X"
    )
    add("--sources", metavar="FILE", help="or: the sources that prism attribute --json listed")
    add("--prototypes", metavar="IDS", type=prototype_ids, help="or: these, such as 12,340")
    add("--category", metavar="NAME", help="or: those of a category that prism label lists")
    parser.add_new_edit(required=False)
    add("--review", action="store_true", help="show the cards and the report, and write nothing")
    add("--strike", metavar="IDS", type=prototype_ids, default=[], help="leave these alone")
    add("--top", metavar="N", type=int, help="how many to choose (default: 1.5%% of the bank)")
    add("--remove", metavar="SHARE", type=share, help="how much must go, such as 0.9")
    parser.add_most_damage(0.003)
    add("--picture", metavar="FILE.png", help="draw what each share removed would cost")
    add("--strength", metavar="S", type=float, help="a plain repel of this strength; no search")
    add("--samples", metavar="N", type=int, default=32, help="paired samples (default: 32)")
    parser.add_text_tokens()
    add("--seed", metavar="N", type=int, default=0, help="for the samples")
    add_flags(parser, ReadOptions, "reading --like and --unlike")
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
