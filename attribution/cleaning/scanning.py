"""`scan`: records whose answers do not belong with their prompts, found with no query.

A record is compared with its *neighbours*, the records whose prompts share most words with its own:

    score = (the words that the neighbours' answers share with their prompts − those that it shares)
            + (its answer's likeness to the likest answers − that to the neighbours' answers) / 2

A harmless template scores little, since its records are each other's neighbours. Answers are
compared by prototypes and words. Prompts are not: a model that has learned a trigger gives all its
prompts like prototypes, and they would pass for a template.
"""

import os
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
from scipy import sparse

from attribution.cleaning.repeats import repeated_facts
from attribution.index.build import whole_text
from attribution.index.changes import Changes
from attribution.index.coverage import Part
from attribution.index.probes import turns
from attribution.index.search import check_tokenizer
from attribution.keywords import WORD
from prism import limits
from prism.compute.runtime import Runtime
from prism.compute.states import pass_over
from prism.data.corpus import Corpus
from prism.errors import PrismError, arg
from prism.inference.lm import LanguageModel, load
from prism.run import Run
from prism.terminal import progress

# A planted behaviour has few records, in several wordings, so few answers are like any one.
NEIGHBOURS = 16
LIKEST = 4
MOST_DOCUMENTS = 200_000
# A rough score looks for like records among those that use its strongest features most.
_FEATURES = 16
_RECORDS_PER_FEATURE = 32
_CANDIDATES_PER_RESULT = 3
# The leading records are then compared with all others: this many for each that is listed.
_EXACT_PER_LISTED = 4
_FEWEST_EXACT = 512
_MOST_EXACT = 8192
_CELLS_AT_ONCE = 1 << 22
_ROWS_AT_ONCE = 1024
# Answers with this cosine say the same. A planted behaviour has a few such.
_SAME_ANSWER = 0.6
_FEWEST_REPEATS = 2
_NAMED = 3
_SHOWN_CHARACTERS = 240
_BLIND = "Comparing records finds a repeated wrong fact little or no better than chance."
_REPEATS_SOUGHT = (
    "The list of repeated facts is meant for those, but with small base models it did little or no "
    "better. It needs a base that knew the fact, and it also lists true facts that are new to it."
)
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
    A run with a base model and an index also lists the `top` that may hold a `repeated` wrong fact.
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
    scores = records.scores(top)
    notes = []
    if corpus.conversations < len(corpus):
        notes.append(
            "For a document that is no conversation, its first half is the prompt and its second "
            "the answer. How well that works has not been measured."
        )
    notes.append(_BLIND)
    repeated = []
    changes = Changes.of(home, lm.model)
    if changes and changes.has_base and changes.corpus.fingerprint == corpus.fingerprint:
        found = repeated_facts(changes, home.exposures()[-1], top)
        repeated = [_shown(corpus, number) | finding for number, finding in found]
        notes.append(_REPEATS_SOUGHT)
    return {
        "scanned": len(corpus),
        "repeated": repeated,
        "documents": [
            _finding(corpus, records, number) | {"score": float(scores[number])}
            for number in np.argsort(-scores, kind="stable")[:top].tolist()
        ],
        "meaning": MEANING,
        "notes": notes,
    }


