"""An entry's id is `token << 40 | position`, so a sorted list groups each token's entries."""

import numpy as np

from prism import limits


def pack(tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
    # Narrower integers shift to zero without a word.
    tokens, positions = tokens.astype(np.int64), positions.astype(np.int64)
    if ((tokens < 0) | (tokens >= limits.VOCABULARY)).any():
        raise ValueError("a token does not fit in an entry's id")
    if ((positions < 0) | (positions >= limits.POSITIONS)).any():
        raise ValueError("a position does not fit in an entry's id")
    return tokens << limits.POSITION_BITS | positions


def unpack(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return ids >> limits.POSITION_BITS, ids & (limits.POSITIONS - 1)
