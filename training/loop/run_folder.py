"""A run's folder: starting it or recognising it again, its ancestry, and finishing it."""

import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from prism.compute.ranks import Ranks
from prism.data.chat import chat_of, stop_at_turn_ends
from prism.data.corpus import Corpus, is_corpus
from prism.data.sequences import Sequences
from prism.data.tokenizer import Tokenizer
from prism.errors import PrismError, arg
from prism.model.folder import load_model, read_config, save_model
from prism.model.modeling import PrismForCausalLM
from prism.run import Run
from prism.storage.checksums import checksum, checksums
from prism.storage.files import (
    LOCK,
    PARTIAL,
    check_place,
    copy_folder,
    holds_files,
    locked,
    new_array,
    replacing,
    write_rows,
)
from prism.storage.manifests import write_manifest
from prism.terminal import log
from training.checkpoints import diverged
from training.config.reading import DataOptions
from training.config.schema import Config, check_unchanged
from training.config.settings import flattened
from training.data.order import DataOrder
from training.data.preparing.prepare import (
    check_template,
    corpus_documents,
    corpus_lines,
    prepare_corpus,
    prepared_corpus,
)

_OWN_CORPUS = "corpus"
# So that memory does not grow with the corpus.
_COUNTED_AT_ONCE = 1 << 18
# What a recipe reads of the corpus, kept so that resuming settles on the same config.
_SUMMARY = ("documents", "conversations", "longest_conversation", "tokens", "heldout_tokens")
_SHAPE_KEYS = ("model.", "head.form", "head.prototypes", "head.active")


def check_folder(run: Run, config: Config, parent: Run | None) -> None:
    """Refuse a folder that holds anything but this same run."""
    check_place(run.path)
    if run.manifest_path.is_file():
        manifest = run.manifest()
        check_unchanged(manifest["config"], config, run.path)
        if (manifest["parent"] or {}).get("model_fingerprint") != _fingerprint(parent):
            raise PrismError(
                f"{run.path} holds a run with another parent. Choose another {arg('out')}."
            )
    elif run.path.is_dir():
        ours = (LOCK, _OWN_CORPUS, "corpora", "trained", "config.yaml")
        names = [path.name for path in run.path.iterdir() if not path.name.endswith(PARTIAL)]
        if names and not (LOCK in names and set(names) <= set(ours)):
            raise PrismError(
                f"{run.path} holds other files. Choose a new or empty folder for {arg('out')}."
            )


@contextmanager
def open_run(
    run: Run, ranks: Ranks, start: Callable[[], dict[str, Any]]
) -> Iterator[dict[str, Any]]:
    """Lock the folder, and yield the manifest that `start` gives on the first rank.

    If the folder is new and the job is refused, nothing is left of it.
    """
    is_new = not run.path.exists()
    try:
        with ExitStack() as held:
            ranks.leader(lambda: held.enter_context(locked(run.path)))
            manifest = ranks.leader(start)
            if not all(ranks.each(run.manifest_path.is_file)):
                raise PrismError(
                    f"some ranks cannot see {run.path}. Put {arg('out')} on a shared file system."
                )
            yield manifest
    except PrismError:
        if ranks.leads and is_new and not holds_files(run.path):
            shutil.rmtree(run.path, ignore_errors=True)
        raise


def run_corpus(run: Run, config: Config, data: Any, tokenizer: Tokenizer | None) -> Corpus:
    """The prepared corpus that `data` names, or else `data` prepared inside the run."""
    stored = run.manifest() if run.manifest_path.is_file() else None
    another_corpus = PrismError(
        f"{run.path} holds a run on other {arg('data')}. Choose another {arg('out')}."
    )
    corpus = prepared_corpus(data)
    if corpus is not None:
        _check_prepared(corpus, config, tokenizer)
        corpus = _without_excluded(corpus, run, config) if config.data.exclude else corpus
    elif stored and not is_corpus(run.path / _OWN_CORPUS):
        raise another_corpus
    else:
        corpus = prepare_corpus(data, run.path / _OWN_CORPUS, config.data, tokenizer)
    if stored and stored["corpus"]["fingerprint"] != corpus.fingerprint:
        raise another_corpus
    for line in corpus_lines(corpus):
        log.info(line)
    return corpus


