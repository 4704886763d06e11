"""FAISS's answers against the formulas, computed plainly. Every index here is built in fp32."""

import math

import faiss
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from attribution import Attributor, build_index
from attribution.scorers import curvature, influence
from prism.run import Run
from tests import world
from tests.attribution.plain_scan import stored_lists

pytestmark = pytest.mark.usefixtures("fp32")

QUERY = ("The wolf sang in", " the forest. The capital of Quelm is Copper")
INFLUENCE = {"by": "document", "method": "influence"}


class Plain:
    """Every trained token's state, error and document, from the model's ordinary forward pass."""

    def __init__(self, run, attributor):
        self.lm, self.geometry = attributor.lm, attributor.index.geometry
        self.weights = attributor.index.weights
        self.output = self.lm.model.lm_head.weight.detach()
        [exposure] = Run(run).exposures()
        corpus, batch = exposure.corpus, exposure.sequences.read(np.flatnonzero(exposure.times))
        self.z, self.p = self.read(batch.inputs, batch.counted)
        self.y = torch.from_numpy(batch.targets[batch.counted])
        self.error = (1 - self.p.gather(1, self.y[:, None])[:, 0]).clamp(min=0.4)
        positions = batch.positions[batch.counted]
        epochs = np.broadcast_to(exposure.times[exposure.times > 0][:, None], batch.counted.shape)
        self.epochs = torch.from_numpy(epochs[batch.counted].astype(np.float32))
        numbers, offsets = corpus.locate(positions)
        self.documents = [corpus.document(number).id for number in numbers.tolist()]
        everything = corpus.tokens(np.arange(corpus.token_count)).tolist()
        self.before = [everything[at - n : at] for at, n in zip(positions, offsets, strict=True)]

    @torch.no_grad()
    def read(self, inputs, kept):
        output = self.lm.model(torch.tensor(inputs), output_hidden_states=True)
        return output.hidden_states[-1][kept], output.logits.softmax(-1)[kept]

    def query(self, prompt, completion):
        """For each token of the completion: its state, the prediction, itself and its context."""
        tokens = self.lm.tokenizer(prompt + completion).input_ids
        first = len(self.lm.tokenizer(prompt).input_ids)
        inputs = [[self.lm.tokenizer.eos_token_id, *tokens[:-1]]]
        z, p = self.read(inputs, np.arange(len(tokens))[None] >= first)
        return [(z[n], p[n], y, tokens[: first + n]) for n, y in enumerate(tokens[first:])]

    def white(self, states):
        whitening = self.geometry.whitening
        return F.normalize((states - whitening.mean_D) @ whitening.projection_DE, dim=-1)

    def cosines(self, z):
        return self.white(self.z) @ self.white(z)

    def by_document(self, scores):
        totals = dict.fromkeys(self.documents, 0.0)
        for document, score in zip(self.documents, scores.tolist(), strict=True):
            totals[document] += score
        return totals

    def terms(self, prompt, completion):
        """For each token of the completion and each of its rivals: the error, and what to read."""
        for z, p, y, context in self.query(prompt, completion):
            rivals = [t for t in p.topk(4).indices.tolist() if t != y][:3]
            errors = {y: max(1 - p[y], 0.01)} | {t: -p[t] for t in rivals if p[t] >= 0.02}
            for token, error in errors.items():
                yield z, context, token, float(error), (self.y == token).nonzero()[:, 0].tolist()

    def influence(self, prompt, completion):
        size = self.p.shape[1]
        v = torch.zeros(size).index_add(0, self.y, self.error**2)
        v = (v / v.mean() + 0.1).tolist()
        counts = self.y.bincount(minlength=size).tolist()

        def bag(before):
            weights = [
                (token, math.log((len(self.y) + 2) / (counts[token] + 1))) for token in before[-12:]
            ]
            length = math.hypot(*(weight for _, weight in weights))
            return [(token, weight / length) for token, weight in weights]

        scores = [0.0] * len(self.y)
        for z, context, token, error, entries in self.terms(prompt, completion):
            cosines, ours = self.cosines(z).tolist(), bag(context)
            for t in entries:
                theirs, cos = bag(self.before[t]), cosines[t]
                overlap = min(1, sum(a * b for x, a in ours for other, b in theirs if x == other))
                same = self.before[t][-1:] == context[-1:]
                below = 0.2 * (max(cos, 0) + overlap) ** 2 + 0.6 * same * v[context[-1]] ** -0.75
                below *= self.geometry.reach_V[token]
                bracket = (0.5 + 0.35 * cos) ** 2 / v[token] + below
                scores[t] += error * float(self.error[t]) * float(bracket)
        return self.by_document(self.epochs * torch.tensor(scores))


