"""Forward, backward and AdamW in one process. zero.py does the same under DeepSpeed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from prism.compute.runtime import Runtime, uses_bf16
from prism.head.losses import LossWeights, StepStatistics
from prism.model.modeling import PrismForCausalLM
from prism.model.readout import NO_TARGET

# The speed benchmark runs this module where only torch and transformers are installed.
if TYPE_CHECKING:
    from training.config.schema import Config

# A model with no head has only the first.
TERMS = ("train_loss", "train_r1", "train_r2", "train_residual")
MOMENTS = ("exp_avg", "exp_avg_sq")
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
        seen_TD = states_BLD[:, columns].flatten(0, 1)
        counted_T = targets_BL[:, columns].flatten() != NO_TARGET
        r1, r2, residual, diversity = self.model.head(
            seen_TD, counted_T, statistics, weights.diversity > 0
        )
        loss = cross_entropy - weights.r1 * r1 - weights.r2 * r2 + weights.residual * residual
        terms = torch.stack([cross_entropy, r1, r2, residual]).detach()
        return loss + weights.diversity * diversity, terms


def tune_for_training(model: PrismForCausalLM, config: "Config", device: torch.device) -> None:
    if config.hardware.activation_checkpointing:
        # transformers is renaming this method.
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    is_short = config.model.context <= _LONGEST_FOR_PLAIN_ATTENTION
    if device.type == "cpu" and is_short and uses_bf16(config.hardware.precision, device):
        model.backbone.set_attn_implementation("eager")
    if config.hardware.compile:
        # Block by block: one compilation serves every layer, and ZeRO's hooks stay outside it.
        for module in model.backbone.modules():
            if type(module).__name__ in model.backbone._no_split_modules:
                module.forward = torch.compile(module.forward)


def make_optimizer(objective: Objective, config: "Config") -> torch.optim.AdamW:
    """Weight decay acts on matrices alone: not on norms, biases or the bank."""
    settings = config.optimizer
    head = objective.model.head
    bank = list(head.parameters()) if head else []
    rest = [p for p in objective.parameters() if p.requires_grad and id(p) not in map(id, bank)]
    kinds = (
        ([p for p in rest if p.dim() >= 2], settings.learning_rate, settings.weight_decay),
        ([p for p in rest if p.dim() < 2], settings.learning_rate, 0.0),
        (bank, settings.bank_learning_rate, 0.0),
    )
    groups = [
        {"params": parameters, "peak_lr": rate, "weight_decay": decay}
        for parameters, rate, decay in kinds
        if parameters
    ]
    betas = (settings.beta1, settings.beta2)
    return torch.optim.AdamW(groups, lr=0.0, betas=betas, eps=settings.epsilon, fused=True)


class Engine:
    """Parameters and their moments are read and written whole, in fp32, however they are held."""

    def __init__(self, objective: Objective, config: "Config", runtime: Runtime) -> None:
        self.objective = objective.to(runtime.device)
        self.runtime = runtime
        self.optimizer = make_optimizer(objective, config)
        self.gradient_norm = 0.0
        self._clip = config.optimizer.clip or torch.inf
        self._autocast = runtime.at(config.hardware.precision).autocast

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
