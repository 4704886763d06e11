"""What a search asks the index for, whatever its layout on disk."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class ByPrototype:
    """A probe for each of these neighbourhoods. It reads at most `limit` entries, evenly spaced."""

    prototypes: np.ndarray
    limit: float


@dataclass(frozen=True)
class ByToken:
    """A probe for each next token. In each list it reads at most `limit` entries, evenly spaced."""

    tokens: np.ndarray
    limit: float


@dataclass(frozen=True)
class NearestByToken:
    """A probe for each next token, which reads the lists nearest to its row of `cosines_TK` first.

    A frequent token has a constant share of any corpus. So the probes share `limit` entries in
    all, by the sizes of their `weights`. Only one with a positive weight is sure of a few.
    """

    tokens: np.ndarray
    limit: float
    weights: np.ndarray
    rows: np.ndarray
    cosines_TK: np.ndarray


Probes = ByPrototype | ByToken | NearestByToken
