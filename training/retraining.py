"""Training a copy of a model on a few rows, as validation does many times over."""

import copy
from dataclasses import dataclass

import numpy as np
import torch

from prism.errors import PrismError
from prism.model import PrismForCausalLM
from prism.output_layer import NO_TARGET
from prism.rows import Rows
from training.config import OptimizerSettings
from training.schedule import learning_rate_scale, permute, scramble


@dataclass(frozen=True, kw_only=True)
class Retrainer:
    """AdamW on the cross-entropy alone, from `start`. The bank stays as it is.

    The seed decides the order of the rows, and nothing else.
    """

    start: PrismForCausalLM
    passes: int
    settings: OptimizerSettings

    @torch.enable_grad()
    def __call__(self, rows: Rows, numbers: np.ndarray, seed: int) -> PrismForCausalLM:
        model, settings = copy.deepcopy(self.start).eval(), self.settings
        parameters = [p for name, p in model.named_parameters() if not name.startswith("head.")]
        optimizer = torch.optim.AdamW(
            parameters,
            betas=(settings.beta1, settings.beta2),
            eps=settings.epsilon,
            weight_decay=0,
            fused=True,
        )
        passes, places = np.divmod(np.arange(self.passes * len(numbers)), len(numbers))
        order = numbers[permute(places, len(numbers), scramble(passes, seed))]
        batches = np.array_split(order, -(-len(order) // settings.batch_rows))
        for step, chosen in enumerate(batches, 1):
            batch = rows.read(chosen)
            inputs, targets = (
                torch.from_numpy(array).to(model.device)
                for array in (batch.inputs, np.where(batch.counted, batch.targets, NO_TARGET))
            )
            loss = model.lm_head(model.states(inputs).flatten(0, 1), targets.flatten())
            (loss / batch.counted.sum()).backward()
            if not torch.nn.utils.clip_grad_norm_(parameters, settings.clip or np.inf).isfinite():
                raise PrismError("retraining diverged. Lower --learning-rate.")
            scale = learning_rate_scale(step, len(batches), settings)
            optimizer.param_groups[0]["lr"] = scale * settings.learning_rate
            optimizer.step()
            optimizer.zero_grad()
        return model
