"""A token's logit, split into the baseline, the active prototypes and the residual."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from prism.bank import Bank, Mixture
from prism.query import Query
from prism.tokenizer import Tokenizer

_SIGNATURE_TOKENS = 5


@dataclass(frozen=True, kw_only=True)
class PrototypePart:
    """`contribution` is the weight times the prototype's signature at this token."""

    id: int
    weight: float
    cosine: float
    contribution: float
    signature: list[str]


@dataclass(frozen=True, kw_only=True)
class TokenExplanation:
    """`logit = baseline + sum of contributions + residual`.

    Each has its mean over the vocabulary taken out, since softmax ignores it; the model's raw
    logit is `logit + logit_offset`. `prototype_probability` is the probability with no residual.
    """

    token: str
    token_id: int
    probability: float
    prototype_probability: float
    logit: float
    logit_offset: float
    baseline: float
    residual: float
    prototypes: list[PrototypePart]


@dataclass(frozen=True, kw_only=True)
class Explanation:
    prompt: str
    completion: str
    tokens: list[TokenExplanation]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def signatures(bank: Bank, output_VD: Tensor, ids: Tensor) -> Tensor:
    """`W p` for these prototypes, less its mean over the vocabulary."""
    logits = bank.prototypes_KD[ids] @ output_VD.T
    return logits - logits.mean(-1, keepdim=True)


def signature_tokens(
    bank: Bank, output_VD: Tensor, ids: Tensor, tokenizer: Tokenizer, count: int
) -> list[list[str]]:
    """The tokens that each prototype raises most."""
    raised = signatures(bank, output_VD, ids)[:, : tokenizer.size].topk(count).indices
    return [[tokenizer.label(token) for token in tokens] for tokens in raised.tolist()]


def centred_rows(output_VD: Tensor, targets_T: Tensor) -> Tensor:
    return output_VD[targets_T] - output_VD.mean(0)


def contributions(bank: Bank, mixture: Mixture, rows_TD: Tensor) -> Tensor:
    return mixture.weights * torch.einsum("tkd,td->tk", bank.prototypes_KD[mixture.ids], rows_TD)


@torch.no_grad()
def explain(
    query: Query, states_TD: Tensor, bank: Bank, output_VD: Tensor, tokenizer: Tokenizer
) -> Explanation:
    mixture = bank.mixture(states_TD)
    reconstructed_TD = bank.reconstruct(mixture)
    rows_TD = centred_rows(output_VD, torch.tensor(query.targets, device=states_TD.device))
    contributions_Tk = contributions(bank, mixture, rows_TD)
    tokens = []
    for at, target in enumerate(query.targets):
        logits_V = output_VD @ states_TD[at]
        raised = signature_tokens(bank, output_VD, mixture.ids[at], tokenizer, _SIGNATURE_TOKENS)
        parts = [
            PrototypePart(
                id=int(mixture.ids[at, slot]),
                weight=float(mixture.weights[at, slot]),
                cosine=float(mixture.cosines[at, slot]),
                contribution=float(contributions_Tk[at, slot]),
                signature=raised[slot],
            )
            for slot in contributions_Tk[at].abs().argsort(descending=True).tolist()
        ]
        tokens.append(
            TokenExplanation(
                token=tokenizer.label(target),
                token_id=target,
                probability=float(logits_V.softmax(0)[target]),
                prototype_probability=float((output_VD @ reconstructed_TD[at]).softmax(0)[target]),
                logit=float(logits_V[target] - logits_V.mean()),
                logit_offset=float(logits_V.mean()),
                baseline=float(rows_TD[at] @ bank.centre_D),
                residual=float(rows_TD[at] @ (states_TD[at] - reconstructed_TD[at])),
                prototypes=parts,
            )
        )
    return Explanation(
        prompt=query.prompt, completion=query.completion, tokens=tokens, notes=query.notes
    )
