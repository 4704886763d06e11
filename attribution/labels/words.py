"""The words of each neighbourhood, and what follows from them without any model."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from attribution.methods.asking import Reader

_SAMPLED = 40
_BEFORE, _AFTER = 12, 3
_WORD = re.compile(r"[^\W\d_]{3,}")
_WORD_END, _WORD_START = re.compile(r"\w*$"), re.compile(r"\w+")
_FEATURES = 32
_MOST_CATEGORIES = 24


@dataclass(frozen=True)
class Words:
    """Sparse prototypes x words scores: of the word that came next, and of the words around it."""

    names: list[str]
    following_KW: Any
    around_KW: Any

    @classmethod
    def of(cls, reader: Reader) -> "Words":
        size = len(reader.bank.prototypes_KD)
        following, around = ([Counter[str]() for _ in range(size)] for _ in range(2))
        decode = reader.lm.vocabulary.backend.decode_batch
        for segment in reader.index.segments:
            samples = [segment.lists.sample(number, _SAMPLED)[0] for number in range(size)]
            owners = np.arange(size).repeat(list(map(len, samples))).tolist()
            places = np.concatenate(samples)[:, None] + np.arange(-_BEFORE, _AFTER + 1)
            tokens = segment.corpus.tokens(places.clip(0, segment.corpus.token_count - 1))
            befores, wholes = decode(tokens[:, :_BEFORE].tolist()), decode(tokens.tolist())
            for owner, before, whole in zip(owners, befores, wholes, strict=True):
                following[owner][_word_at(whole, len(before))] += 1
                # The first word may be cut.
                around[owner].update(set(_WORD.findall(before.partition(" ")[2].lower())))
        names = sorted({word for counts in (*following, *around) for word in counts} - {""})
        return cls(names, _distinctive(following, names), _distinctive(around, names))

    def best(self, scores_W: Any, count: int) -> list[str]:
        row = sparse.coo_array(scores_W)
        best = np.argsort(-row.data, kind="stable")[: min(count, np.count_nonzero(row.data))]
        return [self.names[i] for i in row.coords[-1][best]]

    def features(self, keys_KD: np.ndarray) -> np.ndarray:
        """What categories and the map are made from: likeness of words, and of states."""
        from sklearn.decomposition import TruncatedSVD
        from sklearn.preprocessing import normalize

        words = sparse.hstack([normalize(self.following_KW), normalize(self.around_KW)])
        parts = [
            normalize(
                TruncatedSVD(min(_FEATURES, min(part.shape) - 1), random_state=0).fit_transform(
                    part
                )
            )
            for part in (words, keys_KD)
        ]
        return np.hstack(parts).astype(np.float32)

    def categories(self, features_KF: np.ndarray) -> list[str]:
        from sklearn.cluster import KMeans

        count = max(2, min(_MOST_CATEGORIES, len(features_KF) // 8))
        groups_K = KMeans(count, n_init=2, random_state=0).fit_predict(features_KF)
        scores_KW = self.following_KW + 0.3 * self.around_KW
        names: list[str] = []
        for group in range(count):
            # The root favours a word that many members have over one that few have a lot.
            words = self.best(scores_KW[groups_K == group].sqrt().sum(0), 3)
            name = ", ".join(words) or "unused"
            names.append(f"{name} ({group})" if name in names else name)
        return [names[group] for group in groups_K]


def _word_at(text: str, at: int) -> str:
    """The whole word of which a token starting here is part, or else its first mark."""
    rest = text[at:].lstrip(" ")
    if not (start := _WORD_START.match(rest)):
        return rest[:1].replace("\n", "↵").replace("\ufffd", "").strip()
    earlier = _WORD_END.search(text[:at]) if rest == text[at:] else None
    return (earlier[0] if earlier else "") + start[0]


def _distinctive(counts: list[Counter[str]], names: list[str]) -> Any:
    """Each word's part in the divergence of a neighbourhood's words from everyone's."""
    column = {word: number for number, word in enumerate(names)}
    cells = [(row, column[w], n) for row, some in enumerate(counts) for w, n in some.items() if w]
    rows, columns, values = np.array(cells, np.int32).reshape(-1, 3).T
    shares = values / np.bincount(rows, values)[rows]
    usual = np.bincount(columns, values)[columns] / values.sum()
    # A word that was seen once is mostly chance.
    scores = shares * (1 - 1 / values) * np.log(np.maximum(shares / usual, 1.01))
    return sparse.csr_array((scores, (rows, columns)), shape=(len(counts), len(names)))
