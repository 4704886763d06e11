"""Forward, backward and AdamW in one process. distributed/zero.py does the same under DeepSpeed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from prism.head.losses import TERMS, Objective, StepStatistics
from prism.model import PrismForCausalLM
from prism.runtime import Runtime, has_fast_bf16

# The speed benchmark runs this module where only torch and transformers are installed.
if TYPE_CHECKING:
    from training.config import Config

MOMENTS = ("exp_avg", "exp_avg_sq")
_LONGEST_FOR_PLAIN_ATTENTION = 256


def uses_bf16(config: "Config", device: torch.device) -> bool:
    precision = config.hardware.precision
    return precision == "bf16" or (precision == "auto" and has_fast_bf16(device))


def suit_attention_to_bf16(model: PrismForCausalLM, device: torch.device, context: int) -> None:
    """On a CPU and short rows, the fused kernel's backward pass is several times the slower."""
    if device.type == "cpu" and context <= _LONGEST_FOR_PLAIN_ATTENTION:
        model.backbone.set_attn_implementation("eager")


def tune_for_training(model: PrismForCausalLM, config: "Config", device: torch.device) -> None:
    if config.hardware.activation_checkpointing:
        # transformers is renaming this method.
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    if uses_bf16(config, device):
        suit_attention_to_bf16(model, device, config.model.context)
    if config.hardware.compile:
        # Block by block: one compilation serves every layer, and ZeRO's hooks stay outside it.
        for module in model.backbone.modules():
            if type(module).__name__ in model.backbone._no_split_modules:
                module.forward = torch.compile(module.forward)


def make_optimizer(objective: Objective, config: "Config") -> torch.optim.AdamW:
    """Weight decay acts on matrices alone: not on norms, biases or the bank."""
    settings = config.optimizer
    head = [] if objective.model.head is None else list(objective.model.head.parameters())
    rest = [p for p in objective.parameters() if all(p is not other for other in head)]
    groups: list[dict[str, Any]] = [
        {"params": parameters, "peak_lr": rate, "weight_decay": decay}
        for parameters, rate, decay in (
            ([p for p in rest if p.dim() >= 2], settings.learning_rate, settings.weight_decay),
            ([p for p in rest if p.dim() < 2], settings.learning_rate, 0.0),
            (head, settings.bank_learning_rate, 0.0),
        )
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
        self._bf16 = uses_bf16(config, runtime.device)

    def step(
        self, inputs: Sequence[Tensor], targets: Sequence[Tensor], statistics: StepStatistics
    ) -> Tensor:
        """Learn from this rank's micro-batches, and return the whole batch's `TERMS`."""
        terms = torch.zeros(len(TERMS), device=self.runtime.device)
        for number, batch in enumerate(zip(inputs, targets, strict=True), 1):
            loss, part = self.forward(*batch, statistics)
            self.learn(loss, is_last=number == len(inputs))
            terms += part
        return self.runtime.sum(terms)

    def forward(self, *batch: Tensor | StepStatistics) -> tuple[Tensor, ...]:
        with torch.autocast(self.runtime.device.type, torch.bfloat16, enabled=self._bf16):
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
