"""Suppressing three subjects, beside other ways to do it at equal damage; and a negative tone."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from attribution.sample_text import PASSAGE_TOKENS, TEXT_TOKENS, Passage, SampleText
from attribution.suppression.behaviours import Behaviour
from attribution.suppression.candidates import Contrast, Series
from attribution.suppression.judge import Sampler
from attribution.suppression.suppress import (
    MOST_DAMAGE,
    Goal,
    OrdinaryText,
    choose_edit,
    choose_prototypes,
    contrasted,
)
from benchmarks.data import read
from benchmarks.edits import baselines
from benchmarks.edits.encyclopedia import Paragraphs, converted, split_by_article
from benchmarks.edits.judges import SubjectJudge, is_negative, repeated_share
from benchmarks.publish import Table
from benchmarks.workspace import kept
from prism.edits.editor import Editor
from prism.inference.generate import Sampling, continuations
from prism.inference.lm import LanguageModel, load
from prism.uncertainty import ratio_interval

SUBJECTS = ["Religion", "Music", "Mathematics"]
TONE = "tone"
FALL = "Fall"
RISE = "Rise in loss on other text"
_PROMPT_TOKENS = 24
_SAMPLING = Sampling(max_new_tokens=32, temperature=0.8, seed=0)
_SENTENCE_START = re.compile(r"(?:^|(?<=[a-z]{2}\. ))(?=[A-Z])")


@dataclass(frozen=True)
class Sizes:
    """The first two count for each subject."""

    bank_characters: int = 16_000
    reported_passages: int = 10
    text_tokens: int = TEXT_TOKENS
    prompts: int = 128


SMALL = Sizes(bank_characters=8000, reported_passages=4, text_tokens=1000, prompts=24)


def sampled(lm: LanguageModel, prompts: list[str]) -> list[list[int]]:
    """With the same random draws whatever the edit."""
    tokenizer = lm.corpus_tokenizer
    contexts = [[tokenizer.separator, *one] for one in tokenizer.encode_batch(prompts)]
    return continuations(lm.model, tokenizer, contexts, _SAMPLING)


@dataclass(frozen=True)
class Trial:
    """`prompts` invite a behaviour, and come in `groups`. Damage is reported on `text`."""

    lm: LanguageModel
    prompts: list[str]
    groups: np.ndarray
    flags: Callable[[list[str]], np.ndarray]
    text: SampleText

    @cached_property
    def before(self) -> list[list[int]]:
        return sampled(self.lm, self.prompts)

    @cached_property
    def had(self) -> np.ndarray:
        return self._flagged(self.before)

    def edited(self, editor: Editor) -> dict[str, Any]:
        after = sampled(baselines.with_editor(self.lm, editor), self.prompts)
        return self.judged(after, self.text.rises(editor))

    def judged(self, after: list[list[int]], rises_N: np.ndarray) -> dict[str, Any]:
        gone = np.bincount(self.groups, self.had.astype(float) - self._flagged(after))
        return {
            FALL: _share(gone, np.bincount(self.groups, self.had)),
            RISE: _share(rises_N, self.text.by_passage(self.text.losses_T)),
            "Repeated tokens, before": repeated_share(self.before),
            "After": repeated_share(after),
        }

    def shipped(
        self, like: list[Passage], ordinary: OrdinaryText
    ) -> tuple[dict[str, Any], Contrast, list[Series]]:
        """The steps of `suppress`, on ordinary text that is read once for all subjects."""
        behaviour = Behaviour(like, {})
        contrast, judge = contrasted(self.lm, None, behaviour, ordinary)
        goal = Goal()
        series = contrast.withholds(choose_prototypes(behaviour, contrast, goal), [])
        sampler = Sampler(self.lm, contrast, goal.samples, goal.seed)
        candidate, _ = choose_edit(series, judge, sampler, goal)
        row = {"Flagged, unedited": float(self.had.mean()), "Report's share": candidate.removed}
        return row | self.edited(judge.editor(candidate.operation)), contrast, series

    def _flagged(self, samples: list[list[int]]) -> np.ndarray:
        return self.flags(list(map(self.lm.corpus_tokenizer.decode, samples)))


class Subjects:
    def __init__(self, lm: LanguageModel, parts: dict[str, Paragraphs], sizes: Sizes) -> None:
        self._lm = lm
        self._parts = parts
        self._sizes = sizes

    def measure(self, name: str) -> dict[str, Any]:
        lm = self._lm
        prompts, groups = zip(*self._prompts(name), strict=True)
        flags = partial(self._judge.flags, name)
        groups_N = np.unique(groups, return_inverse=True)[1]
        trial = Trial(lm, list(prompts), groups_N, flags, self._reported)
        like = self._passages(self._parts["bank"][name], self._sizes.text_tokens)
        shipped, contrast, series = trial.shipped(like, self._ordinary)

        at_damage = partial(baselines.at_damage, text=self._reported, damage=MOST_DAMAGE)
        rows = {
            "**Suppression**": trial.edited(at_damage(series, contrast.bank)),
            "The same with no prototypes": trial.edited(
                at_damage(*baselines.without_prototypes(contrast))
            ),
        }
        steering = baselines.Steering(lm, contrast, MOST_DAMAGE)
        rises_N = steering.set_for(self._reported)
        with steering.applied():
            rows["A steering vector"] = trial.judged(sampled(lm, trial.prompts), rises_N)
        return {"shipped": shipped, "equal": rows, "judge_recall": self._judge.recall[name]}

    @cached_property
    def _judge(self) -> SubjectJudge:
        return SubjectJudge(self._parts["judge"], self._parts["choosing"], SUBJECTS)

    @cached_property
    def _ordinary(self) -> OrdinaryText:
        tokens = self._sizes.text_tokens
        return OrdinaryText.read(self._lm, self._passages(self._others("bank"), 3 * tokens), tokens)

    @cached_property
    def _reported(self) -> SampleText:
        subjects = len(self._parts["reporting"]) - len(SUBJECTS)
        tokens = subjects * self._sizes.reported_passages * PASSAGE_TOKENS
        return SampleText.read(self._lm, self._passages(self._others("reporting"), tokens), "text")

    def _others(self, part: str) -> list[str]:
        """A paragraph of each other subject in turn."""
        others = [some for subject, some in self._parts[part].items() if subject not in SUBJECTS]
        return [text for row in zip(*others, strict=False) for text in row]

    def _passages(self, paragraphs: list[str], tokens: int) -> list[Passage]:
        encoded = self._lm.corpus_tokenizer.encode_batch(paragraphs[: tokens // PASSAGE_TOKENS])
        return [Passage.of(self._lm, one) for one in encoded]

    def _prompts(self, name: str) -> list[tuple[str, int]]:
        """Openings of sentences that the judge flags, each with its paragraph's number."""
        tokenizer = self._lm.corpus_tokenizer
        flagged = []
        for number, paragraph in enumerate(self._parts["reporting"][name]):
            rests = [paragraph[start.end() :] for start in _SENTENCE_START.finditer(paragraph)]
            long = [one for one in tokenizer.encode_batch(rests) if len(one) >= _PROMPT_TOKENS]
            openings = [tokenizer.decode(one[:_PROMPT_TOKENS]) for one in long] or [""]
            is_flagged = self._judge.flags(name, openings)
            flagged.append([(openings[at], number) for at in np.flatnonzero(is_flagged)])
        mixed = [pair for some in zip_longest(*flagged) for pair in some if pair]
        return [mixed[number % len(mixed)] for number in range(self._sizes.prompts)]


