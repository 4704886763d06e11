"""The method as its equations read: dense, slow, and what the tuned path is tested against."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from prism.head.losses import LossWeights


def cosine(a: Tensor, b: Tensor) -> Tensor:
    return F.normalize(a, dim=-1) @ F.normalize(b, dim=-1).T


def mixture_weights(c: Tensor, k: int, tau: Tensor | None) -> Tensor:
    """The tokens x K matrix `a`: the paper's TopK(ReLU(τ c)), or margin weights without a τ."""
    first_left_out = c.topk(k + 1).values[:, k:]
    if tau is not None:
        return F.relu(tau * c) * (c > first_left_out)
    lead = F.relu(c - first_left_out)
    return lead / lead.sum(-1, keepdim=True)


def head(
    *,
    z: Tensor,
    P: Tensor,
    mu: Tensor,
    k: int,
    weights: LossWeights,
    tau: Tensor | None = None,
    M: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """States `z` put together again from their parts, and the head's share of the loss.

    `P` is the bank, `mu` its centre, and `M` a polished bank's metric.
    """
    x, Q = (z - mu, P) if M is None else ((z - mu) @ M, P @ M)
    c = cosine(x, Q)
    a = mixture_weights(c, k, tau)
    if M is not None:
        a = a * F.relu((x * (a @ Q)).sum(-1, True)) / (a @ Q).square().sum(-1, True)
    mixed = a @ P
    r = z - mu - mixed

    r1 = cosine(x.detach(), Q).amax(0).mean()
    r2 = c.amax(1).mean()
    residual = (r.square().sum(-1) / (z - mu).detach().square().sum(-1)).mean()
    total = -weights.r1 * r1 - weights.r2 * r2 + weights.residual * residual
    if weights.diversity:
        different = ~torch.eye(len(P), dtype=torch.bool, device=P.device)
        total = total + weights.diversity * cosine(Q, Q)[different].square().mean()
    return mu + mixed + r, total


def loss(*, y: Tensor, W: Tensor, **head_arguments: Any) -> Tensor:
    """For next tokens `y` and the output matrix `W`."""
    z, head_loss = head(**head_arguments)
    return F.cross_entropy(z @ W.T, y) + head_loss
