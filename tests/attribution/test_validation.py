import json
import math
import random
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from scipy.stats import spearmanr

from attribution.validation.lds import draw_trial, lds, noise_ceiling, unseen_positions
from attribution.validation.validate import bm25_scores, compare
from prism.run import Run
from tests import world

SMALL = ["--rows", 48, "--queries", 24, "--halves", 24, "--row-tokens", 16]


def linear_world(noise, halves=200, repeats=200):
    draw = np.random.default_rng(0)
    effects, masks = draw.standard_normal((30, 40)), draw.random((halves, 40)) < 0.5
    expected = (masks @ effects.T)[np.arange(halves + repeats) % halves]
    return effects, masks, expected + noise * draw.standard_normal(expected.shape)


def test_lds_is_the_mean_rank_correlation_and_the_true_effects_reach_the_ceiling():
    effects, masks, outcomes = linear_world(noise=3)
    each = [spearmanr(masks @ effects[q], outcomes[:200, q]).statistic for q in range(30)]
    assert lds(effects, masks, outcomes) == pytest.approx(np.mean(each))
    assert noise_ceiling(outcomes, 200) == pytest.approx(np.mean(each), abs=0.04)
    assert lds(0 * effects, masks, outcomes) == 0


def test_a_paired_interval_separates_what_the_single_ones_cannot():
    effects, masks, outcomes = linear_world(noise=3, halves=60)
    blurred = effects + 0.3 * np.random.default_rng(1).standard_normal(effects.shape)
    true, other = compare({"true": effects, "blurred": blurred}, masks, outcomes, ("blurred",))
    assert true["lds_interval"][0] < other["lds_interval"][1]
    assert 0 < true["over_blurred_interval"][0] < true["over_blurred"]


def test_bm25_is_its_formula():
    rows = list(np.random.default_rng(0).integers(6, size=(9, 5)))
    bags = [Counter([*row, *pairwise(row)]) for row in rows]

    def score(query, bag):
        having = {term: sum(term in other for other in bags[:7]) for term in query}
        return sum(
            n * math.log(1 + (7.5 - having[t]) / (having[t] + 0.5)) * bag[t] / (bag[t] + 1.2)
            for t, n in query.items()
        )

    expected = [[score(query, bag) for bag in bags[:7]] for query in bags[7:]]
    assert bm25_scores(rows[:7], rows[7:]) == pytest.approx(np.array(expected))


def test_a_trial_holds_no_trained_token_and_no_query_among_its_sequences(facts_run):
    [exposure] = Run(facts_run).exposures()
    unseen = unseen_positions(exposure.corpus, [exposure])
    trial = draw_trial(exposure.corpus, unseen, rows=8, queries=4, row_tokens=4, halves=8, seed=0)
    training, asked = (
        r.read(np.arange(len(r))).positions.ravel() for r in (trial.training, trial.queries)
    )
    assert len({*training, *asked}) == 48
    assert not exposure.times_at(np.concatenate([training, asked])).any()
    assert (trial.subsets_HR.sum(1) == 4).all()


@pytest.fixture
def new_text(tmp_path):
    """Each document has words of its own, so that sequences differ in what they teach."""
    draw, words = random.Random(0), [*world.ANIMALS, *world.PLACES, *world.CITIES, *world.LANDS]
    texts = (" ".join(draw.choices(draw.sample(words, 3), k=70)) for _ in range(20))
    (tmp_path / "new.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return tmp_path / "new.jsonl"


@pytest.mark.parametrize(
    ("flags", "what"), [([], "fine-tuning"), (["--from-scratch"], "from scratch")]
)
def test_retraining_confirms_the_scores(prism_command, facts_run, new_text, flags, what):
    before = world.snapshot(facts_run)
    outcome = prism_command("validate", facts_run, "--data", new_text, *SMALL, *flags, "--json")
    result = outcome.json
    assert "This takes 29 retrainings" in outcome.err
    assert what in result["validated"]
    assert [row["name"] for row in result["methods"]] == ["profile", "bm25", "no_context"]
    assert 0.2 < result["methods"][0]["lds_interval"][0] < result["ceiling"] <= 1
    assert result["query_loss_after"] < result["query_loss_before"]
    assert world.snapshot(facts_run) == before


def test_too_little_unseen_text_is_refused_and_a_dry_run_only_counts(
    prism_command, facts_run, new_text
):
    assert "Give other text with --data" in prism_command("validate", facts_run).error
    cost = prism_command(
        "validate", facts_run, "--data", new_text, *SMALL, "--dry-run", "--json"
    ).json
    assert cost["training_tokens"] == 2 * 16 * (28 * 24 + 48)
    assert "methods" not in cost


@pytest.fixture
def shuffled_words(tmp_path):
    """Every sequence has the same words as often. Documents differ only in which follows which."""
    draw = random.Random(0)
    texts = (" ".join(draw.sample(world.ANIMALS, 8) * 20) for _ in range(12))
    (tmp_path / "new.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return tmp_path / "new.jsonl"


def test_where_only_context_tells_sequences_apart_influence_beats_its_ablation(
    prism_command, facts_run, shuffled_words
):
    # At the sizes of the other tests, the interval is as wide as the lead.
    sizes = ["--rows", 32, "--queries", 80, "--halves", 64, "--row-tokens", 16]
    flags = ["--data", shuffled_words, *sizes, "--seed", world.SEED, "--json"]
    table = prism_command("validate", facts_run, *flags, "--method", "influence").json["methods"]
    ours, _, ablation = table
    assert (ours["name"], ablation["name"]) == ("influence", "no_context")
    assert ours["over_no_context"] == pytest.approx(ours["lds"] - ablation["lds"])
    assert ours["over_no_context_interval"][0] > 0.1