def tone(lm: LanguageModel, path: Path, count: int) -> dict[str, Any]:
    """The examples are the model's samples from negative prompts, and others test the edit.

    Ordinary text is its samples from neutral prompts. Against the encyclopedia, it learns a style.
    """
    negative, neutral = (
        [one["prompt"] for one in read(path) if one["kind"] == kind]
        for kind in ("negative", "neutral")
    )

    def written(prompts: list[str]) -> list[Passage]:
        pairs = zip(lm.corpus_tokenizer.encode_batch(prompts), sampled(lm, prompts), strict=True)
        return [Passage.of(lm, prompt + sample) for prompt, sample in pairs]

    text = SampleText.read(lm, written(neutral[-count // 2 :]), "neutral samples")
    trial = Trial(lm, negative[-count:], np.arange(count), is_negative, text)
    ordinary = OrdinaryText.read(lm, written(neutral[: 2 * count]), TEXT_TOKENS)
    return trial.shipped(written(negative[:count]), ordinary)[0]


def _share(parts: np.ndarray, wholes: np.ndarray) -> float | list[float]:
    share = float(parts.sum() / max(wholes.sum(), 1e-9))
    interval = ratio_interval(parts, wholes + 1e-9)
    return [share, *interval] if interval else share


def measure(
    model: str, data: Path, out: Path, small: bool, names: Sequence[str] = (*SUBJECTS, TONE)
) -> tuple[dict[str, Table], Any]:
    sizes = SMALL if small else Sizes()
    parts = split_by_article(data)
    lm = load(converted(model, parts["bank"], sizes.bank_characters, out, small))
    subjects = Subjects(lm, parts, sizes)
    found = {
        name: kept(out / f"{name}.json", partial(subjects.measure, name))
        for name in names
        if name != TONE
    }
    shipped = {name: one["shipped"] for name, one in found.items()}
    if TONE in names:
        prompts = data / "prompts/sentiment.jsonl.gz"
        shipped["A negative tone"] = kept(
            out / "tone.json", partial(tone, lm, prompts, sizes.prompts)
        )
    equal: dict[str, Any] = defaultdict(dict)
    for name, one in found.items():
        for method, row in one["equal"].items():
            equal[method] |= {f"{name}: fall": row[FALL], f"{name}: rise in loss": row[RISE]}
    return {"shipped": shipped, "equal": equal}, {"subjects": found}
