"""A token's logit, split into the baseline, the active prototypes and the residual."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from prism.bank import Bank, Mixture
from prism.editor import Editor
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
    `edit` is how much of the logit edits brought; it is already within the parts.
    """

    token: str
    token_id: int
    probability: float
    prototype_probability: float
    logit: float
    logit_offset: float
    baseline: float
    residual: float
    edit: float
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
    if count == 0:
        return [[] for _ in ids]
    parts = (signatures(bank, output_VD, some)[:, : tokenizer.size] for some in ids.split(256))
    raised = torch.cat([part.topk(count).indices for part in parts])
    return [[tokenizer.label(token) for token in tokens] for tokens in raised.tolist()]


def centred_rows(output_VD: Tensor, targets_T: Tensor) -> Tensor:
    return output_VD[targets_T] - output_VD.mean(0)


def contributions(bank: Bank, mixture: Mixture, rows_TD: Tensor) -> Tensor:
    return mixture.weights * torch.einsum("tkd,td->tk", bank.prototypes_KD[mixture.ids], rows_TD)


@torch.no_grad()
def explain(
    query: Query,
    states_TD: Tensor,
    editor: Editor,
    output_VD: Tensor,
    tokenizer: Tokenizer,
    signature_length: int = _SIGNATURE_TOKENS,
) -> Explanation:
    bank, edited = editor.bank, editor.weights(states_TD)
    moved_TD, carried_TD = editor.moved(states_TD, edited), editor.without_residual(edited)
    targets_T = torch.tensor(query.targets, device=states_TD.device)
    rows_TD, cosines_TK = centred_rows(output_VD, targets_T), bank.cosines(states_TD)
    is_shown_TK = (edited.after_TK != 0) | (edited.before_TK != 0)
    shown = is_shown_TK.any(0).nonzero()[:, 0]
    raised = signature_tokens(bank, output_VD, shown, tokenizer, signature_length)
    signature_of = dict(zip(shown.tolist(), raised, strict=True))
    logits_TV, carried_TV = moved_TD @ output_VD.T, carried_TD @ output_VD.T
    tokens = []
    for at, target in enumerate(query.targets):
        ids, row_D, logits_V = is_shown_TK[at].nonzero()[:, 0], rows_TD[at], logits_TV[at]
        weights = edited.after_TK[at, ids]
        columns = (ids, weights, cosines_TK[at, ids], weights * (bank.prototypes_KD[ids] @ row_D))
        parts = [
            PrototypePart(
                id=id_, weight=weight, cosine=cosine, contribution=part, signature=signature_of[id_]
            )
            for id_, weight, cosine, part in zip(*(c.tolist() for c in columns), strict=True)
        ]
        tokens.append(
            TokenExplanation(
                token=tokenizer.label(target),
                token_id=target,
                probability=float(logits_V.softmax(0)[target]),
                prototype_probability=float(carried_TV[at].softmax(0)[target]),
                logit=float(logits_V[target] - logits_V.mean()),
                logit_offset=float(logits_V.mean()),
                baseline=edited.baseline * float(row_D @ bank.centre_D),
                residual=float(row_D @ (moved_TD[at] - carried_TD[at])),
                edit=float(row_D @ (moved_TD[at] - states_TD[at])),
                prototypes=sorted(parts, key=lambda part: -abs(part.contribution)),
            )
        )
    return Explanation(
        prompt=query.prompt, completion=query.completion, tokens=tokens, notes=query.notes
    )
