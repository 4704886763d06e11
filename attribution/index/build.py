"""`build_index`: one pass of the model over the text, filing each token under its prototype."""

import os
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from attribution.index import evidence
from attribution.index.blocks import Blocks
from attribution.index.budget import parse_size
from attribution.index.changes import write_changes
from attribution.index.codebook import dimensions_kept
from attribution.index.coverage import Part, plan_parts
from attribution.index.evidence import Text
from attribution.index.folder import Disks, finish_replacing, index_manifest
from attribution.index.geometry import MOST_PASSAGE_DIMENSIONS, sample_tokens
from attribution.index.lists import WORD, slice_dtype
from attribution.index.migration import MIGRATING, current_index, is_current
from attribution.index.ngrams import SPACING
from attribution.index.profiles import FILED, PASSAGE_TOKENS, passage_bytes, passage_tokens
from attribution.index.search import Index, check_tokenizer
from attribution.index.writer import Writer
from prism.compute.ranks import refuse_unjoined_ranks
from prism.compute.runtime import Runtime
from prism.data.corpus import Corpus
from prism.data.sequences import PositionSet, Sequences
from prism.errors import PrismError, arg
from prism.inference.lm import LanguageModel, load
from prism.run import Exposure, Run
from prism.storage.files import files_in, folder_bytes, locked, remove
from prism.terminal import log, size_text

CODE_SIZES = range(WORD, 256 + 1, WORD)
# Below this many tokens size hardly matters, so each coordinate gets a byte of its own.
_FEWEST_FOR_SHORT_CODES = 30_000


def build_index(
    run: str | os.PathLike[str],
    *,
    data: Text | None = None,
    add: Text | None = None,
    drop_added: bool = False,
    budget: int | str | None = None,
    code_bytes: int | None = None,
    batch_rows: int | None = None,
    shards: Iterable[str | os.PathLike[str]] = (),
    dry_run: bool = False,
) -> dict[str, Any]:
    """Index exactly the tokens that the run trained on, replacing any index that it has.

    `data` indexes a prepared corpus instead, and `add` adds one to the index. Tokens in it that
    the model is not known to have trained on become evidence, never sources. A rebuild indexes
    added text again, unless `drop_added` deletes it. `budget` is the most bytes for the whole
    index, such as "2GB". `shards` are folders, on other disks, over which the lists are spread.
    Under a launcher, the ranks share the work. The same call resumes a build that was stopped.
    `dry_run` only estimates the size, and writes nothing to the run.
    """
    if data is not None and add is not None:
        raise PrismError(
            f"{arg('data')} replaces the index and {arg('add')} extends it. Choose one."
        )
    if drop_added and add is not None:
        raise PrismError(f"{arg('drop_added')} rebuilds the index. Give {arg('add')} afterwards.")
    if batch_rows is not None and batch_rows < 1:
        raise PrismError(f"{arg('batch_rows')} is {batch_rows}. Give 1 or more.")
    most_bytes = None if budget is None else parse_size(budget)
    home = Run(run)
    home.record()
    disks = Disks(shards, home.index_path)
    refuse_unjoined_ranks()
    runtime = Runtime.start(home.precision(), all_ranks=True)
    runtime.each(disks.check)
    lm = load(home.path, device=str(runtime.device))
    lm.model.frozen_bank()
    given = add if data is None else data
    if home.is_export and given is None and (drop_added or not evidence.added_corpora(home)):
        how = arg("data" if drop_added else "add")
        raise PrismError(f"{run} is a model alone, with no text. Give yours with {how}.")

    def take_text() -> Path | None:
        """Under the lock, so that a second job is refused before it has written anything."""
        folder = home.evidence_path
        if dry_run:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        else:
            finish_replacing(home)
            if add is not None and home.index_path.exists():
                current_index(home, lm)
            stack.enter_context(locked(home.path))
        return None if given is None else evidence.corpus_of(given, folder, add is not None).path

    def check_shared() -> None:
        if not home.indexing_path.is_dir():
            raise PrismError(
                f"some ranks cannot see {home.indexing_path}. Use a shared file system."
            )

    with ExitStack() as stack:
        path = runtime.leader(take_text)
        text = given if isinstance(given, Corpus) else Corpus(path) if path else None
        added = [] if drop_added else evidence.added_corpora(home)
        if text is not None:
            check_tokenizer(text, lm)
            if add is not None and all(one.fingerprint != text.fingerprint for one in added):
                added.append(text)
        # Only a dry run can meet an older index here, and it estimates a whole new one.
        extends = add is not None and home.index_path.exists() and is_current(index_manifest(home))
        old = Index.of(home, lm) if extends else None
        is_default = data is None and old is None
        parts = _parts(home, lm, added if is_default or text is None else [text], old, is_default)
        blocks = Blocks(home.indexing_path, lm, parts, runtime, batch_rows)
        code_bytes = choose_code_bytes(code_bytes, lm, blocks.tokens, old)
        estimate = runtime.leader(
            partial(_announce, blocks, code_bytes, most_bytes, disks, dry_run)
        )
        if dry_run:
            return estimate
        if parts:
            runtime.leader(partial(blocks.begin, old.coding if old else code_bytes))
            runtime.each(check_shared)
            blocks.encode()
            if _is_own_model(home, lm):
                write_changes(home, lm.model, runtime)
            writer = Writer(blocks, home.pointer_to, old.manifest if old else None, added, disks)
            writer.write(
                home.index_path, runtime.leader(lambda: _trained_tokens(home, lm)), most_bytes
            )
        return runtime.leader(lambda: _finish(home, drop_added, disks))


