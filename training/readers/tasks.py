"""Task files: a context, choices and a label, under the names that common data sets give them."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from prism.data.fields import field_key
from prism.errors import PrismError
from prism.tasks import Item, Task
from prism.terminal import log
from training.readers.fields import text_of
from training.readers.options import ReadOptions, TaskOptions
from training.readers.origins import origins_of
from training.readers.records import BrokenRecord, ReadStatistics, names
from training.readers.tables import NoHeader
from training.settings import validate

LABEL_STYLES = ("index", "from-1", "letter", "text")
_CONTEXTS = ("context", "question", "question_stem", "prompt", "ctx", "goal", "sentence")
_CHOICES = ("choices", "options", "endings", "answers")
_LABELS = ("label", "answer", "answerkey", "answer_key", "gold", "correct")
_CHOICE_COLUMN = re.compile(r"(?:(?:choice|option|answer|ending|sol)s?_?(\d+|[a-z])|([a-h]))")
_SPLIT_NAMES = ("train", "validation", "valid", "dev", "test")
_TOO_MANY_WITHOUT_A_ZERO = 10


@dataclass(frozen=True)
class _Unlabelled:
    """`readings` maps each style in which the label makes sense to the choice that it means."""

    context: str
    choices: list[str]
    label: str
    readings: dict[str, int]
    place: str


def read_task(data: Any, **options: Any) -> Task:
    """A multiple-choice task, from a file or a list of mappings. `options` are as its flags."""
    settings = validate(TaskOptions, options)
    return task_of(data, settings, settings.labels)


def task_of(data: Any, options: ReadOptions, labels: str | None = None) -> Task:
    if labels not in (None, *LABEL_STYLES):
        raise PrismError(f'--labels is "{labels}". Choose from {", ".join(LABEL_STYLES)}.')
    # A table's header is found by one of its columns.
    for context_field in _CONTEXTS:
        [origin] = origins_of(data, options.model_copy(update={"text_field": context_field}))
        origin.check()
        statistics, found = ReadStatistics(), []
        with suppress(NoHeader):
            for stream in origin.streams(statistics):
                for record in stream.records:
                    place = f"{stream.place}, {record.place}"
                    try:
                        found.append(_unlabelled(record.value, place))
                    except BrokenRecord as problem:
                        if not options.skip_broken:
                            raise PrismError(f"{place}: {problem}.") from None
                        statistics.note(f"Skipped {place}: {problem}.")
            break
    else:
        raise PrismError(f'{origin.data} has no "context" or "question" column. Add a header.')
    statistics.warn()
    name = _task_name(origin.data) if isinstance(origin.data, str) else origin.name
    if not found:
        place = origin.data if isinstance(origin.data, str) else name
        raise PrismError(f"{place} holds no items. Check the file given to --task.")
    bare = [item.place for item in found if not item.context]
    if 0 < len(bare) < len(found):
        log.warning(f"{len(bare):,} item(s) have no context to prompt with, first at {bare[0]}.")
    return Task(name, _labelled(found, labels, name))


def _task_name(path: str) -> str:
    file = Path(path).absolute()
    stem = re.sub(r"(\.[A-Za-z]\w*)+$", "", file.name)
    return f"{file.parent.name}/{stem}" if stem in _SPLIT_NAMES else stem


def _unlabelled(value: Any, place: str) -> _Unlabelled:
    if isinstance(value, BrokenRecord):
        raise value
    if not isinstance(value, Mapping):
        raise BrokenRecord("it is not a record. Give each item a context, choices and a label")
    fields = {field_key(str(name)): item for name, item in value.items()}

    def first_of(wanted: tuple[str, ...]) -> Any:
        present = [name for name in wanted if name in fields]
        if not present:
            raise BrokenRecord(f'no "{wanted[0]}" field (it has {names(value)}). Rename one')
        return fields[present[0]]

    first_of(_CONTEXTS)
    # A passage may stand in "context", with its question beside it.
    parts = [name for name in _CONTEXTS[:2] if name in fields]
    texts = [fields[name] for name in parts] or [first_of(_CONTEXTS)]
    context = "\n".join(filter(None, (text_of(text, "context").strip() for text in texts)))
    listed = _choice_columns(fields) if fields.keys().isdisjoint(_CHOICES) else None
    choices, keys = _choices(listed or first_of(_CHOICES))
    label = first_of(_LABELS)
    return _Unlabelled(context, choices, str(label), _readings(label, choices, keys), place)


def _choice_columns(fields: dict[str, Any]) -> list[Any]:
    matches = [match for name in fields if (match := _CHOICE_COLUMN.fullmatch(name))]
    matches.sort(key=lambda match: (match[1] or match[2]).zfill(9))
    choices = [fields[match[0]] for match in matches]
    while choices and choices[-1] in (None, ""):
        choices.pop()
    return choices


def _choices(value: Any) -> tuple[list[str], list[str]]:
    """The choices, and the keys that the file gives them, if any."""
    keys: Any = []
    if isinstance(value, str):
        value = _list_in_a_cell(value)
    if isinstance(value, Mapping) and isinstance(value.get("text"), list):
        keys, value = value.get("label") or [], value["text"]
    elif isinstance(value, Mapping):
        keys, value = list(value), list(value.values())
    if not isinstance(value, list | tuple) or len(value) < 2:
        raise BrokenRecord('its choices are not a list of two or more. Write ["one", "other"]')
    choices = [text_of(choice, "choice").strip() for choice in value]
    if not all(choices):
        raise BrokenRecord("one of its choices is empty. Mend it")
    return choices, [str(key).strip().lower() for key in keys][: len(choices)]


def _list_in_a_cell(cell: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    # NumPy prints no commas, and Python would read its items as one string.
    if not re.search(r"""['"]\s+['"]""", cell):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(cell.strip())
    return cell


