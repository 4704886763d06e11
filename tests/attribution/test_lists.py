from unittest.mock import patch

import faiss
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from attribution.index import codebook as codebooks
from attribution.index import lists, merging
from attribution.index.codebook import Codebook, Filing
from attribution.index.lists import Lists, entry_dtype, pack_ids, unpack_ids, write_lists
from attribution.index.merging import Merge
from attribution.index.probes import ByToken, quotas, sampled
from attribution.index.search import Index
from prism import limits
from prism.compute.ranks import Ranks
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

    def __init__(self, folder, code_bytes, portion=700):
        draw = np.random.default_rng(0)
        vectors = draw.standard_normal((ENTRIES, WIDTH), np.float32)
        self.vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        self.tokens, self.homes = (
            draw.choice(TOKENS, ENTRIES),
            draw.integers(LISTS - 1, size=ENTRIES),
        )
        self.errors, self.positions = draw.random(ENTRIES), draw.permutation(ENTRIES) + 2**33
        self.codebook = Codebook.train(LISTS, self.vectors, code_bytes, CPU)
        entries = np.empty(ENTRIES, entry_dtype(code_bytes))
        entries["id"], entries["list"] = pack_ids(self.tokens, self.positions), self.homes
        entries["code"] = self.codebook.encode(
            *map(torch.tensor, (self.vectors, self.errors))
        ).view(np.int64)
        blocks = [folder / f"block-{number}.npy" for number in range(3)]
        for path, some in zip(blocks, np.array_split(entries, 3), strict=True):
            np.save(path, np.sort(some, order=["list", "id"]))
        origin = np.zeros(WIDTH, np.float32)
        filing = Filing(origin, self.vectors[:LISTS], origin, np.eye(WIDTH))
        with patch("attribution.index.merging._PORTION_ITEMS", (1, portion)):
            merge = Merge(folder, folder, Ranks())
            write_lists(merge, blocks, np.asarray, self.codebook, filing, 70_001)
        assert len(list(folder.glob("lists-*.npy"))) > 3
        self.folder, self.row_of = folder, self.positions.argsort()

    def lists(self):
        return Lists(self.folder, ENTRIES, self.codebook.shrinkage)

    def read(self, token):
        lists = self.lists()
        _, numbers, places, _ = lists.select(ByToken(np.array([token]), np.inf))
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
    assert len(built.lists().select(ByToken(np.array([6]), np.inf)).places) == 0


def test_faiss_own_search_of_the_stored_index_gives_what_we_read(tmp_path):
    built = Built(tmp_path, 16)
    index = faiss.read_index(str(tmp_path / "lists.faiss"), faiss.IO_FLAG_ONDISK_SAME_DIR)
    index.index_ivf.nprobe = LISTS
    [products], [ids] = index.search(built.vectors[:1] / built.codebook.shrinkage, ENTRIES)
    ids, products = ids[ids >> 40 == 5], products[ids >> 40 == 5]
    theirs = dict(zip(unpack_ids(ids)[1], products, strict=True))
    positions, _, cosines = built.read(5)
    assert dict(zip(positions, cosines, strict=True)) == pytest.approx(theirs, abs=1e-5)


def test_encoding_as_on_a_gpu_gives_the_same_codes(tmp_path):
    built = Built(tmp_path, 16)
    given = torch.tensor(built.vectors), torch.tensor(built.errors)
    expected = built.codebook.encode(*given)
    with patch.object(torch.Tensor, "is_cpu", False):
        codes = built.codebook.encode(*given)
    assert (codes[:, -1] == expected[:, -1]).mean() > 0.99
    assert np.isclose(*map(built.codebook.decode, (codes, expected)), atol=1e-6).mean() > 0.999


def test_a_long_list_is_merged_in_portions_and_each_block_is_opened_once(tmp_path):
    (whole := tmp_path / "whole").mkdir()
    (parts := tmp_path / "parts").mkdir()
    Built(whole, 16)
    with (
        patch.object(lists, "_sorted_columns", wraps=lists._sorted_columns) as sort,
        patch.object(merging, "_mapped_and_closed", wraps=merging._mapped_and_closed) as opening,
    ):
        Built(parts, 16, portion=100)
    assert max(len(call.args[0]) for call in sort.call_args_list) <= 100 < ENTRIES / LISTS / 3
    opened = [call.args[0] for call in opening.call_args_list]
    assert len(opened) == len(set(opened)) > 3
    for name in (lists.DATA_FILE, lists.SLICES_FILE, lists.DIRECTORY_FILE):
        assert (parts / name).read_bytes() == (whole / name).read_bytes()


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_faiss_finds_the_nearest_of_a_list_as_our_scan_does(tmp_path, monkeypatch, as_on_a_gpu):
    built, placed = Built(tmp_path, 16), []
    if as_on_a_gpu:
        monkeypatch.setattr(codebooks, "_gpu_for_faiss", lambda device: 0)
        monkeypatch.setattr(codebooks, "_FEWEST_FOR_A_GPU", 1)
        monkeypatch.setattr(codebooks, "_placed", lambda index, gpu: placed.append(gpu) or index)
    lists = built.lists()
    places = np.arange(lists.sizes[2])
    scanned = lists.codebook.cosines(
        built.vectors[:1], 0 * places, lists.codes(2 + 0 * places, places)
    )
    best = np.argsort(-scanned)[:7]
    positions, cosines = lists.nearest(2, built.vectors[0], 7, CPU)
    assert positions.tolist() == lists.ids(2 + 0 * best, best)[1].tolist()
    assert cosines == pytest.approx(scanned[best], abs=1e-5)
    assert len(lists.nearest(LISTS - 1, built.vectors[0], 7, CPU)[0]) == 0
    assert len(placed) == as_on_a_gpu


def test_every_item_is_counted_once_on_average():
    sizes, taken, draws = np.array([50, 0, 7, 23, 1000]), np.array([16, 0, 7, 22, 17]), 2000
    picks = sampled(np.tile(sizes, draws), np.tile(taken, draws), np.random.default_rng(0))
    for group, size in enumerate(sizes):
        own = picks.groups % len(sizes) == group
        means = np.bincount(picks.ranks[own], picks.counts[own], size) / draws
        error = ((picks.counts[own].max(initial=1) - 1) / draws) ** 0.5
        assert means == pytest.approx(np.ones(size), abs=4.5 * error + 1e-9)
        assert means.sum() == pytest.approx(size)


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
    index = Index.open(Run(facts_run))
    tokens = index.segments[0].part.sequences.read(np.arange(8)).inputs
    states = index.lm.model.states(torch.from_numpy(tokens)).detach().flatten(0, 1)
    found = {"states": states.numpy()}
    exec(lines.replace("RUN", facts_run.as_posix()).replace("12)", f"{card.id})"), found)
    homes, directions = index.bank.nearest(states), index.whitening.directions(states).numpy()
    for home, direction, ids, scores in zip(
        homes.tolist(), directions, found["nearest"], found["scores"], strict=True
    ):
        [(_, positions, cosines)] = index.nearest(home, direction, 10)
        assert scores[ids >= 0] / scores[0] == pytest.approx(cosines / cosines[0], abs=1e-4)
        assert set(positions[cosines > cosines[-1] + 1e-4]) <= set(unpack_ids(ids)[1])
    corpus = Run(facts_run).exposures()[0].corpus
    assert len(found["positions"]) == card.size
    assert (corpus.tokens(found["positions"]) == found["tokens"]).all()
    commonest = np.bincount(found["tokens"])
    assert card.next_tokens[0][1] == commonest.max()