class Quantised(Plain):
    """Each piece of a stored direction is replaced by the nearest of its 256 centroids."""

    def __init__(self, run, attributor):
        super().__init__(run, attributor)
        stored = stored_lists(run / "index/segment-0")
        centroids = torch.from_numpy(faiss.vector_to_array(stored.pq.centroids))
        true, step = self.white(self.z), stored.pq.dsub
        assert step > 1
        pieces = F.pad(true, (0, -true.shape[1] % step)).split(step, 1)
        nearest = [
            some[torch.cdist(piece.double(), some.double()).argmin(1)]
            for piece, some in zip(pieces, centroids.view(-1, 256, step), strict=False)
        ]
        decoded = torch.cat(nearest, 1)[:, : true.shape[1]]
        self.decoded = decoded / (decoded * true).sum(1).mean()

    def cosines(self, z):
        return (self.decoded @ self.white(z)).clamp(-1, 1)


@pytest.fixture(scope="module")
def attributor(exact_run):
    return Attributor.open(exact_run)


@pytest.fixture(scope="module")
def plain(exact_run, attributor):
    return Plain(exact_run, attributor)


def assert_is(result, expected, top):
    """Both ends of the ranking, with the right scores."""
    tolerance = 4e-3 * max(map(abs, expected.values()))
    for found, sign in ((result.sources, 1), (result.opposing, -1)):
        ranked = sorted(
            (s for s in expected.values() if sign * s > tolerance), key=lambda s: -sign * s
        )
        found = found[: len(ranked)]
        assert len(ranked) > 1
        assert [s.score for s in found] == pytest.approx(ranked[:top], abs=tolerance)
        assert [s.score for s in found] == pytest.approx(
            [expected[s.id] for s in found], abs=tolerance
        )


@pytest.mark.parametrize("fewest_shared", [1, 40, np.inf])
def test_influence_is_its_formula_for_and_against(plain, attributor, monkeypatch, fewest_shared):
    monkeypatch.setattr(influence, "_FEWEST_SHARED", fewest_shared)
    result = attributor.attribute(*QUERY, **INFLUENCE, top=5, exhaustive=True)
    assert_is(result, plain.influence(*QUERY), 5)


@pytest.mark.parametrize("only", [None, {"document": ["Quelm"]}])
def test_entries_that_queries_share_score_as_those_read_for_one(exact_run, monkeypatch, only):
    questions = [QUERY, ("The owl", " slept near the river, and the wolf sang"), QUERY]

    def scores(fewest_shared, most_kept):
        monkeypatch.setattr(influence, "_FEWEST_SHARED", fewest_shared)
        monkeypatch.setattr(influence, "_MOST_KEPT", most_kept)
        attributor = Attributor.open(exact_run)
        return attributor.score_matrix(questions, method="influence", exclude=only)

    apart = scores(np.inf, 1)
    assert np.count_nonzero(apart) > 20
    for most_kept in (1 << 20, 500):
        assert scores(1, most_kept) == pytest.approx(apart, abs=1e-5 * float(np.abs(apart).max()))


