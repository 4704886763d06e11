"""How a name finds a field or a config key: its spelling is loose, and dots reach inside."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from prism.errors import PrismError, arg

NO_VALUE = "(none)"
# The fields that every document has. The last two come from its file's name.
OUR_FIELDS = ("id", "origin", "file", "folder", "subfolder")


def stored_as(name: str) -> str:
    return "file" if name.endswith("folder") else name


def our_field(name: str, stored: str) -> str:
    """`folder` is the file's own below the origin, and `subfolder` the first on the way there."""
    if not name.endswith("folder"):
        return stored
    folder = stored.rpartition("/")[0] or "."
    return folder if name == "folder" else folder.partition("/")[0]


@lru_cache(maxsize=4096)
def field_key(name: str) -> str:
    """Case, spaces, hyphens and underscores do not tell names apart."""
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().lower())


def field_paths(record: Any, name: str) -> list[tuple[Any, ...]]:
    """The keys and list indexes that lead to each value that `name` could mean.

    The exact spelling comes before a loose one, and a key with a dot in it before a nested key.
    """
    if isinstance(record, list | tuple):
        return [(n, *path) for n, item in enumerate(record) for path in field_paths(item, name)]
    if not isinstance(record, Mapping):
        return []
    if keys := _keys_named(record, name):
        return [(key,) for key in keys]
    return [
        (key, *path)
        for dot in re.finditer(r"\.", name)
        for key in _keys_named(record, name[: dot.start()])
        for path in field_paths(record[key], name[dot.end() :])
    ]


def _keys_named(record: Mapping[Any, Any], name: str) -> list[Any]:
    if name in record:
        return [name]
    wanted = field_key(name)
    return [key for key in record if field_key(str(key)) == wanted]


def value_at(record: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        record = record[key]
    return record


def field_names(record: Mapping[Any, Any]) -> list[str]:
    """Each field's name, with those inside an object as dotted names."""
    names = []
    for key, value in record.items():
        inner = list(value) if isinstance(value, Mapping) else []
        names += [f"{key}.{name}" for name in inner] or [str(key)]
    return names


def field_of(metadata: dict[str, Any], name: str) -> Any:
    """A dotted name that leads through a list gives the list of what it finds."""
    if (key := name if name in metadata else field_key(name)) in metadata:
        return metadata[key]
    paths = field_paths(metadata, name) if "." in name else []
    if any(isinstance(key, int) for path in paths for key in path):
        return [value_at(metadata, path) for path in paths]
    return value_at(metadata, paths[0]) if paths else None


def value_text(value: Any) -> str:
    if value is None:
        return NO_VALUE
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def item_texts(value: Any) -> Iterator[str]:
    """To a filter, a list has each of its items."""
    if isinstance(value, list):
        for item in value:
            yield value_text(item)
            yield from item_texts(item)


# Fields with a value or a list of values; or, as on the command line, one or more "FIELD=VALUE".
Conditions = Mapping[str, Any] | str | Sequence[str] | None


def conditions_of(given: Conditions, argument: str) -> dict[str, list[str]]:
    """Each field's values, as text."""
    if isinstance(given, Mapping) and all(isinstance(name, str) for name in given):
        return {name: list(map(value_text, _listed(given[name]))) for name in given}
    found: dict[str, list[str]] = {}
    for text in [] if given is None else _listed(given):
        if not isinstance(text, str) or "=" not in text.lstrip()[1:]:
            raise PrismError(
                f"{arg(argument)} has {text!r:.60}. Give FIELD=VALUE, or a mapping from fields' "
                "names to values."
            )
        name, _, value = text.partition("=")
        found.setdefault(name.strip(), []).append(value)
    return found


def _listed(value: Any) -> list[Any]:
    """Arrays and pandas' series count as lists."""
    value = value.tolist() if hasattr(value, "tolist") else value
    is_one = isinstance(value, str | Mapping) or not isinstance(value, Iterable)
    return [value] if is_one else list(value)
