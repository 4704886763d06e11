"""From a user's description of a behaviour to its prototypes, and to text that shows it."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from attribution.editing.sample_text import corpus_sequences, sequence_tokens, spread
from attribution.fields import Fields, Filter
from attribution.index.probes import ByPrototype
from attribution.index.search import Index, Segment
from attribution.keywords import Keywords
from prism.data.corpus import Corpus
from prism.errors import PrismError, arg

_SAMPLED_PER_LIST = 2000
# Chosen prototypes are at least this many standard errors, and this many times, over-used.
_LEAST_SURPRISE, _LEAST_RATIO = 2.0, 2.0


@dataclass(frozen=True)
class Behaviour:
    """`ranked` has its prototypes, surest first.

    `sequences` show it, and ordinary sequences must `pass`.
    """

    ranked: list[int]
    sequences: list[list[int]]
    passes: Callable[[Corpus, np.ndarray], np.ndarray] | None = None


def over_used(inside_K: np.ndarray, expected_K: np.ndarray, errors_K: np.ndarray) -> list[int]:
    """By a cautious estimate of the ratio, so that a rare prototype does not lead by chance."""
    smoothing = 0.1 * expected_K.mean()
    surely_K = inside_K - _LEAST_SURPRISE * errors_K
    ratios_K = (surely_K + smoothing) / (expected_K + smoothing)
    is_over_K = (surely_K > expected_K) & (inside_K > _LEAST_RATIO * expected_K)
    return [i for i in np.argsort(-ratios_K, kind="stable").tolist() if is_over_K[i]]


def from_usage(like_RK: np.ndarray, unlike_RK: np.ndarray, tokens: tuple[int, int]) -> list[int]:
    """From each sequence's use of each prototype.

    Errors are over sequences, since a sequence repeats itself.
    """
    errors_K = like_RK.std(0) * len(like_RK) ** 0.5 / tokens[0]
    return over_used(like_RK.sum(0) / tokens[0], unlike_RK.sum(0) / tokens[1], errors_K)


def _from_counts(index: Index, counts_K: np.ndarray) -> list[int]:
    others_K = (index.sizes_K - counts_K).clip(min=0)
    return over_used(counts_K, others_K * counts_K.sum() / max(others_K.sum(), 1), counts_K**0.5)


def _sequences_around(
    index: Index, found: dict[Segment, np.ndarray], tokens: int
) -> list[list[int]]:
    """Each has one of these positions in it, and none overlaps another."""
    length, sequences = sequence_tokens(index.lm), []
    for segment, positions in found.items():
        offsets = segment.corpus.locate(positions)[1]
        starts = np.array(
            spread(np.unique(positions - offsets % length).tolist(), tokens // 8), int
        )
        sequences += corpus_sequences(segment.corpus, starts, length)
    return spread(sequences, max(2, tokens // length))


def _sampled(
    index: Index, prototypes: np.ndarray, only: Filter | None
) -> tuple[np.ndarray, dict[Segment, np.ndarray]]:
    """About how many entries of each neighbourhood pass the filter, and the places of a sample."""
    counts_K, found = np.zeros(len(index.sizes_K)), defaultdict(list)
    for entries in index.search(ByPrototype(prototypes, _SAMPLED_PER_LIST), only=only):
        counts_K += np.bincount(entries.prototypes, entries.counts, len(counts_K))
        found[entries.segment].append(entries.positions)
    return counts_K, {segment: np.concatenate(parts) for segment, parts in found.items()}


def from_keywords(index: Index, words: str, tokens: int) -> Behaviour:
    keywords = Keywords(index, words)
    counts_K, found = keywords.search()
    if not counts_K.any():
        raise PrismError(
            f"none of {arg('keywords')} is in the indexed text. Give others, or use {arg('like')}."
        )

    def has_none(corpus: Corpus, positions: np.ndarray) -> np.ndarray:
        return keywords.begin_at(corpus, positions.ravel()).reshape(positions.shape).sum(1) == 0

    return Behaviour(
        _from_counts(index, counts_K), _sequences_around(index, found, tokens), has_none
    )


def from_documents(index: Index, where: Mapping[str, Any], tokens: int) -> Behaviour:
    chosen = Fields(index).filter(where, None)
    if chosen is None:
        raise PrismError(f"{arg('where')} is empty. Give FIELD=VALUE.")
    counts_K, found = _sampled(index, np.arange(len(index.sizes_K)), chosen)
    if not counts_K.any():
        raise PrismError("the index holds no token of those documents. Add them with prism index.")

    def is_outside(corpus: Corpus, positions: np.ndarray) -> np.ndarray:
        return ~chosen.passes_at(corpus, positions[:, 0])

    return Behaviour(
        _from_counts(index, counts_K), _sequences_around(index, found, tokens), is_outside
    )


def from_prototypes(index: Index | None, prototypes: list[int], tokens: int) -> Behaviour:
    """The text that shows it is their neighbourhoods', if there is an index."""
    if index is None:
        return Behaviour(prototypes, [])
    _, found = _sampled(index, np.array(prototypes), None)
    return Behaviour(prototypes, _sequences_around(index, found, tokens))
