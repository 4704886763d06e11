import sys

from prism_scripts.command import Report, run_command
from prism_scripts.flags import Run, Whole


def prototypes(
    run: Run, id: Whole | None = None, /, *, search: str | None = None, top: Whole = 10
) -> Report:
    """List the most used prototypes, search them by word, or show one's card.

    Args:
        id: show this one's card
        search: list those under which these words were written
        top: how many prototypes, or contexts on a card
    """
    from attribution import Attributor
    from prism import PrismError
    from prism_scripts.views.sources import card_view, cards_view

    if id is not None and search is not None:
        raise PrismError("give a prototype's id or --search, not both.")
    attributor = Attributor.open(run)
    if id is not None:
        card = attributor.card(id, contexts=top).to_dict()
        return Report(card, card_view(card))
    cards = [card.to_dict() for card in attributor.prototypes(search, top=top)]
    return Report({"prototypes": cards}, cards_view(cards, search is not None))


if __name__ == "__main__":
    sys.exit(run_command(prototypes))
