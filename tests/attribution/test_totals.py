"""Totals are whole where that is quick and unbiased beyond, and count each token's losses."""

import shutil
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from attribution import Attributor, audit, build_index
from attribution.aggregate import Totals
from attribution.index.probes import AtPositions, ByPrototype
from attribution.index.search import Index
from attribution.scorers import Scorer, scores
from prism.inference.query import Query, encode_query
from prism.run import Run
from tests import world
from tests.promises.examples import EXAMPLES, QUESTION
from training import prepare

METHODS = ["profile", "influence", "curvature", "similarity"]


@pytest.fixture(scope="module")
def many(shared):
    """A stored model, with 10,000 short records as evidence. One in twenty is of another kind."""

    def build(out):
        run = shutil.copytree(EXAMPLES / "0.2.0", out) / "run"
        records = [
            {"id": one["id"], "text": one["text"][:40], "kind": f"kind {number % 5 % 3}"}
            for number, one in enumerate(world.stories(10_000, 3))
        ]
        for record in records[::20]:
            record |= {"text": f"Quick! {record['text'][:9]} jumps 1234567890", "kind": "odd"}
        build_index(
            run, data=prepare(records, out / "many", tokenizer=run, holdout=0), code_bytes=8
        )

    return Attributor.open(shared("many records", build) / "run")


def totals(result):
    listed = result.sources + result.opposing + result.evidence + result.opposing_evidence
    return {one.id: one.score for one in listed}


@pytest.mark.parametrize("by", ["kind", "document", "passage"])
def test_at_ten_thousand_records_a_default_result_is_the_exhaustive_one(many, by):
    result = many.attribute(*QUESTION, by=by, top=10)
    assert sum(token.occurrences for token in result.tokens) > scores.ENTRIES_PER_QUERY
    assert not result.bounded
    assert result == many.attribute(*QUESTION, by=by, top=10, exhaustive=True)


@pytest.mark.parametrize(
    "settings",
    [{}, {"method": "influence"}, {"against": " the meadow"}, {"exclude": "kind=kind 0"}],
)
def test_beyond_that_a_listed_passage_has_its_whole_score(many, settings):
    found = many.attribute(*QUESTION, entries=2000, **settings)
    whole = many.attribute(*QUESTION, exhaustive=True, top=400, **settings)
    expected = {
        name: one
        for one in whole.evidence + whole.opposing_evidence
        for name in (one.document, *one.copies)
    }
    assert found.bounded and any(source.copies for source in found.evidence)
    for source in found.evidence + found.opposing_evidence:
        right = expected[source.document]
        assert len(source.copies) == len(right.copies)
        assert source.by_token == pytest.approx(right.by_token, rel=1e-4, abs=1e-7)


def test_an_entry_is_found_by_its_position_whether_or_not_its_list_is_guessed(many):
    index = many.index
    [every, *_] = index.search(ByPrototype(np.arange(len(index.sizes_K)), 20), with_codes=True)
    guesses = np.where(every.positions % 2, every.prototypes, 0)[:, None]
    # The last has another token than the text has there, so no entry is its own.
    tokens = np.append(every.tokens, every.tokens[every.tokens != every.tokens[0]][0])
    positions = np.append(every.positions, every.positions[0])
    asked = AtPositions(0, tokens, positions, np.vstack([guesses, [0]]), 0 * positions)
    [found] = index.search(asked, with_codes=True)
    assert np.array_equal(found.positions, every.positions)
    assert np.array_equal(found.prototypes, every.prototypes)
    assert np.array_equal(found.codes, every.codes)


def assert_unbiased(estimates, truth):
    """Within four standard errors of the mean, which are far less than the old fault of 25%."""
    table = np.array([[one.get(name, 0) for name in truth] for one in estimates])
    errors = table.std(0, ddof=1) / len(table) ** 0.5
    expected = np.array(list(truth.values()))
    assert (np.abs(table.mean(0) - expected) <= 4 * errors + 1e-6).all()
    assert errors.sum() < 0.03 * np.abs(expected).sum()


@pytest.mark.parametrize(
    ("question", "settings"),
    [
        (QUESTION, {"method": "influence"}),
        (QUESTION, {"method": "influence", "exclude": "kind=kind 0"}),
        # Most of this one's total is the bonus, of more passages than are compared.
        (("Quick! The fox r jumps", " 1234567890"), {}),
    ],
)
def test_beyond_that_totals_by_field_are_unbiased(many, question, settings):
    # Each bound draws a sample of its own.
    results = [
        many.attribute(*question, by="kind", entries=n, **settings) for n in range(2000, 2100)
    ]
    whole = many.attribute(*question, by="kind", exhaustive=True, **settings)
    assert all(result.bounded for result in results)
    assert_unbiased(map(totals, results), totals(whole))
    supports = [dict(enumerate(one.support for one in r.tokens)) for r in (whole, *results)]
    assert_unbiased(supports[1:], supports[0])


