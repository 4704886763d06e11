"""`prism check`: whether FAISS finds the right neighbours on this machine."""

import numpy as np

from attribution.index.codebook import nearest_neighbours

_NEIGHBOURS = 10


def missed_neighbours(gpu: int | None) -> float:
    """The share that FAISS misses: on the CPU against NumPy, or on a GPU against the CPU."""
    draw = np.random.default_rng(0)
    vectors, queries = (draw.standard_normal((rows, 64), np.float32) for rows in (20_000, 200))
    if gpu is None:
        expected = np.argsort(-(queries @ vectors.T))[:, :_NEIGHBOURS]
    else:
        expected = nearest_neighbours(vectors, queries, _NEIGHBOURS, None)
    found = nearest_neighbours(vectors, queries, _NEIGHBOURS, gpu)
    return 1 - float((found[:, :, None] == expected[:, None, :]).any(-1).mean())
