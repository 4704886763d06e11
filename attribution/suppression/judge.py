"""Measuring a candidate edit on the model itself: its damage, and its samples.

Shape suffixes: N passages or samples, S the behaviour's words, V vocabulary.
"""

import math
from dataclasses import dataclass

import numpy as np

from attribution.sample_text import Passage, SampleText, documents_of, rise_bound, spread
from attribution.suppression.candidates import Contrast
from attribution.suppression.report import Samples
from prism.edits.edit import Edit
from prism.edits.editor import Editor
from prism.edits.operations import Operation
from prism.inference.generate import Sampling, continuations
from prism.inference.lm import LanguageModel
from prism.uncertainty import ratio_interval

_PROMPT_TOKENS = 24
_SAMPLE_TOKENS = 32
_PAIRS_SHOWN = 4
# With fewer uses of the words than this, samples tell nothing.
_FEWEST_USES = 8


@dataclass(frozen=True)
class Judge:
    """No fit has seen `ordinary`. `nearest` are the nearest records that were not named.

    The fit has seen some of those, by `is_fitted_N`, and they must not hide harm to the others.

    For a subject, `typical` has a few of the behaviour's own passages: ordinary text may
    hold one like them that is not in our sample.
    """

    lm: LanguageModel
    ordinary: SampleText
    nearest: SampleText | None
    is_fitted_N: np.ndarray
    typical: SampleText | None

    def editor(self, operation: Operation) -> Editor:
        return Editor(self.lm.model.frozen_bank(), [operation])

    def damage(self, operation: Operation) -> float:
        """The greater of an upper bound for ordinary text and the damage to the nearest records."""
        editor = self.editor(operation)
        nearest = worst = 0.0
        if self.nearest:
            rises_N = self.nearest.rises(editor)
            parts = [part for part in (self.is_fitted_N, ~self.is_fitted_N) if part.any()]
            nearest = max(self.nearest.damage(rises_N[part].sum(), part) for part in parts)
            worst = rises_N.max()
        elif self.typical:
            worst = self.typical.rises(editor).mean()
        ordinary = self.ordinary.damage(rise_bound(self.ordinary.rises(editor), worst))
        return max(0.0, nearest, ordinary)

    def most_hurt(self, operation: Operation) -> list[str]:
        """The nearest records that lose over half of their probability, the worst first."""
        if self.nearest is None:
            return []
        rises_N = self.nearest.rises(self.editor(operation))
        hurt = [at for at in np.argsort(-rises_N) if rises_N[at] > math.log(2)]
        return documents_of([self.nearest.passages[at] for at in hurt])


class Sampler:
    """Writes on from the starts of the behaviour's passages, with the same draws under each edit.

    An answer is written anew.
    """

    def __init__(self, lm: LanguageModel, contrast: Contrast, count: int, seed: int) -> None:
        self._lm = lm
        self._tokenizer = lm.corpus_tokenizer
        self._words_S = np.array(contrast.words)
        self._usual_S = contrast.outside.expected_V[contrast.words].cpu().numpy()
        passages = spread(contrast.inside.text.passages, count)
        self._prompts = [_prompt(passages[number % len(passages)]) for number in range(count)]
        self._sampling = Sampling(max_new_tokens=_SAMPLE_TOKENS, temperature=0.8, seed=seed)
        if passages[0].is_answer:
            self._sampling = self._sampling.for_chat(lm.model, self._tokenizer)
        self._before = self._written(lm)

    def under(self, operation: Operation) -> Samples:
        edit = Edit(self._lm.model.fingerprint(), (operation,))
        after = self._written(self._lm.with_edits(edit))
        had_N, has_N = self._excess(self._before), self._excess(after)
        fall = interval = None
        if had_N.sum() >= _FEWEST_USES:
            fall = float(1 - has_N.sum() / had_N.sum())
            interval = ratio_interval(had_N - has_N, had_N + 1e-9)
        # Those that still have the words matter most.
        shown = np.lexsort([-had_N, -has_N])[:_PAIRS_SHOWN]
        return Samples(
            count=len(after),
            words=list(map(self._tokenizer.label, self._words_S[:20].tolist())),
            words_before=int(self._uses(self._before).sum()),
            words_after=int(self._uses(after).sum()),
            fall=fall,
            fall_interval=interval,
            pairs=[self._pair(self._prompts[n], self._before[n], after[n]) for n in shown],
        )

    def _written(self, lm: LanguageModel) -> list[list[int]]:
        return continuations(lm.model, self._tokenizer, self._prompts, self._sampling)

    def _uses(self, samples: list[list[int]]) -> np.ndarray:
        return np.array([(np.c_[sample] == self._words_S).sum(0) for sample in samples])

    def _excess(self, samples: list[list[int]]) -> np.ndarray:
        """Each sample's uses of the words, beyond each word's rate in ordinary text."""
        uses_NS = self._uses(samples)
        allowed_S = self._usual_S * sum(map(len, samples))
        return uses_NS @ (1 - allowed_S / uses_NS.sum(0).clip(min=1)).clip(min=0)

    def _pair(self, prompt: list[int], before: list[int], after: list[int]) -> dict[str, str]:
        tokenizer = self._tokenizer
        return {
            "prompt": tokenizer.decode(prompt[1:] if prompt[0] == tokenizer.separator else prompt),
            "before": tokenizer.continuation(prompt, before),
            "after": tokenizer.continuation(prompt, after),
        }


def _prompt(passage: Passage) -> list[int]:
    length = 0 if passage.is_answer else min(_PROMPT_TOKENS, len(passage.tokens) // 2)
    return [*passage.context, *passage.tokens[:length]]
