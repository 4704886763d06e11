"""Preparing a corpus: from what the user gave to a tokenizer, shards and a manifest.

The same call resumes an interrupted corpus and recognises a finished one. Commands that give a
run more text to read prepare it here too, with the run's tokenizer.
"""

import json
import os
import shutil
import tempfile
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from prism import limits
from prism.compute.ranks import Ranks, is_launched
from prism.compute.runtime import Runtime
from prism.data.chat import plain_template
from prism.data.corpus import MANIFEST, SPLITS, Corpus, is_corpus
from prism.data.shard import Document, packed_record
from prism.data.tokenizer import Tokenizer
from prism.errors import PrismError, arg
from prism.run import Run
from prism.storage.checksums import checksums
from prism.storage.files import PARTIAL, holds_files, locked, remove, replacing
from prism.storage.manifests import write_manifest
from prism.terminal import log
from training.config.reading import DataOptions, ReadOptions
from training.config.settings import validate
from training.data.preparing import shards
from training.data.preparing.pieces import WORK, Pieces, Receipt, conditions_met
from training.data.preparing.tokenizer_choice import existing_tokenizer, train_tokenizer
from training.data.readers.data_sets import hub_commit
from training.data.readers.documents import RenderedDocument
from training.data.readers.origins import Origin, named_paths, origins_of

# Present until the corpus is finished. It holds the commit of each data set on the hub.
_UNFINISHED = "preparing.json"
# A tokenizer's sample grows with its vocabulary, up to what the trainer can hold in memory.
_SAMPLE_CHARACTERS_PER_TOKEN = 3000
_MOST_SAMPLE_CHARACTERS = 300_000_000
# The trainer gives each text to one core, so long ones are cut.
_SAMPLE_PIECE = 20_000


def prepare(
    data: Any, out: str | os.PathLike[str], *, all_ranks: bool = False, **options: Any
) -> Corpus:
    """Make a corpus at `out`, or finish one that was interrupted.

    `data` is a path, glob or "hf:NAME"; a `datasets.Dataset`; an iterable of strings or dicts; a
    list of `Path`s; or a mapping from names to any of these. `options` are the keys under
    `data` in a config, such as `text_field="body"` or `text_field=["title", "body"]`.
    With `all_ranks`, every rank of a launcher makes this call, and they share the files.
    """
    ranks = Runtime.start("fp32", all_ranks=True) if all_ranks and is_launched() else None
    return prepare_corpus(data, Path(out), validate(DataOptions, options), None, ranks)


def prepare_corpus(
    data: Any,
    out: Path,
    options: DataOptions,
    tokenizer: Tokenizer | None = None,
    ranks: Ranks | None = None,
) -> Corpus:
    if tokenizer is None and not (options.tokenizer or options.control_tokens):
        # No text was templated for a tokenizer that is yet to be trained.
        options = options.model_copy(update={"control_tokens": "text"})
    origins = origins_of(data, options)
    ranks = ranks or Ranks()
    check_weights(options.weights, len(origins))
    if tokenizer is None and options.tokenizer:
        tokenizer = existing_tokenizer(options.tokenizer)
    is_finished, is_new = ranks.leader(lambda: (is_corpus(out), not out.exists()))
    if is_finished:
        ranks.leader(lambda: _check_same(Corpus(out), origins, options, tokenizer))
        return Corpus(out)
    try:
        with ExitStack() as held:
            ranks.leader(lambda: _begin(out, held, origins))
            ranks.each(lambda: _pin(out, origins))
            ranks.leader(lambda: _save_tokenizer(out, origins, options, tokenizer))
            pieces = Pieces(origins, options, tokenizer or Tokenizer.open(out / "tokenizer"))
            ranks.each(pieces.find)
            receipts = pieces.write(out, ranks)
            ranks.leader(lambda: _finish(out, pieces, receipts, _recipe(options, tokenizer)))
    except PrismError:
        if ranks.leads and is_new and not any(out.glob("**/shards/*.json")):
            shutil.rmtree(out, ignore_errors=True)
        raise
    return Corpus(out)


