"""Many queries totalled by one field, against control queries, with bootstrap intervals."""

import io
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from attribution.aggregate import DECLARED, EDITED, Aggregator
from attribution.index.search import Index
from attribution.results import (
    COLUMNS,
    CSV_ENCODING,
    Attribution,
    Audit,
    CsvRows,
    Total,
    result_rows,
)
from attribution.scorers import MEANINGS
from attribution.scorers.scores import QUICK_ENTRIES
from prism.compute.runtime import in_threads
from prism.data.corpus import Corpus
from prism.errors import PrismError, arg
from prism.inference.query import Query
from prism.storage.files import check_new, creating
from prism.terminal import progress
from prism.uncertainty import FEWEST_FOR_INTERVALS

# An enrichment divides by the controls' share, so even one question gets many of them.
_FEWEST_CONTROLS = 200
_MOST_CONTROLS = 1000
_FEWEST_CONTROL_DOCUMENTS = 30
_RESAMPLES = 1000
# Many queries average their sampling errors away, and the intervals include what is left. So they
# share this many entries, about 20 seconds' work. On Wikipedia the least gave totals to 1%.
_SHARED_ENTRIES = 32 * QUICK_ENTRIES
_FEWEST_ENTRIES = 1 << 17
# The totals that an audit keeps, at 12 bytes each: in all, and at least for each question.
_KEPT_TOTALS = 1 << 25
_FEWEST_KEPT = 1 << 14

_QUESTION_COLUMNS = ("question", "prompt", "completion")
# Some groups' keys, and their totals for one question.
Sums = tuple[np.ndarray, np.ndarray]


class Accumulator:
    """Each question's totals, kept without their text."""

    def __init__(self) -> None:
        self._keys: list[np.ndarray] = []
        self._scores: list[np.ndarray] = []

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, keys: np.ndarray, scores: np.ndarray) -> None:
        self._keys.append(keys)
        self._scores.append(scores.astype(np.float32))

    def leading(self, top: int) -> tuple[np.ndarray, np.ndarray]:
        """The groups with the largest mean share of a question's support, and those shares."""
        keys, back = np.unique(np.concatenate(self._keys), return_inverse=True)
        shares = np.bincount(back, np.concatenate(list(map(_shares, self._scores))), len(keys))
        best = np.argsort(-shares, kind="stable")[:top]
        best = best[shares[best] > 0]
        return keys[best], shares[best] / len(self)

    def table(self, wanted: np.ndarray) -> np.ndarray:
        """The scores and the shares of these groups, with a row for each question."""
        table = np.zeros((2, len(self), len(wanted)))
        for row, (keys, scores) in enumerate(zip(self._keys, self._scores, strict=True)):
            _, theirs, ours = np.intersect1d(keys, wanted, True, return_indices=True)
            table[:, row, ours] = scores[theirs], _shares(scores)[theirs]
        return table


def _thinned(keys: np.ndarray, scores: np.ndarray, most: int) -> Sums:
    """Priority sampling: large totals stay as they are, and a sample stands for the small ones."""
    if len(keys) <= most:
        return keys, scores
    draw = np.random.default_rng(scores[:most].view(np.uint64).sum())
    priorities = np.abs(scores) / (1 - draw.random(len(scores)))
    threshold = np.partition(priorities, -most - 1)[-most - 1]
    kept = priorities > threshold
    return keys[kept], np.sign(scores[kept]) * np.abs(scores[kept]).clip(min=threshold)


@dataclass
class Tally:
    """Of some queries. `verbatim` counts those with a match, and `is_bounded` is true of any.

    `blamed` has the numbers of the documents that any of them blames.
    """

    sources: Accumulator = field(default_factory=Accumulator)
    evidence: Accumulator = field(default_factory=Accumulator)
    verbatim: int = 0
    is_bounded: bool = False
    blamed: set[int] = field(default_factory=set)


def run_audit(
    aggregator: Aggregator,
    queries: list[Query],
    given: list[Query] | None,
    out: str | os.PathLike[str] | None,
) -> Audit:
    """`given` are the user's controls, if any."""
    controls = held_out_controls(aggregator.index, queries) if given is None else given
    asked = accumulate(aggregator, "Auditing", queries, out)
    usual = accumulate(aggregator, "Scoring the controls", controls)
    notes = _notes(aggregator.index, queries, controls, are_ours=given is None)
    if asked.is_bounded:
        notes.append(aggregator.bounded_note())
    if queries[0].readout.editor:
        notes.append(EDITED)
    if any(job.is_declared for segment in aggregator.index.segments for job in segment.exposures):
        notes.append(DECLARED)
    return Audit(
        method=aggregator.scorer.method,
        by=aggregator.by,
        questions=len(queries),
        controls=len(controls),
        verbatim=asked.verbatim,
        sources=summarise(asked.sources, usual.sources, aggregator, trained=True),
        evidence=summarise(asked.evidence, usual.evidence, aggregator, trained=False),
        bounded=asked.is_bounded,
        meaning=MEANINGS[aggregator.scorer.method],
        notes=notes,
    )


