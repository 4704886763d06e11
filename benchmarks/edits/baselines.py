"""What a sceptic would try in place of suppression, each set for a given rise in a text's loss.

Shape suffixes: T tokens, L blocks, D width, V vocabulary.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attribution.sample_text import Passage, SampleText, spread
from attribution.suppression.candidates import Contrast, Series, bisect, cheapest
from prism.edits.editor import Editor
from prism.head.bank import Bank
from prism.inference.lm import LanguageModel

_LAYERS_TRIED = 4
_PASSAGES_TRIED = 12


def with_editor(lm: LanguageModel, editor: Editor) -> LanguageModel:
    """A twin that samples under this editor, whose bank need not be the model's."""
    twin = lm.with_edits()
    readout = lm.model.readout().with_editor(editor)
    twin.model.finishing = lambda: readout.logits  # type: ignore[method-assign]
    return twin


def at_damage(series: list[Series], bank: Bank, text: SampleText, damage: float) -> Editor:
    def editor(share: float) -> Editor:
        return Editor(bank, [cheapest(series, share).operation])

    share, _ = bisect(lambda one: text.change(editor(one)).rise <= damage, 0, 0.99, steps=7)
    return editor(share)


def without_prototypes(contrast: Contrast) -> tuple[list[Series], Bank]:
    """The same fit, with the difference of the mean states as its one prototype."""
    bank = contrast.bank
    difference_D = contrast.inside.text.states_TD.mean(0) - contrast.outside.text.states_TD.mean(0)
    # An editor needs enough others for a mixture, though the edit touches none of them.
    prototypes_KD = torch.cat([difference_D[None], bank.prototypes_KD[: bank.active]])
    plain = replace(bank, prototypes_KD=prototypes_KD, metric_DD=None)
    return replace(contrast, bank=plain).withholds([0], []), plain


class Steering:
    """The difference of the mean states after one block, taken from every state there.

    Its block is the one that removes most of the words at equal KL, on a few passages.
    """

    def __init__(self, lm: LanguageModel, contrast: Contrast, damage: float) -> None:
        self._lm = lm
        self._damage = damage
        kinds = lm.model.backbone._no_split_modules or ()
        self._blocks = [one for one in lm.model.backbone.modules() if type(one).__name__ in kinds]
        inside, outside = (
            spread(side.text.passages, 4 * _PASSAGES_TRIED)
            for side in (contrast.inside, contrast.outside)
        )
        self._vectors_LD = self._means(outside) - self._means(inside)
        usual_TV = self._logs(outside[::4])
        allowed = damage * float(contrast.outside.text.losses_T.mean())
        last = len(self._blocks) - 1
        tried = []
        for self.layer in {round(one) for one in np.linspace(last // 5, last, _LAYERS_TRIED)}:
            self.strength = 0.3
            with self.applied():
                kl = float((usual_TV.exp() * (usual_TV - self._logs(outside[::4]))).sum(1).mean())
            self.strength *= (allowed / max(kl, 1e-9)) ** 0.5
            with self.applied():
                left = float((self._logs(inside[::4]).exp() @ contrast.words_V).sum())
            tried.append((left, self.layer, self.strength))
        _, self.layer, self.strength = min(tried)

    def set_for(self, text: SampleText) -> np.ndarray:
        """Set the strength for the damage on this text, and give each passage's rise there.

        The rise is about a parabola through 0, whose curvature the KL gave.
        """
        damage = self._damage
        slope = (self._rises(text).sum() / float(text.losses_T.sum()) - damage) / self.strength
        curvature = damage / self.strength**2
        self.strength = (np.sqrt(slope**2 + 4 * curvature * damage) - slope) / (2 * curvature)
        return self._rises(text)

    @contextmanager
    def applied(self) -> Iterator[None]:
        def add(block: Any, inputs: Any, output: Any) -> Any:
            added_D = self.strength * self._vectors_LD[self.layer]
            if isinstance(output, tuple):
                return (output[0] + added_D, *output[1:])
            return output + added_D

        with self._blocks[self.layer].register_forward_hook(add):
            yield

    def _rises(self, text: SampleText) -> np.ndarray:
        with self.applied():
            steered = SampleText.read(self._lm, text.passages, "steered text")
        return text.by_passage(steered.losses_T - text.losses_T)

    def _logs(self, passages: list[Passage]) -> Tensor:
        text = SampleText.read(self._lm, passages, "steered text")
        return text.readout.logits(text.states_TD).log_softmax(-1)

    @torch.no_grad()
    def _means(self, passages: list[Passage]) -> Tensor:
        """The first place's state is huge, and so is left out."""
        found: list[Tensor] = []

        def keep(block: Any, inputs: Any, output: Any) -> None:
            found.append((output[0] if isinstance(output, tuple) else output)[0, 1:].mean(0))

        hooks = [block.register_forward_hook(keep) for block in self._blocks]
        for one in passages:
            tokens = torch.tensor([one.context + one.tokens], device=self._lm.model.device)
            self._lm.model.states(tokens)
        for hook in hooks:
            hook.remove()
        return torch.stack(found).view(len(passages), len(self._blocks), -1).mean(0)
