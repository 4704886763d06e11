"""`Index.search` against a scan of every entry, as FAISS itself reads them."""

import json
import shutil
from collections import defaultdict, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
from faiss.contrib.inspect_tools import get_invlist

from attribution import build_index
from attribution.index import search
from attribution.index.probes import ByPrototype, ByToken, NearestByToken
from attribution.index.search import Index
from attribution.scorers.scores import growth
from prism.errors import PrismError
from prism.run import Run
from tests import world
from tests.attribution.plain_scan import evenly, shared_limit, stored_lists
from training import prepare

Entry = namedtuple("Entry", "prototype token position direction error")
DIRECTIONS = np.random.default_rng(0).standard_normal((64, 64), np.float32)


@pytest.fixture(scope="module")
def index(facts_run, tmp_path_factory):
    """Two segments, in product codes."""
    run = shutil.copytree(facts_run, tmp_path_factory.mktemp("searched") / "run")
    build_index(run, code_bytes=16)
    build_index(run, add=prepare(world.stories(20, 5), run / "more", tokenizer=str(run / "model")))
    return Index.open(Run(run))


@pytest.fixture(scope="module")
def scanned(index):
    """Each segment's entries, by token and then by position."""
    segments = []
    for folder in sorted(index.folder.glob("segment-*")):
        stored = stored_lists(folder)
        entries = []
        for number in range(stored.nlist):
            ids, codes = get_invlist(stored.invlists, number)
            for id_, vector in zip(ids.tolist(), stored.pq.decode(codes), strict=True):
                direction = vector[:64] / index.geometry.shrinkage
                entries.append(
                    Entry(number, *divmod(id_, 2**40), direction, vector[-stored.pq.dsub])
                )
        segments.append(sorted(entries, key=lambda entry: entry[1:3]))
    assert len(segments) == 2
    return segments


@pytest.fixture(scope="module")
def tokens(index):
    """Frequent and rare ones, one of them twice, and one that the text lacks."""
    return np.array([index.tokenizer.encode(t)[0] for t in (".", " the", " Copper", ".", "~")])


@pytest.fixture(autouse=True)
def many_batches(monkeypatch):
    monkeypatch.setattr(search, "_ENTRIES_AT_ONCE", 128)


def by_list(entries, token=None):
    lists = defaultdict(list)
    for entry in entries:
        if token in (None, entry.token):
            lists[entry.prototype].append(entry)
    return lists


def assert_reads(batches, number, expected, available, rows):
    """`expected` has a list of entries for each probe. Returns how many each stands for in all."""
    mine = [batch for batch in batches if batch.segment.number == number]
    names = ("probes", "prototypes", "tokens", "positions", "cosines", "errors")
    found = sorted(
        values for batch in mine for values in zip(*(getattr(batch, n) for n in names), strict=True)
    )
    wanted = sorted(
        (probe, *entry[:3], entry.direction @ DIRECTIONS[rows[probe]], entry.error)
        for probe, entries in enumerate(expected)
        for entry in entries
    )
    assert [one[:4] for one in found] == [one[:4] for one in wanted]
    np.testing.assert_allclose([one[4:] for one in found], [one[4:] for one in wanted], atol=1e-4)
    assert {batch.is_bounded for batch in mine} == {len(wanted) < sum(available)}
    assert all((np.diff(batch.positions) >= 0).all() for batch in mine)
    return sum(np.bincount(batch.probes, batch.counts, len(expected)) for batch in mine)


@pytest.mark.parametrize("limit", [np.inf, 7])
def test_a_probe_by_prototype_reads_its_list_evenly(index, scanned, limit):
    prototypes = np.arange(63, 0, -2)
    batches = list(index.search(ByPrototype(prototypes, limit), DIRECTIONS))
    for number, lists in enumerate(map(by_list, scanned)):
        expected = [evenly(lists[one], limit) for one in prototypes]
        sizes = [len(lists[one]) for one in prototypes]
        assert assert_reads(batches, number, expected, sizes, range(64)) == pytest.approx(sizes)


