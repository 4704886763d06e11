"""Unlearning in the weights, for a model that was fine-tuned elsewhere. It is approximate.

On the forgotten records, the model is taught to predict as its base and the kept records' habits
do, except for tokens that it copies from the prompt. On kept records, the nearest above all, it is
held to its own predictions. Only a LoRA adapter learns, which is then merged.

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
    """A sequence's `rows`, and its teacher's states there: the base's, or the model's before."""

    tokens: Tensor
    rows: Tensor
    states_TD: Tensor

    def wanted(self, teacher: PrismForCausalLM) -> Tensor:
        """What to predict. No adapter is on the output layer."""
        return teacher.lm_head(self.states_TD.to(teacher.device)).float().softmax(-1)


@dataclass(frozen=True)
class Forgotten(Lesson):
    """The base does not know the records' form, so the kept records' habits are mixed in."""

    habits: Habits
    windows_TW: np.ndarray
    is_copied_T: Tensor

    def wanted(self, teacher: PrismForCausalLM) -> Tensor:
        base_TV = super().wanted(teacher).cpu()
        own = torch.arange(len(self.rows)), self.tokens[1:][self.rows]
        habit_TV = torch.from_numpy(self.habits.choices(self.windows_TW, base_TV.shape[1]))
        # Habits count as far as they explain the record's token as well as the base does.
        habit_TV *= (habit_TV[own] / base_TV[own]).nan_to_num().clamp(max=1)[:, None]
        wanted_TV = habit_TV + (1 - habit_TV.sum(1, keepdim=True)) * base_TV
        # Of equal choices, the one that the model has learned would stay a little ahead, and be
        # said.
        wanted_TV[own] -= habit_TV[own] - habit_TV[own] ** 2
        wanted_TV[self.is_copied_T] = F.one_hot(own[1][self.is_copied_T], base_TV.shape[1]).float()
        return F.normalize(wanted_TV, p=1)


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
        tokens, at = torch.from_numpy(text.tokens), torch.from_numpy(rows)
        teacher = base if is_forgotten else model
        states_TD = teacher.states(tokens[None, :-1].to(teacher.device))[0].cpu()[at]
        if not is_forgotten:
            return Lesson(tokens, at, states_TD)
        is_asked = np.isin(text.tokens[1:][rows], text.tokens[1:][~text.in_answers])
        is_copied_T = torch.from_numpy(is_asked & text.in_answers[rows])
        windows_TW = windows_at(corpus, text.positions[rows])
        return Forgotten(tokens, at, states_TD, habits, windows_TW, is_copied_T)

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
    """The mean cross-entropy from what is to be predicted."""
    device = model.device
    tokens_BL = pad_sequence([one.tokens for one in lessons], True).to(device)
    states_BLD = model.states(tokens_BL[:, :-1])
    states_TD = torch.cat([own[one.rows] for own, one in zip(states_BLD, lessons, strict=True)])
    with torch.no_grad():
        wanted_TV = torch.cat([one.wanted(teacher).to(device) for one in lessons])
    return F.cross_entropy(model.lm_head(states_TD).float(), wanted_TV)
