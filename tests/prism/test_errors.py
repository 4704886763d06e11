import ast
import re
from functools import partial

import pytest

from prism.errors import arg, arguments_spelled
from prism_scripts.command import parser, spelled
from prism_scripts.generate import generate
from tests.world import ROOT


def test_an_argument_is_a_flag_only_while_a_command_runs():
    flags = parser(generate).assemble_argument_collection()
    with pytest.raises(KeyError), arguments_spelled(partial(spelled, flags)):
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
    assert "--prompt" in ours & flags_spelled((ROOT / "scripts/explore.py").read_text())
    in_library = {
        str(path.relative_to(ROOT)): found
        for package in ("prism", "training", "attribution")
        for path in (ROOT / package).rglob("*.py")
        if (found := ours & flags_spelled(path.read_text()))
    }
    assert in_library == {}
