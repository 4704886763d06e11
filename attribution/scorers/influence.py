"""`influence`: which text made this token more likely, and which less?

For an asked token q, and an entry t whose next token is y:

    score = e · error_t · (output_y · (0.5 + 0.35 cos)²
                           + max(|e|, 0.5) · reach_y · (0.2 (cos₊ + overlap)² + 0.6 input_x · same))

`e` is the model's error if y is the asked token, and `−0.8 p(y)` if y is one of its rivals.
`same` is 1 if both come straight after the same token x. The three terms imitate a damped
influence function on the output layer, on the layers between, and on the input embeddings.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from attribution.fields import Filter
from attribution.index.geometry import TokenWeights
from attribution.index.search import Index, Segment
from attribution.indexed_model import IndexedModel
from attribution.scorers.asking import Asked, Prediction
from attribution.scorers.probing import Terms, probe, usual_entries
from attribution.scorers.scores import Findings, Hits, Match

_LEAST_RIVAL_PROBABILITY = 0.02
_RIVAL_WEIGHT = 0.8
# Low, or markup that the model predicts perfectly would drown the rest of a question.
_LEAST_ERROR = 0.01
_ENTRIES_AT_ONCE = 1 << 16
WINDOW = 12
_RECENCY = (0.9 ** np.arange(WINDOW)[::-1]).astype(np.float32)
SHORTEST_MATCH = 16
# An entry is followed up if this many tokens before it are the question's too.
SEED_TOKENS = 4
_TOKENS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Scope:
    """What a question may read. `entries` is its bound in each segment; None is the usual one."""

    entries: float | None = None
    filter: Filter | None = None

    @property
    def is_exhaustive(self) -> bool:
        return self.entries == np.inf


class NgramOverlap:
    """Each token of a window weighs `rarity · 0.9^distance`, scaled to a unit sum of squares.

    The overlap sums the products of weights over all pairs of equal tokens, up to 1.
    """

    def __init__(self, asked: Asked, rarity_V: np.ndarray, separator: int) -> None:
        padded = np.concatenate([np.full(WINDOW, separator), asked.tokens])
        windows_TW = sliding_window_view(padded, WINDOW)[asked.places]
        is_earlier_document = (windows_TW == separator)[:, ::-1].cumsum(1)[:, ::-1] > 0
        self.windows_TW = np.where(is_earlier_document, separator, windows_TW)
        self._squares_V = rarity_V**2
        self._squares_V[separator] = 0
        known, slots = np.unique(self.windows_TW, return_inverse=True)
        # Slot 0 is for the tokens that no window of the question has.
        self._slots = len(known) + 1
        self._slot_V = np.zeros(len(rarity_V), np.int64)
        self._slot_V[known] = np.arange(1, self._slots)
        squares_TW = self._squares_V[self.windows_TW]
        products_TW = squares_TW * _RECENCY / self._lengths(squares_TW)[:, None]
        cells = slots.reshape(-1, WINDOW) + 1 + self._slots * np.arange(len(windows_TW))[:, None]
        size = self._slots * len(windows_TW)
        self._table = np.bincount(cells.ravel(), products_TW.ravel(), size).astype(np.float32)

    def overlaps(self, columns: np.ndarray, windows_NW: np.ndarray) -> np.ndarray:
        cells = self._slot_V.take(windows_NW)
        cells += (columns * self._slots)[:, None]
        lengths = self._lengths(self._squares_V.take(windows_NW))
        return np.minimum(_weighted(self._table.take(cells), _RECENCY) / lengths, 1)

    @staticmethod
    def _lengths(squares_NW: np.ndarray) -> np.ndarray:
        return np.sqrt(_weighted(squares_NW, _RECENCY**2) + 1e-12)


def kernel(
    output: np.ndarray,
    errors: np.ndarray,
    reach: np.ndarray,
    cosines: np.ndarray,
    overlaps: np.ndarray,
    inputs: np.ndarray,
) -> np.ndarray:
    """The bracket of the formula. `inputs` is `input_x · same`."""
    pull = reach * np.maximum(np.abs(errors), 0.5)
    between = np.square(np.maximum(cosines, 0) + overlaps)
    return output * np.square(0.5 + 0.35 * cosines) + pull * (0.2 * between + 0.6 * inputs)


def terms_of(prediction: Prediction, index: Index) -> Terms:
    columns, slots = np.nonzero(prediction.rival_probabilities_TR >= _LEAST_RIVAL_PROBABILITY)
    tokens = np.concatenate([prediction.asked.targets, prediction.rivals_TR[columns, slots]])
    own_errors = np.maximum(1 - prediction.probabilities_T, _LEAST_ERROR)
    errors = np.concatenate(
        [own_errors, -_RIVAL_WEIGHT * prediction.rival_probabilities_TR[columns, slots]]
    )
    own = np.arange(len(own_errors))
    return Terms(np.concatenate([own, columns]), tokens, errors, index.weights.typical(tokens))


def influence(indexed: IndexedModel, prediction: Prediction, scope: Scope) -> Findings:
    index, asked = indexed.index, prediction.asked
    terms, cosines_TK = terms_of(prediction, index), prediction.cosines_TK.cpu().numpy()
    wording = NgramOverlap(asked, index.weights.rarity_V, indexed.lm.tokenizer.separator)
    hits, matches, is_bounded = [], [], False
    for segment in index.segments:
        entries = scope.entries or usual_entries(len(asked.places))
        if scope.filter:
            entries *= scope.filter.widening(segment)
        owners, lists, places = probe(segment.lists, terms, cosines_TK, entries)
        is_bounded |= len(owners) < segment.lists.counts_V[terms.tokens].sum()
        found: set[Match] = set()
        for start in range(0, len(owners), _ENTRIES_AT_ONCE):
            part = slice(start, start + _ENTRIES_AT_ONCE)
            read = segment.lists.read(lists[part], places[part], terms.tokens.take(owners[part]))
            some, seeds = _score(
                segment, index.weights, prediction, terms, wording, scope, owners[part], *read
            )
            hits.append(some)
            seed_places = asked.places[some.columns[seeds]]
            found.update(verbatim_matches(segment, asked, some.positions[seeds], seed_places))
        matches += sorted(found, key=lambda match: (match.position, match.place))
    return Findings(hits, matches, bool(is_bounded))


def _score(
    segment: Segment,
    weights: TokenWeights,
    prediction: Prediction,
    terms: Terms,
    wording: NgramOverlap,
    scope: Scope,
    owners: np.ndarray,
    positions: np.ndarray,
    codes: np.ndarray,
) -> tuple[Hits, np.ndarray]:
    """The entries' hits, and those of them that may lie in a verbatim match."""
    corpus, codebook = segment.corpus, segment.lists.codebook
    order = _sorting(positions)
    documents, offsets = corpus.locate(positions.take(order))
    if scope.filter:
        kept = scope.filter.passes(corpus, documents)
        order, documents, offsets = order[kept], documents[kept], offsets[kept]
    owners, positions, codes = owners.take(order), positions.take(order), codes.take(order, 0)
    columns, errors, tokens = (a.take(owners) for a in (terms.columns, terms.errors, terms.tokens))
    windows_NW = corpus.tokens_before(positions, offsets, WINDOW)
    same = windows_NW[:, -1] == wording.windows_TW[:, -1].take(columns)
    bracket = kernel(
        weights.output_V.take(tokens),
        errors,
        weights.reach_V.take(tokens),
        codebook.cosines(prediction.directions_TE, columns, codes).clip(-1, 1),
        wording.overlaps(columns, windows_NW),
        weights.input_V.take(windows_NW[:, -1]) * same,
    )
    scores = errors * codebook.errors(codes) * bracket
    seeds = np.flatnonzero(same & (errors > 0))
    agree = windows_NW[seeds, -SEED_TOKENS:] == wording.windows_TW[columns[seeds], -SEED_TOKENS:]
    return Hits(segment, positions, documents, offsets, columns, scores), seeds[agree.all(1)]