def _begin(out: Path, held: ExitStack, origins: list[Origin]) -> None:
    """Lock the folder, and record the commits that an earlier attempt has not."""
    marker = out / _UNFINISHED
    if holds_files(out) and not marker.is_file():
        raise PrismError(f"{out} holds other files. Choose a new or empty folder for {arg('out')}.")
    held.enter_context(locked(out))
    marker.touch()
    for leftover in list(out.rglob(f"*{PARTIAL}")):
        remove(leftover)
    commits = json.loads(marker.read_text() or "{}")
    for origin in origins:
        if origin.is_on_hub and origin.data not in commits:
            commits[origin.data] = hub_commit(origin.data)
    with replacing(marker) as partial:
        partial.write_text(json.dumps(commits))


def _pin(out: Path, origins: list[Origin]) -> None:
    """Every rank, in every attempt, reads the same version of a data set."""
    if not (out / _UNFINISHED).is_file():
        raise PrismError(f"some ranks cannot see {out}. Use a shared file system.")
    commits = json.loads((out / _UNFINISHED).read_text())
    for origin in origins:
        origin.commit = commits[origin.data] if origin.is_on_hub else None


def _recipe(options: DataOptions, tokenizer: Tokenizer | None) -> dict[str, Any]:
    return {
        "tokenizer": tokenizer.fingerprint if tokenizer else f"a BPE of {options.vocabulary}",
        "holdout": options.holdout,
        "weights": options.weights,
    }


def prepared_corpus(data: Any) -> Corpus | None:
    """The corpus that `data` names, if it names exactly one that is already prepared."""
    if isinstance(data, Mapping) and len(data) == 1:
        data = next(iter(data.values()))
    elif isinstance(data, list | tuple) and len(data) == 1 and isinstance(data[0], os.PathLike):
        data = data[0]
    if isinstance(data, Corpus):
        return data
    return Corpus(data) if is_corpus(data) else None


def corpus_documents(corpus: Corpus, numbers: np.ndarray, origin: str) -> Iterator[Document]:
    """Those of these documents that came from one origin, ready to be prepared again."""
    for number in numbers.tolist():
        if corpus.origin(number) == origin:
            document = corpus.document(number)
            record = packed_record(corpus.record(number), document.text, str)
            document = replace(document, _record=record)
            if document.conversation:
                document = RenderedDocument(**vars(document), rendered=corpus.rendered(number))
            yield document


def stored_documents(*corpora: Corpus, is_kept: np.ndarray | None = None) -> dict[str, Any]:
    """As `data` for one new corpus, in the order in which they were first read."""
    by_origin: dict[str, Any] = {}
    for corpus in corpora:
        numbers = corpus.as_read()
        numbers = numbers if is_kept is None else numbers[is_kept[numbers]]
        for name in dict.fromkeys(map(corpus.origin, numbers.tolist())):
            by_origin[name] = chain(
                by_origin.get(name, ()), corpus_documents(corpus, numbers, name)
            )
    return by_origin


def check_weights(weights: list[float], origins: int) -> None:
    if weights and len(weights) != origins:
        raise PrismError(
            f"{arg('weights')} has {len(weights)} number(s) for {origins} origin(s). Give one for "
            f"each in {arg('data')}, and quote a glob so that it counts as one."
        )


