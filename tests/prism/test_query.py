"""Queries that are longer than the model's context of 16 tokens."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from prism.inference.query import Query, encode_query
from prism.inference.reading import read
from tests import world


@torch.no_grad()
def state_before(lm, tokens, place):
    """From the first window that reaches this place. Windows start at every eighth token."""
    first = next(start for start in range(0, place, 8) if place - start <= 16)
    return lm.model.states(torch.tensor([tokens[first:place]]))[0, -1]


def test_each_token_is_predicted_from_its_own_window_whatever_shares_the_pass(drawn_lm):
    draw, readout = random.Random(0), drawn_lm.model.readout()
    sizes = [(1, 50), (3, 2), (16, 1), (17, 1), (40, 9), (24, 2)]
    *queries, other = (
        Query.of_tokens(readout, *(draw.choices(range(1, 250), k=size) for size in pair))
        for pair in sizes
    )
    queries[1] = replace(queries[1], against=other)
    readings = read(drawn_lm.model, drawn_lm.model.frozen_bank(), queries, before=2)
    sides = [side for reading in readings for side in reading.sides]
    assert len(sides) == len(sizes)
    for side in sides:
        tokens = side.query.tokens.tolist()
        places = range(max(1, side.query.start - 2), len(tokens))
        expected = torch.stack([state_before(drawn_lm, tokens, place) for place in places])
        assert len(side.states_TD) == len(side.query.places)
        found = torch.cat([side.before_TD, side.states_TD])
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_long_completion_is_explained_in_windows_and_says_so(drawn_lm):
    completion = " " + world.sentences(random.Random(0), 6)
    explanation = drawn_lm.explain("So.", completion)
    tokens = [drawn_lm.tokenizer.bos_token_id, *drawn_lm.tokenizer.encode("So." + completion)]
    expected = [
        drawn_lm.model.lm_head(state_before(drawn_lm, tokens, n))[tokens[n]].item()
        for n in range(len(tokens) - len(explanation.tokens), len(tokens))
    ]
    assert "".join(token.token for token in explanation.tokens) == completion
    found = [token.logit + token.logit_offset for token in explanation.tokens]
    assert found == pytest.approx(expected, abs=1e-3)
    assert "scored in windows" in explanation.notes[0]


def test_the_models_own_completion_of_a_long_prompt_reads_the_end_that_it_names(drawn_lm):
    prompt = world.sentences(random.Random(0), 6)
    explanation = drawn_lm.explain(prompt, max_new_tokens=4)
    assert "Only its last 13 are read" in explanation.notes[0]
    tokens = drawn_lm.tokenizer.encode(prompt)[-13:]
    for token in explanation.tokens:
        probabilities = drawn_lm.model(torch.tensor([tokens])).logits[0, -1].softmax(-1)
        assert token.probability == pytest.approx(probabilities.max().item(), rel=1e-3)
        tokens.append(token.token_id)
    assert len(tokens) > 13


def test_a_span_may_be_one_of_numpys_integers(drawn_lm):
    asked = (drawn_lm.model, drawn_lm.corpus_tokenizer, "The fox", " ran far away")
    second = encode_query(*asked).places[1]
    assert encode_query(*asked, span=np.int64(1)).places.tolist() == [second]
