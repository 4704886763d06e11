"""Passages' profiles and the default method, against their formulas computed plainly."""

import math
import shutil
from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from attribution import Attributor, build_index
from attribution.aggregate import BY_CHANCE
from attribution.index import profiles
from attribution.scorers import profile
from prism.data.corpus import Corpus
from prism.head.bank import Mixture
from tests import world
from training import prepare

pytestmark = pytest.mark.usefixtures("fp32")

QUERY = ("Traders from Quelm sell", " Amber and Saffron. The capital of Quelm is Copper")
WHOLE = {"top": 9999, "exhaustive": True}


def plain_profile(sums, kept=64):
    roots = np.sqrt(sums * (sums >= np.sort(sums)[-min(kept, len(sums))]))
    return roots / np.linalg.norm(roots)


def in_four_bits(vector):
    levels = np.linspace(-1, 1, 16) * np.abs(vector).max()
    nearest = levels[np.abs(vector[:, None] - levels).argmin(1)]
    return nearest / np.linalg.norm(nearest)


def dense(ids, values, size):
    return np.bincount(ids, values, size)


@given(st.integers(0, 2**32), st.integers(1, 200), st.integers(1, 4))
def test_profiles_do_not_depend_on_where_batches_and_blocks_end(
    small_corpus, seed, batch, together
):
    corpus, draw, size = Corpus(small_corpus), np.random.default_rng(seed), 150
    positions = np.flatnonzero(np.repeat(draw.random(50) < 0.8, 10))
    ids, weights = draw.integers(size, size=(len(positions), 4)), draw.random((len(positions), 4))
    mixture = Mixture(*map(torch.from_numpy, (ids, weights, weights)))
    parts = [slice(start, start + batch) for start in range(0, len(positions), batch)]
    directions = torch.from_numpy(draw.normal(size=(len(positions), width := 5 + batch % 4)))
    batches = [
        profiles.gathered(corpus, positions[part], mixture[part], directions[part], size)
        for part in parts
    ]
    blocks = [
        tuple(map(np.concatenate, zip(*batches[start : start + together], strict=True)))
        for start in range(0, len(batches), together)
    ]
    loose = [tokens for _, tokens in blocks]
    before = [positions[:0], *(tokens["position"][-1:] for tokens in loose)]
    found = np.concatenate(
        [
            profiles.joined(corpus, whole, before[at], iter(loose[at:]), size)
            for at, (whole, _) in enumerate(blocks)
        ]
    )
    members = defaultdict(list)
    for row, (document, offset) in enumerate(zip(*corpus.locate(positions), strict=True)):
        members[document, offset // 48].append(row)
    for passage, rows in zip(found, members.values(), strict=True):
        first, last = positions[rows[0]], positions[rows[-1]]
        assert (passage["start"], passage["tokens"]) == (first, last - first + 1)
        expected = plain_profile(dense(ids[rows].ravel(), weights[rows].ravel(), size))
        stored = dense(passage["prototypes"], passage["values"] / 255, size)
        assert stored == pytest.approx(expected, abs=0.0021)
        state = [profiles.state_cosines(passage[None], axis)[0] for axis in np.eye(width)]
        assert state == pytest.approx(in_four_bits(directions[rows].sum(0).numpy()), abs=0.002)


@torch.no_grad()
def usage(lm, inputs):
    mixture = lm.model.frozen_bank().mixture(lm.model.states(torch.tensor(inputs)).flatten(0, 1))
    return torch.zeros(len(mixture.ids), 64).scatter(1, mixture.ids, mixture.weights).numpy()


@torch.no_grad()
def directions(attributor, inputs):
    states = attributor.lm.model.states(torch.tensor(inputs)).flatten(0, 1)
    return attributor.index.geometry.passage_whitening.directions(states).numpy()


def plain_bonuses(attributor, prompt, completion):
    """Each passage's bonus by the manual, and the products of its profile with the query's."""
    lm = attributor.lm
    [segment] = attributor.index.segments
    batch = segment.part.sequences.read(segment.part.sequence_numbers())
    used, targets = usage(lm, batch.inputs)[batch.counted.ravel()], batch.targets[batch.counted]
    members = defaultdict(list)
    places = segment.corpus.locate(batch.positions[batch.counted])
    for row, (number, offset) in enumerate(zip(*places, strict=True)):
        members[f"{segment.corpus.document(number).id}#{offset // 48}"].append(row)
    tokens, first = lm.tokenizer(prompt + completion).input_ids, len(lm.tokenizer(prompt).input_ids)
    scales = np.where(np.arange(len(tokens)) < first, 0.25, 1)
    ours = plain_profile(scales @ usage(lm, [[lm.tokenizer.eos_token_id, *tokens[:-1]]]))
    counts = np.array([np.count_nonzero(targets == token) for token in tokens])
    words = scales * np.log(1 + len(targets) / 48 / (counts + 1)) * (counts > 0)
    products = {name: ours * plain_profile(used[rows].sum(0)) for name, rows in members.items()}
    state = scales @ directions(attributor, [[lm.tokenizer.eos_token_id, *tokens[:-1]]])
    theirs = directions(attributor, batch.inputs)[batch.counted.ravel()]
    likeness = np.array(
        [
            0.55 * products[name].sum()
            + 0.15 * max(in_four_bits(theirs[rows].sum(0)) @ state / np.linalg.norm(state), 0) ** 2
            + 0.3 * words[np.isin(tokens, targets[rows])].sum() / words.sum()
            for name, rows in members.items()
        ]
    )
    ordinary = np.sort(likeness[np.arange(256) * len(likeness) // 256])[:-8]
    z = ((likeness - ordinary.mean()) / ordinary.std()).clip(min=0)
    excess = (z**2 - (2 * math.sqrt(2 * math.log(len(z)))) ** 2).clip(min=0)
    errors = [max(1 - one.probability, 0.01) for one in lm.explain(prompt, completion).tokens]
    sizes = errors * attributor.index.weights.typical(np.array(tokens[first:]))
    lacking = np.array([tokens[first] not in targets[rows] for rows in members.values()])
    bonuses = np.linalg.norm(sizes) * excess / 200 * (1 - lacking * sizes[0] / sizes.sum())
    return dict(zip(members, bonuses, strict=True)), products


def scores(result):
    return defaultdict(float, {s.id: s.score for s in result.evidence + result.opposing_evidence})


def test_the_default_is_influence_and_the_bonus_of_its_formula(haystack):
    query = "Traders from Tuvane sell", " Velvet and Marble."
    expected, products = plain_bonuses(haystack, *query)
    result = haystack.attribute(*query, **WHOLE)
    ours, rough = scores(result), scores(haystack.attribute(*query, method="influence", **WHOLE))
    assert expected["odd#0"] > 0
    found = {name: ours[name] - rough[name] for name in expected}
    assert found == pytest.approx(expected, abs=0.02 * max(expected.values()))
    # The threshold is a small part of a large bonus. Those that are near it show where it lies.
    for name in ("near#0", "nearer#0"):
        assert found[name] == pytest.approx(expected[name], rel=0.1, abs=1e-4)
    best = result.evidence[0]
    assert sum(best.by_token) == pytest.approx(best.score)
    shares = products[best.id] / products[best.id].sum()
    assert [link.share for link in best.prototypes] == pytest.approx(
        np.sort(shares)[:-4:-1], abs=0.01
    )
    for link in best.prototypes:
        assert link.share == pytest.approx(shares[link.id], abs=0.01)
        assert link.tokens and all(token in "".join(query) for token in link.tokens)


@pytest.fixture(scope="module")
def haystack(shared, exact_run):
    """One odd passage among many. One story has a rare token."""

    def build(out):
        shutil.copytree(exact_run, out / "run")
        odd = {"id": "odd", "text": "Traders from Tuvane sell Velvet and Marble. Traders sell."}
        rare = {"id": "rare", "text": "The fox ran from the river. The owl sang in the ~ forest."}
        near = {"id": "near", "text": "The fox ran from Tuvane. The owl sang in the forest."}
        nearer = {"id": "nearer", "text": "The fox ran from the river. Traders sang in Tuvane."}
        texts = [*world.stories(1100, 7), odd, rare, near, nearer]
        build_index(
            out / "run", data=prepare(texts, out / "text", tokenizer=str(exact_run), holdout=0)
        )

    return Attributor.open(shared("haystack", build) / "run")


def test_one_rare_token_does_not_decide_and_a_bound_finds_what_stands_out(haystack):
    # With no full stop: every story has several, so whether a bound reaches this one is luck.
    query = "Traders from Tuvane sell", " Velvet and ~ Marble Traders sell"
    bounded, whole = (haystack.attribute(*query, top=1, entries=one) for one in (12_000, None))
    assert (bounded.bounded, whole.bounded) == (True, False)
    assert (bounded.evidence[0].document, bounded.stands_out) == ("odd", True)
    assert bounded.evidence[0].score == pytest.approx(whole.evidence[0].score, rel=0.01)
    assert BY_CHANCE not in bounded.notes


def test_a_passage_is_found_though_it_lacks_every_token_that_is_asked_about(haystack):
    query = "Traders from Tuvane sell", " Copper Indigo"
    assert haystack.attribute(*query, method="influence").evidence == []
    [found] = haystack.attribute(*query, top=1).evidence
    assert found.document == "odd" and found.by_token[0] <= 0
    assert found.marks == [(0, len(found.text))]


def test_a_query_like_a_thousand_others_is_warned_of(haystack):
    result = haystack.attribute("The wolf slept near", " the meadow. The")
    assert result.stands_out is False and BY_CHANCE in result.notes


def test_a_like_passage_that_is_not_listed_does_not_lift_the_warning(haystack):
    prompt = "Traders from Tuvane sell Velvet and Marble. Traders from Tuvane"
    assert haystack.attribute(prompt, " sell").stands_out
    result = haystack.attribute(prompt, " fox")
    assert "odd" not in [one.document for one in result.evidence]
    assert result.stands_out is False and BY_CHANCE in result.notes


def test_the_passages_compared_are_bounded(haystack, monkeypatch):
    read, counts = profile.Passages.read, []
    haystack.attribute(*QUERY)
    monkeypatch.setattr(
        profile.Passages, "read", lambda *given: counts.append(len(given[-1])) or read(*given)
    )
    haystack.attribute("The wolf slept near", " the meadow", entries=1200)
    assert 0 < sum(counts) < 500
    haystack.attribute("The wolf slept near", " the meadow", exhaustive=True)
    assert counts[-1] > 1100


def test_a_long_completion_is_compared_in_parts(haystack, monkeypatch):
    # Every passage that is more alike than the mean then has a bonus, whatever the toy learned.
    monkeypatch.setattr("attribution.scorers.profile.USUAL_BEST", 0)
    stories = " ".join(story["text"] for story in world.stories(12, 9))
    query = "So.", f" {stories} Traders from Tuvane sell Velvet and Marble."
    asking = {"by": "document", "exhaustive": True, "top": 10_000}

    def scores(start=0, **more):
        result = haystack.attribute(*query, **asking, **more)
        listed = result.evidence + result.opposing_evidence
        return {one.id: sum(one.by_token[start:]) for one in listed}

    count = len(haystack.attribute(*query, top=1).tokens)
    assert count > 2 * profiles.CONVERSATION_TOKENS
    parts = -(-count // profiles.CONVERSATION_TOKENS)
    start = count - count // parts
    asking["where"] = {"id": ["odd", *(f"story-7-{n}" for n in range(150))]}
    # The last part scores as it does when it is asked about alone, bonuses included.
    alone = scores(span=(start, count))
    assert scores(start) == pytest.approx(alone, rel=1e-3, abs=1e-3)
    assert scores(start, method="influence") != pytest.approx(alone, rel=1e-3, abs=1e-3)


def test_totals_and_filters_by_folder(copy_of_run, prism_command, tmp_path):
    names = ["top.txt", "a/one.txt", "a/b/two.txt", "ab/three.txt"]
    for number, name in enumerate(names):
        (path := tmp_path / "notes" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"The capital of Quelm is Copper. {'Yes. ' * number}")
    prism_command("index", copy_of_run, "--data", tmp_path / "notes")
    asked = Attributor.open(copy_of_run)

    def totals(by, **settings):
        found = asked.attribute(*world.FACTS["Quelm"], by=by, **settings).evidence
        return {one.id: one.score for one in found}

    files = totals("file")
    assert totals("folder").keys() == {".", "a", "a/b", "ab"}
    assert totals("subfolder") == pytest.approx(
        {".": files["top.txt"], "a": files[names[1]] + files[names[2]], "ab": files[names[3]]}
    )
    assert totals("file", where={"subfolder": "a"}).keys() == set(names[1:3])
    corpus = asked.index.segments[0].corpus
    assert [len(next(corpus.candidates("folder", one))) for one in (".", "ab", "c")] == [1, 1, 0]
    assert len(prepare(tmp_path / "notes", tmp_path / "less", exclude=["subfolder=a"])) == 2
