"""Task files: a context, choices and a label, under the names that common data sets give them."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from string import ascii_lowercase
from typing import Any, NamedTuple

from prism.data.tasks import Item, Task
from prism.errors import PrismError, arg
from prism.terminal import log
from training.config.reading import TaskOptions
from training.config.settings import validate
from training.data.readers.origins import only_origin
from training.data.readers.records import BrokenRecord, Record, Stream, by_key, names, text_of
from training.data.readers.tables import unpadded

_PASSAGES = ("passage", "article", "premise")
_QUESTIONS = ("question", "question_stem", "stem")
# These stand in for "context", and beside it they are no part of the item.
_PROMPTS = ("prompt", "ctx", "goal", "sentence")
_CONTEXTS = ("context", *_QUESTIONS, *_PROMPTS, *_PASSAGES)
_CHOICES = ("choices", "options", "endings", "answers")
_LABELS = ("label", "answer", "answerkey", "answer_key", "gold", "correct")
_CHOICE_COLUMN = re.compile(r"(?:choice|option|answer|ending|sol)s?_?(\d+|[a-z])|([a-h])")
_ID = re.compile(r"(.*_|[qu])?idx?")
# By chance, so many items with four choices would have no label 0 only once in 18 files.
_TOO_MANY_WITHOUT_A_ZERO = 10


class _Unlabelled(NamedTuple):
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
    return task_of(data, validate(TaskOptions, options))


def task_of(data: Any, options: TaskOptions) -> Task:
    widths: dict[str, int] = {}

    def parse(stream: Stream, record: Record, _: int) -> _Unlabelled:
        fields = record.value
        if not isinstance(fields, Mapping):
            raise BrokenRecord("it is not a record", "Give it a context, choices and a label")
        if options.no_header and "1" in fields:
            cells = list(fields.values())
            # Fixed by the first row, or a row with no label would give its last choice as one.
            width = widths.setdefault(stream.place, len(unpadded(cells)))
            fields = _by_position(cells[: max(width, len(unpadded(cells)), 2)])
        return _unlabelled(fields, f"{stream.place}, {record.place}")

    # A table's header, or a JSON file's list of items, is found by any of these fields.
    origin = only_origin(data, options.model_copy(update={"text_field": list(_CONTEXTS)}))
    found = origin.read_all(parse, "items")
    name = _task_name(origin.data) if isinstance(origin.data, str) else origin.name
    if widths:
        log.warning(f"{name}: column 1 was read as the question, and the last as the label.")
    for part, lacking in {
        "context": [item.place for item in found if not item.context],
        "passage": [item.place for item in found if not item.has_passage],
    }.items():
        if 0 < len(lacking) < len(found):
            log.warning(f"{len(lacking):,} item(s) have no {part}, first at {lacking[0]}.")
    if unused := dict.fromkeys(field for item in found for field in item.unused):
        log.warning(
            f"{name}: the text in {names(unused)} is not shown to the model. If an item needs it, "
            'put it in a "passage" field.'
        )
    return Task(name, _labelled(found, options.labels, name))


def _by_position(cells: list[str]) -> dict[str, Any]:
    """A row as MMLU has it: the question, each choice or one list of them, and the label."""
    choices = unpadded(cells[1:-1])
    listed = choices[0] if len(choices) == 1 else choices
    return {"question": cells[0], "choices": listed, "label": cells[-1]}


def _task_name(path: str) -> str:
    file = Path(path).absolute()
    stem = re.sub(r"(\.[A-Za-z]\w*)+$", "", file.name)
    is_split = stem in ("train", "validation", "valid", "dev", "test")
    return f"{file.parent.name}/{stem}" if is_split else stem


def _unlabelled(value: Mapping[Any, Any], place: str) -> _Unlabelled:
    fields = by_key(value)
    if isinstance(fields.get("question"), Mapping):
        # As ARC has it, with its stem and choices inside.
        inner = by_key(fields.pop("question"))
        fields = inner | fields

    def first_of(wanted: tuple[str, ...]) -> str:
        for name in wanted:
            if name in fields:
                return name
        raise BrokenRecord(f'no "{wanted[0]}" field (it has {names(fields)})', "Rename one")

    first_of(_CONTEXTS)
    questions = _QUESTIONS if "context" in fields else _QUESTIONS + _PROMPTS
    parts = [name for name in (*_PASSAGES, "context") if name in fields]
    parts += [name for name in questions if name in fields][:1]
    context = "\n".join(filter(None, (text_of(fields[name], name).strip() for name in parts)))
    columns = [match for name in fields if (match := _CHOICE_COLUMN.fullmatch(name))]
    if columns and fields.keys().isdisjoint(_CHOICES):
        columns.sort(key=lambda match: (match[1] or match[2]).zfill(9))
        parts += [match[0] for match in columns]
        choices, keys = _choices(unpadded([text_of(fields[one[0]], one[0]) for one in columns]))
    else:
        parts.append(first_of(_CHOICES))
        choices, keys = _choices(fields[parts[-1]])
    parts.append(first_of(_LABELS))
    label = fields[parts[-1]]
    others = [name for name in fields if name not in parts and not _ID.fullmatch(name)]
    return _Unlabelled(
        context=context,
        choices=choices,
        label=str(label),
        readings=_readings(label, choices, keys),
        place=place,
        unused=[name for name in others if _has_words(fields[name])],
        has_passage=any(_has_words(fields.get(name)) for name in _PASSAGES),
    )


def _has_words(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_has_words, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str) and any(map(str.isalpha, value))


def _choices(value: Any) -> tuple[list[str], list[str]]:
    """The choices, and the keys that the file gives them, if any."""
    keys: Any = []
    if isinstance(value, str):
        value = _list_in_a_cell(value)
    if isinstance(value, list) and all(isinstance(item, Mapping) for item in value):
        value = {key: [by_key(item).get(key) for item in value] for key in ("text", "label")}
    if isinstance(value, Mapping):
        columns = by_key(value)
        if not isinstance(columns.get("text"), list):
            columns = {"text": list(value.values()), "label": list(value)}
        keys = columns.get("label") or []
        value = columns["text"]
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
    if isinstance(label, str | bool) and text in choices:
        readings["text"] = choices.index(text)
    elif isinstance(label, str | bool) and text.casefold() in lowered:
        readings["text"] = lowered.index(text.casefold())
    return {style: choice for style, choice in readings.items() if 0 <= choice < len(choices)}


def _labelled(found: list[_Unlabelled], asked: str | None, name: str) -> list[Item]:
    """A style that fits the whole file settles the items that could be read in two ways."""
    allowed = [asked] if asked else ["index", "letter", "text"]
    styles = [s for s in allowed if all(s in item.readings for item in found)] or allowed
    may_count_from_1 = asked is None and all("from-1" in item.readings for item in found)
    from_1 = f"If labels count from 1, pass {arg('labels', 'from-1')}"
    items = []
    for item in found:
        meanings = {item.readings[style]: style for style in styles if style in item.readings}
        if len(meanings) != 1:
            problem = "names none of its choices. Mend it"
            if meanings:
                problem = f"could be {' or '.join(meanings.values())}. Choose with {arg('labels')}"
            elif may_count_from_1:
                problem = f"is not an index from 0. {from_1}"
            raise PrismError(f'{item.place}: the label "{item.label:.60}" {problem}.')
        [label] = meanings
        items.append(
            Item(context=item.context, choices=item.choices, label=label, place=item.place)
        )
    if may_count_from_1 and styles == ["index"] and len(items) >= _TOO_MANY_WITHOUT_A_ZERO:
        log.warning(f"No label in {name} is 0. {from_1}.")
    return items
