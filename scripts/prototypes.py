"""List the most used prototypes, search them by word, or show one's card."""

import sys
from argparse import Namespace

from prism.console.command import Report, run_command
from prism.console.flags import Parser


def work(arguments: Namespace) -> Report:
    from attribution import Attributor
    from prism.console.sources import card_view, cards_view

    attributor = Attributor.open(arguments.run)
    if arguments.id is not None:
        card = attributor.card(arguments.id, contexts=arguments.top)
        return Report(card.to_dict(), card_view(card.to_dict()))
    cards = attributor.prototypes(arguments.search, top=arguments.top)
    data = {"prototypes": [card.to_dict() for card in cards]}
    return Report(data, cards_view(data["prototypes"], arguments.search is not None))


def main(argv: list[str] | None = None) -> int:
    parser = Parser("prototypes", __doc__)
    parser.add_run()
    either = parser.add_mutually_exclusive_group()
    either.add_argument("id", metavar="ID", type=int, nargs="?", help="show this one's card")
    either.add_argument("--search", metavar="WORDS", help="those under which these were written")
    parser.add_top(10, "prototypes, or contexts on a card")
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
