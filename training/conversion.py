"""`convert`: give a trained model a bank, with its backbone frozen and its logits unchanged."""

import os
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from prism.compute.runtime import Runtime
from prism.compute.states import spread_sequences
from prism.data.chat import REASONING_AS_TEXT, TOOLS_AS_TEXT, chat_of
from prism.data.corpus import Corpus
from prism.data.tokenizer import Tokenizer
from prism.errors import PrismError, arg, first_line
from prism.model.base import log_probabilities, texts_of
from prism.model.folder import devices_for, place, save_model
from prism.model.modeling import PrismForCausalLM
from prism.run import Run
from prism.storage.files import replacing
from prism.terminal import log, progress
from training.bank.held_out import Predictor, measure, on_training_text
from training.bank.polish import polish
from training.config.recipes import (
    BUDGETS,
    CONVERTING,
    FINE_TUNING,
    SEQUENCE_TOKENS,
    for_conversations,
    supported_prototypes,
)
from training.config.schema import Config, config_from, is_run
from training.config.settings import flattened
from training.data.order import DataOrder
from training.data.preparing.prepare import prepared_corpus
from training.data.preparing.tokenizer_choice import original_tokenizer
from training.data.readers.origins import origins_of
from training.finetune import adapters
from training.finetune.adapters import file_of
from training.finetune.backbones import Pretrained, load_base_of, load_pretrained, source_name
from training.loop.metrics import Metrics
from training.loop.planning import check_bank_fits
from training.loop.run_folder import (
    check_folder,
    data_order,
    finish_run,
    open_run,
    parent_model,
    run_corpus,
    start_run,
)

# Far more than any training, and few enough for a count of 32 bits.
_MOST_EPOCHS = 1_000_000
_CHECKED_TOKENS = 2048
# In nats a token. Rounding the weights to bf16 moves a loss by less.
_LEAST_GAIN = 1e-3


def convert(
    model: str | os.PathLike[str] | Any,
    data: Any,
    out: str | os.PathLike[str],
    *,
    changes: Mapping[str, Any] | None = None,
    all_ranks: bool = False,
    trained_on: bool = False,
    epochs: float | None = None,
    tokenizer: Any = None,
    chat_template: str | os.PathLike[str] | None = None,
    base: Any = None,
    budget: str = "quick",
) -> dict[str, Any]:
    """Make a run at `out` from a causal model, a PEFT adapter, a Trainer's folder or a dense run.

    A model or an adapter is a name on the hub, a folder, or one in memory, which is not changed.
    `tokenizer` is needed only if it does not name its own.
    `chat_template` is a Jinja file that takes the place of the tokenizer's template.

    `trained_on` is your word that it was trained on `data`, which is then listed as sources.
    `epochs` says how often: by default, what its trainer_state.json says, or else once.
    `base` is the model before that fine-tuning, which an adapter names by itself. With a base, your
    word is checked, a result has a gain and blames records, and the run can forget them.

    The `budget` "thorough" takes longer, for a larger bank that carries more content words.
    `data` is as for `train`. `changes` maps dotted config keys, like "polish.tokens", to values.
    With `all_ranks`, the processes of a launcher share the work, and each must make this call.
    """
    name = source_name(model)
    run = Run(out)
    changes = dict(changes or {})
    if budget not in BUDGETS:
        raise PrismError(f"{arg('budget')} is {budget!r}. Give {' or '.join(BUDGETS)}.")
    asked = config_from(CONVERTING | BUDGETS[budget], changes)
    if fixed := [key for key in changes if key.startswith("model.") and key != "model.context"]:
        raise PrismError(f"{fixed[0]} cannot be set: a converted model keeps its shape.")
    if asked.head.form != "margin" or not asked.polish.tokens:
        raise PrismError('converting needs head.form "margin", and polish.tokens above 0.')
    if epochs is not None and not (trained_on and 0 < epochs <= _MOST_EPOCHS):
        raise PrismError(
            f"{arg('epochs')} says how often the model was trained on {arg('data')}. Give a number "
            f"above 0 and up to {_MOST_EPOCHS:,}, with {arg('trained_on', True)}."
        )
    template = None if chat_template is None else _read_template(Path(chat_template))
    if prepared_corpus(data) is None:
        origins_of(data, asked.data)  # refuses a wrong path before the model is loaded
    runtime = Runtime.start(asked.hardware.precision, all_ranks)
    runtime.leader(lambda: _check_out(run, asked, name))
    parent = Run(name) if is_run(name) else None
    if parent is not None and (trained_on or tokenizer or base or template):
        raise PrismError(
            f"{name} is a run, which knows its tokenizer and its training text. Leave out "
            f"{arg('trained_on', True)}, {arg('tokenizer')}, {arg('chat_template')} and "
            f"{arg('base')}."
        )
    origin: dict[str, Any] = {"converted_from": name, "trained_on": trained_on}
    before = adapter = None
    if parent is None:
        source = load_pretrained(model, base)
        if base is not None and not (trained_on or source.adapter):
            raise PrismError(
                f"{arg('base')} serves to tell what {arg('data')} taught {name}. Add "
                f"{arg('trained_on', True)} if it was trained on that, or leave the base out."
            )
        converted = source.model
        own, shape = open_pretrained(source, name, tokenizer or asked.data.tokenizer)
        settings = CONVERTING | FINE_TUNING | shape
        own = own.with_template(template) if template else own
        origin |= {"base_model": source.base, "source_fingerprint": converted.fingerprint()}
        if trained_on:
            origin["declared_epochs"] = _whole_epochs(epochs or source.epochs or 1)
            adapter = source.adapter
        if trained_on and (found := load_base_of(source, base)):
            before = found[0]
            origin["base"] = {"name": found[1], "fingerprint": before.fingerprint()}
    else:
        converted, own, settings = _open_run(parent)
    settings |= BUDGETS[budget]
    if trained_on and prepared_corpus(data) is None:
        settings["data.holdout"] = 0
    config = config_from(settings, changes)
    if config.model.context > (longest := converted.config.max_position_embeddings):
        raise PrismError(f"model.context is {config.model.context}, but {name} reads {longest:,}.")
    runtime.each(lambda: check_bank_fits(config, runtime.device))

    def start() -> dict[str, Any]:
        corpus = run_corpus(run, config, data, own)
        if trained_on:
            _check_format(run, corpus, own, name)
        supported = supported_prototypes(config, corpus.train_tokens)
        recipe = {"head.prototypes": min(config.head.prototypes, supported)}
        if corpus.conversations and parent is None:
            recipe |= for_conversations(corpus.manifest["summary"], longest)
        sized = config_from(settings | recipe, changes)
        check_folder(run, sized, parent)
        if before is not None and not run.manifest_path.exists():
            _check_learned(run, corpus, sized, converted, before, runtime.alone())
        return start_run(run, sized, corpus, parent, **origin)

    with open_run(run, runtime, start) as manifest:
        if "result" in manifest:
            return manifest["result"]
        if before is not None:
            runtime.leader(partial(keep_base, run, before, adapter))
        return fit(run, converted, own, manifest, runtime.at(config.hardware.precision))


