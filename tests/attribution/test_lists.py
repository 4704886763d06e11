from unittest.mock import patch

import faiss
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from attribution.index import codebook as codebooks
from attribution.index.codebook import Codebook
from attribution.index.lists import SortedLists, pack_ids, quotas, unpack_ids
from attribution.index.merge import Merge, entry_dtype
from attribution.index.probes import ByToken, NearestByToken
from prism import limits
from prism.errors import PrismError
from prism.run import Run
from tests.world import ROOT

ENTRIES, LISTS, WIDTH, CPU = 3000, 8, 56, torch.device("cpu")
TOKENS = np.array([0, 5, 70_000])


@given(st.integers(0, limits.VOCABULARY - 1), st.integers(0, limits.POSITIONS - 1))
def test_an_id_keeps_its_token_and_position(token, position):
    ids = pack_ids(np.array([token], np.uint32), np.array([position]))
    assert [int(part[0]) for part in unpack_ids(ids)] == [token, position]


class Built:
    """Shuffled entries in several blocks. The last list stays empty."""

    def __init__(self, folder, code_bytes):
        draw = np.random.default_rng(0)
        vectors = draw.standard_normal((ENTRIES, WIDTH), np.float32)
        self.vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        self.tokens, self.homes = (
            draw.choice(TOKENS, ENTRIES),
            draw.integers(LISTS - 1, size=ENTRIES),
        )
        self.errors, self.positions = draw.random(ENTRIES), draw.permutation(ENTRIES) + 2**33
        self.codebook = Codebook.train(self.vectors[:LISTS], self.vectors, code_bytes, CPU)
        entries = np.empty(ENTRIES, entry_dtype(code_bytes))
        entries["id"], entries["list"] = pack_ids(self.tokens, self.positions), self.homes
        entries["code"] = self.codebook.encode(self.vectors, self.errors, CPU).view(np.int64)
        with patch("attribution.index.merge._PORTION_ITEMS", (1, 700)):
            merge = Merge(np.bincount(self.homes, minlength=LISTS), self.codebook, folder)
        merge.begin()
        written = [
            merge.write(lists, np.array_split(entries[np.isin(self.homes, lists)], 10))
            for lists in merge.portions[::-1]
        ]
        assert len(written) > 3
        merge.finish(lambda: written[::-1], 70_001)
        self.folder, self.row_of = folder, self.positions.argsort()

    def lists(self):
        return SortedLists(self.folder, ENTRIES, self.codebook.shrinkage)

    def read(self, token):
        lists = self.lists()
        (_, numbers, places, _), _ = lists.select(ByToken(np.array([token]), np.inf))
        tokens, positions = lists.ids(numbers, places)
        assert (tokens == token).all()
        codes = lists.codes(numbers, places)
        return positions, codes, lists.codebook.cosines(self.vectors[:1], 0 * places, codes)


@pytest.mark.parametrize(("code_bytes", "error"), [(64, 0.01), (16, 0.25)])
def test_a_token_has_exactly_its_own_entries_and_their_cosines(tmp_path, code_bytes, error):
    built = Built(tmp_path, code_bytes)
    for token in TOKENS:
        positions, codes, cosines = built.read(token)
        assert sorted(positions) == sorted(built.positions[built.tokens == token])
        rows = built.row_of[positions - 2**33]
        exact = built.vectors[rows] @ built.vectors[0]
        assert cosines == pytest.approx(exact, abs=error)
        assert np.polyfit(exact, cosines, 1)[0] == pytest.approx(1, abs=0.05)
        assert Codebook.errors(codes) == pytest.approx(built.errors[rows], abs=0.5 / 255 + 1e-6)
    assert len(built.lists().select(ByToken(np.array([6]), np.inf))[0][0]) == 0