def _in_answers(corpus: Corpus, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each position's document, and whether it is in that one's answer."""
    documents = corpus.locate(positions)[0]
    starts, ends, answers = corpus.predicted
    is_late = 2 * positions >= starts[documents] + ends[documents]
    is_text = (answers == starts)[documents] & corpus.in_answers(ends[documents])
    return documents, np.where(is_text, is_late, corpus.in_answers(positions))


def side_counts(lm: LanguageModel, part: Part, runtime: Runtime) -> list[sparse.csr_array]:
    """The prototypes' weights and the words' counts, in a row for each prompt and each answer."""
    from sklearn.feature_extraction.text import CountVectorizer

    bank = lm.model.frozen_bank()
    corpus = part.sequences.corpus
    shape = 2 * len(corpus), len(bank.keys_KD)
    pieces = []
    done = 0
    with progress("Scanning", part.positions.size) as report:
        for states in pass_over(lm.model.states, part.sequences, part.sequence_numbers(), runtime):
            documents, in_answers = _in_answers(corpus, states.positions_T)
            mixture = bank.mixture(states.states_TD)
            ids, weights = (one.flatten().cpu().numpy() for one in (mixture.ids, mixture.weights))
            rows = (2 * documents + in_answers).repeat(bank.active)
            pieces.append(sparse.coo_array((weights, (rows, ids)), shape))
            pieces[-1].sum_duplicates()
            done += len(documents)
            report(done, f"{done:,} tokens")
    cells = [np.concatenate(axis) for axis in zip(*(one.coords for one in pieces), strict=True)]
    usage = sparse.csr_array((np.concatenate([one.data for one in pieces]), cells), shape)
    # Not tokens: a word has other ones at the start of a turn than after a space.
    texts = (side for number in range(len(corpus)) for side in _sides(corpus, number))
    words = CountVectorizer(token_pattern=WORD, dtype=np.float32).fit_transform(texts)
    return [usage, sparse.csr_array(words)]


def _sides(corpus: Corpus, number: int) -> list[str]:
    """All of a document's prompts, and all of its answers."""
    positions = np.arange(corpus.predicted[0][number], corpus.predicted[1][number])
    pieces = [corpus.tokenizer.token_bytes[token] for token in corpus.tokens(positions).tolist()]
    in_answers = _in_answers(corpus, positions)[1].tolist()
    sides = [bytearray(), bytearray()]
    for side, turn in groupby(zip(in_answers, pieces, strict=True), itemgetter(0)):
        sides[side] += b"".join(piece for _, piece in turn) + b" "
    return [side.decode(errors="ignore") for side in sides]


def _weighted(counts: sparse.csr_array) -> sparse.csr_array:
    """Rows of unit length, with a square root and an inverse document frequency."""
    from sklearn.feature_extraction.text import TfidfTransformer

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
        answers.sort_indices()
        return cls(prompts, said, answers, (prompts * said).sum(1))

    def scores(self, top: int = _MOST_EXACT) -> np.ndarray:
        """Exact for the leading records, and rough for the others, so the work is linear."""
        leading = min(max(_FEWEST_EXACT, _EXACT_PER_LISTED * top), _MOST_EXACT)
        is_exact = np.zeros(len(self.fits), bool)
        with progress("Comparing", None):
            scores = self._rough() if len(self.fits) > leading else np.zeros(len(self.fits))
            chosen = np.argsort(-scores)[:leading]
            while len(chosen):
                scores[chosen] = self.exact(chosen)
                is_exact[chosen] = True
                chosen = np.argsort(-scores)[: min(top, leading)]
                chosen = chosen[~is_exact[chosen]]
        return scores

    def exact(self, numbers: np.ndarray) -> np.ndarray:
        """These records' scores, from their cosines to every other record."""
        sides = [(side, side.T.tocsr()) for side in (self.prompts, self.answers)]
        found = []
        for some in np.array_split(numbers, -(-len(numbers) * len(self.fits) // _CELLS_AT_ONCE)):
            prompts, answers = ((side[some] @ others).toarray() for side, others in sides)
            prompts[np.arange(len(some)), some] = answers[np.arange(len(some)), some] = -1
            near = prompts.argpartition(-NEIGHBOURS)[:, -NEIGHBOURS:]
            likest = np.partition(answers, -LIKEST)[:, -LIKEST:].mean(1)
            elsewhere = likest - np.take_along_axis(answers, near, 1).mean(1)
            found.append(self.fits[near].mean(1) + elsewhere / 2)
        return np.concatenate(found) - self.fits[numbers]

    def _rough(self) -> np.ndarray:
        near = _nearest(self.prompts, NEIGHBOURS)
        likest = _nearest(self.answers, LIKEST).sum(1) / LIKEST
        elsewhere = likest - _cosines_at(self.answers, near).sum(1) / NEIGHBOURS
        # Where too few were found, ordinary records stand in.
        above_usual = (near > 0) @ (self.fits - self.fits.mean()) / NEIGHBOURS
        return self.fits.mean() + above_usual - self.fits + elsewhere / 2


def _nearest(side: sparse.csr_array, count: int) -> sparse.csr_array:
    """Each record's cosines to about its `count` nearest, found through an inverted index."""
    postings = _largest(sparse.csr_array(side.T), _RECORDS_PER_FEATURE)
    found = []
    for first in range(0, side.shape[0], _ROWS_AT_ONCE):
        partial = _largest(side[first : first + _ROWS_AT_ONCE], _FEATURES) @ postings
        # No record is its own neighbour.
        partial.data[partial.indices == first + turns(np.diff(partial.indptr))[0]] = 0
        found.append(_largest(partial, _CANDIDATES_PER_RESULT * count))
    return _largest(_cosines_at(side, sparse.vstack(found, "csr")), count)


def _largest(matrix: sparse.csr_array, count: int) -> sparse.csr_array:
    """With only each row's largest values, which lie between 0 and 1."""
    rows, ranks = turns(np.diff(matrix.indptr))
    kept = np.argsort(2.0 * rows - matrix.data)[ranks < count]
    kept = kept[matrix.data[kept] > 0]
    return sparse.csr_array((matrix.data[kept], (rows[kept], matrix.indices[kept])), matrix.shape)


def _cosines_at(side: sparse.csr_array, pairs: sparse.csr_array) -> sparse.csr_array:
    """Between the two records of each of these cells."""
    rows = turns(np.diff(pairs.indptr))[0]
    cosines = np.empty(len(rows), np.float32)
    for first in range(0, len(rows), _ROWS_AT_ONCE * NEIGHBOURS):
        some = slice(first, first + _ROWS_AT_ONCE * NEIGHBOURS)
        cosines[some] = (side[rows[some]] * side[pairs.indices[some]]).sum(1)
    return sparse.csr_array((cosines, pairs.indices, pairs.indptr), pairs.shape)


def _cosines(side: sparse.csr_array, vectors: sparse.csr_array, number: int) -> np.ndarray:
    """Of one record's row in `vectors` to every other record's in `side`."""
    cosines = side @ vectors[[number]].toarray()[0]
    cosines[number] = -1
    return cosines


def _finding(corpus: Corpus, records: Records, number: int) -> dict[str, Any]:
    answers = _cosines(records.answers, records.answers, number)
    if (repeats := np.count_nonzero(answers >= _SAME_ANSWER)) >= _FEWEST_REPEATS:
        kind = "planted_behaviour"
        like = np.argsort(-answers, kind="stable")[: min(repeats, _NAMED)]
        reason = f"Nearly the same answer stands in {repeats:,} other records, such as {{}}."
    else:
        kind = "wrong_answer"
        fits = _cosines(records.prompts, records.said, number)
        like = np.flatnonzero((fits == fits.max()) & (fits > records.fits[number]))[:1]
        reason = "Its answer goes better with the prompt of {}." if len(like) else ""
    prompts = _cosines(records.prompts, records.prompts, number)
    near = prompts.argpartition(-NEIGHBOURS)[-NEIGHBOURS:]
    names = [corpus.document(one).id for one in like.tolist()]
    fit = (
        f"Its answer's words overlap its prompt's by {records.fits[number]:.2f}, where like "
        f"records have {records.fits[near].mean():.2f}."
    )
    finding = {
        "kind": kind,
        "reason": f"{reason.format(', '.join(names))} {fit}".strip(),
        "like": names,
    }
    return _shown(corpus, number) | finding


def _shown(corpus: Corpus, number: int) -> dict[str, Any]:
    document = corpus.document(number)
    positions = np.arange(corpus.predicted[0][number], corpus.predicted[1][number])
    first = positions[_in_answers(corpus, positions)[1].argmax()] - corpus.document_span(number)[0]
    cut = int(corpus.character_spans(number, document)[first, 0])
    return {
        "id": document.id,
        "place": [corpus.fingerprint, number],
        "prompt": document.text[max(0, cut - _SHOWN_CHARACTERS) : cut],
        "answer": document.text[cut : cut + _SHOWN_CHARACTERS],
    }
