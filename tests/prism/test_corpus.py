import json
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from attribution.excerpts import excerpt
from prism.data.corpus import Corpus, shard_path
from prism.data.sequences import NO_SEQUENCE, PositionSet, Sequences
from prism.errors import PrismError
from prism.terminal import printable
from training import prepare
from training.data.preparing import shards

AWKWARD = [
    "<|endoftext|>",
    "👩‍👩‍👧",
    "e\u0301",
    "\r\n",
    "\x00",
    "\ufeff",
    "日本語",
    "\ufffd",
    " the",
]
texts = st.lists(st.text() | st.sampled_from(AWKWARD), min_size=1, max_size=6).map("".join)
documents = st.lists(texts.filter(str.strip), min_size=1, max_size=8)


def byte_lengths(corpus, tokens):
    """In a byte-level vocabulary, each character of a token's spelling stands for one byte."""
    return [len(corpus.tokenizer.backend.id_to_token(token)) for token in tokens]


@given(documents)
def test_any_text_comes_back_whole_and_every_position_finds_its_characters(
    small_corpus, given_texts
):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "SHARD_BYTES", 600)
        records = [{"id": n, "text": text} for n, text in enumerate(given_texts)]
        options = {"tokenizer": str(small_corpus), "holdout": 0, "control_tokens": "text"}
        corpus = prepare(records, Path(folder) / "c", **options)
        assert [document.text for document in corpus] == given_texts
        position = 0
        for number, text in enumerate(given_texts):
            start, end = corpus.document_span(number)
            assert start == position
            position = end
            *tokens, last = corpus.tokens(np.arange(start, end)).tolist()
            assert last == corpus.tokenizer.separator
            assert last not in tokens
            assert corpus.tokenizer.decode(tokens) == text
            numbers, offsets = corpus.locate(np.arange(start, end))
            assert numbers.tolist() == [number] * (end - start)
            assert offsets.tolist() == list(range(end - start))

            character_of_byte = [i for i, c in enumerate(text) for _ in c.encode()]
            ends = np.cumsum(byte_lengths(corpus, tokens)).tolist()
            expected = [
                [character_of_byte[a], character_of_byte[b - 1] + 1]
                for a, b in zip([0, *ends], ends, strict=False)
            ]
            assert corpus.character_spans(number)[:-1].tolist() == expected
            middle = len(tokens) // 2
            shown = SimpleNamespace(**excerpt(corpus, number, np.array([start + middle]))[1])
            assert text[shown.start :].startswith(shown.text)
            assert [shown.start + edge for edge in shown.marks[0]] == expected[middle]
        assert position == corpus.token_count


def word_tokenizer(path, words):
    vocabulary = {word: number for number, word in enumerate(["?", *words])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    backend.normalizer = tokenizers.normalizers.Lowercase()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.enable_truncation(2)
    backend.enable_padding(length=50)
    backend.save(str(path))
    return str(path)


def test_a_lossy_truncating_tokenizer_with_a_large_vocabulary_loses_no_text(tmp_path):
    tokenizer = word_tokenizer(tmp_path / "t.json", [f"w{n}" for n in range(1, 70_000)])
    corpus = prepare(["W69999  w65536 Ünknown w2"], tmp_path / "c", tokenizer=tokenizer)
    assert corpus.tokens(np.arange(corpus.token_count)).tolist() == [69999, 65536, 0, 2, 70_000]
    text = corpus.document(0).text
    assert [text[a:b] for a, b in corpus.character_spans(0)] == [
        "W69999",
        "w65536",
        "Ünknown",
        "w2",
        "",
    ]


def test_positions_above_two_to_the_32_find_their_token_document_and_row(tmp_path):
    tokenizer = word_tokenizer(tmp_path / "t.json", ["a", "b", "c"])
    one = prepare(["a b " * 500_000, "c b a"], tmp_path / "c", tokenizer=tokenizer, holdout=0)
    copies, size = 4400, one.token_count
    for number in range(1, copies):
        os.link(shard_path(one.path, 0, "train"), shard_path(one.path, number, "train"))
    manifest = one.manifest | {"shards": one.manifest["shards"] * copies}
    (one.path / "corpus.json").write_text(json.dumps(manifest))

    corpus = Corpus(one.path)
    last = np.arange(copies * size - 4, copies * size)
    assert last[0] > 2**32
    assert corpus.tokens(last).tolist() == [3, 2, 1, 4]
    assert [a.tolist() for a in corpus.locate(last)] == [[2 * copies - 1] * 4, [0, 1, 2, 3]]
    assert excerpt(corpus, 2 * copies - 1, last[1:2])[1]["marks"] == [(2, 3)]
    rows = Sequences(corpus, [corpus.train_span], 2)
    [row], [column] = rows.locate(last[2:3])
    assert row > 2**31
    assert rows.read(np.array([row])).targets[0, column] == 1


@given(st.integers(2, 40), st.integers(1, 500))
def test_rows_predict_each_position_once_from_the_token_before(small_corpus, context, cut):
    corpus = Corpus(small_corpus)
    rows = Sequences(corpus, [(0, cut), (cut, cut), (cut, corpus.token_count)], context)
    batch = rows.read(np.array([*range(len(rows)), NO_SEQUENCE]))
    everything = np.arange(corpus.token_count)
    tokens = corpus.tokens(everything).tolist()
    assert batch.positions[batch.counted].tolist() == everything.tolist()
    assert batch.targets[batch.counted].tolist() == tokens
    assert batch.inputs[batch.counted].tolist() == [corpus.tokenizer.separator, *tokens[:-1]]
    assert batch.positions[rows.locate(everything)].tolist() == everything.tolist()


pairs = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)).map(sorted), max_size=5)


@given(pairs, pairs, st.integers(0, 30), st.integers(1, 9))
def test_intervals_behave_as_sets(first, second, start, length):
    def members(intervals):
        found = set(np.flatnonzero(intervals.contains(np.arange(50))).tolist())
        assert intervals.size == len(found)
        return found

    a, b = (PositionSet.of([p[0] for p in ps], [p[1] for p in ps]) for ps in (first, second))
    x, y = ({n for pair in ps for n in range(*pair)} for ps in (first, second))
    assert [members(s) for s in (a, a | b, a & b, a - b)] == [x, x | y, x & y, x - y]
    window = set(range(start, start + length))
    assert members(a.within(start, start + length)) == x & window
    assert a.touches(np.array([start]), np.array([start + length]))[0] == bool(x & window)


@given(st.text(st.characters()))
def test_no_control_character_survives_being_made_printable(text):
    import unicodedata

    assert not {"Cc", "Cs", "Zl", "Zp"} & set(map(unicodedata.category, printable(text)))
    assert printable(text) == text or not text.isprintable()


def test_a_cut_off_shard_is_refused(small_corpus, tmp_path):
    corpus = prepare(["some text"], tmp_path / "c", tokenizer=str(small_corpus))
    shard = shard_path(corpus.path, 0, "train")
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(PrismError, match="missing or damaged"):
        Corpus(corpus.path).document(0)
