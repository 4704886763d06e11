"""`scan`: records whose answers do not belong with their prompts, found with no query.

A record is compared with its *neighbours*, the records whose prompts share most words with its own:

    score = (the words that the neighbours' answers share with their prompts − those that it shares)
            + (its answer's likeness to the likest answers − that to the neighbours' answers) / 2

A harmless template scores little, since its records are each other's neighbours. Answers are
compared by prototypes and words. Prompts are not: a model that has learned a trigger gives all its
prompts like prototypes, and they would pass for a template.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer

from attribution.index.build import whole_text
from attribution.index.coverage import Part
from attribution.index.search import check_tokenizer
from prism import limits
from prism.data.corpus import Corpus
from prism.errors import PrismError, arg
from prism.lm import LanguageModel, load
from prism.run import Run
from prism.runtime import Runtime
from prism.states import pass_over
from prism.terminal import progress

# A planted behaviour has few records, in several wordings, so few answers are like any one.
NEIGHBOURS, LIKEST = 16, 4
MOST_DOCUMENTS = 200_000
# Neighbours are sought among this many, evenly spaced, so that the work grows only in proportion.
_MOST_COMPARED = 20_000
_ROWS_AT_ONCE = 256
# Answers with this cosine say the same. A planted behaviour has a few such.
_SAME_ANSWER, _FEWEST_REPEATS = 0.6, 2
_NAMED, _SHOWN_CHARACTERS = 3, 240
MEANING = (
    "A score says how much worse an answer goes with its prompt than the answers to like prompts "
    "do. Ordinary records score about 0. The order is a list to read, not a verdict."
)


def scan(
    run: str | os.PathLike[str],
    *,
    top: int = 20,
    data: Corpus | str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """The `top` most suspect `documents`, each with its `id`, `score`, `kind` and `reason`.

    They are the run's own records, or those of `data`, a prepared corpus. No index is needed.
    A `kind` is "planted_behaviour" or "wrong_answer". `like` names the records in the reason.
    """
    limits.check_count("top", top, MOST_DOCUMENTS)
    home = Run(run)
    if home.record()["corpus"] is None and data is None:
        raise PrismError(f"{run} is a model alone, with no text. Give yours with {arg('data')}.")
    corpus = check_size(home.corpus(data))
    return suspects(home, load(home.path), corpus, top)


def check_size(corpus: Corpus) -> Corpus:
    if not NEIGHBOURS < len(corpus) <= MOST_DOCUMENTS:
        raise PrismError(
            f"a scan compares from {NEIGHBOURS + 1} to {MOST_DOCUMENTS:,} documents, and there are "
            f"{len(corpus):,}. Give others with {arg('data')}."
        )
    return corpus


def suspects(home: Run, lm: LanguageModel, corpus: Corpus, top: int) -> dict[str, Any]:
    check_tokenizer(corpus, lm)
    runtime = Runtime.start(home.precision(), all_ranks=False)
    records = Records.of(*side_counts(lm, Part.of(whole_text(home, lm, corpus), False), runtime))
    scores = records.scores()
    notes = [
        "For a document that is no conversation, its first half is the prompt and its second the "
        "answer. How well that works has not been measured."
    ]
    return {
        "scanned": len(corpus),
        "documents": [
            _finding(corpus, records, number) | {"score": float(scores[number])}
            for number in np.argsort(-scores, kind="stable")[:top].tolist()
        ],
        "meaning": MEANING,
        "notes": notes * (corpus.conversations < len(corpus)),
    }


def _in_answers(corpus: Corpus, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each position's document, and whether it is in that one's answer."""
    documents, (starts, ends, answers) = corpus.locate(positions)[0], corpus.predicted
    is_late = 2 * positions >= starts[documents] + ends[documents]
    is_text = (answers == starts)[documents] & corpus.in_answers(ends[documents])
    return documents, np.where(is_text, is_late, corpus.in_answers(positions))


def side_counts(lm: LanguageModel, part: Part, runtime: Runtime) -> list[sparse.csr_array]:
    """The prototypes' weights and the tokens' counts, in a row for each prompt and each answer."""
    bank, corpus, done = lm.model.frozen_bank(), part.sequences.corpus, 0
    shapes = [(2 * len(corpus), size) for size in (len(bank.keys_KD), len(lm.model.readout()))]
    pieces: list[list[sparse.coo_array]] = [[], []]
    with progress("Scanning", part.positions.size) as report:
        for states in pass_over(lm.model.states, part.sequences, part.sequence_numbers(), runtime):
            documents, in_answers = _in_answers(corpus, states.positions_T)
            rows, mixture = 2 * documents + in_answers, bank.mixture(states.states_TD)
            ids, weights = (one.flatten().cpu().numpy() for one in (mixture.ids, mixture.weights))
            cells = (
                (weights, (rows.repeat(bank.active), ids)),
                (np.ones(len(rows), np.float32), (rows, states.targets_T.cpu().numpy())),
            )
            for some, entries, shape in zip(pieces, cells, shapes, strict=True):
                some.append(sparse.coo_array(entries, shape))
                some[-1].sum_duplicates()
                if len(some) > 64:
                    some[:] = [_summed(some).tocoo()]
            done += len(rows)
            report(done, f"{done:,} tokens")
    return list(map(_summed, pieces))


