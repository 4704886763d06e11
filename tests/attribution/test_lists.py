import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attribution.index import entry_ids
from attribution.index.lists import FEWEST_FOR_PRODUCT_CODES, Lists, ListWriter, train_template
from prism import limits
from prism.errors import PrismError

ENTRIES, LISTS, TOKENS = 3000, 8, np.array([0, 5, 70_000, limits.VOCABULARY - 1])


@given(st.integers(0, limits.VOCABULARY - 1), st.integers(0, limits.POSITIONS - 1))
def test_an_id_keeps_its_token_and_position(token, position):
    ids = entry_ids.pack(np.array([token], np.uint32), np.array([position]))
    assert [int(part[0]) for part in entry_ids.unpack(ids)] == [token, position]


def build(folder, entries_to_come):
    """Shuffled entries in several shards: merging these is what breaks a list's order."""
    draw = np.random.default_rng(0)
    vectors = draw.standard_normal((ENTRIES, 64), np.float32) / 8
    tokens, homes = draw.choice(TOKENS, ENTRIES), draw.integers(LISTS - 1, size=ENTRIES)
    positions = draw.permutation(ENTRIES) + 2**33
    train_template(folder / "template", vectors[:LISTS], vectors, entries_to_come)
    writer = ListWriter(folder / "template", folder, spill_at=500)
    for part in np.array_split(np.arange(ENTRIES), 10):
        writer.add(vectors[part], entry_ids.pack(tokens[part], positions[part]), homes[part])
    writer.finish()
    return vectors, tokens, homes, positions


@pytest.mark.parametrize(
    ("entries_to_come", "error"), [(0, 1e-3), (FEWEST_FOR_PRODUCT_CODES, 0.15)]
)
def test_a_search_returns_exactly_one_tokens_entries(tmp_path, entries_to_come, error):
    vectors, tokens, homes, positions = build(tmp_path, entries_to_come)
    lists, probed = Lists(tmp_path, ENTRIES), np.array([6, 7, 1, 3])
    for token in TOKENS:
        found, products = lists.search(vectors[0], probed, token, ENTRIES)
        wanted = (tokens == token) & np.isin(homes, probed)
        exact = dict(zip(positions[wanted], vectors[wanted] @ vectors[0], strict=True))
        assert sorted(found) == sorted(exact)
        assert products == pytest.approx([exact[position] for position in found], abs=error)
    assert len(lists.search(vectors[0], probed, 6, 10)[0]) == 0


def test_a_list_out_of_order_is_noticed(tmp_path):
    vectors, *_ = build(tmp_path, 0)
    lists = Lists(tmp_path, ENTRIES)
    ids = lists.ids(0).copy()
    data = tmp_path / "lists.ivfdata"
    spoiled = ids.copy()
    middle = np.flatnonzero(entry_ids.unpack(ids)[0] == 5)[3]
    spoiled[[0, middle]] = spoiled[[middle, 0]]
    data.write_bytes(data.read_bytes().replace(ids.tobytes(), spoiled.tobytes()))
    with pytest.raises(PrismError, match="out of order"):
        Lists(tmp_path, ENTRIES).search(vectors[0], np.array([0]), 5, ENTRIES)


def test_a_cut_off_file_is_refused(tmp_path):
    build(tmp_path, 0)
    data = tmp_path / "lists.ivfdata"
    data.write_bytes(data.read_bytes()[:1000])
    with pytest.raises(PrismError, match="cut off"):
        Lists(tmp_path, ENTRIES)
