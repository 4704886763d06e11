"""The table that finds every verbatim span of 16 tokens, whatever the size of the corpus.

It holds a hash of the 13 tokens from every fourth position, so any 16 tokens contain one. A suffix
array's libraries need the text in memory, or a second copy of it and four times this space.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from attribution.index.coverage import Part
from attribution.index.lists import mapped
from attribution.index.merge import in_range, portion_items
from prism.run import REBUILD
from prism.storage import damaged, new_array, write_rows

NGRAMS = "ngrams.npy"
SHORTEST_MATCH, SPACING = 16, 4
_LENGTH = SHORTEST_MATCH - SPACING + 1
_FACTORS = np.uint64(0x9E3779B97F4A7C15) ** np.arange(1, _LENGTH + 1, dtype=np.uint64)
# Once a span has been found, this many of the other places where it may stand are still read.
_FIRST_READ = 64
_AT_ONCE = 1 << 18


class Span(NamedTuple):
    """`length` tokens from `position` in the corpus are those from `place` in the query."""

    position: int
    place: int
    length: int


def ngram_count(part: Part) -> int:
    return int(np.diff(-(-part.positions.edges // SPACING))[::2].sum())


def _position_mask(part: Part) -> np.uint64:
    """A key's low bits are its position over the spacing, and the hash has all the others."""
    return np.uint64((1 << (part.sequences.corpus.token_count // SPACING).bit_length()) - 1)


def ngram_keys(part: Part, positions: np.ndarray) -> np.ndarray:
    """For those of these positions that the table holds, sorted."""
    corpus, positions = part.sequences.corpus, np.sort(positions[positions % SPACING == 0])
    hashes = np.zeros(len(positions), np.uint64)
    for step, factor in enumerate(_FACTORS):
        tokens = corpus.tokens(np.minimum(positions + step, corpus.token_count - 1))
        hashes += factor * tokens.astype(np.uint64)
    return np.sort(hashes & ~_position_mask(part) | (positions // SPACING).astype(np.uint64))


class NgramMerge:
    """As `Merge`, for the blocks' keys. Hashes are even, so equal ranges of them are portions."""

    def __init__(self, part: Part, folder: Path) -> None:
        self._count, self._path = ngram_count(part), folder / NGRAMS
        portions = max(1, self._count // portion_items(self._count))
        edges = [(number << 64) // portions for number in range(portions + 1)]
        self.portions = [range(*pair) for pair in pairwise(edges)]

    def begin(self) -> None:
        new_array(self._path, np.dtype("<u8"), self._count)

    def write(self, keys: range, blocks: Iterable[np.ndarray]) -> None:
        before, found = in_range(blocks, None, keys)
        write_rows(self._path, before, np.sort(found))


def extended(
    part: Part, tokens: np.ndarray, positions: np.ndarray, places: np.ndarray
) -> Iterator[Span]:
    """The long spans around these seeds, within a document and within the part's own positions."""
    corpus, steps = part.sequences.corpus, np.arange(len(tokens))
    size = max(1, _AT_ONCE // len(steps))
    for first in range(0, len(positions), size):
        seeds = places[first : first + size, None]
        origins = positions[first : first + size] - seeds[:, 0]
        aligned = origins[:, None] + steps
        agrees = corpus.tokens(aligned.clip(0, corpus.token_count - 1)) == tokens
        agrees &= tokens != corpus.tokenizer.separator
        agrees[agrees] = part.positions.contains(aligned[agrees])
        starts = np.where(~agrees & (steps <= seeds), steps + 1, 0).max(1)
        lengths = np.where(~agrees & (steps >= seeds), steps, len(steps)).min(1) - starts
        columns = (
            c[lengths >= SHORTEST_MATCH].tolist() for c in (origins + starts, starts, lengths)
        )
        yield from map(Span, *columns)


class Ngrams:
    def __init__(self, folder: Path, part: Part) -> None:
        self._keys, self._part, self._mask = mapped(folder / NGRAMS), part, _position_mask(part)
        if len(self._keys) != ngram_count(part):
            raise damaged(folder / NGRAMS, "it does not fit the corpus", REBUILD)

    def spans(
        self, tokens: np.ndarray, asked: range, passes: Callable[[np.ndarray], np.ndarray] | None
    ) -> set[Span]:
        """Those that touch the `asked` places, at positions that pass.

        Every 16 tokens that stand in the text lie in one. For tokens that stand in very many
        places, only some places are given.
        """
        lowest, found = max(0, asked.start - SHORTEST_MATCH + 1), set[Span]()
        near = tokens[lowest : asked.stop + SHORTEST_MATCH - 1]
        if len(near) < SHORTEST_MATCH:
            return found
        hashes = (sliding_window_view(near.astype(np.uint64), _LENGTH) * _FACTORS).sum(1)
        firsts = self._keys.searchsorted(hashes & ~self._mask)
        ends = self._keys.searchsorted(hashes | self._mask, "right")
        # By the place where 16 tokens start. A seed could lie in those of its last few places.
        is_sought = np.zeros(len(tokens), bool)
        is_sought[lowest : lowest + len(near) - SHORTEST_MATCH + 1] = True
        size = _FIRST_READ
        while (firsts < ends).any():
            counts = np.minimum(ends - firsts, size)
            seeds = np.arange(len(counts)).repeat(counts)
            rows = np.arange(len(seeds)) + (firsts - (counts.cumsum() - counts))[seeds]
            positions = SPACING * (self._keys[rows] & self._mask).astype(np.int64)
            kept = passes(positions) if passes else slice(None)
            places, positions = lowest + seeds[kept], positions[kept]
            for span in self._followed(tokens, positions, places):
                found.add(span)
                is_sought[span.place : span.place + span.length - SHORTEST_MATCH + 1] = False
            is_needed = np.convolve(is_sought, np.ones(SPACING))[lowest : lowest + len(hashes)] > 0
            firsts = np.where(is_needed, firsts + counts, ends)
            size = min(4 * size, _AT_ONCE // max(1, int((firsts < ends).sum())))
        return {one for one in found if asked.start - one.length < one.place < asked.stop}

    def _followed(
        self, tokens: np.ndarray, positions: np.ndarray, places: np.ndarray
    ) -> Iterator[Span]:
        """A long span has a seed every few tokens. Only its first is extended over the query."""
        corpus, steps = self._part.sequences.corpus, np.arange(-SPACING, _LENGTH)
        aligned, ours = positions[:, None] + steps, (places[:, None] + steps).clip(min=0)
        agrees = corpus.tokens(aligned.clip(0, corpus.token_count - 1)) == tokens[ours]
        agrees &= (tokens[ours] != corpus.tokenizer.separator) & self._part.positions.contains(
            aligned
        )
        pairs = positions * len(tokens) + places
        follows = np.isin(pairs - SPACING * (len(tokens) + 1), pairs) & agrees.all(1)
        is_first = agrees[:, SPACING:].all(1) & ~(follows & (places >= SPACING))
        return extended(self._part, tokens, positions[is_first], places[is_first])
