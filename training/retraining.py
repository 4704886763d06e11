"""Training a copy of a model on a few sequences, as validation does many times over."""

import copy
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from prism.data.sequences import Sequences
from prism.errors import PrismError, arg
from prism.lm import load
from prism.model import PrismForCausalLM
from prism.readout import NO_TARGET
from prism.run import Run
from prism.runtime import Runtime
from training.config import Config, HeadSettings, OptimizerSettings, PolishSettings
from training.polish import polish
from training.schedule import learning_rate_scale, permute, scramble
from training.settings import validate

_TOKENS_PER_PROTOTYPE = 64
_POLISHING_PASSES = 8


def retrainer(
    run: str | os.PathLike[str],
    *,
    from_scratch: bool = False,
    passes: int | None = None,
    learning_rate: float | None = None,
) -> "Retrainer":
    """For `attribution.validate`: it fine-tunes the run's model, or trains a new one of its shape.

    By default it makes 2 passes at a quarter of the run's learning rate, or at a converted run's
    own rate; from scratch, 4 passes at three quarters.
    """
    config = Config.model_validate(Run(run).finished_manifest()["config"])
    model = load(run, device="cpu").model.float()
    is_pretrained = config.model.architecture == "pretrained"
    if from_scratch and is_pretrained:
        raise PrismError("a converted run has no recipe for training from scratch. Fine-tune it.")
    if from_scratch:
        with torch.random.fork_rng([]):
            torch.manual_seed(config.seed)
            model = PrismForCausalLM(model.config)
    if learning_rate is None:
        share = 0.75 if from_scratch else 1 if is_pretrained else 0.25
        learning_rate = share * config.optimizer.learning_rate
    if passes is not None and passes < 1:
        raise PrismError(f"{arg('passes')} is {passes}. Give 1 or more.")
    return Retrainer(
        start=model.eval(),
        passes=passes or (4 if from_scratch else 2),
        settings=validate(OptimizerSettings, {"learning_rate": learning_rate}),
        from_scratch=from_scratch,
    )


@dataclass(kw_only=True)
class Retrainer:
    """AdamW on the cross-entropy alone, from `start`.

    The seed decides only the order of sequences.
    """

    start: PrismForCausalLM
    passes: int
    settings: OptimizerSettings
    from_scratch: bool = False

    def on_all(self, sequences: Sequences, runtime: Runtime) -> PrismForCausalLM:
        """A fine-tuned model keeps its bank. A new one has a bank fitted on the same sequences."""
        numbers = np.arange(len(sequences))
        model = self(sequences, numbers, 0, runtime)
        if self.from_scratch and model.config.residual:
            self._fit_bank(model, sequences, numbers, runtime)
        return model

    def _fit_bank(
        self, model: PrismForCausalLM, sequences: Sequences, numbers: np.ndarray, runtime: Runtime
    ) -> None:
        shape, most = self.start.config, sequences.token_count(numbers) // _TOKENS_PER_PROTOTYPE
        size = max(2 * shape.active, min(shape.prototypes, most))
        head = HeadSettings(active=shape.active, prototypes=size, residual=shape.residual)
        config = Config(head=head, polish=PolishSettings(passes=_POLISHING_PASSES))
        model.head = None
        polish(model, config, [(sequences, numbers)], Path(tempfile.gettempdir()), runtime)

    @torch.enable_grad()
    def __call__(
        self, sequences: Sequences, numbers: np.ndarray, seed: int, runtime: Runtime
    ) -> PrismForCausalLM:
        model, settings = copy.deepcopy(self.start).to(runtime.device).eval(), self.settings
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
            batch = sequences.read(chosen)
            inputs, targets = (
                torch.from_numpy(array).to(model.device)
                for array in (batch.inputs, np.where(batch.counted, batch.targets, NO_TARGET))
            )
            with runtime.autocast():
                loss = model.lm_head(model.states(inputs).flatten(0, 1), targets.flatten())
            (loss / batch.counted.sum()).backward()
            if not torch.nn.utils.clip_grad_norm_(parameters, settings.clip or np.inf).isfinite():
                raise PrismError(f"retraining diverged. Lower {arg('learning_rate')}.")
            scale = learning_rate_scale(step, len(batches), settings)
            optimizer.param_groups[0]["lr"] = scale * settings.learning_rate
            optimizer.step()
            optimizer.zero_grad()
        if self.from_scratch and not model.config.residual:
            self._fit_bank(model, sequences, numbers, runtime)
        return model
