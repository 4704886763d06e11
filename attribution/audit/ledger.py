"""Totals over questions, and their bootstrap."""

from typing import Any

import numpy as np

from attribution.audit.results import Total
from attribution.index.stored import Index
from attribution.totals import Grouping

_RESAMPLES = 1000
# A bootstrap of fewer questions than this is far too narrow.
FEWEST_FOR_INTERVALS = 10


class Ledger:
    """Each question's totals, kept without their text."""

    def __init__(self) -> None:
        self._keys: list[np.ndarray] = []
        self._scores: list[np.ndarray] = []

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, keys: np.ndarray, scores: np.ndarray) -> None:
        self._keys.append(keys)
        self._scores.append(scores.astype(np.float32))

    def leading(self, top: int) -> np.ndarray:
        keys, back = np.unique(np.concatenate(self._keys), return_inverse=True)
        shares = np.bincount(back, np.concatenate(list(map(_shares, self._scores))), len(keys))
        best = np.argsort(-shares, kind="stable")[:top]
        return keys[best[shares[best] > 0]]

    def table(self, wanted: np.ndarray) -> np.ndarray:
        """The scores and the shares of these groups, with a row for each question."""
        table = np.zeros((2, len(self), len(wanted)))
        for row, (keys, scores) in enumerate(zip(self._keys, self._scores, strict=True)):
            _, theirs, ours = np.intersect1d(keys, wanted, True, return_indices=True)
            table[:, row, ours] = scores[theirs], _shares(scores)[theirs]
        return table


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
    ledger: Ledger, controls: Ledger, index: Index, grouping: Grouping, trained: bool, top: int
) -> list[Total]:
    keys = ledger.leading(top)
    if len(keys) == 0:
        return []
    scores_QG, shares_QG = ledger.table(keys)
    control_QG = controls.table(keys)[1]
    scores, shares, control = map(_resampled_means, (scores_QG, shares_QG, control_QG), (0, 0, 1))
    ratios = None
    if shares is not None and control is not None:
        ratios = np.divide(shares, control, out=np.where(shares > 0, np.inf, 0), where=control > 0)
    names, sizes = _describe(index, grouping, trained, keys)
    totals = []
    for column, (name, size) in enumerate(zip(names, sizes.tolist(), strict=True)):
        score, share = float(scores_QG[:, column].mean()), float(shares_QG[:, column].mean())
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
    index: Index, grouping: Grouping, trained: bool, keys: np.ndarray
) -> tuple[list[str], np.ndarray]:
    """Each group's name, and the tokens of it that the index covers."""
    order, names, sizes = keys.argsort(), [""] * len(keys), np.zeros(len(keys), np.int64)
    for segment in (segment for segment in index.segments if segment.part.trained == trained):
        corpus, first = segment.corpus, 0
        for _, edges in corpus.hashes_and_edges():
            covered = np.diff(segment.part.positions.count_before(edges))
            rows = np.flatnonzero(covered)
            theirs = grouping.keys(corpus, first + rows, rows)
            listed = np.isin(theirs, keys)
            rows, columns = rows[listed], order[keys[order].searchsorted(theirs[listed])]
            np.add.at(sizes, columns, covered[rows])
            for column, at in zip(*np.unique(columns, return_index=True), strict=True):
                names[column] = names[column] or corpus.document(first + int(rows[at])).id
            first += len(covered)
    field = grouping.field
    return [field.values[key] for key in keys.tolist()] if field else names, sizes
