"""Bounding a question's work: which entries of each token to read.

A frequent token has a constant share of any corpus. So a question reads a fixed number of
entries, shared among its terms by weight, and each term reads its nearest lists first.
"""

from dataclasses import dataclass

import numpy as np

from attribution.index.lists import Lists, spread_over

ENTRIES_PER_QUESTION = 12_288
_ENTRIES_PER_TOKEN = 192
_FEWEST_FOR_A_TERM = 16


@dataclass(frozen=True)
class Terms:
    """Each is one token's entries, scored for the asked token in its column.

    Its error is positive for the asked token itself, and negative for a rival. `sizes` are the
    tokens' typical scores.
    """

    columns: np.ndarray
    tokens: np.ndarray
    errors: np.ndarray
    sizes: np.ndarray


def usual_entries(tokens: int) -> int:
    return max(ENTRIES_PER_QUESTION, _ENTRIES_PER_TOKEN * tokens)


def quotas(counts: np.ndarray, weights: np.ndarray, entries: float) -> np.ndarray:
    """In proportion to weight. What a term has too few entries to use goes to the others."""
    if counts.sum() <= entries:
        return counts
    sizes = np.abs(weights, dtype=np.float64)
    order = (counts / sizes).argsort()
    left = entries - (counts[order].cumsum() - counts[order])
    rates = left / sizes[order][::-1].cumsum()[::-1]
    shares = np.minimum(counts, (rates.max() * sizes + 1e-6).astype(np.int64))
    least = np.minimum(counts, _FEWEST_FOR_A_TERM)
    return np.where(shares >= least, shares, least * (weights > 0))


def probe(
    lists: Lists, terms: Terms, cosines_TK: np.ndarray, entries: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The entries to read: each one's term, its list and its place in the list."""
    counts = lists.counts_V[terms.tokens]
    # A memorised token scores little, and is read all the same: verbatim matches are found so.
    errors = np.where(terms.errors > 0, np.maximum(terms.errors, 0.25), terms.errors)
    allowed = quotas(counts, errors * terms.sizes, entries)
    active = np.flatnonzero(allowed)
    counts, allowed, tokens = counts[active], allowed[active], terms.tokens[active]
    firsts, ends = lists.stretch_bounds(tokens)
    chosen = [np.empty(0, np.int64)]
    columns = (firsts, ends, terms.columns[active], np.where(allowed < counts, allowed, 0))
    for first, end, column, quota in zip(*(c.tolist() for c in columns), strict=True):
        if quota:
            chosen.append(first + _nearest(cosines_TK[column].take(lists.homes[first:end]), quota))
        else:
            chosen.append(np.arange(first, end))
    lengths = np.fromiter(map(len, chosen[1:]), np.int64)
    stretches = lists.stretches_at(np.concatenate(chosen))
    sizes = stretches["size"].astype(np.int64)
    before = sizes.cumsum() - sizes
    room = (allowed + before[lengths.cumsum() - lengths]).repeat(lengths) - before
    kept = np.flatnonzero(room > 0)
    owners, in_lists, places = spread_over(stretches.take(kept), np.minimum(sizes, room)[kept])
    return active.repeat(lengths).take(kept).take(owners), in_lists, places


def _nearest(cosines: np.ndarray, count: int) -> np.ndarray:
    """The places of the largest, in order. Every stretch has an entry, so `count` fill a quota."""
    if len(cosines) <= 2 * count:
        return cosines.argsort()[: -count - 1 : -1]
    near = cosines.argpartition(-count)[-count:]
    return near[cosines[near].argsort()[::-1]]
