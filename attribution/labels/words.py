"""What each prototype stands for in words: those of its neighbourhood, and those that it raises."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from attribution.index.probes import ByPrototype
from attribution.index.search import Index
from prism.terminal import shown

_SAMPLED = 40
_BEFORE, _AFTER = 12, 3
_WORD = re.compile(r"[^\W\d_]{3,}")
_WORD_END, _WORD_START = re.compile(r"\w*$"), re.compile(r"\w+")
_LEAST_RATIO = 12
_COMMON_TOKENS = 3000
_FEATURES = 40
_MOST_CATEGORIES = 24


@dataclass(frozen=True)
class Words:
    """Sparse prototypes x words counts: of the word that came next, and of the words around it."""

    names: list[str]
    following_KW: Any
    around_KW: Any

    @classmethod
    def of(cls, index: Index) -> "Words":
        size = len(index.bank.prototypes_KD)
        following, around = ([Counter[str]() for _ in range(size)] for _ in range(2))
        decode = index.tokenizer.backend.decode_batch
        for entries in index.search(ByPrototype(np.arange(size), _SAMPLED)):
            segment, owners = entries.segment, entries.prototypes.tolist()
            places = entries.positions[:, None] + np.arange(-_BEFORE, _AFTER + 1)
            tokens = segment.corpus.tokens(places.clip(0, segment.corpus.token_count - 1))
            befores, wholes = decode(tokens[:, :_BEFORE].tolist()), decode(tokens.tolist())
            for owner, before, whole in zip(owners, befores, wholes, strict=True):
                following[owner][_word_at(whole, len(before))] += 1
                # The first word may be cut.
                around[owner].update(set(_WORD.findall(before.partition(" ")[2].lower())))
        names = sorted({word for counts in (*following, *around) for word in counts} - {""})
        return cls(names, _matrix(following, names), _matrix(around, names))

    def best(self, scores_W: Any, count: int) -> list[str]:
        row = sparse.coo_array(scores_W)
        best = np.argsort(-row.data, kind="stable")[: min(count, np.count_nonzero(row.data))]
        return [self.names[i] for i in row.coords[-1][best]]


def _word_at(text: str, at: int) -> str:
    """The whole word of which a token starting here is part, or else its first mark."""
    rest = text[at:].lstrip(" ")
    if not (start := _WORD_START.match(rest)):
        return rest[:1].replace("\n", "↵").replace("\ufffd", "").strip()
    earlier = _WORD_END.search(text[:at]) if rest == text[at:] else None
    return (earlier[0] if earlier else "") + start[0]


def _matrix(counts: list[Counter[str]], names: list[str]) -> Any:
    column = {word: number for number, word in enumerate(names)}
    cells = [(row, column[w], n) for row, some in enumerate(counts) for w, n in some.items() if w]
    rows, columns, values = np.array(cells, np.int32).reshape(-1, 3).T
    return sparse.csr_array((values, (rows, columns)), shape=(len(counts), len(names)))


def distinctive(counts: Any) -> Any:
    """Each word's part in the divergence of a row's words from everyone's, if it stands out."""
    cells = sparse.coo_array(counts)
    (rows, columns), values = cells.coords, cells.data
    shares = values / np.bincount(rows, values)[rows]
    ratios = shares * values.sum() / np.bincount(columns, values)[columns]
    # Seen once or twice is mostly chance. A common word must fill the row to be its mark.
    stands_out = ((ratios >= _LEAST_RATIO) & (values > 2)) | (shares >= 0.4)
    scores = shares * (1 - 1 / values) * np.log(ratios) * stands_out
    return sparse.csr_array((scores.clip(min=0), (rows, columns)), shape=cells.shape)


@dataclass(frozen=True)
class Signatures:
    """Over the index's commonest tokens, and less what all share. On rare ones they are noise."""

    tokens: list[str]
    raised_KS: np.ndarray

    @classmethod
    def of(cls, index: Index) -> "Signatures":
        tokenizer = index.tokenizer
        counts_V = np.sum([segment.counts_V for segment in index.segments], axis=0)
        common = np.argsort(-counts_V, kind="stable")[
            : min(_COMMON_TOKENS, np.count_nonzero(counts_V))
        ]
        texts = {token: shown(tokenizer.label(token)).strip() for token in common.tolist()}
        whole = [token for token, text in texts.items() if "\\x" not in text] or list(texts)
        raised_KS = index.readout.signatures(index.bank.prototypes_KD, whole).cpu().numpy()
        raised_KS -= raised_KS.mean(1, keepdims=True)
        raised_KS -= raised_KS.mean(0)
        raised_KS /= np.linalg.norm(raised_KS, axis=1, keepdims=True).clip(min=1e-12)
        return cls([texts[token] or "␣" for token in whole], raised_KS)

    def top(self, members: np.ndarray | list[int], count: int) -> list[str]:
        best = np.argsort(-self.raised_KS[members].sum(0))[: 4 * count].tolist()
        return list({self.tokens[i].lower(): self.tokens[i] for i in best}.values())[:count]

    def features(self) -> np.ndarray:
        """The root evens the components out, or grammar alone would decide."""
        from sklearn.preprocessing import normalize
        from sklearn.utils.extmath import randomized_svd

        count = min(_FEATURES, *self.raised_KS.shape)
        directions_KF, sizes_F, _ = randomized_svd(self.raised_KS, count, random_state=0)
        return normalize(directions_KF * np.sqrt(sizes_F))

    def categories(self) -> list[str]:
        from sklearn.cluster import KMeans

        count = max(2, min(_MOST_CATEGORIES, len(self.raised_KS) // 8))
        groups_K = KMeans(count, n_init=3, random_state=0).fit_predict(self.features())
        names: list[str] = []
        for group in range(count):
            name = " ".join(self.top(np.flatnonzero(groups_K == group), 3))
            names.append(f"{name} ({group})" if name in names else name)
        return [names[group] for group in groups_K]