def _finish(out: Path, pieces: Pieces, receipts: list[Receipt], recipe: dict[str, Any]) -> None:
    tokenizer = pieces.tokenizer
    summary = _summary(receipts) | asdict(pieces.statistics) | pieces.repeats
    summary["vocabulary"] = tokenizer.size
    if not 0 < summary["tokens"] - summary["heldout_tokens"] <= limits.POSITIONS:
        raise PrismError(
            f"a corpus needs from 1 to {limits.POSITIONS:,} training tokens. "
            f"Check {arg('holdout')} and {arg('exclude')}."
        )
    if summary["conversations"] and not tokenizer.chat_template:
        with replacing(out / "tokenizer") as partial:
            tokenizer.with_template(plain_template(tokenizer)).save(partial)
    train_tokens: Counter[str] = Counter()
    recorded = checksums(out, (out / "tokenizer").iterdir())
    for receipt in receipts:
        train_tokens.update(receipt.pop("origins"))
        recorded |= receipt.pop("checksums")
    origins = []
    for origin in pieces.origins:
        if len(pieces) > 1 and origin.name not in train_tokens:
            raise PrismError(f"{origin.name} has no text. Check it, and {arg('text_field')}.")
        origins.append({"name": origin.name, "train_tokens": train_tokens[origin.name]})
        if origin.commit:
            origins[-1]["revision"] = origin.commit
    names = "".join(receipt["name"] for receipt in receipts)
    manifest: dict[str, Any] = {
        "fingerprint": xxhash.xxh3_128_hexdigest(names.encode()),
        "recipe": recipe,
        "reading": pieces.options.model_dump(include={*ReadOptions.model_fields, "exclude"}),
        "summary": summary,
        "origins": origins,
        "shards": receipts,
        "checksums": recorded,
    }
    if len(pieces) > 1:
        manifest["pieces"] = pieces.keys()
    write_manifest(out / MANIFEST, "corpus", manifest)
    remove(out / WORK)
    (out / _UNFINISHED).unlink()


def check_template(corpus: Corpus, tokenizer: Tokenizer) -> None:
    theirs = corpus.tokenizer.chat_template
    if corpus.conversations and tokenizer.chat_template not in (None, theirs):
        raise PrismError(
            f"{corpus.path} was written by another chat template than the model's. Give the "
            "conversations themselves."
        )


def _summary(receipts: list[Receipt]) -> dict[str, Any]:
    parts = [receipt[split] for receipt in receipts for split in SPLITS]
    return {
        "documents": sum(part["documents"] for part in parts),
        "tokens": sum(part["tokens"] for part in parts),
        "heldout_documents": sum(receipt["heldout"]["documents"] for receipt in receipts),
        "heldout_tokens": sum(receipt["heldout"]["tokens"] for receipt in receipts),
        "conversations": sum(receipt.get("conversations", 0) for receipt in receipts),
        "longest_conversation": max(one.get("longest_conversation", 0) for one in receipts),
    }


def _save_tokenizer(
    out: Path, origins: list[Origin], options: DataOptions, tokenizer: Tokenizer | None
) -> None:
    """The same text trains the same tokenizer, so an earlier attempt's shards still fit it."""
    if tokenizer is None:
        sample = _sample(origins, options)
        log.info(f"Training a tokenizer of {options.vocabulary:,} tokens.")
        tokenizer = train_tokenizer(sample, options.vocabulary)
    with replacing(out / "tokenizer") as partial:
        tokenizer.save(partial)


def _sample(origins: list[Origin], options: DataOptions) -> list[str]:
    """The start of each origin's training text. The bound keeps memory flat."""
    budget = min(options.vocabulary * _SAMPLE_CHARACTERS_PER_TOKEN, _MOST_SAMPLE_CHARACTERS)
    weights = options.weights or [1] * len(origins)
    sample = []
    for origin, weight in zip(origins, weights, strict=True):
        left = int(budget * weight / sum(weights)) + 1
        for document in origin.preview():
            if conditions_met(document, options.exclude):
                continue
            if shards.holdout_draw(document.text.encode()) >= options.holdout:
                text = document.text[:left]
                sample += [text[i : i + _SAMPLE_PIECE] for i in range(0, len(text), _SAMPLE_PIECE)]
                left -= len(text)
            if left <= 0:
                break
    return sample


