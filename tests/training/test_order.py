from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prism.data.corpus import Corpus
from prism.data.sequences import PositionSet
from tests import world
from training import load_config, prepare
from training.config.schema import HeadSettings, OptimizerSettings
from training.data.order import DataOrder, permute
from training.loop.trainer import learning_rate_scale, loss_weights


def order_of(corpus, context, weights, seed):
    changes = {"model.context": context, "data.weights": weights, "seed": seed}
    return DataOrder.of(corpus, load_config("tiny", changes))


@given(st.integers(1, 3000), st.integers(0, 2**63))
def test_a_shuffle_visits_every_place_once(size, key):
    shuffled = permute(np.arange(size), size, np.full(size, key, np.uint64))
    assert sorted(shuffled) == list(range(size))


def test_each_pass_reads_every_sequence_once_and_in_a_new_order(small_corpus):
    order = order_of(Corpus(small_corpus), 16, [], seed=0)
    size = len(order.sequences)
    first, second = order.take(0, size), order.take(size, size)
    assert sorted(first) == sorted(second) == list(range(size))
    assert (first != second).mean() > 0.9
    assert (first != order_of(Corpus(small_corpus), 16, [], seed=1).take(0, size)).mean() > 0.9


@given(st.integers(0, 500), st.integers(1, 50))
def test_the_order_does_not_depend_on_where_reading_starts(small_corpus, start, count):
    order = order_of(Corpus(small_corpus), 16, [], seed=3)
    assert (order.take(start, count) == order.take(0, start + count)[start:]).all()


def test_weights_set_each_origins_share_whatever_its_size(tmp_path):
    data = {"a": world.stories(5), "b": world.stories(60, 1), "c": world.stories(20, 2)}
    corpus = prepare(data, tmp_path / "corpus", vocabulary=300, holdout=0, weights=[5, 2, 3])
    order = order_of(corpus, 16, [], seed=0)
    documents, _ = corpus.locate(order.sequences.bounds(order.take(0, 1000))[0])
    origins = [corpus.field(number, "origin") for number in documents.tolist()]
    assert [origins.count(name) for name in "abc"] == pytest.approx([500, 200, 300], abs=1)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    chats = [{"prompt": one["text"], "completion": "Yes."} for one in world.stories(9, 3)]
    short = [{"prompt": "Hm?", "completion": one["text"]} for one in world.stories(9, 4)]
    data = {"a": world.stories(5), "b": chats + short, "c": world.stories(20, 2)}
    return prepare(data, tmp_path_factory.mktemp("mixed") / "c", vocabulary=300, holdout=0.1)


@given(st.integers(0, 2000), st.booleans(), st.integers(0, 99), st.integers(1, 40))
def test_the_record_of_reading_counts_the_order(small_corpus, mixed, count, is_mixed, seed, step):
    corpus, weights = (mixed, [5, 2, 3]) if is_mixed else (Corpus(small_corpus), [])
    order = order_of(corpus, 32, weights, seed)
    times = order.times_read(count, np.arange(len(order.sequences)))
    assert order.tokens_read(count) == order.sequences.token_count(order.take(0, count))
    assert times.tolist() == np.bincount(order.take(0, count), minlength=len(times)).tolist()
    assert len(times) == len(order.sequences)
    with patch("prism.data.sequences._AT_ONCE", step):
        positions = order.sequences.marked(times)
        each = positions.at(np.arange(positions.size))
    assert (
        each.tolist() == np.flatnonzero(positions.contains(np.arange(corpus.token_count))).tolist()
    )
    plain = PositionSet.of(*order.sequences.bounds(np.flatnonzero(times)))
    assert positions.edges.tolist() == plain.edges.tolist()


def test_the_learning_rate_warms_up_holds_and_decays_in_a_line():
    settings = OptimizerSettings(warmup_share=0.2, decay_share=0.3)
    scales = [learning_rate_scale(step, 10, settings) for step in range(1, 11)]
    assert scales == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]


def test_the_heads_terms_grow_from_zero_and_then_hold():
    settings = HeadSettings(ramp_share=0.5, least_ramp_steps=1, residual_weight=2)
    assert [loss_weights(step, 8, settings).residual for step in (1, 2, 4, 8)] == [0.5, 1, 2, 2]
    assert loss_weights(1, 8, HeadSettings(least_ramp_steps=30, r2_weight=3)).r2 == pytest.approx(
        0.1
    )
