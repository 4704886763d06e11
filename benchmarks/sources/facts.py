"""Invented facts, planted among look-alikes and then asked for in other words.

Four facts share each answer, each with its own subject, and every subject also stands in two
sentences of another kind. So neither the answer nor the subject alone finds a fact's rows.
"""

import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from prism.data.corpus import Corpus, is_corpus
from prism.data.sequences import Batch, Sequences
from prism.query import encode_query
from training import prepare

FACTS_BY_REPEATS = {1: 48, 10: 24, 100: 12}
_SHARING_AN_ANSWER = 4
_BACKGROUND_ROWS = 300
_SEQUENCE_TOKENS = 40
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
    """`tells_QR` marks the rows that state each query's fact."""

    training: Sequences
    queries: Batch
    tells_QR: np.ndarray
    repeats_Q: np.ndarray
    fact_Q: np.ndarray


def plant(background: Corpus, out: Path, seed: int) -> Planted:
    draw = random.Random(seed)
    words = " ".join(background.document(n).text[:8000] for n in range(60)).split()

    def name() -> str:
        syllables = (draw.choice("bdfgklmnprstvz") + draw.choice("aeiou") for _ in range(3))
        return "".join(syllables).capitalize()

    def filler(length: int) -> str:
        start = draw.randrange(len(words) - length)
        return " ".join(words[start : start + length])[: 5 * length]

    rows = [(filler(14), -1) for _ in range(_BACKGROUND_ROWS)]
    asked: list[tuple[str, str, int, int]] = []
    repeats_of = [repeats for repeats, count in FACTS_BY_REPEATS.items() for _ in range(count)]
    for fact, repeats in enumerate(repeats_of):
        if fact % _SHARING_AN_ANSWER == 0:
            answer = " " + name()
        tellings, askings = _RELATIONS[fact // _SHARING_AN_ANSWER % len(_RELATIONS)]
        subject = f"{name()} {name()}"
        for _ in range(repeats):
            rows.append((f"{filler(3)}. {draw.choice(tellings).format(subject)}{answer}.", fact))
        for aside in draw.sample(_ASIDES, 2):
            rows.append((f"{filler(3)}. {aside.format(subject)} {name()}.", -1))
        asked += [(asking.format(subject), answer, fact, repeats) for asking in askings]
    draw.shuffle(rows)
    if not is_corpus(out):
        tokenizer = str(background.path / "tokenizer")
        prepare([text for text, _ in rows], out, tokenizer=tokenizer, holdout=0)
    corpus = Corpus(out)
    spans = [corpus.document_span(number) for number in range(len(corpus))]
    training = Sequences(
        corpus, [(a, min(b, a + _SEQUENCE_TOKENS)) for a, b in spans], _SEQUENCE_TOKENS
    )
    fact_Q, repeats_Q = np.array([query[2:] for query in asked]).T
    tells_QR = fact_Q[:, None] == np.array([fact for _, fact in rows])
    return Planted(training, _batch(corpus, [q[:2] for q in asked]), tells_QR, repeats_Q, fact_Q)


def _batch(corpus: Corpus, pairs: list[tuple[str, str]]) -> Batch:
    tokens = np.full((len(pairs), _SEQUENCE_TOKENS + 1), corpus.tokenizer.separator)
    counted = np.zeros((len(pairs), _SEQUENCE_TOKENS), bool)
    for row, pair in enumerate(pairs):
        query = encode_query(corpus.tokenizer, *pair, _SEQUENCE_TOKENS)
        whole = query.context + query.targets
        tokens[row, : len(whole)] = whole
        counted[row, len(query.context) - 1 : len(whole) - 1] = True
    return Batch(tokens[:, :-1], tokens[:, 1:], np.zeros_like(counted, int), counted)


def reciprocal_ranks(scores_QR: np.ndarray, tells_QR: np.ndarray) -> np.ndarray:
    """Of the best row that tells the fact. Ties are broken at random."""
    shuffled = np.random.default_rng(0).permutation(scores_QR.shape[1])
    order = shuffled[np.argsort(-scores_QR[:, shuffled], axis=1, kind="stable")]
    return 1 / (np.take_along_axis(tells_QR, order, 1).argmax(1) + 1)
