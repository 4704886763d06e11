"""How predictable a token is from the few before it, in a set of records: their *habits*.

What many records say in the same place, such as a template's words, points to none of them.
"""

from typing import NamedTuple

import numpy as np

from prism.data.corpus import Corpus

CONTEXT = 3
# Added to each context's count, so that what a few records say is no habit.
_PRIOR_COUNT = 4
_FACTOR = np.uint64(0x9E3779B97F4A7C15)


def _keys(windows_NW: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Hashes of each token's contexts of length 0 to 3, without the token and with it."""
    tokens_NW = windows_NW.astype(np.uint64) + np.uint64(1)
    contexts = [np.ones(len(tokens_NW), np.uint64)]
    for back in range(2, CONTEXT + 2):
        contexts.append(contexts[-1] * _FACTOR + tokens_NW[:, -back])
    contexts_NW = np.stack(contexts, 1)
    return contexts_NW, ~contexts_NW * _FACTOR + tokens_NW[:, -1:]


def _chances(contexts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    return (wholes - 1).clip(min=0) / (contexts + _PRIOR_COUNT)


def windows_at(corpus: Corpus, positions: np.ndarray) -> np.ndarray:
    """Each of these tokens, after its context."""
    before = corpus.tokens_before(positions, corpus.locate(positions)[1], CONTEXT)
    return np.column_stack([before, corpus.tokens(positions)])


class Habits(NamedTuple):
    """Sorted hashes of the n-grams that stand more than once, and their counts."""

    keys: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, windows_NW: np.ndarray) -> "Habits":
        keys, counts = np.unique(_keys(windows_NW), return_counts=True)
        return cls(keys[counts > 1], counts[counts > 1])

    def chances(self, windows_NW: np.ndarray) -> np.ndarray:
        """The probability of each window's last token, by whichever context makes it likeliest."""
        return _chances(*map(self._count, _keys(windows_NW))).max(1)

    def chances_later(self, windows_NW: np.ndarray, times_N: np.ndarray) -> np.ndarray:
        """Of a token that came so many times a little after the context in each window."""
        return _chances(self._count(_keys(windows_NW)[0][:, -1]), times_N)

    def choices(self, windows_NW: np.ndarray, vocabulary: int) -> np.ndarray:
        """The probability of every token in the place of each window's last, by that context."""
        contexts_NW, wholes_NW = _keys(windows_NW)
        counts_NW = self._count(contexts_NW)
        best_N = _chances(counts_NW, self._count(wholes_NW)).argmax(1)
        choices_NV = np.zeros((len(best_N), vocabulary), np.float32)
        # A context's n-grams have adjacent keys, from that of token 0 on.
        firsts_NW = wholes_NW - windows_NW[:, -1:].astype(np.uint64)
        for row, best in enumerate(best_N):
            first = firsts_NW[row, best]
            found = slice(*self.keys.searchsorted([first, first + np.uint64(vocabulary)]))
            chances = _chances(counts_NW[row, best], self.counts[found])
            choices_NV[row, self.keys[found] - first] = chances
        return choices_NV

    def _count(self, keys: np.ndarray) -> np.ndarray:
        if not len(self.keys):
            return np.zeros(keys.shape)
        places = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[places] == keys, self.counts[places], 0)
