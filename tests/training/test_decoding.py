import bz2
import lzma
import re

import pytest

from prism import PrismError
from prism.storage import text_files as decoding
from tests.training.sample_files import CASES, EXPECTED, as_lines, read, refusal, texts, write, zstd
from training.data.readers.records import ReadStatistics

pytestmark = pytest.mark.usefixtures("as_flags")


def test_a_guessed_encoding_is_reported_and_a_mixed_file_is_not_guessed(tmp_path):
    statistics = ReadStatistics()
    read(write(tmp_path, "a.txt", "un café".encode("cp1252")), statistics)
    assert '"café"' in statistics.notes[0]
    with pytest.raises(PrismError, match="line 2"):
        read(write(tmp_path, "b.txt", "café thé ôter île\n".encode("cp1252") + "é".encode()))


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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_character_may_lie_across_the_end_of_the_sample(encoding, tmp_path, monkeypatch):
    lines = ["plain words only", "the café is open", "and so is Zoë’s"]
    path = write(tmp_path, "a.txt", "\r\n".join(lines).encode(encoding))
    for size in range(28, 50):
        monkeypatch.setattr(decoding, "_SAMPLE_BYTES", size)
        assert texts(path, separator="line") == lines


@pytest.mark.parametrize("word", ["café", "cafe"])
def test_a_bad_byte_beyond_the_sample_is_refused_at_its_line(word, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_SAMPLE_BYTES", 64)
    path = write(tmp_path, "a.txt", f"{word}\n".encode() * 99 + "café\n".encode("cp1252"))
    assert re.search("line 100: .*--encoding.*--skip-broken", refusal(path, separator="line"))
    assert texts(path, separator="line", skip_broken=True) == [word] * 99


def test_compression_is_told_by_content_whatever_the_ending_says(tmp_path):
    plain = as_lines().encode()
    skippable_frame = b"\x50\x2a\x4d\x18\x04\0\0\0four"
    for content in (plain, bz2.compress(plain), skippable_frame + zstd(plain)):
        assert read(write(tmp_path, "a.jsonl.gz", content)) == EXPECTED
    for content in (bz2.compress(plain), lzma.compress(plain)):
        assert "cut off" in refusal(write(tmp_path, "a.jsonl", content[:-12]), skip_broken=True)


def test_one_nul_does_not_make_a_short_file_binary(tmp_path):
    assert texts(write(tmp_path, "a.csv", "id,text\n1,café\0\n")) == ["café\0"]
