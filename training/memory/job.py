"""`train` with a memory: from a model and records to a run that answers queries."""

import os
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from prism.compute.runtime import Runtime
from prism.data.corpus import Corpus
from prism.data.tokenizer import Tokenizer
from prism.errors import Interrupted, PrismError, arg
from prism.memory.ledger import Ledger
from prism.memory.memory import Memory
from prism.model.modeling import PrismForCausalLM
from prism.run import Run
from prism.storage.files import folder_bytes, remove
from prism.terminal import log, progress
from training.bank.held_out import Predictor, measure
from training.checkpoints import read_checkpoint, saved_checkpoints, write_checkpoint
from training.config.reading import DataOptions
from training.config.recipes import MEMORY, check_for_memory, for_memory
from training.config.schema import Config, config_from, is_run
from training.config.settings import flattened
from training.conversion import open_pretrained
from training.data.order import DataOrder, warn_of_cuts
from training.data.preparing.prepare import prepared_corpus, stored_documents
from training.data.readers.origins import origins_of
from training.finetune.backbones import load_pretrained, source_name
from training.loop.metrics import Metrics, check_trackers
from training.loop.process import start_ranks, stop_requests
from training.loop.run_folder import (
    check_folder,
    data_order,
    finish_run,
    open_run,
    parent_model,
    run_corpus,
    start_run,
)
from training.memory.prototypes import Text, empty_memory
from training.memory.writer import Earlier, Writer

_MOST_TOKENS = 2**32


@dataclass(frozen=True)
class Start:
    """The model that is given a memory. `earlier` is the run whose memory it has, if any.

    `origin` describes it in the new run's manifest.
    """

    model: PrismForCausalLM
    tokenizer: Tokenizer
    settings: dict[str, Any]
    origin: dict[str, Any]
    earlier: Run | None = None

    @classmethod
    def of_run(cls, run: Run) -> "Start":
        manifest = run.finished_manifest()
        model = parent_model(run)
        stored = flattened(Config.model_validate(manifest["config"]).model_dump())
        tokenizer = Tokenizer.open(run.model_path)
        origin = {"source_fingerprint": manifest["model_fingerprint"]}
        if run.has_memory():
            settings = {key: one for key, one in stored.items() if not key.startswith("data.")}
            settings["data.holdout"] = run.corpus().manifest["recipe"]["holdout"]
            origin["base_model"] = manifest["base_model"]
            return cls(model, tokenizer, settings, origin, run)
        if not model.config.residual:
            raise PrismError(
                f"{run.path} predicts from its head's prototypes alone, and a memory takes their "
                "place. Give a model that has a residual."
            )
        shape = {key: one for key, one in stored.items() if key.startswith("model.")}
        origin["base_model"] = str(run.path)
        return cls(model, tokenizer, shape | MEMORY, origin)

    @classmethod
    def of_pretrained(cls, source: Any, tokenizer: Any) -> "Start":
        loaded = load_pretrained(source)
        own, shape = open_pretrained(loaded, source_name(source), tokenizer)
        origin = {
            "base_model": source_name(source),
            "source_fingerprint": loaded.model.fingerprint(),
        }
        return cls(loaded.model, own, shape | MEMORY, origin)


def train_memory(
    source: Any, data: Any, out: str | os.PathLike[str], changes: Mapping[str, Any]
) -> dict[str, Any]:
    """`source` is as `convert`'s model, or any run. One that has a memory gains these records."""
    asked = config_from(MEMORY, changes)
    is_added = is_run(source) and Run(source).has_memory()
    check_for_memory(asked, changes, is_added)
    check_trackers(asked)
    if prepared_corpus(data) is None:
        origins_of(data, asked.data)  # refuses a wrong path before the model is loaded
    run = Run(out)
    if is_run(source) and Path(source).resolve() == run.path.resolve():
        raise PrismError(f"{run.path} stays as it is. Choose a new folder for {arg('out')}.")
    runtime = start_ranks(asked.hardware)
    if not run.manifest_path.is_file():
        runtime.leader(lambda: check_folder(run, asked, None))
    if is_run(source):
        start = Start.of_run(Run(source))
    else:
        start = Start.of_pretrained(source, asked.data.tokenizer)
    config = config_from(start.settings, changes)

    def corpus() -> Corpus:
        if start.earlier is None:
            return run_corpus(run, config, data, start.tokenizer)
        with tempfile.TemporaryDirectory() as folder:
            added = run_corpus(Run(folder), config, data, start.tokenizer)
            documents = stored_documents(start.earlier.corpus(), added)
            plain = config.model_copy(update={"data": DataOptions(holdout=config.data.holdout)})
            return run_corpus(run, plain, documents, start.tokenizer)

    return write_run(run, start, changes, corpus, runtime)


