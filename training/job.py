"""`train`: from a config and data to a finished run."""

import gc
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch

from prism.data.tokenizer import Tokenizer
from prism.errors import PrismError, arg
from prism.model import PrismConfig, PrismForCausalLM, model_from_weights
from prism.run import Run
from prism.runtime import Runtime, is_launched, refuse_unjoined_ranks
from prism.terminal import log
from training.backbones import model_config
from training.config import Config, HardwareSettings, config_from, is_run, load_config
from training.held_out import Predictor, measure_held_out
from training.metrics import Metrics, check_trackers, read_metrics
from training.planning import check_training_fits
from training.polish import polish, polished_sequences
from training.run_folder import (
    check_folder,
    check_same_shape,
    check_shared,
    finish_run,
    held_folder,
    parent_model,
    run_corpus,
    start_run,
)
from training.schedule import DataOrder
from training.settings import flattened
from training.trainer import Trainer

_MANY_PASSES = 20
_NOT_RESULTS = ("step", "learning_rate", "gradient_norm", "reseeded")


def train(
    config: Config | str | os.PathLike[str],
    data: Any,
    out: str | os.PathLike[str],
    *,
    changes: Mapping[str, Any] | None = None,
    parent: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Train a run at `out`, or resume it, and return its final measurements.

    `config` is a preset's name, a YAML file, the result of `load_config`, or a finished run to
    train further. `changes` maps dotted keys, like "tokens", to values. `data` is a prepared
    corpus, or anything that `prepare` takes. With a `parent` run, it starts from that one's model.
    """
    if isinstance(config, Config):
        config = config_from(flattened(config.model_dump()), changes) if changes else config
    else:
        parent = parent or (config if is_run(config) else None)
        config = load_config(config, changes)
    check_trackers(config)
    runtime = start_ranks(config.hardware)
    return train_on(runtime, config, data, Run(out), None if parent is None else Run(parent))


def train_on(
    runtime: Runtime,
    config: Config,
    data: Any,
    run: Run,
    parent: Run | None = None,
    should_stop: Callable[[Trainer], bool] = lambda trainer: False,
) -> dict[str, Any]:
    with ExitStack() as stack:
        manifest = runtime.leader(lambda: _open_folder(stack, run, config, data, parent, runtime))
        if "result" in manifest:
            log.info(f"{run.path} has already finished.")
            return manifest["result"]
        runtime.each(lambda: check_shared(run))
        corpus = run.follow(manifest["corpus"])
        order = DataOrder(corpus, config.model.context, config.data.weights, config.seed)
        opened: list[Metrics] = []

        def open_metrics(step: int) -> Metrics | None:
            runtime.leader(lambda: opened.append(stack.enter_context(Metrics(run, config, step))))
            return opened[0] if opened else None

        shape, weights, speed = _train(
            runtime, config, order, run, parent, open_metrics, should_stop
        )
        # The engine's hooks hold it in cycles, and polishing needs the memory that it took.
        gc.collect()
        torch.cuda.empty_cache()
        model = model_from_weights(shape, weights)
        del weights
        measured = _polish(runtime.at(config.hardware.precision), config, order, run, model)
        return runtime.leader(
            lambda: _finish(run, config, order, model, opened[0], speed, measured)
        )


def _train(
    runtime: Runtime,
    config: Config,
    order: DataOrder,
    run: Run,
    parent: Run | None,
    open_metrics: Callable[[int], Metrics | None],
    should_stop: Callable[[Trainer], bool],
) -> tuple[PrismConfig, dict[str, torch.Tensor], float | None]:
    """The trained model's config and weights, and the tokens a second. No engine outlives this."""
    torch.manual_seed(config.seed)
    if parent is None:
        tokenizer = order.sequences.corpus.tokenizer
        model = PrismForCausalLM(model_config(config, tokenizer.size, tokenizer.separator))
    else:
        model = parent_model(parent)
    passes = config.steps * config.optimizer.batch_rows / len(order.sequences)
    log.info(
        f"The model has {model.num_parameters():,} parameters, and makes {passes:.3g} pass(es)."
    )
    if passes > _MANY_PASSES:
        log.warning(
            f"Text that is read so often gets memorised. If not meant, lower {arg('tokens')}."
        )
    trainer = Trainer(model, config, order, runtime)
    with closing(trainer.engine):
        with stop_requests() as is_requested:
            trainer.resume(run)
            metrics = open_metrics(trainer.step)
            trainer.train(run, metrics, lambda: is_requested() or should_stop(trainer))
        speed = trainer.tokens_timed / trainer.seconds if trainer.seconds else None
        return model.config, trainer.weights(), speed


def _polish(
    runtime: Runtime, config: Config, order: DataOrder, run: Run, model: PrismForCausalLM
) -> dict[str, float] | None:
    """The held-out measurements afterwards, or None if this run is not polished."""
    if not (count := min(polished_sequences(config), len(order.sequences))):
        return None
    polish(model.to(runtime.device), config, order, count, run.path, runtime)
    predictor = Predictor.of(model, runtime)
    return measure_held_out(predictor, order.sequences, config.log.evaluation_tokens)


def _finish(
    run: Run,
    config: Config,
    order: DataOrder,
    model: PrismForCausalLM,
    metrics: Metrics,
    speed: float | None,
    polished: dict[str, float] | None,
) -> dict[str, Any]:
    last = read_metrics(run.metrics_path)[-1]
    result = {"steps": config.steps, "loss": None, "parameters": model.num_parameters()}
    result |= {key: value for key, value in last.items() if key not in _NOT_RESULTS}
    if speed:
        result["tokens_per_second"] = speed
    if polished is not None:
        metrics.record(
            {"step": config.steps, "tokens": last["tokens"], "polished": True} | polished
        )
        metrics.draw()
        result |= polished
    finish_run(run, model.cpu(), order, config.steps * config.optimizer.batch_rows, result)
    return result


def _open_folder(
    stack: ExitStack, run: Run, config: Config, data: Any, parent: Run | None, runtime: Runtime
) -> dict[str, Any]:
    if parent is None:
        model_config(config, config.data.vocabulary, 0)
    else:
        check_same_shape(parent, config)
    check_folder(run, config, parent)
    if not run.manifest_path.is_file():
        check_training_fits(config, parent, runtime)
    stack.enter_context(held_folder(run))
    tokenizer = Tokenizer.open(parent.model_path) if parent else None
    return start_run(run, config, run_corpus(run, config, data, tokenizer), parent)


def start_ranks(hardware: HardwareSettings) -> Runtime:
    if "ACCELERATE_DYNAMO_BACKEND" in os.environ or "ACCELERATE_USE_DEEPSPEED" in os.environ:
        raise PrismError(
            "accelerate launch cannot start training: its sharding and precision settings would "
            "be ignored. Start the same script with deepspeed or torchrun."
        )
    if is_launched():
        from training.zero import join_ranks

        return join_ranks(hardware.timeout_minutes)
    refuse_unjoined_ranks()
    if hardware.offload != "none" or hardware.deepspeed_json:
        raise PrismError(
            "hardware.offload and hardware.deepspeed_json need DeepSpeed. Start the job with: "
            "deepspeed --num_gpus 1 --module prism_scripts.train ..."
        )
    return Runtime.start("fp32", all_ranks=False)


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Turn SIGTERM and Ctrl-C into a question that the loop asks between steps."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield lambda: False
        return

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    before = {number: signal.signal(number, note) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
