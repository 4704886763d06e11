import bz2
import csv
import datetime
import gzip
import json
import lzma
import re

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prism import PrismError, limits
from tests.training.sample_files import (
    EXPECTED,
    RECORDS,
    as_lines,
    as_table,
    read,
    refusal,
    texts,
    write,
    zstd,
)
from training import read_questions
from training.config.reading import ReadOptions
from training.data.readers.origins import named_paths, origins_of
from training.data.readers.records import ReadStatistics

pytestmark = pytest.mark.usefixtures("as_flags")

FORMATS = {
    "a.jsonl": as_lines(),
    "lines.json": as_lines(),
    "array.json": json.dumps(RECORDS, ensure_ascii=False),
    "array.jsonl": json.dumps(RECORDS, ensure_ascii=False, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}, ensure_ascii=False, indent=2),
    "pretty.jsonl": "\n".join(json.dumps(r, ensure_ascii=False, indent=2) for r in RECORDS),
    "a.csv": as_table(),
    "A.TSV": as_table("\t"),
    "semicolons.csv": as_table(";"),
    "tabs.csv": as_table("\t"),
    "quoted.csv": as_table(quoting=csv.QUOTE_ALL),
    "titled.csv": "My export, 2020,\n\n" + as_table(),
    "hinted.csv": "sep=;\n" + as_table(";"),
    "gaps.csv": as_table() + ",,\n\nid,title,text\n",
    "names.csv": as_table().replace("id,title,text", " ID ,Title, TEXT"),
    "names.jsonl": as_lines().replace('"text"', '"Text "').replace('"id"', '"ID"'),
}


SAVINGS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "dos end mark": lambda text: (text.rstrip("\n") + "\n\x1a").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "zstd in two frames": lambda text: zstd(text.encode()[:9]) + zstd(text.encode()[9:]),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_file_as_people_save_it_gives_the_same_documents(saving, tmp_path):
    for name, content in FORMATS.items():
        assert read(write(tmp_path / "é [1]", name, SAVINGS[saving](content))) == EXPECTED, name
    text = RECORDS[0]["text"]
    assert read(write(tmp_path, "a.md", SAVINGS[saving](text + "\n"))) == [("a.md", text, {})]


def test_fields_may_be_missing_null_or_of_changing_type(tmp_path):
    records = [
        {"text": "a", "year": None},
        {"text": "b", "id": 2.0, "year": 1999, "tags": ["x"]},
        {"text": 1984, "id": 2**70, "year": "unknown", "score": float("nan")},
        {"text": None, "id": "empty"},
        "bare",
    ]
    statistics = ReadStatistics()
    assert read(write(tmp_path, "a.jsonl", as_lines(records)), statistics) == [
        ("a.jsonl:1", "a", {}),
        ("2", "b", {"tags": ["x"], "year": 1999}),
        (str(2**70), "1984", {"year": "unknown"}),
        ("a.jsonl:5", "bare", {}),
    ]
    assert (statistics.read, statistics.empty) == (5, 1)
    assert read([{"text": "a", "on": datetime.date(2020, 1, 2)}])[0][2] == {"on": "2020-01-02"}


@pytest.mark.parametrize(
    ("separator", "expected"),
    [
        (None, ["a\nb --- c\n\n--- \nd"]),
        ("---", ["a\nb --- c", "d"]),
        ("blank", ["a\nb --- c", "---\nd".replace("---", "--- ")]),
        ("line", ["a", "b --- c", "---", "d"]),
    ],
)
def test_a_separator_splits_only_at_whole_lines(separator, expected, tmp_path):
    path = write(tmp_path, "a.txt", "a\nb --- c\n\n--- \nd\n")
    assert [text for _, text, _ in read(path, separator=separator)] == expected


