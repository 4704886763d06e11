"""The table of n-grams, against a search of every position."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attribution.index import ngrams
from attribution.index.coverage import Part
from attribution.index.merging import Merge
from prism.compute.ranks import Ranks
from prism.data.sequences import PositionSet, Sequences
from tests import world
from training import prepare


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Two words alone, so that long spans repeat, and one sentence in very many documents."""
    draw = np.random.default_rng(0)
    texts = ["".join(draw.choice([" a", " b"], 60, p=[0.8, 0.2])) for _ in range(30)]
    texts += [f"{' a b' * 10} {n}" for n in range(150)]
    return prepare(texts, tmp_path_factory.mktemp("text") / "corpus", vocabulary=259, holdout=0)


def every_span(part, tokens, asked):
    corpus = part.sequences.corpus
    everywhere = np.arange(corpus.token_count)
    text = corpus.tokens(everywhere)
    text[~part.positions.contains(everywhere) | (text == corpus.tokenizer.separator)] = -1
    padded = np.pad(text, len(tokens), constant_values=-1)
    agrees = np.lib.stride_tricks.sliding_window_view(padded, len(tokens)) == tokens
    rows, edges = np.nonzero(np.diff(agrees, prepend=False, append=False))
    return {
        (row - len(tokens) + start, start, end - start)
        for row, start, end in zip(rows[::2], edges[::2], edges[1::2], strict=True)
        if end - start >= 16 and start < asked.stop and end > asked.start
    }


def windows(spans, asked):
    starts = {place + step for _, place, length in spans for step in range(length - 15)}
    return {start for start in starts if asked.start - 16 < start < asked.stop}


@given(st.integers(0, 2**32), st.sampled_from([1, 64, 10_000]))
def test_every_span_is_found_and_none_is_invented(corpus, seed, first_read):
    draw, size = np.random.default_rng(seed), corpus.token_count
    edges = np.sort(draw.choice(size, 6, replace=False))
    held = PositionSet.of([0], [size]) - PositionSet.of(
        edges[::2], edges[::2] + draw.integers(1, 90)
    )
    part = Part(Sequences(corpus, [(0, size)], 16), held, True)
    starts = draw.integers([1800, size - 30, size - 30])
    tokens = corpus.tokens(np.concatenate([s + np.arange(draw.integers(10, 30)) for s in starts]))
    asked = range(*np.sort(draw.choice(len(tokens) + 1, 2, replace=False)))
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(ngrams, "_FIRST_READ", first_read)
        patch.setattr("attribution.index.merging._PORTION_ITEMS", (1, 100))
        patch.setattr("os.fsync", lambda file: None)
        blocks = [Path(folder, f"block-{number}.npy") for number in range(3)]
        everywhere = part.positions.at(np.arange(part.positions.size))
        for path, positions in zip(blocks, np.array_split(everywhere, 3), strict=True):
            np.save(path, ngrams.ngram_keys(part, positions))
        ngrams.write_ngrams(Merge(Path(folder), Path(folder), Ranks()), blocks, part)
        found = ngrams.Ngrams(Path(folder), part).spans(tokens, asked, None)
    expected = every_span(part, tokens, asked)
    assert found <= expected
    assert windows(found, asked) == windows(expected, asked)
    assert found == expected or first_read < 10_000


def test_a_span_is_flagged_however_little_of_the_index_is_read(attributor):
    first, second = (document["text"] for document in world.fact_documents()[1:3])
    completion = f" {first[200:330]} ~ {second[200:300]}"
    for settings in ({"entries": 1}, {"method": "similarity"}):
        found = attributor.attribute("So", completion, top=2, **settings).verbatim
        assert [match.document for match in found] == ["Quelm", "Brindor"]
