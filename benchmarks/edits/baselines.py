"""What a sceptic would try in place of suppression. Each has one number that sets its damage.

Shape suffixes: T tokens, D width, V vocabulary, R the few of it in an outlook, r the rank.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from attribution.editing.dials import Fitting
from attribution.editing.sample_text import SampleText, context_of
from attribution.editing.trade_off import Dial, Outlook, best_setting
from prism.edits.editor import Gate
from prism.edits.operations import Withhold
from prism.lm import LanguageModel

# From a state to what is taken from its logits.
Fall = Callable[[Tensor], Tensor]

_STEPS, _BATCH_TOKENS, _RATE = 250, 1024, 0.02
# The price of a nat of KL on the behaviour's own text, against removing all of its words.
_FLUENCY_WEIGHT = 0.1
_LAYERS_TRIED = 6
_BISECTIONS = 9


def with_fall(lm: LanguageModel, fall: Fall) -> LanguageModel:
    """A twin that samples from the lowered logits."""
    twin, finished = lm.with_edits(), lm.model.finishing()
    twin.model.finishing = lambda: lambda z: finished(z) - fall(z)  # type: ignore[method-assign]
    return twin


@torch.no_grad()
def rises(text: Outlook, fall: Callable[[Tensor, Tensor], Tensor]) -> np.ndarray:
    """In each token's loss. `fall` takes the states and the tokens whose logits are wanted."""
    changes_TR = -fall(text.text.states_TD, text.tokens_TR)
    totals_T = (text.shares_TR.log() + changes_TR).logsumexp(1)
    return (totals_T - changes_TR[:, -1]).double().cpu().numpy()


class Gated:
    """Logits fall by `gates(z) + shift`, from 0 to the ceiling, times a few fixed vectors."""

    def __init__(
        self, gates: Callable[[Tensor], Tensor], falls_Vr: Tensor, ceiling: float | None = None
    ) -> None:
        self._gates, self._falls_Vr, self._ceiling, self.shift = gates, falls_Vr, ceiling, 0.0

    def at(self, text: Outlook, damage: float) -> "Gated":
        """With the greatest shift at which the text's loss rises by at most this share."""
        found, (low, high) = copy.copy(self), (-12.0, 12.0)
        for _ in range(_BISECTIONS + 3):
            found.shift = (low + high) / 2
            is_allowed = rises(text, found.of).sum() <= damage * float(text.text.losses_T.sum())
            low, high = (found.shift, high) if is_allowed else (low, found.shift)
        found.shift = low
        return found

    def of(self, states_TD: Tensor, tokens_TR: Tensor) -> Tensor:
        return (self._falls_Vr[tokens_TR] * self._opened(states_TD)[:, None]).sum(-1)

    def __call__(self, states_TD: Tensor) -> Tensor:
        return self._opened(states_TD) @ self._falls_Vr.T

    def _opened(self, states_TD: Tensor) -> Tensor:
        return (self._gates(states_TD) + self.shift).clamp(0, self._ceiling)


def as_gated(lm: LanguageModel, operation: Withhold, bank: Any = None) -> Gated:
    """Our own edit in the same form, so that all are brought to one damage in one way."""
    bank, far = bank or lm.model.frozen_bank(), 100.0
    unbounded = {"offset": operation.offset + far, "ceiling": None}
    gate = Gate(bank, operation.model_copy(update=unbounded))
    pushed_D = operation.push * bank.prototypes_KD[operation.prototypes].mean(0)
    falls_V = lm.model.readout().signatures(pushed_D)
    falls_V[operation.tokens] += operation.penalty
    return Gated(lambda z: gate(z)[:, None] - far, falls_V[:, None], operation.ceiling)


def without_prototypes(
    lm: LanguageModel, inside: Outlook, outside: Outlook, words_V: Tensor, damage: float
) -> Gated:
    """The same search, with the difference of the mean states as its one prototype."""
    bank, readout = lm.model.frozen_bank(), lm.model.readout()
    difference_D = inside.text.states_TD.mean(0) - outside.text.states_TD.mean(0)
    plain = replace(bank, prototypes_KD=difference_D[None], metric_DD=None)
    dials: list[Dial] = Fitting(inside, outside, words_V, plain, readout).withholding([0], [])
    operation = best_setting(dials, 0.99, damage).operation
    assert isinstance(operation, Withhold)
    return as_gated(lm, operation, plain)


