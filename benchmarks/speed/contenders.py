"""Four ways to take a training step on the same backbone and sequences.

Presets are read here without the project's config classes, which need pydantic.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import yaml
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from prism.head import reference
from prism.head.losses import LossWeights, StepStatistics, Strided
from prism.model import PrismForCausalLM
from prism.runtime import Runtime, uses_bf16
from training.backbones import model_config
from training.engine import Engine, Objective, tune_for_training

_WEIGHTS = LossWeights(r1=0.1, r2=0.15, residual=0.15)
# Small, so that many steps on the same random sequences leave the weights ordinary.
_RATE_SCALE = 1e-2
_FOLDER = Path(__file__).parents[2] / "configs"
_GPT2_VOCABULARY = 50257
_UNREAD = ("dead_after_tokens",)
# What a step reads and a preset may leave out. A test holds these to the real defaults.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "model": {"dropout": 0.0, "dense": False},
    "head": {"form": "margin", "stride": 4},
    "optimizer": {
        "bank_learning_rate": 3e-2,
        "weight_decay": 0.1,
        "beta1": 0.9,
        "beta2": 0.95,
        "epsilon": 1e-8,
        "clip": 1.0,
    },
    "hardware": {
        "micro_batch_rows": 16,
        "precision": "auto",
        "activation_checkpointing": False,
        "compile": False,
    },
}


def read_preset(name: str) -> Any:
    """With the attributes of a `Config` that a step reads, and the `vocabulary`."""
    stored = yaml.safe_load((_FOLDER / f"{name}.yaml").read_text())
    sections = {
        key: SimpleNamespace(
            **defaults | {k: _number(v) for k, v in stored[key].items() if k not in _UNREAD}
        )
        for key, defaults in _DEFAULTS.items()
    }
    return SimpleNamespace(
        vocabulary=stored["data"].get("vocabulary", _GPT2_VOCABULARY), **sections
    )


def changed(preset: Any, vocabulary: int | None = None, **sections: dict[str, Any]) -> Any:
    other = copy.deepcopy(preset)
    other.vocabulary = vocabulary or preset.vocabulary
    for name, values in sections.items():
        vars(getattr(other, name)).update(values)
    return other


def _number(value: Any) -> Any:
    """To YAML 1.1, 4e-3 is text."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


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
    model = PrismForCausalLM(model_config(preset, preset.vocabulary, 0))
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
    config = model_config(preset, preset.vocabulary, 0).text_config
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