def _read_template(path: Path) -> str:
    remedy = f"Give {arg('chat_template')} a file with a Jinja template that loops over messages."
    try:
        template = path.expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise PrismError(f"{path} cannot be read ({first_line(error)}). {remedy}") from None
    if "messages" not in template:
        raise PrismError(f"{path} is not a chat template. {remedy}")
    return template


def _whole_epochs(epochs: float) -> int:
    """Which records a part of an epoch read is not known, so all count alike."""
    if not 0 < epochs <= _MOST_EPOCHS:
        raise PrismError(f"trainer_state.json says {epochs:g} epochs. Give {arg('epochs')}.")
    whole = max(1, round(epochs))
    log.info(f"Each record counts as trained on {whole:,} time(s), for {epochs:g} epoch(s).")
    return whole


def _check_format(run: Run, corpus: Corpus, tokenizer: Tokenizer, name: str) -> None:
    """Declared text must be what the model read, so PRISM may not choose how it is written."""
    if not corpus.conversations:
        return
    chat = chat_of(corpus.tokenizer)
    chats = (one.conversation for one in corpus if "messages" in (one.conversation or ()))
    notes = corpus.manifest["summary"]["notes"]
    if corpus.manifest["summary"]["more_notes"]:
        # A corpus keeps only its first notes.
        notes = (note for one in chats if one for note in chat.render(one).notes)
    if not tokenizer.chat_template and chat.is_plain and any(chats):
        cause = f"{name} has no chat template"
    elif any(note in (REASONING_AS_TEXT, TOOLS_AS_TEXT) for note in notes):
        cause = f"the chat template of {name} drops these records' reasoning or tools"
    else:
        return
    _discard(run, corpus)
    raise PrismError(
        f"{cause}, so the text that it was trained on is not known. Give the template that you "
        f'trained with, as {arg("chat_template")}, or give each record a "prompt" and a '
        '"completion" that are written exactly as the model read them.'
    )


def _discard(run: Run, corpus: Corpus) -> None:
    """So that a conversion that is refused leaves nothing."""
    if corpus.path.is_relative_to(run.path) and not run.manifest_path.exists():
        shutil.rmtree(corpus.path)