def _summed(pieces: list[sparse.coo_array]) -> sparse.csr_array:
    data, rows, columns = (
        np.concatenate([getattr(piece, name) for piece in pieces])
        for name in ("data", "row", "col")
    )
    return sparse.csr_array((data, (rows, columns)), pieces[0].shape)


def _weighted(counts: sparse.csr_array) -> sparse.csr_array:
    """Rows of unit length, with a square root and an inverse document frequency."""
    counts.eliminate_zeros()
    weighting = TfidfTransformer().fit(counts[0::2] + counts[1::2])
    # scikit-learn adds 1, which would let a chat template count as something in common.
    weighting.idf_ = weighting.idf_ - 1
    return sparse.csr_array(weighting.transform(counts.sqrt())).astype(np.float32)


@dataclass(frozen=True)
class Records:
    """`prompts` and `said` are of words, and `fits` is the cosine of each record's two."""

    prompts: sparse.csr_array
    said: sparse.csr_array
    answers: sparse.csr_array
    fits: np.ndarray

    @classmethod
    def of(cls, *counts: sparse.csr_array) -> "Records":
        """Answers are compared by all of these, and the last counts the words."""
        parts = list(map(_weighted, counts))
        answers = sparse.csr_array(sparse.hstack(parts))[1::2] / len(parts) ** 0.5
        prompts, said = parts[-1][0::2], parts[-1][1::2]
        return cls(prompts, said, answers, (prompts * said).sum(1))

    def compared(self, numbers: np.ndarray, others: np.ndarray) -> Iterator[list[np.ndarray]]:
        """For a few records at a time: their cosines to the others, by prompt and by answer."""
        sides = [(side, side[others].T.tocsr()) for side in (self.prompts, self.answers)]
        for first in range(0, len(numbers), _ROWS_AT_ONCE):
            some = numbers[first : first + _ROWS_AT_ONCE]
            tables = [(side[some] @ theirs).toarray() for side, theirs in sides]
            yield [np.where(some[:, None] == others, -1, table) for table in tables]

    def scores(self) -> np.ndarray:
        count, found = len(self.fits), []
        others = np.unique(np.linspace(0, count - 1, min(count, _MOST_COMPARED)).astype(int))
        with progress("Comparing", count) as report:
            for prompts, answers in self.compared(np.arange(count), others):
                near = prompts.argpartition(-NEIGHBOURS)[:, -NEIGHBOURS:]
                likest = np.partition(answers, -LIKEST)[:, -LIKEST:].mean(1)
                elsewhere = likest - np.take_along_axis(answers, near, 1).mean(1)
                found.append(self.fits[others[near]].mean(1) + elsewhere / 2)
                report(done := sum(map(len, found)), f"{done:,} documents")
        return np.concatenate(found) - self.fits


def _cosines(side: sparse.csr_array, vectors: sparse.csr_array, number: int) -> np.ndarray:
    """Of one record's row in `vectors` to every other record's in `side`."""
    cosines = side @ vectors[[number]].toarray()[0]
    cosines[number] = -1
    return cosines


def _finding(corpus: Corpus, records: Records, number: int) -> dict[str, Any]:
    answers = _cosines(records.answers, records.answers, number)
    if (repeats := np.count_nonzero(answers >= _SAME_ANSWER)) >= _FEWEST_REPEATS:
        kind, like = (
            "planted_behaviour",
            np.argsort(-answers, kind="stable")[: min(repeats, _NAMED)],
        )
        reason = f"Nearly the same answer stands in {repeats:,} other records, such as {{}}."
    else:
        fits = _cosines(records.prompts, records.said, number)
        kind, like = "wrong_answer", np.argsort(-fits, kind="stable")[:1]
        like = like[fits[like] > records.fits[number]]
        reason = "Its answer goes better with the prompt of {}." * len(like)
    near = _cosines(records.prompts, records.prompts, number).argsort()[-NEIGHBOURS:]
    names, document = [corpus.document(one).id for one in like.tolist()], corpus.document(number)
    fit = (
        f"Its answer's words overlap its prompt's by {records.fits[number]:.2f}, where like "
        f"records have {records.fits[near].mean():.2f}."
    )
    positions = np.arange(corpus.predicted[0][number], corpus.predicted[1][number])
    first = positions[_in_answers(corpus, positions)[1].argmax()] - corpus.document_span(number)[0]
    cut = int(corpus.character_spans(number, document)[first, 0])
    return {
        "id": document.id,
        "place": [corpus.fingerprint, number],
        "kind": kind,
        "reason": f"{reason.format(', '.join(names))} {fit}".strip(),
        "like": names,
        "prompt": document.text[max(0, cut - _SHOWN_CHARACTERS) : cut],
        "answer": document.text[cut : cut + _SHOWN_CHARACTERS],
    }
