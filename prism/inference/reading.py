"""Running the model on queries: states, and what the bank and the output layer make of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from prism.compute.runtime import by_length
from prism.compute.states import StateFunction
from prism.head.bank import Bank, Mixture
from prism.head.kernels import largest
from prism.inference.query import Query
from prism.model.modeling import PrismForCausalLM

RIVALS = 3
# Queries share the products with the output layer and the bank, which are slow for a few rows.
_TOKENS_TOGETHER = 512


@dataclass(frozen=True, kw_only=True)
class Reading:
    """`states_TD` predict the query's places, and `before_TD` the few places before those.

    `mixture` and `before` are their mixtures. A token's rivals are the likeliest other tokens.
    Edits leave states alone, and act on the probabilities.
    """

    query: Query
    states_TD: Tensor
    before_TD: Tensor
    targets_T: Tensor
    mixture: Mixture
    before: Mixture
    cosines_TK: np.ndarray
    probabilities_T: np.ndarray
    rivals_TR: np.ndarray
    rival_probabilities_TR: np.ndarray
    against: "Reading | None" = None

    @property
    def sides(self) -> list["Reading"]:
        return [self, self.against] if self.against else [self]


@torch.no_grad()
def states_of(
    model: PrismForCausalLM,
    queries: Sequence[Query],
    before: int = 0,
    compute: StateFunction | None = None,
) -> list[Tensor]:
    """The states that predict each query's places, after those of up to `before` earlier places.

    The queries share the model's passes. `compute` gives other states than the final ones.
    """
    context = model.config.max_position_embeddings
    texts = []
    rows = []
    owners = []
    for number, query in enumerate(queries):
        places = query.places - query.first
        places = np.append(np.arange(max(1, places[0] - before), places[0]), places)
        for first, some in windows(places, context):
            texts.append(torch.from_numpy(query.tokens[query.first :][first : some[-1]]))
            rows.append(torch.from_numpy(some - first - 1))
            owners.append(number)
    found = {}
    for batch in by_length(np.array(list(map(len, texts))), model.device):
        tokens_BL = pad_sequence([texts[n] for n in batch], True).to(model.device)
        states_BLD = (compute or model.states)(tokens_BL)
        for window, states_LD in zip(batch, states_BLD, strict=True):
            found[window] = states_LD[rows[window]].float()
    by_query = groupby(range(len(texts)), owners.__getitem__)
    return [torch.cat([found[window] for window in some]) for _, some in by_query]


def windows(places: np.ndarray, context: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each window's first token and its places. After the first, they move by half a context."""
    stride = max(1, context // 2)
    firsts = stride * -(-(places - context).clip(min=0) // stride)
    for first in np.unique(firsts).tolist():
        yield first, places[firsts == first]


@torch.no_grad()
def read(
    model: PrismForCausalLM, bank: Bank, queries: Sequence[Query], before: int = 0
) -> Iterator[Reading]:
    """The queries must all have the same edits."""
    states = iter(states_of(model, [side for one in queries for side in one.sides], before))
    ends = np.cumsum([sum(len(side.places) for side in query.sides) for query in queries])
    for _, pairs in groupby(zip(ends, queries, strict=True), lambda p: p[0] // _TOKENS_TOGETHER):
        sides = [side for _, query in pairs for side in query.sides]
        readings = _readings(bank, sides, [next(states) for _ in sides])
        for one in readings:
            yield replace(one, against=next(readings)) if one.query.against else one


def _readings(bank: Bank, queries: list[Query], states: list[Tensor]) -> Iterator[Reading]:
    counts = [len(query.places) for query in queries]
    states_TD = torch.cat([some[-count:] for some, count in zip(states, counts, strict=True)])
    befores = [some[:-count] for some, count in zip(states, counts, strict=True)]
    targets = np.concatenate([query.targets for query in queries])
    targets_T = torch.from_numpy(targets).to(states_TD.device)
    probabilities_T, rivals_TR, rival_probabilities_TR = (
        tensor.cpu().numpy() for tensor in queries[0].readout.rivals(states_TD, targets_T, RIVALS)
    )
    all_TD = torch.cat([states_TD, *befores])
    cosines = bank.cosines(all_TD)
    mixture = bank.weigh(bank.place(all_TD), largest(cosines, bank.active + 1))
    cosines_TK = cosines.cpu().numpy()
    own = slice(0)
    earlier = slice(len(states_TD))
    for query, before_TD in zip(queries, befores, strict=True):
        own = slice(own.stop, own.stop + len(query.places))
        earlier = slice(earlier.stop, earlier.stop + len(before_TD))
        yield Reading(
            query=query,
            states_TD=states_TD[own],
            before_TD=before_TD,
            targets_T=targets_T[own],
            mixture=mixture[own],
            before=mixture[earlier],
            cosines_TK=cosines_TK[own],
            probabilities_T=probabilities_T[own],
            rivals_TR=rivals_TR[own],
            rival_probabilities_TR=rival_probabilities_TR[own],
        )
