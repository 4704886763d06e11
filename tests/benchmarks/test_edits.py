"""The controls that suppression is compared with."""

import pytest
import torch

from attribution import suppress
from attribution.editing.sample_text import ordinary_text
from attribution.editing.trade_off import Outlook
from benchmarks.edits.baselines import as_gated, rises, with_fall
from prism.lm import load
from prism.run import Run


def test_a_control_is_set_to_the_damage_asked_for_and_sampled_as_measured(facts_run):
    lm = load(facts_run)
    text, readout = ordinary_text(Run(facts_run), lm, 1500), lm.model.readout()
    edit = suppress(facts_run, where={"kind": "fact"}, remove=0.8, text_tokens=800, samples=0).edit
    gated = as_gated(lm, edit.operations[0])
    logits = with_fall(lm, gated).model.finishing()(text.states_TD)
    own = lm.with_edits(edit).model.readout().logits(text.states_TD)
    torch.testing.assert_close(logits, own, atol=1e-3, rtol=1e-3)
    outlook = Outlook.of(text, readout)
    fall = gated.at(outlook, 0.05)
    logs = (readout.logits(text.states_TD) - fall(text.states_TD)).log_softmax(-1)
    loss = -logs.gather(1, text.targets_T[:, None]).sum()
    assert float(loss / text.losses_T.sum()) == pytest.approx(1.05, abs=0.003)
    assert rises(outlook, fall.of).sum() == pytest.approx(
        0.05 * float(text.losses_T.sum()), rel=0.05
    )
