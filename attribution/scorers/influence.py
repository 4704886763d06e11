"""`influence`: which text made this token more likely, and which less?

For a token q of the query, and an entry t whose next token is y:

    score = losses_t · e · error_t
            · (output_y · (0.5 + 0.35 cos)²
               + reach_y · (0.2 (cos₊ + overlap)² + 0.6 input_x · same))

`losses_t` is how often t had a loss in training.
`e` is the model's error if y is q, and `−p(y)` if y is one of its rivals.
`same` is 1 if both come straight after the same token x. The three terms imitate a damped
influence function on the output layer, on the layers between, and on the input embeddings.

Shape suffixes: N entries, P probes, T the query's tokens, W the tokens before one, V vocabulary.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from numpy.lib.stride_tricks import sliding_window_view

from attribution.index.codebook import Codebook
from attribution.index.probes import AtPositions, ByToken, NearestByToken, turns
from attribution.index.search import Entries, Index, Segment, widened
from attribution.scorers.scores import QUICK_ENTRIES, Scope, Scores
from prism.inference.query import Query
from prism.inference.reading import Reading

# Rivals add to agreement with retraining. Less likely ones add only work.
_LEAST_RIVAL_PROBABILITY = 0.02
# Low, or markup that the model predicts perfectly would drown the rest of a query.
LEAST_ERROR = 0.01
# A memorised token scores little, and is read all the same: it leads to its source's passage.
_LEAST_ERROR_READ = 0.25
# About a clause, which is far enough back to hold its subject.
WINDOW = 12
# Below this many entries, a token's own calls would cost more than sharing saves.
_FEWEST_SHARED = 256
# About 300 MB.
_MOST_KEPT = 1 << 20
_POSITIONS_AT_ONCE = 4096


@dataclass(frozen=True)
class Occurrences:
    """Some entries, with all that no query changes. The values of `places` are losses · error."""

    segment: Segment
    places: Scores
    windows_NW: np.ndarray
    lengths_N: np.ndarray
    inputs_N: np.ndarray
    codes: np.ndarray

    @classmethod
    def of(cls, index: Index, entries: Entries) -> "Occurrences":
        segment = entries.segment
        weights_N = segment.losses(entries.positions).astype(np.float32) * entries.errors
        places = Scores.of(segment, entries.positions, entries.probes, weights_N)
        windows_NW = segment.corpus.tokens_before(entries.positions, places.offsets, WINDOW)
        lengths_N = _lengths(_squares(index).take(windows_NW))
        inputs_N = index.weights.input_V.take(windows_NW[:, -1])
        return cls(segment, places, windows_NW, lengths_N, inputs_N, entries.codes)

    @cached_property
    def lookups(self) -> np.ndarray:
        return Codebook.lookups(self.codes)


class Influence:
    """Most of a query's entries are those of a few common tokens, which other queries ask for too.

    So those entries are kept, and all of a query's probes for such a token are scored together.
    """

    def __init__(self, index: Index) -> None:
        self._index = index
        self._entries_V = np.sum([segment.entries_V for segment in index.segments], axis=0)
        self._kept: dict[int, list[Occurrences]] = {}

    def __call__(self, reading: Reading, scope: Scope) -> Scores:
        index = self._index
        probes, errors = probes_of(index, reading, scope)
        directions_TE = index.whitening.directions(reading.states_TD).cpu().numpy()
        overlap = NgramOverlap(reading.query, index)
        is_shared = self._are_shared(probes, scope)
        parts = []
        for token in np.unique(probes.tokens[is_shared]).tolist():
            own = probes.tokens == token
            columns_P = probes.rows[own]
            for found in self._occurrences(token):
                brackets_PN = self._together(token, found, columns_P, directions_TE, overlap)
                places, factors_PN = found.places, errors[own, None] * brackets_PN
                if scope.filter:
                    is_kept = scope.filter(found.segment, places.positions)
                    places, factors_PN = places.take(is_kept), factors_PN[:, is_kept]
                parts.append(places.for_each(columns_P, factors_PN))
        is_bounded = False
        if not is_shared.all():
            probes, errors = probes.only(~is_shared), errors[~is_shared]
            for entries in index.search(probes, directions_TE, scope.keeps):
                parts.append(self._apart(entries, probes.rows, errors, overlap))
                is_bounded |= entries.is_bounded
        return Scores.joined(parts, is_bounded)

    def at(
        self, reading: Reading, scope: Scope, segment: Segment, positions: np.ndarray
    ) -> Iterator[Scores]:
        """Every pair at these positions, whatever the scope's bound."""
        index = self._index
        probes, errors = probes_of(index, reading, scope)
        directions_TE = index.whitening.directions(reading.states_TD).cpu().numpy()
        overlap = NgramOverlap(reading.query, index)
        order = probes.tokens.argsort()
        for some in np.array_split(positions, -(-len(positions) // _POSITIONS_AT_ONCE)):
            tokens = segment.corpus.tokens(some)
            firsts = probes.tokens.searchsorted(tokens, "left", order)
            at, ranks = turns(probes.tokens.searchsorted(tokens, "right", order) - firsts)
            paired = order[firsts[at] + ranks]
            # A token's own list is nearly always among those of its passage's profile.
            likely_NP = segment.profiles.read(segment.profiles.holding(some))["prototypes"]
            columns = probes.rows[paired]
            asked = AtPositions(segment.number, tokens[at], some[at], likely_NP[at], columns)
            for entries in index.search(asked, directions_TE, scope.keeps):
                yield self._apart(entries, columns, errors[paired], overlap)

    def _are_shared(self, probes: NearestByToken, scope: Scope) -> np.ndarray:
        """None are, if the query may read only a sample."""
        sizes = self._entries_V[probes.tokens]
        is_whole = _reads_all(self._index, probes.tokens, probes.limit, scope)
        return is_whole & (sizes >= _FEWEST_SHARED) & (sizes <= _MOST_KEPT // 2)

    def _occurrences(self, token: int) -> list[Occurrences]:
        kept = self._kept
        if token not in kept:
            if self._entries_V[[token, *kept]].sum() > _MOST_KEPT:
                # A new one, since another thread may be reading the old.
                kept = self._kept = {}
            probe = ByToken(np.array([token]), np.inf)
            found = self._index.search(probe, only=Scope().keeps, with_codes=True)
            kept[token] = [Occurrences.of(self._index, one) for one in found if len(one.positions)]
        return kept[token]

    def _together(
        self,
        token: int,
        found: Occurrences,
        columns_P: np.ndarray,
        directions_TE: np.ndarray,
        overlap: "NgramOverlap",
    ) -> np.ndarray:
        """The brackets of every probe for one token, with every entry of it."""
        weights = self._index.weights
        cosines_PN = self._index.coding.codebook.all_cosines(
            directions_TE[columns_P], found.lookups
        )
        same_PN = overlap.windows_TW[columns_P, -1:] == found.windows_NW[:, -1]
        return kernel(
            weights.output_V[token],
            weights.reach_V[token],
            cosines_PN.clip(-1, 1),
            overlap.with_all(columns_P, found),
            found.inputs_N * same_PN,
        )

    def _apart(
        self, entries: Entries, columns_P: np.ndarray, errors_P: np.ndarray, overlap: "NgramOverlap"
    ) -> Scores:
        """Each entry with the probe that found it."""
        weights = self._index.weights
        found = Occurrences.of(self._index, entries)
        columns_N = columns_P.take(entries.probes)
        same_N = found.windows_NW[:, -1] == overlap.windows_TW[:, -1].take(columns_N)
        bracket_N = kernel(
            weights.output_V.take(entries.tokens),
            weights.reach_V.take(entries.tokens),
            entries.cosines.clip(-1, 1),
            overlap.with_each(columns_N, found),
            found.inputs_N * same_N,
        )
        values_N = found.places.values * errors_P.take(entries.probes) * bracket_N
        return replace(found.places, columns=columns_N, values=values_N, counts=entries.counts)


def _reads_all(index: Index, tokens: np.ndarray, limit: float, scope: Scope) -> bool:
    return all(
        segment.entries_V[tokens].sum() <= widened(limit, segment, scope.keeps)
        for segment in index.segments
    )


def probes_of(index: Index, reading: Reading, scope: Scope) -> tuple[NearestByToken, np.ndarray]:
    """A probe for each of the query's tokens and for each of their rivals, with its error `e`."""
    query = reading.query
    rows, slots = np.nonzero(reading.rival_probabilities_TR >= _LEAST_RIVAL_PROBABILITY)
    tokens = np.concatenate([query.targets, reading.rivals_TR[rows, slots]])
    own_errors = np.maximum(1 - reading.probabilities_T, LEAST_ERROR)
    errors = np.concatenate([own_errors, -reading.rival_probabilities_TR[rows, slots]])
    weights = np.where(errors > 0, np.maximum(errors, _LEAST_ERROR_READ), errors)
    is_quick = _reads_all(index, tokens, QUICK_ENTRIES, scope)
    limit = scope.limit(index, len(query.places), is_quick)
    return NearestByToken(
        tokens,
        limit,
        weights * index.weights.typical(tokens),
        np.concatenate([np.arange(len(query.places)), rows]),
        reading.cosines_TK,
        # A query gets the same answer each time, and different queries' errors are independent.
        seed=xxhash.xxh3_64_intdigest(query.tokens.tobytes() + str(limit).encode()),
    ), errors


def kernel(
    output: np.ndarray,
    reach: np.ndarray,
    cosines: np.ndarray,
    overlaps: np.ndarray,
    inputs: np.ndarray,
) -> np.ndarray:
    """The bracket of the formula. `inputs` is `input_x · same`.

    The numbers were fitted to retraining on `tiny`. Without either term under `reach`, it agrees
    less with retraining, and without `overlaps` it confuses facts that have the same answer.
    """
    between = np.square(np.maximum(cosines, 0) + overlaps)
    return output * np.square(0.5 + 0.35 * cosines) + reach * (0.2 * between + 0.6 * inputs)


class NgramOverlap:
    """How far two contexts share their tokens, read from the corpus itself.

    The last state says what kind of token comes next, and little about whom the sentence is about.
    Training also moves the embeddings of the tokens in the context, which this stands for.

    Each token of a window weighs its rarity, scaled to a unit sum of squares.
    The overlap sums the products of weights over all pairs of equal tokens, up to 1.
    """

    def __init__(self, query: Query, index: Index) -> None:
        separator = index.tokenizer.separator
        padded = np.concatenate([np.full(WINDOW, separator), query.tokens])
        windows_TW = sliding_window_view(padded, WINDOW)[query.places]
        is_earlier_document = (windows_TW == separator)[:, ::-1].cumsum(1)[:, ::-1] > 0
        # Within a conversation, the separator may be the token that starts or ends a turn.
        self.windows_TW = np.where(is_earlier_document & (not query.is_chat), separator, windows_TW)
        squares_V = _squares(index)
        known, slots = np.unique(self.windows_TW, return_inverse=True)
        # Slot 0 is for the tokens that no window of the query has.
        self._slots = len(known) + 1
        self._slot_V = np.zeros(len(squares_V), np.int32)
        self._slot_V[known] = np.arange(1, self._slots)
        squares_TW = squares_V[self.windows_TW]
        products_TW = squares_TW / _lengths(squares_TW)[:, None]
        cells = slots.reshape(-1, WINDOW) + 1 + self._slots * np.arange(len(windows_TW))[:, None]
        size = self._slots * len(windows_TW)
        self._table = np.bincount(cells.ravel(), products_TW.ravel(), size).astype(np.float32)

    def with_each(self, columns_N: np.ndarray, found: Occurrences) -> np.ndarray:
        cells_NW = self._slot_V.take(found.windows_NW) + (columns_N * self._slots)[:, None]
        return np.minimum(self._table.take(cells_NW).sum(1) / found.lengths_N, 1)

    def with_all(self, columns_P: np.ndarray, found: Occurrences) -> np.ndarray:
        """A row for each column."""
        table = torch.from_numpy(self._table.reshape(-1, self._slots)[columns_P].T.copy())
        slots_NW = torch.from_numpy(self._slot_V.take(found.windows_NW))
        sums_PN = F.embedding_bag(slots_NW, table, mode="sum").T.contiguous().numpy()
        return np.minimum(sums_PN / found.lengths_N, 1)


def _squares(index: Index) -> np.ndarray:
    squares_V = index.weights.rarity_V**2
    squares_V[index.tokenizer.separator] = 0
    return squares_V


def _lengths(squares_NW: np.ndarray) -> np.ndarray:
    return np.sqrt(squares_NW.sum(1) + 1e-12)
