"""The controls that suppression is compared with."""

import pytest
import torch

from attribution.sample_text import ordinary_text
from benchmarks.edits.baselines import at_damage, with_editor, without_prototypes
from prism import Edit
from prism.inference.lm import load
from prism.run import Run
from tests.attribution.test_suppression_search import built


def test_a_control_is_set_to_the_damage_asked_for():
    contrast = built()
    text = contrast.outside.text
    editor = at_damage(*without_prototypes(contrast), text, 0.001)
    logs = text.readout.with_editor(editor).logits(text.states_TD).log_softmax(-1)
    loss = -logs.gather(1, text.targets_T[:, None]).sum()
    assert float(loss / text.losses_T.sum()) - 1 == pytest.approx(0.0009, abs=0.0001)


def test_a_control_is_sampled_as_an_edited_model_is(facts_run):
    lm = load(facts_run)
    states = ordinary_text(Run(facts_run), lm, 200).states_TD
    edited = lm.with_edits(Edit.boost(lm, [1, 2], 0.5))
    logits = with_editor(lm, edited.model.editor()).model.finishing()(states)
    torch.testing.assert_close(logits, edited.model.finishing()(states), atol=1e-3, rtol=1e-3)
    assert not torch.allclose(logits, lm.model.finishing()(states), atol=1e-2)
