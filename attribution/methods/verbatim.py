"""Long runs of a question's tokens that stand in the indexed text exactly as they are.

No score takes part, so text that the model predicts perfectly is found like any other.
"""

import numpy as np

from attribution.index.stored import Segment
from attribution.methods.asking import Asked
from attribution.methods.hits import Match

SHORTEST_MATCH = 16
# An entry is followed up if this many tokens before it are the question's too.
SEED_TOKENS = 4
_TOKENS_AT_ONCE = 1 << 20


def verbatim_matches(
    segment: Segment, asked: Asked, positions: np.ndarray, places: np.ndarray
) -> list[Match]:
    """Extend these seeds both ways, within a document and within the segment's own positions."""
    if len(asked.tokens) < SHORTEST_MATCH or len(positions) == 0:
        return []
    corpus, steps = segment.corpus, np.arange(len(asked.tokens))
    found = set()
    for part in np.array_split(
        np.arange(len(positions)), -(-len(positions) * len(steps) // _TOKENS_AT_ONCE)
    ):
        origins, seeds = positions[part] - places[part], places[part, None]
        aligned = origins[:, None] + steps
        agrees = corpus.tokens(aligned.clip(0, corpus.token_count - 1)) == asked.tokens
        agrees &= asked.tokens != corpus.tokenizer.separator
        agrees[agrees] = segment.part.positions.contains(aligned[agrees])
        starts = np.where(~agrees & (steps <= seeds), steps + 1, 0).max(1)
        lengths = np.where(~agrees & (steps >= seeds), steps, len(steps)).min(1) - starts
        long = lengths >= SHORTEST_MATCH
        found |= set(
            zip(*(c[long].tolist() for c in (origins + starts, starts, lengths)), strict=True)
        )
    return [
        Match(segment, int(corpus.locate(np.array(match[:1]))[0][0]), *match) for match in found
    ]
