"""The arithmetic of suppression's search and of its bound on damage, on weights that are built."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from attribution.sample_text import Passage, SampleText, fit_and_check, rise_bound
from attribution.suppression.candidates import Candidate, Contrast, Predictions, Series, cheapest
from attribution.suppression.judge import Judge
from attribution.suppression.suppress import Goal, OverLimit, choose_edit
from prism.edits.editor import Editor
from prism.head.bank import Bank
from prism.model.readout import Readout

WIDTH, VOCABULARY, WORDS, GROUP = 16, 400, 20, [0, 1]


def text_of(states, readout):
    """In passages of ten tokens, which are drawn from the model."""
    draw = torch.Generator().manual_seed(1)
    targets = readout.logits(states).softmax(-1).multinomial(1, generator=draw)[:, 0]
    passages = [Passage((0,), tuple(some.tolist())) for some in targets.split(10)]
    return SampleText(passages, states, targets, np.arange(len(states)) // 10, readout)


def built(cap=None, lean=3.0):
    """The behaviour's states `lean` along the first axis, as do its words and two prototypes."""
    draw = torch.Generator().manual_seed(0)
    output, prototypes, inside, outside = (
        torch.randn(rows, WIDTH, generator=draw) for rows in (VOCABULARY, 32, 400, 1200)
    )
    output *= 0.4
    output[:WORDS, 0] += 0.8
    prototypes[GROUP] *= 0.2
    prototypes[GROUP, 0] += 1
    inside[:, 0] += lean
    readout = Readout(output, cap=cap)
    sides = [Predictions.of(text_of(states, readout)) for states in (inside, outside)]
    words = (torch.arange(VOCABULARY) < WORDS).float()
    return Contrast(*sides, words, Bank(prototypes, torch.zeros(WIDTH), 4))


def logs_under(contrast, text, operation=None):
    editor = operation and Editor(contrast.bank, [operation])
    return text.readout.with_editor(editor).logits(text.states_TD).log_softmax(-1)


def share_removed(contrast, text, operation):
    before, after = (logs_under(contrast, text, one).exp()[:, :WORDS] for one in (None, operation))
    return float(1 - after.sum() / before.sum())


@pytest.mark.parametrize("cap", [None, 5.0])
@pytest.mark.parametrize("kind", ["repel", "withhold"])
def test_the_search_sees_what_the_edited_model_does(kind, cap):
    contrast = built(cap)
    if kind == "repel":
        candidate = contrast.repels(GROUP).at(6.0)
    else:
        candidate = contrast.withholds(GROUP, [])[1].at(-1.0)
    exact = share_removed(contrast, contrast.inside.text, candidate.operation)
    assert 0.2 < exact < 0.98
    assert candidate.removed == pytest.approx(exact, abs=0.02)


def test_a_candidates_harm_is_the_kl_on_ordinary_text():
    contrast = built()
    candidate = contrast.repels(GROUP).at(1.5)
    before, after = (
        logs_under(contrast, contrast.outside.text, one) for one in (None, candidate.operation)
    )
    exact = float((before.exp() * (before - after)).sum())
    assert candidate.harm == pytest.approx(exact, rel=0.03)


def test_a_goal_is_held_to_text_that_was_left_out_of_the_fit():
    """The two texts are alike, so a gate can only learn one by heart."""
    contrast = built(lean=0)
    few = Predictions.of(text_of(contrast.inside.text.states_TD[:40], contrast.inside.text.readout))
    contrast = Contrast(few, contrast.outside, contrast.words_V, contrast.bank)
    candidate = cheapest(contrast.withholds(GROUP, []), 0.5)
    assert candidate.removed == candidate.held_out == pytest.approx(0.5, abs=0.01)
    assert share_removed(contrast, few.text, candidate.operation) > 0.6


def judge_of(contrast, nearest, is_fitted_N):
    lm = SimpleNamespace(model=SimpleNamespace(frozen_bank=lambda: contrast.bank))
    return Judge(lm, contrast.outside.text, nearest, is_fitted_N, None)


def test_near_records_that_were_fitted_on_do_not_hide_harm_to_the_others():
    contrast = built()
    hurt, spared = contrast.inside.text, contrast.outside.text
    operation = contrast.withholds(GROUP, [])[1].at(-1.0).operation
    losses = [
        -logs_under(contrast, hurt, one).gather(1, hurt.targets_T[:, None]).sum()
        for one in (None, operation)
    ]
    judge = judge_of(contrast, hurt.joined(spared), np.arange(160) >= 40)
    assert judge.damage(operation) == pytest.approx(float(losses[1] / losses[0] - 1), rel=1e-3)


def test_where_samples_tell_nothing_the_share_removed_is_the_held_out_one():
    contrast = built()
    operation = contrast.repels(GROUP).at(0.0).operation
    series = Series(lambda value: Candidate(operation, removed=0.9, held_out=0.4, harm=0), 0, 1)
    sampler = SimpleNamespace(under=lambda operation: SimpleNamespace(fall=None))
    with pytest.raises(OverLimit, match=r"80% is out of reach\. Removing 40\.0%"):
        choose_edit([series], judge_of(contrast, None, None), sampler, Goal(remove=0.8))


def test_a_refusal_names_only_what_was_asked_for():
    contrast = built()
    strong = contrast.repels(GROUP).at(6.0)
    series = Series(lambda value: strong, 0, 1)
    with pytest.raises(OverLimit, match=r"The limit is 0\.001%\. Raise `most_damage`\.$"):
        choose_edit([series], judge_of(contrast, None, None), None, Goal(most_damage=1e-5))


def test_the_bound_covers_damage_that_falls_on_a_few_passages():
    draw = np.random.default_rng(0)
    samples = [5.0 * (draw.random(120) < 0.01) for _ in range(100)]
    truth = 120 * 5.0 * 0.01
    assert np.mean([rises.sum() >= truth for rises in samples]) < 0.5
    assert np.mean([rise_bound(rises, worst=5) >= truth for rises in samples]) >= 0.95
    assert rise_bound(np.zeros(120)) == 0


@pytest.mark.parametrize("count", [4, 20, 250])
def test_the_texts_to_fit_and_to_check_on_share_nothing_and_each_span_the_whole(count):
    fit, check = fit_and_check([Passage((0,), (n,)) for n in [*range(count), 0]], count)
    fit, check = ([one.tokens[0] for one in some] for some in (fit, check))
    assert sorted(fit + check) == list(range(count))
    assert abs(np.mean(fit) - np.mean(check)) <= max(1, count / 10)
