"""The linear datamodeling score: do summed scores rank the halves as retraining does?

Shape suffixes: H halves, Q queries, R training rows, N retrainings (the halves, then repeats).
"""

import numpy as np
from scipy.stats import rankdata

_RESAMPLES = 1000


def rank_correlations(predicted_HQ: np.ndarray, measured_HQ: np.ndarray) -> np.ndarray:
    """Spearman's, for each query. A constant prediction counts as 0."""
    ranks = (rankdata(values, axis=0) for values in (predicted_HQ, measured_HQ))
    one, other = (part - part.mean(0) for part in ranks)
    sizes = np.sqrt((one**2).sum(0) * (other**2).sum(0))
    return (one * other).sum(0) / np.where(sizes > 0, sizes, 1)


def lds(scores_QR: np.ndarray, halves_HR: np.ndarray, outcomes_NQ: np.ndarray) -> float:
    return float(rank_correlations(halves_HR @ scores_QR.T, outcomes_NQ[: len(halves_HR)]).mean())


def resampled_lds(
    scores_QR: np.ndarray, halves_HR: np.ndarray, outcomes_NQ: np.ndarray
) -> np.ndarray:
    """A bootstrap over halves and queries. Every method gets the same draws, so they pair."""
    draw, predicted_HQ = np.random.default_rng(0), halves_HR @ scores_QR.T
    values = np.empty(_RESAMPLES)
    for number in range(_RESAMPLES):
        picked = np.ix_(*(draw.integers(size, size=size) for size in predicted_HQ.shape))
        values[number] = rank_correlations(predicted_HQ[picked], outcomes_NQ[picked]).mean()
    return values


def interval(estimate: float, resampled: np.ndarray) -> list[float]:
    """95%, around the estimate: a half that is drawn twice ties with itself, and shifts ranks."""
    return (estimate + np.quantile(resampled - resampled.mean(), [0.025, 0.975])).tolist()


def noise_ceiling(outcomes_NQ: np.ndarray, halves: int) -> float:
    """About the correlation that knowing each half's expected outcome would reach."""
    repeats = outcomes_NQ[halves:]
    noise_Q = ((repeats - outcomes_NQ[: len(repeats)]) ** 2).mean(0) / 2
    spread_Q = outcomes_NQ[:halves].var(0, ddof=1).clip(min=1e-30)
    return float(np.sqrt(max(0.0, 1 - (noise_Q / spread_Q).mean())))
