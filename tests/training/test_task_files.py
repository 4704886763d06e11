import json

import pytest

from prism.errors import PrismError
from prism.terminal import log
from tests.world import ROOT
from training import read_messages, read_questions, read_task

EXPECTED = [("Sky?", ["red", "blue", "café"], 1), ("Grass?", ["green", "pink"], 0)]


CASES = ROOT / "tests/cases"


pytestmark = pytest.mark.usefixtures("as_flags")


@pytest.fixture
def warnings(monkeypatch):
    given = []
    monkeypatch.setattr(log, "warning", given.append)
    return given


def read(tmp_path, content, name="quiz.jsonl", labels=None):
    if not isinstance(content, str):
        content = "\n".join(map(json.dumps, content))
    (tmp_path / name).write_text(content, encoding="utf-8")
    task = read_task(tmp_path / name, labels=labels)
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


def items(data, **options):
    return [(item.context, item.choices, item.label) for item in read_task(data, **options).items]


@pytest.mark.parametrize("name", ["passage", "article", "premise", "context"])
def test_a_passage_comes_before_its_question(name, tmp_path, warnings):
    content = (CASES / "task-with-passage.jsonl").read_text().replace("passage", name)
    start, end = "Mira keeps her bicycle in the", "the bakery.\nWhere is the bicycle?"
    assert read(tmp_path, content) == [
        (f"{start} shed behind {end}", ["in the shed", "in the cellar"], 0),
        (f"{start} cellar under {end}", ["in the shed", "in the cellar"], 1),
    ]
    assert warnings == []


def test_text_that_a_task_leaves_unused_is_named(tmp_path, warnings):
    first, second = labelled(1, 0)
    more = {"id": "q2", "year": "1999", "story": "Once.", "prompt": "Say.", "facts": {"a": ["Wet"]}}
    assert read(tmp_path, [first, second | more]) == EXPECTED
    [warning] = warnings
    assert 'the text in "story", "prompt", "facts" is not shown' in warning


def test_a_stem_and_its_choices_may_be_nested_in_the_question(warnings):
    assert items(CASES / "task-nested-stem.jsonl") == [
        ("What melts ice fastest?", ["shade", "heat", "silence"], 1),
        ("What do bees collect?", ["nectar", "gravel", "coins"], 0),
    ]
    assert warnings == []
    choices = [{"label": "2", "text": "b"}, {"label": "1", "text": "a"}]
    numbered = {"question": {"stem": "Q", "choices": choices}, "answerKey": "1"}
    assert items([numbered]) == [("Q", ["b", "a"], 1)]


def test_a_task_with_no_header_is_read_by_the_flag_that_its_refusal_names(warnings):
    with pytest.raises(PrismError, match="--no-header"):
        items(CASES / "task-no-header.csv")
    assert items(CASES / "task-no-header.csv", no_header=True) == [
        ("What melts ice fastest?", ["shade", "heat", "silence", "distance"], 1),
        ("What do bees collect, mostly?", ["nectar", "gravel", "coins", "thread"], 0),
    ]
    assert "column 1 was read as the question" in warnings[0]


def test_a_choice_that_spells_a_columns_name_is_not_a_header(tmp_path):
    with pytest.raises(PrismError, match="--no-header"):
        read(tmp_path, "Sky?,red,blue,B\nWhat ends in a mark?,question,answer,A\n", "quiz.csv")


def test_a_row_with_no_label_does_not_give_its_last_choice_as_one(tmp_path):
    (tmp_path / "sums.csv").write_text("sep=,\n1 + 1?,3,2,0,B,\n1 - 1?,3,2,0,,\n")
    with pytest.raises(PrismError, match='line 3: the label "" names none'):
        items(tmp_path / "sums.csv", no_header=True)


def test_an_item_that_lacks_the_passage_which_others_have_is_named(tmp_path, warnings):
    first, second = labelled(1, 0)
    read(tmp_path, [first | {"passage": "Look up."}, second | {"passage": None}])
    [warning] = warnings
    assert "1 item(s) have no passage" in warning
    assert warning.endswith("line 2.")


@pytest.mark.parametrize("reader", [read_task, read_questions, read_messages])
def test_several_files_are_refused_where_one_is_read(reader, tmp_path):
    paths = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    for path in paths:
        path.write_text("{}")
    with pytest.raises(PrismError, match="2 files or sets were given where one is read"):
        reader(paths)
