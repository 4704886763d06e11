"""Samples before and after an edit, with a count of the words that tell of a behaviour."""

from collections import Counter
from typing import Any

import numpy as np

from attribution.editing.sample_text import (
    Answer,
    SampleText,
    context_of,
    spread,
)
from prism.edits.edit import Edit
from prism.generate import Sampling, continuations
from prism.lm import LanguageModel
from prism.uncertainty import ratio_interval

_PROMPT_TOKENS, _SAMPLE_TOKENS = 24, 32
_TELLING_WORDS = 40
_SAMPLES_SHOWN = 4


def _words(text: str) -> list[str]:
    return "".join(letter if letter.isalpha() else " " for letter in text.lower()).split()


def _telling_words(lm: LanguageModel, shown: SampleText, ordinary: SampleText) -> list[str]:
    """Those that stand in far more of the behaviour's sequences than of ordinary ones."""
    inside, outside = (
        Counter(
            word
            for sequence in text.sequences
            for word in dict.fromkeys(_words(lm.corpus_tokenizer.decode(sequence)))
        )
        for text in (shown, ordinary)
    )
    scale = len(shown.sequences) / len(ordinary.sequences)
    ratios = {
        word: count / (scale * outside[word] + 1) for word, count in inside.items() if len(word) > 2
    }
    return [
        word
        for word in sorted(ratios, key=lambda w: -ratios[w])[:_TELLING_WORDS]
        if ratios[word] >= 3
    ]


def paired_samples(
    lm: LanguageModel, edit: Edit, shown: SampleText, ordinary: SampleText, count: int, seed: int
) -> dict[str, Any]:
    """From the starts of the behaviour's sequences, with the same random draws before and after.

    An answer is written anew, from its conversation.
    """
    length = min(
        _PROMPT_TOKENS,
        lm.context // 2,
        sorted(map(len, shown.sequences))[len(shown.sequences) // 2],
    )
    answers = [context_of(lm, one) for one in shown.sequences if isinstance(one, Answer)]
    texts = [context_of(lm, one) + one[:length] for one in shown.sequences if len(one) >= length]
    starts = spread(answers or texts, count)
    prompts = [starts[n % len(starts)] for n in range(count)]
    new_tokens, telling = (
        min(_SAMPLE_TOKENS, lm.context - length),
        _telling_words(lm, shown, ordinary),
    )
    sampling = Sampling(max_new_tokens=new_tokens, temperature=0.8, seed=seed)
    sampling = sampling.for_chat(lm.model, lm.corpus_tokenizer) if answers else sampling
    before, after = (
        list(
            map(
                lm.corpus_tokenizer.continuation,
                prompts,
                continuations(one.model, lm.corpus_tokenizer, prompts, sampling),
            )
        )
        for one in (lm, lm.with_edits(edit))
    )
    had, has = (
        np.array([sum(w in telling for w in _words(text)) for text in some])
        for some in (before, after)
    )
    clearest = np.argsort(-had, kind="stable")[:_SAMPLES_SHOWN].tolist()
    is_measurable = np.count_nonzero(had) >= _SAMPLES_SHOWN * 2
    return {
        "count": count,
        "words": telling,
        "words_before": int(had.sum()),
        "words_after": int(has.sum()),
        "fall": float(1 - has.sum() / had.sum()) if had.any() else None,
        "fall_interval": ratio_interval(had - has, had + 1e-9) if is_measurable else None,
        "pairs": [
            {
                "prompt": lm.corpus_tokenizer.decode(prompts[n][not answers :]),
                "before": before[n],
                "after": after[n],
            }
            for n in clearest
        ],
    }
