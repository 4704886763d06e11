"""`profile`: `influence`, and a bonus for passages that are more like the query than chance allows.

    likeness = 0.55 · cosine of the profiles + 0.15 · (cosine of the mean states)₊²
               + 0.3 · share of the query's words that the passage has
    bonus    = size · max(z² − (2 z₀)², 0) / 200

`z` is the likeness in standard deviations above ordinary passages. `z₀ = √(2 ln N)` is what the
best of N Gaussian draws reaches. `size` is about the influence of a copy of the query.

Shape suffixes: N passages, P prototypes in a profile, L tokens in a passage, T the query's tokens,
E whitened dimensions.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from attribution.index.probes import ByToken
from attribution.index.profiles import (
    CONVERSATION_TOKENS,
    LEVELS,
    PASSAGE_TOKENS,
    PROMPT_WEIGHT,
    Profiles,
    passage_tokens,
    profiles_of,
    state_cosines,
)
from attribution.index.search import Index, Segment
from attribution.scorers.influence import LEAST_ERROR, influence
from attribution.scorers.scores import Scope, Scores, Usage
from prism.query import Query

CONTEXT_TOKENS = PASSAGE_TOKENS


class Shares(NamedTuple):
    state: float
    profile: float
    words: float


# Each finds sources that the others miss. A weak model's states do not tell facts apart.
SHARES = Shares(0.15, 0.55, 0.3)
# More would find no more sources, and would cost agreement with retraining.
BONUS = 1 / 200
# In units of z₀. Likeness has a heavier tail than a Gaussian: a query with no source gets about 2.
USUAL_BEST, STANDS_OUT = 2, 3
_ORDINARY_PASSAGES = 256
# Real sources may be among those, so the likest are left out.
_TRIMMED_SHARE = 1 / 32
_LEAST_SPREAD = 0.005
# Of the passages that are compared: by prototype, by influence, and by the prompt's rare words.
_POSTINGS, _MOST_INFLUENTIAL, _RARE_ENTRIES = 768, 256, 256
_PASSAGES_AT_ONCE = 8192


class Passages(NamedTuple):
    stored_N: np.ndarray
    tokens_NL: np.ndarray
    middles_N: np.ndarray

    @classmethod
    def read(cls, segment: Segment, profiles: Profiles, numbers: np.ndarray) -> "Passages":
        """`numbers` are sorted. A short passage repeats its last token."""
        starts, stored_N = profiles.starts[numbers], profiles.read(numbers)
        sizes = stored_N["tokens"]
        steps = np.minimum(np.arange(sizes.max(initial=1), dtype=np.uint8), sizes[:, None] - 1)
        middles = starts + sizes // 2
        middles = np.where(segment.part.positions.contains(middles), middles, starts)
        return cls(stored_N, segment.corpus.tokens(starts[:, None] + steps), middles)


@dataclass(frozen=True)
class Window:
    """Some of a query's tokens, with those before them, as passages are compared with it.

    `slot_V` numbers its distinct tokens from 1, and `words` has each one's share by that number.
    """

    columns: np.ndarray
    profile_K: np.ndarray
    state_E: np.ndarray
    slot_V: np.ndarray
    words: np.ndarray
    context: np.ndarray

    def likeness(self, passages: Passages) -> np.ndarray:
        stored_N = passages.stored_N
        products_NP = self.profile_K.take(stored_N["prototypes"]) * stored_N["values"]
        count, slots = len(products_NP), len(self.words)
        has = np.zeros(count * slots, np.float32)
        has[self.slot_V.take(passages.tokens_NL) + slots * np.arange(count)[:, None]] = 1
        words_N = np.einsum("ns,s->n", has.reshape(count, slots), self.words)
        states_N = np.square(state_cosines(stored_N, self.state_E).clip(min=0))
        return (
            SHARES.state * states_N
            + SHARES.profile / LEVELS * products_NP.sum(1)
            + SHARES.words * words_N
        )


class Profile:
    """Reads the ordinary passages once, for all later queries."""

    def __init__(self, index: Index) -> None:
        basis = [(one, one.profiles) for one in index.basis if one.profiles is not None]
        count = sum(len(profiles) for _, profiles in basis)
        self._chance = math.sqrt(2 * math.log(max(count, 2)))
        self._ordinary = []
        for segment, profiles in basis:
            taken = min(len(profiles), math.ceil(_ORDINARY_PASSAGES * len(profiles) / count))
            numbers = np.arange(taken) * len(profiles) // taken
            self._ordinary.append(Passages.read(segment, profiles, numbers))
        self._counts_V = index.basis_counts_V
        self._rarity_V = rarity(self._counts_V, self._counts_V.sum() / PASSAGE_TOKENS)

    def __call__(self, index: Index, query: Query, scope: Scope) -> Scores:
        rough = influence(index, query, scope)
        errors_T = np.maximum(1 - query.reading.probabilities_T, LEAST_ERROR)
        sizes_T = errors_T * index.weights.typical(query.targets)
        parts, is_bounded, best = [rough], rough.is_bounded, 0.0
        windows, usage = self.windows(index, query)
        usual = USUAL_BEST * self._chance
        for window in windows:
            mean, spread = self.ordinary(window)
            own = sizes_T[window.columns]
            bonuses_T = BONUS * np.linalg.norm(own) * own / own.sum()
            for segment, numbers in self._candidates(index, window, rough, scope):
                assert segment.profiles is not None
                is_bounded |= not scope.is_exhaustive and len(numbers) < len(segment.profiles)
                for first in range(0, len(numbers), _PASSAGES_AT_ONCE):
                    some = numbers[first : first + _PASSAGES_AT_ONCE]
                    passages = Passages.read(segment, segment.profiles, some)
                    z_N = ((window.likeness(passages) - mean) / spread).clip(min=0)
                    rows = np.flatnonzero(z_N > usual)
                    values_NT = (z_N[rows, None] ** 2 - usual**2) * bonuses_T
                    # Nothing that was compared depends on the first token but the token itself.
                    has_first = passages.tokens_NL[rows] == query.targets[window.columns[0]]
                    values_NT[:, 0] *= has_first.any(1)
                    if segment in index.basis:
                        # A passage that got no bonus is not listed for its likeness.
                        best = z_N[rows[values_NT.any(1)]].max(initial=best)
                    parts.append(_whole(segment, passages.middles_N[rows], window, values_NT))
        return replace(
            Scores.joined(parts, rough.matches, is_bounded),
            usage=usage,
            stands_out=bool(best >= STANDS_OUT * self._chance),
        )

    def windows(self, index: Index, query: Query) -> tuple[list[Window], Usage]:
        """A long completion is compared in parts, none longer than the longest passage."""
        both = query.reading.before, query.reading.mixture
        ids_Tk = torch.cat([mixture.ids for mixture in both]).cpu().numpy()
        weights_Tk = torch.cat([mixture.weights for mixture in both]).cpu().numpy()
        before, count, size = len(both[0].ids), len(query.places), len(index.sizes_K)
        tokens = query.tokens[query.places[0] - before : query.places[-1] + 1]
        states_TD = query.states_TD
        states_TD = (
            states_TD if query.before_TD is None else torch.cat([query.before_TD, states_TD])
        )
        directions_TE = index.geometry.passage_whitening.directions(states_TD).cpu().numpy()
        windows = []
        for columns in np.array_split(np.arange(count), -(-count // CONVERSATION_TOKENS)):
            first = before + columns[0]
            rows = np.arange(max(0, first - CONTEXT_TOKENS), first + len(columns))
            scales = np.where(rows < first, PROMPT_WEIGHT, 1)
            [ids_P], [values_P] = profiles_of(
                np.zeros_like(rows), ids_Tk[rows], scales[:, None] * weights_Tk[rows], size
            )
            profile_K, slot_V = np.zeros(size, np.float32), np.zeros(len(self._counts_V), np.uint8)
            profile_K[ids_P] = values_P
            known, slots = np.unique(tokens[rows], return_inverse=True)
            slot_V[known] = np.arange(1, len(known) + 1)
            words = np.bincount(slots + 1, scales * self._rarity_V[tokens[rows]])
            words = (words / (words.sum() or 1)).astype(np.float32)
            state_E = np.einsum("t,te->e", scales.astype(np.float32), directions_TE[rows])
            state_E /= np.linalg.norm(state_E) or 1
            context = tokens[rows[0] : first]
            windows.append(Window(columns, profile_K, state_E, slot_V, words, context))
        whole_K = np.sum([window.profile_K for window in windows], axis=0)
        scales = np.where(np.arange(len(tokens)) < before, PROMPT_WEIGHT, 1)
        return windows, Usage(whole_K, tokens, ids_Tk, scales[:, None] * weights_Tk)

    def ordinary(self, window: Window) -> tuple[float, float]:
        """The mean and the spread of the likeness of evenly spaced passages."""
        values = np.sort(np.concatenate(list(map(window.likeness, self._ordinary))))
        values = values[: max(1, int(len(values) * (1 - _TRIMMED_SHARE)))]
        return float(values.mean()), max(float(values.std()), _LEAST_SPREAD)

    def _candidates(
        self, index: Index, window: Window, rough: Scores, scope: Scope
    ) -> list[tuple[Segment, np.ndarray]]:
        """For each segment, the sorted numbers of the passages to compare."""
        context, found = np.unique(window.context), []
        context = context[self._counts_V[context].argsort(kind="stable")]
        rare = context[self._counts_V[context].cumsum() <= _RARE_ENTRIES]
        having = list(index.search(ByToken(rare, _RARE_ENTRIES))) if len(rare) else []
        for segment in index.segments:
            if (profiles := segment.profiles) is None:
                continue
            scale = scope.scale(index) * (scope.filter.widening(segment) if scope.filter else 1)
            if len(profiles) <= scale * (_POSTINGS + _MOST_INFLUENTIAL):
                numbers = np.arange(len(profiles))
            else:
                ids_P = np.flatnonzero(window.profile_K)
                positions = [one.positions for one in having if one.segment is segment]
                positions.append(_influential(rough, segment, window, scope.scale(index)))
                using = profiles.using(ids_P, window.profile_K[ids_P], scale * _POSTINGS)
                numbers = np.union1d(using, profiles.holding(np.concatenate(positions)))
            if scope.filter:
                numbers = numbers[scope.filter.passes_at(segment.corpus, profiles.starts[numbers])]
            found.append((segment, numbers))
        return found


def rarity(counts: np.ndarray, passages: float) -> np.ndarray:
    """An inverse document frequency. A token that the text lacks tells no passage from another."""
    return np.log1p(passages / (counts + 1)) * (counts > 0)


def _influential(rough: Scores, segment: Segment, window: Window, scale: float) -> np.ndarray:
    """A position in each of the passages that the window's tokens give most."""
    rows = np.flatnonzero(
        (rough.segments == segment.number)
        & (rough.columns >= window.columns[0])
        & (rough.columns <= window.columns[-1])
        & (rough.values > 0)
    )
    positions = rough.positions.take(rows)
    starts = positions - rough.offsets.take(rows) % passage_tokens(segment.corpus)
    firsts = np.flatnonzero(np.diff(starts, prepend=-1))
    if len(firsts) > (most := math.ceil(scale * _MOST_INFLUENTIAL)):
        # With the root, several tokens count for more than one rare one.
        sums = np.add.reduceat(np.sqrt(rough.values.take(rows)), firsts)
        firsts = firsts[sums.argpartition(-most)[-most:]]
    return positions[firsts]


def _whole(segment: Segment, middles: np.ndarray, window: Window, values_NT: np.ndarray) -> Scores:
    rows, columns = np.nonzero(values_NT)
    scores = Scores.of(segment, middles, middles, middles).take(rows)
    return replace(
        scores,
        columns=window.columns[columns],
        values=values_NT[rows, columns],
        is_whole=np.ones(len(rows), bool),
    )
