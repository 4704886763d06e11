import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import re

import datasets
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prism import PrismError, limits
from prism.console.flags import Parser
from prism.errors import arguments_spelled
from tests.world import ROOT
from training import read_questions
from training.readers import decoding, tables
from training.readers.options import ReadOptions
from training.readers.origins import origins_of
from training.readers.records import ReadStatistics

RECORDS = [
    {"id": "007", "title": "Café", "text": 'Señor Müller said: "2,5 €; fine".\nA second line…'},
    {"id": "8", "title": "2020-01-01", "text": "NA"},
    {"id": "9", "title": "Zoë’s", "text": "Plain text"},
]
EXPECTED = [(r["id"], r["text"], {"title": r["title"]}) for r in RECORDS]


CASES = ROOT / "tests/cases"


@pytest.fixture(autouse=True)
def as_flags():
    """Messages name arguments as they do on the command line."""
    with arguments_spelled(Parser("prepare", None).spell):
        yield


def read(data, statistics=None, **options):
    origins = origins_of(data, ReadOptions(**options))
    documents = [d for origin in origins for d in origin.documents(statistics or ReadStatistics())]
    return [(d.id, d.text, d.metadata) for d in documents]


def write(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def as_table(delimiter=",", records=RECORDS, **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, records[0], delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def as_lines(records=RECORDS):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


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


def test_formats_with_a_schema_give_the_same_documents(tmp_path):
    folder, table = tmp_path / "é [1]", pa.Table.from_pylist(RECORDS)
    folder.mkdir()
    parquet.write_table(table, folder / "a.parquet")
    write(folder, "b.parquet.gz", gzip.compress((folder / "a.parquet").read_bytes()))
    for name, new in (("stream.arrow", pa.ipc.new_stream), ("file.arrow", pa.ipc.new_file)):
        with new(str(folder / name), table.schema) as writer:
            writer.write_table(table)
    data_set = datasets.Dataset.from_list(RECORDS)
    data_set.save_to_disk(folder / "saved")
    splits = datasets.DatasetDict(test=data_set.select([0]), train=data_set)
    splits.save_to_disk(folder / "splits")
    for data in (
        *folder.iterdir(),
        data_set,
        splits,
        data_set.to_iterable_dataset(),
        iter(RECORDS),
    ):
        assert read(data) == EXPECTED, data


def test_the_documented_hub_commands_stream_files_of_the_real_schemas(prism_command, tmp_path):
    from prism.data.corpus import Corpus

    fineweb = {
        "text": "A page.",
        "id": "<urn:uuid:1>",
        "dump": "CC-MAIN-2013-20",
        "url": "http://a",
        "file_path": "s3://b",
        "language": "en",
        "language_score": 0.9,
        "token_count": 3,
        "score": 2.5,
        "int_score": 3,
    }
    card = "---\nconfigs:\n- config_name: sample-10BT\n"
    card += "  data_files:\n  - split: train\n    path: sample/10BT/*\n---\n"
    write(tmp_path, "fineweb-edu/README.md", card)
    for name, rows in {
        "fineweb-edu/sample/10BT/000.parquet": [fineweb] * 5,
        "TinyStories/data/train-00000-of-00001.parquet": [{"text": "Once."}, {"text": ""}],
        "TinyStories/data/validation-00000-of-00001.parquet": [{"text": "Not this."}],
    }.items():
        parquet.write_table(pa.Table.from_pylist(rows), write(tmp_path, name, ""))

    data = f"hf:{tmp_path}/fineweb-edu:sample-10BT"
    prism_command("prepare", "--data", data, "--max-documents", 3, "--out", tmp_path / "f")
    documents = list(Corpus(tmp_path / "f"))
    assert [(d.id, d.text, d.metadata["int_score"]) for d in documents] == [
        ("<urn:uuid:1>", "A page.", 3)
    ] * 3
    stories = f"hf:{tmp_path}/TinyStories"
    summary = prism_command("prepare", "--data", stories, "--out", tmp_path / "t", "--json").json
    assert (summary["documents"], summary["empty"]) == (1, 1)
    assert [text for _, text, _ in read(f"{stories}::validation")] == ["Not this."]
    with pytest.raises(PrismError, match="hf:NAME:CONFIG:SPLIT"):
        read(f"{stories}::nowhere")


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


def test_a_guessed_encoding_is_reported_and_a_mixed_file_is_not_guessed(tmp_path):
    statistics = ReadStatistics()
    read(write(tmp_path, "a.txt", "un café".encode("cp1252")), statistics)
    assert '"café"' in statistics.notes[0]
    with pytest.raises(PrismError, match="line 2"):
        read(write(tmp_path, "b.txt", "café thé ôter île\n".encode("cp1252") + "é".encode()))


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


def test_a_large_json_array_on_one_line_is_streamed_whole(tmp_path):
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


def texts(data, statistics=None, **options):
    return [text for _, text, _ in read(data, statistics, **options)]


def refusal(data, **options):
    with pytest.raises(PrismError) as caught:
        read(data, **options)
    return str(caught.value)


def test_icelandic_in_windows_1252_needs_no_flag():
    path, statistics = CASES / "corpus-icelandic-cp1252.txt", ReadStatistics()
    assert texts(path, statistics) == [path.read_bytes().decode("cp1252").strip()]
    assert 'read as cp1252. If "Þórður"' in statistics.notes[0]


def test_a_code_page_that_passes_for_windows_1252_is_reported_with_a_word_to_check(tmp_path):
    polish = "Mała łąka była piękna, miała źródło"
    path, statistics = write(tmp_path, "a.txt", polish.encode("cp1250")), ReadStatistics()
    read(path, statistics)
    assert 'read as cp1252. If "Ma³a" looks wrong' in statistics.notes[0]
    assert texts(path, encoding="cp1250") == [polish]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_every_encoding_but_utf8_is_reported(encoding, tmp_path):
    for saved_as, notes in ((encoding, 1), ("utf-8", 0), ("utf-8-sig", 0)):
        path, statistics = write(tmp_path, "a.jsonl", as_lines().encode(saved_as)), ReadStatistics()
        assert read(path, statistics) == EXPECTED
        assert [f"read as {encoding}" in note for note in statistics.notes] == [True] * notes


@pytest.mark.parametrize("text", ["€5", "½ ¼ ¾ °", "ÀÉÎÕÜ ñ", "\x1b[31mred\x1b[0m é", "┌──┐"])
def test_valid_utf8_is_never_taken_for_another_encoding(text, tmp_path):
    assert texts(write(tmp_path, "a.txt", text + "\n")) == [text]


@pytest.mark.parametrize("block", range(64, 72))
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_the_encoding_is_found_wherever_the_first_accent_falls(
    block, encoding, tmp_path, monkeypatch
):
    monkeypatch.setattr(decoding, "_BLOCK", block)
    lines = ["plain words only"] * 11 + ["the café is open", "and so is Zoë’s"]
    path = write(tmp_path, "a.txt", "\r\n".join(lines).encode(encoding))
    assert texts(path, separator="line") == lines


def test_a_bad_byte_beyond_the_sample_is_refused_at_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_BLOCK", 64)
    path = write(tmp_path, "a.txt", "café\n".encode() * 99 + "café\n".encode("cp1252"))
    assert re.search("line 100: .*--encoding.*--skip-broken", refusal(path, separator="line"))
    assert texts(path, separator="line", skip_broken=True) == ["café"] * 99


def test_compression_is_told_by_content_whatever_the_ending_says(tmp_path):
    plain = as_lines().encode()
    skippable_frame = b"\x50\x2a\x4d\x18\x04\0\0\0four"
    for content in (plain, bz2.compress(plain), skippable_frame + zstd(plain)):
        assert read(write(tmp_path, "a.jsonl.gz", content)) == EXPECTED
    for content in (bz2.compress(plain), lzma.compress(plain)):
        assert "cut off" in refusal(write(tmp_path, "a.jsonl", content[:-12]), skip_broken=True)


@pytest.mark.parametrize("block", [*range(5, 12), 1 << 20])
def test_a_json_array_may_hold_what_json_lines_may(block, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_BLOCK", block)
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


def test_a_table_with_no_header_is_read_by_the_flag_that_its_refusal_names():
    path = CASES / "corpus-no-header.csv"
    assert "--no-header" in refusal(path)
    assert re.search('it has "1", "2", "3".*--text-field', refusal(path, no_header=True))
    documents = read(path, no_header=True, text_field=[2, "3"])
    assert len(documents) == 3
    assert documents[0] == (
        "corpus-no-header.csv:1",
        "Harbour side wins the regatta\nThe crew came from behind on the last leg.",
        {"1": "2"},
    )


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_table_with_no_header_shows_its_delimiter(delimiter, quoting, tmp_path):
    rows = as_table(delimiter, quoting=quoting).partition("\n")[2]
    documents = read(write(tmp_path, "a.csv", rows), no_header=True, text_field=3, id_field=1)
    assert documents == [(r["id"], r["text"], {"2": r["title"]}) for r in RECORDS]


def test_a_table_with_no_header_that_splits_two_ways_needs_its_delimiter(tmp_path):
    path = write(tmp_path, "a.csv", "1;one, two\n2;three, four\n")
    assert "--delimiter" in refusal(path, no_header=True, text_field=2)
    assert texts(path, no_header=True, text_field=2, delimiter=";") == ["one, two", "three, four"]


def test_a_row_of_data_is_not_taken_for_the_header(tmp_path):
    path = CASES / "corpus-value-named-text.csv"
    assert 'it has "id", "type", "body"' in refusal(path, skip_broken=True)
    assert texts(path, text_field="body")[0] == "The ferry leaves at noon."
    for content in (
        "body\nfirst\ntext\nlast\n",
        ",type,body\n\n0,text,first\n",
        "Title\nid;type;body\n1;Text;first\n",
        'id,body\n1,"first\nsome,text,inside\n"\n',
    ):
        assert "--text-field body" in refusal(write(tmp_path, "a.csv", content)), content
    titled = write(tmp_path, "a.csv", "Exported,today\nid,text\n1,a\n")
    assert "--header-line 2" in refusal(titled)
    assert texts(titled, header_line=2) == ["a"]


def test_a_first_line_that_names_the_column_but_looks_like_data_is_reported(tmp_path):
    statistics = ReadStatistics()
    read(write(tmp_path, "a.csv", "1,text,first\n2,note,second\n"), statistics)
    assert '"1" looks like data' in statistics.notes[0]


@pytest.mark.parametrize("row", ["1,some words\n", "words " * 200_000], ids=["short", "endless"])
def test_a_table_with_no_text_column_is_refused_from_its_start(row, tmp_path, monkeypatch):
    path = write(tmp_path, "a.csv", "id,body\n" + row * (20_000_000 // len(row)))
    sizes, blocks = [], decoding.read_blocks
    monkeypatch.setattr(
        decoding, "read_blocks", lambda p: (sizes.append(len(b)) or b for b in blocks(p))
    )
    assert "--text-field body" in refusal(path)
    assert 0 < sum(sizes) < 4 * tables._HEADER_SEARCH_CHARACTERS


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


def test_skipping_is_suggested_only_where_it_would_leave_something(tmp_path):
    lacking = '{"body": "a"}\n' * 3
    message = refusal(write(tmp_path, "a.jsonl", lacking))
    assert "--text-field body" in message
    assert "--skip-broken" not in message
    assert "--skip-broken" in refusal(write(tmp_path, "a.jsonl", lacking + GOOD))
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


def test_one_nul_does_not_make_a_short_file_binary(tmp_path):
    assert texts(write(tmp_path, "a.csv", "id,text\n1,café\0\n")) == ["café\0"]


def test_spaces_that_are_left_out_after_a_delimiter_are_reported(tmp_path):
    statistics = ReadStatistics()
    assert texts(write(tmp_path, "a.csv", 'id, text\n1, a\n2, " b"\n'), statistics) == ["a", " b"]
    assert "spaces after each ','" in statistics.notes[0]
