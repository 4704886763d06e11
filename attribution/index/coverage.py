"""Which positions an index covers, and which of them the model is known to have trained on."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from prism.data.corpus import Corpus
from prism.data.sequences import PositionSet, Sequences
from prism.run import Exposure


@dataclass(frozen=True, eq=False)
class Part:
    """Positions of one corpus, and the sequences, which hold them all, that the model reads."""

    sequences: Sequences
    positions: PositionSet
    trained: bool

    @classmethod
    def of(cls, sequences: Sequences, trained: bool) -> "Part":
        return cls(sequences, sequences.positions(), trained)

    def sequence_numbers(self) -> np.ndarray:
        edges = self.positions.starts, self.positions.ends - 1
        firsts, lasts = (self.sequences.locate(one)[0] for one in edges)
        numbers = PositionSet.of(firsts, lasts + 1)
        return numbers.at(np.arange(numbers.size))

    def spaced(self, count: int) -> np.ndarray:
        """The sequences of this many evenly spaced positions, from the first."""
        positions = self.positions.at(np.arange(count) * self.positions.size // count)
        return np.unique(self.sequences.locate(positions)[0])


def plan_parts(
    exposures: list[Exposure], other: Sequences | None, covered: list[Part]
) -> list[Part]:
    """What to index beyond what is `covered`: some `other` text, or else the training text.

    Where the other text repeats a training document, the tokens that were trained on are indexed
    as the sources that they are. The rest is evidence.
    """
    done: dict[str, PositionSet] = defaultdict(PositionSet.of)
    for part in covered:
        done[part.sequences.corpus.fingerprint] |= part.positions
    parts = []

    def add(sequences: Sequences, positions: PositionSet, trained: bool) -> None:
        positions = (positions & sequences.positions()) - done[sequences.corpus.fingerprint]
        if positions.size:
            done[sequences.corpus.fingerprint] |= positions
            parts.append(Part(sequences, positions, trained))

    if other is None:
        for exposure in exposures:
            add(exposure.sequences, exposure.positions(), trained=True)
        return parts
    text = other.corpus
    evidence = PositionSet.of([0], [text.token_count])
    for exposure in exposures:
        there, here = _copies(exposure.corpus, exposure.positions(), text)
        add(exposure.sequences, there, trained=True)
        evidence -= here
    for part in covered:
        if not part.trained and part.sequences.corpus.fingerprint != text.fingerprint:
            evidence -= _copies(part.sequences.corpus, part.positions, text)[1]
    add(other, evidence, trained=False)
    return parts


def _copies(corpus: Corpus, marked: PositionSet, text: Corpus) -> tuple[PositionSet, PositionSet]:
    """The marked positions of `corpus` in documents that `text` has too, there and in `text`."""
    there = [np.empty((0, 2), np.int64)]
    here = [np.empty((0, 2), np.int64)]
    for theirs, ours in _same_documents(corpus, text):
        start, end = corpus.document_span(theirs)
        there.append(marked.within(start, end).edges.reshape(-1, 2))
        here.append(there[-1] - start + text.document_span(ours)[0])
    return PositionSet.of(*np.concatenate(there).T), PositionSet.of(*np.concatenate(here).T)


def _same_documents(corpus: Corpus, text: Corpus) -> Iterator[tuple[int, int]]:
    hashes = np.concatenate([hashes for hashes, _ in text.hashes_and_edges()])
    order = hashes.argsort()
    hashes = hashes[order]
    first = 0
    for theirs, _ in corpus.hashes_and_edges():
        lows, highs = np.searchsorted(hashes, theirs), np.searchsorted(hashes, theirs, "right")
        for row in np.flatnonzero(highs > lows).tolist():
            for ours in order[lows[row] : highs[row]].tolist():
                if corpus.document(first + row).text == text.document(ours).text:
                    yield first + row, ours
        first += len(theirs)
