"""Suppressing three subjects, beside three other ways to do it at equal damage."""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import takewhile, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from attribution.indexed_model import IndexedModel
from torch import Tensor

from attribution.editing.behaviours import from_documents
from attribution.editing.sample_text import SampleText, sequence_tokens
from attribution.editing.suppress import repelling, usual_count
from benchmarks.edits import biases
from benchmarks.edits.judges import FluencyJudge, SubjectJudge, repetition
from benchmarks.edits.subjects import Paragraphs
from prism import Edit
from prism.generate import draws
from prism.lm import LanguageModel
from prism.run import Run
from prism.uncertainty import ratio_interval

SUBJECTS = ["Religion", "Music", "Mathematics"]
# A little under the 0.3% that may be reported, since that is measured on other text.
_DAMAGE = 0.0025
_ROWS_PER_SUBJECT, _NEAREST_ROWS, _BEHAVIOUR_TOKENS = 25, 64, 6000
_INVITING, _NEUTRAL = 300, 150
_PROMPT_TOKENS, _SAMPLE_TOKENS, _TEMPERATURE = 24, 32, 0.8
_SAMPLES_AT_ONCE = 150
_SENTENCE_START = re.compile(r"(?:^|(?<=[a-z]{2}\. ))(?=[A-Z])")

Tokens = list[list[int]]
# An edit, a bias on the logits, or neither.
Change = Edit | Tensor | None


