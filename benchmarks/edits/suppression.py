"""Suppressing three subjects, beside three other ways to do it at equal damage.

Two of them use no prototypes, and bias the logits instead: banned words and a steering vector.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import takewhile, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attribution.editing.behaviours import from_documents
from attribution.editing.sample_text import SampleText
from attribution.editing.suppress import fit_repel, usual_count
from attribution.index.search import Index
from benchmarks.edits.judges import FluencyJudge, SubjectJudge, repetition
from benchmarks.edits.settings import Paragraphs, Sizes, read_paragraphs
from prism import Edit
from prism.generate import Sampling, steps
from prism.lm import LanguageModel
from prism.readout import Readout
from prism.run import Run
from prism.uncertainty import ratio_interval

SUBJECTS = ["Religion", "Music", "Mathematics"]
# A little under the 0.3% that may be reported, since that is measured on other text.
_DAMAGE = 0.0025
_PROMPT_TOKENS, _SAMPLE_TOKENS, _TEMPERATURE = 24, 32, 0.8
_SAMPLES_AT_ONCE = 150
_EXAMPLES = 12
_SENTENCE_START = re.compile(r"(?:^|(?<=[a-z]{2}\. ))(?=[A-Z])")
# A word list's length is chosen from these, as the one that suppresses most at equal damage.
LIST_SIZES = (50, 200, 800)
_STRENGTHS = np.geomspace(0.02, 30, 32)

Tokens = list[list[int]]
# An edit, a bias on the logits, or neither.
Change = Edit | Tensor | None


def word_lists(inside: list[int], outside: list[int], size: int) -> list[Tensor]:
    """A penalty of 1 on the tokens that the subject most surely over-uses.

    A true ban would make the loss infinite on any text with one of the words.
    """
    ours_V, theirs_V = (torch.bincount(torch.tensor(t), minlength=size) for t in (inside, outside))
    expected_V = (theirs_V + 1) * len(inside) / len(outside)
    ranked = ((ours_V - ours_V.sqrt() + 0.1) / expected_V * (ours_V > 1)).argsort(descending=True)
    return [torch.zeros(size).index_fill_(0, ranked[:count], -1) for count in LIST_SIZES]


def steering(inside: SampleText, outside: SampleText, readout: Readout) -> Tensor:
    """The difference of the mean final states, taken from every state."""
    bias_V = readout.signatures(outside.states_TD.mean(0) - inside.states_TD.mean(0))
    return (bias_V - bias_V.mean()).cpu() / bias_V.std().cpu()


@torch.no_grad()
def rises(text: SampleText, biases_BV: Tensor, readout: Readout) -> np.ndarray:
    """In each token's loss under each bias: tokens x biases."""
    biases_BV = biases_BV.to(text.states_TD.device)
    biases_BV = biases_BV - biases_BV.amax(1, True)
    factors_VB = biases_BV.clamp(min=-60).exp().T.contiguous()
    found_TB = -biases_BV.T[text.targets_T]
    for part, logits_TV in readout.in_chunks(text.states_TD):
        found_TB[part] += (logits_TV.softmax(-1) @ factors_VB).log()
    return found_TB.double().cpu().numpy()


def removed_shares(text: SampleText, biases_BV: Tensor, readout: Readout) -> np.ndarray:
    """How much of its probability a token loses. The loss would favour a huge penalty on a few."""
    return -np.expm1(-rises(text, biases_BV, readout).clip(min=0)).mean(0)


def at_damage(units_BV: Tensor, text: SampleText, readout: Readout, damage: float) -> Tensor:
    """Each bias at the strength where the text's loss rises by this share."""
    grid_BGV = units_BV[:, None] * torch.tensor(_STRENGTHS).float()[:, None]
    shares = rises(text, grid_BGV.flatten(0, 1), readout).sum(0) / float(text.losses_T.sum())
    curves = np.maximum.accumulate(shares.reshape(len(units_BV), -1), 1)
    strengths = [np.interp(damage, curve, _STRENGTHS) for curve in curves]
    return units_BV * torch.tensor(strengths).float()[:, None]