def test_folders_and_globs_are_read_in_order_and_account_for_every_file(tmp_path):
    for name in ("b/é.md", "a.txt", "b/c/d.txt", "b/photo.png", ".hidden.txt", "b/run/run.json"):
        write(tmp_path, name, "words")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    statistics = ReadStatistics()
    assert [d[0] for d in read(tmp_path, statistics)] == ["a.txt", "b/c/d.txt", "b/é.md"]
    assert (statistics.files, statistics.ignored_files) == (3, 4)
    (tmp_path / "b" / "loop").unlink()
    assert [d[0] for d in read(f"{tmp_path}/**/*.txt")] == ["a.txt", "b/c/d.txt"]
    assert [d[0] for d in read(f"{tmp_path}/**")] == ["a.txt", "b/c/d.txt", "b/é.md"]


GOOD = '{"text": "é"}\n'


BROKEN = {
    "cut.jsonl": (GOOD + '{"text": "a\n' + GOOD, "line 2: it is not valid JSON"),
    "field.jsonl": (GOOD + '{"body": "a"}\n' + GOOD, "line 2.*--text-field body"),
    "twice.jsonl": (GOOD + '{"text": "a", "text": "b"}\n' + GOOD, 'line 2.*"text" twice'),
    "list.jsonl": (GOOD + '{"text": ["a"]}\n' + GOOD, "line 2.*is a list"),
    "half-emoji.jsonl": (GOOD + '{"text": "\\ud83d"}\n' + GOOD, "line 2.*not valid text"),
    "byte.jsonl": (GOOD.encode() + b'{"text": "\xe9"}\n' + GOOD.encode(), "line 2.*--encoding"),
    "deep.jsonl": (
        GOOD + '{"text": "a", "x": ' + "[" * 70 + "]" * 70 + "}\n" + GOOD,
        "line 2.*nested",
    ),
    "deeper.jsonl": (GOOD + "[" * 100_000 + "\n" + GOOD, "line 2.*nested"),
    "cells.csv": ("id,text\n1,é\n2,a,b\n3,é\n", "line 3: it has 3 cell"),
    "short.csv": ("id,text\n1,é\n2\n3,é\n", "line 3: it has 1 cell"),
    "quote.tsv": ('id\ttext\n1\té\n2\t"Hi" she said\n3\té\n', "line 3.*--literal-quotes"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_record_stops_the_job_at_its_line_or_is_skipped_and_counted(name, tmp_path):
    content, message = BROKEN[name]
    path, statistics = write(tmp_path, name, content), ReadStatistics()
    with pytest.raises(PrismError, match=f"{name}, {message}"):
        read(path)
    assert [text for _, text, _ in read(path, statistics, skip_broken=True)] == ["é", "é"]
    assert (statistics.read, statistics.skipped) == (3, 1)


UNREADABLE = {
    "empty.jsonl": ("", "no text"),
    "header.csv": ("id,text\n", "no text"),
    "cut.jsonl.gz": (gzip.compress(as_lines().encode())[:-12], "cut off"),
    "cut.jsonl.zst": (zstd(as_lines().encode())[:-12], "cut off"),
    "cut.json": (json.dumps(RECORDS, indent=1)[:-2], "line 16.*cut off"),
    "open-quote.csv": ('id,text\n1,"a\n2,b\n3,c\n', "line 2.*not closed"),
    "two-texts.csv": ("text,text\na,b\n", 'two columns are named "text"'),
    "no-text.csv": ("id;body\n1;a\n", '"id", "body".*--text-field body'),
    "russian.txt": ("Привет, как дела у тебя".encode("cp1251"), "--encoding"),
    "japanese.txt": ("これは日本語の文章です".encode("shift_jis"), "--encoding"),
    "mac.txt": ("déjà été préféré, très réservé".encode("mac_roman"), "--encoding"),
    "binary.txt": (bytes(range(40)) * 9, "does not look like text"),
    "lines.txt": (as_lines(), "--format jsonl"),
    "a.docx": ("words", "--format"),
    "bad.parquet": ("words", "cannot be read"),
    "bad.arrow": ("words and words", "cannot be read"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_file_that_could_be_misread_is_refused_even_when_skipping(name, tmp_path):
    content, message = UNREADABLE[name]
    with pytest.raises(PrismError, match=f"{name}.*{message}"):
        read(write(tmp_path, name, content), skip_broken=True)


def test_the_flags_that_messages_name_settle_the_matter(tmp_path):
    russian = write(tmp_path, "a.txt", "Привет, мир".encode("cp1251"))
    assert read(russian, encoding="cp1251")[0][1] == "Привет, мир"
    unquoted = write(tmp_path, "a.tsv", 'id\ttext\n1\t"Go\n2\tnow"\n')
    with pytest.raises(PrismError, match="swallowed"):
        read(unquoted)
    assert [d[1] for d in read(unquoted, literal_quotes=True)] == ['"Go', 'now"']
    titled = write(tmp_path, "a.dat", "Text\nkey:Main Text\n1:a\n")
    options = {"format": "csv", "delimiter": ":", "header_line": 2}
    assert read(titled, text_field="main-text", id_field="key", **options) == [("1", "a", {})]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "word\n" * 900),
        ("a.jsonl", as_lines(["x" * 2000])),
        ("a.json", json.dumps(["x" * 2000])),
        ("a.csv", "text\n" + "x" * 2000),
    ],
    ids=["text", "jsonl", "json", "csv"],
)
def test_a_document_over_the_limit_is_refused(name, content, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "DOCUMENT_CHARACTERS", 1000)
    with pytest.raises(PrismError, match=r"line \d+: it is over the limit"):
        read(write(tmp_path, name, content))


def test_a_large_json_array_on_one_line_may_be_longer_than_a_document(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "DOCUMENT_CHARACTERS", 10_000)
    records = [{"id": n, "text": f"é{n} " * (n % 300 + 1)} for n in range(5000)]
    content = json.dumps(records, ensure_ascii=False)
    assert len(content) > 3 << 20
    expected = [(str(r["id"]), r["text"], {}) for r in records]
    assert read(write(tmp_path, "a.json", content)) == expected


@given(
    st.lists(
        st.text(st.characters(codec="utf-8", exclude_characters="\r\0")).filter(str.strip),
        min_size=1,
    ),
    st.sampled_from([",", ";", "|"]),
)
def test_any_text_survives_csv_and_json(tmp_path_factory, texts, delimiter):
    records = [{"id": f"d{n}", "text": text} for n, text in enumerate(texts)]
    folder = tmp_path_factory.mktemp("any")
    for name, content in (("a.csv", as_table(delimiter, records)), ("a.jsonl", as_lines(records))):
        assert [text for _, text, _ in read(write(folder, name, content))] == texts


def test_python_arguments_that_could_mean_two_things_are_refused(tmp_path):
    with pytest.raises(PrismError, match="also a file"):
        read([str(write(tmp_path, "a.txt", "words"))])
    with pytest.raises(PrismError, match="like a record"):
        read({"text": ["a", "b"]})
    with pytest.raises(PrismError, match="data frame"):
        read(datasets.Dataset.from_list(RECORDS).to_pandas())


def test_a_json_array_may_hold_what_json_lines_may(tmp_path):
    content = (
        '[{"text": "NaN,]\tInfinity\n\\\\\\"\\\\", "a": NaN, "b": -Infinity, "c": 1.10},\n'
        '{"text": "\\ud83d"},\n{"text": "a", "text": "b"},\n'
        f'{{"id": {2**70}, "text": "\\ud83d\\ude80"}},\n]'
    )
    statistics = ReadStatistics()
    assert read(write(tmp_path, "a.json", content), statistics, skip_broken=True) == [
        ("a.json:1", 'NaN,]\tInfinity\n\\"\\', {"b": "-inf", "c": 1.1}),
        (str(2**70), "🚀", {}),
    ]
    assert [re.search(r"line \d+", note)[0] for note in statistics.notes] == ["line 3", "line 4"]


@pytest.mark.parametrize("item", ["1" * 5000, "{'text': 1}", '"a\\\n"', '"a" "b"', "[" * 9999])
def test_a_fault_in_a_json_array_is_refused_at_its_line(item, tmp_path):
    path = write(tmp_path, "a.json", f'[\n"a",\n{item}\n]')
    assert re.search("a.json, line [34]: .*cannot be skipped", refusal(path, skip_broken=True))


def test_dotted_names_reach_nested_texts_and_ids(tmp_path):
    records = [{"Page": {"title": "T", "Main Text": "body", "key": 7, "year": 1999}, "a.b": "flat"}]
    before = json.dumps(records)
    options = {"text_field": ["page.title", "page.main-text", "a.b"], "id_field": "page.key"}
    wrapped = write(tmp_path, "a.json", json.dumps({"data": records}))
    for data in (records, wrapped, datasets.Dataset.from_list(records)):
        assert read(data, **options) == [("7", "T\nbody\nflat", {"page": {"year": 1999}})]
    assert json.dumps(records) == before
    assert '"Page.title"' in refusal(records, text_field="page.titel")
    assert "could each be" in refusal([{"p": [{"t": "a"}, {"t": "b"}]}], text_field="p.t")


def test_joined_fields_must_all_be_there_but_may_be_empty():
    assert texts([{"a": None, "b": "x"}], text_field=["a", "b"]) == ["x"]
    assert 'no "a" field' in refusal([{"b": "x"}], text_field=["a", "b"])


def test_skipping_is_suggested_only_after_a_record_that_could_be_read(tmp_path):
    lacking = '{"body": "a"}\n' * 3
    message = refusal(write(tmp_path, "a.jsonl", lacking))
    assert "--text-field body" in message
    assert "--skip-broken" not in message
    assert "--skip-broken" in refusal(write(tmp_path, "a.jsonl", GOOD + lacking))


def test_questions_may_have_no_header_or_nested_fields(tmp_path):
    expected = [{"id": "q1", "prompt": "The sky is", "completion": " blue"}]
    path = write(tmp_path, "a.csv", "q1,The sky is, blue\n")
    with pytest.raises(PrismError, match="--no-header"):
        read_questions(path)
    with pytest.raises(PrismError, match="could each be the completion"):
        read_questions(path, no_header=True)
    assert read_questions(path, no_header=True, text_field=2, id_field=1) == expected
    nested = [{"q": {"key": "q1", "text": "The sky is"}, "completion": " blue"}]
    assert read_questions(nested, text_field="q.text", id_field="q.key") == expected
    [question] = read_questions(write(tmp_path, "a.csv", "The sky is, blue\n"), no_header=True)
    assert question == expected[0] | {"id": "a.csv, line 1"}


@pytest.mark.parametrize(
    ("user", "answer"),
    [("prompts", "response"), ("Query", "Reply"), ("user_input", "model_output")],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_an_exchange_under_other_names_is_read_by_the_flags_that_its_refusal_gives(
    name, user, answer, tmp_path
):
    records = [{"title": "T", answer: "A pear.", user: "Name a fruit."}]
    path = write(tmp_path, name, as_table(",", records) if "csv" in name else as_lines(records))
    message = refusal(path)
    assert "--text-field" not in message
    templates = dict(re.findall(r"--(\w+)-template '(.+?)'", message))
    options = ReadOptions(user_template=templates["user"], answer_template=templates["answer"])
    [document] = origins_of(path, options)[0].documents(ReadStatistics())
    assert [turn["content"] for turn in document.conversation["messages"]] == [
        "Name a fruit.",
        "A pear.",
    ]


def test_a_record_with_no_text_gets_the_remedies_that_could_apply():
    assert 'rename it to "messages"' in refusal([{"dialog": [{"role": "user", "content": "a"}]}])
    assert re.search("--text-field NAME.*--user-template", refusal([{"left": "a", "right": "b"}]))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_metadata_keeps_its_spaces(name, tmp_path):
    records = [{"text": "a", "prefix": "Answer: ", "joint": " ", "word": " north", "none": ""}]
    path = write(tmp_path, name, as_table(",", records) if "csv" in name else as_lines(records))
    assert read(path)[0][2] == {"prefix": "Answer: ", "joint": " ", "word": " north"}


def test_no_more_questions_are_read_than_were_asked_for():
    assert len(read_questions(["One", "Two", "Three"], max_documents=2)) == 2


def test_a_folder_may_be_named_like_the_text_field(tmp_path):
    write(tmp_path, "text/a.txt", "words")
    assert texts(named_paths([str(tmp_path / "text")])) == ["words"]
    assert texts(named_paths([str(tmp_path / "**/text")])) == ["words"]