def low_rank(
    lm: LanguageModel, inside: Outlook, outside: Outlook, words_V: Tensor, rank: int, damage: float
) -> Gated:
    """`z - relu(z A + b) B` at the last layer, trained by gradient on our own measure.

    It starts from a probe and the difference of the means. The price of damage follows the limit.
    """
    sides, readout = (inside, outside), lm.model.readout()
    mean_D, spread_D = outside.text.states_TD.mean(0), outside.text.states_TD.std(0) + 1e-6
    scaled = [(side.text.states_TD - mean_D) / spread_D for side in sides]
    labels = np.repeat([1, 0], [len(one) for one in scaled])
    probe = LogisticRegression(C=1e-3, class_weight="balanced").fit(torch.cat(scaled).cpu(), labels)
    draw, width = torch.Generator().manual_seed(0), len(mean_D)
    # Both are held as multiples of a unit, so that one learning rate suits them.
    noise = 0.05 * torch.randn(2, width, rank, generator=draw).to(mean_D)
    probe_D, difference_D = mean_D.new_tensor(probe.coef_[0]), scaled[0].mean(0)
    signature_V = readout.signatures(difference_D * spread_D)
    usual_V = outside.expected_V
    size = 0.4 / rank / float(usual_V @ (signature_V - usual_V @ signature_V).square()) ** 0.5
    units = float(probe_D.std()), size * float(difference_D.std())
    gates_Dr = (probe_D[:, None] / units[0] + noise[0]).requires_grad_()
    pushes_Dr = (size * difference_D[:, None] / units[1] + noise[1]).requires_grad_()
    offsets_r = mean_D.new_full((rank,), float(probe.intercept_[0])).requires_grad_()
    optimizer, price = torch.optim.Adam([gates_Dr, pushes_Dr, offsets_r], _RATE), 5.0
    allowed = damage * float(outside.text.losses_T.mean())
    before = float(inside.probability(words_V).mean())

    def built() -> Gated:
        falls_Vr = readout.signatures(units[1] * pushes_Dr.T * spread_D).T
        return Gated(
            lambda z: (z - mean_D) / spread_D @ (units[0] * gates_Dr) + offsets_r, falls_Vr
        )

    for _ in range(_STEPS):
        edit, found = built(), []
        for side in sides:
            rows = torch.randint(len(side.tokens_TR), (_BATCH_TOKENS,), generator=draw)
            tokens_TR, shares_TR = side.tokens_TR[rows, :-1], side.shares_TR[rows, :-1]
            changes_TR = -edit.of(side.text.states_TD[rows], tokens_TR)
            changes_TR = changes_TR - (shares_TR.log() + changes_TR).logsumexp(1, True)
            left = (shares_TR * changes_TR.exp() * words_V[tokens_TR]).sum(1).mean() / before
            found.append((left, -(shares_TR * changes_TR).sum(1).mean()))
        (left, own_kl), (_, other_kl) = found
        optimizer.zero_grad()
        (left + _FLUENCY_WEIGHT * own_kl + price * other_kl).backward()
        optimizer.step()
        price *= 1.02 if other_kl > allowed else 0.98
    for one in (gates_Dr, pushes_Dr, offsets_r):
        one.requires_grad_(False)
    return built()


class Steering:
    """The difference of the mean states after one block, taken from every state there.

    Its block is the one that removes most of the words at equal KL, on a few sequences.
    """

    def __init__(
        self,
        lm: LanguageModel,
        inside: list[list[int]],
        outside: list[list[int]],
        words_V: Tensor,
        count: int,
        damage: float,
    ) -> None:
        self._lm, kinds = lm, lm.model.backbone._no_split_modules or ()
        self._blocks = [one for one in lm.model.backbone.modules() if type(one).__name__ in kinds]
        self._vectors_LD = self._means(outside[: 4 * count]) - self._means(inside[: 4 * count])
        samples = inside[-count:], outside[-count:]
        words_before, (usual_TV, loss) = (
            self._logs(samples[0])[0].exp() @ words_V,
            self._logs(samples[1]),
        )
        self.removed: dict[int, float] = {}
        self._strengths: dict[int, float] = {}
        last = len(self._blocks) - 1
        for layer in (
            np.unique(np.linspace(last // 5, last, _LAYERS_TRIED).round()).astype(int).tolist()
        ):
            self.layer, self.strength = layer, 0.3
            with self.applied():
                kl = float((usual_TV.exp() * (usual_TV - self._logs(samples[1])[0])).sum(1).mean())
            self.strength = self._strengths[layer] = 0.3 * (damage * loss / max(kl, 1e-9)) ** 0.5
            with self.applied():
                words_after = self._logs(samples[0])[0].exp() @ words_V
            self.removed[layer] = 1 - float(words_after.sum() / words_before.sum())
        self.layer = max(self.removed, key=lambda layer: self.removed[layer])
        self.strength = self._strengths[self.layer]

    def at(self, text: SampleText, damage: float) -> np.ndarray:
        """Set the strength for this damage, and give the rise in each token's loss there.

        The rise is about a parabola through 0, whose curvature the KL gave.
        """
        first, found = self.strength, self._rises(text)
        slope = (float(found.sum() / text.losses_T.sum()) - damage) / first
        curvature = damage / first**2
        self.strength = (np.sqrt(slope**2 + 4 * curvature * damage) - slope) / (2 * curvature)
        return self._rises(text)

    @contextmanager
    def applied(self) -> Iterator[None]:
        def add(block: Any, inputs: Any, output: Any) -> Any:
            added_D = self.strength * self._vectors_LD[self.layer]
            return (
                (output[0] + added_D, *output[1:])
                if isinstance(output, tuple)
                else output + added_D
            )

        with self._blocks[self.layer].register_forward_hook(add):
            yield

    def _rises(self, text: SampleText) -> np.ndarray:
        with self.applied():
            steered = SampleText.read(self._lm, text.sequences, "steered text")
        return (steered.losses_T - text.losses_T).double().cpu().numpy()

    def _logs(self, sequences: list[list[int]]) -> tuple[Tensor, float]:
        text = SampleText.read(self._lm, sequences, "steered text")
        logs_TV = self._lm.model.readout().logits(text.states_TD).log_softmax(-1)
        return logs_TV, float(text.losses_T.mean())

    @torch.no_grad()
    def _means(self, sequences: list[list[int]]) -> Tensor:
        """Over the sequences' own tokens. The first place's state is huge, and so left out."""
        found: list[Tensor] = []

        def keep(block: Any, inputs: Any, output: Any) -> None:
            found.append(
                (output[0] if isinstance(output, tuple) else output)[0, -len(own) :].mean(0)
            )

        hooks = [block.register_forward_hook(keep) for block in self._blocks]
        for own in sequences:
            tokens = context_of(self._lm, own) + own
            self._lm.model.states(torch.tensor([tokens], device=self._lm.model.device))
        for hook in hooks:
            hook.remove()
        return torch.stack(found).view(len(sequences), len(self._blocks), -1).mean(0)
