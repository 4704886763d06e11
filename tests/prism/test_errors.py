import ast
import re

import pytest

from prism.console.flags import Parser
from prism.errors import arg, arguments_spelled
from tests.world import ROOT


def test_an_argument_is_a_flag_only_while_a_command_runs():
    parser = Parser("generate", None)
    parser.add_edits()
    with pytest.raises(KeyError), arguments_spelled(parser.spell):
        assert [arg("edits"), arg("top_p"), arg("out", "a b")] == [
            "--edit",
            "--top-p",
            "--out 'a b'",
        ]
        raise KeyError
    assert [arg("edits"), arg("out", "a b")] == ["`edits`", "`out='a b'`"]


def flags_spelled(source):
    """In strings that a program can show: docstrings are for the reader of the code."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return {
        flag
        for node in nodes
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings
        for flag in re.findall(r"--[a-z][\w-]*", node.value)
    }


def test_no_library_file_spells_one_of_our_flags():
    recorded = (ROOT / "tests/promises/recorded/commands.txt").read_text()
    # The library starts a command of its own with --json, and shows it to no one.
    ours = set(re.findall(r" (--[\w-]+):", recorded)) - {"--json"}
    assert "--prompt" in ours & flags_spelled((ROOT / "prism/console/flags.py").read_text())
    spelled = {
        str(path.relative_to(ROOT)): found
        for package in ("prism", "training", "attribution")
        for path in (ROOT / package).rglob("*.py")
        if path.parent != ROOT / "prism/console"
        and (found := ours & flags_spelled(path.read_text()))
    }
    assert spelled == {}
