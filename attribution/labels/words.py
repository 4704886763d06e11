"""What each prototype stands for in words: those of its neighbourhood, and those that it raises."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import sparse

from attribution.index.probes import ByPrototype
from attribution.index.search import Index
from prism.terminal import shown

# Every prototype is labelled at once, so each gets a small sample of short contexts.
_SAMPLED = 40
_BEFORE = 12
_AFTER = 6
_WORD = re.compile(r"[^\W\d_]{3,}")
# Some scripts have no spaces, so a word's length is bounded.
_WORD_END = re.compile(r"\w{0,16}\Z")
_WORD_START = re.compile(r"\w{1,16}")
_UNIT = re.compile(r"\s*(?:\w{1,16}|\S)")
# A word stands out if it is this many times commoner here than everywhere.
_LEAST_RATIO = 12
# A phrase, or a word nearby, is named if this share of the contexts have it.
_SHARED = 0.5
_LABEL_WORDS = 3
_TOPICS = 6
# With fewer contexts than this, all their words say more than the signature does.
_FEW_CONTEXTS = 8
_COMMON_TOKENS = 3000
_FEATURES = 40
# More colours than this cannot be told apart on the map.
_MOST_CATEGORIES = 24


@dataclass
class Contexts:
    """A sample of one neighbourhood: the whole words that came next, the phrases of up to three
    words just before them, and the words nearby."""

    count: int = 0
    following: Counter[str] = field(default_factory=Counter)
    phrases: Counter[tuple[str, ...]] = field(default_factory=Counter)
    around: Counter[str] = field(default_factory=Counter)

    def add(self, before: str, whole: str) -> None:
        start, word = _word_at(whole, len(before))
        # The first word may be cut.
        before = whole[:start].partition(" ")[2]
        units = _UNIT.findall(before.rpartition("\n")[2])[-3:]
        self.count += 1
        if word:
            self.following[word] += 1
        self.phrases.update(tuple(units[first:]) for first in range(len(units)))
        self.around.update(dict.fromkeys(_WORD.findall(before.lower()), 1))

    def shared_phrase(self) -> str:
        """The longest that most of them come straight after."""
        shared = [one for one, count in self.phrases.items() if self.is_shared(count)]
        longest = max(shared, key=lambda one: (len(one), self.phrases[one]), default=())
        return "".join(longest).strip()

    def is_shared(self, count: int) -> bool:
        return count >= max(2, _SHARED * self.count)


def sampled_contexts(index: Index, prototypes: np.ndarray, most: int = _SAMPLED) -> list[Contexts]:
    found = [Contexts() for _ in prototypes]
    decode = index.tokenizer.backend.decode_batch
    controls = re.compile("|".join(map(re.escape, index.tokenizer.controls.values())) or "(?!)")
    for entries in index.search(ByPrototype(prototypes, most)):
        corpus = entries.segment.corpus
        offsets = corpus.locate(entries.positions)[1]
        places = entries.positions[:, None] + np.arange(_AFTER + 1)
        befores = corpus.tokens_before(entries.positions, offsets, _BEFORE)
        afters = corpus.tokens(places.clip(max=corpus.token_count - 1))
        wholes = np.concatenate([befores, afters], 1)
        # Control tokens stay, or the words on either side of one would run together.
        texts = (decode(tokens.tolist(), skip_special_tokens=False) for tokens in (befores, wholes))
        for owner, before, whole in zip(entries.probes.tolist(), *texts, strict=True):
            found[owner].add(
                controls.sub(" \n", before).rstrip("\ufffd"), controls.sub(" \n", whole)
            )
    return found


def described(index: Index) -> tuple[list[str], list[list[str]], list[str]]:
    """Each prototype's label, the words around it, and its category."""
    from sklearn.feature_extraction import DictVectorizer

    contexts = sampled_contexts(index, np.arange(len(index.sizes_K)))
    columns_of = DictVectorizer()
    counts = columns_of.fit_transform(
        side for one in contexts for side in (one.following, one.around)
    )
    names = columns_of.feature_names_
    following_KW = distinctive(counts[0::2])
    around_KW = distinctive(counts[1::2])
    signatures = Signatures.of(index, set(names))

    def best(scores_KW: Any, rows: Any, count: int) -> list[str]:
        cells = sparse.coo_array(scores_KW[rows])
        columns, places = np.unique(cells.coords[1], return_inverse=True)
        sums = np.bincount(places, cells.data)
        order = np.argsort(-sums, kind="stable")[: min(count, np.count_nonzero(sums))]
        return [names[column] for column in columns[order]]

    def name(members: np.ndarray) -> str:
        words = best(following_KW, members, _LABEL_WORDS)
        return " ".join(words or signatures.top(members, _LABEL_WORDS))

    labels, topics = [], []
    for row, one in enumerate(contexts):
        least = 1 if one.count < _FEW_CONTEXTS else max(2, one.count / _FEW_CONTEXTS)
        parts = best(following_KW, [row], _LABEL_WORDS)
        parts += [word for word, count in one.following.most_common() if count >= least]
        # Where few words stand out, the signature says more than they do.
        if sum(one.following[word] for word in set(parts)) <= _SHARED * one.count:
            parts += signatures.top([row], _LABEL_WORDS, or_pieces=not one.following)
        parts = parts or [word for word, _ in one.following.most_common(_LABEL_WORDS)]
        parts = list(dict.fromkeys(parts))[:_LABEL_WORDS]
        around = best(around_KW, [row], _TOPICS)
        if phrase := one.shared_phrase():
            parts.append(f"after “{phrase}”")
        if near := [w for w in around if one.is_shared(one.around[w]) and w not in phrase.lower()]:
            parts.append(f"near “{near[0]}”")
        labels.append(("" if one.count else "(unused) ") + " · ".join(parts))
        topics.append(around)
    return labels, topics, signatures.categories(name)


