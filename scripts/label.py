"""Label every prototype and sort it into a category: by its words, by a model, or by hand."""

import sys
from argparse import Namespace
from collections import defaultdict

from prism.console.command import Report, run_command
from prism.console.flags import Parser, named, prototype_ids


def work(arguments: Namespace) -> Report:
    corrections: dict[int, dict[str, str]] = defaultdict(dict)
    for key, given in (("label", arguments.set_label), ("category", arguments.set_category)):
        for ids, texts in (given or {}).items():
            for prototype in prototype_ids(ids):
                corrections[prototype][key] = texts[-1]
    from attribution import label
    from prism.console.sources import labels_view

    settings = named(arguments, "model", "endpoint", "prototypes")
    if arguments.categories:
        settings["categories"] = [
            name.strip() for name in arguments.categories.split(",") if name.strip()
        ]
    summary = label(arguments.run, corrections=corrections, **settings)
    return Report(summary, labels_view(summary))


def main(argv: list[str] | None = None) -> int:
    parser = Parser("label", __doc__)
    parser.add_run()
    add = parser.add_argument
    add("--model", metavar="NAME", help="an instruction model, local or at --endpoint")
    add("--endpoint", metavar="URL", help="an OpenAI-compatible API; passages are sent to it")
    add("--prototypes", metavar="IDS", type=prototype_ids, help="have the model label only these")
    add("--categories", metavar="NAMES", help="for the model to choose from, with commas between")
    parser.add_conditions("--set-label", "correct a label; may be repeated", "IDS=TEXT")
    parser.add_conditions("--set-category", "move prototypes to a category", "IDS=NAME")
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
