"""A token's logit, split into the baseline, the active prototypes and the residual."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from prism.compute.runtime import chunks
from prism.data.tokenizer import Tokenizer
from prism.edits.editor import Edited, Editor
from prism.head.bank import Bank, Mixture
from prism.head.kernels import dots, largest
from prism.inference.gains import points_on_path, raised_tokens, scaled, windows_of
from prism.inference.query import Query
from prism.inference.reading import Reading
from prism.model.modeling import PrismForCausalLM
from prism.model.readout import Readout

# As many as fit on a line of the terminal beside a prototype's numbers.
_SIGNATURE_TOKENS = 5
# On the path from the base model, for one token's logit.
_POINTS = 4
# A memory's signature takes a pass of the model, so only a token's leading prototypes get one.
_SIGNED_PROTOTYPES = 5


@dataclass(frozen=True, kw_only=True)
class PromptPart:
    """Tokens `start` to `end` of what the model read, and the `fall` when they alone are deleted.

    For a token, that is the fall in its log-probability. For a prototype, it is in its weight.
    """

    text: str
    start: int
    end: int
    fall: float


@dataclass(frozen=True, kw_only=True)
class PrototypePart:
    """`contribution` is the weight times the prototype's signature at this token."""

    id: int
    weight: float
    cosine: float
    contribution: float
    signature: list[str]
    rests_on: list[PromptPart] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class TokenExplanation:
    """`logit = baseline + sum of contributions + residual`.

    Each has its mean over the vocabulary taken out, since softmax ignores it; the model's raw
    logit is `logit + logit_offset`. `prototype_probability` is the probability with no residual.
    An output bias and an edit's penalty are in the baseline. A cap shrinks all the parts alike.
    `edit` is how much of the logit edits brought; it is already within the parts.
    The prototypes have `carried` the token if at least half of its probability is left with no
    residual. `rests_on` and `uncopied_probability` come with `from_prompt`: the second is the
    probability once every copy of the token is deleted from the prompt, if it has any.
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
    carried: bool
    rests_on: list[PromptPart] = field(default_factory=list)
    uncopied_probability: float | None = None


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
    bank: Bank, readout: Readout, prototypes: list[int], tokenizer: Tokenizer, count: int
) -> list[list[str]]:
    """The tokens that each prototype raises most."""
    raised = []
    for some_KD in bank.prototypes_KD[prototypes].split(256):
        logits_KV = readout.signatures(some_KD, slice(tokenizer.size))
        best_Kn = largest(logits_KV, count)
        raised += best_Kn.gather(1, logits_KV.gather(1, best_Kn).argsort(descending=True)).tolist()
    return [[tokenizer.label(token) for token in tokens] for tokens in raised]


def contributions(bank: Bank, readout: Readout, reading: Reading) -> tuple[Mixture, Tensor, Tensor]:
    """Before any edit: the mixture, and what its prototypes and the residual add to the logit."""
    mixture = reading.mixture
    rows_TD = readout.rows(reading.targets_T)
    contributions_Tk = mixture.weights * dots(rows_TD, bank.prototypes_KD, mixture.ids)
    if not bank.has_residual:
        return mixture, contributions_Tk, torch.zeros_like(contributions_Tk[:, 0])
    above_baseline_T = ((reading.states_TD - bank.centre_D) * rows_TD).sum(-1)
    return mixture, contributions_Tk, above_baseline_T - contributions_Tk.sum(-1)


class Explainer:
    """A signature takes a pass over the whole output layer, so each is remembered."""

    def __init__(self, bank: Bank, readout: Readout, tokenizer: Tokenizer) -> None:
        self.bank = bank
        self.readout = readout.direct()
        self._tokenizer = tokenizer
        self._signatures: dict[int, list[str]] = {}

    def signatures(self, prototypes: list[int]) -> list[list[str]]:
        if new := sorted(set(prototypes) - self._signatures.keys()):
            found = signature_tokens(
                self.bank, self.readout, new, self._tokenizer, _SIGNATURE_TOKENS
            )
            self._signatures.update(zip(new, found, strict=True))
        return [list(self._signatures[prototype]) for prototype in prototypes]

    @torch.no_grad()
    def explain(self, query: Query, states_TD: Tensor, with_signatures: bool = True) -> Explanation:
        editor = query.readout.editor or Editor(self.bank, ())
        targets_T = torch.from_numpy(query.targets).to(states_TD.device)
        tokens = []
        for part in chunks(len(states_TD), len(self.readout), states_TD.device, least=256):
            tokens += self._tokens(states_TD[part], targets_T[part], editor, with_signatures)
        notes = list(query.notes)
        if query.readout.editor:
            notes.append("The parts are as the edits leave them.")
        return Explanation(
            prompt=query.prompt, completion=query.completion, tokens=tokens, notes=notes
        )

    def _tokens(
        self, states_TD: Tensor, targets_T: Tensor, editor: Editor, with_signatures: bool
    ) -> list[TokenExplanation]:
        readout = self.readout
        edited = editor.weights(states_TD)
        moved_TD = editor.moved(states_TD, edited)
        carried_TD = editor.without_residual(edited)
        rows_TD = readout.rows(targets_T)
        logits_TV = editor.penalised(states_TD, readout.logits(moved_TD))
        penalties_TV = editor.penalised(states_TD, logits_TV.new_zeros(()).expand_as(logits_TV))

        def at_targets(values_TV: Tensor) -> Tensor:
            return values_TV.gather(1, targets_T[:, None])[:, 0]

        offsets_T = logits_TV.mean(-1)
        shrunk_T = torch.ones_like(offsets_T)
        if readout.cap is not None:
            # A cap shrinks the whole logit, and so each of its parts by the same factor.
            raw_TV = readout.uncapped(moved_TD)
            raw_T = (at_targets(raw_TV) / readout.cap).abs().clamp(min=1e-6)
            shrunk_T = raw_T.tanh() / raw_T
            offsets_T = shrunk_T * raw_TV.mean(-1) + penalties_TV.mean(-1)
            rows_TD = shrunk_T[:, None] * rows_TD
        penalties_T = at_targets(penalties_TV) - penalties_TV.mean(-1)
        without_residual_T = at_targets((readout.logits(carried_TD) + penalties_TV).log_softmax(-1))
        numbers = {
            "probability": at_targets(logits_TV.softmax(-1)),
            "prototype_probability": without_residual_T.exp(),
            "logit": at_targets(logits_TV) - offsets_T,
            "logit_offset": offsets_T,
            "baseline": edited.baseline * rows_TD @ self.bank.centre_D
            + shrunk_T * readout.biases(targets_T)
            + penalties_T,
            "residual": (rows_TD * (moved_TD - carried_TD)).sum(-1),
            "edit": (rows_TD * (moved_TD - editor.unedited(states_TD, edited))).sum(-1)
            + penalties_T,
        }
        by_token = torch.stack(list(numbers.values()), 1).tolist()
        # In logarithms, since both probabilities of an unlikely token may round to 0.
        kept_T = (without_residual_T - at_targets(logits_TV.log_softmax(-1))).exp()
        carried = (kept_T >= 0.5).tolist()
        parts = self._parts(edited, rows_TD, with_signatures)
        return [
            TokenExplanation(
                token=self._tokenizer.label(target),
                token_id=target,
                prototypes=sorted(parts[row], key=lambda part: -abs(part.contribution)),
                carried=carried[row],
                **dict(zip(numbers, by_token[row], strict=True)),
            )
            for row, target in enumerate(targets_T.tolist())
        ]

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


def explain_memory(model: PrismForCausalLM, tokenizer: Tokenizer, query: Query) -> Explanation:
    """It runs the model a few times for each token."""
    tokens = [
        _memory_token(
            model, query.readout, tokenizer, part.tokens_L[: row + 1], int(part.next_L[row])
        )
        for part in windows_of(model, query)
        for row in part.rows_T.tolist()
    ]
    notes = [
        *query.notes,
        "The baseline is the base model's logit. The prototypes are those that the memory read at "
        "this token, and the residual is what it read at earlier ones.",
    ]
    if model.edits:
        notes.append("The parts are as the edits leave them.")
    return Explanation(prompt=query.prompt, completion=query.completion, tokens=tokens, notes=notes)


def _memory_token(
    model: PrismForCausalLM, readout: Readout, tokenizer: Tokenizer, tokens_L: Tensor, target: int
) -> TokenExplanation:
    memory = model.needed_memory()
    is_last_L = (torch.arange(len(tokens_L)) == len(tokens_L) - 1).float()
    points, weights = points_on_path(_POINTS)
    with torch.enable_grad():
        path = scaled(model, tokens_L, points[:, None] * is_last_L)
        logits_NV = readout.logits(path.states_NLD[:, -1])
        total = (logits_NV[:, target] - logits_NV.mean(-1)) @ weights.to(model.device)
        pull_D = torch.autograd.grad(total, path.mix_NLD)[0][:, -1].sum(0)
    keys = []

    def unedited(keys_BLE: Tensor) -> Tensor:
        keys.append(keys_BLE[0, -1])
        return memory.reader()(keys_BLE)

    with torch.no_grad():
        strengths = torch.stack([torch.ones_like(is_last_L), is_last_L, 0 * is_last_L])
        ends_ND = scaled(model, tokens_L, strengths).states_NLD[:, -1]
        unedited_1D = model.states(tokens_L[None], unedited)[:, -1].float()
        logits_NV = readout.logits(torch.cat([ends_ND, unedited_1D]))
    whole, _, base, before_edits = (logits_NV[:, target] - logits_NV.mean(-1)).tolist()
    logs_N = logits_NV.log_softmax(-1)[:, target]
    is_used = path.code.weights[-1] != 0
    ids, code_weights = (part[-1][is_used] for part in path.code)
    contributions = code_weights * (memory.values[ids].float() @ pull_D)
    cosines = memory.keys[ids].float() @ keys[0]
    listed = (some.tolist() for some in (ids, code_weights, cosines, contributions))
    parts = [
        PrototypePart(id=id_, weight=weight, cosine=cosine, contribution=part, signature=[])
        for id_, weight, cosine, part in zip(*listed, strict=True)
    ]
    parts.sort(key=lambda part: -abs(part.contribution))
    if leading := [part.id for part in parts[:_SIGNED_PROTOTYPES]]:
        for n, tokens in enumerate(
            raised_tokens(model, readout, tokens_L, leading, _SIGNATURE_TOKENS)
        ):
            parts[n] = replace(parts[n], signature=list(map(tokenizer.label, tokens)))
    return TokenExplanation(
        token=tokenizer.label(target),
        token_id=target,
        probability=float(logs_N[0].exp()),
        prototype_probability=float(logs_N[1].exp()),
        logit=whole,
        logit_offset=float(logits_NV[0].mean()),
        baseline=base,
        residual=whole - base - float(contributions.sum()),
        edit=whole - before_edits if model.edits else 0.0,
        prototypes=parts,
        carried=bool((logs_N[1] - logs_N[0]).exp() >= 0.5),
    )
