"""A run's measurements: to metrics.jsonl, to a picture, and to trackers."""

import json
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from prism.compute.ranks import Ranks
from prism.errors import PrismError
from prism.run import Run
from prism.storage.files import replacing
from prism.terminal import log
from training.config.schema import Config
from training.config.settings import flattened

# The first two panels begin with the same three series, which so get the same colours.
_PANELS = {
    "Loss (nats a token)": {
        "prototype_loss": "held out, no residual",
        "random_bank_loss": "random bank",
        "baseline_loss": "mean state alone",
        "loss": "held out",
        "train_loss": "training",
    },
    "Top-1 agreement without the residual": {
        "top1_agreement": "prototypes",
        "random_bank_top1_agreement": "random bank",
        "baseline_top1_agreement": "mean state alone",
        "content_agreement": "prototypes, on content",
        "random_bank_content_agreement": "random bank, on content",
    },
    "Head terms": {"train_r1": "R1", "train_r2": "R2", "train_residual": "residual"},
    "Gradient norm": {"gradient_norm": "before clipping"},
    "Learning rate": {"learning_rate": "backbone"},
    "Prototypes": {"dead_prototypes": "dead", "reseeded": "re-seeded"},
}
# Drawing takes about a second, for which every rank waits.
_SECONDS_BETWEEN_PICTURES = 30


def check_trackers(config: Config) -> None:
    for name in config.log.trackers:
        if find_spec(name) is None:
            raise PrismError(
                f"log.trackers names {name}, which is missing. Run: pip install {name}"
            )


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """A kill can leave half a line at the end."""
    lines = path.read_text().splitlines(keepends=True) if path.is_file() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


class Metrics:
    """Every rank records, and the first one writes. Only that one may `draw`.

    Lines from after the checkpoint being resumed are dropped.
    """

    def __init__(self, run: Run, config: Config, resumed_step: int, ranks: Ranks) -> None:
        self._path = run.metrics_path
        self._ranks = ranks
        self._trackers: list[Any] = []
        self._drawn_at = time.monotonic()
        self._ranks.leader(lambda: self._open(run, config, resumed_step))

    def _open(self, run: Run, config: Config, resumed_step: int) -> None:
        lines = read_metrics(self._path)
        kept = [line for line in lines if line["step"] <= resumed_step and "polished" not in line]
        with replacing(self._path) as partial:
            partial.write_text("".join(json.dumps(line) + "\n" for line in kept))
        self._trackers = [_start_tracker(name, run, config) for name in config.log.trackers]

    def record(self, line: dict[str, Any]) -> None:
        self._ranks.leader(lambda: self._write(line))

    def _write(self, line: dict[str, Any]) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(line) + "\n")
        for tracker in self._trackers:
            tracker.log({key: line[key] for key in line.keys() - {"step"}}, step=line["step"])
        if "evaluated_tokens" in line:
            moment = "Polished" if "polished" in line else f"Step {line['step']:,}"
            log.info(f"{moment}: {_measured_text(line)}")
            if "polished" in line and _is_like_chance(line):
                log.warning(
                    "The bank is no more faithful than a random one, so do not rely on what its "
                    "prototypes say. Train or convert on more text, or raise polish.passes."
                )
            if time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_PICTURES:
                self.draw()

    def draw(self) -> None:
        from matplotlib.figure import Figure

        lines = read_metrics(self._path)
        logged = {key for line in lines for key in line}
        panels = {title: series for title, series in _PANELS.items() if logged & series.keys()}
        if not panels:
            return
        height = -(-len(panels) // 3)
        figure = Figure(figsize=(13, 3.6 * height))
        figure.subplots_adjust(0.05, 0.15 / height, 0.99, 1 - 0.1 / height, hspace=0.35)
        for number, (title, series) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(height, 3, number, title=title, xlabel="million tokens")
            for colour, (key, label) in enumerate(series.items()):
                if points := [(line["tokens"] / 1e6, line[key]) for line in lines if key in line]:
                    axes.plot(*zip(*points, strict=True), f"C{colour}.-", label=label)
            axes.set_xlim(left=0)
            axes.grid(alpha=0.3)
            axes.legend(fontsize="small")
        with replacing(self._path.with_name("curves.png")) as partial:
            figure.savefig(partial, format="png", dpi=100)
        self._drawn_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for tracker in self._trackers:
            tracker.finish()


def _is_like_chance(measured: dict[str, float]) -> bool:
    """Whether drawn states serve as well. A bank that is the prediction is judged by its loss."""
    name = "loss" if "whole_state_loss" in measured else "kl"
    return measured.get(f"prototype_{name}", -1) >= measured.get(f"random_bank_{name}", 0)


def _measured_text(measured: dict[str, float]) -> str:
    """A model with no residual has the loss of its prototypes, so that is not said twice."""
    phrases = {
        "loss": "held-out loss {:.3f}",
        "training_text_loss": "loss on training text {:.3f}",
        "prototype_loss": "; without the residual {:.3f}",
        "whole_state_loss": " with no residual; from the whole state {:.3f}",
        "top1_agreement": ", top-1 agreement {:.2f}",
        "content_agreement": " ({:.2f} on content)",
    }
    if "whole_state_loss" in measured:
        del phrases["prototype_loss"]
    return "".join(text.format(measured[key]) for key, text in phrases.items() if key in measured)


def _start_tracker(name: str, run: Run, config: Config) -> Any:
    from accelerate import PartialState, tracking

    # Trackers log through this state, which adopts the ranks that have already joined.
    PartialState()
    if name == "tensorboard":
        tracker = tracking.TensorBoardTracker("tensorboard", run.path)
    else:
        identity = {"id": run.manifest()["id"], "name": run.path.resolve().name, "resume": "allow"}
        settings = flattened(config.model_dump())
        tracker = tracking.WandBTracker("prism", dir=str(run.path), config=settings, **identity)
    tracker.start()
    return tracker
