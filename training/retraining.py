"""Training again, to test attribution: on a few sequences, or a whole run less some text."""

import copy
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from prism.compute.runtime import Runtime
from prism.data.sequences import PositionSet, Sequences
from prism.errors import JobFailed, PrismError, arg
from prism.inference.lm import load
from prism.model.modeling import PrismForCausalLM
from prism.run import Run
from training.bank.polish import polish
from training.config.schema import Config, OptimizerSettings, config_from
from training.config.settings import flattened, validate
from training.data.order import DataOrder
from training.job import polish_trained, starting_model
from training.loop.planning import check_training_fits
from training.loop.run_folder import data_order, parent_model
from training.loop.trainer import Trainer
from training.memory.prototypes import Text
from training.memory.writer import Writer

# A bank for a model that is trained from scratch on so little text.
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
    own rate; from scratch, 4 passes at three quarters. The loss is on the same part of a
    conversation as the run's was.
    """
    config = Config.model_validate(Run(run).finished_manifest()["config"])
    is_pretrained = config.model.architecture == "pretrained"
    if from_scratch and is_pretrained:
        raise PrismError("a converted run has no recipe for training from scratch. Fine-tune it.")
    if passes is not None and passes < 1:
        raise PrismError(f"{arg('passes')} is {passes}. Give 1 or more.")
    if learning_rate is None:
        share = 0.75 if from_scratch else 1 if is_pretrained else 0.25
        learning_rate = share * config.optimizer.learning_rate
    model = load(run, device="cpu").model.float()
    if from_scratch:
        with torch.random.fork_rng([]):
            torch.manual_seed(config.seed)
            model = PrismForCausalLM(model.config)
    return Retrainer(
        start=model.eval(),
        passes=passes or (4 if from_scratch else 2),
        settings=validate(OptimizerSettings, {"learning_rate": learning_rate}),
        from_scratch=from_scratch,
        loss=config.loss,
    )


@dataclass(kw_only=True)
class Retrainer:
    """Trains copies of `start` on the cross-entropy alone, with no weight decay or dropout.

    So the seed decides only the order of sequences.
    """

    start: PrismForCausalLM
    passes: int
    settings: OptimizerSettings
    from_scratch: bool = False
    loss: Literal["answers", "all"] = "answers"

    @torch.enable_grad()
    def __call__(
        self, sequences: Sequences, numbers: np.ndarray, seed: int, runtime: Runtime
    ) -> PrismForCausalLM:
        changes = {
            "epochs": self.passes,
            "loss": self.loss,
            "model.context": sequences.context,
            "optimizer.weight_decay": 0,
            "hardware.micro_batch_rows": self.settings.batch_rows,
            "hardware.precision": runtime.precision,
        }
        config = config_from(flattened({"optimizer": self.settings.model_dump()}), changes)
        model = copy.deepcopy(self.start).to(runtime.device)
        head = model.head
        model.head = None
        trainer = Trainer(model, config, DataOrder(sequences, seed, np.sort(numbers)), runtime)
        model.eval()
        try:
            trainer.train()
        except JobFailed:
            raise PrismError(f"retraining diverged. Lower {arg('learning_rate')}.") from None
        model.head = head
        if self.from_scratch and not model.config.residual:
            _fit_new_bank(model, sequences, numbers, runtime)
        return model

    def on_all(self, sequences: Sequences, runtime: Runtime) -> PrismForCausalLM:
        """A fine-tuned model keeps its bank. A new one has a bank fitted on the same sequences."""
        numbers = np.arange(len(sequences))
        model = self(sequences, numbers, 0, runtime)
        if self.from_scratch and model.config.residual:
            _fit_new_bank(model, sequences, numbers, runtime)
        return model


def _fit_new_bank(
    model: PrismForCausalLM, sequences: Sequences, numbers: np.ndarray, runtime: Runtime
) -> None:
    shape = model.config
    supported = sequences.token_count(numbers) // _TOKENS_PER_PROTOTYPE
    settings = {
        "head.prototypes": max(2 * shape.active, min(shape.prototypes, supported)),
        "head.active": shape.active,
        "head.residual": shape.residual,
        "polish.passes": _POLISHING_PASSES,
    }
    model.head = None
    scratch = Path(tempfile.gettempdir())
    polish(model, config_from(settings, {}), [(sequences, numbers)], scratch, runtime)


def replayer(
    run: str | os.PathLike[str], *, parent: str | os.PathLike[str] | None = None
) -> Callable[[PositionSet, Runtime], PrismForCausalLM]:
    """For `attribution.prove`: it repeats the run's training, with its start, order and settings.

    `parent` is where the run that it started from is now, if that has moved.
    """
    home = Run(run)
    manifest = home.finished_manifest()
    config = Config.model_validate(manifest["config"])
    order = data_order(home, manifest)
    if home.has_memory() and parent is None:
        return partial(_replay_memory, config, order, home)
    return partial(_replay, config, order, parent_of(home, parent))


def parent_of(run: Run, moved: str | os.PathLike[str] | None) -> Run | None:
    """The run from which this one's training can be repeated; None if it began from scratch."""
    manifest = run.finished_manifest()
    if manifest["converted_from"] is not None:
        raise PrismError(
            f"{run.path} was converted, so how it was trained is not known. Train it with prism "
            "train, or write the data without the sources by prism select and train on that. To "
            f"forget approximately, convert it with {arg('base')}."
        )
    if (stored := manifest["parent"]) is None and moved is not None:
        how = "holds its base model" if run.has_memory() else "was trained from scratch"
        raise PrismError(f"{run.path} {how}. Leave out {arg('parent')}.")
    start = stored and Run(moved or stored["path"])
    if start and not (
        start.manifest_path.is_file()
        and start.manifest().get("model_fingerprint") == stored["model_fingerprint"]
    ):
        raise PrismError(
            f"{start.path} is not the run that {run.path} started from. Give that with "
            f"{arg('parent')}."
        )
    return start


def _replay_memory(
    config: Config, order: DataOrder, run: Run, left_out: PositionSet, runtime: Runtime
) -> PrismForCausalLM:
    """The prototypes are drawn anew, so nothing is left of the text that is left out."""
    sequences = order.sequences
    numbers = np.sort(order.take(0, len(order)))
    kept = numbers[~left_out.touches(*sequences.bounds(numbers))]
    model = parent_model(run).requires_grad_(False).to(runtime.device)
    text = Text.of(DataOrder(sequences, config.seed, kept))
    writer = Writer.start(model, text, config, runtime.at(config.hardware.precision))
    for step in writer.steps():
        writer.take(step)
    writer.finish()
    return model


def _replay(
    config: Config, order: DataOrder, parent: Run | None, left_out: PositionSet, runtime: Runtime
) -> PrismForCausalLM:
    """On one device. Nothing is kept, and the bank is polished only if predictions need it."""
    check_training_fits(config, parent, runtime)
    model = starting_model(config, order, parent, runtime)
    Trainer(model, config, order, runtime, left_out).train()
    model.eval()
    if not config.head.residual:
        scratch = Path(tempfile.gettempdir())
        polish_trained(model, config, order, parent, scratch, runtime, left_out)
    return model
