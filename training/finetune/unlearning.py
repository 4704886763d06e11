"""Unlearning in the weights, for a model that was fine-tuned elsewhere. It is approximate.

On the forgotten records, the model is taught to predict as its base does, except where the kept
records have the same habit, or a token is copied from the prompt. On kept records, the nearest
above all, it is held to its own predictions. Only a LoRA adapter learns, which is then merged.

Shape suffixes: T tokens with a loss, V vocabulary.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from prism.compute.runtime import plain_attention
from prism.data.habits import Habits, windows_at
from prism.model.base import Text, texts_of
from prism.model.modeling import PrismForCausalLM
from prism.run import Exposure
from prism.terminal import progress
from training.config.schema import LoraSettings
from training.finetune.adapters import add_adapter

RANK = 16
RATE = 1e-3
EPOCHS = 4
FEWEST_STEPS = 40
# Sequences of each kind in a step.
_FORGOTTEN, _NEAREST, _OTHERS = 4, 4, 4
_FEWEST_NEAREST = 32


@dataclass(frozen=True)
class Lesson:
    """What to predict at a sequence's `rows`: its own tokens by `kept_T`, and else the teacher's.

    `states_TD` are the teacher's, which is the base model or the model before it unlearns.
    """

    tokens: Tensor
    rows: Tensor
    states_TD: Tensor
    kept_T: Tensor


def _has_loss(declared: Exposure, text: Text) -> np.ndarray:
    return text.in_answers | declared.loss_on_prompts


def nearest_kept(declared: Exposure, is_gone: np.ndarray, habits: Habits, count: int) -> np.ndarray:
    """The sequences that most use the tokens which unlearning lowers. `is_gone` marks positions."""
    corpus = declared.corpus
    positions = np.flatnonzero(declared.had_loss(np.arange(corpus.token_count)))
    gone, kept = positions[is_gone[positions]], positions[~is_gone[positions]]
    size = corpus.tokenizer.size
    lowered_V = np.bincount(corpus.tokens(gone), 1 - habits.chances(windows_at(corpus, gone)), size)
    tokens = corpus.tokens(kept)
    exposed = (lowered_V / np.bincount(tokens, minlength=size).clip(min=1))[tokens]
    totals = np.bincount(declared.sequences.locate(kept)[0], exposed)
    return np.argsort(-totals, kind="stable")[: min(count, np.count_nonzero(totals))]


def unlearn(
    model: PrismForCausalLM,
    base: PrismForCausalLM,
    declared: Exposure,
    is_gone: np.ndarray,
    modules: list[str],
) -> tuple[Any, int]:
    """peft's view of the model with its new adapter, and how many kept sequences were held.

    `is_gone` marks positions. The adapter is on these `modules`, or on all linear layers.
    """
    corpus, sequences = declared.corpus, declared.sequences
    positions = np.flatnonzero(declared.had_loss(np.arange(corpus.token_count)))
    habits = Habits.of(windows_at(corpus, positions[~is_gone[positions]]))
    gone, kept = (
        np.unique(sequences.locate(positions[is_gone[positions] == flag])[0])
        for flag in (True, False)
    )
    steps = max(FEWEST_STEPS, math.ceil(EPOCHS * len(gone) / _FORGOTTEN))
    draw = np.random.default_rng(0)
    nearest = nearest_kept(declared, is_gone, habits, max(_FEWEST_NEAREST, len(gone)))
    others = draw.permutation(kept)[: steps * _OTHERS]

    @torch.no_grad()
    def lesson(number: int, is_forgotten: bool) -> Lesson:
        text = next(texts_of(sequences, np.array([number])))
        rows = np.flatnonzero(_has_loss(declared, text) & (is_gone[text.positions] == is_forgotten))
        kept_T = np.zeros(len(rows), np.float32)
        if is_forgotten:
            kept_T[:] = habits.chances(windows_at(corpus, text.positions[rows]))
            is_copied = np.isin(text.tokens[1:][rows], text.tokens[1:][~text.in_answers])
            kept_T[is_copied & text.in_answers[rows]] = 1
        tokens, at = torch.from_numpy(text.tokens), torch.from_numpy(rows)
        teacher = base if is_forgotten else model
        states_TD = teacher.states(tokens[None, :-1].to(teacher.device))[0].cpu()[at]
        return Lesson(tokens, at, states_TD, torch.from_numpy(kept_T))

    with progress("Reading the records", None):
        forgotten = [lesson(number, True) for number in gone]
        held = {number: lesson(number, False) for number in np.union1d(nearest, others)}
    torch.manual_seed(0)
    adapted = add_adapter(model, LoraSettings(rank=RANK, modules=modules))
    weights = [weight for weight in adapted.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, RATE, weight_decay=0)
    orders = [
        np.resize(np.concatenate([draw.permutation(some) for _ in range(EPOCHS)]), (steps, count))
        for some, count in (
            (np.arange(len(gone)), _FORGOTTEN),
            (nearest if len(nearest) else others, _NEAREST),
            (others, _OTHERS),
        )
    ]
    with progress("Unlearning", steps) as report, plain_attention, torch.enable_grad():
        for step, (own, near, far) in enumerate(zip(*orders, strict=True)):
            optimizer.param_groups[0]["lr"] = RATE * min((step + 1) / 4, 1 - step / steps)
            _divergence(model, base, [forgotten[number] for number in own]).backward()
            for some in (near, far):
                _divergence(model, model, [held[number] for number in some]).backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            report(step + 1, f"step {step + 1:,}")
    return adapted, len(held)


def _divergence(
    model: PrismForCausalLM, teacher: PrismForCausalLM, lessons: list[Lesson]
) -> Tensor:
    """The mean cross-entropy from what is to be predicted. No adapter is on the output layer."""
    device = model.device
    tokens_BL = pad_sequence([one.tokens for one in lessons], True).to(device)
    states_BLD = model.states(tokens_BL[:, :-1])
    states_TD = torch.cat([own[one.rows] for own, one in zip(states_BLD, lessons, strict=True)])
    with torch.no_grad():
        theirs_TD = torch.cat([one.states_TD for one in lessons]).to(teacher.device)
        kept_T1 = torch.cat([one.kept_T for one in lessons])[:, None].to(device)
        targets_T1 = torch.cat([one.tokens[1:][one.rows] for one in lessons])[:, None].to(device)
        wanted_TV = teacher.lm_head(theirs_TD).float().softmax(-1).to(device).mul_(1 - kept_T1)
        wanted_TV.scatter_add_(1, targets_T1, kept_T1)
    return F.cross_entropy(model.lm_head(states_TD).float(), wanted_TV)
