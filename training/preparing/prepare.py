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
from dataclasses import asdict
from itertools import zip_longest
from pathlib import Path
from typing import Any

import xxhash

from prism import limits
from prism.data.chat import plain_template
from prism.data.corpus import MANIFEST, SPLITS, Corpus, is_corpus
from prism.data.tokenizer import Tokenizer
from prism.errors import PrismError, arg
from prism.ranks import Ranks, is_launched
from prism.run import Run
from prism.storage import PARTIAL, checksums, holds_files, locked, remove, replacing, write_manifest
from prism.terminal import log
from training.preparing import shards
from training.preparing.pieces import WORK, Pieces, conditions_met
from training.preparing.tokenizer_choice import existing_tokenizer, train_tokenizer
from training.readers.options import DataOptions, ReadOptions
from training.readers.origins import Origin, named_paths, origins_of
from training.settings import validate

# Present until the corpus is finished, and then never again.
_UNFINISHED = "preparing.json"
_SAMPLE_CHARACTERS_PER_TOKEN = 3000
_MOST_SAMPLE_CHARACTERS = 300_000_000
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
    ranks = Ranks()
    if all_ranks and is_launched():
        from prism.runtime import Runtime

        ranks = Runtime.start("fp32", all_ranks=True)
    return prepare_corpus(data, Path(out), validate(DataOptions, options), None, ranks)


def prepare_corpus(
    data: Any,
    out: Path,
    options: DataOptions,
    tokenizer: Tokenizer | None = None,
    ranks: Ranks | None = None,
) -> Corpus:
    origins, ranks = origins_of(data, options), ranks or Ranks()
    check_weights(options.weights, len(origins))
    for origin in origins:
        origin.check()
    if tokenizer is None and options.tokenizer:
        tokenizer = existing_tokenizer(options.tokenizer)
    is_finished, is_new = ranks.leader(lambda: (is_corpus(out), not out.exists()))
    if tokenizer and is_finished and Corpus(out).tokenizer.reads_like(tokenizer):
        check_template(Corpus(out), tokenizer)
        tokenizer = Corpus(out).tokenizer
    recipe = {
        "tokenizer": tokenizer.fingerprint if tokenizer else f"a BPE of {options.vocabulary}",
        "holdout": options.holdout,
        "weights": options.weights,
    }
    if is_finished:
        ranks.leader(lambda: _check_same(Corpus(out), origins, options, recipe))
        return Corpus(out)

    def begin() -> None:
        nonlocal tokenizer
        if holds_files(out) and not (out / _UNFINISHED).is_file():
            raise PrismError(
                f"{out} holds other files. Choose a new or empty folder for {arg('out')}."
            )
        stack.enter_context(locked(out))
        (out / _UNFINISHED).touch()
        for leftover in list(out.rglob(f"*{PARTIAL}")):
            remove(leftover)
        tokenizer = _settle_tokenizer(origins, out, options, tokenizer)

    def find_pieces() -> None:
        if not (out / _UNFINISHED).is_file():
            raise PrismError(f"some ranks cannot see {out}. Use a shared file system.")
        found.append(Pieces(origins, options, tokenizer or Tokenizer.open(out / "tokenizer")))

    try:
        with ExitStack() as stack:
            found: list[Pieces] = []
            ranks.leader(begin)
            ranks.each(find_pieces)
            receipts, repeats = found[0].write(out, ranks)
            ranks.leader(
                lambda: _finish(out, origins, options, recipe, found[0], receipts, repeats)
            )
    except PrismError:
        if ranks.leads and is_new and not any(out.glob("**/shards/*.json")):
            shutil.rmtree(out, ignore_errors=True)
        raise
    return Corpus(out)


def prepared_corpus(data: Any) -> Corpus | None:
    """The corpus that `data` names, if it names exactly one that is already prepared."""
    if isinstance(data, Mapping) and len(data) == 1:
        data = next(iter(data.values()))
    elif isinstance(data, list | tuple) and len(data) == 1 and isinstance(data[0], os.PathLike):
        data = data[0]
    if isinstance(data, Corpus):
        return data
    return Corpus(data) if is_corpus(data) else None


def check_weights(weights: list[float], origins: int) -> None:
    if weights and len(weights) != origins:
        raise PrismError(
            f"{arg('weights')} has {len(weights)} number(s) for {origins} origin(s). Give one for "
            f"each in {arg('data')}, and quote a glob so that it counts as one."
        )


