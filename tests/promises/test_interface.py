"""Commands, flags and config keys against their records, and the public Python names."""

import argparse
import inspect
import re
from importlib import import_module

import pytest
from prism_scripts.main import COMMANDS

import attribution
import prism
import training
from attribution.cards import Context
from attribution.explorer.server import Page
from attribution.results import Link, TokenScore, Total, Verbatim
from prism.data.corpus import Corpus
from prism.data.shard import Document
from prism.explain import PromptPart, PrototypePart, TokenExplanation
from prism.tasks import Item, Task
from tests.world import ROOT
from training.config import Config
from training.config_file import presets
from training.settings import keys_of

PACKAGES = (prism, training, attribution)
# Users are handed these, and never make them.
HANDED_OUT = (
    *(TokenExplanation, PrototypePart, TokenScore, Verbatim, Total, Context),
    *(Page, Task, Item, Document, Link, PromptPart),
)
# These have many more members, for our own code or from their base classes.
PARTLY_PUBLIC = {
    Corpus: ("__len__", "__iter__"),
    prism.PrismForCausalLM: ("forward", "states", "fingerprint"),
    prism.PrismConfig: (),
    attribution.Attributor: (
        *("open", "lm", "with_edits", "attribute", "attribute_many"),
        *("audit", "card", "prototypes"),
    ),
}


def flag_facts(command, monkeypatch):
    script = import_module(f"prism_scripts.{command}")
    monkeypatch.setattr(script, "run_command", lambda parser, work, argv: parser)
    yield command
    actions = script.main([])._actions
    for place, action in enumerate(a for a in actions if not a.option_strings):
        yield f"{command}: argument {place + 1} is {action.metavar}"
    for action in actions:
        for name in action.option_strings or [action.metavar]:
            values = {0: "no value", None: "a value", "?": "a value", "+": "values"}[action.nargs]
            is_repeated = isinstance(action, argparse._AppendAction) or "=" in str(action.metavar)
            facts = [f"takes {values}", *["repeats"] * is_repeated]
            facts += ["required" if action.required else "optional"]
            facts += [f"accepts {choice}" for choice in action.choices or ()]
            if action.default not in (None, False, [], argparse.SUPPRESS):
                facts.append(f"defaults to {action.default}")
            yield from (f"{command} {name}: {fact}" for fact in facts)


def test_commands_and_flags_are_as_promised(promised, monkeypatch):
    promised("commands", [f for command in COMMANDS for f in flag_facts(command, monkeypatch)])


def test_config_keys_and_presets_are_as_promised(promised):
    promised("config", [*keys_of(Config), *(f"preset {name}" for name in presets())])


def members(kind):
    if kind in PARTLY_PUBLIC:
        return PARTLY_PUBLIC[kind]
    return [name for name in vars(kind) if not name.startswith("_") or name == "__add__"]


def public_things():
    exported = {f"{p.__name__}.{name}": getattr(p, name) for p in PACKAGES for name in p.__all__}
    return exported | {kind.__name__: kind for kind in (*HANDED_OUT, Corpus)}


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_offers_its_names_and_their_types(package):
    assert dir(package) == sorted(package.__all__)
    assert (ROOT / package.__name__ / "py.typed").exists()


def test_every_public_name_has_a_docstring_and_stands_in_the_manual():
    def is_explained(name, thing):
        return thing.__doc__ and not thing.__doc__.startswith(f"{name.rpartition('.')[2]}(")

    things = public_things()
    for name, kind in public_things().items():
        for member in members(kind) if inspect.isclass(kind) else ():
            value = inspect.getattr_static(kind, member)
            if not member.startswith("_") and hasattr(value, "__get__"):
                things[f"{name}.{member}"] = getattr(kind, member)
    assert [name for name, thing in things.items() if not is_explained(name, thing)] == []
    manual = set(re.findall(r"\w+", (ROOT / "docs/interface.md").read_text()))
    assert {name.rpartition(".")[2] for name in things} | set(COMMANDS) <= manual