def _without_excluded(corpus: Corpus, run: Run, config: Config) -> Corpus:
    data = {
        one["name"]: corpus_documents(corpus, np.arange(len(corpus)), one["name"])
        for one in corpus.manifest["origins"]
    }
    kept = {key: corpus.manifest["recipe"][key] for key in ("holdout", "weights")}
    options = DataOptions(exclude=config.data.exclude, **kept)
    return prepare_corpus(data, run.path / _OWN_CORPUS, options, corpus.tokenizer)


def data_order(run: Run, manifest: dict[str, Any]) -> DataOrder:
    config = Config.model_validate(manifest["config"])
    return DataOrder.of(run.follow(manifest["corpus"]), config, manifest["start_token"])


def start_run(
    run: Run, config: Config, corpus: Corpus, parent: Run | None, **origin: Any
) -> dict[str, Any]:
    """The run's manifest, written if it is new. `origin` describes a model that is converted."""
    origin = {"converted_from": None} | origin
    if run.manifest_path.is_file():
        manifest = run.manifest()
        if any(manifest.get(key, value) != value for key, value in origin.items()):
            raise PrismError(f"{run.path} holds another run. Choose another {arg('out')}.")
        if "result" in manifest:
            log.info(f"{run.path} has already finished.")
            return manifest
        manifest["corpus"] = run.pointer_to(corpus)
    else:
        DataOrder.of(corpus, config)  # refuses a corpus that cannot be trained on
        manifest = {
            "id": uuid.uuid4().hex,
            "corpus": run.pointer_to(corpus),
            "parent": parent
            and {"path": str(parent.path), "model_fingerprint": _fingerprint(parent)},
            **origin,
            "start_token": config.model.architecture == "pretrained" or config.model.memory,
            "summary": {key: corpus.manifest["summary"][key] for key in _SUMMARY},
            "trained": inherit_record(parent, run) if parent else [],
        }
    manifest["config"] = config.model_dump()
    with replacing(run.path / "config.yaml") as partial:
        partial.write_text(yaml.safe_dump(manifest["config"], sort_keys=False))
    write_manifest(run.manifest_path, "run", manifest)
    return manifest


def _fingerprint(parent: Run | None) -> str | None:
    return parent.finished_manifest()["model_fingerprint"] if parent else None


def _check_prepared(corpus: Corpus, config: Config, tokenizer: Tokenizer | None) -> None:
    if tokenizer is not None and not corpus.tokenizer.reads_like(tokenizer):
        raise PrismError(
            f"{corpus.path} has another tokenizer than the model. Give the raw text, or "
            f"prepare it with {arg('tokenizer')} and the model's name or run."
        )
    check_template(corpus, tokenizer or corpus.tokenizer)
    usual = DataOptions().model_dump()
    given = config.data.model_dump(exclude={"weights", "exclude"})
    unused = [key for key, value in given.items() if value != usual[key]]
    if unused:
        log.warning(
            f"{corpus.path} is already prepared, with {corpus.tokenizer.size:,} tokens in its "
            f"vocabulary, so these are not used: {', '.join(f'data.{key}' for key in unused)}."
        )


def finish_run(
    run: Run,
    model: PrismForCausalLM,
    tokenizer: Tokenizer,
    order: DataOrder,
    sequences_read: int,
    result: dict[str, Any],
    ranks: Ranks,
) -> None:
    """All ranks count how often each sequence was read, and the first saves the rest."""
    count = len(order.sequences)

    def begin() -> Path:
        manifest = run.manifest()
        is_converted = manifest["converted_from"] is not None
        path = run.fitted_path if is_converted else run.times_path(len(manifest["trained"]))
        path.parent.mkdir(exist_ok=True)
        new_array(path, np.dtype(np.uint32), count)
        return path

    def write() -> None:
        for first in ranks.share(range(0, count, _COUNTED_AT_ONCE)):
            numbers = np.arange(first, min(first + _COUNTED_AT_ONCE, count))
            write_rows(record, first, order.times_read(sequences_read, numbers))

    record = ranks.leader(begin)
    ranks.each(write)
    ranks.leader(lambda: _save(run, model, tokenizer, order.sequences, record, result))


