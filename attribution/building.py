"""`build_index`: one pass of the model over the text, filing each token under its prototype."""

import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from attribution import entry_ids
from attribution.coverage import Part, plan_parts
from attribution.index import (
    MANIFEST,
    STATISTICS,
    TEMPLATE,
    WHITENING,
    Index,
    check_tokenizer,
    segment_path,
)
from attribution.lists import CODE_BYTES, ListWriter, entry_bytes, train_template
from attribution.whitening import Whitening, errors
from prism.corpus import Corpus
from prism.errors import PrismError
from prism.language_model import LanguageModel, load
from prism.ranks import Ranks
from prism.run import Run
from prism.states import States, pass_over, rows_at_once
from prism.storage import locked, remove, replacing, write_manifest
from prism.terminal import log, progress, size_text

_SAMPLE_TOKENS = 32_768


def build_index(
    run: str | os.PathLike[str],
    *,
    data: Corpus | str | os.PathLike[str] | None = None,
    add: Corpus | str | os.PathLike[str] | None = None,
    batch_rows: int | None = None,
) -> dict[str, Any]:
    """Index exactly the tokens that the run trained on, replacing any index that it has.

    `data` indexes a prepared corpus instead, and `add` adds one to the index. Tokens in it that
    the model is not known to have trained on become evidence, never sources.
    """
    if data is not None and add is not None:
        raise PrismError("--data replaces the index and --add extends it. Choose one.")
    if batch_rows is not None and batch_rows < 1:
        raise PrismError(f"--batch-rows is {batch_rows}. Give 1 or more.")
    home = Run(run)
    manifest = home.finished_manifest()
    lm = load(home.path)
    lm.bank()
    given = add if data is None else data
    text = given if given is None or isinstance(given, Corpus) else Corpus(given)
    if text is not None:
        check_tokenizer(text, lm)
    with locked(home.path):
        fingerprint = lm.model.fingerprint()
        exposures = home.exposures()
        old = Index(home, lm) if add is not None and home.index_path.exists() else None
        covered = [segment.part for segment in old.segments] if old else []
        is_default = data is None and old is None
        context = manifest["config"]["model"]["context"]
        parts = plan_parts(exposures, text, context, covered, is_default)
        if is_default and not exposures:
            parts = _with_fitted_text(home, text, context)
        if fingerprint != manifest["model_fingerprint"]:
            log.warning(
                f"{home.model_path} is not the model that this run trained, so nothing is known "
                "about its training text. All of the index is evidence."
            )
            parts = [Part(part.rows, part.positions, trained=False) for part in parts]
        for part in parts:
            check_tokenizer(part.rows.corpus, lm)
        builder = _Builder(home, lm, batch_rows)
        entries = builder.extend(old, parts) if old else builder.replace(parts)
        _drop_unused_evidence(home, entries)
    return _summary(home, entries)


def _with_fitted_text(run: Run, text: Corpus | None, context: int) -> list[Part]:
    """A converted model's training text is unknown. What its bank was fitted on is evidence."""
    [fitted] = run.fitted()
    part = Part(fitted.rows, fitted.positions(), trained=False)
    if text is None and part.positions.size < fitted.corpus.train_tokens:
        log.info(
            f"This is the text that the bank was fitted on. For all: --add {fitted.corpus.path}"
        )
    return [part, *plan_parts([], text, context, [part], with_training=False)]


