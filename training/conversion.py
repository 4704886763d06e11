"""`convert`: give a trained model a bank, with its backbone frozen and its logits unchanged."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from prism.data.corpus import Corpus
from prism.data.tokenizer import Tokenizer
from prism.errors import PrismError, arg
from prism.model import PrismForCausalLM
from prism.run import Run
from prism.runtime import Runtime
from prism.terminal import log
from training.backbones import load_pretrained
from training.config import Config, config_from, is_run
from training.held_out import Predictor, measure_held_out
from training.metrics import Metrics
from training.planning import check_bank_fits
from training.polish import polish
from training.preparing.prepare import prepared_corpus
from training.preparing.tokenizer_choice import existing_tokenizer
from training.readers.origins import origins_of
from training.run_folder import (
    check_folder,
    check_shared,
    finish_run,
    held_folder,
    parent_model,
    run_corpus,
    start_run,
)
from training.schedule import DataOrder
from training.settings import flattened

_CONVERTING = {
    "head.prototypes": 4096,
    "polish.tokens": 300_000,
    "polish.passes": 2,
    "polish.learning_rate": 0.1,
    "polish.batch_tokens": 2048,
    "log.evaluation_tokens": 10_000,
}
# Not used in converting: the run's config.yaml is also the recipe for training it further.
_FINE_TUNING = {
    "tokens": 1_000_000,
    "optimizer.learning_rate": 5e-5,
    "optimizer.bank_learning_rate": 1e-3,
    "optimizer.batch_rows": 8,
    "hardware.micro_batch_rows": 2,
    "head.reseed_every_steps": 0,
}
_SEQUENCE_TOKENS = 512
_FEWEST_TOKENS_PER_PROTOTYPE = 16


def convert(
    model: str | os.PathLike[str],
    data: Any,
    out: str | os.PathLike[str],
    *,
    changes: Mapping[str, Any] | None = None,
    all_ranks: bool = False,
) -> dict[str, Any]:
    """Make a run at `out` from a causal model's hub name or folder, or from a dense run.

    `data` is as for `train`. `changes` maps dotted config keys, like "polish.tokens", to values.
    With `all_ranks`, the processes of a launcher share the work, and each must make this call.
    """
    name, run, changes = os.fspath(model), Run(out), dict(changes or {})
    asked = config_from(_CONVERTING, changes)
    if fixed := [key for key in changes if key.startswith("model.") and key != "model.context"]:
        raise PrismError(f"{fixed[0]} cannot be set: a converted model keeps its shape.")
    if asked.head.form != "margin" or not asked.polish.tokens:
        raise PrismError('converting needs head.form "margin", and polish.tokens above 0.')
    if prepared_corpus(data) is None:
        for origin in origins_of(data, asked.data):
            origin.check()
    runtime = Runtime.start(asked.hardware.precision, all_ranks)
    runtime.leader(lambda: _check_out(run, asked, name))
    parent = Run(name) if is_run(name) else None
    converted, tokenizer, settings = _open_run(parent) if parent else _open_pretrained(name)
    config = config_from(settings, changes)
    if config.model.context > (longest := converted.config.max_position_embeddings):
        raise PrismError(f"model.context is {config.model.context}, but {name} reads {longest:,}.")
    runtime.each(lambda: check_bank_fits(config, runtime.device))

    def start() -> dict[str, Any]:
        stack.enter_context(held_folder(run))
        corpus = run_corpus(run, config, data, tokenizer)
        sized = config_from(settings | {"head.prototypes": _bank_size(config, corpus)}, changes)
        check_folder(run, sized, parent)
        return start_run(run, sized, corpus, parent, converted_from=name)

    with ExitStack() as stack:
        manifest = runtime.leader(start)
        if "result" in manifest:
            log.info(f"{run.path} has already finished.")
            return manifest["result"]
        runtime.each(lambda: check_shared(run))
        config, corpus = Config.model_validate(manifest["config"]), run.follow(manifest["corpus"])
        return _fit(run, converted, config, corpus, runtime.at(config.hardware.precision))


def _check_out(run: Run, asked: Config, name: str) -> None:
    """Before the slow loading of the model."""
    if not run.manifest_path.is_file():
        check_folder(run, asked, None)
    elif run.manifest().get("converted_from") != name:
        raise PrismError(f"{run.path} holds another run. Choose another {arg('out')}.")


def _open_pretrained(name: str) -> tuple[PrismForCausalLM, Tokenizer, dict[str, Any]]:
    model = load_pretrained(os.path.expanduser(name))  # noqa: PTH111
    tokenizer, shape = existing_tokenizer(name), model.config.text_config
    if tokenizer.size > shape.vocab_size:
        raise PrismError(
            f"{name} predicts {shape.vocab_size:,} tokens, and its tokenizer has "
            f"{tokenizer.size:,}. Save the model with its own tokenizer and an end-of-text token."
        )
    settings = {
        "model.architecture": "pretrained",
        "model.width": shape.hidden_size,
        "model.layers": shape.num_hidden_layers,
        "model.heads": getattr(shape, "num_attention_heads", 1),
        "model.context": min(_SEQUENCE_TOKENS, shape.max_position_embeddings),
    }
    return model, tokenizer, _CONVERTING | _FINE_TUNING | settings


def _open_run(parent: Run) -> tuple[PrismForCausalLM, Tokenizer, dict[str, Any]]:
    """A dense run gets the bank that its own config describes."""
    stored = flattened(parent.finished_manifest()["config"])
    if not stored["model.dense"]:
        raise PrismError(f"{parent.path} has a bank already. Convert a dense run.")
    settings = {key: value for key, value in stored.items() if not key.startswith("data.")}
    settings |= {"model.dense": False, "head.form": "margin"}
    settings["polish.tokens"] = settings["polish.tokens"] or _CONVERTING["polish.tokens"]
    return parent_model(parent), Tokenizer.open(parent.model_path), settings


def _bank_size(config: Config, corpus: Corpus) -> int:
    """With too little text for the usual bank, each prototype would only repeat one state."""
    supported = min(config.polish.tokens, corpus.train_tokens) // _FEWEST_TOKENS_PER_PROTOTYPE
    return max(2 * config.head.active, min(config.head.prototypes, supported))


def _fit(
    run: Run, model: PrismForCausalLM, config: Config, corpus: Corpus, runtime: Runtime
) -> dict[str, Any]:
    order = DataOrder(corpus, config.model.context, config.data.weights, config.seed)
    count = min(len(order.sequences), -(-config.polish.tokens // config.model.context))
    tokens = polish(model.to(runtime.device), config, order, count, run.path, runtime)
    predictor = Predictor.of(model, runtime)
    measured = measure_held_out(predictor, order.sequences, config.log.evaluation_tokens)
    result = {"tokens": tokens, "prototypes": config.head.prototypes, "loss": None} | measured

    def finish() -> None:
        with Metrics(run, config, 0) as metrics:
            metrics.record({"step": 0, "tokens": tokens, "polished": True} | measured)
        finish_run(run, model.cpu(), order, count, result)

    runtime.leader(finish)
    return result