def _finish(
    out: Path,
    origins: list[Origin],
    options: DataOptions,
    recipe: dict[str, Any],
    pieces: Pieces,
    receipts: list[dict[str, Any]],
    repeats: dict[str, int],
) -> None:
    tokenizer = pieces.tokenizer
    summary = _summary(receipts) | asdict(pieces.statistics) | repeats
    summary["vocabulary"] = tokenizer.size
    if not 0 < summary["tokens"] - summary["heldout_tokens"] <= limits.POSITIONS:
        raise PrismError(
            f"a corpus needs from 1 to {limits.POSITIONS:,} training tokens. "
            f"Check {arg('holdout')}."
        )
    if summary["conversations"] and not tokenizer.chat_template:
        with replacing(out / "tokenizer") as partial:
            tokenizer.with_template(plain_template(tokenizer)).save(partial)
    train_tokens: Counter[str] = Counter()
    recorded = checksums(out, (out / "tokenizer").iterdir())
    for receipt in receipts:
        train_tokens.update(receipt.pop("origins"))
        recorded |= receipt.pop("checksums")
    if len(pieces) > 1 and (empty := [o.name for o in origins if o.name not in train_tokens]):
        raise PrismError(f"{empty[0]} has no text. Check it, and {arg('text_field')}.")
    manifest: dict[str, Any] = {
        "fingerprint": _fingerprint([receipt["name"] for receipt in receipts]),
        "recipe": recipe,
        "reading": options.model_dump(include=set(ReadOptions.model_fields)),
        "summary": summary,
        "origins": [{"name": o.name, "train_tokens": train_tokens[o.name]} for o in origins],
        "shards": receipts,
        "checksums": recorded,
    }
    manifest |= {"pieces": pieces.keys()} if len(pieces) > 1 else {}
    write_manifest(out / MANIFEST, "corpus", manifest)
    remove(out / WORK)
    for path in list((out / "shards").iterdir()):
        if path.suffix == ".json" or int(path.name.partition("-")[0]) >= len(receipts):
            path.unlink()
    (out / _UNFINISHED).unlink()


def check_template(corpus: Corpus, tokenizer: Tokenizer) -> None:
    theirs = corpus.tokenizer.chat_template
    if corpus.conversations and tokenizer.chat_template not in (None, theirs):
        raise PrismError(
            f"{corpus.path} was written by another chat template than the model's. Give the "
            "conversations themselves."
        )


def _fingerprint(shard_names: list[str]) -> str:
    return xxhash.xxh3_128_hexdigest("".join(shard_names).encode())


def _summary(receipts: list[dict[str, Any]]) -> dict[str, Any]:
    def total(what: str, splits: tuple[str, ...]) -> int:
        return sum(receipt[split][what] for receipt in receipts for split in splits)

    return {
        "documents": total("documents", SPLITS),
        "tokens": total("tokens", SPLITS),
        "heldout_documents": total("documents", ("heldout",)),
        "heldout_tokens": total("tokens", ("heldout",)),
        "conversations": sum(receipt.get("conversations", 0) for receipt in receipts),
        "longest_conversation": max(one.get("longest_conversation", 0) for one in receipts),
    }


def _settle_tokenizer(
    origins: list[Origin], out: Path, options: DataOptions, tokenizer: Tokenizer | None
) -> Tokenizer:
    """The given one; the one that an interrupted attempt trained on this text; or a new one."""
    trained_on = ""
    if tokenizer is None:
        sample = _sample(origins, options)
        digest = xxhash.xxh3_128(str(options.vocabulary).encode())
        for piece in sample:
            digest.update(piece.encode())
        trained_on = json.dumps({"tokenizer_sample": digest.hexdigest()})
        if (out / _UNFINISHED).read_text() == trained_on:
            return Tokenizer.open(out / "tokenizer")
        log.info(f"Training a tokenizer of {options.vocabulary:,} tokens.")
        tokenizer = train_tokenizer(sample, options.vocabulary)
    (out / _UNFINISHED).write_text("")
    with replacing(out / "tokenizer") as partial:
        tokenizer.save(partial)
    (out / _UNFINISHED).write_text(trained_on)
    return tokenizer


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
    corpus: Corpus, origins: list[Origin], options: DataOptions, recipe: dict[str, Any]
) -> None:
    """Asking again for a finished corpus is fine. Asking for another in its place is not."""
    manifest = corpus.manifest
    differing = [arg(key) for key, value in recipe.items() if manifest["recipe"][key] != value]
    if not differing and not _has_same_text(corpus, origins, options):
        differing = [arg("data")]
    if differing:
        raise PrismError(
            f"{corpus.path} already holds a corpus, made with another {differing[0]}. "
            f"Choose another {arg('out')}."
        )


def _has_same_text(corpus: Corpus, origins: list[Origin], options: DataOptions) -> bool:
    manifest = corpus.manifest
    if all(origin.is_on_hub for origin in origins):
        # Streaming a hub data set again, only to compare it, could take days.
        same_names = [o.name for o in origins] == [o["name"] for o in manifest["origins"]]
        return same_names and manifest["reading"].items() <= options.model_dump().items()
    pieces = Pieces(origins, options, corpus.tokenizer, split="pieces" in manifest)
    if None not in (keys := pieces.keys()) and keys == manifest["pieces"]:
        return True
    stored = (shard["name"] for shard in manifest["shards"])
    return all(name == other for name, other in zip_longest(pieces.names(), stored))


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
    if summary.get("excluded"):
        lines.append("Excluded: {excluded:,} document(s).".format_map(summary))
    notes = list(summary["notes"])
    if summary.get("conversations"):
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