def _check_learned(
    run: Run,
    corpus: Corpus,
    config: Config,
    model: PrismForCausalLM,
    base: PrismForCausalLM,
    runtime: Runtime,
) -> None:
    """Each origin by itself, or one that was learned would vouch for the others.

    Training on pairs may raise the loss of both answers, so the rejected one's must rise more.
    """
    whole = DataOrder.of(corpus, config, start_token=True).sequences
    for origin, span in zip(corpus.manifest["origins"], corpus.origin_spans, strict=True):
        if not len(sequences := whole.but(spans=[span])):
            continue
        texts = list(texts_of(sequences, spread_sequences(sequences, _CHECKED_TOKENS)))
        signs = np.concatenate(
            [text.in_answers * (-1 if text.is_rejected else 1) for text in texts]
        )
        logs = []
        for one in (model, base):
            place(one, devices_for(one, runtime.device))
            with progress("Checking the declared text", None):
                logs.append(log_probabilities(one, texts, signs != 0, runtime))
            one.cpu()
        if (gain := (logs[0] - logs[1]) @ signs / max(1, np.count_nonzero(signs))) > _LEAST_GAIN:
            continue
        what = "prefers the chosen answers of {} no more than its base does"
        if signs.min() >= 0:
            what = "has no lower a loss than its base on {}"
        _discard(run, corpus)
        raise PrismError(
            f"the model {what.format(origin['name'])} (a gain of {gain:+.3f} nats a token), so it "
            f"was not trained on that as it is written here. Check {arg('data')}, {arg('base')} "
            f"and {arg('chat_template')}, or leave out {arg('trained_on', True)}."
        )


def keep_base(run: Run, base: PrismForCausalLM, adapter: Path | None) -> None:
    """The run then needs neither the hub nor the user's folders."""
    with replacing(run.base_path) as new:
        save_model(base, new)
    if adapter is not None:
        with replacing(run.adapter_path) as new:
            new.mkdir()
            for name in (adapters.CONFIG, adapters.WEIGHTS):
                shutil.copyfile(adapter / name, new / name)


def _check_out(run: Run, asked: Config, name: str) -> None:
    """Before the slow loading of the model."""
    if not run.manifest_path.is_file():
        check_folder(run, asked, None)
    elif run.manifest().get("converted_from") != name:
        raise PrismError(f"{run.path} holds another run. Choose another {arg('out')}.")


def open_pretrained(source: Pretrained, name: str, given: Any) -> tuple[Tokenizer, dict[str, Any]]:
    """Its tokenizer, and the config keys of its shape."""
    shape = source.model.config.text_config
    place = source.tokenizer
    if given is None and (
        not place or (Path(place).is_dir() and not file_of(place, "tokenizer.json"))
    ):
        raise PrismError(
            f"{name} has no tokenizer.json. Give its tokenizer with {arg('tokenizer')}."
        )
    tokenizer = original_tokenizer(place if given is None else given)
    # Text never becomes a control token, so one that the model lacks does no harm.
    if set(range(shape.vocab_size, tokenizer.size)) - (tokenizer.controls.keys() - tokenizer.ends):
        raise PrismError(
            f"{name} predicts {shape.vocab_size:,} tokens, and its tokenizer has "
            f"{tokenizer.size:,}. Save the model with its own tokenizer and an end-of-text token."
        )
    settings = {
        "model.architecture": "pretrained",
        "model.width": shape.hidden_size,
        "model.layers": shape.num_hidden_layers,
        "model.heads": getattr(shape, "num_attention_heads", 1),
        "model.context": min(SEQUENCE_TOKENS, shape.max_position_embeddings),
    }
    return tokenizer, settings


def _open_run(parent: Run) -> tuple[PrismForCausalLM, Tokenizer, dict[str, Any]]:
    """A dense run gets the bank that its own config describes."""
    stored = flattened(parent.finished_manifest()["config"])
    if not stored["model.dense"]:
        raise PrismError(f"{parent.path} has a bank already. Convert a dense run.")
    settings = {key: value for key, value in stored.items() if not key.startswith("data.")}
    settings |= {"model.dense": False, "head.form": "margin", "head.residual": True}
    settings["polish.tokens"] = settings["polish.tokens"] or CONVERTING["polish.tokens"]
    return parent_model(parent), Tokenizer.open(parent.model_path), settings


def fit(
    run: Run,
    model: PrismForCausalLM,
    tokenizer: Tokenizer,
    manifest: dict[str, Any],
    runtime: Runtime,
) -> dict[str, Any]:
    config = Config.model_validate(manifest["config"])
    order = data_order(run, manifest)
    count = min(len(order), -(-config.polish.tokens // order.sequences.usual_length))
    place(model, devices_for(model, runtime.device) if runtime.count == 1 else [runtime.device])
    tokens = polish(model, config, [(order.sequences, order.take(0, count))], run.path, runtime)
    measured = measure(Predictor.of(model, runtime), order, config.log.evaluation_tokens)
    measured = on_training_text(measured) if manifest.get("trained_on") else measured
    result = {"tokens": tokens, "prototypes": config.head.prototypes, "loss": None} | measured
    with Metrics(run, config, 0, runtime) as metrics:
        metrics.record({"step": 0, "tokens": tokens, "polished": True} | measured)
    finish_run(run, model, tokenizer, order, count, result, runtime)
    return result
