"""Finding words in the indexed text, wherever the tokenizer happened to cut them.

A word may follow a space, a bracket or a line break, and in a script without spaces it may begin in
the middle of a token. So words are matched by their bytes, not by one tokenization.
"""

import re
from collections import defaultdict

import numpy as np

from attribution.index.probes import ByToken
from attribution.index.search import Index, Segment
from prism.data.corpus import Corpus
from prism.limits import check_text

_MOST_CHECKED_PER_LIST = 1000
# The scripts that put no space between words: Thai to Myanmar, Khmer, and Chinese, Japanese and
# Korean (which joins its particles to the word).
_UNSPACED = r"\u0e00-\u109f\u1780-\u17ff\u2e80-\ud7ff\uf900-\ufaff\U00020000-\U0003ffff"
_SPACED = re.compile(rf"[^\W_{_UNSPACED}]")
# A run of letters and digits, or any other character but a space.
WORD = rf"{_SPACED.pattern}+|\S"
_CHARACTER_BYTES = 4


class Keywords:
    """Whole words, in each of the usual cases: "art" is not found in "start" or in "artist"."""

    def __init__(self, index: Index, words: str) -> None:
        check_text("search", words)
        self._index = index
        self._bytes = index.tokenizer.token_bytes
        self._separator = index.tokenizer.separator
        spellings = {
            spelling
            for word in words.replace(",", " ").split()
            for spelling in (word, word.lower(), word.capitalize(), word.upper())
        }
        # For each token in which a word can begin: the word, and the byte at which it would.
        self._starts: dict[int, list[tuple[str, int]]] = defaultdict(list)
        for word in sorted(spellings):
            wanted = word.encode()
            for token, piece in enumerate(self._bytes[: index.lm.model.config.vocab_size]):
                at = piece.find(wanted[:1]) if token != self._separator else -1
                while at >= 0:
                    if wanted.startswith(piece[at : at + len(wanted)]) and not _joins(
                        piece[:at], word
                    ):
                        self._starts[token].append((word, at))
                    at = piece.find(wanted[:1], at + 1)

    def search(self) -> tuple[np.ndarray, dict[Segment, np.ndarray]]:
        """How often one of the words came next in each neighbourhood, and some of the places."""
        tokens = np.fromiter(self._starts, np.int64)
        counts_K = np.zeros(len(self._index.sizes_K))
        found = defaultdict(list)
        for entries in self._index.search(ByToken(tokens, _MOST_CHECKED_PER_LIST)):
            is_word = self.begin_at(entries.segment.corpus, entries.positions)
            counts_K += np.bincount(entries.prototypes, entries.counts * is_word, len(counts_K))
            found[entries.segment].append(entries.positions[is_word])
        return counts_K, {segment: np.concatenate(parts) for segment, parts in found.items()}

    def begin_at(self, corpus: Corpus, positions: np.ndarray) -> np.ndarray:
        """Whether one of the words begins within the token at each position."""
        tokens = corpus.tokens(positions)
        is_word = np.zeros(len(positions), bool)
        for token in self._starts.keys() & set(np.unique(tokens).tolist()):
            for word, at in self._starts[token]:
                kept = np.flatnonzero(tokens == token)
                kept = kept[
                    self._go_on(corpus, positions[kept] + 1, word.encode(), self._bytes[token][at:])
                ]
                is_word[kept] |= self._stand_alone(corpus, positions[kept], word, at)
        return is_word

    def _go_on(
        self, corpus: Corpus, positions: np.ndarray, wanted: bytes, so_far: bytes
    ) -> np.ndarray:
        """Whether the tokens from each position complete `wanted`, of which `so_far` is read."""
        result = np.full(len(positions), so_far.startswith(wanted))
        if len(so_far) < len(wanted) and wanted.startswith(so_far):
            tokens = self._tokens(corpus, positions)
            for token in set(np.unique(tokens).tolist()) - {self._separator}:
                longer = so_far + self._bytes[token]
                if longer != so_far and wanted.startswith(longer[: len(wanted)]):
                    is_it = tokens == token
                    result[is_it] = self._go_on(corpus, positions[is_it] + 1, wanted, longer)
        return result

    def _stand_alone(self, corpus: Corpus, positions: np.ndarray, word: str, at: int) -> np.ndarray:
        """Whether the word, which begins at this byte of each token, is no part of another."""
        size = len(word.encode())
        steps = np.arange(-_CHARACTER_BYTES, size + _CHARACTER_BYTES)
        answers = []
        for window in self._tokens(corpus, positions[:, None] + steps).tolist():
            pieces = [b" " if token == self._separator else self._bytes[token] for token in window]
            text = b"".join(pieces)
            start = sum(map(len, pieces[:_CHARACTER_BYTES])) + at
            after = text[start + size :][:_CHARACTER_BYTES].decode(errors="ignore")
            answers.append(not (_joins(text[:start], word) or _joins(word.encode(), after)))
        return np.array(answers, bool)

    def _tokens(self, corpus: Corpus, positions: np.ndarray) -> np.ndarray:
        """The corpus ends with a separator, which stands in beyond both of its ends."""
        last = corpus.token_count - 1
        return corpus.tokens(np.where(positions < 0, last, positions.clip(max=last)))


def _joins(before: bytes, after: str) -> bool:
    """Whether the two would be one word."""
    last = before[-_CHARACTER_BYTES:].decode(errors="replace")[-1:]
    return bool(_SPACED.match(last) and _SPACED.match(after))
