"""`train`: from a config and data to a finished run."""

import gc
import math
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prism.compute.runtime import Runtime, uses_bf16
from prism.data.sequences import PositionSet, Sequences
from prism.data.tokenizer import Tokenizer
from prism.errors import Interrupted, JobFailed, PrismError, arg
from prism.model.modeling import PrismForCausalLM, model_from_weights
from prism.run import Run
from prism.terminal import log
from training.bank.held_out import Predictor, measure
from training.bank.polish import polish, polished_sequences
from training.bank.state_cache import Texts
from training.checkpoints import diverged
from training.config.recipes import Request, outgrows_bank
from training.config.schema import Config, MemorySettings
from training.data.order import DataOrder, warn_of_cuts
from training.finetune.adapters import add_adapter, merged, save_adapter
from training.finetune.backbones import model_config
from training.loop.checkpoint import save_checkpoint
from training.loop.metrics import Metrics, check_trackers, read_metrics
from training.loop.planning import check_training_fits
from training.loop.process import start_ranks, stop_requests
from training.loop.run_folder import (
    check_folder,
    check_same_shape,
    data_order,
    finish_run,
    open_run,
    parent_model,
    run_corpus,
    start_run,
)
from training.loop.trainer import Trainer
from training.memory.job import train_memory

# Twice the most epochs that a recipe chooses. More is probably a slip in `tokens`.
_MANY_PASSES = 20
_NOT_RESULTS = ("step", "learning_rate", "gradient_norm", "reseeded")


def train(
    config: Config | str | os.PathLike[str],
    data: Any,
    out: str | os.PathLike[str],
    *,
    changes: Mapping[str, Any] | None = None,
    parent: str | os.PathLike[str] | None = None,
    memory: bool = False,
) -> dict[str, Any]:
    """Train a run at `out`, or resume it, and return its final measurements.

    `config` is a preset's name, a YAML file, the result of `load_config`, or a finished run to
    train further. `changes` maps dotted keys, like "epochs" or "lora.rank", to values. `data` is
    a prepared corpus, or anything that `prepare` takes. With a `parent` run, it starts from that
    one's model.

    With `memory`, `config` is any transformers model or run. Its weights stay frozen, and the data
    is written to a memory, with a ledger. A run that has one gains the records.
    """
    if memory:
        if parent is not None:
            raise PrismError(
                f"a memory starts from the model that is named. Leave out {arg('parent')}."
            )
        return train_memory(config, data, out, changes or {})
    request = Request.of(config, changes, parent)
    check_trackers(request.config)
    return train_on(start_ranks(request.config.hardware), request, data, Run(out))


def train_on(
    runtime: Runtime,
    request: Request | Config,
    data: Any,
    run: Run,
    should_stop: Callable[[Trainer], bool] = lambda trainer: False,
    tokenizer: Tokenizer | None = None,
) -> dict[str, Any]:
    """`train`, on ranks that have already joined. `tokenizer` is for a run with no parent."""
    asked = Request(request) if isinstance(request, Config) else request
    parent = asked.parent

    def start() -> dict[str, Any]:
        own = Tokenizer.open(parent.model_path) if parent else tokenizer
        corpus = run_corpus(run, asked.config, data, own)
        known = run.manifest() if run.manifest_path.is_file() else corpus.manifest
        return start_run(run, asked.config_for(known["summary"]), corpus, parent)

    runtime.leader(lambda: _check_request(run, asked, runtime))
    with open_run(run, runtime, start) as manifest, ExitStack() as stack:
        if "result" in manifest:
            return manifest["result"]
        config = Config.model_validate(manifest["config"])
        order = data_order(run, manifest)

        trainer = Trainer(starting_model(config, order, parent, runtime), config, order, runtime)
        _announce(trainer)
        with closing(trainer.engine), stop_requests() as is_requested:
            trainer.resume(run)
            metrics = stack.enter_context(Metrics(run, config, trainer.step, runtime))
            _train(trainer, run, metrics, lambda trainer: is_requested() or should_stop(trainer))
            shape = trainer.model.config
            weights = trainer.weights()
        final: dict[str, Any] = {}
        if trainer.seconds:
            final["tokens_per_second"] = trainer.tokens_timed / trainer.seconds
        last_step = {"step": trainer.step, "tokens": trainer.tokens}
        # The engine's hooks hold it in cycles, and polishing needs the memory that it took.
        del trainer
        gc.collect()
        torch.cuda.empty_cache()

        if parent is None:
            model = model_from_weights(shape, weights)
        else:
            model = _fine_tuned(parent, config, weights, run, runtime)
        del weights
        if polish_trained(model, config, order, parent, run.path, runtime):
            predictor = Predictor.of(model, runtime.at(config.hardware.precision))
            measured = measure(predictor, order, config.log.evaluation_tokens)
            metrics.record(last_step | {"polished": True} | measured)
            final |= measured
        runtime.leader(metrics.draw)
        result = runtime.leader(lambda: _result(run, order, model)) | final
        own = Tokenizer.open(parent.model_path) if parent else order.sequences.corpus.tokenizer
        finish_run(run, model, own, order, order.total(config), result, runtime)
        return result