def accumulate(
    aggregator: Aggregator,
    label: str,
    queries: list[Query],
    out: str | os.PathLike[str] | None = None,
) -> Tally:
    scope = aggregator.scope
    if scope.entries is None and len(queries) * QUICK_ENTRIES > _SHARED_ENTRIES:
        scope = replace(scope, entries=max(_FEWEST_ENTRIES, _SHARED_ENTRIES // len(queries)))
    most = max(_FEWEST_KEPT, _KEPT_TOTALS // max(1, len(queries)))

    def outcomes(
        batch: list[Query],
    ) -> Iterator[tuple[list[Sums], bool, bool, list[int], Attribution | None]]:
        for reading, scores in aggregator.scorer(batch, scope):
            sums = [aggregator.totals(scores, trained)[:2] for trained in (True, False)]
            is_bounded = scores.is_bounded
            if not scope.is_exhaustive and any(len(keys) > most for keys, _ in sums):
                sums = [_thinned(*pair, most) for pair in sums]
                is_bounded = True
            result = None if out is None else aggregator.result(reading, scores)
            blamed = aggregator.blame(scores).documents if scores.gain else []
            yield sums, bool(scores.matches), is_bounded, blamed, result

    tally = Tally()
    stream = nullcontext() if out is None else streaming(out)
    with stream as write, progress(label, len(queries)) as report:
        for (sources, evidence), is_verbatim, is_bounded, blamed, result in in_threads(
            outcomes, queries
        ):
            tally.sources.add(*sources)
            tally.evidence.add(*evidence)
            tally.verbatim += is_verbatim
            tally.is_bounded |= is_bounded
            tally.blamed.update(blamed)
            if write and result:
                write(result)
            report(len(tally.sources), f"{len(tally.sources):,} questions")
    return tally


def _with_held_out_text(index: Index) -> Corpus | None:
    corpora = (segment.corpus for segment in index.basis)
    return next((one for one in corpora if one.token_count > one.train_tokens), None)


def _are_answers(corpus: Corpus, queries: list[Query]) -> bool:
    return bool(corpus.conversations) and any(query.is_chat for query in queries)


def held_out_controls(index: Index, queries: list[Query]) -> list[Query]:
    """Held-out answers, or spans of held-out text with the questions' own lengths, if any."""
    if (corpus := _with_held_out_text(index)) is None:
        return []
    start, end = corpus.heldout_span
    # They would find themselves.
    if any(s.corpus is corpus and s.part.positions.within(start, end).size for s in index.segments):
        return []
    count = min(max(len(queries), _FEWEST_CONTROLS), _MOST_CONTROLS)
    draw = np.random.default_rng(0)
    controls = []
    if _are_answers(corpus, queries):
        starts, ends, _ = corpus.predicted
        for number in draw.permutation(np.flatnonzero(starts >= start))[:count].tolist():
            if turns := corpus.answer_near(number, ends[number]):
                controls.append(Query.of_tokens(queries[0].readout, *turns, is_chat=True))
        return controls
    for like in (queries[number % len(queries)] for number in range(count)):
        if (length := len(like.tokens) - 1) < end - start:
            tokens = corpus.tokens(draw.integers(start, end - length) + np.arange(length))
            tokens = np.append(like.tokens[:1], tokens)
            controls.append(
                Query(readout=like.readout, tokens=tokens, start=like.start, places=like.places)
            )
    return controls


def _notes(index: Index, queries: list[Query], controls: list[Query], are_ours: bool) -> list[str]:
    notes = []
    if noted := [one for one in queries if one.notes]:
        first = f"question {noted[0].id}: {noted[0].notes[0]}"
        notes.append(f"{len(noted):,} question(s) may not be read as meant. First, {first}")
    if are_ours and controls and (corpus := _with_held_out_text(index)):
        spans = "spans of held-out text, as long as the questions"
        notes.append(
            f"The controls are {'held-out answers' if _are_answers(corpus, queries) else spans}."
        )
        if (count := corpus.manifest["summary"]["heldout_documents"]) < _FEWEST_CONTROL_DOCUMENTS:
            notes.append(
                f"They come from only {count} document(s), so enrichment reflects what those are "
                f"about, and its interval is too narrow. Before you rely on it, give "
                f"{arg('controls')}."
            )
    elif are_ours:
        notes.append(
            f"No held-out text could serve as controls. For enrichment, give {arg('controls')}."
        )
    if min(len(queries), len(controls) or len(queries)) < FEWEST_FOR_INTERVALS:
        notes.append(f"An interval needs at least {FEWEST_FOR_INTERVALS} questions, or controls.")
    return notes


def _shares(scores: np.ndarray) -> np.ndarray:
    support = np.maximum(scores, 0, dtype=np.float64)
    return support / (support.sum() or 1)


def _resampled_means(values_QG: np.ndarray, seed: int) -> np.ndarray | None:
    if (count := len(values_QG)) < FEWEST_FOR_INTERVALS:
        return None
    draw = np.random.default_rng(seed)
    return np.stack(
        [values_QG[draw.integers(count, size=count)].mean(0) for _ in range(_RESAMPLES)]
    )


def _interval(resampled: np.ndarray | None, column: int) -> Any:
    if resampled is None:
        return None
    ends = np.quantile(resampled[:, column], [0.025, 0.975], method="nearest")
    return [float(end) if np.isfinite(end) else None for end in ends]


def summarise(
    accumulator: Accumulator, controls: Accumulator, aggregator: Aggregator, trained: bool
) -> list[Total]:
    keys, _ = accumulator.leading(aggregator.top)
    if len(keys) == 0:
        return []
    scores_QG, shares_QG = accumulator.table(keys)
    control_QG = controls.table(keys)[1]
    scores = _resampled_means(scores_QG, seed=0)
    shares = _resampled_means(shares_QG, seed=0)
    control = _resampled_means(control_QG, seed=1)
    ratios = None
    if shares is not None and control is not None:
        ratios = np.divide(shares, control, out=np.where(shares > 0, np.inf, 0), where=control > 0)
    names, sizes = _describe(aggregator, trained, keys)
    totals = []
    for column, (name, size) in enumerate(zip(names, sizes.tolist(), strict=True)):
        score = float(scores_QG[:, column].mean())
        share = float(shares_QG[:, column].mean())
        usual = float(control_QG[:, column].mean()) if len(controls) else None
        total = Total(
            id=name,
            score=score,
            score_interval=_interval(scores, column),
            share=share,
            share_interval=_interval(shares, column),
            indexed_tokens=size,
            score_per_token=score / size,
            control_share=usual,
            enrichment=share / usual if usual else None,
            enrichment_interval=_interval(ratios, column) if usual else None,
        )
        totals.append(total)
    return totals


def _describe(
    aggregator: Aggregator, trained: bool, keys: np.ndarray
) -> tuple[list[str], np.ndarray]:
    """Each group's name, and the tokens of it that the index covers."""
    order = keys.argsort()
    names = [""] * len(keys)
    sizes = np.zeros(len(keys), np.int64)
    for segment in (one for one in aggregator.index.segments if one.part.trained == trained):
        corpus = segment.corpus
        first = 0
        for _, edges in corpus.hashes_and_edges():
            covered = np.diff(segment.part.positions.count_before(edges))
            rows = np.flatnonzero(covered)
            theirs = aggregator.keys(corpus, first + rows, rows)
            listed = np.isin(theirs, keys)
            rows = rows[listed]
            columns = order[keys[order].searchsorted(theirs[listed])]
            np.add.at(sizes, columns, covered[rows])
            for column, at in zip(*np.unique(columns, return_index=True), strict=True):
                names[column] = names[column] or corpus.document(first + int(rows[at])).id
            first += len(covered)
    if aggregator.field:
        names = [aggregator.field.values[key] for key in keys.tolist()]
    return names, sizes


def check_stream(path: str | os.PathLike[str] | None) -> None:
    if path is not None:
        if Path(path).suffix.lower() not in (".jsonl", ".csv"):
            raise PrismError(
                f"{path} ends in neither .jsonl nor .csv. Choose one for {arg('out')}."
            )
        check_new(path)


@contextmanager
def streaming(path: str | os.PathLike[str]) -> Iterator[Callable[[Attribution], None]]:
    """Each result is on disk as soon as it is known, so a stopped audit keeps what it found."""
    is_csv = Path(path).suffix.lower() == ".csv"
    text = io.StringIO("", newline="")
    rows = CsvRows(text, [*_QUESTION_COLUMNS, *COLUMNS]) if is_csv else None
    with creating(path) as new:
        new.touch()
    with Path(path).open("wb", buffering=0) as file:

        def write(result: Attribution) -> None:
            """All of it or, on a full disk, none of it."""
            if rows:
                values = (result.id, result.prompt, result.completion)
                query = dict(zip(_QUESTION_COLUMNS, values, strict=True))
                rows.write(query | row for row in result_rows(result) or [{"kind": "none"}])
            else:
                print(json.dumps(result.to_dict(), allow_nan=False), file=text)
            whole = file.tell()
            data = text.getvalue().encode(CSV_ENCODING if is_csv and not whole else "utf-8")
            text.seek(0)
            text.truncate()
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError:
                file.truncate(whole)
                raise

        yield write