def _word_at(text: str, at: int) -> tuple[int, str]:
    """Where it begins, and the whole word of which a token here is part, or else its first mark."""
    rest = text[at:].lstrip(" ")
    if not (start := _WORD_START.match(rest)):
        return at, rest[:1].replace("\n", "↵").replace("\ufffd", "").strip()
    earlier = _WORD_END.search(text[:at]) if rest == text[at:] else None
    return (earlier.start(), earlier[0] + start[0]) if earlier else (at, start[0])


def distinctive(counts: Any) -> Any:
    """Each word's part in the divergence of a row's words from everyone's, if it stands out."""
    cells = sparse.coo_array(counts)
    rows, columns = cells.coords
    values = cells.data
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
    is_whole_S: np.ndarray

    @classmethod
    def of(cls, index: Index, words: Collection[str] = ()) -> "Signatures":
        """A token is whole if it is a mark, or is one of the `words` and begins after a space."""
        tokenizer = index.tokenizer
        count = min(_COMMON_TOKENS, np.count_nonzero(index.counts_V))
        common = np.argsort(-index.counts_V, kind="stable")[:count]
        texts = {token: shown(tokenizer.label(token)).strip() for token in common.tolist()}
        whole = [token for token, text in texts.items() if "\\x" not in text] or list(texts)
        raised_KS = index.readout.signatures(index.bank.prototypes_KD, whole).cpu().numpy()
        raised_KS -= raised_KS.mean(1, keepdims=True)
        raised_KS -= raised_KS.mean(0)
        raised_KS /= np.linalg.norm(raised_KS, axis=1, keepdims=True).clip(min=1e-12)
        is_whole = [
            not re.search(r"\w", texts[token])
            or (texts[token] in words and tokenizer.token_bytes[token][:1].isspace())
            for token in whole
        ]
        return cls([texts[token] or "␣" for token in whole], raised_KS, np.array(is_whole))

    def top(self, members: np.ndarray | list[int], count: int, or_pieces: bool = True) -> list[str]:
        """The whole words among the tokens that they raise most, or else the pieces."""
        best = np.argsort(-self.raised_KS[members].sum(0))[: 8 * count]
        is_whole = self.is_whole_S[best]
        best = best[is_whole] if is_whole.any() or not or_pieces else best
        return list({self.tokens[i].lower(): self.tokens[i] for i in best}.values())[:count]

    def features(self) -> np.ndarray:
        """The root evens the components out, or grammar alone would decide."""
        from sklearn.preprocessing import normalize
        from sklearn.utils.extmath import randomized_svd

        count = min(_FEATURES, *self.raised_KS.shape)
        directions_KF, sizes_F, _ = randomized_svd(self.raised_KS, count, random_state=0)
        return normalize(directions_KF * np.sqrt(sizes_F))

    def categories(self, name_of: Callable[[np.ndarray], str]) -> list[str]:
        from sklearn.cluster import KMeans

        count = max(2, min(_MOST_CATEGORIES, len(self.raised_KS) // 8))
        groups_K = KMeans(count, n_init=3, random_state=0).fit_predict(self.features())
        names: list[str] = []
        for group in range(count):
            name = name_of(np.flatnonzero(groups_K == group))
            names.append(f"{name} ({group})" if name in names else name)
        return [names[group] for group in groups_K]
