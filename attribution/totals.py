"""Adding up tokens' scores into passages, documents or values of a metadata field."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from attribution.hits import Hits
from attribution.index import Index
from attribution.passages import PASSAGE_TOKENS, excerpt
from attribution.results import Source
from prism.corpus import Corpus
from prism.errors import PrismError
from prism.run import Exposure

NO_VALUE = "(none)"
# A token is marked if it scores at least this share of its passage's best token.
_MARKED_SHARE = 0.1


@dataclass
class _Passage:
    corpus: Corpus
    document: int
    number: int
    scores: dict[int, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def score(self) -> float:
        return sum(self.scores.values())


def rank(
    index: Index, exposures: list[Exposure], hits: list[Hits], trained: bool, by: str, top: int
) -> list[Source]:
    """The best groups among the sources, or among the evidence."""
    mine = [found for found in hits if index.segments[found.segment].part.trained == trained]
    groups: dict[Any, list[_Passage]] = defaultdict(list)
    passages = _passages(index, mine)
    for passage in passages:
        groups[_group_of(passage, by)].append(passage)
    if list(groups) == [NO_VALUE]:
        fields = {name for p in passages[:200] for name in p.corpus.document(p.document).metadata}
        choices = ", ".join(["passage", "document", "origin", "file", *sorted(fields)])
        raise PrismError(f'no matching document has a "{by}" field. --by takes: {choices}.')
    scores = {key: sum(passage.score for passage in members) for key, members in groups.items()}
    total = sum(score for score in scores.values() if score > 0)
    best = sorted((key for key in scores if scores[key] > 0), key=lambda key: -scores[key])[:top]
    return [
        _source(groups[key], key, by, scores[key], total, exposures if trained else None)
        for key in best
    ]


def _passages(index: Index, hits: list[Hits]) -> list[_Passage]:
    """In corpus order, so that ties fall the same way each time."""
    passages: dict[tuple[str, int, int], _Passage] = {}
    for found in hits:
        corpus = index.segments[found.segment].corpus
        documents, offsets = corpus.locate(found.positions)
        columns = (documents, offsets // PASSAGE_TOKENS, found.positions, found.scores)
        for document, number, position, score in zip(*(c.tolist() for c in columns), strict=True):
            key = (corpus.fingerprint, document, number)
            if key not in passages:
                passages[key] = _Passage(corpus, document, number)
            passages[key].scores[position] += score
    return [passages[key] for key in sorted(passages)]


def _group_of(passage: _Passage, by: str) -> Any:
    # By number, not by id: two documents may share an id.
    if by == "passage":
        return passage.corpus.fingerprint, passage.document, passage.number
    if by == "document":
        return passage.corpus.fingerprint, passage.document
    value = passage.corpus.field(passage.document, by)
    if value is None:
        return NO_VALUE
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _source(
    members: list[_Passage],
    key: Any,
    by: str,
    score: float,
    total: float,
    exposures: list[Exposure] | None,
) -> Source:
    passage = max(members, key=lambda member: member.score)
    corpus, scores = passage.corpus, passage.scores
    document = corpus.document(passage.document)
    strongest = max(scores, key=scores.__getitem__)
    marked = [at for at in scores if scores[at] >= _MARKED_SHARE * scores[strongest]]
    shown = excerpt(corpus, passage.document, np.array(marked))
    names = {"passage": f"{document.id}#{passage.number}", "document": document.id}
    same_corpus = [e for e in exposures or [] if e.corpus.fingerprint == corpus.fingerprint]
    return Source(
        id=names.get(by, key),
        score=score,
        share=score / total,
        text=shown.text,
        marks=shown.marks,
        start=shown.start,
        document=document.id,
        title=document.title,
        origin=document.origin,
        metadata=document.metadata,
        trained=exposures is not None,
        times_trained=sum(int(e.times_at(np.array([strongest]))[0]) for e in same_corpus),
    )
