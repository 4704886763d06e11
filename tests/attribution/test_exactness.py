"""FAISS's answers against the formulas, computed plainly."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from attribution import Attributor, build_index, influence
from attribution.index.whitening import ERROR_FLOOR
from prism.run import Run
from tests import world

QUERY = ("The wolf sang in", " the forest. The capital of Quelm is Copper")


class Plain:
    """Every trained token's state, error and document, from the model's ordinary forward pass."""

    def __init__(self, run, attributor):
        self.lm, self.whitening = attributor.lm, attributor._index.whitening
        [exposure] = Run(run).exposures()
        batch = exposure.rows.read(np.flatnonzero(exposure.times))
        self.z, self.error = self.read(batch.inputs, batch.targets, batch.counted)
        self.y = torch.from_numpy(batch.targets[batch.counted])
        numbers, _ = exposure.corpus.locate(batch.positions[batch.counted])
        self.documents = [exposure.corpus.document(number).id for number in numbers.tolist()]

    @torch.no_grad()
    def read(self, inputs, targets, kept):
        output = self.lm.model(torch.tensor(inputs), output_hidden_states=True)
        p = output.logits.softmax(-1).gather(2, torch.tensor(targets)[..., None])[..., 0]
        return output.hidden_states[-1][kept], (1 - p[kept]).clamp(min=ERROR_FLOOR)

    def query(self, prompt, completion):
        tokens = self.lm.tokenizer(prompt + completion).input_ids
        first = len(self.lm.tokenizer(prompt).input_ids)
        inputs = [[self.lm.tokenizer.eos_token_id, *tokens[:-1]]]
        z, error = self.read(inputs, [tokens], np.arange(len(tokens))[None] >= first)
        return zip(z, error, tokens[first:], strict=True)

    def cosines(self, z):
        def white(states):
            return (states - self.whitening.mean_D) @ self.whitening.projection_DE

        return F.cosine_similarity(white(self.z), white(z)[None])

    def by_document(self, scores):
        totals = dict.fromkeys(self.documents, 0.0)
        for document, score in zip(self.documents, scores.tolist(), strict=True):
            totals[document] += score
        return totals


@pytest.fixture(scope="module")
def plain(facts_run, attributor):
    return Plain(facts_run, attributor)


def test_influence_is_its_formula(plain, attributor):
    v = torch.zeros(plain.lm.model.config.vocab_size).index_add(0, plain.y, plain.error**2)
    w = (v + 0.1 * v.mean()) ** -0.5
    expected = plain.by_document(
        sum(
            (plain.y == y) * error * plain.error * w[y] * (0.1 + plain.cosines(z))
            for z, error, y in plain.query(*QUERY)
        )
    )
    found = attributor.attribute(*QUERY, by="document", top=30, exhaustive=True).sources
    assert len(found) == 30
    assert [s.score for s in found] == pytest.approx([expected[s.id] for s in found], rel=2e-3)
    assert found[-1].score == pytest.approx(sorted(expected.values())[-30], rel=2e-3)


def test_similarity_is_its_formula(plain, attributor):
    bank, output = plain.lm.bank(), plain.lm.output_VD
    home = bank.cosines(plain.z).argmax(-1)
    scores = torch.zeros(len(home))
    for z, _, y in plain.query(*QUERY):
        mixture = bank.mixture(z[None])
        signatures = bank.prototypes_KD[mixture.ids[0]] @ output.T
        raised = (mixture.weights[0] * (signatures[:, y] - signatures.mean(-1))).clamp(min=0)
        for prototype, share in zip(mixture.ids[0], raised / raised.sum(), strict=True):
            nearest = (plain.cosines(z) * (home == prototype)).clamp(min=0).topk(3)
            if share > 0 and nearest.values.sum() > 0:
                scores[nearest.indices] += (share * nearest.values / nearest.values.sum()).detach()
    expected = plain.by_document(scores)
    found = attributor.attribute(*QUERY, by="document", method="similarity", exhaustive=True)
    assert [s.score for s in found.sources] == pytest.approx(
        sorted(expected.values(), reverse=True)[:5], rel=2e-3
    )


def test_a_list_is_its_prototypes_neighbourhood(plain, attributor):
    home = plain.lm.bank().cosines(plain.z).argmax(-1)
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


def test_bounded_work_says_so_and_still_finds_the_best(attributor, monkeypatch):
    query = world.FACTS["Quelm"]
    whole = attributor.attribute(*query, by="document")
    monkeypatch.setattr(influence, "ENTRIES_PER_TOKEN", 10)
    bounded = attributor.attribute(*query, by="document")
    assert (whole.bounded, bounded.bounded) == (False, True)
    assert "understated" in bounded.notes[0]
    assert bounded.sources[0].id == whole.sources[0].id


@pytest.mark.parametrize("batch_rows", [1, 7])
def test_batch_size_and_padding_change_no_score(copy_of_run, attributor, batch_rows):
    build_index(copy_of_run, batch_rows=batch_rows)
    ours, theirs = (
        {s.id: s.score for s in one.attribute(*QUERY, by="document", top=10).sources}
        for one in (attributor, Attributor.open(copy_of_run))
    )
    assert ours == pytest.approx(theirs, rel=1e-3)
