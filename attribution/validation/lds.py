"""The linear datamodeling score: do summed scores rank subsets of the text as retraining does?

Shape suffixes: H subsets, each a half, Q queries, R training sequences, N retrainings (the subsets,
then repeats).
"""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
import torch

from prism.compute.runtime import Runtime
from prism.compute.states import pass_over
from prism.data.corpus import Corpus
from prism.data.sequences import PositionSet, Sequences
from prism.errors import PrismError, arg
from prism.model.modeling import PrismForCausalLM
from prism.run import Exposure

# Sequences are drawn in spans, so that a query has relatives among the training sequences.
_SPAN_SEQUENCES = 10
_RESAMPLES = 1000
# LDS adds scores up, so it rewards a sharp one. BM25 needs a power of about 3 to show its worth.
POWERS = (0.5, 0.75, 1, 1.5, 2, 3, 4, 6)


class Retrain(Protocol):
    """Trains fresh copies of `start`, for `passes` over the sequences."""

    start: PrismForCausalLM
    passes: int
    from_scratch: bool
    loss: Literal["answers", "all"]

    def __call__(
        self, sequences: Sequences, numbers: np.ndarray, seed: int, runtime: Runtime
    ) -> PrismForCausalLM:
        """On these sequences, in the order that the seed gives."""

    def on_all(self, sequences: Sequences, runtime: Runtime) -> PrismForCausalLM:
        """The model whose outputs are attributed. Its bank must be usable."""


@dataclass(frozen=True)
class Trial:
    """Every sequence is full. `subsets_HR` marks the training sequences of each retraining."""

    training: Sequences
    queries: Sequences
    subsets_HR: np.ndarray


def unseen_positions(corpus: Corpus, exposures: list[Exposure]) -> PositionSet:
    """The documents of which no part, and no exact copy, was trained on."""
    seen = [hashes for exposure in exposures for hashes in exposure.text_hashes()]
    seen_hashes = np.concatenate([np.empty(0, np.uint64), *seen])
    starts, ends = [], []
    for hashes, edges in corpus.hashes_and_edges():
        is_new = ~np.isin(hashes, seen_hashes)
        starts.append(edges[:-1][is_new])
        ends.append(edges[1:][is_new])
    return PositionSet.of(np.concatenate(starts), np.concatenate(ends))