def _is_own_model(run: Run, lm: LanguageModel) -> bool:
    return lm.model.fingerprint() == run.record()["model_fingerprint"]


def _parts(
    run: Run, lm: LanguageModel, texts: list[Corpus], old: Index | None, is_default: bool
) -> list[Part]:
    """`is_default` includes the run's own text. Each position is in one part at most."""
    exposures = run.exposures()
    covered = [segment.part for segment in old.segments] if old else []
    parts = []
    if is_default and not run.is_export:
        parts = plan_parts(exposures, None, []) if exposures else [_fitted(run, texts)]
    for text in texts:
        parts += plan_parts(exposures, whole_text(run, lm, text), covered + parts)
    if not run.is_export and not _is_own_model(run, lm):
        log.warning(
            f"{run.model_path} is not the model that this run trained, so nothing is known "
            "about its training text. All of the index is evidence."
        )
        parts = [Part(part.sequences, part.positions, trained=False) for part in parts]
    for part in parts:
        check_tokenizer(part.sequences.corpus, lm)
    return parts


def _fitted(run: Run, texts: list[Corpus]) -> Part:
    """A converted model's training text is unknown. What its bank was fitted on is evidence."""
    [fitted] = run.fitted()
    part = Part(fitted.sequences, fitted.positions(), trained=False)
    if not texts and not fitted.times.all():
        log.info(
            f"This is the text that the bank was fitted on. For all: "
            f"{arg('add', str(fitted.corpus.path))}"
        )
    return part


def _trained_tokens(run: Run, lm: LanguageModel) -> int:
    by_corpus: dict[str, PositionSet] = defaultdict(PositionSet.of)
    for exposure in run.exposures() if _is_own_model(run, lm) else []:
        by_corpus[exposure.corpus.fingerprint] |= exposure.positions()
    return sum(positions.size for positions in by_corpus.values())