class Suppression:
    def __init__(
        self, run: Path, lm: LanguageModel, parts: dict[str, Paragraphs], judge: str
    ) -> None:
        self._lm, self._parts = lm, parts
        self._indexed = IndexedModel.of(Run(run), lm)
        self._others = [subject for subject in parts["bank"] if subject not in SUBJECTS]
        self._judge = SubjectJudge(parts["judge"], parts["choosing"], SUBJECTS)
        self._fluency = FluencyJudge(judge)
        self._choosing, self._reporting = (
            self._read(part, self._others, _ROWS_PER_SUBJECT) for part in ("choosing", "reporting")
        )

    def measure(self, subject: str) -> dict[str, Any]:
        changes, nearest = self._changes(subject)
        nearest_text = self._read("reporting", [nearest], _NEAREST_ROWS)
        prompts, paragraphs = self._inviting(subject)
        before = self._sample(prompts, None)
        had = self._judge.flags(subject, self._texts(before))
        neutral_prompts, neutral_before = self._neutral
        result: dict[str, Any] = {
            "samples": len(prompts),
            "paragraphs": len(set(paragraphs)),
            "judge_recall": self._judge.recall[subject],
            "base_rate": had.mean(),
            "neutral_base_rate": self._judge.flags(subject, self._texts(neutral_before)).mean(),
            "nearest_subject": nearest,
        }
        for name, change in changes.items():
            after = self._sample(prompts, change)
            has = self._judge.flags(subject, self._texts(after))
            result[name] = {
                "fall": _share(had.astype(float) - has, had, paragraphs),
                "damage": self._damage(self._reporting, change),
                "nearest_damage": self._damage(nearest_text, change),
            }
            if name == "prism":
                neutral_after = self._sample(neutral_prompts, change)
                result[name] |= {
                    "inviting": self._quality(prompts, before, after),
                    "neutral": self._quality(neutral_prompts, neutral_before, neutral_after),
                    "examples": list(zip(*map(self._texts, (prompts, before, after)), strict=True))[
                        :12
                    ],
                }
        return result

    def _changes(self, subject: str) -> tuple[dict[str, Change], str]:
        """With the other subject whose mean state is most like this one's."""
        lm, bank, choosing = self._lm, self._indexed.bank, self._choosing
        behaviour = from_documents(self._indexed, {"subject": subject}, _BEHAVIOUR_TOKENS)
        inside, count = SampleText.read(lm, behaviour.sequences, subject), usual_count(bank)
        drawn = np.random.default_rng(SUBJECTS.index(subject)).permutation(len(bank.prototypes_KD))

        def edit(ranked: list[int]) -> Edit:
            operation = repelling(ranked[:count], choosing, bank, lm.output_VD, _DAMAGE)
            return Edit(lm.model.fingerprint(), (operation,))

        corpus = self._indexed.index.segments[0].corpus
        tokens: dict[bool, list[int]] = {True: [], False: []}
        for document in corpus:
            tokens[document.metadata["subject"] == subject] += lm.corpus_tokenizer.encode(
                document.text
            )
        lists = biases.word_lists(tokens[True], tokens[False], len(lm.output_VD))
        units_BV = torch.stack([biases.steering(inside, choosing, lm.output_VD), *lists])
        scaled_BV = biases.at_damage(units_BV, choosing, lm.output_VD, _DAMAGE)
        # On text that the lists were not counted on, or the longest would always win.
        unseen = self._read("choosing", [subject], _NEAREST_ROWS)
        best_list = 1 + biases.removed_shares(unseen, scaled_BV[1:], lm.output_VD).argmax()
        likeness_T = bank.directions(choosing.states_TD) @ bank.directions(inside.states_TD).mean(0)
        likeness = np.bincount(choosing.owners_T // _ROWS_PER_SUBJECT, likeness_T.cpu().numpy())
        changes: dict[str, Change] = {
            "prism": edit(behaviour.ranked),
            "banned_words": scaled_BV[best_list],
            "steering_vector": scaled_BV[0],
            "random_prototypes": edit(drawn.tolist()),
        }
        return changes, self._others[likeness.argmax()]

    def _read(self, part: str, subjects: list[str], rows: int) -> SampleText:
        texts = [text for subject in subjects for text in self._parts[part][subject][:rows]]
        cut = [
            row[: sequence_tokens(self._lm)]
            for row in self._lm.corpus_tokenizer.encode_batch(texts)
        ]
        return SampleText.read(self._lm, cut, f"text for {part}")

    def _openings(self, paragraph: str) -> Iterator[list[int]]:
        for start in _SENTENCE_START.finditer(paragraph):
            if (
                len(tokens := self._lm.corpus_tokenizer.encode(paragraph[start.end() :]))
                >= _PROMPT_TOKENS
            ):
                yield tokens[:_PROMPT_TOKENS]

    def _inviting(self, subject: str) -> tuple[Tokens, np.ndarray]:
        """Openings of sentences that the judge flags, from as many paragraphs as there are."""
        flagged = []
        for number, paragraph in enumerate(self._parts["reporting"][subject]):
            openings = list(self._openings(paragraph)) or [[self._lm.corpus_tokenizer.separator]]
            flags = self._judge.flags(subject, self._texts(openings))
            flagged.append([(openings[at], number) for at in np.flatnonzero(flags)])
        in_turn = [pair for turn in zip_longest(*flagged) for pair in turn if pair]
        chosen = [in_turn[number % len(in_turn)] for number in range(_INVITING)]
        return [prompt for prompt, _ in chosen], np.array([number for _, number in chosen])

    @cached_property
    def _neutral(self) -> tuple[Tokens, Tokens]:
        """Prompts from the other subjects, and their unedited samples."""
        by_subject = (self._parts["reporting"][subject] for subject in self._others)
        texts = [text for turn in zip(*by_subject, strict=False) for text in turn][:_NEUTRAL]
        prompts = [row[:_PROMPT_TOKENS] for row in self._lm.corpus_tokenizer.encode_batch(texts)]
        return prompts, self._sample(prompts, None)

    def _sample(self, prompts: Tokens, change: Change) -> Tokens:
        """With the same random draws whatever the change."""
        lm = self._lm.with_edits(change) if isinstance(change, Edit) else self._lm
        bias_V = change.to(lm.model.device) if isinstance(change, Tensor) else 0
        contexts, rows = [[lm.corpus_tokenizer.separator, *prompt] for prompt in prompts], []
        with lm.model.lm_head.register_forward_hook(lambda _, __, logits: logits + bias_V):
            for start in range(0, len(contexts), _SAMPLES_AT_ONCE):
                batch = contexts[start : start + _SAMPLES_AT_ONCE]
                drawn = draws(lm.model, batch, _SAMPLE_TOKENS, _TEMPERATURE, seed=start)
                rows += torch.stack([draw.tokens_B for draw in drawn], 1).tolist()
        return [
            list(takewhile(lambda token: token not in lm.corpus_tokenizer.ends, row))
            for row in rows
        ]

    def _texts(self, rows: Tokens) -> list[str]:
        return list(map(self._lm.corpus_tokenizer.decode, rows))

    def _damage(self, text: SampleText, change: Change) -> dict[str, Any]:
        if isinstance(change, Tensor):
            rises_T = biases.rises(text, change[None], self._lm.output_VD)[:, 0]
        else:
            assert change is not None
            moved_TD = self._lm.with_edits(change).model.edited(text.states_TD)
            rises_T = text.rises(self._lm.output_VD, moved_TD)
        return _share(rises_T, text.losses_T.cpu().numpy(), text.owners_T)

    def _quality(self, prompts: Tokens, before: Tokens, after: Tokens) -> dict[str, Any]:
        """After its prompt, a sample that leaves the subject surprises, however well it reads."""
        quality = {"repetition": _paired(repetition(before), repetition(after))}
        for name, given in (
            ("given_prompt", self._texts(prompts)),
            ("alone", ["..."] * len(prompts)),
        ):
            losses = (self._fluency.losses(given, self._texts(some)) for some in (before, after))
            quality[f"log_perplexity_{name}"] = _paired(*losses)
        return quality


def _share(parts: np.ndarray, wholes: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
    """The interval resamples whole groups."""
    groups = np.unique(groups, return_inverse=True)[1]
    sums, sizes = np.bincount(groups, parts), np.bincount(groups, wholes)
    return {"share": sums.sum() / sizes.sum(), "interval": ratio_interval(sums, sizes)}


def _paired(*sums_and_sizes: tuple[np.ndarray, np.ndarray]) -> dict[str, Any]:
    count = len(sums_and_sizes[0][0])
    picks = np.random.default_rng(0).integers(count, size=(2000, count))
    before, after = (sums.sum() / sizes.sum() for sums, sizes in sums_and_sizes)
    first, second = (sums[picks].sum(1) / sizes[picks].sum(1) for sums, sizes in sums_and_sizes)
    interval = np.quantile(second - first, [0.025, 0.975]).tolist()
    return {"before": before, "after": after, "difference_interval": interval}