def _check_same(
    corpus: Corpus, origins: list[Origin], options: DataOptions, tokenizer: Tokenizer | None
) -> None:
    """Asking again for a finished corpus is fine. Asking for another in its place is not."""
    manifest = corpus.manifest
    if tokenizer and corpus.tokenizer.reads_like(tokenizer):
        check_template(corpus, tokenizer)
        tokenizer = corpus.tokenizer
    recipe = _recipe(options, tokenizer)
    differing = [key for key in recipe if manifest["recipe"][key] != recipe[key]]
    changed = [key for key, value in manifest["reading"].items() if getattr(options, key) != value]
    if [origin.name for origin in origins] != [stored["name"] for stored in manifest["origins"]]:
        differing.append("data")
    elif all(origin.is_on_hub for origin in origins):
        # Streaming a hub data set again, only to compare it, could take days.
        differing += changed
    elif not differing and not _has_same_text(corpus, origins, options):
        differing = changed or ["data"]
    if differing:
        raise PrismError(
            f"{corpus.path} already holds a corpus, made with another {arg(differing[0])}. "
            f"Choose another {arg('out')}."
        )


def _has_same_text(corpus: Corpus, origins: list[Origin], options: DataOptions) -> bool:
    manifest = corpus.manifest
    for origin, stored in zip(origins, manifest["origins"], strict=True):
        origin.commit = stored.get("revision")
    pieces = Pieces(origins, options, corpus.tokenizer)
    if "pieces" in manifest:
        pieces.find()
        if None not in manifest["pieces"] and pieces.keys() == manifest["pieces"]:
            return True
    names = (shard["name"] for shard in manifest["shards"])
    return all(name == other for name, other in zip_longest(pieces.names(), names))


def corpus_for_run(run: Run, data: Any, options: dict[str, Any], out: Path | None = None) -> Corpus:
    """Text for a run's model to read: as it is if prepared, or else tokenized into the run."""
    corpus = prepared_corpus(data)
    if corpus is None:
        out = out or run.evidence_path / f"text-{uuid.uuid4().hex[:12]}"
        settings = validate(DataOptions, options | {"holdout": 0})
        corpus = prepare_corpus(data, out, settings, Tokenizer.open(run.model_path))
    for line in corpus_lines(corpus):
        log.info(line)
    return corpus


@contextmanager
def flagged_corpus(
    run: Path, paths: list[str] | None, options: dict[str, Any]
) -> Iterator[Corpus | None]:
    """The same, for the data that a command was given, if any, which the run does not keep."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "corpus"
        yield corpus_for_run(Run(run), named_paths(paths), options, out) if paths else None


def corpus_lines(corpus: Corpus) -> list[str]:
    summary = corpus.manifest["summary"]
    lines = [
        "Read {read:,} records: {documents:,} documents, {skipped:,} skipped, {empty:,} empty, "
        "{duplicates:,} duplicate(s) kept.".format_map(summary),
        "{tokens:,} tokens, from a vocabulary of {vocabulary:,}. Held out: {heldout_documents:,} "
        "document(s), {heldout_tokens:,} tokens.".format_map(summary),
    ]
    if summary["excluded"]:
        lines.append("Excluded: {excluded:,} document(s).".format_map(summary))
    notes = list(summary["notes"])
    if summary["conversations"]:
        lines.append(
            "{conversations:,} are conversations, of up to {longest_conversation:,} "
            "tokens.".format_map(summary)
        )
        if corpus.manifest["recipe"]["holdout"] and not summary["heldout_documents"]:
            notes.append(f"So small a set is kept whole. To hold some out: {arg('holdout', 0.05)}")
    if summary["ignored_files"]:
        notes.insert(0, "{files:,} file(s) read, {ignored_files:,} left out.".format_map(summary))
    if summary["more_notes"]:
        notes.append(f"... and {summary['more_notes']:,} more like these.")
    if summary["repeated_ids"]:
        notes.append(
            f"{summary['repeated_ids']:,} document(s) have the id of an earlier one. They stay "
            f"separate documents; {arg('id_field')} can name a better field."
        )
    return lines + [f"Note: {note}" for note in notes]