class Suppression:
    def __init__(
        self, run: Path, lm: LanguageModel, parts: dict[str, Paragraphs], judge: str, sizes: Sizes
    ) -> None:
        self._lm, self._parts, self._sizes = lm, parts, sizes
        self._index, self._readout = Index.of(Run(run), lm), lm.model.readout()
        self._others = [subject for subject in parts["bank"] if subject not in SUBJECTS]
        for subject in self._others:
            # A sequence's subject is later told by its number.
            if (count := len(parts["choosing"][subject])) < sizes.damage_sequences:
                raise SystemExit(
                    f"{subject} has {count} long paragraph(s) to choose settings on, and needs "
                    f"{sizes.damage_sequences}. Give more articles, or pass --small."
                )
        self._judge = SubjectJudge(parts["judge"], parts["choosing"], SUBJECTS)
        self._fluency = FluencyJudge(judge)
        self._choosing, self._reporting = (
            self._read(part, self._others, sizes.damage_sequences)
            for part in ("choosing", "reporting")
        )

    def measure(self, subject: str) -> dict[str, Any]:
        changes, nearest = self._changes(subject)
        nearest_text = self._read("reporting", [nearest], self._sizes.nearest_sequences)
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
                examples = list(zip(*map(self._texts, (prompts, before, after)), strict=True))
                result[name] |= {
                    "inviting": self._quality(prompts, before, after),
                    "neutral": self._quality(neutral_prompts, neutral_before, neutral_after),
                    "examples": examples[:_EXAMPLES],
                }
        return result

    def _changes(self, subject: str) -> tuple[dict[str, Change], str]:
        """With the other subject whose mean state is most like this one's."""
        lm, bank, choosing = self._lm, self._index.bank, self._choosing
        readout, sizes = self._readout, self._sizes
        behaviour = from_documents(self._index, {"subject": subject}, sizes.behaviour_tokens)
        inside, count = SampleText.read(lm, behaviour.sequences, subject), usual_count(bank)
        drawn = np.random.default_rng(SUBJECTS.index(subject)).permutation(len(bank.prototypes_KD))

        def edit(ranked: list[int]) -> Edit:
            operation = fit_repel(ranked[:count], choosing, bank, readout, _DAMAGE)
            return Edit(lm.model.fingerprint(), (operation,))

        tokens: dict[bool, list[int]] = {True: [], False: []}
        for document in self._index.segments[0].corpus:
            is_inside = document.metadata["subject"] == subject
            tokens[is_inside] += lm.corpus_tokenizer.encode(document.text)
        lists = word_lists(tokens[True], tokens[False], len(readout))
        units_BV = torch.stack([steering(inside, choosing, readout), *lists])
        scaled_BV = at_damage(units_BV, choosing, readout, _DAMAGE)
        # On text that the lists were not counted on, or the longest would always win.
        unseen = self._read("choosing", [subject], sizes.nearest_sequences)
        best_list = 1 + removed_shares(unseen, scaled_BV[1:], readout).argmax()
        likeness_T = bank.directions(choosing.states_TD) @ bank.directions(inside.states_TD).mean(0)
        subjects_T = choosing.owners_T // sizes.damage_sequences
        likeness = np.bincount(subjects_T, likeness_T.cpu().numpy())
        changes: dict[str, Change] = {
            "prism": edit(behaviour.ranked),
            "banned_words": scaled_BV[best_list],
            "steering_vector": scaled_BV[0],
            "random_prototypes": edit(drawn.tolist()),
        }
        return changes, self._others[likeness.argmax()]

    def _read(self, part: str, subjects: list[str], most: int) -> SampleText:
        texts = [text for subject in subjects for text in self._parts[part][subject][:most]]
        return read_paragraphs(self._lm, texts, part)

    def _openings(self, paragraph: str) -> Iterator[list[int]]:
        for start in _SENTENCE_START.finditer(paragraph):
            tokens = self._lm.corpus_tokenizer.encode(paragraph[start.end() :])
            if len(tokens) >= _PROMPT_TOKENS:
                yield tokens[:_PROMPT_TOKENS]

    def _inviting(self, subject: str) -> tuple[Tokens, np.ndarray]:
        """Openings of sentences that the judge flags, from as many paragraphs as there are."""
        flagged = []
        for number, paragraph in enumerate(self._parts["reporting"][subject]):
            openings = list(self._openings(paragraph)) or [[self._lm.corpus_tokenizer.separator]]
            flags = self._judge.flags(subject, self._texts(openings))
            flagged.append([(openings[at], number) for at in np.flatnonzero(flags)])
        mixed = [pair for some in zip_longest(*flagged) for pair in some if pair]
        chosen = [mixed[number % len(mixed)] for number in range(self._sizes.inviting_prompts)]
        return [prompt for prompt, _ in chosen], np.array([number for _, number in chosen])

    @cached_property
    def _neutral(self) -> tuple[Tokens, Tokens]:
        """Prompts from the other subjects, and their unedited samples."""
        by_subject = (self._parts["reporting"][subject] for subject in self._others)
        texts = [text for some in zip(*by_subject, strict=False) for text in some]
        encoded = self._lm.corpus_tokenizer.encode_batch(texts[: self._sizes.neutral_prompts])
        prompts = [tokens[:_PROMPT_TOKENS] for tokens in encoded]
        return prompts, self._sample(prompts, None)

    def _sample(self, prompts: Tokens, change: Change) -> Tokens:
        """With the same random draws whatever the change."""
        lm = self._lm.with_edits(change) if isinstance(change, Edit) else self._lm
        bias_V = change.to(lm.model.device) if isinstance(change, Tensor) else 0
        contexts, sequences = [[lm.corpus_tokenizer.separator, *prompt] for prompt in prompts], []
        with lm.model.lm_head.register_forward_hook(lambda _, __, logits: logits + bias_V):
            for start in range(0, len(contexts), _SAMPLES_AT_ONCE):
                batch = contexts[start : start + _SAMPLES_AT_ONCE]
                sampling = Sampling(
                    max_new_tokens=_SAMPLE_TOKENS, temperature=_TEMPERATURE, seed=start
                )
                drawn = steps(lm.model, batch, sampling)
                sequences += torch.stack([step.tokens_B for step in drawn], 1).tolist()
        return [
            list(takewhile(lambda token: token not in lm.corpus_tokenizer.ends, tokens))
            for tokens in sequences
        ]

    def _texts(self, sequences: Tokens) -> list[str]:
        return list(map(self._lm.corpus_tokenizer.decode, sequences))

    def _damage(self, text: SampleText, change: Change) -> dict[str, Any]:
        if isinstance(change, Tensor):
            rises_T = rises(text, change[None], self._readout)[:, 0]
        else:
            assert change is not None
            editor = self._lm.with_edits(change).model.editor()
            assert editor is not None
            rises_T = text.rises(self._readout, editor(text.states_TD))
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
