"""`similarity`: which contexts does this one resemble?

Each active prototype has a share of the prediction: its contribution to the token's logit, among
those that raise it. The share is spread over the prototype's contexts that lie nearest to the
query, in proportion to their cosines. So a token hands out a score of at most 1.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from attribution.index.probes import ByPrototype
from attribution.index.search import Index, Keep, Segment
from attribution.scorers.scores import Scope, Scores
from prism.inference.explain import contributions
from prism.inference.reading import Reading

CONTEXTS_PER_PROTOTYPE = 3
_SHORTLIST = 6
_MOST_COMPARED = 20_000


@dataclass(frozen=True)
class Neighbours:
    """`cosines` are between whitened states."""

    positions: np.ndarray
    cosines: np.ndarray


def similarity(index: Index, reading: Reading, scope: Scope) -> Scores:
    mixture, contributions_Tk, _ = contributions(index.bank, index.readout, reading)
    raising_Tk = contributions_Tk.clamp(min=0)
    columns, slots = raising_Tk.nonzero(as_tuple=True)
    shares = (raising_Tk / raising_Tk.sum(-1, keepdim=True))[columns, slots].tolist()
    prototypes = mixture.ids[columns, slots].tolist()
    shortlist = None if scope.is_exhaustive else _SHORTLIST
    has_prompts = any(segment.corpus.conversations for segment in index.segments)
    only = scope.keeps if scope.filter or has_prompts else None
    found, is_bounded = nearest_contexts(
        index, prototypes, reading.states_TD[columns], shortlist, only
    )
    parts = []
    for segment, neighbours in found.items():
        for column, share, near in zip(columns.tolist(), shares, neighbours, strict=True):
            cosines = near.cosines[near.cosines > 0][:CONTEXTS_PER_PROTOTYPE]
            if count := len(cosines):
                values = share * cosines / cosines.sum()
                parts.append(
                    Scores.of(segment, near.positions[:count], np.full(count, column), values)
                )
    return Scores.joined(parts, is_bounded)


def nearest_contexts(
    index: Index,
    prototypes: list[int],
    states_TD: Tensor,
    count: int | None,
    only: Keep | None = None,
) -> tuple[dict[Segment, list[Neighbours]], bool]:
    """For each prototype, entries of its list, nearest to its paired state first.

    `count` of them, or all, are shortlisted by their codes and ranked by states computed anew.
    Also gives whether any entry was left unranked.
    """
    directions_TE = index.whitening.directions(states_TD)
    shortlists: dict[Segment, list[np.ndarray]] = {segment: [] for segment in index.segments}
    is_bounded = False
    for prototype, direction_E in zip(prototypes, directions_TE.cpu().numpy(), strict=True):
        if count is not None and only is None:
            for segment, positions, _ in index.nearest(prototype, direction_E, count):
                shortlists[segment].append(positions)
            is_bounded |= sum(len(s[-1]) for s in shortlists.values()) < index.sizes_K[prototype]
            continue
        # FAISS knows nothing of documents, or of which tokens had a loss.
        probe = ByPrototype(np.array([prototype]), np.inf if count is None else _MOST_COMPARED)
        found = list(index.search(probe, direction_E[None], only))
        for segment, kept in shortlists.items():
            mine = [entries for entries in found if entries.segment is segment]
            positions = np.concatenate([entries.positions for entries in mine])
            rough = np.concatenate([entries.cosines for entries in mine])
            kept.append(positions[np.argsort(-rough, kind="stable")[:count]])
            is_bounded |= mine[0].is_bounded or len(kept[-1]) < len(positions)
    return {
        segment: _ranked(index, segment, some, directions_TE)
        for segment, some in shortlists.items()
    }, bool(is_bounded)


def _ranked(
    index: Index, segment: Segment, shortlists: list[np.ndarray], directions_TE: Tensor
) -> list[Neighbours]:
    wanted = np.concatenate([np.empty(0, np.int64), *shortlists])
    if len(wanted) == 0:
        return [Neighbours(wanted, np.empty(0))] * len(shortlists)
    [exact_NE] = index.exact_directions.at(segment.part, wanted)
    groups = exact_NE.split([len(positions) for positions in shortlists])
    found = []
    for positions, group_NE, direction_E in zip(shortlists, groups, directions_TE, strict=True):
        cosines = (group_NE @ direction_E).cpu().numpy()
        order = np.argsort(-cosines, kind="stable")
        found.append(Neighbours(positions[order], cosines[order]))
    return found
