"""Multiple-choice tasks, and the text that each choice is scored on."""

import re
from dataclasses import dataclass

from prism.errors import PrismError, arg

DEFAULT_TEMPLATE = "Question: {context}\nAnswer:"
_BLANK = re.compile(r"(?<!\w)_(?!\w)")


@dataclass(frozen=True, kw_only=True)
class Item:
    """`label` is the right choice's index, from 0. `place` is where the item stands in its file."""

    context: str
    choices: list[str]
    label: int
    place: str


@dataclass(frozen=True)
class Task:
    """Multiple-choice items. Made by `training.read_task`."""

    name: str
    items: list[Item]


def _fills_blanks(task: Task) -> bool:
    """As in WinoGrande: every context has one `_`, and most go on after it."""
    parts = [_BLANK.split(item.context) for item in task.items]
    if not all(len(part) == 2 and part[1].strip() for part in parts):
        return False
    return sum(bool(re.search(r"\w", after)) for _, after in parts) > len(parts) / 2


def checked_template(template: str) -> str:
    """A shell passes `\\n` as two characters."""
    if "{context}" not in template:
        raise PrismError(
            f"{arg('template')} has no {{context}}. The default is {DEFAULT_TEMPLATE!r}."
        )
    return template.replace("\\n", "\n")


def requests(task: Task, template: str | None) -> list[list[tuple[str, str]]]:
    """For each choice of each item: a prompt, and the continuation whose likelihood counts."""
    if template is None and _fills_blanks(task):
        return [_filled(item) for item in task.items]
    template = checked_template(DEFAULT_TEMPLATE if template is None else template)
    return [_answered(item, template) for item in task.items]


def _filled(item: Item) -> list[tuple[str, str]]:
    before, after = _BLANK.split(item.context)
    return [(before + choice, " " + after.strip()) for choice in item.choices]


def _answered(item: Item, template: str) -> list[tuple[str, str]]:
    """With no context, as in BLiMP, a choice is a whole text."""
    if not item.context:
        return [("", choice) for choice in item.choices]
    prompt = template.replace("{context}", item.context)
    space = "" if prompt[-1].isspace() else " "
    return [(prompt, space + choice) for choice in item.choices]
