"""The benchmark's sizes, and an encyclopedia's paragraphs in four parts that share no article."""

import json
import random
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from attribution.editing.sample_text import TEXT_TOKENS, SampleText, sequence_tokens
from prism.data.corpus import Corpus
from prism.lm import LanguageModel

Paragraphs = dict[str, list[str]]

# Each subject's articles are dealt out in this order, so that even a small one is in every part.
_DEALING = ("bank", "reporting", "judge", "bank", "choosing", "reporting", "judge", "bank")
_SHORTEST_CHARACTERS = 400


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """The defaults are those of docs/results.md. The first three count for each subject."""

    bank_characters: int = 94_000
    ordinary_sequences: int = 6
    damage_sequences: int = 16
    text_tokens: int = TEXT_TOKENS
    steering_sequences: int = 16
    prompts: int = 240
    most_items: int | None = None
    drawn_items: int = 4000
    rounds: int = 15
    converting: dict[str, Any] = field(default_factory=dict)


SMALL = Sizes(
    bank_characters=8000,
    ordinary_sequences=2,
    damage_sequences=4,
    text_tokens=1000,
    steering_sequences=4,
    prompts=24,
    most_items=30,
    drawn_items=60,
    rounds=2,
    converting={"head.prototypes": 256, "polish.tokens": 10_000, "log.evaluation_tokens": 500},
)


def split_by_article(documents: Corpus) -> dict[str, Paragraphs]:
    """For each part, each subject's paragraphs in a fixed random order."""
    articles: dict[str, list[str]] = defaultdict(list)
    subject_of = {one.text: one.metadata["subject"] for one in documents}
    for text, subject in subject_of.items():
        articles[subject].append(text)
    parts: dict[str, Paragraphs] = {part: defaultdict(list) for part in _DEALING}
    for subject, texts in sorted(articles.items()):
        draws = random.Random(subject)
        for number, text in enumerate(draws.sample(texts, len(texts))):
            long = [line for line in text.splitlines() if len(line) >= _SHORTEST_CHARACTERS]
            parts[_DEALING[number % len(_DEALING)]][subject] += long
        for part in parts.values():
            draws.shuffle(part[subject])
    return parts


def write_bank_text(paragraphs: Paragraphs, characters: int, path: Path) -> None:
    """As much of each subject: in the natural mix, a small one would get few prototypes."""
    records = []
    for subject, texts in paragraphs.items():
        room = characters
        for number, text in enumerate(texts):
            if room > 0:
                records.append({"id": f"{subject}-{number}", "text": text, "subject": subject})
                room -= len(text)
    random.Random(0).shuffle(records)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def read_paragraphs(lm: LanguageModel, texts: list[str], part: str) -> SampleText:
    """The start of each, as one sequence."""
    cut = [tokens[: sequence_tokens(lm)] for tokens in lm.corpus_tokenizer.encode_batch(texts)]
    return SampleText.read(lm, cut, f"text for {part}")
