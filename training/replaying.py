"""Running a run's own training again, without some of its text."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from prism.data.sequences import PositionSet
from prism.errors import PrismError, arg
from prism.model import PrismForCausalLM
from prism.run import Run
from prism.runtime import Runtime
from prism.terminal import progress
from training.config import Config
from training.job import polish_trained, starting_model
from training.planning import check_training_fits
from training.run_folder import data_order
from training.schedule import DataOrder
from training.trainer import Trainer


def replayer(
    run: str | os.PathLike[str], *, parent: str | os.PathLike[str] | None = None
) -> "Replayer":
    """For `attribution.prove`: it repeats the run's training, with its start, order and settings.

    `parent` is where the run that it started from is now, if that has moved.
    """
    home = Run(run)
    manifest = home.finished_manifest()
    if manifest["converted_from"] is not None:
        raise PrismError(
            f"{run} was converted, so how it was trained is not known. Train it with prism train, "
            "or write the data without the sources by prism select and train on that."
        )
    if (stored := manifest["parent"]) is None and parent is not None:
        raise PrismError(f"{run} was trained from scratch. Leave out {arg('parent')}.")
    start = stored and Run(parent or stored["path"])
    if start and not (
        start.manifest_path.is_file()
        and start.manifest().get("model_fingerprint") == stored["model_fingerprint"]
    ):
        raise PrismError(
            f"{start.path} is not the run that {run} started from. Give that with {arg('parent')}."
        )
    return Replayer(Config.model_validate(manifest["config"]), data_order(home, manifest), start)


@dataclass(frozen=True)
class Replayer:
    """On one device. Nothing is kept, and the bank is polished only if predictions need it."""

    config: Config
    order: DataOrder
    parent: Run | None

    def __call__(self, left_out: PositionSet, runtime: Runtime) -> PrismForCausalLM:
        check_training_fits(self.config, self.parent, runtime)
        model = starting_model(self.config, self.order, self.parent, runtime)
        trainer = Trainer(model, self.config, self.order, runtime, left_out)
        with progress("Retraining", trainer.steps) as report:
            while trainer.step < trainer.steps:
                loss = trainer.take_step()["train_loss"]
                report(trainer.step, f"loss {loss:.3f}")
        model.eval()
        if not self.config.head.residual:
            scratch, working = (
                Path(tempfile.gettempdir()),
                runtime.at(self.config.hardware.precision),
            )
            polish_trained(model, self.config, self.order, self.parent, scratch, working, left_out)
        return model
