"""An encyclopedia in four parts that share no article, and a model that is converted on one."""

import random
from collections import defaultdict
from pathlib import Path

from benchmarks.data import WIKI, read
from benchmarks.workspace import SMALL_CONVERSION
from training import convert

Paragraphs = dict[str, list[str]]

# Each subject's articles are dealt out in this order, so that even a small one is in every part.
_DEALING = ("bank", "reporting", "judge", "bank", "choosing", "reporting", "judge", "bank")
_SHORTEST_CHARACTERS = 400


def split_by_article(data: Path) -> dict[str, Paragraphs]:
    """For each part, each subject's paragraphs in a fixed random order."""
    articles: dict[str, list[str]] = defaultdict(list)
    for text, subject in {one["text"]: one["subject"] for one in read(data / WIKI)}.items():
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


def converted(model: str, paragraphs: Paragraphs, characters: int, out: Path, small: bool) -> Path:
    """On as much of each subject: in the natural mix, a small one would get few prototypes."""
    records = []
    for subject, texts in paragraphs.items():
        room = characters
        for number, text in enumerate(texts):
            if room > 0:
                records.append({"id": f"{subject}-{number}", "text": text, "subject": subject})
                room -= len(text)
    random.Random(0).shuffle(records)
    if not (run := out / "model").exists():
        changes = {"model.context": 128} | (SMALL_CONVERSION if small else {})
        convert(model, records, run, changes=changes)
    return run
