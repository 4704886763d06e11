"""A prototype's contexts that lie nearest to a state: shortlisted by code, ranked exactly."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from attribution.index import Index, Segment
from prism.language_model import LanguageModel
from prism.ranks import Ranks
from prism.states import rows_at_once, states_at

MOST_DECODED = 20_000


@dataclass(frozen=True)
class Neighbours:
    """Nearest first. `cosines` are between whitened states."""

    positions: np.ndarray
    cosines: np.ndarray


@torch.no_grad()
def nearest_contexts(
    lm: LanguageModel,
    index: Index,
    segment: Segment,
    prototypes: list[int],
    states_TD: Tensor,
    count: int,
) -> list[Neighbours]:
    """For each prototype, up to `count` entries of its list, by nearness to its paired state."""
    directions_TE = index.whitening.directions(states_TD)
    width = directions_TE.shape[1]
    shortlists = []
    for prototype, direction in zip(prototypes, directions_TE.cpu().numpy(), strict=True):
        positions, vectors = segment.lists.decoded(prototype, MOST_DECODED)
        # A stored vector's length is the model's error, which has no part in likeness.
        lengths = np.linalg.norm(vectors[:, :width], axis=1).clip(min=1e-9)
        shortlists.append(
            positions[np.argsort(-(vectors[:, :width] @ direction) / lengths)[:count]]
        )
    wanted = np.concatenate([np.empty(0, np.int64), *shortlists])
    if len(wanted) == 0:
        return [Neighbours(wanted, np.empty(0))] * len(prototypes)
    batch_rows = rows_at_once(segment.part.rows, lm.model.device)
    exact = states_at(
        lm.model.states, segment.part.rows, wanted, batch_rows, Ranks(lm.model.device)
    )
    found = []
    groups = index.whitening.directions(exact).split([len(positions) for positions in shortlists])
    for positions, group, direction in zip(shortlists, groups, directions_TE, strict=True):
        cosines = (group @ direction).cpu().numpy()
        order = np.argsort(-cosines, kind="stable")
        found.append(Neighbours(positions[order], cosines[order]))
    return found
