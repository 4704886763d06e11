"""Forward, backward and the update in one process. zero.py does the same under DeepSpeed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prism.compute.runtime import Runtime, uses_bf16
from prism.head.losses import LossWeights, StepStatistics
from prism.model.modeling import PrismForCausalLM
from prism.model.readout import NO_TARGET
from training.config.schema import Config
from training.loop.optimizer import Optimizer

# A model with no head has only the first.
TERMS = ("train_loss", "train_r1", "train_r2", "train_residual")
# Up to here, on a CPU in bf16, the fused kernel's backward pass is several times the slower.
_LONGEST_FOR_PLAIN_ATTENTION = 256


class Objective(nn.Module):
    """Wraps a model for training. Its parts are called as modules, which ZeRO-3 relies on."""

    def __init__(self, model: PrismForCausalLM, weights: LossWeights) -> None:
        super().__init__()
        self.model = model
        self.weights = weights

    def forward(
        self, inputs_BL: Tensor, targets_BL: Tensor, statistics: StepStatistics | None = None
    ) -> tuple[Tensor, ...]:
        """This micro-batch's part of the loss and of `TERMS`; without statistics, its states."""
        states_BLD = self.model.states(inputs_BL)
        states_TD = states_BLD.flatten(0, 1)
        if statistics is None:
            return (states_TD,)
        targets_T = targets_BL.flatten()
        if statistics.has_prompts:
            states_TD, targets_T = states_TD[targets_T >= 0], targets_T[targets_T >= 0]
        cross_entropy = self.model.lm_head(states_TD, targets_T) / statistics.tokens
        if self.model.head is None:
            return cross_entropy, cross_entropy.detach()[None]
        weights = self.weights
        columns = statistics.seen.columns
        # A copy, or the compiled head would be compiled again for each offset into the states.
        seen_TD = states_BLD[:, columns].flatten(0, 1).contiguous()
        counted_T = targets_BL[:, columns].flatten() != NO_TARGET
        r1, r2, residual, diversity = self.model.head(
            seen_TD, counted_T, statistics, weights.diversity > 0
        )
        loss = cross_entropy - weights.r1 * r1 - weights.r2 * r2 + weights.residual * residual
        terms = torch.stack([cross_entropy, r1, r2, residual]).detach()
        return loss + weights.diversity * diversity, terms


def tune_for_training(model: PrismForCausalLM, config: Config, device: torch.device) -> None:
    if config.hardware.activation_checkpointing:
        # transformers is renaming this method.
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    is_short = config.model.context <= _LONGEST_FOR_PLAIN_ATTENTION
    if device.type == "cpu" and is_short and uses_bf16(config.hardware.precision, device):
        model.backbone.set_attn_implementation("eager")
    if config.hardware.compile is True:
        compile_step(model)


def compile_step(model: PrismForCausalLM, **options: Any) -> None:
    """Part by part: one compilation serves every block, and ZeRO's hooks stay outside them all."""
    kinds = model.backbone._no_split_modules
    blocks = [module for module in model.backbone.modules() if type(module).__name__ in kinds]
    for module in (*blocks, model.lm_head):
        module.forward = torch.compile(module.forward, **options)  # type: ignore[method-assign]
    if model.head is not None:
        model.head.tally = torch.compile(model.head.tally, **options)  # type: ignore[method-assign]


class Engine:
    """Parameters and their moments are read and written whole, in fp32, however they are held."""

    def __init__(self, objective: Objective, config: Config, runtime: Runtime) -> None:
        self.objective = objective.to(runtime.device)
        self.runtime = runtime
        working = runtime.at(config.hardware.precision)
        self.optimizer = Optimizer(objective.model, config.optimizer, working)
        self.gradient_norm = 0.0
        self._clip = config.optimizer.clip or torch.inf
        self._autocast = working.autocast

    def step(
        self, inputs: Sequence[Tensor], targets: Sequence[Tensor], statistics: StepStatistics
    ) -> Tensor:
        """Learn from this rank's micro-batches, and return the whole batch's `TERMS`."""
        terms = torch.zeros((), device=self.runtime.device)
        for number, batch in enumerate(zip(inputs, targets, strict=True), 1):
            loss, part = self.forward(*batch, statistics)
            self.learn(loss, is_last=number == len(inputs))
            terms = terms + part
        return self.runtime.sum(terms)

    def forward(self, *batch: Tensor | StepStatistics) -> tuple[Tensor, ...]:
        with self._autocast():
            return self.objective(*batch)

    def learn(self, loss: Tensor, is_last: bool) -> None:
        """`loss` is this micro-batch's part of the batch's. The last one takes the step."""
        loss.backward()
        if is_last:
            norm = nn.utils.clip_grad_norm_(self.objective.parameters(), self._clip)
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.gradient_norm = float(norm)

    def states(self, inputs_BL: Tensor) -> Tensor:
        self.objective.eval()
        try:
            return self.forward(inputs_BL, inputs_BL)[0]
        finally:
            self.objective.train()

    def scale_learning_rate(self, scale: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * scale

    def read(self, parameter: Tensor, moment: str | None = None) -> Tensor:
        return self.optimizer.state[parameter][moment] if moment else parameter.detach()

    def write(self, parameter: Tensor, value: Tensor, moment: str | None = None) -> None:
        self.read(parameter, moment).copy_(value)

    def set_steps_taken(self, steps: int) -> None:
        for state in self.optimizer.state.values():
            if "step" in state:
                state["step"].fill_(steps)

    def close(self) -> None:
        """Nothing is held beyond this object."""
