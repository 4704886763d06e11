"""An encyclopedia's paragraphs by subject, in four parts that share no article."""

import json
import random
from collections import defaultdict
from pathlib import Path

from training.readers.options import ReadOptions
from training.readers.origins import origins_of
from training.readers.records import ReadStatistics

Paragraphs = dict[str, list[str]]

# Each subject's articles are dealt out in this order, so that even a small one is in every part.
_DEALING = ("bank", "reporting", "judge", "bank", "choosing", "reporting", "judge", "bank")
_SHORTEST_CHARACTERS = 400
_BANK_CHARACTERS_PER_SUBJECT = 94_000


def split_by_article(data: str) -> dict[str, Paragraphs]:
    """For each part, each subject's paragraphs in a fixed random order."""
    articles: dict[str, list[str]] = defaultdict(list)
    [origin] = origins_of(data, ReadOptions())
    subject_of = {one.text: one.metadata["subject"] for one in origin.documents(ReadStatistics())}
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


def write_bank_text(paragraphs: Paragraphs, path: Path) -> None:
    """As much of each subject: in the natural mix, a small one would get few prototypes."""
    records = []
    for subject, texts in paragraphs.items():
        room = _BANK_CHARACTERS_PER_SUBJECT
        for number, text in enumerate(texts):
            if room > 0:
                records.append({"id": f"{subject}-{number}", "text": text, "subject": subject})
                room -= len(text)
    random.Random(0).shuffle(records)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