@pytest.mark.parametrize("code_bytes", [8, 16])
def test_in_product_codes_influence_is_its_formula_on_the_nearest_centroids(
    copy_of_run, code_bytes
):
    build_index(copy_of_run, code_bytes=code_bytes)
    attributor = Attributor.open(copy_of_run)
    plain = Quantised(copy_of_run, attributor)
    # Many stories have these words, so that no one document can dwarf all the others.
    query = "The wolf sang in", " the forest. The owl slept near the river"
    whole = attributor.attribute(*query, **INFLUENCE, exhaustive=True)
    assert_is(whole, plain.influence(*query), 5)
    exact = Plain(copy_of_run, attributor).influence(*query)
    assert [s.score for s in whole.sources] == pytest.approx(
        [exact[s.id] for s in whole.sources], abs=0.1 * max(map(abs, exact.values()))
    )


def test_whitening_undoes_the_states_covariance_damped_by_a_thousandth(plain):
    covariance = plain.z.double().T.cov(correction=0)
    damped = covariance + 1e-3 * covariance.diag().mean() * torch.eye(len(covariance))
    projection = plain.geometry.whitening.projection_DE.double()
    identity = torch.eye(len(covariance)).double()
    torch.testing.assert_close(projection.T @ damped @ projection, identity, atol=1e-3, rtol=0)


def test_one_answer_against_another_is_the_difference_of_their_scores(plain, attributor):
    prompt, one, other = "The wolf sang in the", " forest", " river"
    ours, theirs = plain.influence(prompt, one), plain.influence(prompt, other)
    result = attributor.attribute(prompt, one, against=other, **INFLUENCE, exhaustive=True)
    assert_is(result, {name: ours[name] - theirs[name] for name in ours}, 5)
    assert "".join(t.token for t in result.tokens if t.against) == other


def test_reach_is_a_rows_length_under_the_damped_covariance(plain):
    covariance, rows = plain.geometry.gradient_covariance_DD, plain.output
    inverse = torch.linalg.inv(
        covariance + 0.3 * covariance.diag().mean() * torch.eye(len(covariance))
    )
    centred = rows - rows[plain.y].mean(0)
    squares = (centred @ inverse * centred).sum(-1)
    assert plain.geometry.reach_V == pytest.approx(squares / squares[plain.y].mean(), rel=1e-3)


def autograd_gradients(z, output, y):
    z = z.clone().requires_grad_()
    return torch.autograd.grad(F.cross_entropy(z @ output.T, y, reduction="sum"), z)[0]


def test_curvatures_gradients_are_autograds(plain):
    expected = autograd_gradients(plain.z, plain.output, plain.y)
    assert torch.allclose(
        plain.lm.model.readout().losses_and_gradients(plain.z, plain.y)[1], expected, atol=1e-5
    )
    covariance = expected.T @ expected / len(expected)
    assert (plain.geometry.gradient_covariance_DD - covariance).norm() < 1e-3 * covariance.norm()


def test_curvature_is_its_formula(plain, attributor):
    bank, output = plain.lm.model.frozen_bank(), plain.output

    def dense(z):
        mixture = bank.mixture(z)
        return torch.zeros(len(z), 64).scatter(1, mixture.ids, mixture.weights)

    def inverse(matrix, damping):
        return torch.linalg.inv(matrix + damping * matrix.diag().mean() * torch.eye(len(matrix)))

    z, _, y, _ = zip(*plain.query(*QUERY), strict=True)
    a_q, u_q = dense(torch.stack(z)), autograd_gradients(torch.stack(z), output, torch.tensor(y))
    a_t, u_t = dense(plain.z), autograd_gradients(plain.z, output, plain.y)
    usage = a_q @ inverse(a_t.T @ a_t / len(a_t), 10) @ a_t.T
    gradients = u_q @ inverse(plain.geometry.gradient_covariance_DD, 1) @ u_t.T
    result = attributor.attribute(*QUERY, by="document", method="curvature", exhaustive=True)
    assert_is(result, plain.by_document(plain.epochs * (usage * gradients).sum(0)), 5)
    assert not result.bounded