def _readings(label: Any, choices: list[str], keys: list[str]) -> dict[str, int]:
    text = "" if label is None else str(label).strip()
    if isinstance(label, str) and text.lower() in keys:
        return {"letter": keys.index(text.lower())}
    readings: dict[str, int] = {}
    if number := re.fullmatch(r"(\d{1,9})(?:[.,]0+)?(?:[eE]\+?0+)?", text):
        readings |= {"index": int(number[1]), "from-1": int(number[1]) - 1}
    if letter := re.fullmatch(r"\(?([a-z])[.)]?", text.lower()):
        readings["letter"] = ascii_lowercase.index(letter[1])
    lowered = [choice.casefold() for choice in choices]
    if isinstance(label, str | bool) and text.casefold() in lowered:
        readings["text"] = (
            choices.index(text) if text in choices else lowered.index(text.casefold())
        )
    return {style: choice for style, choice in readings.items() if 0 <= choice < len(choices)}


def _labelled(found: list[_Unlabelled], asked: str | None, name: str) -> list[Item]:
    """A style that fits the whole file settles the items that could be read in two ways."""
    allowed = [asked] if asked else [style for style in LABEL_STYLES if style != "from-1"]
    styles = [s for s in allowed if all(s in item.readings for item in found)] or allowed
    items = []
    for item in found:
        meanings = {item.readings[style]: style for style in styles if style in item.readings}
        if len(meanings) != 1:
            problem = "names none of its choices. Mend it"
            if meanings:
                problem = f"could be {' or '.join(meanings.values())}. Choose with --labels"
            elif all("from-1" in other.readings for other in found):
                problem = "is not an index from 0. If labels count from 1, pass --labels from-1"
            raise PrismError(f'{item.place}: the label "{item.label:.60}" {problem}.')
        [label] = meanings
        items.append(
            Item(context=item.context, choices=item.choices, label=label, place=item.place)
        )
    is_doubtful = len(items) >= _TOO_MANY_WITHOUT_A_ZERO and all(item.label for item in items)
    if asked is None and styles == ["index"] and is_doubtful:
        log.warning(f"No label in {name} is 0. If they count from 1, pass --labels from-1.")
    return items
