"""Four ways to take a training step on the same backbone and sequences."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from prism.compute.runtime import Runtime, uses_bf16
from prism.head import reference
from prism.head.losses import LossWeights, StepStatistics, Strided
from prism.model.modeling import PrismForCausalLM
from training.config.schema import Config, load_config
from training.finetune.backbones import model_config
from training.loop.engine import Engine, Objective, tune_for_training

_WEIGHTS = LossWeights(r1=0.1, r2=0.15, residual=0.15)
# Small, so that many steps on the same random sequences leave the weights ordinary.
_RATE_SCALE = 1e-2
_GPT2_VOCABULARY = 50257


def read_preset(name: str) -> Config:
    """A preset that names a tokenizer names GPT-2's, whose size is all that a step needs."""
    config = load_config(name)
    return changed(config, _GPT2_VOCABULARY) if config.data.tokenizer else config


def changed(preset: Config, vocabulary: int | None = None, **sections: dict[str, Any]) -> Config:
    """Unchecked, since parts of a model are timed in shapes that nobody would train."""
    sections["data"] = {"vocabulary": vocabulary or preset.data.vocabulary}
    parts = {name: getattr(preset, name).model_copy(update=new) for name, new in sections.items()}
    return preset.model_copy(update=parts)


@dataclass(frozen=True)
class Contender:
    """`step` takes one optimizer step on sequences of tokens, and returns the loss."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    step: Callable[[Tensor], float]

    def tensors(self) -> list[Tensor]:
        """All that it holds between steps."""
        moments = [value for state in self.optimizer.state.values() for value in state.values()]
        return [*self.model.parameters(), *self.model.buffers(), *moments]


class _ReferenceObjective(Objective):
    """The tuned backbone and cross-entropy, so that only the head differs."""

    def forward(
        self, inputs_BL: Tensor, targets_BL: Tensor, statistics: StepStatistics | None = None
    ) -> tuple[Tensor, ...]:
        model, head = self.model, self.model.head
        assert head is not None and statistics is not None
        states_TD = model.states(inputs_BL).flatten(0, 1)
        cross_entropy = model.lm_head(states_TD, targets_BL.flatten()) / statistics.tokens
        seen_TD = states_TD.unflatten(0, inputs_BL.shape)[:, statistics.seen.columns].flatten(0, 1)
        _, head_loss = reference.head(
            z=seen_TD, P=head.prototypes, mu=head.mean, k=head.active, weights=self.weights
        )
        return cross_entropy + head_loss, cross_entropy.detach().expand(4)


def _ours(preset: Any, device: torch.device, kind: type[Objective] = Objective) -> Contender:
    """The step that `prism train` takes in one process."""
    torch.manual_seed(0)
    model = PrismForCausalLM(model_config(preset, preset.data.vocabulary, 0))
    runtime = Runtime(device)
    tune_for_training(model, preset, device)
    engine = Engine(kind(model, _WEIGHTS).train(), preset, runtime)
    steps = count(1)
    engine.scale_learning_rate(_RATE_SCALE)

    def step(tokens_BL: Tensor) -> float:
        inputs, targets = tokens_BL[:, :-1], tokens_BL[:, 1:]
        seen = Strided.at(next(steps), preset.head.stride, np.full(len(inputs), inputs.shape[1]))
        statistics = StepStatistics(inputs.numel(), 1, runtime, seen)
        terms = engine.step([inputs], [targets], statistics)
        if model.head is not None and kind is Objective:
            model.head.close_step(statistics)
        return terms.tolist()[0]

    return Contender(model, engine.optimizer, step)


def _stock(preset: Any, device: torch.device) -> Contender:
    """As transformers' Trainer does by default: fused AdamW, fused attention and clipping."""
    torch.manual_seed(0)
    config = model_config(preset, preset.data.vocabulary, 0).text_config
    if config.model_type == "gpt2":
        config.activation_function = type(config)().activation_function
    model = AutoModelForCausalLM.from_config(config).to(device).train()
    rate = _RATE_SCALE * preset.optimizer.learning_rate
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    is_bf16 = uses_bf16(preset.hardware.precision, device)

    def step(tokens_BL: Tensor) -> float:
        inputs = tokens_BL[:, :-1]
        with torch.autocast(device.type, torch.bfloat16, enabled=is_bf16):
            loss = model(input_ids=inputs, labels=inputs, use_cache=False).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), preset.optimizer.clip)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return Contender(model, optimizer, step)


CONTENDERS: dict[str, Callable[[Any, torch.device], Contender]] = {
    "prism": _ours,
    "reference": lambda preset, device: _ours(preset, device, _ReferenceObjective),
    "dense": lambda preset, device: _ours(changed(preset, model={"dense": True}), device),
    "stock": _stock,
}
