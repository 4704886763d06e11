"""`similarity`: which contexts does this one resemble?

Each active prototype has a share of the prediction: its contribution to the token's logit, among
those that raise it. The share is spread over the prototype's contexts that lie nearest to the
query, in proportion to their cosines. So a token hands out a score of at most 1.
"""

import torch
from torch import Tensor

from attribution.hits import Findings, Hits
from attribution.index import Index
from attribution.neighbourhoods import MOST_DECODED, nearest_contexts
from prism.explanation import centred_rows, contributions
from prism.language_model import LanguageModel

CONTEXTS_PER_PROTOTYPE = 3
_SHORTLIST = 6


@torch.no_grad()
def similarity(
    lm: LanguageModel, index: Index, states_TD: Tensor, targets: list[int], exhaustive: bool
) -> Findings:
    bank = lm.bank()
    mixture = bank.mixture(states_TD)
    rows_TD = centred_rows(lm.output_VD, torch.tensor(targets, device=states_TD.device))
    raising_Tk = contributions(bank, mixture, rows_TD).clamp(min=0)
    places, slots = raising_Tk.nonzero(as_tuple=True)
    shares = (raising_Tk / raising_Tk.sum(-1, keepdim=True))[places, slots].tolist()
    prototypes = mixture.ids[places, slots].tolist()
    shortlist = MOST_DECODED if exhaustive else _SHORTLIST
    findings = Findings(unmatched=set(range(len(targets))))
    for number, segment in enumerate(index.segments):
        found = nearest_contexts(lm, index, segment, prototypes, states_TD[places], shortlist)
        for place, share, near in zip(places.tolist(), shares, found, strict=True):
            cosines = near.cosines[near.cosines > 0][:CONTEXTS_PER_PROTOTYPE]
            if len(cosines):
                scores = share * cosines / cosines.sum()
                findings.hits.append(Hits(number, near.positions[: len(cosines)], scores))
                findings.unmatched.discard(place)
    return findings
