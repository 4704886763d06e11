"""Task files: a context, choices and a label, under the names that common data sets give them."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from prism.data.fields import field_key
from prism.errors import PrismError, arg
from prism.tasks import Item, Task
from prism.terminal import log
from training.readers.options import ReadOptions, TaskOptions
from training.readers.origins import Origin, origins_of
from training.readers.records import BrokenRecord, ReadStatistics, names, text_of
from training.readers.tables import NoHeader
from training.settings import validate

LABEL_STYLES = ("index", "from-1", "letter", "text")
_PASSAGES = ("passage", "article", "premise")
_QUESTIONS = (
    "question",
    "question.stem",
    "question_stem",
    "stem",
    "prompt",
    "ctx",
    "goal",
    "sentence",
)
_CONTEXTS = ("context", *_QUESTIONS, *_PASSAGES)
_CHOICES = ("choices", "question.choices", "options", "endings", "answers")
_IDS = ("id", "idx", "qid", "uid", "example_id", "question_id")
_LABELS = ("label", "answer", "answerkey", "answer_key", "gold", "correct")
_CHOICE_COLUMN = re.compile(r"(?:(?:choice|option|answer|ending|sol)s?_?(\d+|[a-z])|([a-h]))")
_SPLIT_NAMES = ("train", "validation", "valid", "dev", "test")
_TOO_MANY_WITHOUT_A_ZERO = 10


@dataclass(frozen=True)
class _Unlabelled:
    """`readings` maps each style in which the label makes sense to the choice that it means.

    `unused` names the fields that hold text which the item leaves out.
    """

    context: str
    choices: list[str]
    label: str
    readings: dict[str, int]
    place: str
    unused: list[str]
    has_passage: bool


def read_task(data: Any, **options: Any) -> Task:
    """A multiple-choice task, from a file or a list of mappings. `options` are as for `prepare`."""
    settings = validate(TaskOptions, options)
    return task_of(data, settings, settings.labels)


def task_of(data: Any, options: ReadOptions, labels: str | None = None) -> Task:
    if labels not in (None, *LABEL_STYLES):
        raise PrismError(f'{arg("labels")} is "{labels}". Choose from {", ".join(LABEL_STYLES)}.')
    # A table's header, or a JSON file's list of items, is found by any of these fields.
    [origin] = origins_of(data, options.model_copy(update={"text_field": list(_CONTEXTS)}))
    origin.check()
    statistics = ReadStatistics()
    try:
        found = list(_read_items(origin, statistics))
    except NoHeader as error:
        raise PrismError(
            f'{error.path} has no "context" or "question" column (it has {names(error.columns)}). '
            f"{error.remedy}, which reads a question, its choices and a label. {error.otherwise}."
        ) from None
    statistics.warn()
    name = _task_name(origin.data) if isinstance(origin.data, str) else origin.name
    if not found:
        place = origin.data if isinstance(origin.data, str) else name
        raise PrismError(f"{place} holds no items. Check the file.")
    bare = [item.place for item in found if not item.context]
    if 0 < len(bare) < len(found):
        log.warning(f"{len(bare):,} item(s) have no context to prompt with, first at {bare[0]}.")
    if 0 < len(lacking := [item.place for item in found if not item.has_passage]) < len(found):
        log.warning(
            f"{len(lacking):,} item(s) have no passage, unlike the rest, first at {lacking[0]}."
        )
    if unused := dict.fromkeys(field for item in found for field in item.unused):
        log.warning(
            f"{name}: the text in {names(unused)} is not shown to the model. If an item needs it, "
            'put it in a "passage" field.'
        )
    return Task(name, _labelled(found, labels, name))


def _read_items(origin: Origin, statistics: ReadStatistics) -> Iterator[_Unlabelled]:
    for stream in origin.streams(statistics):
        width = 0
        for record in stream.records:
            value, place = record.value, f"{stream.place}, {record.place}"
            if origin.options.no_header and isinstance(value, Mapping) and "1" in value:
                statistics.note(
                    f"{stream.place}: column 1 was read as the question, the last as the label, "
                    "and those between as the choices."
                )
                cells = list(value.values())
                # Fixed by the first row, or a row with no label would give its last choice as one.
                width = width or len(_unpadded(cells))
                value = _by_position(cells[: max(width, len(_unpadded(cells)))])
            try:
                yield _unlabelled(value, place)
            except BrokenRecord as problem:
                if not origin.options.skip_broken:
                    raise PrismError(f"{place}: {problem}.") from None
                statistics.skip(place, problem)


def _by_position(cells: list[str]) -> dict[str, Any]:
    """A row as MMLU has it: the question, each choice or one list of them, and the label."""
    question, *choices = cells or [""]
    label = choices.pop() if choices else None
    choices = _unpadded(choices)
    return {
        "question": question,
        "choices": choices[0] if len(choices) == 1 else choices,
        "label": label,
    }


def _unpadded(cells: list[Any]) -> list[Any]:
    while cells and cells[-1] in (None, ""):
        cells = cells[:-1]
    return cells


def _task_name(path: str) -> str:
    file = Path(path).absolute()
    stem = re.sub(r"(\.[A-Za-z]\w*)+$", "", file.name)
    return f"{file.parent.name}/{stem}" if stem in _SPLIT_NAMES else stem


def _unlabelled(value: Any, place: str) -> _Unlabelled:
    if isinstance(value, BrokenRecord):
        raise value
    if not isinstance(value, Mapping):
        raise BrokenRecord("it is not a record", "Give each item a context, choices and a label")
    fields = {field_key(str(name)): item for name, item in value.items()}
    if isinstance(fields.get("question"), Mapping):
        nested = fields.pop("question")
        fields |= {f"question.{field_key(str(name))}": item for name, item in nested.items()}

    def first_of(wanted: tuple[str, ...]) -> str:
        present = [name for name in wanted if name in fields]
        if not present:
            raise BrokenRecord(f'no "{wanted[0]}" field (it has {names(fields)})', "Rename one")
        return present[0]

    first_of(_CONTEXTS)
    # "context" is the whole prompt, unless a field that can only be its question stands beside it.
    questions = _QUESTIONS[:4] if "context" in fields else _QUESTIONS
    parts = [name for name in (*_PASSAGES, "context") if name in fields]
    parts += [name for name in questions if name in fields][:1]
    context = "\n".join(filter(None, (text_of(fields[name], name).strip() for name in parts)))
    columns = _choice_columns(fields) if fields.keys().isdisjoint(_CHOICES) else []
    listed = _unpadded([fields[name] for name in columns])
    choice_fields = columns if listed else [first_of(_CHOICES)]
    choices, keys = _choices(listed or fields[choice_fields[0]])
    label = fields[first_of(_LABELS)]
    used = {*parts, *choice_fields, first_of(_LABELS), *_IDS}
    unused = [name for name, item in fields.items() if name not in used and _has_words(item)]
    has_passage = any(_has_words(fields.get(name)) for name in _PASSAGES)
    readings = _readings(label, choices, keys)
    return _Unlabelled(context, choices, str(label), readings, place, unused, has_passage)


def _has_words(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_has_words, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str) and any(map(str.isalpha, value))


def _choice_columns(fields: dict[str, Any]) -> list[str]:
    matches = [match for name in fields if (match := _CHOICE_COLUMN.fullmatch(name))]
    matches.sort(key=lambda match: (match[1] or match[2]).zfill(9))
    return [match[0] for match in matches]


def _choices(value: Any) -> tuple[list[str], list[str]]:
    """The choices, and the keys that the file gives them, if any."""
    keys: Any = []
    if isinstance(value, str):
        value = _list_in_a_cell(value)
    if isinstance(value, list) and value and all(isinstance(item, Mapping) for item in value):
        items = [{field_key(str(key)): part for key, part in item.items()} for item in value]
        value = {key: [item.get(key) for item in items] for key in ("text", "label")}
    if isinstance(value, Mapping):
        loose = {field_key(str(key)): part for key, part in value.items()}
        value = loose if isinstance(loose.get("text"), list) else value
    if isinstance(value, Mapping) and isinstance(value.get("text"), list):
        keys, value = value.get("label") or [], value["text"]
    elif isinstance(value, Mapping):
        keys, value = list(value), list(value.values())
    if not isinstance(value, list | tuple) or len(value) < 2:
        raise BrokenRecord("its choices are not a list of two or more", 'Write ["one", "other"]')
    choices = [text_of(choice, "choice").strip() for choice in value]
    if not all(choices):
        raise BrokenRecord("one of its choices is empty", "Mend it")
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
    items, from_one = [], arg("labels", "from-1")
    for item in found:
        meanings = {item.readings[style]: style for style in styles if style in item.readings}
        if len(meanings) != 1:
            problem = "names none of its choices. Mend it"
            if meanings:
                problem = f"could be {' or '.join(meanings.values())}. Choose with {arg('labels')}"
            elif all("from-1" in other.readings for other in found):
                problem = f"is not an index from 0. If labels count from 1, pass {from_one}"
            raise PrismError(f'{item.place}: the label "{item.label:.60}" {problem}.')
        [label] = meanings
        items.append(
            Item(context=item.context, choices=item.choices, label=label, place=item.place)
        )
    is_doubtful = len(items) >= _TOO_MANY_WITHOUT_A_ZERO and all(item.label for item in items)
    if asked is None and styles == ["index"] and is_doubtful:
        log.warning(f"No label in {name} is 0. If they count from 1, pass {from_one}.")
    return items