def _announce(
    blocks: Blocks, code_bytes: int, budget: int | None, disks: Disks, dry_run: bool
) -> dict[str, Any]:
    tokens = blocks.tokens
    size = min(estimated_bytes(blocks.lm, blocks.parts, code_bytes), budget or 2**63)
    # The blocks and the merged lists stand side by side for a moment.
    width = min(blocks.lm.model.config.hidden_size, MOST_PASSAGE_DIMENSIONS)
    working = (
        size
        + tokens * (code_bytes + 2 * WORD + WORD // SPACING)
        + tokens // PASSAGE_TOKENS * (passage_bytes(blocks.prototypes, width) + 5 * FILED)
    )
    if not dry_run:
        _check_room(blocks, working, min(size, tokens * (code_bytes + WORD)), disks)
    if not tokens:
        log.info("The index has all this text already.")
    elif not dry_run:
        log.info(f"Indexing {tokens:,} tokens, in about {size_text(size)}.")
    return {"tokens": tokens, "bytes": size, "working_bytes": working, "estimate": True}


def _check_room(blocks: Blocks, working: int, in_lists: int, disks: Disks) -> None:
    """Several folders may be on one disk. What an earlier attempt wrote needs no new room."""
    home = blocks.folder.parent
    share = in_lists // max(1, len(disks.folders))
    needs = [(home, working - share * len(disks.folders)), *((one, share) for one in disks.folders)]
    needs += [(path, -path.stat().st_size) for path in files_in(blocks.folder)]
    by_disk: Counter[int] = Counter()
    for path, size in needs:
        by_disk[path.stat().st_dev] += size
    for folder in (home, *disks.folders):
        if (needed := by_disk[folder.stat().st_dev]) > (free := shutil.disk_usage(folder).free):
            raise PrismError(
                f"indexing {blocks.tokens:,} tokens needs {size_text(needed)}, and {folder} has "
                f"{size_text(free)} free. Make room, use more disks with {arg('shards')}, or index "
                f"part of the text with {arg('data')}."
            )


def _finish(run: Run, drop_added: bool, disks: Disks) -> dict[str, Any]:
    remove(run.indexing_path)
    remove(run.path / MIGRATING)
    disks.sweep()
    segments = index_manifest(run)["segments"]
    if drop_added:
        evidence.delete_unused(run)
    tokens = sum(segment["tokens"] for segment in segments)
    trained = sum(segment["tokens"] for segment in segments if segment["trained"])
    return {
        "tokens": tokens,
        "trained_tokens": trained,
        "evidence_tokens": tokens - trained,
        "entries": sum(segment["entries"] for segment in segments),
        "worth_kept": sum(s.get("worth_kept", 1) * s["tokens"] for s in segments) / tokens,
        "anchor_spacing": max(segment.get("anchor_spacing", 1) for segment in segments),
        "bytes": folder_bytes(run.index_path),
    }


def passing_index(
    lm: LanguageModel,
    part: Part,
    folder: Path,
    runtime: Runtime,
    like: Index | None = None,
    exposures: tuple[Exposure, ...] = (),
) -> Index:
    """An index that no run keeps. With `like`, it has that one's geometry and codes.

    However little text there is, codes are as short as a large index's, so trials pay for them.
    """
    blocks = Blocks(folder / "blocks", lm, [part], runtime)
    blocks.begin(like.coding if like else _usual_code_bytes(lm))
    blocks.encode()
    Writer(blocks, lambda corpus: {}, None).write(folder / "index", blocks.tokens, None)
    return Index(folder / "index", lm, lambda pointer: part.sequences.corpus, exposures)


def whole_text(run: Run, lm: LanguageModel, text: Corpus) -> Sequences:
    """Both splits, cut as the run would read them."""
    spans = [text.train_span, text.heldout_span]
    return Sequences(
        text, spans, run.context(lm.context), bool(text.conversations), run.is_pretrained()
    )


def _usual_code_bytes(lm: LanguageModel) -> int:
    return 16 if lm.model.config.hidden_size <= 128 else 24


def choose_code_bytes(asked: int | None, lm: LanguageModel, tokens: int, old: Index | None) -> int:
    width = lm.model.config.hidden_size
    if asked is not None and asked not in CODE_SIZES:
        raise PrismError(
            f"{arg('code_bytes')} is {asked}. Give a multiple of 8, up to {CODE_SIZES[-1]}."
        )
    if old is not None:
        frozen = old.coding.codebook.code_bytes
        if asked not in (None, frozen):
            raise PrismError(
                f"this index has codes of {frozen} bytes. Leave out {arg('code_bytes')}."
            )
        return frozen
    if tokens < _FEWEST_FOR_SHORT_CODES:
        return asked or next((size for size in CODE_SIZES if size > width), CODE_SIZES[-1])
    return asked or _usual_code_bytes(lm)


def estimated_bytes(lm: LanguageModel, parts: list[Part], code_bytes: int) -> int:
    bank = lm.model.frozen_bank()
    vocabulary = lm.model.config.vocab_size
    lists, width = bank.prototypes_KD.shape
    tokens = sum(part.positions.size for part in parts)
    kept = min(width, MOST_PASSAGE_DIMENSIONS)
    geometry = 4 * (min(tokens, sample_tokens(bank)) * bank.active + width * (2 * width + kept))
    per_segment = 4 * (lists * width + (256 + width) * dimensions_kept(width, code_bytes))
    per_segment += 24 * (lists + vocabulary)
    total: float = geometry if parts else 0
    for part in parts:
        size = part.positions.size
        corpus = part.sequences.corpus
        # Distinct pairs of token and list grow more slowly than the text does.
        slices = min(size, 17 * size**0.73, lists * vocabulary)
        # Each document's last passage is half empty.
        passages = size * (1 / passage_tokens(corpus) + len(corpus) / corpus.token_count / 2)
        total += per_segment + size * (code_bytes + WORD + WORD / SPACING)
        total += slices * slice_dtype(lists).itemsize + passages * passage_bytes(lists, kept)
    return int(total)
