"""`profile`: `influence`, and a bonus for passages that are more like the query than chance allows.

    likeness = 0.55 · cosine of the profiles + 0.15 · (cosine of the mean states)₊²
               + 0.3 · share of the query's words that the passage has
    bonus    = losses · size · max(z² − (2 z₀)², 0) / 200

`z` is the likeness in standard deviations above ordinary passages. `z₀ = √(2 ln N)` is what the
best of N Gaussian draws reaches. `size` is about the influence of a copy of the query, and
`losses` how often the passage's most trained token had a loss.

Shape suffixes: N passages, P prototypes in a profile, L tokens in a passage, T the query's tokens,
E whitened dimensions.
"""

import math
from collections.abc import Iterator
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
    passage_tokens,
    profiles_of,
    state_cosines,
)
from attribution.index.search import Index, Segment, widened
from attribution.scorers.influence import LEAST_ERROR, Influence
from attribution.scorers.scores import QUICK_ENTRIES, Scope, Scores, Usage, distinct
from prism.inference.reading import Reading

CONTEXT_TOKENS = PASSAGE_TOKENS
# Each finds sources that the others miss. A weak model's states do not tell facts apart.
_PROFILE_SHARE = 0.55
_STATE_SHARE = 0.15
_WORDS_SHARE = 0.3
# More would find no more sources, and would cost agreement with retraining.
BONUS = 1 / 200
# In units of z₀. Likeness has a heavier tail than a Gaussian: a query with no source gets about 2.
USUAL_BEST = 2
STANDS_OUT = 3
_ORDINARY_PASSAGES = 256
# Real sources may be among those, so the likest are left out. With them in, half of a planted
# behaviour's records are not found.
_TRIMMED_SHARE = 1 / 32
# For text whose passages are all alike, where any difference would otherwise stand out.
_LEAST_SPREAD = 0.005
# A query compares a passage for so many entries of its bound. Of those, a share is chosen by
# prototype, a share by influence, and a share at random, to stand for all the others.
_ENTRIES_PER_PASSAGE = 20
_BY_PROTOTYPE = 0.6
_BY_INFLUENCE = 0.2
_AT_RANDOM = 0.2
# So are the passages with the prompt's rarest words, up to this many places.
_RARE_ENTRIES = 256
_PASSAGES_AT_ONCE = 8192


class Passages(NamedTuple):
    """A short passage repeats its last token."""

    stored_N: np.ndarray
    positions_NL: np.ndarray
    tokens_NL: np.ndarray

    @classmethod
    def read(cls, segment: Segment, numbers: np.ndarray) -> "Passages":
        stored_N = segment.profiles.read(numbers)
        sizes = stored_N["tokens"]
        steps = np.minimum(np.arange(sizes.max(initial=1), dtype=np.uint8), sizes[:, None] - 1)
        positions_NL = segment.profiles.starts[numbers][:, None] + steps
        return cls(stored_N, positions_NL, segment.corpus.tokens(positions_NL))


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
        count = len(products_NP)
        slots = len(self.words)
        has = np.zeros(count * slots, np.float32)
        has[self.slot_V.take(passages.tokens_NL) + slots * np.arange(count)[:, None]] = 1
        words_N = np.einsum("ns,s->n", has.reshape(count, slots), self.words)
        states_N = np.square(state_cosines(stored_N, self.state_E).clip(min=0))
        profiles_N = _PROFILE_SHARE / LEVELS * products_NP.sum(1)
        return _STATE_SHARE * states_N + profiles_N + _WORDS_SHARE * words_N


def _mixtures(reading: Reading) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids and weights for the tokens before the query's, and then for its own."""
    both = reading.before, reading.mixture
    return torch.cat([one.ids for one in both]).cpu(), torch.cat(
        [one.weights for one in both]
    ).cpu()


