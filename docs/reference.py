"""Rewrite the Python part of interface.md from the docstrings: `make reference`."""

import dataclasses
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attribution
import prism
import training
from attribution.cards import Context
from attribution.explorer.server import Page
from attribution.results import Link, TokenScore, Total, Verbatim
from prism.data.corpus import Corpus
from prism.data.shard import Document
from prism.data.tasks import Item, Task
from prism.inference.explain import PromptPart, PrototypePart, TokenExplanation

PAGE = Path(__file__).with_name("interface.md")
MARK = "<!-- Everything below is written by `make reference`, from the docstrings. -->\n"
PACKAGES = (prism, training, attribution)
# Users are handed these, and never make them.
HANDED_OUT = (
    *(TokenExplanation, PrototypePart, PromptPart, Link, TokenScore, Verbatim, Total, Context),
    *(Page, Task, Item, Corpus, Document),
)
# These have many more members, for our own code or from their base classes.
PARTLY_PUBLIC: dict[type, tuple[str, ...]] = {
    Corpus: (),
    prism.PrismForCausalLM: ("forward", "states", "fingerprint"),
    prism.PrismConfig: (),
    attribution.Attributor: (
        *("open", "lm", "with_edits", "attribute", "attribute_many"),
        *("audit", "card", "prototypes"),
    ),
}


def members(kind: type) -> Iterator[tuple[str, Any]]:
    public = [name for name in vars(kind) if not name.startswith("_") or name == "__add__"]
    fields = getattr(kind, "__dataclass_fields__", {})
    for name in PARTLY_PUBLIC.get(kind, public):
        if name not in fields and hasattr(inspect.getattr_static(kind, name), "__get__"):
            yield name, getattr(kind, name)


def explanation(name: str, thing: Any) -> str:
    text = inspect.cleandoc(thing.__doc__ or "")
    # A dataclass with no docstring is given its signature for one.
    if not text or text.startswith(f"{name.rpartition('.')[2]}("):
        raise ValueError(f"{name} is public, and has no docstring")
    return text


def call(name: str, thing: Any) -> str:
    """Without the annotations, which `help()` and an editor show."""
    if not callable(thing):
        return name
    parameters = inspect.signature(thing).parameters.values()
    plain = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
    return f"{name}{inspect.Signature(plain)}"


def entry(name: str, thing: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if inspect.isroutine(thing):
        yield f"`{call(name, thing)}`"
    yield explanation(name, thing)
    if dataclasses.is_dataclass(thing):
        names = [one.name for one in dataclasses.fields(thing) if not one.name.startswith("_")]
        yield f"Fields: {', '.join(f'`{one}`' for one in names)}."
    for member, value in members(thing) if inspect.isclass(thing) else ():
        text = re.sub(r"\n(?=.)", "\n  ", explanation(f"{name}.{member}", value))
        yield f"- `{call(member, value)}`: {text}"


def page() -> str:
    parts = []
    for package in PACKAGES:
        parts.append(f"## The package `{package.__name__}`")
        for name in package.__all__:
            if not name.startswith("_"):
                parts += entry(f"{package.__name__}.{name}", getattr(package, name))
    parts.append("## What those return")
    for kind in HANDED_OUT:
        parts += entry(kind.__name__, kind)
    by_hand, _, _ = PAGE.read_text(encoding="utf-8").partition(MARK)
    return f"{by_hand}{MARK}\n" + "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
