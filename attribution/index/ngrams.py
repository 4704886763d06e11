"""The table that finds every verbatim span of 16 tokens, whatever the size of the corpus.

It holds a hash of the 13 tokens from every fourth position, so any 16 tokens contain one. A suffix
array's libraries need the text in memory, or a second copy of it and four times this space.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from attribution.index.coverage import Part
from attribution.index.merging import Merge, SortedBlocks, mapped, portion_items
from attribution.index.probes import turns
from prism.run import REBUILD
from prism.storage.files import damaged, new_array, write_rows
from prism.storage.paging import at_random

NGRAMS = "ngrams.npy"
SHORTEST_MATCH = 16
SPACING = 4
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
    corpus = part.sequences.corpus
    positions = np.sort(positions[positions % SPACING == 0])
    hashes = np.zeros(len(positions), np.uint64)
    for step, factor in enumerate(_FACTORS):
        tokens = corpus.tokens(np.minimum(positions + step, corpus.token_count - 1))
        hashes += factor * tokens.astype(np.uint64)
    return np.sort(hashes & ~_position_mask(part) | (positions // SPACING).astype(np.uint64))


def write_ngrams(merge: Merge, blocks: Sequence[Path], part: Part) -> None:
    """Hashes are even, so equal ranges of them are portions."""
    path = merge.folder / NGRAMS
    count = ngram_count(part)
    portions = max(1, count // portion_items(count))
    edges = [(number << 64) // portions for number in range(portions + 1)]
    by_key = SortedBlocks(blocks, None)

    def write(keys: tuple[int, int]) -> None:
        before, found = by_key.read(range(*keys))
        write_rows(path, before, np.sort(found))

    merge.stage(
        "n-grams", lambda: new_array(path, np.dtype("<u8"), count), write, [*pairwise(edges)]
    )


def _agree(part: Part, positions: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Where the part's own text has these tokens. No span goes over the end of a document."""
    corpus = part.sequences.corpus
    agrees = corpus.tokens(positions.clip(0, corpus.token_count - 1)) == tokens
    agrees &= tokens != corpus.tokenizer.separator
    agrees[agrees] = part.positions.contains(positions[agrees])
    return agrees


def _extended(
    part: Part, tokens: np.ndarray, positions: np.ndarray, places: np.ndarray
) -> Iterator[Span]:
    """The long spans around these seeds."""
    steps = np.arange(len(tokens))
    size = max(1, _AT_ONCE // len(steps))
    for first in range(0, len(positions), size):
        seeds = places[first : first + size, None]
        origins = positions[first : first + size] - seeds[:, 0]
        agrees = _agree(part, origins[:, None] + steps, tokens)
        starts = np.where(~agrees & (steps <= seeds), steps + 1, 0).max(1)
        lengths = np.where(~agrees & (steps >= seeds), steps, len(steps)).min(1) - starts
        columns = (
            c[lengths >= SHORTEST_MATCH].tolist() for c in (origins + starts, starts, lengths)
        )
        yield from map(Span, *columns)


class Ngrams:
    """With no `folder`, the table is made in memory."""

    def __init__(self, folder: Path | None, part: Part) -> None:
        self._part = part
        self._mask = _position_mask(part)
        if folder is None:
            self._keys = ngram_keys(part, part.positions.at(np.arange(part.positions.size)))
            return
        self._keys = at_random(mapped(folder / NGRAMS))
        if len(self._keys) != ngram_count(part):
            raise damaged(folder / NGRAMS, "it does not fit the corpus", REBUILD)

    def spans(
        self, tokens: np.ndarray, asked: range, passes: Callable[[np.ndarray], np.ndarray] | None
    ) -> set[Span]:
        """Those that touch the `asked` places, at positions that pass.

        Every 16 tokens that stand in the text lie in one. For tokens that stand in very many
        places, only some places are given.
        """
        found = set[Span]()
        lowest = max(0, asked.start - SHORTEST_MATCH + 1)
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
            seeds, ranks = turns(counts)
            positions = SPACING * (self._keys[firsts[seeds] + ranks] & self._mask).astype(np.int64)
            kept = passes(positions) if passes else slice(None)
            for span in self._followed(tokens, positions[kept], lowest + seeds[kept]):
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
        steps = np.arange(-SPACING, _LENGTH)
        ours = tokens[(places[:, None] + steps).clip(min=0)]
        agrees = _agree(self._part, positions[:, None] + steps, ours)
        pairs = positions * len(tokens) + places
        follows = np.isin(pairs - SPACING * (len(tokens) + 1), pairs) & agrees.all(1)
        is_first = agrees[:, SPACING:].all(1) & ~(follows & (places >= SPACING))
        return _extended(self._part, tokens, positions[is_first], places[is_first])
