"""`similarity`: which contexts does this one resemble?

Each active prototype has a share of the prediction: its contribution to the token's logit, among
those that raise it. The share is spread over the prototype's contexts that lie nearest to the
query, in proportion to their cosines. So a token hands out a score of at most 1.
"""

from functools import partial

import numpy as np

from attribution.indexed_model import IndexedModel
from attribution.scorers.asking import Prediction
from attribution.scorers.influence import Scope, influence
from attribution.scorers.rescoring import MOST_DECODED, nearest_contexts
from attribution.scorers.scores import Findings, Hits

CONTEXTS_PER_PROTOTYPE = 3
_SHORTLIST = 6


def similarity(indexed: IndexedModel, prediction: Prediction, scope: Scope) -> Findings:
    mixture, contributions_Tk, _ = indexed.logit_parts(prediction)
    raising_Tk = contributions_Tk.clamp(min=0)
    columns, slots = raising_Tk.nonzero(as_tuple=True)
    shares = (raising_Tk / raising_Tk.sum(-1, keepdim=True))[columns, slots].tolist()
    prototypes, states_TD = mixture.ids[columns, slots].tolist(), prediction.states_TD[columns]
    shortlist = MOST_DECODED if scope.is_exhaustive else _SHORTLIST
    hits = []
    for segment in indexed.index.segments:
        passes = partial(scope.filter.passes_at, segment.corpus) if scope.filter else None
        found = nearest_contexts(indexed, segment, prototypes, states_TD, shortlist, passes)
        pieces = []
        for column, share, near in zip(columns.tolist(), shares, found, strict=True):
            cosines = near.cosines[near.cosines > 0][:CONTEXTS_PER_PROTOTYPE]
            if count := len(cosines):
                scores = share * cosines / cosines.sum()
                pieces.append((near.positions[:count], np.full(count, column), scores))
        if pieces:
            hits.append(Hits.of(segment, *map(np.concatenate, zip(*pieces, strict=True))))
    return Findings(hits, influence(indexed, prediction, scope).matches, is_bounded=False)
