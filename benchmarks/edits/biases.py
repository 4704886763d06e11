"""Suppression without prototypes: banned words or a steering vector. Both bias the logits."""

import numpy as np
import torch
from torch import Tensor

from attribution.editing.sample_text import SampleText

# A word list's length is chosen from these, as the one that suppresses most at equal damage.
LIST_SIZES = (50, 200, 800)
_STRENGTHS = np.geomspace(0.02, 30, 32)


def word_lists(inside: list[int], outside: list[int], size: int) -> list[Tensor]:
    """A penalty of 1 on the tokens that the subject most surely over-uses.

    A true ban would make the loss infinite on any text with one of the words.
    """
    ours_V, theirs_V = (torch.bincount(torch.tensor(t), minlength=size) for t in (inside, outside))
    expected_V = (theirs_V + 1) * len(inside) / len(outside)
    ranked = ((ours_V - ours_V.sqrt() + 0.1) / expected_V * (ours_V > 1)).argsort(descending=True)
    return [torch.zeros(size).index_fill_(0, ranked[:count], -1) for count in LIST_SIZES]


def steering(inside: SampleText, outside: SampleText, output_VD: Tensor) -> Tensor:
    """The difference of the mean final states, taken from every state."""
    bias_V = output_VD @ (outside.states_TD.mean(0) - inside.states_TD.mean(0))
    return (bias_V - bias_V.mean()).cpu() / bias_V.std().cpu()


@torch.no_grad()
def rises(text: SampleText, biases_BV: Tensor, output_VD: Tensor) -> np.ndarray:
    """In each token's loss under each bias: tokens x biases."""
    biases_BV = biases_BV.to(output_VD.device)
    biases_BV = biases_BV - biases_BV.amax(1, True)
    factors_VB = biases_BV.clamp(min=-60).exp().T.contiguous()
    found_TB = -biases_BV.T[text.targets_T]
    for states_TD, part_TB in zip(text.states_TD.split(256), found_TB.split(256), strict=True):
        part_TB += ((states_TD @ output_VD.T).softmax(-1) @ factors_VB).log()
    return found_TB.double().cpu().numpy()


def removed_shares(text: SampleText, biases_BV: Tensor, output_VD: Tensor) -> np.ndarray:
    """How much of its probability a token loses. The loss would favour a huge penalty on a few."""
    return -np.expm1(-rises(text, biases_BV, output_VD).clip(min=0)).mean(0)


def at_damage(units_BV: Tensor, text: SampleText, output_VD: Tensor, damage: float) -> Tensor:
    """Each bias at the strength where the text's loss rises by this share."""
    grid_BGV = units_BV[:, None] * torch.tensor(_STRENGTHS).float()[:, None]
    shares = rises(text, grid_BGV.flatten(0, 1), output_VD).sum(0) / float(text.losses_T.sum())
    curves = np.maximum.accumulate(shares.reshape(len(units_BV), -1), 1)
    strengths = [np.interp(damage, curve, _STRENGTHS) for curve in curves]
    return units_BV * torch.tensor(strengths).float()[:, None]
