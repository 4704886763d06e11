"""The controls that suppression is compared with."""

import pytest
import torch
import torch.nn.functional as F

from attribution.editing.sample_text import ordinary_text
from benchmarks.edits import biases
from prism.lm import load
from prism.run import Run


def test_a_bias_is_scaled_to_the_damage_asked_for(facts_run):
    lm = load(facts_run)
    text = ordinary_text(Run(facts_run), lm, 500)
    units = torch.randn(2, len(lm.output_VD), generator=torch.Generator().manual_seed(0))
    scaled, logits = (
        biases.at_damage(units, text, lm.output_VD, 0.05),
        text.states_TD @ lm.output_VD.T,
    )
    for bias, rises in zip(scaled, biases.rises(text, scaled, lm.output_VD).T, strict=True):
        losses = F.cross_entropy(logits + bias, text.targets_T, reduction="none")
        assert rises == pytest.approx((losses - text.losses_T).numpy(), abs=1e-4)
        assert float(losses.sum() / text.losses_T.sum()) == pytest.approx(1.05, abs=0.003)