def test_faiss_own_search_of_the_stored_index_gives_what_we_read(tmp_path):
    built = Built(tmp_path, 16)
    index = faiss.read_index(str(tmp_path / "lists.faiss"), faiss.IO_FLAG_ONDISK_SAME_DIR)
    selector = faiss.IDSelectorRange(5 << 40, 6 << 40, True)
    query = np.pad(built.vectors[:1] / built.codebook.shrinkage, ((0, 0), (0, index.d - WIDTH)))
    parameters = faiss.SearchParametersIVF(sel=selector, nprobe=LISTS)
    [products], [ids] = index.search(query.astype(np.float32), ENTRIES, params=parameters)
    theirs = dict(zip(unpack_ids(ids[ids >= 0])[1], products[ids >= 0], strict=True))
    positions, _, cosines = built.read(5)
    assert dict(zip(positions, cosines, strict=True)) == pytest.approx(theirs, abs=1e-5)


def test_encoding_through_another_index_as_on_a_gpu_gives_the_same_codes(tmp_path, monkeypatch):
    built = Built(tmp_path, 16)
    expected = built.codebook.encode(built.vectors, built.errors, CPU)
    monkeypatch.setattr(codebooks, "_gpu_for_faiss", lambda device: 0)
    monkeypatch.setattr(
        codebooks, "_exact_index", lambda width, kind, gpu: faiss.IndexFlat(width, kind)
    )
    codes = built.codebook.encode(built.vectors, built.errors, CPU)
    assert (codes[:, -1] == expected[:, -1]).mean() > 0.99
    assert np.isclose(*map(built.codebook.decode, (codes, expected)), atol=1e-6).mean() > 0.999


def test_a_bounded_probe_takes_the_nearest_lists_first(tmp_path):
    built = Built(tmp_path, 16)
    nearness = np.array([[3, 7, 1, 6, 0, 5, 2, 9]], np.float32)
    probes = NearestByToken(np.array([5, 0]), 300, np.array([1, -0.5]), np.array([0, 0]), nearness)
    (owners, lists, places, _), is_bounded = built.lists().select(probes)
    assert is_bounded
    assert np.bincount(owners).tolist() == [200, 100]
    assert len({*zip(lists, places, strict=True)}) == 300
    in_nearest = ((built.tokens == 5) & (built.homes == 1)).sum()
    assert lists[owners == 0].tolist() == [1] * in_nearest + [3] * (200 - in_nearest)
    assert (built.lists().ids(lists, places)[0] == probes.tokens[owners]).all()


@given(
    st.lists(st.tuples(st.integers(0, 5000), st.floats(0.01, 9)), min_size=1), st.integers(1, 9999)
)
def test_quotas_use_the_bound_and_never_ask_for_more_than_there_is(terms, entries):
    counts, weights = map(np.array, zip(*terms, strict=True))
    allowed = quotas(counts, weights, entries)
    assert (allowed <= counts).all()
    assert (allowed > 0).tolist() == (counts > 0).tolist()
    assert min(entries, counts.sum()) - len(terms) <= allowed.sum() <= entries + 16 * len(terms)


def test_a_cut_off_file_is_refused(tmp_path):
    built, data = Built(tmp_path, 16), tmp_path / "lists.ivfdata"
    data.write_bytes(data.read_bytes()[:1000])
    with pytest.raises(PrismError, match="cut off"):
        built.lists()


def test_the_manuals_lines_of_plain_faiss_give_a_prototypes_neighbourhood(facts_run, attributor):
    section = (ROOT / "docs/formats.md").read_text().partition("in plain FAISS")[2]
    lines, card = section.split("```")[1].removeprefix("python"), attributor.prototypes(top=1)[0]
    exec(lines.replace("RUN", facts_run.as_posix()).replace("12)", f"{card.id})"), found := {})
    corpus = Run(facts_run).exposures()[0].corpus
    assert len(found["positions"]) == card.size
    assert (corpus.tokens(found["positions"]) == found["tokens"]).all()
    commonest = np.bincount(found["tokens"])
    assert card.next_tokens[0][1] == commonest.max()