def write_run(
    run: Run,
    start: Start,
    changes: Mapping[str, Any],
    corpus: Callable[[], Corpus],
    runtime: Runtime,
    carries: bool = True,
) -> dict[str, Any]:
    """Start or resume the run. Unless it `carries`, an earlier memory's prototypes and rows go."""
    longest = start.model.config.max_position_embeddings
    if config_from(start.settings, changes).model.context > longest:
        raise PrismError(f"this model reads {longest:,} tokens. Lower model.context.")

    def begin() -> dict[str, Any]:
        prepared = corpus()
        if prepared.train_tokens >= _MOST_TOKENS or prepared.manifest["recipe"]["weights"]:
            raise PrismError(
                f"a memory takes up to {_MOST_TOKENS:,} tokens, and no {arg('weights')}. Prepare "
                "less text, or prepare it without them."
            )
        recipe = for_memory(prepared.conversations > 0, longest)
        if start.earlier is not None:
            # Rows that are carried keep their settings, and so does all that the user had set.
            usual = for_memory(start.earlier.corpus().conversations > 0, longest)
            keys = [] if carries else [key for key in usual if start.settings[key] == usual[key]]
            recipe = {key: recipe[key] for key in keys}
        config = config_from(start.settings | recipe, changes)
        check_folder(run, config, None)
        return start_run(run, config, prepared, None, **start.origin)

    with open_run(run, runtime, begin) as manifest:
        if "result" in manifest:
            runtime.leader(lambda: remove(run.checkpoints_path))
            return manifest["result"]
        config = Config.model_validate(manifest["config"])
        order = data_order(run, manifest)
        warn_of_cuts(order, config)
        runtime = runtime.at(config.hardware.precision)
        started = time.perf_counter()
        writer, step = _writer(run, start, order, config, runtime, carries)
        with Metrics(run, config, step, runtime) as metrics:
            result = _write(run, writer, step, metrics)
            ledger = writer.finish()
            result["seconds"] = time.perf_counter() - started
            model = writer.model
            measured = measure(Predictor.of(model, runtime), order, config.log.evaluation_tokens)
            metrics.record({"step": result["steps"], "tokens": result["tokens"]} | measured)
        runtime.leader(lambda: ledger.save(run.ledger_path, model.fingerprint()))
        result |= {"loss": None, "parameters": model.num_parameters()} | measured
        result |= {"prototypes": len(ledger.names), "ledger_bytes": folder_bytes(run.ledger_path)}
        if order.sequences.corpus.conversations:
            result["cut_conversations"] = len(order.cut)
        finish_run(run, model, start.tokenizer, order, order.total(config), result, runtime)
        runtime.leader(lambda: remove(run.checkpoints_path))
        return result


def _writer(
    run: Run, start: Start, order: DataOrder, config: Config, runtime: Runtime, carries: bool
) -> tuple[Writer, int]:
    """With the number of steps that it has taken."""
    model = start.model.requires_grad_(False).eval().to(runtime.device)
    text = Text.of(order)
    if model.memory is None:
        separator = start.tokenizer.separator

        def made() -> Memory:
            return empty_memory(model, separator, config.memory).cpu()

        with progress("Reading the model's own samples", None):
            model.set_memory(runtime.leader(made).to(runtime.device))
    if saved := runtime.leader(lambda: saved_checkpoints(run.checkpoints_path)):
        step, tensor = read_checkpoint(run.checkpoints_path / saved[-1].name, runtime)
        log.info(f"Resuming after step {step:,}.")
        return Writer.resume(model, text, config, runtime, tensor), step
    earlier = None
    if start.earlier is not None and carries:
        manifest = start.earlier.finished_manifest()
        ledger = Ledger.open(start.earlier, manifest["model_fingerprint"])
        before = Text.of(data_order(start.earlier, manifest))
        earlier = Earlier(model.needed_memory(), ledger, before)
    with progress("Drawing prototypes", None):
        return Writer.start(model, text, config, runtime, earlier), 0


def _write(run: Run, writer: Writer, taken: int, metrics: Metrics) -> dict[str, Any]:
    config, runtime = writer.config, writer.runtime
    steps = writer.steps()
    sequences = writer.text.sequences
    tokens = np.cumsum([0, *(sequences.token_count(step.numbers) for step in steps)]).tolist()
    started = time.perf_counter()
    log.info(
        f"The backbone is frozen. {len(writer.progress.names):,} prototypes are written in "
        f"{len(steps):,} steps, on {runtime.device.type} ({runtime.count} rank(s))."
    )
    with stop_requests() as is_requested, progress("Training", len(steps), taken) as report:
        for done, step in enumerate(steps[taken:], taken + 1):
            loss = writer.take(step)
            report(done, f"loss {loss:.3f}")
            if done % config.log.every_steps == 0:
                metrics.record({"step": done, "tokens": tokens[done], "train_loss": loss})
            stops = any(runtime.each(is_requested))
            if stops or done % config.checkpoint.every_steps == 0:
                files = iter([writer.tensors()])
                write_checkpoint(run.checkpoints_path, files, done, config.checkpoint.keep, runtime)
            if stops:
                raise Interrupted(
                    f"stopped on request, with step {done} saved. The same command resumes."
                )
    return {
        "steps": len(steps),
        "tokens": tokens[-1],
        "tokens_per_second": (tokens[-1] - tokens[taken]) / (time.perf_counter() - started),
        "refitted_sequences": len(writer.progress.refitted),
    }