def _check_request(run: Run, request: Request, runtime: Runtime) -> None:
    """Refuse all that can be refused without the data."""
    asked = request.config
    parent = request.parent
    if asked.model.memory or asked.memory != MemorySettings() or (parent and parent.has_memory()):
        raise PrismError(
            f"this run, or a setting, is a memory's. Give the model with {arg('memory', True)}."
        )
    if parent is None:
        model_config(asked, asked.data.vocabulary, 0)
        if asked.lora.rank or not asked.head.trained:
            raise PrismError(
                "an adapter, or a bank that is not trained, needs a model to start from. Give a "
                "finished run in place of the config, such as one from prism convert."
            )
    else:
        check_same_shape(parent, asked)
        if not asked.head.trained:
            # Polishing will read the text that its bank was fitted on.
            parent.fitted()
    if run.manifest_path.is_file():
        check_folder(run, request.config_for(run.manifest()["summary"]), parent)
    else:
        check_folder(run, asked, parent)
        check_training_fits(asked, parent, runtime)


def _announce(trainer: Trainer) -> None:
    config, order, runtime = trainer.config, trainer.order, trainer.runtime
    passes = order.total(config) / len(order)
    log.info(
        f"It trains {trainer.trained_parameters:,} parameters, and makes {passes:.3g} pass(es)."
    )
    if passes > _MANY_PASSES:
        length = arg("epochs" if config.epochs else "tokens")
        log.warning(f"Text that is read so often gets memorised. If not meant, lower {length}.")
    warn_of_cuts(order, config)
    sharding = f"{runtime.count} rank(s), ZeRO-{config.hardware.zero}"
    if runtime.patient_group is None:
        sharding = "one process, no sharding"
    log.info(
        f"Training for {trainer.steps:,} steps on {runtime.device.type} ({sharding}), in "
        f"{runtime.at(config.hardware.precision).precision}, with {trainer.accumulation} "
        f"micro-batch(es) of {trainer.micro_batch_rows} sequences."
    )


def _train(
    trainer: Trainer, run: Run, metrics: Metrics, should_stop: Callable[[Trainer], bool]
) -> None:
    """The loop, with what a run adds to it: measuring, logging, saving and stopping."""
    config, order, runtime = trainer.config, trainer.order, trainer.runtime
    polishes = polished_sequences(config, order.total(config), order.sequences.usual_length) > 0

    def after_step(line: dict[str, Any]) -> None:
        step = trainer.step
        is_last = step == trainer.steps
        evaluates = is_last or step % config.log.evaluate_every_steps == 0
        if evaluates:
            # With no text held out, one measurement on the training text is enough: the last.
            is_final = is_last and not polishes
            measured = measure(trainer.predictor(), order, config.log.evaluation_tokens, is_final)
            if not all(map(math.isfinite, measured.values())):
                raise diverged("the held-out loss", step)
            line |= measured
        if evaluates or line.get("reseeded") or step % config.log.every_steps == 0:
            metrics.record(line)
        stops = bool(runtime.max(torch.tensor(int(should_stop(trainer)), device=runtime.device)))
        if stops or step % config.checkpoint.every_steps == 0 or (is_last and polishes):
            save_checkpoint(run.checkpoints_path, trainer.engine, step, config.checkpoint.keep)
        if stops:
            raise Interrupted(
                f"stopped on request, with step {step} saved. The same command resumes."
            )

    trainer.train(after_step)


