"""A token's logit, split into the baseline, the active prototypes and the residual."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from prism.data.tokenizer import Tokenizer
from prism.edits.editor import Edited, Editor
from prism.head.bank import Bank, Mixture
from prism.head.kernels import largest
from prism.query import Query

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
    """A completion, token by token. `notes` says where it may not have been read as meant."""

    prompt: str
    completion: str
    tokens: list[TokenExplanation]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        """What the command's `--json` prints."""
        return asdict(self)


def signature_tokens(
    bank: Bank, output_VD: Tensor, ids: Tensor, tokenizer: Tokenizer, count: int
) -> list[list[str]]:
    """The tokens that each prototype raises most."""
    raised = []
    for some in ids.split(256):
        logits_KV = bank.prototypes_KD[some] @ output_VD[: tokenizer.size].T
        best_Kn = largest(logits_KV, count)
        raised += best_Kn.gather(1, logits_KV.gather(1, best_Kn).argsort(descending=True)).tolist()
    return [[tokenizer.label(token) for token in tokens] for tokens in raised]


def contributions(bank: Bank, mixture: Mixture, rows_TD: Tensor) -> Tensor:
    return mixture.weights * torch.einsum("tkd,td->tk", bank.prototypes_KD[mixture.ids], rows_TD)


class Explainer:
    """A signature takes a pass over the whole output layer, so each is remembered."""

    def __init__(self, bank: Bank, output_VD: Tensor, tokenizer: Tokenizer) -> None:
        self.bank, self._output_VD, self._tokenizer = bank, output_VD, tokenizer
        self._signatures: dict[int, list[str]] = {}

    @cached_property
    def mean_row_D(self) -> Tensor:
        return self._output_VD.mean(0)

    def signatures(self, prototypes: list[int]) -> list[list[str]]:
        if new := sorted(set(prototypes) - self._signatures.keys()):
            ids = torch.tensor(new, device=self._output_VD.device)
            found = signature_tokens(
                self.bank, self._output_VD, ids, self._tokenizer, _SIGNATURE_TOKENS
            )
            self._signatures.update(zip(new, found, strict=True))
        return [list(self._signatures[prototype]) for prototype in prototypes]

    @torch.no_grad()
    def explain(
        self,
        query: Query,
        states_TD: Tensor,
        editor: Editor,
        logits_TV: Tensor | None = None,
        with_signatures: bool = True,
    ) -> Explanation:
        """`logits_TV` are the edited model's, if they are at hand."""
        edited, output_VD = editor.weights(states_TD), self._output_VD
        moved_TD, carried_TD = editor.moved(states_TD, edited), editor.without_residual(edited)
        targets_T = torch.tensor(query.targets, device=states_TD.device)
        rows_TD = output_VD[targets_T] - self.mean_row_D
        logits_TV = moved_TD @ output_VD.T if logits_TV is None else logits_TV

        def at_targets(values_TV: Tensor) -> Tensor:
            return values_TV.gather(1, targets_T[:, None])[:, 0]

        offsets_T = logits_TV.mean(-1)
        numbers = {
            "probability": at_targets(logits_TV.softmax(-1)),
            "prototype_probability": at_targets((carried_TD @ output_VD.T).softmax(-1)),
            "logit": at_targets(logits_TV) - offsets_T,
            "logit_offset": offsets_T,
            "baseline": edited.baseline * rows_TD @ self.bank.centre_D,
            "residual": (rows_TD * (moved_TD - carried_TD)).sum(-1),
            "edit": (rows_TD * (moved_TD - states_TD)).sum(-1),
        }
        by_token = torch.stack(list(numbers.values()), 1).tolist()
        parts = self._parts(edited, rows_TD, with_signatures)
        tokens = [
            TokenExplanation(
                token=self._tokenizer.label(target),
                token_id=target,
                prototypes=sorted(own, key=lambda part: -abs(part.contribution)),
                **dict(zip(numbers, values, strict=True)),
            )
            for target, values, own in zip(query.targets, by_token, parts, strict=True)
        ]
        return Explanation(
            prompt=query.prompt, completion=query.completion, tokens=tokens, notes=query.notes
        )

    def _parts(
        self, edited: Edited, rows_TD: Tensor, with_signatures: bool
    ) -> list[list[PrototypePart]]:
        """Each token's prototypes: those with any weight, before the edits or after."""
        places, ids = ((edited.after_TK != 0) | (edited.before_TK != 0)).nonzero().unbind(1)
        used, columns = ids.unique(return_inverse=True)
        weights = edited.after_TK[places, ids]
        pulls = (rows_TD @ self.bank.prototypes_KD[used].T)[places, columns]
        cosines = edited.nearness_TK[places, ids] / edited.lengths_T[places]
        signatures = self.signatures(ids.tolist()) if with_signatures else [[] for _ in ids]
        listed = (some.tolist() for some in (places, ids, weights, cosines, weights * pulls))
        parts: list[list[PrototypePart]] = [[] for _ in rows_TD]
        for signature, place, id_, weight, cosine, part in zip(signatures, *listed, strict=True):
            parts[place].append(
                PrototypePart(
                    id=id_, weight=weight, cosine=cosine, contribution=part, signature=signature
                )
            )
        return parts