def test_beyond_that_totals_by_document_are_unbiased(many):
    aggregator = many.aggregator("document", 10, "influence")
    query = encode_query(many.lm.model, many.lm.corpus_tokenizer, *QUESTION)

    def found(entries):
        [(_, pairs)] = aggregator.scorer([query], scores.Scope(entries))
        return aggregator.totals(pairs, trained=False)

    def sums(some):
        """Of documents in four arbitrary lots, since one alone is seldom drawn."""
        return dict(enumerate(np.bincount((some.keys % 4).astype(int), some.scores)))

    assert_unbiased([sums(found(n)) for n in range(2000, 2100)], sums(found(np.inf)))


def test_a_document_that_one_draw_happened_to_hit_is_not_listed():
    # The first has one term that was read for sure. The second has a small bonus, drawn once.
    positions, values = np.array([5, 90, 90, 90]), np.array([2, 0.1, 0.1, 0.1])
    counts, groups = np.array([1, 100, 100, 100]), np.array([0, 1, 1, 1])
    pairs = scores.Scores(0 * groups, positions, groups, groups, groups, values, counts, groups > 0)
    assert Totals(np.arange(2), np.array([2, 30]), pairs, groups).best(1, 1).tolist() == [0]


def test_an_audit_too_large_for_memory_keeps_the_large_totals_and_the_sum_of_the_small(
    many, monkeypatch
):
    draw = np.random.default_rng(0)
    kept = [audit._thinned(np.arange(5000), s, 500) for s in draw.exponential(size=(200, 5000))]
    assert {len(keys) for keys, _ in kept} == {500}
    assert np.mean([some.sum() for _, some in kept]) == pytest.approx(5000, rel=0.01)

    whole = many.audit([QUESTION], controls=[], top=3)
    monkeypatch.setattr(audit, "_KEPT_TOTALS", 2000)
    monkeypatch.setattr(audit, "_FEWEST_KEPT", 1)
    thinned = many.audit([QUESTION], controls=[], top=3)
    assert (whole.bounded, thinned.bounded) == (False, True)
    assert [(t.id, t.score) for t in thinned.evidence] == [(t.id, t.score) for t in whole.evidence]


def test_many_questions_share_a_bound(many):
    questions = [(f"The {name} sang", " in the forest near the river.") for name in world.ANIMALS]
    whole = many.audit(questions, controls=[], by="kind", method="influence")
    with patch.multiple(audit, _SHARED_ENTRIES=8 * 20_000, _FEWEST_ENTRIES=1):
        shared = many.audit(questions, controls=[], by="kind", method="influence")
    assert (whole.bounded, shared.bounded) == (False, True)
    assert shared == many.audit(
        questions, controls=[], by="kind", method="influence", entries=20_000
    )


def test_an_audits_totals_are_unbiased_too(many):
    def audited(**settings):
        found = many.audit([QUESTION, ("The owl", " sang")], controls=[], by="kind", **settings)
        return {total.id: total.score for total in found.evidence}

    assert_unbiased([audited(entries=n) for n in range(2000, 2090)], audited(exhaustive=True))


@pytest.fixture
def chat(tmp_path):
    """A stored run that was tuned on conversations, with a loss on their answers."""
    return shutil.copytree(EXAMPLES / "0.2.0", tmp_path / "copy") / "chat"


def retold(monkeypatch, **changes):
    """As if the run's record of its last job said otherwise."""
    exposures = Run.exposures

    def changed(run):
        *earlier, last = exposures(run)
        return [*earlier, replace(last, **{key: how(last) for key, how in changes.items()})]

    monkeypatch.setattr(Run, "exposures", changed)


@pytest.mark.parametrize("method", METHODS[:3])
def test_a_score_is_in_proportion_to_the_epochs(chat, monkeypatch, method):
    def scored():
        asked = Attributor.open(chat)
        return totals(asked.attribute("The owl?", "It ran.", chat=True, method=method, top=999))

    before = scored()
    retold(monkeypatch, times=lambda job: 3 * job.times)
    expected = {name: s * (3 if name.startswith("documents") else 1) for name, s in before.items()}
    assert before != expected
    assert scored() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_a_prompt_supports_nothing_unless_it_had_a_loss(chat, monkeypatch, method):
    def scored_in_prompts():
        index = Index.open(Run(chat))
        tokens = index.segments[1].corpus.tokens(np.arange(12)).tolist()
        query = Query.of_tokens(index.readout, tokens[:1], tokens[1:])
        [(_, found)] = Scorer(method, index)([query], scores.Scope(np.inf))
        tuned = found.within(index.segments[1:])
        return np.count_nonzero(~index.segments[1].corpus.in_answers(tuned.positions))

    assert scored_in_prompts() == 0
    retold(monkeypatch, loss_on_prompts=lambda job: True)
    assert scored_in_prompts() > 0