class _Builder:
    def __init__(self, run: Run, lm: LanguageModel, batch_rows: int | None) -> None:
        self._run, self._lm = run, lm
        self._ranks = Ranks(lm.model.device)
        self._batch_rows = batch_rows

    def replace(self, parts: list[Part]) -> list[dict[str, Any]]:
        self._announce(parts, CODE_BYTES + 8)
        with replacing(self._run.index_path) as folder:
            folder.mkdir()
            whitening = self._train_codes(folder, parts)
            return self._write_segments(folder, whitening, parts, [])

    def extend(self, index: Index, parts: list[Part]) -> list[dict[str, Any]]:
        self._announce(parts, entry_bytes(self._run.index_path / TEMPLATE))
        entries = index.manifest["segments"]
        return self._write_segments(self._run.index_path, index.whitening, parts, entries)

    def _announce(self, parts: list[Part], bytes_per_token: int) -> None:
        tokens = sum(part.positions.size for part in parts)
        size = tokens * bytes_per_token
        # The shards and the merged file stand side by side for a moment.
        if 2 * size > (free := shutil.disk_usage(self._run.path).free):
            raise PrismError(
                f"indexing {tokens:,} tokens needs {size_text(2 * size)}, and {self._run.path} has "
                f"{size_text(free)} free. Make room, or index part of the text with --data."
            )
        log.info(
            f"Indexing {tokens:,} tokens." if tokens else "The index has all this text already."
        )

    def _states(self, part: Part, share: float = 1.0) -> Iterator[States]:
        """The part's positions, from an even `share` of its rows."""
        rows = part.rows
        numbers = np.flatnonzero(part.positions.touches(*rows.bounds(np.arange(len(rows)))))
        count = min(len(numbers), math.ceil(share * len(numbers)))
        numbers = numbers[np.arange(count) * len(numbers) // count]
        batch_rows = self._batch_rows or rows_at_once(rows, self._ranks.device)
        for states in pass_over(self._lm.model.states, rows, numbers, batch_rows, self._ranks):
            yield states.where(part.positions.contains(states.positions_T))

    @torch.no_grad()
    def _train_codes(self, folder: Path, parts: list[Part]) -> Whitening:
        tokens = sum(part.positions.size for part in parts)
        sample = [
            states for part in parts for states in self._states(part, _SAMPLE_TOKENS / tokens)
        ]
        states_TD = torch.cat([states.states_TD for states in sample])
        targets_T = torch.cat([states.targets_T for states in sample])
        whitening = Whitening.fit(states_TD)
        whitening.save(folder / WHITENING)
        bank = self._lm.bank()
        centroids = bank.centre_D + bank.prototypes_KD
        train_template(
            folder / TEMPLATE,
            whitening.vectors(centroids, torch.ones_like(centroids[:, 0])).cpu().numpy(),
            whitening.vectors(states_TD, errors(states_TD, self._lm.output_VD, targets_T))
            .cpu()
            .numpy(),
            tokens,
        )
        return whitening

    def _write_segments(
        self, folder: Path, whitening: Whitening, parts: list[Part], entries: list[dict[str, Any]]
    ) -> list[dict[str, Any]]:
        """A segment counts only once the manifest, written last, names it."""
        entries = list(entries)
        for part in parts:
            with replacing(segment_path(folder, len(entries))) as partial:
                partial.mkdir()
                self._fill(partial, folder / TEMPLATE, whitening, part)
            entries.append(
                {
                    "corpus": self._run.pointer_to(part.rows.corpus),
                    "spans": part.rows.spans,
                    "context": part.rows.context,
                    "trained": part.trained,
                    "tokens": part.positions.size,
                }
            )
        content = {"model_fingerprint": self._lm.model.fingerprint(), "segments": entries}
        write_manifest(folder / MANIFEST, "index", content)
        return entries

    @torch.no_grad()
    def _fill(self, folder: Path, template: Path, whitening: Whitening, part: Part) -> None:
        bank, output_VD = self._lm.bank(), self._lm.output_VD
        writer = ListWriter(template, folder)
        counts_V, squared_errors_V = np.zeros(len(output_VD), np.int64), np.zeros(len(output_VD))
        done = 0
        with progress("Indexing", part.positions.size) as report:
            for states in self._states(part):
                targets_T = states.targets_T.cpu().numpy()
                errors_T = errors(states.states_TD, output_VD, states.targets_T)
                writer.add(
                    whitening.vectors(states.states_TD, errors_T).cpu().numpy(),
                    entry_ids.pack(targets_T, states.positions_T),
                    bank.nearest(states.states_TD).cpu().numpy(),
                )
                np.add.at(counts_V, targets_T, 1)
                np.add.at(squared_errors_V, targets_T, errors_T.square().double().cpu().numpy())
                done += len(targets_T)
                report(done, f"{done:,} tokens")
        writer.finish()
        statistics = {"counts": counts_V, "squared_errors": squared_errors_V}
        np.savez(folder / STATISTICS, edges=part.positions.edges, allow_pickle=False, **statistics)


def _drop_unused_evidence(run: Run, entries: list[dict[str, Any]]) -> None:
    used = {entry["corpus"]["paths"][0] for entry in entries}
    for folder in list(run.evidence_path.glob("text-*")):
        if folder.relative_to(run.path).as_posix() not in used:
            remove(folder)


def _summary(run: Run, entries: list[dict[str, Any]]) -> dict[str, Any]:
    tokens = sum(entry["tokens"] for entry in entries)
    trained = sum(entry["tokens"] for entry in entries if entry["trained"])
    size = sum(path.stat().st_size for path in run.index_path.rglob("*") if path.is_file())
    return {
        "tokens": tokens,
        "trained_tokens": trained,
        "evidence_tokens": tokens - trained,
        "bytes": size,
    }
