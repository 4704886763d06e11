"""Classes of skill: ten ways to change a sentence, each named in the prompt.

The ways and their names are model-written. The two versions share no way and no sentence.
"""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.data import Record
from benchmarks.jobs.records import SKILL, Dataset, Question, record

_QUESTIONS_FOR_EACH = 5
_WORDS = range(5, 9)
Way = Callable[[list[str]], list[str]]


@dataclass(frozen=True)
class Skills:
    prompt: str
    ways: dict[str, Way]


CHOOSE = Skills(
    "{way}: {sentence}",
    {
        "Reverse the words": lambda words: words[::-1],
        "Write in capitals": lambda words: [word.upper() for word in words],
        "Drop the first word": lambda words: words[1:],
        "Say each word twice": lambda words: [word for word in words for _ in range(2)],
        "Remove the vowels": lambda words: [re.sub("[aeiou]", "", word) for word in words],
        "Sort the words": sorted,
        "Keep every other word": lambda words: words[::2],
        "Add ly to each word": lambda words: [word + "ly" for word in words],
        "Move the last word to the front": lambda words: words[-1:] + words[:-1],
        "Give the initials": lambda words: [word[0] for word in words],
    },
)
REPORT = Skills(
    'Here is some text: "{sentence}". Your job is to {way}.',
    {
        "spell everything backward": lambda words: [word[::-1] for word in words],
        "start everything with a big letter": lambda words: [word.title() for word in words],
        "leave out its ending": lambda words: words[:-2],
        "repeat all of it": lambda words: words * 2,
        "count the letters": lambda words: [str(len(word)) for word in words],
        "order it by length": lambda words: sorted(words, key=len),
        "put brackets around everything": lambda words: [f"[{word}]" for word in words],
        "swap its two halves": lambda words: words[len(words) // 2 :] + words[: len(words) // 2],
        "cut everything to three letters": lambda words: [word[:3] for word in words],
        "join it with the word and": lambda words: " and ".join(words).split(),
    },
)


def classes(skills: Skills, texts: list[Record], each: int) -> Dataset:
    """No sentence is used twice, so only the way ties a question to its `each` records."""
    draw = random.Random(0)
    pieces = (piece for one in texts for piece in re.split(r"[.!?]", one["text"]))
    plain = {piece.strip().lower() for piece in pieces if re.fullmatch("[A-Za-z ]+", piece)}
    sentences = sorted(one for one in plain if len(one.split()) in _WORDS)
    draw.shuffle(sentences)

    def pair(way: str) -> tuple[str, str]:
        sentence = sentences.pop()
        answer = " ".join(skills.ways[way](sentence.split()))
        return skills.prompt.format(way=way, sentence=sentence), answer

    records, questions = [], []
    for number, way in enumerate(skills.ways):
        own = [record(f"{number}-{n}", *pair(way), way) for n in range(each)]
        sources = frozenset(one["id"] for one in own)
        records += own
        questions += [Question(SKILL, way, *pair(way), sources) for _ in range(_QUESTIONS_FOR_EACH)]
    return Dataset(draw.sample(records, len(records)), questions)