def _parts(index: Index, reading: Reading) -> Iterator[tuple[np.ndarray, ...]]:
    """A long completion is compared in parts, none longer than the longest passage.

    Each has its columns, its rows of the mixtures with their scales, and its profile.
    """
    ids_Tk, weights_Tk = _mixtures(reading)
    count = len(reading.query.places)
    size = len(index.sizes_K)
    for columns in np.array_split(np.arange(count), -(-count // CONVERSATION_TOKENS)):
        first = len(reading.before.ids) + columns[0]
        rows = np.arange(max(0, first - CONTEXT_TOKENS), first + len(columns))
        scales = np.where(rows < first, PROMPT_WEIGHT, 1)
        scaled_Tk = torch.from_numpy(scales[:, None]) * weights_Tk[rows]
        [ids_P], [values_P] = profiles_of(np.zeros_like(rows), ids_Tk[rows], scaled_Tk, size)
        profile_K = np.zeros(size, np.float32)
        profile_K[ids_P] = values_P
        yield columns, rows, scales, profile_K


def usage_of(index: Index, reading: Reading) -> Usage:
    query = reading.query
    before = len(reading.before.ids)
    tokens = query.tokens[query.places[0] - before : query.places[-1] + 1]
    whole_K = np.sum([profile_K for *_, profile_K in _parts(index, reading)], axis=0)
    ids_Tk, weights_Tk = _mixtures(reading)
    scales = np.where(np.arange(len(tokens)) < before, PROMPT_WEIGHT, 1)
    texts = index.tokenizer.whole_texts(tokens.tolist())
    return Usage(whole_K, tokens, texts, ids_Tk.numpy(), scales[:, None] * weights_Tk.numpy())


class Profile:
    """Reads the ordinary passages once, for all later queries."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._influence = Influence(index)
        count = sum(len(segment.profiles) for segment in index.basis)
        self._chance = math.sqrt(2 * math.log(max(count, 2)))
        self._ordinary = []
        for segment in index.basis:
            size = len(segment.profiles)
            taken = min(size, math.ceil(_ORDINARY_PASSAGES * size / count))
            self._ordinary.append(Passages.read(segment, np.arange(taken) * size // taken))
        self._counts_V = index.basis_counts_V
        # An inverse document frequency. A token that the text lacks tells no passage from another.
        passages = self._counts_V.sum() / PASSAGE_TOKENS
        self._rarity_V = np.log1p(passages / (self._counts_V + 1)) * (self._counts_V > 0)

    def __call__(self, reading: Reading, scope: Scope) -> Scores:
        rough = self._influence(reading, scope)
        usage = usage_of(self._index, reading)
        parts = [rough]
        is_bounded = rough.is_bounded
        best = 0.0
        for window in self._windows(reading, usage):
            for segment, numbers, counts, is_all in self._candidates(window, rough, scope):
                is_bounded |= not is_all
                bonuses, likest = self._bonuses(reading, window, segment, numbers, counts)
                parts.append(bonuses)
                if segment in self._index.basis:
                    best = max(best, likest)
        stands_out = best >= STANDS_OUT * self._chance
        return replace(Scores.joined(parts, is_bounded), usage=usage, stands_out=stands_out)

    def at(
        self, reading: Reading, scope: Scope, segment: Segment, positions: np.ndarray
    ) -> Iterator[Scores]:
        """Every pair of the passages that these positions fill, whatever the scope's bound."""
        yield from self._influence.at(reading, scope, segment, positions)
        if scope.filter:
            positions = positions[scope.filter(segment, positions)]
        numbers = np.unique(segment.profiles.holding(positions))
        for window in self._windows(reading, usage_of(self._index, reading)):
            yield self._bonuses(reading, window, segment, numbers, np.zeros(len(numbers)))[0]

    def _bonuses(
        self,
        reading: Reading,
        window: Window,
        segment: Segment,
        numbers: np.ndarray,
        counts: np.ndarray,
    ) -> tuple[Scores, float]:
        """Of these passages, each at one place in it; and the highest `z` that got one."""
        targets_T = reading.query.targets[window.columns]
        errors_T = np.maximum(1 - reading.probabilities_T[window.columns], LEAST_ERROR)
        sizes_T = errors_T * self._index.weights.typical(targets_T)
        bonuses_T = BONUS * np.linalg.norm(sizes_T) * sizes_T / sizes_T.sum()
        mean, spread = self.ordinary(window)
        usual = USUAL_BEST * self._chance

        passages = Passages.read(segment, numbers)
        z_N = (window.likeness(passages) - mean) / spread
        kept = np.flatnonzero(z_N > usual)
        positions_NL = passages.positions_NL[kept]
        losses_NL = np.zeros(positions_NL.shape)
        is_indexed = segment.part.positions.contains(positions_NL)
        losses_NL[is_indexed] = segment.losses(positions_NL[is_indexed])
        values_NT = np.outer(losses_NL.max(1) * (z_N[kept] ** 2 - usual**2), bonuses_T)
        # Nothing that was compared depends on the first token but the token itself.
        values_NT[:, 0] *= (losses_NL * (passages.tokens_NL[kept] == targets_T[0])).any(1)

        rows, columns = np.nonzero(values_NT)
        places = positions_NL[rows, losses_NL.argmax(1)[rows]]
        scores = Scores.of(segment, places, window.columns[columns], values_NT[rows, columns])
        whole = replace(scores, counts=counts[kept[rows]], is_whole=np.ones(len(rows), bool))
        return whole, float(z_N[kept[rows]].max(initial=0))

    def _windows(self, reading: Reading, usage: Usage) -> list[Window]:
        tokens = usage.tokens
        states_TD = torch.cat([reading.before_TD, reading.states_TD])
        directions_TE = self._index.geometry.passage_whitening.directions(states_TD).cpu().numpy()
        windows = []
        for columns, rows, scales, profile_K in _parts(self._index, reading):
            first = rows[-len(columns)]
            slot_V = np.zeros(len(self._counts_V), np.uint8)
            known, slots = np.unique(tokens[rows], return_inverse=True)
            slot_V[known] = np.arange(1, len(known) + 1)
            words = np.bincount(slots + 1, scales * self._rarity_V[tokens[rows]])
            words = (words / (words.sum() or 1)).astype(np.float32)
            state_E = np.einsum("t,te->e", scales.astype(np.float32), directions_TE[rows])
            state_E /= np.linalg.norm(state_E) or 1
            context = tokens[rows[0] : first]
            windows.append(Window(columns, profile_K, state_E, slot_V, words, context))
        return windows

    def ordinary(self, window: Window) -> tuple[float, float]:
        """The mean and the spread of the likeness of evenly spaced passages."""
        values = np.sort(np.concatenate(list(map(window.likeness, self._ordinary))))
        values = values[: max(1, int(len(values) * (1 - _TRIMMED_SHARE)))]
        return float(values.mean()), max(float(values.std()), _LEAST_SPREAD)

    def _candidates(
        self, window: Window, rough: Scores, scope: Scope
    ) -> Iterator[tuple[Segment, np.ndarray, np.ndarray, bool]]:
        """Some passages to compare, how many each stands for, and whether none is left out."""
        index = self._index
        largest = max(len(segment.profiles) for segment in index.segments)
        is_quick = largest * _ENTRIES_PER_PASSAGE <= QUICK_ENTRIES
        limit = scope.limit(index, len(window.columns), is_quick)
        for segment in index.segments:
            most = widened(limit, segment, scope.filter) if scope.filter else limit
            most /= _ENTRIES_PER_PASSAGE
            if is_all := len(segment.profiles) <= most:
                numbers = np.arange(len(segment.profiles))
                counts = np.ones(len(numbers))
            else:
                numbers, counts = self._chosen(segment, window, rough, most)
            if scope.filter:
                kept = scope.filter(segment, segment.profiles.starts[numbers])
                numbers, counts = numbers[kept], counts[kept]
            for first in range(0, max(1, len(numbers)), _PASSAGES_AT_ONCE):
                some = slice(first, first + _PASSAGES_AT_ONCE)
                yield segment, numbers[some], counts[some], is_all

    def _chosen(
        self, segment: Segment, window: Window, rough: Scores, most: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The sorted numbers of the likeliest passages and of a sample, with their counts."""
        profiles = segment.profiles
        context = np.unique(window.context)
        context = context[self._counts_V[context].argsort(kind="stable")]
        rare = context[self._counts_V[context].cumsum() <= _RARE_ENTRIES]
        having = self._index.search(ByToken(rare, _RARE_ENTRIES))
        positions = [entries.positions for entries in having if entries.segment is segment]
        positions.append(_influential(rough, segment, window, math.ceil(most * _BY_INFLUENCE)))
        ids_P = np.flatnonzero(window.profile_K)
        using = profiles.using(ids_P, window.profile_K[ids_P], most * _BY_PROTOTYPE)
        likeliest = np.union1d(using, profiles.holding(np.concatenate(positions)))
        draw = np.random.default_rng([int(most), *window.context, *ids_P])
        drawn = draw.choice(len(profiles), math.ceil(most * _AT_RANDOM), replace=False)
        numbers = np.union1d(likeliest, drawn)
        return numbers, np.where(np.isin(numbers, likeliest), 1, len(profiles) / len(drawn))


def _influential(rough: Scores, segment: Segment, window: Window, most: int) -> np.ndarray:
    """A position in each of the passages that the window's tokens give most."""
    rows = np.flatnonzero(
        (rough.segments == segment.number)
        & (rough.columns >= window.columns[0])
        & (rough.columns <= window.columns[-1])
        & (rough.values > 0)
    )
    positions = rough.positions.take(rows)
    starts = positions - rough.offsets.take(rows) % passage_tokens(segment.corpus)
    firsts, passages = distinct(starts)
    if len(firsts) > most:
        # With the root, several tokens count for more than one rare one.
        sums = np.bincount(passages, np.sqrt(rough.values.take(rows)))
        firsts = firsts[sums.argpartition(-most)[-most:]]
    return positions[firsts]