def _sorting(positions: np.ndarray) -> np.ndarray:
    """A stable `argsort`, by way of a plain sort, which is several times faster."""
    keys = positions * _ENTRIES_AT_ONCE + np.arange(len(positions))
    keys.sort()
    return keys & (_ENTRIES_AT_ONCE - 1)


def _weighted(values_NW: np.ndarray, weights_W: np.ndarray) -> np.ndarray:
    # NumPy's own matrix product would start threads that then fight torch's.
    return np.einsum("nw,w->n", values_NW, weights_W)


def verbatim_matches(
    segment: Segment, asked: Asked, positions: np.ndarray, places: np.ndarray
) -> list[Match]:
    """Extend these seeds both ways, within a document and within the segment's own positions."""
    if len(asked.tokens) < SHORTEST_MATCH or len(positions) == 0:
        return []
    corpus, steps = segment.corpus, np.arange(len(asked.tokens))
    found = set()
    for part in np.array_split(
        np.arange(len(positions)), -(-len(positions) * len(steps) // _TOKENS_AT_ONCE)
    ):
        origins, seeds = positions[part] - places[part], places[part, None]
        aligned = origins[:, None] + steps
        agrees = corpus.tokens(aligned.clip(0, corpus.token_count - 1)) == asked.tokens
        agrees &= asked.tokens != corpus.tokenizer.separator
        agrees[agrees] = segment.part.positions.contains(aligned[agrees])
        starts = np.where(~agrees & (steps <= seeds), steps + 1, 0).max(1)
        lengths = np.where(~agrees & (steps >= seeds), steps, len(steps)).min(1) - starts
        long = lengths >= SHORTEST_MATCH
        found |= set(
            zip(*(c[long].tolist() for c in (origins + starts, starts, lengths)), strict=True)
        )
    return [
        Match(segment, int(corpus.locate(np.array(match[:1]))[0][0]), *match) for match in found
    ]
