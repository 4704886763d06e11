"""`influence`: which text made this token more likely, and which less?

For a token q of the query, and an entry t whose next token is y:

    score = losses_t · e · error_t
            · (output_y · (0.5 + 0.35 cos)²
               + reach_y · (0.2 (cos₊ + overlap)² + 0.6 input_x · same))

`losses_t` is how often t had a loss in training.
`e` is the model's error if y is q, and `−p(y)` if y is one of its rivals.
`same` is 1 if both come straight after the same token x. The three terms imitate a damped
influence function on the output layer, on the layers between, and on the input embeddings.
"""

from dataclasses import replace

import numpy as np
import xxhash
from numpy.lib.stride_tricks import sliding_window_view

from attribution.index.probes import NearestByToken
from attribution.index.search import Entries, Index, widened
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


def influence(index: Index, reading: Reading, scope: Scope) -> Scores:
    probes, errors = probes_of(index, reading, scope)
    directions_TE = index.whitening.directions(reading.states_TD).cpu().numpy()
    overlap = NgramOverlap(reading.query, index.weights.rarity_V, index.tokenizer.separator)
    parts = []
    is_bounded = False
    for entries in index.search(probes, directions_TE, scope.keeps):
        columns = probes.rows.take(entries.probes)
        parts.append(_score(index, entries, columns, errors.take(entries.probes), overlap))
        is_bounded |= entries.is_bounded
    return Scores.joined(parts, is_bounded)


def probes_of(index: Index, reading: Reading, scope: Scope) -> tuple[NearestByToken, np.ndarray]:
    """A probe for each of the query's tokens and for each of their rivals, with its error `e`."""
    query = reading.query
    rows, slots = np.nonzero(reading.rival_probabilities_TR >= _LEAST_RIVAL_PROBABILITY)
    tokens = np.concatenate([query.targets, reading.rivals_TR[rows, slots]])
    own_errors = np.maximum(1 - reading.probabilities_T, LEAST_ERROR)
    errors = np.concatenate([own_errors, -reading.rival_probabilities_TR[rows, slots]])
    weights = np.where(errors > 0, np.maximum(errors, _LEAST_ERROR_READ), errors)
    is_quick = all(
        segment.entries_V[tokens].sum() <= widened(QUICK_ENTRIES, segment, scope.keeps)
        for segment in index.segments
    )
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


def _score(
    index: Index, entries: Entries, columns: np.ndarray, errors: np.ndarray, overlap: "NgramOverlap"
) -> Scores:
    weights = index.weights
    scores = Scores.of(entries.segment, entries.positions, columns, errors)
    windows_NW = entries.segment.corpus.tokens_before(entries.positions, scores.offsets, WINDOW)
    same = windows_NW[:, -1] == overlap.windows_TW[:, -1].take(columns)
    bracket = kernel(
        weights.output_V.take(entries.tokens),
        weights.reach_V.take(entries.tokens),
        entries.cosines.clip(-1, 1),
        overlap.overlaps(columns, windows_NW),
        weights.input_V.take(windows_NW[:, -1]) * same,
    )
    values = entries.segment.losses(entries.positions) * errors * entries.errors * bracket
    return replace(scores, values=values, counts=entries.counts)


class NgramOverlap:
    """How far two contexts share their tokens, read from the corpus itself.

    The last state says what kind of token comes next, and little about whom the sentence is about.
    Training also moves the embeddings of the tokens in the context, which this stands for.

    Each token of a window weighs its rarity, scaled to a unit sum of squares.
    The overlap sums the products of weights over all pairs of equal tokens, up to 1.
    """

    def __init__(self, query: Query, rarity_V: np.ndarray, separator: int) -> None:
        padded = np.concatenate([np.full(WINDOW, separator), query.tokens])
        windows_TW = sliding_window_view(padded, WINDOW)[query.places]
        is_earlier_document = (windows_TW == separator)[:, ::-1].cumsum(1)[:, ::-1] > 0
        # Within a conversation, the separator may be the token that starts or ends a turn.
        self.windows_TW = np.where(is_earlier_document & (not query.is_chat), separator, windows_TW)
        self._squares_V = rarity_V**2
        self._squares_V[separator] = 0
        known, slots = np.unique(self.windows_TW, return_inverse=True)
        # Slot 0 is for the tokens that no window of the query has.
        self._slots = len(known) + 1
        self._slot_V = np.zeros(len(rarity_V), np.int64)
        self._slot_V[known] = np.arange(1, self._slots)
        squares_TW = self._squares_V[self.windows_TW]
        products_TW = squares_TW / self._lengths(squares_TW)[:, None]
        cells = slots.reshape(-1, WINDOW) + 1 + self._slots * np.arange(len(windows_TW))[:, None]
        size = self._slots * len(windows_TW)
        self._table = np.bincount(cells.ravel(), products_TW.ravel(), size).astype(np.float32)

    def overlaps(self, columns: np.ndarray, windows_NW: np.ndarray) -> np.ndarray:
        cells = self._slot_V.take(windows_NW)
        cells += (columns * self._slots)[:, None]
        lengths = self._lengths(self._squares_V.take(windows_NW))
        return np.minimum(self._table.take(cells).sum(1) / lengths, 1)

    @staticmethod
    def _lengths(squares_NW: np.ndarray) -> np.ndarray:
        return np.sqrt(squares_NW.sum(1) + 1e-12)
