"""The controls that suppression is compared with."""

import pytest
import torch
import torch.nn.functional as F

from attribution.editing.sample_text import ordinary_text
from benchmarks.edits.suppression import at_damage, rises
from prism.lm import load
from prism.run import Run


def test_a_bias_is_scaled_to_the_damage_asked_for(facts_run):
    lm = load(facts_run)
    text = ordinary_text(Run(facts_run), lm, 500)
    readout = lm.model.readout()
    units = torch.randn(2, len(readout), generator=torch.Generator().manual_seed(0))
    scaled, logits = at_damage(units, text, readout, 0.05), text.states_TD @ readout.output_VD.T
    for bias, found in zip(scaled, rises(text, scaled, readout).T, strict=True):
        losses = F.cross_entropy(logits + bias, text.targets_T, reduction="none")
        assert found == pytest.approx((losses - text.losses_T).numpy(), abs=1e-4)
        assert float(losses.sum() / text.losses_T.sum()) == pytest.approx(1.05, abs=0.003)
