"""`influence`: which text made this token more likely?

For query token q and an entry t with the same next token y:

    score = error_q · error_t · w_y · (0.1 + cos(q, t))

It imitates the largest term of a damped influence function on the output layer.
"""

import numpy as np
import torch
from torch import Tensor

from attribution.hits import Findings, Hits
from attribution.index import Index, Segment
from attribution.whitening import errors
from prism.language_model import LanguageModel

# A frequent token matches a constant share of any corpus, so the work on it must be bounded.
ENTRIES_PER_TOKEN = 1000
_DAMPING = 0.1


def token_weights(squared_errors_V: np.ndarray) -> np.ndarray:
    """`w_y`: a token that was predicted wrongly in many places owes less to each of them."""
    return (squared_errors_V + _DAMPING * squared_errors_V.mean()) ** -0.5


@torch.no_grad()
def influence(
    lm: LanguageModel, index: Index, states_TD: Tensor, targets: list[int], exhaustive: bool
) -> Findings:
    errors_T = errors(states_TD, lm.output_VD, torch.tensor(targets, device=states_TD.device))
    vectors = index.whitening.vectors(states_TD, errors_T).cpu().numpy()
    nearest_TK = lm.bank().cosines(states_TD).argsort(descending=True).cpu().numpy()
    # Adding evidence to an index must not change what its sources score.
    basis = [segment for segment in index.segments if segment.part.trained] or index.segments
    weights_V = token_weights(np.sum([segment.squared_errors_V for segment in basis], axis=0))
    findings = Findings(unmatched=set(range(len(targets))))
    for place, token in enumerate(targets):
        for number, segment in enumerate(index.segments):
            if count := int(segment.counts_V[token]):
                most = count if exhaustive else min(count, ENTRIES_PER_TOKEN)
                positions, products = _probe(
                    segment, vectors[place], nearest_TK[place], token, most
                )
                findings.hits.append(Hits(number, positions, products * weights_V[token]))
                findings.unmatched.discard(place)
                if len(positions) < count:
                    findings.bounded.add(place)
    return findings


def _probe(
    segment: Segment, vector: np.ndarray, nearest_K: np.ndarray, token: int, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """Read the token's entries from the nearest lists outward, until there are `most`."""
    positions, products = [], []
    start, found = 0, 0
    step = len(nearest_K) if most == segment.counts_V[token] else 4
    while found < most and start < len(nearest_K):
        some, scores = segment.lists.search(vector, nearest_K[start : start + step], token, most)
        positions.append(some)
        products.append(scores)
        found += len(some)
        start += step
        step = start
    return np.concatenate(positions), np.concatenate(products)
