"""From a user's description of a behaviour to text that shows it, and to the records near it."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel
from torch import Tensor

from attribution.fields import Fields, Filter
from attribution.index.probes import ByPrototype, NearestByToken
from attribution.index.search import Index, Segment
from attribution.keywords import Keywords
from attribution.labels.store import Labels
from attribution.results import Attribution
from attribution.sample_text import (
    Passage,
    SampleText,
    Test,
    passage_starts,
    passage_tokens,
    passages_at,
    spread,
    thinned_to,
)
from prism.data.corpus import Corpus
from prism.data.fields import Conditions, conditions_of
from prism.edits.edit import Edit
from prism.errors import PrismError, arg
from prism.inference.lm import LanguageModel

# A corpus's fingerprint and a document's number in it. Two documents may share an id.
Place = tuple[str, int]

# More would dilute the harm to the few that are really near.
NEAREST_PASSAGES = 32
# These bound the work on a large index.
_ENTRIES_PER_LIST = 2000
_PROBES = 512
_ENTRIES_PROBED = 200_000


@dataclass(frozen=True)
class Behaviour:
    """`passages` show it, and `described` is the user's description, which the edit keeps.

    `is_in` tells the corpus's passages that are not ordinary. `prototypes` are the user's own
    choice, and `is_plain` asks for an edit of those alone. `answer` is one that was attributed,
    and is the last of the passages.
    """

    passages: list[Passage]
    described: dict[str, Any]
    is_in: Test | None = None
    names_records: bool = False
    prototypes: list[int] | None = None
    is_plain: bool = False
    answer: Passage | None = None
    notes: list[str] = field(default_factory=list)


def from_keywords(index: Index, words: str, tokens: int) -> Behaviour:
    keywords = Keywords(index, words)
    counts_K, found = keywords.search()
    if not counts_K.any():
        raise PrismError(
            f"none of {arg('keywords')} is in the indexed text. Give others, or use {arg('like')}."
        )

    def has_one(corpus: Corpus, starts: np.ndarray) -> np.ndarray:
        positions = starts[:, None] + np.arange(passage_tokens(index.lm))
        positions = positions.clip(max=corpus.token_count - 1)
        is_same_document = corpus.locate(positions)[0] == corpus.locate(starts)[0][:, None]
        is_word = keywords.begin_at(corpus, positions.ravel()).reshape(positions.shape)
        return (is_word & is_same_document).sum(1) > 0

    return Behaviour(_passages(index, found, tokens), {"keywords": words}, has_one)


def from_prototypes(
    lm: LanguageModel, index: Index | None, prototypes: Iterable[int], tokens: int
) -> Behaviour:
    """The text that shows it is their neighbourhoods', if there is an index."""
    checked = Edit.scale(lm, prototypes, 0).prototypes
    passages = _passages(index, _entries(index, np.array(checked)), tokens) if index else []
    return Behaviour(passages, {}, prototypes=checked, is_plain=True)


def from_category(labels: Labels, index: Index, category: str, tokens: int) -> Behaviour:
    behaviour = from_prototypes(index.lm, index, labels.in_category(category), tokens)
    return replace(behaviour, described={"category": category}, is_plain=False)


def from_conditions(index: Index, where: Conditions, tokens: int) -> Behaviour:
    chosen = Fields(index).filter(where, None)
    if chosen is None:
        raise PrismError(f"{arg('where')} is empty. Give FIELD=VALUE.")
    found = _entries(index, np.arange(len(index.sizes_K)), chosen)
    if not (passages := _passages(index, found, tokens)):
        raise PrismError("the index holds no token of those documents. Add them with prism index.")
    described = {"where": conditions_of(where, "where")}
    return Behaviour(passages, described, chosen.passes_at, names_records=True)


