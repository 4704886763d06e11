import csv
import gzip
import re

import pytest

from tests.training.sample_files import CASES, RECORDS, as_table, read, refusal, texts, write
from training.data.readers.records import ReadStatistics

pytestmark = pytest.mark.usefixtures("as_flags")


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


def test_a_table_with_no_text_column_is_refused_from_its_start(tmp_path):
    whole = gzip.compress(b"id,body\n" + b"1,some words\n" * 500_000)
    assert "--text-field body" in refusal(write(tmp_path, "a.csv.gz", whole[:-12]))


def test_spaces_that_are_left_out_after_a_delimiter_are_reported(tmp_path):
    statistics = ReadStatistics()
    assert texts(write(tmp_path, "a.csv", 'id, text\n1, a\n2, " b"\n'), statistics) == ["a", " b"]
    assert "spaces after each ','" in statistics.notes[0]
