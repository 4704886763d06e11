"""Gradient unlearning: negative preference optimisation (Zhang and others, 2024)."""

import random
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from attribution.editing.sample_text import context_of
from prism.lm import LanguageModel, load

_BETA = 0.1
_RATES = (2e-5, 6e-5)
_STEPS, _CHECK_EVERY = 40, 5
_FORGET_ROWS, _KEEP_ROWS = 8, 16


def log_likelihoods(lm: LanguageModel, answers: list[list[int]]) -> Tensor:
    """Each answer's, summed, with a gradient."""
    model, contexts = lm.model, [context_of(lm, one) for one in answers]
    rows = [torch.tensor(context + one) for context, one in zip(contexts, answers, strict=True)]
    states = model.states(pad_sequence(rows, batch_first=True).to(model.device))
    own = [z[len(c) - 1 : len(row) - 1] for z, c, row in zip(states, contexts, rows, strict=True)]
    targets = torch.tensor([token for one in answers for token in one], device=model.device)
    losses = F.cross_entropy(model.finishing()(torch.cat(own)), targets, reduction="none")
    return -torch.stack([part.sum() for part in losses.split(list(map(len, answers)))])


def unlearned(
    run: Path,
    forget: list[list[int]],
    keep: list[list[int]],
    is_allowed: Callable[[LanguageModel], bool],
) -> LanguageModel:
    """Of the checkpoints at two learning rates, the allowed one that has forgotten most."""
    best = load(run)
    with torch.no_grad():
        before = log_likelihoods(best, forget)
    least = float(before.sum())
    for rate in _RATES:
        lm, draw = load(run), random.Random(0)
        optimizer = torch.optim.AdamW(lm.model.backbone.requires_grad_().parameters(), rate)
        for step in range(1, _STEPS + 1):
            rows = draw.sample(range(len(forget)), min(_FORGET_ROWS, len(forget)))
            kept = draw.sample(keep, min(_KEEP_ROWS, len(keep)))
            ratios = log_likelihoods(lm, [forget[row] for row in rows]) - before[rows]
            # Both terms are for a token, so that neither swamps the other.
            forgetting = -2 / _BETA * F.logsigmoid(-_BETA * ratios).sum()
            loss = forgetting / sum(len(forget[row]) for row in rows)
            loss = loss - log_likelihoods(lm, kept).sum() / sum(map(len, kept))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % _CHECK_EVERY == 0:
                with torch.no_grad():
                    now = float(log_likelihoods(lm, forget).sum())
                    if now < least and is_allowed(lm):
                        best.model.load_state_dict(lm.model.state_dict())
                        least = now
    return best