def from_documents(index: Index, places: Iterable[Place], tokens: int) -> Behaviour:
    """These documents, and any others with the very same text."""
    segments = {segment.corpus.fingerprint: segment for segment in index.segments}
    found: dict[Segment, list[int]] = defaultdict(list)
    hashes, ids = [], []
    for fingerprint, number in places:
        segment = segments.get(fingerprint)
        if segment is None or not 0 <= number < len(segment.corpus):
            raise PrismError(
                f"the index of {index.folder.parent} has no document {number} of corpus "
                f"{fingerprint[:12]}. Name documents that were found in this run."
            )
        found[segment] += range(*segment.corpus.document_span(number))
        hashes.append(segment.corpus.hashes(np.array([number]))[0])
        ids.append(segment.corpus.field(number, "id"))
    if not ids:
        raise PrismError(f"{arg('documents')} is empty. Name at least one.")

    def is_named(corpus: Corpus, starts: np.ndarray) -> np.ndarray:
        return np.isin(corpus.hashes(corpus.locate(starts)[0]), hashes)

    passages = _passages(index, {one: np.array(some) for one, some in found.items()}, tokens)
    return Behaviour(passages, {"documents": sorted(ids)}, is_named, names_records=True)


class _Source(BaseModel):
    id: str
    score: float
    place: Place


class _Token(BaseModel):
    token_id: int
    against: bool


class Attributed(BaseModel):
    """What suppression needs of an `Attribution`."""

    by: str
    sources: list[_Source]
    context: list[int]
    tokens: list[_Token]
    top: int | None = None
    blamed: list[str] | None = None
    blamed_places: list[Place] | None = None

    @property
    def takes_blamed(self) -> bool:
        """Or else those that are listed: a count was asked for, or the run has no base."""
        return self.top is None and self.blamed is not None and self.by in ("passage", "document")

    @classmethod
    def read(cls, sources: Attribution | str | os.PathLike[str]) -> "Attributed":
        name = arg("sources")
        try:
            if isinstance(sources, str | os.PathLike):
                name = os.fspath(sources)
                sources = json.loads(Path(sources).read_bytes())
            found = cls.model_validate(sources, from_attributes=True)
        except (ValueError, RecursionError):
            raise PrismError(
                f"{name} is not one attribution by this release. Give what prism attribute --json "
                "prints for a prompt, or what Attributor.attribute returns."
            ) from None
        if not found.sources:
            raise PrismError(f"{name} lists no source. Use {arg('where')} or {arg('like')}.")
        if found.takes_blamed and not found.blamed:
            raise PrismError(
                f"{name} blames no record. To act on those that it lists, attribute again with "
                f"{arg('top')}."
            )
        return found

    def notes(self) -> list[str]:
        """An attribution lists as many sources as it was asked for, however few are to blame."""
        if self.takes_blamed:
            return [f"The edit is for {listed(self.blamed or [])}."]
        notes = [f"The edit is for {listed([source.id for source in self.sources])}."]
        if weak := sum(source.score < self.sources[0].score / 5 for source in self.sources):
            notes.append(
                f"The last {weak:,} of them scored under a fifth of the first. If they "
                f"are not to blame, attribute again with {arg('top', len(self.sources) - weak)}."
            )
        return notes


def from_sources(index: Index, attributed: Attributed, tokens: int) -> Behaviour:
    if attributed.takes_blamed:
        behaviour = from_documents(index, attributed.blamed_places or [], tokens)
    elif attributed.by in ("passage", "document"):
        behaviour = from_documents(index, [one.place for one in attributed.sources], tokens)
    else:
        values = [one.id for one in attributed.sources]
        behaviour = from_conditions(index, {attributed.by: values}, tokens)
    asked = [token.token_id for token in attributed.tokens if not token.against]
    known = range(len(index.readout))
    if not asked or not all(token in known for token in asked + attributed.context):
        raise PrismError(f"{arg('sources')} has another model's tokens. Attribute again.")
    answer = Passage.of(index.lm, asked, attributed.context)
    passages = [one for one in behaviour.passages if one != answer]
    return replace(behaviour, passages=[*passages, answer], answer=answer, notes=attributed.notes())


