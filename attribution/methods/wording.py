"""How far two contexts share their wording, read from the corpus itself.

The last state says what kind of token comes next, and little about whom the sentence is about.
Training also moves the embeddings of the tokens in the context, which this stands for.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from attribution.methods.asking import Asked

WINDOW = 12
_RECENCY = (0.9 ** np.arange(WINDOW)[::-1]).astype(np.float32)


class Wording:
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


def _weighted(values_NW: np.ndarray, weights_W: np.ndarray) -> np.ndarray:
    # NumPy's own matrix product would start threads that then fight torch's.
    return np.einsum("nw,w->n", values_NW, weights_W)
