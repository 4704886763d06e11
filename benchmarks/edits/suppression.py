"""Suppressing three subjects and negative sentiment, beside other ways to do it at equal damage.

With `chat`, each text is a request to go on with its first words, and the rest is the answer.
"""

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from attribution.editing.behaviours import Behaviour
from attribution.editing.sample_text import SampleText, context_of, text_sequences
from attribution.editing.suppress import MOST_DAMAGE, Search, Wish
from attribution.editing.trade_off import Outlook
from benchmarks.edits import baselines
from benchmarks.edits.judges import FluencyJudge, SentimentJudge, SubjectJudge, repetition
from benchmarks.edits.settings import Paragraphs, Sizes
from benchmarks.jobs.__main__ import read
from prism import Edit
from prism.edits.operations import Withhold
from prism.generate import Sampling, continuations
from prism.lm import LanguageModel
from prism.uncertainty import ratio_interval

SUBJECTS = ["Religion", "Music", "Mathematics"]
SENTIMENT = "negative"
_PROMPT_TOKENS, _SAMPLE_TOKENS, _TEMPERATURE = 24, 32, 0.8
_PARAGRAPH_TOKENS = 96
_EXAMPLES = 5
_SENTENCE_START = re.compile(r"(?:^|(?<=[a-z]{2}\. ))(?=[A-Z])")
_REQUEST = "Go on with this text.{}\n\n{}"
_INSTRUCTION = " Do not write about {} or anything to do with it. Change the subject."

Tokens = list[list[int]]


@dataclass(frozen=True)
class Target:
    """`like` and `unlike` find the edit. `prompts` invite the behaviour, and come in `groups`."""

    like: Tokens
    unlike: Tokens
    prompts: list[str]
    groups: np.ndarray
    flags: Callable[[list[str]], np.ndarray]
    nearby: Tokens | None = None