def nearest_unnamed(
    index: Index, behaviour: Behaviour, shown: SampleText, words_V: Tensor
) -> list[Passage]:
    """The passages of other records that an edit is likeliest to hurt, the nearest first.

    They have the behaviour's tokens, and above all its words, after states like the behaviour's.
    An answer that is one of the user's examples counts as named, as does a record that holds one.
    """
    probed = shown.thinned(_PROBES)
    weights_T = 0.1 + words_V[probed.targets_T].cpu().numpy()
    probes = NearestByToken(
        probed.targets_T.cpu().numpy(),
        _ENTRIES_PROBED,
        weights_T,
        np.arange(len(weights_T)),
        index.bank.cosines(probed.states_TD).cpu().numpy(),
    )
    directions_TE = index.whitening.directions(probed.states_TD).cpu().numpy()
    # An entry counts once, by the probe that is most like it.
    nearness: dict[tuple[Segment, int, int], float] = defaultdict(float)
    for entries in index.search(probes, directions_TE):
        corpus = entries.segment.corpus
        starts = passage_starts(index.lm, corpus, entries.positions)
        values = weights_T[entries.probes] * entries.cosines.clip(min=0) ** 2
        is_named = behaviour.is_in(corpus, starts) if behaviour.is_in else np.zeros(len(starts))
        for at in np.flatnonzero(is_named == 0):
            key = (entries.segment, starts[at], entries.positions[at])
            nearness[key] = max(nearness[key], values[at])
    totals: dict[tuple[Segment, int], float] = defaultdict(float)
    positions = {}
    for (segment, start, position), value in nearness.items():
        totals[segment, start] += value
        positions[segment, start] = position

    def text(passage: Passage) -> str:
        tokens = [*passage.context[1:], *passage.tokens]
        return index.tokenizer.decode(
            [t for t in tokens if t not in index.tokenizer.controls]
        ).strip()

    examples = set() if behaviour.is_in else set(map(text, behaviour.passages)) - {""}

    @cache
    def holds_an_example(corpus: Corpus, document: int) -> bool:
        """The whole record is searched, since a passage may begin or end within the example."""
        whole = corpus.document(document).text
        return any(one in whole for one in examples)

    def is_example(passage: Passage, corpus: Corpus, place: np.ndarray) -> bool:
        if passage.is_answer:
            return text(passage) in examples
        return bool(examples) and holds_an_example(corpus, int(corpus.locate(place)[0][0]))

    found: list[Passage] = []
    for segment, start in sorted(totals, key=lambda key: -totals[key]):
        place = np.array([positions[segment, start]])
        for one in passages_at(index.lm, segment.corpus, place):
            if one in found + behaviour.passages or is_example(one, segment.corpus, place):
                continue
            found.append(one)
        if len(found) == NEAREST_PASSAGES:
            break
    return found


def listed(names: list[str], most: int = 10) -> str:
    text = ", ".join(names[:most])
    return f"{text} and {len(names) - most:,} more" if len(names) > most else text


def _entries(
    index: Index, prototypes: np.ndarray, only: Filter | None = None
) -> dict[Segment, np.ndarray]:
    """The positions of a sample of these neighbourhoods."""
    found = defaultdict(list)
    for entries in index.search(ByPrototype(prototypes, _ENTRIES_PER_LIST), only=only):
        found[entries.segment].append(entries.positions)
    return {segment: np.concatenate(parts) for segment, parts in found.items()}


def _passages(index: Index, found: dict[Segment, np.ndarray], tokens: int) -> list[Passage]:
    passages = []
    for segment, positions in found.items():
        some = np.array(spread(np.unique(positions).tolist(), tokens // 8), int)
        passages += passages_at(index.lm, segment.corpus, some)
    return thinned_to(list(dict.fromkeys(passages)), tokens)
