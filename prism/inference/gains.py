"""Splitting what a memory changed into parts that add up: gradients along the path from the base.

Each value is scaled from 0 to 1. The mean gradient on the way, times the value, is that value's
part of the change (integrated gradients). Shape suffixes are as in prism/memory/memory.py;
N counts the points on the path, and U the prototypes that a query uses.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from prism.compute.runtime import batch_tokens, plain_attention
from prism.inference.query import Query
from prism.inference.reading import windows
from prism.memory.memory import Code
from prism.model.modeling import PrismForCausalLM
from prism.model.readout import Readout

# The points are doubled until no more than this share of the gain, or so many nats, is unexplained.
_POINTS = (4, 8, 16, 32)
_UNEXPLAINED_SHARE = 0.01
_UNEXPLAINED_NATS = 0.01
# Of the largest rise in probability. Smaller ones are those of unlikely tokens, and mean nothing.
_LEAST_RISE = 0.01


def points_on_path(count: int) -> tuple[Tensor, Tensor]:
    """Gauss-Legendre points from 0 to 1, and their weights."""
    points, weights = np.polynomial.legendre.leggauss(count)
    return torch.tensor((points + 1) / 2).float(), torch.tensor(weights / 2).float()


@dataclass(frozen=True)
class Scaled:
    """One text, read with the memory at several strengths. `mix_NLD` takes a gradient."""

    states_NLD: Tensor
    mix_NLD: Tensor
    code: Code


def scaled(model: PrismForCausalLM, tokens_L: Tensor, strengths: Tensor) -> Scaled:
    """`strengths` has a row for each reading: one number, or one for each token."""
    memory = model.needed_memory()
    seen = []

    def reader(keys_NLE: Tensor) -> Tensor:
        code = memory.code(keys_NLE[0], model.operations)
        mix_NLD = strengths.to(keys_NLE.device)[..., None] * code.mix(memory.values)
        seen.append((mix_NLD.requires_grad_(), code))
        return mix_NLD

    with plain_attention:
        states_NLD = model.states(tokens_L.expand(len(strengths), -1), reader)
    return Scaled(states_NLD.float(), *seen[0])


@torch.no_grad()
def raised_tokens(
    model: PrismForCausalLM, readout: Readout, tokens_L: Tensor, prototypes: list[int], count: int
) -> list[list[int]]:
    """The next tokens whose probability each prototype raises most, after this text.

    Later blocks turn a value into something else, so it has no signature outside a context.
    """
    memory = model.needed_memory()

    def reader(keys_NLE: Tensor) -> Tensor:
        code = memory.code(keys_NLE[0], model.operations)
        mix_NLD = code.mix(memory.values).repeat(len(keys_NLE), 1, 1)
        ids_N = code.ids.new_tensor(prototypes)
        weights_N = (code.weights[-1] * (code.ids[-1] == ids_N[:, None])).sum(1)
        mix_NLD[1:, -1] -= weights_N[:, None] * memory.values[ids_N]
        return mix_NLD

    states_ND = model.states(tokens_L.expand(len(prototypes) + 1, -1), reader)[:, -1]
    probabilities_NV = readout.logits(states_ND.float()).softmax(-1)
    best = (probabilities_NV[0] - probabilities_NV[1:]).topk(count)
    return [
        ids[rises > _LEAST_RISE * rises[0].abs()].tolist() for rises, ids in zip(*best, strict=True)
    ]


@dataclass(frozen=True)
class Gain:
    """Of a query's places: their log-probabilities with the memory, and in the base model.

    A part of the value of one of `prototypes`, times its row of `pulls_UD`, is that part's nats.
    `code` is that of the tokens in `read`, which are those that were next. `is_base_answer` says
    that each place has the base model's likeliest token.
    """

    logs_T: np.ndarray
    base_logs_T: np.ndarray
    is_base_answer: bool
    prototypes: np.ndarray
    pulls_UD: Tensor
    code: Code
    read: np.ndarray

    @property
    def nats(self) -> float:
        return float(self.logs_T.sum(dtype=np.float64) - self.base_logs_T.sum(dtype=np.float64))


@dataclass(frozen=True)
class _Window:
    """The tokens that the model reads at once, the rows that are scored, and all that follow."""

    tokens_L: Tensor
    rows_T: Tensor
    next_L: Tensor


def windows_of(model: PrismForCausalLM, query: Query) -> list[_Window]:
    tokens = torch.from_numpy(query.tokens[query.first :]).to(model.device)
    cut = windows(query.places - query.first, model.config.max_position_embeddings)
    return [
        _Window(
            tokens[first : places[-1]],
            torch.from_numpy(places - first - 1).to(model.device),
            tokens[first + 1 : places[-1] + 1],
        )
        for first, places in cut
    ]


def gain_of(model: PrismForCausalLM, query: Query) -> Gain:
    readout = query.readout
    parts = windows_of(model, query)
    logs, codes = [], []
    is_base_answer = True
    with torch.no_grad():
        for part in parts:
            ends = scaled(model, part.tokens_L, torch.tensor([[1.0], [0.0]]))
            with_TD, base_TD = ends.states_NLD[:, part.rows_T]
            targets_T = part.next_L[part.rows_T]
            both = [readout.log_probabilities(one, targets_T) for one in (with_TD, base_TD)]
            logs.append(torch.stack(both))
            is_base_answer &= bool((readout.likeliest(base_TD) == targets_T).all())
            codes.append(ends.code)
    logs_T, base_logs_T = torch.cat(logs, 1).cpu().numpy()
    nats = float(logs_T.sum() - base_logs_T.sum())
    code = Code(*map(torch.cat, zip(*codes, strict=True)))
    places, slots = code.weights.nonzero().unbind(1)
    prototypes, columns = code.ids[places, slots].unique(return_inverse=True)
    values_UD = model.needed_memory().values[prototypes].float()
    weights_UL = values_UD.new_zeros(len(prototypes), len(code.ids))
    weights_UL.index_put_((columns, places), code.weights[places, slots], accumulate=True)

    def slopes(part: _Window, states_NLD: Tensor) -> Tensor:
        states_TD = states_NLD[:, part.rows_T].flatten(0, 1)
        targets_T = part.next_L[part.rows_T].repeat(len(states_NLD))
        gradients_TD = readout.losses_and_gradients(states_TD, targets_T)[1]
        return -(states_TD * gradients_TD).sum()

    for count in _POINTS:
        pulls_UD = weights_UL @ torch.cat([_pull(model, one, count, slopes) for one in parts])
        unexplained = abs(nats - float((pulls_UD * values_UD).sum()))
        if unexplained <= max(_UNEXPLAINED_SHARE * abs(nats), _UNEXPLAINED_NATS):
            break
    return Gain(
        logs_T=logs_T,
        base_logs_T=base_logs_T,
        is_base_answer=is_base_answer,
        prototypes=prototypes.cpu().numpy(),
        pulls_UD=pulls_UD.cpu(),
        code=Code(code.ids.cpu(), code.weights.cpu()),
        read=torch.cat([part.next_L for part in parts]).cpu().numpy(),
    )


@torch.enable_grad()
def _pull(
    model: PrismForCausalLM, part: _Window, count: int, slopes: Callable[[_Window, Tensor], Tensor]
) -> Tensor:
    """The mean gradient at each token's mix. `slopes` has the log-probabilities' gradient."""
    # A pass that keeps its graph takes several times the memory of one that does not.
    at_once = max(1, batch_tokens(model.device) // 8 // len(part.tokens_L))
    points, weights = points_on_path(count)
    pulls = []
    for some_N, weights_N in zip(points.split(at_once), weights.split(at_once), strict=True):
        found = scaled(model, part.tokens_L, some_N[:, None])
        [gradients_NLD] = torch.autograd.grad(slopes(part, found.states_NLD), found.mix_NLD)
        pulls.append(torch.einsum("n,nld->ld", weights_N.to(model.device), gradients_NLD))
    return torch.stack(pulls).sum(0)
