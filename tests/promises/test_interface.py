"""Commands, flags and config keys against their records, and the public Python names."""

import re
import runpy

import pytest

from prism_scripts.command import parser
from prism_scripts.main import COMMANDS, command_named
from tests.world import ROOT
from training.config.files import presets
from training.config.schema import Config
from training.config.settings import keys_of


def flag_facts(command):
    app = parser(command_named(command))
    yield command
    for name in app.help_flags:
        yield from (f"{command} {name}: {fact}" for fact in ("takes no value", "optional"))
    flags = [
        flag for flag in app.assemble_argument_collection(parse_docstring=True) if flag.name != "*"
    ]
    for place, flag in enumerate(one for one in flags if one.index is not None):
        yield f"{command}: argument {place + 1} is {flag.name}"
    for flag in flags:
        facts = ["required" if flag.required else "optional"]
        if flag.is_flag():
            facts.append("takes no value")
        else:
            facts.append("takes values" if flag.parameter.consume_multiple else "takes a value")
        if "list[" in str(flag.hint):
            facts.append("repeats")
        facts += [f"accepts {choice}" for choice in flag.get_choices() or ()]
        if flag.field_info.default not in (None, False, flag.field_info.empty):
            facts.append(f"defaults to {flag.field_info.default}")
        elif stated := re.search(r"\(default: (\d+)\)", flag.parameter.help or ""):
            # A flag whose absence means something too has its default further in.
            facts.append(f"defaults to {stated[1]}")
        yield from (f"{command} {name}: {fact}" for name in flag.names for fact in facts)


def test_commands_and_flags_are_as_promised(promised):
    promised("commands", [fact for command in COMMANDS for fact in flag_facts(command)])


def test_config_keys_and_presets_are_as_promised(promised):
    promised("config", [*keys_of(Config), *(f"preset {name}" for name in presets())])


@pytest.mark.parametrize("package", ["prism", "training", "attribution"])
def test_a_package_offers_its_types(package):
    assert (ROOT / package / "py.typed").exists()


def test_the_reference_is_what_the_docstrings_say_and_has_every_command():
    page = (ROOT / "docs/interface.md").read_text()
    assert page == runpy.run_path(ROOT / "docs/reference.py")["page"](), "Run: make reference"
    assert set(COMMANDS) <= set(re.findall(r"`(\w+)`", page))
