"""95% intervals. They cover the choice of documents or items, not the seed of training."""

import numpy as np

_Z = 1.959964
_RESAMPLES = 2000
# A bootstrap of fewer than this is far too narrow.
FEWEST_FOR_INTERVALS = 10


def wilson(right: int, count: int) -> list[float]:
    middle = (right + _Z**2 / 2) / (count + _Z**2)
    reach = _Z * (right * (count - right) / count + _Z**2 / 4) ** 0.5 / (count + _Z**2)
    return [max(0.0, middle - reach), min(1.0, middle + reach)]


def ratio_interval(sums: np.ndarray, sizes: np.ndarray) -> list[float] | None:
    """For `sum(sums) / sum(sizes)`, by resampling the units. Pass differences for a paired one."""
    if len(sums) < FEWEST_FOR_INTERVALS:
        return None
    draw = np.random.default_rng(0)
    picks = (draw.integers(len(sums), size=len(sums)) for _ in range(_RESAMPLES))
    ratios = [sums[pick].sum() / sizes[pick].sum() for pick in picks]
    return np.quantile(ratios, [0.025, 0.975]).tolist()
