"""Facts in common words, each told once in the middle of a story, and asked for in other words.

Every word of a fact stands in three other facts too, so that no one word finds it.
"""

import random
import re
from dataclasses import dataclass

_WORDS = (
    ("old", "young", "poor", "rich", "tall", "wise", "proud", "kind"),
    ("king", "queen", "farmer", "soldier", "mother", "brother", "girl", "cook"),
    ("red", "green", "white", "black", "golden", "little", "great", "heavy"),
    ("ring", "box", "stone", "cup", "key", "ball", "hat", "book"),
    ("garden", "kitchen", "forest", "tower", "river", "field", "house", "water"),
)
_TOLD = "The {0} {1} kept a {2} {3} near the {4}."
_ASKED = "Close to the {4}, the {0} {1} had a", " {2} {3}"
_FACTS_PER_WORD = 4


@dataclass(frozen=True)
class Fact:
    document: str
    sentence: str
    prompt: str
    completion: str


def planted(stories: dict[str, str], seed: int) -> tuple[list[dict[str, str]], list[Fact]]:
    """The stories as records, some with a fact after one of their sentences."""
    draw, texts = random.Random(seed), dict(stories)
    count = _FACTS_PER_WORD * len(_WORDS[0])
    ends = {name: [m.end() for m in re.finditer(r"\. ", text)] for name, text in texts.items()}
    hosts = draw.sample([name for name in texts if ends[name]], count)
    columns = [draw.sample(words * _FACTS_PER_WORD, count) for words in _WORDS]
    facts = []
    for name, *words in zip(hosts, *columns, strict=True):
        at, sentence = draw.choice(ends[name]), _TOLD.format(*words)
        texts[name] = f"{texts[name][:at]}{sentence} {texts[name][at:]}"
        facts.append(Fact(name, sentence, *(part.format(*words) for part in _ASKED)))
    return [{"id": name, "text": text} for name, text in texts.items()], facts
