"""A prototype's card: what it predicts, and the text in its neighbourhood."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from attribution.index import entry_ids
from attribution.index.lists import spread_over
from attribution.index.stored import Index, Segment
from attribution.methods.asking import Reader
from attribution.methods.neighbourhoods import nearest_contexts
from attribution.passages import excerpt
from prism.errors import PrismError
from prism.explanation import signature_tokens
from prism.language_model import LanguageModel
from prism.limits import check_text

_TOKENS_SHOWN = 10
_SHORTLIST_PER_CONTEXT = 8
_MOST_CHECKED_PER_LIST = 1000


@dataclass(frozen=True, kw_only=True)
class Context:
    """A place in the neighbourhood. The marked token is the one that came next."""

    document: str
    title: str | None
    text: str
    marks: list[tuple[int, int]]
    cosine: float
    trained: bool


@dataclass(frozen=True, kw_only=True)
class Card:
    """`size` counts the indexed tokens nearest to this prototype, and `share` is their part of all.

    `signature` has the tokens that it raises most; `next_tokens` those that most often came next
    in its neighbourhood, with counts. After a search, `matches` counts the words' occurrences.
    """

    id: int
    size: int
    share: float
    signature: list[str]
    next_tokens: list[tuple[str, int]]
    contexts: list[Context]
    matches: int | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def neighbourhood_sizes(index: Index) -> np.ndarray:
    return np.sum([segment.lists.sizes for segment in index.segments], axis=0)


@torch.no_grad()
def make_card(reader: Reader, prototype: int, contexts: int) -> Card:
    lm, index, bank = reader.lm, reader.index, reader.bank
    sizes = neighbourhood_sizes(index)
    if not 0 <= prototype < len(sizes):
        raise PrismError(f"there is no prototype {prototype}. Ids run from 0 to {len(sizes) - 1}.")
    ids = np.concatenate([segment.lists.ids(prototype) for segment in index.segments])
    tokens, counts = np.unique(entry_ids.unpack(ids)[0], return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:_TOKENS_SHOWN]
    chosen = torch.tensor([prototype], device=lm.model.device)
    return Card(
        id=prototype,
        size=int(sizes[prototype]),
        share=float(sizes[prototype] / sizes.sum()),
        signature=signature_tokens(bank, lm.output_VD, chosen, lm.vocabulary, _TOKENS_SHOWN)[0],
        next_tokens=[(lm.vocabulary.label(int(tokens[i])), int(counts[i])) for i in commonest],
        contexts=_contexts(reader, prototype, contexts) if contexts else [],
    )


def _contexts(reader: Reader, prototype: int, count: int) -> list[Context]:
    """The nearest context of each of the nearest documents."""
    index, bank = reader.index, reader.bank
    state = (bank.centre_D + bank.prototypes_KD[prototype])[None]
    candidates = []
    for number, segment in enumerate(index.segments):
        shortlist = count * _SHORTLIST_PER_CONTEXT
        [near] = nearest_contexts(reader, segment, [prototype], state, shortlist)
        documents, _ = segment.corpus.locate(near.positions)
        columns = (near.cosines.tolist(), documents.tolist(), near.positions.tolist())
        candidates += [(*row, number) for row in zip(*columns, strict=True)]
    contexts: dict[tuple[int, int], Context] = {}
    for cosine, document_number, position, number in sorted(candidates, reverse=True):
        if len(contexts) < count and (number, document_number) not in contexts:
            segment = index.segments[number]
            shown = excerpt(segment.corpus, document_number, np.array([position]))
            contexts[number, document_number] = Context(
                document=shown.document.id,
                title=shown.document.title,
                text=shown.text,
                marks=shown.marks,
                cosine=cosine,
                trained=segment.part.trained,
            )
    return list(contexts.values())


def word_counts(lm: LanguageModel, index: Index, words: str) -> np.ndarray:
    """For each prototype, how often one of the words came next in its neighbourhood."""
    check_text("search", words)
    spellings = {
        tuple(lm.vocabulary.encode(" " + spelling))
        for word in words.replace(",", " ").split()
        for spelling in (word, word.lower(), word.capitalize(), word.upper())
    }
    counts = np.zeros(len(neighbourhood_sizes(index)))
    for segment in index.segments:
        for tokens in spellings:
            if tokens:
                stretches = segment.lists.stretches(tokens[0])
                counts[stretches["list"]] += stretches["size"] * _followed(
                    segment, stretches, tokens
                )
    return counts


def _followed(segment: Segment, stretches: np.ndarray, tokens: tuple[int, ...]) -> np.ndarray:
    """In each stretch of the first token, the share that the corpus follows with the others."""
    if len(tokens) == 1 or len(stretches) == 0:
        return np.ones(len(stretches))
    taken = np.minimum(stretches["size"].astype(int), _MOST_CHECKED_PER_LIST)
    owners, lists, places = spread_over(stretches, taken)
    positions, _ = segment.lists.read(lists, places, np.array(tokens[0]))
    wanted = (positions[:, None] + np.arange(len(tokens))).clip(max=segment.corpus.token_count - 1)
    return np.bincount(owners, (segment.corpus.tokens(wanted) == tokens).all(1)) / taken