def starting_model(
    config: Config, order: DataOrder, parent: Run | None, runtime: Runtime
) -> PrismForCausalLM:
    torch.manual_seed(config.seed)
    if parent is None:
        tokenizer = order.sequences.corpus.tokenizer
        return PrismForCausalLM(model_config(config, tokenizer.size, tokenizer.separator))
    model, _ = _to_fine_tune(parent, config, runtime)
    model.head = model.head if config.head.trained else None
    return model


def _to_fine_tune(parent: Run, config: Config, runtime: Runtime) -> tuple[PrismForCausalLM, Any]:
    """The parent's model, and peft's view of it if it has gained an adapter."""
    model = parent_model(parent)
    # The backbone learns from its whole state, and polishing then decides about the residual.
    model.config.residual = True
    if not (config.lora.rank and uses_bf16(config.hardware.precision, runtime.device)):
        model.float()
    return model, add_adapter(model, config.lora) if config.lora.rank else None


def _fine_tuned(
    parent: Run, config: Config, weights: dict[str, torch.Tensor], run: Run, runtime: Runtime
) -> PrismForCausalLM:
    """What was frozen comes from the parent again, since ZeRO may have rounded it."""
    model, adapted = _to_fine_tune(parent, config, runtime)
    if stray := model.load_state_dict(weights, strict=False).unexpected_keys:
        raise JobFailed(f"the model has no {stray[0]}, which was trained. Report this as a bug.")
    if adapted is not None:
        base = parent.manifest().get("base_model")
        runtime.leader(lambda: save_adapter(adapted, run.adapter_path, base))
        merged(adapted, "the adapter")
    return model.eval()


def polish_trained(
    model: PrismForCausalLM,
    config: Config,
    order: DataOrder,
    parent: Run | None,
    scratch: Path,
    runtime: Runtime,
    left_out: PositionSet | None = None,
) -> bool:
    """The last stage of a run, if it has one. `left_out` is as for `Trainer`."""
    wanted = polished_sequences(config, order.total(config), order.sequences.usual_length)
    if not (count := min(wanted, len(order))):
        return False

    def learned(sequences: Sequences, positions: np.ndarray) -> np.ndarray:
        """The bank learns only what the backbone did, or an index would miss a source."""
        is_learned = np.full(len(positions), sequences is order.sequences)
        if config.loss == "answers":
            is_learned &= sequences.corpus.in_answers(positions)
        return is_learned if left_out is None else is_learned & ~left_out.contains(positions)

    texts = [(order.sequences, order.take(0, count))]
    if not config.head.inherited:
        model.head = None
    elif parent is not None and not config.head.trained:
        texts += _earlier_text(parent, order, order.sequences.token_count(texts[0][1]))
        is_resized = config.head.prototypes != model.config.prototypes
        if is_resized or outgrows_bank(parent, config, order.sequences.corpus.train_tokens):
            model.head = None
    working = runtime.at(config.hardware.precision)
    polish(model.to(runtime.device), config, texts, scratch, working, learned)
    return True


def _earlier_text(parent: Run, order: DataOrder, tokens: int) -> Texts:
    """As much again of what the bank was fitted on before, so that it stays faithful there too."""
    texts = []
    for earlier in parent.fitted() or parent.exposures()[-1:]:
        if earlier.corpus.fingerprint != order.sequences.corpus.fingerprint:
            read = np.flatnonzero(earlier.times)
            count = min(len(read), -(-tokens // earlier.sequences.usual_length))
            texts.append((earlier.sequences, read[np.arange(count) * len(read) // count]))
    return texts


def _result(run: Run, order: DataOrder, model: PrismForCausalLM) -> dict[str, Any]:
    """From the last step's line of metrics."""
    last = [line for line in read_metrics(run.metrics_path) if "polished" not in line][-1]
    result = {"steps": last["step"], "loss": None, "parameters": model.num_parameters()}
    result |= {key: value for key, value in last.items() if key not in _NOT_RESULTS}
    if order.sequences.corpus.conversations:
        result["cut_conversations"] = len(order.cut)
    return result
