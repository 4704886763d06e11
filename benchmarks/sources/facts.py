"""Invented facts, planted among look-alikes and then asked for in other words.

Four facts share each answer, each with its own subject, and every subject also stands in two
sentences of another kind. So neither the answer nor the subject alone finds a fact's sequences.
"""

import random
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.sources.trials import Sizes
from prism.data.corpus import Corpus, is_corpus
from prism.data.sequences import Batch, Sequences
from prism.inference.query import encode_pair
from training import prepare

_SHARING_AN_ANSWER = 4
# How each kind of fact is told, and how it is asked.
_RELATIONS = (
    (
        ("{} was born in", "{} was born in the town of", "The painter {} was born at"),
        ("The birthplace of {} is", "{} is a native of"),
    ),
    (
        ("{} married", "In that year {} married", "{} was married to"),
        ("The wife of {} was", "{} had a wife named"),
    ),
    (
        ("{} founded the company", "{} was the founder of", "Later {} founded"),
        ("The firm that {} started is called", "{} set up a business named"),
    ),
)
_ASIDES = ("{} died in", "{} was a student of", "{} wrote a book about", "{} often visited")


@dataclass(frozen=True)
class Planted:
    """`tells_QR` marks the sequences that state each query's fact."""

    training: Sequences
    queries: Batch
    tells_QR: np.ndarray
    repeats_Q: np.ndarray
    fact_Q: np.ndarray


def plant(background: Corpus, out: Path, seed: int, sizes: Sizes) -> Planted:
    draw = random.Random(seed)
    words = " ".join(document.text[:8000] for document in islice(background, 60)).split()

    def name() -> str:
        syllables = (draw.choice("bdfgklmnprstvz") + draw.choice("aeiou") for _ in range(3))
        return "".join(syllables).capitalize()

    def filler(length: int) -> str:
        start = draw.randrange(len(words) - length)
        return " ".join(words[start : start + length])[: 5 * length]

    texts = [(filler(14), -1) for _ in range(sizes.background_sequences)]
    queries: list[tuple[str, str, int, int]] = []
    repeats_of = [repeats for repeats, count in sizes.facts.items() for _ in range(count)]
    for fact, repeats in enumerate(repeats_of):
        if fact % _SHARING_AN_ANSWER == 0:
            answer = " " + name()
        tellings, prompts = _RELATIONS[fact // _SHARING_AN_ANSWER % len(_RELATIONS)]
        subject = f"{name()} {name()}"
        for _ in range(repeats):
            texts.append((f"{filler(3)}. {draw.choice(tellings).format(subject)}{answer}.", fact))
        for aside in draw.sample(_ASIDES, 2):
            texts.append((f"{filler(3)}. {aside.format(subject)} {name()}.", -1))
        queries += [(prompt.format(subject), answer, fact, repeats) for prompt in prompts]
    draw.shuffle(texts)
    if not is_corpus(out):
        tokenizer = str(background.path / "tokenizer")
        prepare([text for text, _ in texts], out, tokenizer=tokenizer, holdout=0)
    corpus = Corpus(out)
    spans = map(corpus.document_span, range(len(corpus)))
    length = sizes.fact_tokens
    training = Sequences(corpus, [(a, min(b, a + length)) for a, b in spans], length)
    fact_Q, repeats_Q = np.array([query[2:] for query in queries]).T
    tells_QR = fact_Q[:, None] == np.array([fact for _, fact in texts])
    batch = _batch(corpus, [query[:2] for query in queries], length)
    return Planted(training, batch, tells_QR, repeats_Q, fact_Q)


def _batch(corpus: Corpus, pairs: list[tuple[str, str]], length: int) -> Batch:
    """Each starts with the separator, and only its answer counts."""
    tokens = np.full((len(pairs), length + 1), corpus.tokenizer.separator)
    counted = np.zeros((len(pairs), length), bool)
    for number, pair in enumerate(pairs):
        prompt, answer = encode_pair(corpus.tokenizer, *pair)
        end = len(prompt) + len(answer)
        tokens[number, 1 : end + 1] = prompt + answer
        counted[number, len(prompt) : end] = True
    return Batch(tokens[:, :-1], tokens[:, 1:], np.zeros_like(counted, int), counted)


def reciprocal_ranks(scores_QR: np.ndarray, tells_QR: np.ndarray) -> np.ndarray:
    """Of the best sequence that tells the fact. Ties are broken at random."""
    shuffled = np.random.default_rng(0).permutation(scores_QR.shape[1])
    order = shuffled[np.argsort(-scores_QR[:, shuffled], axis=1, kind="stable")]
    return 1 / (np.take_along_axis(tells_QR, order, 1).argmax(1) + 1)