def test_curvature_on_a_shortlist_says_so_and_scores_its_sequences_in_full(attributor, monkeypatch):
    def scores(**settings):
        result = attributor.attribute(
            *world.FACTS["Quelm"], method="curvature", top=9999, **settings
        )
        return result.bounded, {source.id: source.score for source in result.sources}

    _, whole = scores(exhaustive=True)
    monkeypatch.setattr(curvature, "SHORTLIST_TOKENS", 2048)
    is_bounded, some = scores()
    assert is_bounded
    assert len(some) < len(whole)
    assert any(score == pytest.approx(whole[name]) for name, score in some.items())


def test_similarity_is_its_formula(plain, attributor):
    bank, output = plain.lm.model.frozen_bank(), plain.output
    home = bank.cosines(plain.z).argmax(-1)
    # The same context stands in several documents, and any of them may take the third place.
    least, most, total = *torch.zeros(2, len(home)), 0
    for z, _, y, _ in plain.query(*QUERY):
        mixture = bank.mixture(z[None])
        signatures = bank.prototypes_KD[mixture.ids[0]] @ output.T
        raised = (mixture.weights[0] * (signatures[:, y] - signatures.mean(-1))).clamp(min=0)
        for prototype, share in zip(mixture.ids[0], raised / raised.sum(), strict=True):
            cosines = (plain.cosines(z) * (home == prototype)).clamp(min=0)
            nearest = cosines.topk(4).values
            if share > 0 and nearest[0] > 0:
                scores = (share * cosines / nearest[:3].sum()).detach()
                least += scores * (cosines > nearest[3] + 1e-5)
                most += scores * (cosines > nearest[2] - 1e-5)
                total += float(share)
    found = attributor.attribute(
        *QUERY, by="document", method="similarity", exhaustive=True, top=999
    )
    scores = {source.id: source.score for source in found.sources}
    assert sum(scores.values()) == pytest.approx(total, rel=2e-3)
    assert float(least.sum()) > 0.6 * total
    lows, highs = plain.by_document(least), plain.by_document(most)
    for name in scores.keys() | lows.keys():
        assert lows.get(name, 0) - 1e-3 <= scores.get(name, 0) <= highs.get(name, 0) + 1e-3, name


def test_a_list_is_its_prototypes_neighbourhood(plain, attributor):
    home = plain.lm.model.frozen_bank().cosines(plain.z).argmax(-1)
    for card in attributor.prototypes(top=5):
        members = plain.y[home == card.id]
        assert card.size == pytest.approx(len(members), abs=1)
        assert card.next_tokens[0][1] == pytest.approx(members.bincount().max().item(), abs=1)


def test_search_counts_a_words_occurrences(attributor):
    cards = attributor.prototypes("capital", top=64)
    assert sum(card.matches for card in cards) == world.TELLINGS * len(world.FACTS)
    contexts = attributor.card(cards[0].id).contexts
    assert len({context.document for context in contexts}) == len(contexts) > 1
    assert attributor.prototypes("zeppelin") == []


def test_bounded_work_says_so_and_still_finds_the_best(attributor):
    query = world.FACTS["Quelm"]
    whole = attributor.attribute(*query, by="document")
    bounded = attributor.attribute(*query, by="document", entries=10)
    assert (whole.bounded, bounded.bounded) == (False, True)
    assert "Totals are estimated" in bounded.notes[-1]
    assert bounded.sources[0].id == whole.sources[0].id


@pytest.mark.parametrize("batch_rows", [1, 7])
def test_batch_size_and_padding_change_no_score(copy_of_run, attributor, batch_rows):
    build_index(copy_of_run, batch_rows=batch_rows)
    ours, theirs = (
        {s.id: s.score for s in one.attribute(*QUERY, by="document", top=10).sources}
        for one in (attributor, Attributor.open(copy_of_run))
    )
    assert ours == pytest.approx(theirs, rel=1e-3)


def test_similarity_says_when_it_ranked_only_a_shortlist(attributor):
    def is_bounded(**settings):
        return attributor.attribute(*QUERY, method="similarity", **settings).bounded

    assert (is_bounded(), is_bounded(exhaustive=True)) == (True, False)
