import json

import pytest

from prism.errors import PrismError
from training.readers.options import ReadOptions
from training.readers.tasks import task_of

EXPECTED = [("Sky?", ["red", "blue", "café"], 1), ("Grass?", ["green", "pink"], 0)]


def read(tmp_path, content, name="quiz.jsonl", labels=None):
    if not isinstance(content, str):
        content = "\n".join(map(json.dumps, content))
    (tmp_path / name).write_text(content, encoding="utf-8")
    task = task_of(tmp_path / name, ReadOptions(), labels)
    return [(item.context, item.choices, item.label) for item in task.items]


def labelled(*labels):
    return [
        {"context": context, "choices": choices, "label": label}
        for (context, choices, _), label in zip(EXPECTED, labels, strict=True)
    ]


@pytest.mark.parametrize(
    "labels",
    [
        (1, 0),
        ("1", "0"),
        (1.0, 0.0),
        ("B", "a"),
        ("(b)", "A."),
        ("Blue", "green"),
        ("B", 0),
        ("1E+00", "0.0"),
    ],
)
def test_labels_may_be_indexes_letters_or_the_answers_text(tmp_path, labels):
    assert read(tmp_path, labelled(*labels)) == EXPECTED


@pytest.mark.parametrize(
    "table",
    [
        'context,choices,label\nSky?,"[""red"", ""blue"", ""café""]",1\n'
        "Grass?,\"['green', 'pink']\",0",
        "My quiz\n\nQuestion;A;B;C;Answer\r\nSky?;red;blue;café;B\r\nGrass?;green;pink;;A\r\n",
        "\ufeffprompt,Choice 1,Choice 2,Choice 3,gold\nSky?,red,blue,café,blue\n"
        "Grass?,green,pink,,green",
    ],
)
def test_tables_hold_choices_in_a_cell_or_in_columns(tmp_path, table):
    assert read(tmp_path, table, "quiz.csv") == EXPECTED


def test_choices_that_carry_their_own_keys(tmp_path):
    records = [
        {"question": context, "choices": {"text": choices, "label": keys}, "answerKey": key}
        for (context, choices, _), keys, key in zip(EXPECTED, ("ABC", "12"), "B1", strict=True)
    ]
    for record in records:
        record["choices"]["label"] = list(record["choices"]["label"])
    assert read(tmp_path, records) == EXPECTED


def test_labels_that_could_mean_two_things_need_the_flag(tmp_path):
    sums = [{"context": "0 + 1?", "choices": ["1", "0"], "label": "1"}]
    with pytest.raises(PrismError, match=r"line 1.*could be index or text.*--labels"):
        read(tmp_path, sums)
    assert read(tmp_path, sums, labels="text")[0][2] == 0
    with pytest.raises(PrismError, match=r"line 2.*--labels from-1"):
        read(tmp_path, labelled(2, 2))
    assert read(tmp_path, labelled(2, 1), labels="from-1") == EXPECTED


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": -1}, "names none of its choices"),
        ({"label": None}, "names none of its choices"),
        ({"label": True}, "names none of its choices"),
        ({"label": "Z"}, "names none of its choices"),
        ({"choices": ["one"]}, "two or more"),
        ({"choices": "['a' 'b' 'c']"}, "two or more"),
        ({"choices": ["a", " "]}, "is empty"),
    ],
)
def test_a_broken_item_is_named_by_its_line(tmp_path, change, message):
    first, second = labelled(0, 0)
    with pytest.raises(PrismError, match=f"quiz.jsonl, line 2: .*{message}"):
        read(tmp_path, [first, second | change])