def draw_trial(
    corpus: Corpus,
    positions: PositionSet,
    *,
    rows: int,
    queries: int,
    row_tokens: int,
    halves: int,
    seed: int,
) -> Trial:
    lengths = (positions.ends - positions.starts) // row_tokens * row_tokens
    bounds = np.stack([positions.starts, positions.starts + lengths], 1)[lengths > 0]
    candidates = Sequences(corpus, bounds.tolist(), row_tokens)
    wanted = rows + queries
    if len(candidates) < wanted:
        raise PrismError(
            f"the trial needs {wanted:,} sequences of {row_tokens} tokens that the model has not "
            f"seen, and {corpus.path} has {len(candidates):,}. Give other text with {arg('data')}, "
            f"or lower {arg('rows')} and {arg('queries')}."
        )
    draw = np.random.default_rng(seed)
    spans = -(-len(candidates) // _SPAN_SEQUENCES)
    chosen = draw.choice(spans, min(spans, wanted // _SPAN_SEQUENCES + 2), replace=False)
    numbers = (chosen[:, None] * _SPAN_SEQUENCES + np.arange(_SPAN_SEQUENCES)).flatten()
    numbers = draw.permutation(numbers[numbers < len(candidates)][:wanted])

    def taken(part: np.ndarray) -> Sequences:
        return Sequences(corpus, np.stack(candidates.bounds(np.sort(part)), 1).tolist(), row_tokens)

    subsets_HR = draw.permuted(np.tile(np.arange(rows) < rows // 2, (halves, 1)), axis=1)
    return Trial(taken(numbers[:rows]), taken(numbers[rows:]), subsets_HR)


def sequence_log_likelihoods(
    model: PrismForCausalLM, sequences: Sequences, runtime: Runtime
) -> np.ndarray:
    readout = model.to(runtime.device).readout()
    parts = [
        readout.log_probabilities(part.states_TD, part.targets_T)
        for part in pass_over(model.states, sequences, np.arange(len(sequences)), runtime)
    ]
    return torch.cat(parts).view(len(sequences), -1).double().sum(1).cpu().numpy()


def outcome(trial: Trial, retrain: Retrain, number: int, runtime: Runtime) -> np.ndarray:
    """The queries' log-likelihoods after one retraining.

    Past the last subset they begin again, in new orders. Those repeats measure the noise.
    """
    subset_R = trial.subsets_HR[number % len(trial.subsets_HR)]
    model = retrain(trial.training, np.flatnonzero(subset_R), number + 1, runtime)
    return sequence_log_likelihoods(model, trial.queries, runtime)


def rank_correlations(predicted_HQ: np.ndarray, measured_HQ: np.ndarray) -> np.ndarray:
    """Spearman's, for each query. A constant prediction counts as 0."""
    # Importing it takes most of a second, which no query should wait for.
    from scipy.stats import rankdata

    ranks = (rankdata(values, axis=0) for values in (predicted_HQ, measured_HQ))
    one, other = (part - part.mean(0) for part in ranks)
    sizes = np.sqrt((one**2).sum(0) * (other**2).sum(0))
    return (one * other).sum(0) / np.where(sizes > 0, sizes, 1)


def lds(scores_QR: np.ndarray, subsets_HR: np.ndarray, outcomes_NQ: np.ndarray) -> float:
    return float(rank_correlations(subsets_HR @ scores_QR.T, outcomes_NQ[: len(subsets_HR)]).mean())


def powered(scores_QR: np.ndarray, power: float) -> np.ndarray:
    """Each query's ranking stays as it is."""
    return np.sign(scores_QR) * np.abs(scores_QR, dtype=np.float64) ** power


def chosen_apart(
    candidates: list[np.ndarray], subsets_HR: np.ndarray, outcomes_NQ: np.ndarray
) -> tuple[np.ndarray, list[int]]:
    """Each half of the queries gets its scores from the candidate that is best on the other half.

    It also gives the numbers of those two candidates.
    """
    is_even_Q = np.arange(outcomes_NQ.shape[1]) % 2 == 0
    picks = [
        int(np.argmax([lds(one[other], subsets_HR, outcomes_NQ[:, other]) for one in candidates]))
        for other in (~is_even_Q, is_even_Q)
    ]
    return np.where(is_even_Q[:, None], candidates[picks[0]], candidates[picks[1]]), picks


def resampled_lds(
    scores_QR: np.ndarray, subsets_HR: np.ndarray, outcomes_NQ: np.ndarray
) -> np.ndarray:
    """A bootstrap over subsets and queries. Every method gets the same draws, so they pair."""
    draw = np.random.default_rng(0)
    predicted_HQ = subsets_HR @ scores_QR.T
    values = np.empty(_RESAMPLES)
    for number in range(_RESAMPLES):
        picked = np.ix_(*(draw.integers(size, size=size) for size in predicted_HQ.shape))
        values[number] = rank_correlations(predicted_HQ[picked], outcomes_NQ[picked]).mean()
    return values


def interval(estimate: float, resampled: np.ndarray) -> list[float]:
    """95%, around the estimate: a subset that is drawn twice ties with itself, and shifts ranks."""
    return (estimate + np.quantile(resampled - resampled.mean(), [0.025, 0.975])).tolist()


def noise_ceiling(outcomes_NQ: np.ndarray, subsets: int) -> float:
    """About the correlation that knowing each subset's expected outcome would reach."""
    repeats = outcomes_NQ[subsets:]
    noise_Q = ((repeats - outcomes_NQ[: len(repeats)]) ** 2).mean(0) / 2
    spread_Q = outcomes_NQ[:subsets].var(0, ddof=1).clip(min=1e-30)
    return float(np.sqrt(max(0.0, 1 - (noise_Q / spread_Q).mean())))