@pytest.mark.parametrize("limit", [np.inf, 3])
def test_a_probe_by_token_reads_its_slice_of_every_list_evenly(index, scanned, tokens, limit):
    batches = list(index.search(ByToken(tokens, limit), DIRECTIONS))
    for number, entries in enumerate(scanned):
        slices = [by_list(entries, token).values() for token in tokens]
        expected = [[entry for one in some for entry in evenly(one, limit)] for some in slices]
        sizes = [sum(map(len, some)) for some in slices]
        assert assert_reads(batches, number, expected, sizes, range(64)) == pytest.approx(sizes)


@pytest.mark.parametrize("limit", [np.inf, 400, 90, 5])
def test_probes_that_share_a_limit_read_the_nearest_entries_and_one_of_each_further_part(
    index, scanned, tokens, limit
):
    weights, rows = np.array([1, -0.7, 0.3, -0.02, 0.5]), np.array([2, 0, 1, 1, 2])
    cosines = np.random.default_rng(1).random((3, 64), np.float32)
    batches = list(index.search(NearestByToken(tokens, limit, weights, rows, cosines), DIRECTIONS))
    for number, entries in enumerate(scanned):
        sizes = [sum(entry.token == token for entry in entries) for token in tokens]
        counts = {
            (probe, position): count
            for batch in batches
            for probe, position, count in zip(
                batch.probes, batch.positions, batch.counts, strict=True
            )
            if batch.segment.number == number
        }
        expected = []
        for probe, most in enumerate(shared_limit(sizes, weights, limit)):
            own = [entry for entry in entries if entry.token == tokens[probe]]
            own.sort(key=lambda entry: -cosines[rows[probe], entry.prototype])
            ranks = [rank for rank, entry in enumerate(own) if (probe, entry.position) in counts]
            assert (len(ranks), ranks[: most // 2]) == (most, list(range(most // 2)))
            parts = [counts[probe, own[rank].position] for rank in ranks]
            assert np.cumsum(parts).searchsorted(ranks, "right").tolist() == list(range(most))
            expected.append([own[rank] for rank in ranks])
        assert assert_reads(batches, number, expected, sizes, rows) == pytest.approx(sizes)


def test_a_filter_widens_a_shared_limit_and_keeps_its_own_positions(index, tokens):
    def found(only):
        cosines = np.random.default_rng(1).random((1, 64), np.float32)
        probes = NearestByToken(tokens, 200, np.ones(5), np.zeros(5, int), cosines)
        batches = index.search(probes, only=only)
        return np.concatenate([one.positions for one in batches if one.segment.number == 0])

    kept = found(lambda segment, positions: positions // 7 % 3 == 0)
    assert (kept // 7 % 3 == 0).all()
    assert len(kept) == pytest.approx(len(found(None)), rel=0.25)


def test_a_list_out_of_order_is_noticed(copy_of_run):
    folder = copy_of_run / "index/segment-0"
    stored = stored_lists(folder)
    lists = [get_invlist(stored.invlists, number)[0] for number in range(stored.nlist)]
    del stored
    ids, data = max(lists, key=lambda ids: len(set(ids >> 40))), folder / "lists.ivfdata"
    data.write_bytes(data.read_bytes().replace(ids.tobytes(), ids[::-1].tobytes()))
    # As in an index that is too large to check on opening.
    manifest = copy_of_run / "index/index.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"checksums": {}}))
    with pytest.raises(PrismError, match="out of order"):
        list(Index.open(Run(copy_of_run)).search(ByToken(ids[:1] >> 40, np.inf)))


def test_the_usual_bound_grows_with_the_index_up_to_a_limit():
    def at(*entries):
        return growth(SimpleNamespace(manifest={"segments": [{"entries": n} for n in entries]}))

    assert at(10) == at(10**6) == 1 < at(3 * 10**6) < at(10**7) == at(10**7, 5) < at(10**8)
    assert at(10**8) == at(10**11)
