"""What a search asks the index for, and which entries it reads when it may not read all."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

# A probe with a tiny weight still needs a sample, or its entries would be missing from totals.
_FEWEST_FOR_A_PROBE = 16


@dataclass(frozen=True)
class ByPrototype:
    """A probe for each of these neighbourhoods. It reads at most `limit` entries, evenly spaced."""

    prototypes: np.ndarray
    limit: float


@dataclass(frozen=True)
class ByToken:
    """A probe for each next token. In each list it reads at most `limit` entries, evenly spaced."""

    tokens: np.ndarray
    limit: float


@dataclass(frozen=True)
class NearestByToken:
    """A probe for each next token. They share `limit` entries, by the sizes of their `weights`.

    One that cannot read all orders the lists by its row of `cosines_TK`, and reads `sampled` ranks.
    """

    tokens: np.ndarray
    limit: float
    weights: np.ndarray
    rows: np.ndarray
    cosines_TK: np.ndarray
    seed: int = 0

    def only(self, chosen: np.ndarray) -> "NearestByToken":
        tokens, weights, rows = self.tokens[chosen], self.weights[chosen], self.rows[chosen]
        return replace(self, tokens=tokens, weights=weights, rows=rows)


@dataclass(frozen=True)
class AtPositions:
    """A probe for each of these positions of one segment, which have these next tokens.

    Its entry is sought first in the lists of its row of `likely_NP`. It stands for no other, and is
    not part of any sample, so its count is 0.
    """

    segment: int
    tokens: np.ndarray
    positions: np.ndarray
    likely_NP: np.ndarray
    rows: np.ndarray


Probes = ByPrototype | ByToken | NearestByToken | AtPositions


class Picks(NamedTuple):
    """Items of some groups: each one's group, its rank there, and how many it stands for."""

    groups: np.ndarray
    ranks: np.ndarray
    counts: np.ndarray


def turns(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For groups of these sizes, end to end: each item's group, and its rank there."""
    groups = np.arange(len(sizes)).repeat(sizes)
    return groups, np.arange(len(groups)) - (sizes.cumsum() - sizes).take(groups)


def evenly(sizes: np.ndarray, most: float) -> Picks:
    """From the middle of each gap, or thinning would favour the start of the corpus."""
    taken = np.minimum(sizes, most).astype(np.int64)
    groups, steps = turns(taken)
    counts = (sizes / taken.clip(min=1)).take(groups)
    return Picks(groups, ((steps + 0.5) * counts).astype(np.int64), counts)


def sampled(sizes: np.ndarray, taken: np.ndarray, draw: np.random.Generator) -> Picks:
    """Half of what is `taken` is a group's first items. The rest is a stratified sample of its
    others, one from each of equal parts, so a sum that is weighed by `counts` is unbiased."""
    groups, ranks = turns(taken)
    counts = np.ones(len(ranks))
    nearest = np.where(taken < sizes, taken // 2, taken)
    drawn = np.flatnonzero(ranks >= nearest.take(groups))
    own = groups.take(drawn)
    first = nearest.take(own)
    others = sizes.take(own) - first
    parts = taken.take(own) - first
    starts = first + (ranks[drawn] - first) * others // parts
    ends = first + (ranks[drawn] - first + 1) * others // parts
    ranks[drawn] = draw.integers(starts, ends)
    counts[drawn] = ends - starts
    return Picks(groups, ranks, counts)


def quotas(counts: np.ndarray, weights: np.ndarray, entries: float) -> np.ndarray:
    """In proportion to weight. What a probe has too few entries to use goes to the others."""
    if counts.sum() <= entries:
        return counts
    sizes = np.abs(weights, dtype=np.float64)
    order = (counts / sizes).argsort()
    left = entries - (counts[order].cumsum() - counts[order])
    rates = left / sizes[order][::-1].cumsum()[::-1]
    shares = (rates.max() * sizes + 1e-6).astype(np.int64)
    return np.minimum(counts, shares.clip(min=_FEWEST_FOR_A_PROBE))
