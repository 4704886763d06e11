"""YAML configs and KEY=VALUE settings, as dotted keys that remember where they were given.

Values stay strings until a setting's type reads them. YAML's own guesses would make `3e-4` a
string, `no` a boolean and `010` eight.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from prism import limits
from prism.data.fields import field_key
from prism.errors import PrismError, arg
from prism.storage.text_files import UNDECODABLE, TextFile, is_undecodable
from prism.terminal import log

_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"


@dataclass(frozen=True)
class Entry:
    value: Any
    place: str


def presets() -> dict[str, Path]:
    files = sorted(map(str, resources.files("prism_configs").iterdir()))
    return {Path(file).stem: Path(file) for file in files if file.endswith(".yaml")}


def read_entries(preset_or_path: str) -> dict[str, Entry]:
    path = Path(preset_or_path).expanduser()
    if not path.is_file():
        if preset_or_path not in presets():
            raise PrismError(
                f'"{preset_or_path}" is neither a file nor a preset. The presets are '
                f"{', '.join(presets())}."
            )
        path = presets()[preset_or_path]
    if path.stat().st_size > limits.CONFIG_BYTES:
        raise PrismError(f"{path} is too large for a config. Text goes after {arg('data')}.")
    lines = list(TextFile(path, None, log.warning).lines())
    for number, line in enumerate(lines, 1):
        if is_undecodable(line):
            raise PrismError(f"{path}, line {number}: {UNDECODABLE}. Use UTF-8.")
    try:
        # Tabs are what some editors indent with, and web pages paste no-break spaces.
        text = "".join(lines).replace("\x1a", "").replace("\xa0", " ").expandtabs(2)
        root = yaml.compose(text, yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise PrismError(f'{path} should hold lines such as "tokens: 5M". Start from a preset.')
        entries: dict[str, Entry] = {}
        for key, entry in _walk(root, "", path):
            if key in entries:
                raise PrismError(f'{entry.place}: "{key}" is set twice. Keep one.')
            entries[key] = entry
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or "it is not YAML"
        raise PrismError(f"{place}: {problem}. Mend the YAML.") from None
    return entries


def _walk(node: yaml.MappingNode, prefix: str, path: Path) -> Iterator[tuple[str, Entry]]:
    for name, value in node.value:
        place = f"{path}, line {name.start_mark.line + 1}"
        if name.tag == _MERGE or not isinstance(name, yaml.ScalarNode) or prefix.count(".") > 1:
            raise PrismError(f"{place}: a config has only sections and plain keys. Write it out.")
        key = prefix + field_key(name.value)
        if isinstance(value, yaml.MappingNode):
            yield from _walk(value, key + ".", path)
        else:
            if prefix and value.value == "" and value.tag == _NULL:
                log.warning(f"{place}: {key} has no value, so its default is used.")
            yield key, Entry(_value(value, place), place)


def _value(node: yaml.Node, place: str) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == _NULL else node.value
    if not all(isinstance(item, yaml.ScalarNode) for item in node.value):
        raise PrismError(f"{place}: expected a value or a plain list. Write it out.")
    return [item.value for item in node.value]


def parse_assignment(assignment: str) -> tuple[str, Any]:
    """`KEY=VALUE`, where the value may be `null` or `[a, b]`."""
    key, equals, value = assignment.partition("=")
    if not equals:
        raise PrismError(f'the setting {assignment} has no "=". Write it as model.width=256.')
    if value.startswith("[") and value.endswith("]"):
        return field_key(key), [item.strip() for item in value[1:-1].split(",") if item.strip()]
    return field_key(key), None if value == "null" else value


def nested(entries: dict[str, Entry]) -> dict[str, Any]:
    """A key with no value, like a section whose lines are all commented out, keeps its default."""
    tree: dict[str, Any] = {}
    for key, entry in entries.items():
        if entry.value is None:
            continue
        section, _, name = key.partition(".")
        if not name:
            tree[section] = entry.value
        elif isinstance(tree.setdefault(section, {}), dict):
            tree[section][name] = entry.value
        else:
            raise PrismError(f'{entry.place}: "{section}" has no keys under it. Remove "{key}".')
    return tree