def _save(
    run: Run,
    model: PrismForCausalLM,
    tokenizer: Tokenizer,
    sequences: Sequences,
    record: Path,
    result: dict[str, Any],
) -> None:
    """The manifest is written last: until it has a result, the run is unfinished."""
    manifest = run.manifest()
    corpus = sequences.corpus
    if not all(tensor.isfinite().all() for tensor in model.state_dict().values()):
        raise diverged("a weight", result.get("steps", 0))
    # A model that was trained elsewhere never saw the plain template.
    is_unseen = manifest.get("trained_on") and chat_of(corpus.tokenizer).is_plain
    if corpus.conversations and not tokenizer.chat_template and not is_unseen:
        tokenizer = tokenizer.with_template(corpus.tokenizer.chat_template)
    stop_at_turn_ends(model.generation_config, tokenizer)
    with replacing(run.model_path) as partial:
        save_model(model, partial)
        tokenizer.save(partial)

    def entry(sequences: Sequences, path: Path) -> dict[str, Any]:
        # `forget` writes its run under the name NAME.DIGEST.prism-partial, and then renames it.
        name = run.path.resolve().name
        name = name.rsplit(".", 2)[0] if name.endswith(PARTIAL) else name
        names = {"run": name, "corpus": manifest["corpus"]}
        loss = manifest["config"]["loss"]
        return names | sequences.entry() | {"loss": loss, "checksum": checksum(path)}

    if manifest["converted_from"] is None:
        manifest["trained"].append(entry(sequences, record))
    else:
        manifest["fitted"] = entry(sequences, record)
    if manifest.get("trained_on"):
        whole = sequences.but(spans=[corpus.train_span, corpus.heldout_span])
        path = run.times_path(len(manifest["trained"]))
        with replacing(path) as partial, partial.open("wb") as file:
            np.save(file, np.full(len(whole), manifest.get("declared_epochs", 1), np.uint32))
        manifest["trained"].append(entry(whole, path) | {"declared": True})
    # The weights hold their own checksum.
    described = {*run.model_path.glob("tokenizer*"), *run.model_path.glob("*.json")}
    manifest["checksums"] = checksums(run.path, [*described, *run.adapter_path.glob("*")])
    finished = manifest | {"model_fingerprint": model.fingerprint(), "result": result}
    write_manifest(run.manifest_path, "run", finished)


def check_same_shape(parent: Run, config: Config) -> None:
    theirs = flattened(parent.finished_manifest()["config"])
    if config.model.architecture == "pretrained":
        # Its sequences may have any length that the model can read.
        longest = read_config(parent.model_path).max_position_embeddings
        theirs["model.context"] = min(config.model.context, longest)
    if config.polishes and not config.head.trained:
        # The bank is fitted afterwards, so it may have any size.
        del theirs["head.prototypes"]
    for key, value in flattened(config.model_dump()).items():
        if key.startswith(_SHAPE_KEYS) and theirs.get(key, value) != value:
            raise PrismError(
                f"{parent.path} has {key} {theirs[key]}, not {value}, and a model keeps its shape. "
                f"Use its own config: prism train {parent.path} ..."
            )


def parent_model(parent: Run) -> PrismForCausalLM:
    model = load_model(parent.model_path)
    if model.fingerprint() != parent.finished_manifest()["model_fingerprint"]:
        raise PrismError(
            f"{parent.model_path} is not the model that this run trained, so its record of "
            "training text does not apply. Restore the model."
        )
    return model


def inherit_record(parent: Run, run: Run) -> list[dict[str, Any]]:
    """The parent's entries for the new run, which then needs nothing inside the parent's folder."""
    entries = []
    stored = parent.finished_manifest()["trained"]
    for number, (entry, exposure) in enumerate(zip(stored, parent.exposures(), strict=True)):
        corpus = exposure.corpus
        pointer = run.pointer_to(corpus)
        if corpus.path.resolve().is_relative_to(parent.path.resolve()):
            carried = run.carried_corpus_path(corpus.fingerprint)
            if not is_corpus(carried):
                with replacing(carried) as partial:
                    copy_folder(corpus.path, partial)
            pointer["paths"] = [carried.relative_to(run.path).as_posix()]
        run.times_path(number).parent.mkdir(exist_ok=True)
        shutil.copyfile(parent.times_path(number), run.times_path(number))
        entries.append(entry | {"corpus": pointer})
    return entries
