"""`select`: keep or drop the records behind some questions, as the user gave them."""

import json
import math
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from attribution.attributor import Attributor
from attribution.audit import accumulate
from attribution.index.build import passing_index, whole_text
from attribution.index.coverage import Part
from attribution.index.search import Index, check_tokenizer
from attribution.ledger import LedgerIndex
from attribution.scorers import check_method
from attribution.scorers.scores import QUICK_ENTRIES
from prism.compute.runtime import Runtime
from prism.data.corpus import Corpus
from prism.errors import PrismError, arg
from prism.inference.lm import LanguageModel, load
from prism.inference.query import as_queries
from prism.run import Run
from prism.storage.files import check_new, creating

# A query reads this many entries for each record that is wanted, if that is more than usual.
_ENTRIES_PER_RECORD = 48


def select(
    run: str | os.PathLike[str],
    questions: Iterable[Any],
    out: str | os.PathLike[str],
    *,
    top: int | str | None = None,
    good: Iterable[Any] | None = None,
    drop: bool = False,
    data: Corpus | str | os.PathLike[str] | None = None,
    chat: bool = False,
    max_new_tokens: int | None = None,
    method: str | None = None,
) -> dict[str, Any]:
    """Write the `top` records behind these questions or, with `drop`, all the others.

    `top` is a count, or a share such as "5%". With none, a run that has a base model takes those
    that any question blames, but for the sources of `good` answers. Copies are chosen together. The
    records are the run's own, or those of `data`, a prepared corpus that need not be trained on.
    `questions` are as for `Attributor.audit`. `out` is a new .jsonl file, in the records' order.
    """
    check_out(out)
    check_method(method)
    check_top(top, good is not None, data is not None)
    home = Run(run)
    home.record()
    corpus = home.corpus(data)
    count = 0 if top is None else count_of(top, len(corpus))
    lm = load(home.path)
    queries = as_queries(lm.model, lm.corpus_tokenizer, questions, chat, max_new_tokens)
    if not queries:
        raise PrismError("there are no questions. Give at least one.")
    with tempfile.TemporaryDirectory() as folder:
        if data is not None:
            index = _index_of(home, lm, corpus, Path(folder))
        else:
            index = LedgerIndex(home, lm) if home.has_memory() else Index.of(home, lm)
        attributor = Attributor(home, index)
        if top is None:
            attributor.check_blames(f"without {arg('top')}, this")
            attributor = attributor if good is None else attributor.sparing(good, chat=chat)
        aggregator = attributor.aggregator("document", method=method)
        if top is None and aggregator.scorer.method not in ("change", "ledger"):
            raise PrismError(
                f"{method} blames no record. Give {arg('top')}, or no {arg('method')}."
            )
        if _ENTRIES_PER_RECORD * count > QUICK_ENTRIES:
            scope = replace(aggregator.scope, entries=_ENTRIES_PER_RECORD * count)
            aggregator = replace(aggregator, scope=scope)
        tally = accumulate(aggregator, "Ranking", queries)
        totals = tally.sources if index.has_sources else tally.evidence
        ranked, shares = totals.leading(sys.maxsize)
        notes = _unranked(index, corpus)
    hashes = corpus.hashes(np.arange(len(corpus)))
    if top is None:
        is_blamed = np.isin(ranked, hashes[list(tally.blamed)])
        ranked, shares = ranked[is_blamed], shares[is_blamed]
        if not (count := len(ranked)):
            raise PrismError(
                "no record is to blame for these completions, so nothing was written. To take the "
                f"nearest all the same, give {arg('top')}."
            )
    is_ours = np.isin(ranked, hashes)
    if elsewhere := np.count_nonzero(~is_ours[:count]):
        notes.append(
            f"{elsewhere:,} of the top {count:,} documents are in other text, such as an earlier "
            "run's. They were passed over."
        )
    chosen = ranked[is_ours][:count]
    share_of = dict(zip(chosen.tolist(), shares[is_ours].tolist(), strict=False))
    if len(chosen) == 0:
        raise PrismError("no record supports these completions, so nothing was written.")
    if len(chosen) < count:
        notes.append(f"Only {len(chosen):,} text(s) support these completions.")
    if not corpus.has_records:
        notes.append(
            "This corpus is from before records were kept, so each has its id, text and metadata "
            f"under our names. For your own fields, give the file with {arg('data')}."
        )
    is_chosen = np.isin(hashes, chosen)
    with creating(out) as new, new.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(record_lines(corpus, is_chosen != drop))
    documents: list[dict[str, Any]] = [
        {"id": corpus.document(number).id, "share": share_of[int(hashes[number])]}
        for number in np.flatnonzero(is_chosen).tolist()
    ]
    kept = int(np.count_nonzero(is_chosen != drop))
    return {
        "out": str(out),
        "kept": kept,
        "dropped": len(corpus) - kept,
        "method": aggregator.scorer.method,
        "documents": sorted(documents, key=lambda one: -one["share"]),
        "notes": notes,
    }


def _index_of(run: Run, lm: LanguageModel, corpus: Corpus, folder: Path) -> Index:
    lm.model.frozen_bank()
    check_tokenizer(corpus, lm)
    part = Part.of(whole_text(run, lm, corpus), trained=False)
    like = Index.of(run, lm) if run.index_path.exists() else None
    runtime = Runtime.start(run.precision(), all_ranks=False)
    return passing_index(lm, part, folder, runtime, like=like)


def record_lines(corpus: Corpus, is_kept: np.ndarray) -> Iterator[str]:
    """As JSON Lines, in the order of the user's files."""
    order = corpus.as_read()
    for number in order[is_kept[order]].tolist():
        yield json.dumps(corpus.record(number), ensure_ascii=False) + "\n"


def check_out(out: str | os.PathLike[str]) -> None:
    if Path(out).suffix.lower() != ".jsonl":
        raise PrismError(f"{out} does not end in .jsonl. Choose such a name for {arg('out')}.")
    check_new(out)


def check_top(top: int | str | None, has_good: bool, has_data: bool) -> None:
    if top is None and has_data:
        raise PrismError(f"other text is ranked, and not blamed. Say how much with {arg('top')}.")
    if top is not None and has_good:
        raise PrismError(f"{arg('good')} spares records from blame. Leave out {arg('top')}.")
    if top is not None:
        count_of(top, 1)


def count_of(top: int | str, records: int) -> int:
    match = re.fullmatch(r"(\d{1,12})|(\d{1,3}(?:\.\d+)?) ?%", str(top).strip())
    if not match or not float(match[1] or match[2]) or float(match[2] or 0) > 100:
        raise PrismError(f'{arg("top")} is "{top}". Give a count or a share, such as 50 or 5%.')
    return int(match[1]) if match[1] else math.ceil(float(match[2]) * records / 100)


def _unranked(index: Index, corpus: Corpus) -> list[str]:
    parts = [one.part for one in index.basis if one.corpus.fingerprint == corpus.fingerprint]
    count = 0
    for _, edges in corpus.hashes_and_edges():
        touched = [part.positions.touches(edges[:-1], edges[1:]) for part in parts]
        count += int(np.sum(~np.any([np.zeros(len(edges) - 1), *touched], axis=0)))
    if not count:
        return []
    return [
        f"{count:,} record(s) were held out or never reached, and so were not ranked. To rank "
        f"all, give their file with {arg('data')}."
    ]
