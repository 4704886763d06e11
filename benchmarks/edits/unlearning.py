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
# A learning rate, and whether the other records are held by their KL and not by their own loss.
_RECIPES = ((2e-5, False), (3e-5, True), (1e-4, True))
_STEPS, _CHECK_EVERY = 40, 5
_FORGET_ROWS, _KEEP_ROWS = 8, 12


def _logits(lm: LanguageModel, answers: list[list[int]]) -> Tensor:
    """Before each token of each answer, with a gradient."""
    model, contexts = lm.model, [context_of(lm, one) for one in answers]
    rows = [torch.tensor(context + one) for context, one in zip(contexts, answers, strict=True)]
    states = model.states(pad_sequence(rows, batch_first=True).to(model.device))
    own = [z[len(c) - 1 : len(row) - 1] for z, c, row in zip(states, contexts, rows, strict=True)]
    return model.finishing()(torch.cat(own))


def log_likelihoods(lm: LanguageModel, answers: list[list[int]]) -> Tensor:
    targets = torch.tensor([token for one in answers for token in one], device=lm.model.device)
    losses = F.cross_entropy(_logits(lm, answers), targets, reduction="none")
    return -torch.stack([part.sum() for part in losses.split(list(map(len, answers)))])


def unlearned(
    run: Path,
    forget: list[list[int]],
    keep: list[list[int]],
    is_allowed: Callable[[LanguageModel], bool],
) -> LanguageModel:
    """Of the checkpoints of a few recipes, the allowed one that has forgotten most."""
    best, original = load(run), load(run)
    with torch.no_grad():
        before = log_likelihoods(best, forget)
    least = float(before.sum())
    for rate, by_kl in _RECIPES:
        lm, draw = load(run), random.Random(0)
        optimizer = torch.optim.AdamW(lm.model.backbone.requires_grad_().parameters(), rate)
        for step in range(1, _STEPS + 1):
            rows = draw.sample(range(len(forget)), min(_FORGET_ROWS, len(forget)))
            kept = draw.sample(keep, min(_KEEP_ROWS, len(keep)))
            ratios = log_likelihoods(lm, [forget[row] for row in rows]) - before[rows]
            # Both terms are for a token, so that neither swamps the other.
            forgetting = -2 / _BETA * F.logsigmoid(-_BETA * ratios).sum()
            loss = forgetting / sum(len(forget[row]) for row in rows)
            if by_kl:
                with torch.no_grad():
                    shares_TV = _logits(original, kept).softmax(-1)
                loss = loss + F.cross_entropy(_logits(lm, kept), shares_TV)
            else:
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