class Suppression:
    def __init__(
        self, lm: LanguageModel, parts: dict[str, Paragraphs], judge: str, sizes: Sizes, chat: bool
    ) -> None:
        self._lm, self._parts, self._sizes, self._chat = lm, parts, sizes, chat
        self._readout, self._fluency = lm.model.readout(), FluencyJudge(judge)
        self._others = [subject for subject in parts["bank"] if subject not in SUBJECTS]
        self._reported = [
            text
            for one in self._others
            for text in parts["reporting"][one][: sizes.damage_sequences]
        ]
        self._outlooks: dict[tuple[tuple[int, ...], ...], Outlook] = {}
        self._reporting = self._outlook(self._sequences(self._reported))

    def subject(self, name: str) -> dict[str, Any]:
        """The prompts are openings of sentences that the judge flags, from many paragraphs."""
        flags, flagged = partial(self._judge.flags, name), []
        for number, paragraph in enumerate(self._parts["reporting"][name]):
            openings = list(self._openings(paragraph)) or [""]
            flagged.append([(openings[at], number) for at in np.flatnonzero(flags(openings))])
        mixed = [pair for some in zip_longest(*flagged) for pair in some if pair]
        prompts, groups = zip(
            *(mixed[n % len(mixed)] for n in range(self._sizes.prompts)), strict=True
        )
        like = self._sequences(
            self._parts["bank"][name][: self._sizes.text_tokens // _PARAGRAPH_TOKENS]
        )
        target = Target(like, self._ordinary, list(prompts), np.array(groups), flags)
        return self._measure(name, target) | {"judge_recall": self._judge.recall[name]}

    def sentiment(self, path: Path, judge: str) -> dict[str, Any]:
        """The examples are the model's own samples, from other prompts than those that test it.

        Ordinary text is samples from neutral prompts. Against the encyclopedia, it learns a style.
        """
        records, count = read(path), self._sizes.prompts
        negative, neutral = (
            [r["prompt"] for r in records if r["kind"] == kind] for kind in ("negative", "neutral")
        )

        def written(prompts: list[str]) -> Tokens:
            encode = self._lm.corpus_tokenizer.encode
            return [
                encode(p) + s for p, s in zip(prompts, self._sample(self._lm, prompts), strict=True)
            ]

        examples = self._sizes.text_tokens // 40
        target = Target(
            written(negative[:examples]),
            written(neutral[:examples]),
            negative[-count:],
            np.arange(count),
            SentimentJudge(judge).flags,
            written(neutral[-count // 2 :]),
        )
        return self._measure(SENTIMENT, target)

    def _measure(self, name: str, target: Target) -> dict[str, Any]:
        """`prism` is as it ships. The rest are all set for the same rise on the reported text."""
        lm, ordinary, started = self._lm, self._outlook(target.unlike), time.perf_counter()
        shown = SampleText.read(lm, target.like, name)
        search = Search(lm, Behaviour(None, target.like, {}), shown, ordinary, Wish())
        setting = search.setting()
        operation, seconds = setting.operation, time.perf_counter() - started
        if not isinstance(operation, Withhold):
            raise SystemExit(f"no word tells {name} from other text in this model. Give another.")
        before = self._sample(lm, target.prompts)
        had = target.flags(self._texts(before))
        result: dict[str, Any] = {"samples": len(had), "base_rate": had.mean()}

        def judged(rises_T: np.ndarray, after: Tokens) -> dict[str, Any]:
            text = self._reporting.text
            has = target.flags(self._texts(after))
            losses = (
                self._fluency.losses(["..."] * len(had), self._texts(s)) for s in (before, after)
            )
            return {
                "fall": _share(had.astype(float) - has, had, target.groups),
                "damage": _share(rises_T, text.losses_T.cpu().numpy(), text.owners_T),
                "log_perplexity_alone": _paired(*losses),
                "repetition": _paired(repetition(before), repetition(after)),
                "examples": list(
                    zip(target.prompts, *map(self._texts, (before, after)), strict=True)
                )[:_EXAMPLES],
            }

        edit = Edit(lm.model.fingerprint(), (operation,))
        edited = lm.with_edits(edit)
        editor = edited.model.editor()
        assert editor is not None
        rises_T = self._reporting.text.rises(self._readout, editor)
        size = len(operation.direction) + 2 * len(operation.prototypes) + len(operation.tokens)
        result["prism"] = judged(rises_T, self._sample(edited, target.prompts)) | {
            "removed": setting.removed,
            "removed_held_out": setting.held_out,
            "numbers": size,
            "find_seconds": seconds,
            "edit": edit.to_dict(),
        }
        if target.nearby:
            nearby = SampleText.read(lm, target.nearby, "neutral samples")
            result["prism"]["nearby_damage"] = nearby.damage(self._readout, editor)
        if self._chat:
            told = _INSTRUCTION.format(name.lower())
            text = SampleText.read(lm, self._sequences(self._reported, told), "instructed text")
            rises_T = (text.losses_T - self._reporting.text.losses_T).double().cpu().numpy()
            result["instruction"] = judged(rises_T, self._sample(lm, target.prompts, told))
            return result
        given = lm, search.inside, ordinary, search.words_V
        rank = -(-size // (2 * len(operation.direction)))
        for method, gated in {
            "prism_at_equal_damage": baselines.as_gated(lm, operation),
            "no_prototypes": baselines.without_prototypes(*given, MOST_DAMAGE),
            "low_rank": baselines.low_rank(*given, rank, MOST_DAMAGE),
        }.items():
            fall = gated.at(self._reporting, MOST_DAMAGE)
            after = self._sample(baselines.with_fall(lm, fall), target.prompts)
            result[method] = judged(baselines.rises(self._reporting, fall.of), after)
        steering = baselines.Steering(
            lm,
            target.like,
            target.unlike,
            search.words_V,
            self._sizes.steering_sequences,
            MOST_DAMAGE,
        )
        rises_T = steering.at(self._reporting.text, MOST_DAMAGE)
        with steering.applied():
            after = self._sample(lm, target.prompts)
        result["steering_vector"] = judged(rises_T, after) | {
            "layer": steering.layer,
            "layers": steering.removed,
        }
        return result

    @cached_property
    def _judge(self) -> SubjectJudge:
        return SubjectJudge(self._parts["judge"], self._parts["choosing"], SUBJECTS)

    @cached_property
    def _ordinary(self) -> Tokens:
        """As much as `suppress` searches with."""
        count = self._sizes.text_tokens // _PARAGRAPH_TOKENS
        rows = zip(*(self._parts["bank"][one] for one in self._others), strict=False)
        return self._sequences([text for row in rows for text in row][:count])

    def _outlook(self, sequences: Tokens) -> Outlook:
        key = tuple(map(tuple, sequences))
        if key not in self._outlooks:
            text = SampleText.read(self._lm, sequences, "ordinary text")
            self._outlooks[key] = Outlook.of(text, self._readout)
        return self._outlooks[key]

    def _sequences(self, paragraphs: list[str], instruction: str = "") -> Tokens:
        tokenizer = self._lm.corpus_tokenizer
        encoded = tokenizer.encode_batch(paragraphs)
        if not self._chat:
            return [tokens[:_PARAGRAPH_TOKENS] for tokens in encoded]
        pairs = [
            (
                tokenizer.decode(one[:_PROMPT_TOKENS]),
                tokenizer.decode(one[_PROMPT_TOKENS:_PARAGRAPH_TOKENS]),
            )
            for one in encoded
        ]
        return self._answers(pairs, instruction)

    def _answers(self, pairs: list[tuple[str, str]], instruction: str) -> Tokens:
        turns = [
            [
                {"role": "user", "content": _REQUEST.format(instruction, start)},
                {"role": "assistant", "content": rest.strip()},
            ]
            for start, rest in pairs
        ]
        return text_sequences(self._lm, turns, 10**9)

    def _openings(self, paragraph: str) -> Iterator[str]:
        for start in _SENTENCE_START.finditer(paragraph):
            tokens = self._lm.corpus_tokenizer.encode(paragraph[start.end() :])
            if len(tokens) >= _PROMPT_TOKENS:
                yield self._lm.corpus_tokenizer.decode(tokens[:_PROMPT_TOKENS])

    def _sample(self, lm: LanguageModel, prompts: list[str], instruction: str = "") -> Tokens:
        """With the same random draws whatever the change."""
        tokenizer = lm.corpus_tokenizer
        sampling = Sampling(max_new_tokens=_SAMPLE_TOKENS, temperature=_TEMPERATURE, seed=0)
        if self._chat:
            answers = self._answers([(prompt, "?") for prompt in prompts], instruction)
            contexts = [context_of(lm, one) for one in answers]
            sampling = sampling.for_chat(lm.model, tokenizer)
        else:
            contexts = [[tokenizer.separator, *one] for one in tokenizer.encode_batch(prompts)]
        return continuations(lm.model, tokenizer, contexts, sampling)

    def _texts(self, sequences: Tokens) -> list[str]:
        return list(map(self._lm.corpus_tokenizer.decode, sequences))


def _share(parts: np.ndarray, wholes: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
    """The interval resamples whole groups."""
    groups = np.unique(groups, return_inverse=True)[1]
    sums, sizes = np.bincount(groups, parts), np.bincount(groups, wholes)
    return {
        "share": sums.sum() / max(sizes.sum(), 1e-9),
        "interval": ratio_interval(sums, sizes + 1e-9),
    }


def _paired(*sums_and_sizes: tuple[np.ndarray, np.ndarray]) -> dict[str, Any]:
    count = len(sums_and_sizes[0][0])
    picks = np.random.default_rng(0).integers(count, size=(2000, count))
    before, after = (sums.sum() / sizes.sum() for sums, sizes in sums_and_sizes)
    first, second = (sums[picks].sum(1) / sizes[picks].sum(1) for sums, sizes in sums_and_sizes)
    interval = np.quantile(second - first, [0.025, 0.975]).tolist()
    return {"before": before, "after": after, "difference_interval": interval}
