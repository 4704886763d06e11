"""From a user's description of a behaviour to its prototypes, and to text that shows it."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from attribution.editing.sample_text import SampleText, corpus_sequences, sequence_tokens, spread
from attribution.fields import Fields, Filter
from attribution.index.probes import ByPrototype
from attribution.index.search import Index, Segment
from attribution.keywords import Keywords
from attribution.labels.store import Labels
from attribution.results import Attribution
from prism.data.corpus import Corpus
from prism.edits.edit import Edit
from prism.errors import PrismError, arg
from prism.head.bank import Bank
from prism.lm import LanguageModel

_SAMPLED_PER_LIST = 2000
_SOURCES_NAMED, _WEAK_SHARE = 10, 0.2
# Chosen prototypes are at least this many standard errors, and this many times, over-used.
_LEAST_SURPRISE, _LEAST_RATIO = 2.0, 2.0


@dataclass(frozen=True)
class Behaviour:
    """`ranked` has its prototypes, surest first, or is None if they are to be found in its text.

    `sequences` show it, and ordinary sequences must `pass`. `described` is the user's description.
    """

    ranked: list[int] | None
    sequences: list[list[int]]
    described: dict[str, Any]
    passes: Callable[[Corpus, np.ndarray], np.ndarray] | None = None

    @property
    def is_named(self) -> bool:
        """The user chose its prototypes, so all of them count."""
        return bool(self.described.keys() & {"prototypes", "category"})


def over_used(inside_K: np.ndarray, expected_K: np.ndarray, errors_K: np.ndarray) -> list[int]:
    """By a cautious estimate of the ratio, so that a rare prototype does not lead by chance."""
    smoothing = 0.1 * expected_K.mean()
    surely_K = inside_K - _LEAST_SURPRISE * errors_K
    ratios_K = (surely_K + smoothing) / (expected_K + smoothing)
    is_over_K = (surely_K > expected_K) & (inside_K > _LEAST_RATIO * expected_K)
    return [i for i in np.argsort(-ratios_K, kind="stable").tolist() if is_over_K[i]]


def from_usage(like: SampleText, unlike: SampleText, bank: Bank) -> list[int]:
    """From each sequence's use of each prototype.

    Errors are over sequences, since a sequence repeats itself.
    """
    like_RK, unlike_RK = (text.usage(bank) / len(text.owners_T) for text in (like, unlike))
    return over_used(like_RK.sum(0), unlike_RK.sum(0), like_RK.std(0) * len(like_RK) ** 0.5)


def _from_counts(index: Index, counts_K: np.ndarray) -> list[int]:
    others_K = (index.sizes_K - counts_K).clip(min=0)
    expected_K = others_K * counts_K.sum() / max(others_K.sum(), 1)
    # One short document uses no prototype often enough to be sure of it.
    return over_used(counts_K, expected_K, counts_K**0.5) or over_used(
        counts_K, expected_K, 0 * counts_K
    )


def _sequences_around(
    index: Index, found: dict[Segment, np.ndarray], tokens: int
) -> list[list[int]]:
    """Each has one of these positions in it, and none overlaps another."""
    length, sequences = sequence_tokens(index.lm), []
    for segment, positions in found.items():
        offsets = segment.corpus.locate(positions)[1]
        starts = np.array(
            spread(np.unique(positions - offsets % length).tolist(), tokens // 8), int
        )
        sequences += corpus_sequences(segment.corpus, starts, length)
    return spread(sequences, max(2, tokens // length))


def _sampled(
    index: Index, prototypes: np.ndarray, only: Filter | None
) -> tuple[np.ndarray, dict[Segment, np.ndarray]]:
    """About how many entries of each neighbourhood pass the filter, and the places of a sample."""
    counts_K, found = np.zeros(len(index.sizes_K)), defaultdict(list)
    for entries in index.search(ByPrototype(prototypes, _SAMPLED_PER_LIST), only=only):
        counts_K += np.bincount(entries.prototypes, entries.counts, len(counts_K))
        found[entries.segment].append(entries.positions)
    return counts_K, {segment: np.concatenate(parts) for segment, parts in found.items()}


def from_keywords(index: Index, words: str, tokens: int) -> Behaviour:
    keywords = Keywords(index, words)
    counts_K, found = keywords.search()
    if not counts_K.any():
        raise PrismError(
            f"none of {arg('keywords')} is in the indexed text. Give others, or use {arg('like')}."
        )

    def has_none(corpus: Corpus, positions: np.ndarray) -> np.ndarray:
        return keywords.begin_at(corpus, positions.ravel()).reshape(positions.shape).sum(1) == 0

    sequences = _sequences_around(index, found, tokens)
    return Behaviour(_from_counts(index, counts_K), sequences, {"keywords": words}, has_none)


class _Source(BaseModel):
    id: str
    document: str
    score: float
    copies: list[str]


class _Attribution(BaseModel):
    by: str
    sources: list[_Source]

    def condition(self) -> dict[str, list[str]]:
        """The `where` that picks them."""
        if self.by not in ("passage", "document"):
            return {self.by: [source.id for source in self.sources]}
        ids = (one for source in self.sources for one in (source.document, *source.copies))
        return {"id": list(dict.fromkeys(ids))}

    def notes(self) -> list[str]:
        """An attribution lists as many as it was asked for, however few are to blame."""
        ids, best = [source.id for source in self.sources], self.sources[0].score
        more = f" and {len(ids) - _SOURCES_NAMED:,} more" * (len(ids) > _SOURCES_NAMED)
        notes = [f"The edit is for {', '.join(ids[:_SOURCES_NAMED])}{more}."]
        if weak := sum(source.score < _WEAK_SHARE * best for source in self.sources):
            notes.append(
                f"The last {weak:,} of them scored under a fifth of the first. If they "
                f"are not to blame, attribute again with {arg('top', len(ids) - weak)}."
            )
        return notes


def listed_sources(sources: Attribution | str | os.PathLike[str]) -> _Attribution:
    """Of an attribution, or of one that a file holds."""
    given, name = sources, arg("sources")
    try:
        if isinstance(sources, str | os.PathLike):
            name = os.fspath(sources)
            given = json.loads(Path(sources).read_bytes())
        found = _Attribution.model_validate(given, from_attributes=True)
    except (ValueError, RecursionError):
        raise PrismError(
            f"{name} is not one attribution. Give what prism "
            "attribute --json prints for a prompt, or what Attributor.attribute returns."
        ) from None
    if not found.sources:
        raise PrismError(f"the attribution lists no source. Use {arg('where')} or {arg('like')}.")
    return found


def from_documents(index: Index, where: Mapping[str, Any], tokens: int) -> Behaviour:
    chosen = Fields(index).filter(where, None)
    if chosen is None:
        raise PrismError(f"{arg('where')} is empty. Give FIELD=VALUE.")
    counts_K, found = _sampled(index, np.arange(len(index.sizes_K)), chosen)
    if not counts_K.any():
        raise PrismError("the index holds no token of those documents. Add them with prism index.")

    def is_outside(corpus: Corpus, positions: np.ndarray) -> np.ndarray:
        return ~chosen.passes_at(corpus, positions[:, 0])

    sequences = _sequences_around(index, found, tokens)
    return Behaviour(_from_counts(index, counts_K), sequences, {"where": dict(where)}, is_outside)


def from_prototypes(
    lm: LanguageModel, index: Index | None, prototypes: Iterable[int], tokens: int
) -> Behaviour:
    """The text that shows it is their neighbourhoods', if there is an index."""
    checked, sequences = Edit.scale(lm, prototypes, 0).prototypes, []
    if index is not None:
        sequences = _sequences_around(index, _sampled(index, np.array(checked), None)[1], tokens)
    return Behaviour(checked, sequences, {"prototypes": checked})


def from_category(labels: Labels, index: Index, category: str, tokens: int) -> Behaviour:
    behaviour = from_prototypes(index.lm, index, labels.in_category(category), tokens)
    return replace(behaviour, described={"category": category})
