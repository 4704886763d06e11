"""From a user's description of a behaviour to its prototypes, and to text that shows it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from attribution.cards import neighbourhood_sizes, spellings, word_counts
from attribution.editing.sample_text import corpus_sequences, sequence_tokens, spread
from attribution.fields import Fields
from attribution.index.lists import spread_over, unpack_ids
from attribution.index.search import Segment
from attribution.indexed_model import IndexedModel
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


def _from_counts(indexed: IndexedModel, counts_K: np.ndarray) -> list[int]:
    others_K = (neighbourhood_sizes(indexed.index) - counts_K).clip(min=0)
    return over_used(counts_K, others_K * counts_K.sum() / max(others_K.sum(), 1), counts_K**0.5)


def _sequences_around(
    indexed: IndexedModel, found: dict[Segment, np.ndarray], tokens: int
) -> list[list[int]]:
    """Each has one of these positions in it, and none overlaps another."""
    length, sequences = sequence_tokens(indexed.lm), []
    for segment, positions in found.items():
        offsets = segment.corpus.locate(positions)[1]
        starts = np.array(
            spread(np.unique(positions - offsets % length).tolist(), tokens // 8), int
        )
        sequences += corpus_sequences(segment.corpus, starts, length)
    return spread(sequences, max(2, tokens // length))


def from_keywords(indexed: IndexedModel, words: str, tokens: int) -> Behaviour:
    counts_K, spelled = word_counts(indexed.lm, indexed.index, words), spellings(indexed.lm, words)
    if not counts_K.any():
        raise PrismError(
            f"none of {arg('keywords')} is in the indexed text. Give others, or use {arg('like')}."
        )

    def has_none(corpus: Corpus, positions: np.ndarray) -> np.ndarray:
        sequences, is_clean = corpus.tokens(positions), np.ones(len(positions), bool)
        for word in (word for word in spelled if len(word) <= sequences.shape[1]):
            is_clean &= ~(
                np.lib.stride_tricks.sliding_window_view(sequences, len(word), 1) == word
            ).all(2).any(1)
        return is_clean

    found = {}
    for segment in indexed.index.segments:
        parts = [np.empty(0, np.int64)]
        for word in spelled:
            stretches = segment.lists.stretches(word[0])
            _, lists, places = spread_over(
                stretches, np.minimum(stretches["size"].astype(int), _SAMPLED_PER_LIST)
            )
            positions = segment.lists.read(lists, places, np.array(word[0]))[0]
            following = (positions[:, None] + np.arange(len(word))).clip(
                max=segment.corpus.token_count - 1
            )
            parts.append(positions[(segment.corpus.tokens(following) == word).all(1)])
        found[segment] = np.concatenate(parts)
    return Behaviour(
        _from_counts(indexed, counts_K), _sequences_around(indexed, found, tokens), has_none
    )


def from_documents(indexed: IndexedModel, where: Mapping[str, Any], tokens: int) -> Behaviour:
    chosen = Fields(indexed.index).filter(where, None)
    if chosen is None:
        raise PrismError(f"{arg('where')} is empty. Give FIELD=VALUE.")
    counts_K, found = np.zeros(len(indexed.bank.prototypes_KD)), {}
    for segment in indexed.index.segments:
        sizes = segment.lists.sizes
        strides = np.maximum(1, -(-sizes // _SAMPLED_PER_LIST))
        ids = [
            segment.lists.ids(number)[::stride] for number, stride in enumerate(strides.tolist())
        ]
        positions = unpack_ids(np.concatenate(ids))[1]
        lists = np.arange(len(ids)).repeat(list(map(len, ids)))
        inside = chosen.passes_at(segment.corpus, positions)
        counts_K += np.bincount(lists[inside], minlength=len(sizes)) * strides
        found[segment] = positions[inside]
    if not counts_K.any():
        raise PrismError("the index holds no token of those documents. Add them with prism index.")

    def is_outside(corpus: Corpus, positions: np.ndarray) -> np.ndarray:
        return ~chosen.passes_at(corpus, positions[:, 0])

    return Behaviour(
        _from_counts(indexed, counts_K), _sequences_around(indexed, found, tokens), is_outside
    )


def from_prototypes(indexed: IndexedModel | None, prototypes: list[int], tokens: int) -> Behaviour:
    """The text that shows it is their neighbourhoods', if there is an index."""
    if indexed is None:
        return Behaviour(prototypes, [])
    found = {
        segment: np.concatenate(
            [segment.lists.sample(one, _SAMPLED_PER_LIST)[0] for one in prototypes]
        )
        for segment in indexed.index.segments
    }
    return Behaviour(prototypes, _sequences_around(indexed, found, tokens))
