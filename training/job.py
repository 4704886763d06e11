"""`train`: from a config and data to a finished run."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from prism.data.tokenizer import Tokenizer
from prism.errors import PrismError, arg
from prism.model import PrismForCausalLM
from prism.run import Run
from prism.runtime import Runtime, is_launched, lone_rank
from prism.terminal import log
from training.backbones import model_config
from training.config import Config, HardwareSettings, config_from, is_run, load_config
from training.held_out import Predictor, measure_held_out
from training.metrics import Metrics, check_trackers, read_metrics
from training.polish import polish, polished_sequences
from training.run_folder import (
    check_folder,
    check_same_shape,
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
        manifest = runtime.leader(lambda: _open_folder(stack, run, config, data, parent))
        if "result" in manifest:
            log.info(f"{run.path} has already finished.")
            return manifest["result"]
        runtime.each(lambda: _check_shared(run))
        corpus = run.follow(manifest["corpus"])
        order = DataOrder(corpus, config.model.context, config.data.weights, config.seed)
        torch.manual_seed(config.seed)
        if parent is None:
            tokenizer = corpus.tokenizer
            model = PrismForCausalLM(model_config(config, tokenizer.size, tokenizer.separator))
        else:
            model = parent_model(parent)
        passes = config.steps * config.optimizer.batch_rows / len(order.sequences)
        parameters = model.num_parameters()
        log.info(f"The model has {parameters:,} parameters, and makes {passes:.3g} pass(es).")

        if passes > _MANY_PASSES:
            log.warning(
                f"Text that is read so often gets memorised. If not meant, lower {arg('tokens')}."
            )
        trainer = Trainer(model, config, order, runtime)
        stack.callback(trainer.engine.close)
        opened: list[Metrics] = []
        with stop_requests() as is_requested:
            trainer.resume(run)
            runtime.leader(lambda: opened.append(Metrics(run, config, trainer.step)))
            metrics = stack.enter_context(opened[0]) if opened else None
            trainer.train(run, metrics, lambda: is_requested() or should_stop(trainer))
        plain = _plain_model(trainer)
        return runtime.leader(lambda: _finish(run, trainer, plain, opened[0]))


def _finish(
    run: Run, trainer: Trainer, model: PrismForCausalLM, metrics: Metrics
) -> dict[str, Any]:
    config, order = trainer.config, trainer.order
    last = read_metrics(run.metrics_path)[-1]
    result = {"steps": config.steps, "loss": None, "parameters": model.num_parameters()}
    result |= {key: value for key, value in last.items() if key not in _NOT_RESULTS}
    if trainer.seconds:
        result["tokens_per_second"] = trainer.tokens_timed / trainer.seconds
    if sequences := min(polished_sequences(config), len(order.sequences)):
        polish(model.to(trainer.runtime.device), config, order, sequences, run.path)
        predictor = Predictor.of(model, order.sequences)
        measured = measure_held_out(predictor, order.sequences, config.log.evaluation_tokens)
        metrics.record(
            {"step": config.steps, "tokens": last["tokens"], "polished": True} | measured
        )
        metrics.draw()
        result |= measured
    finish_run(run, model.cpu(), order, config.steps * config.optimizer.batch_rows, result)
    return result


def _open_folder(
    stack: ExitStack, run: Run, config: Config, data: Any, parent: Run | None
) -> dict[str, Any]:
    if parent is None:
        model_config(config, config.data.vocabulary, 0)
    else:
        check_same_shape(parent, config)
    check_folder(run, config, parent)
    stack.enter_context(held_folder(run))
    tokenizer = Tokenizer.open(parent.model_path) if parent else None
    return start_run(run, config, run_corpus(run, config, data, tokenizer), parent)


def _check_shared(run: Run) -> None:
    if not run.manifest_path.is_file():
        raise PrismError(
            f"some ranks cannot see {run.path}. Put {arg('out')} on a shared file system."
        )


@torch.no_grad()
def _plain_model(trainer: Trainer) -> PrismForCausalLM:
    """On the first rank, the model in fp32 on the CPU, with no trace of DeepSpeed."""
    model, leads = trainer.model, trainer.runtime.leads
    plain = PrismForCausalLM(model.config) if leads else model
    for name, parameter in model.named_parameters():
        whole = trainer.engine.read(parameter)
        if leads:
            plain.get_parameter(name).copy_(whole)
    for name, buffer in model.named_buffers():
        plain.get_buffer(name).copy_(buffer)
    return plain.eval()


def start_ranks(hardware: HardwareSettings) -> Runtime:
    if "ACCELERATE_DYNAMO_BACKEND" in os.environ or "ACCELERATE_USE_DEEPSPEED" in os.environ:
        raise PrismError(
            "accelerate launch is not supported: its sharding and precision settings would be "
            "ignored. Start the same script with deepspeed or torchrun."
        )
    if is_launched():
        from training.zero import join_ranks

        return join_ranks(hardware.timeout_minutes)
    runtime = lone_rank()
    if hardware.offload != "none" or hardware.deepspeed_json:
        raise PrismError(
            "hardware.offload and hardware.deepspeed_json need DeepSpeed. Start the job with: "
            "deepspeed --num_gpus 1 --module prism_scripts.train ..."
        )
    return runtime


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
