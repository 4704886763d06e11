"""A prototype's card: what it predicts, and the text in its neighbourhood."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attribution.aggregate import excerpt
from attribution.index.lists import spread_over, unpack_ids
from attribution.index.search import Index, Segment
from attribution.indexed_model import IndexedModel
from attribution.scorers.rescoring import Neighbours, nearest_contexts
from prism.errors import PrismError
from prism.explain import signature_tokens
from prism.limits import check_text
from prism.token_model import TokenModel

_TOKENS_SHOWN = 10
_MOST_CODED = 10_000
_SHORTLIST_PER_CONTEXT = 8
_MOST_CHECKED_PER_LIST = 1000


@dataclass(frozen=True, kw_only=True)
class Context:
    """A place in the neighbourhood. The marked token is the one that came next."""

    document: str
    title: str | None
    text: str
    marks: list[tuple[int, int]]
    start: int
    cosine: float
    trained: bool
    place: tuple[str, int]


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
        """What the command's `--json` prints."""
        return asdict(self)


def neighbourhood_sizes(index: Index) -> np.ndarray:
    return np.sum([segment.lists.sizes for segment in index.segments], axis=0)


@torch.no_grad()
def make_card(
    indexed: IndexedModel, prototype: int, contexts: int, shortlist: int = _SHORTLIST_PER_CONTEXT
) -> Card:
    lm, index, bank = indexed.lm, indexed.index, indexed.bank
    sizes = neighbourhood_sizes(index)
    if not 0 <= prototype < len(sizes):
        raise PrismError(f"there is no prototype {prototype}. Ids run from 0 to {len(sizes) - 1}.")
    ids = np.concatenate([segment.lists.ids(prototype) for segment in index.segments])
    tokens, counts = np.unique(unpack_ids(ids)[0], return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:_TOKENS_SHOWN]
    chosen = torch.tensor([prototype], device=lm.model.device)
    state_D = bank.centre_D + bank.prototypes_KD[prototype]
    return Card(
        id=prototype,
        size=int(sizes[prototype]),
        share=float(sizes[prototype] / sizes.sum()),
        signature=signature_tokens(bank, lm.output_VD, chosen, lm.tokenizer, _TOKENS_SHOWN)[0],
        next_tokens=[(lm.tokenizer.label(int(tokens[i])), int(counts[i])) for i in commonest],
        contexts=contexts_near(indexed, prototype, state_D, contexts, shortlist)
        if contexts
        else [],
    )


def contexts_near(
    indexed: IndexedModel,
    prototype: int,
    state_D: Tensor,
    count: int,
    shortlist: int = _SHORTLIST_PER_CONTEXT,
) -> list[Context]:
    """In a neighbourhood: the nearest context of each of the documents nearest to a state."""
    found = {
        segment: nearest_contexts(indexed, segment, [prototype], state_D[None], count * shortlist)[
            0
        ]
        for segment in indexed.index.segments
    }
    return _from_different_documents(found, count, lambda near: -near.cosines)


def _coded_neighbours(indexed: IndexedModel, prototype: int) -> dict[Segment, Neighbours]:
    bank, found = indexed.bank, {}
    direction_1E = indexed.index.whitening.directions(
        bank.centre_D + bank.prototypes_KD[[prototype]]
    )
    for segment in indexed.index.segments:
        positions, codes = segment.lists.sample(prototype, _MOST_CODED)
        cosines = segment.lists.codebook.cosines(direction_1E.cpu().numpy(), 0 * positions, codes)
        found[segment] = Neighbours(positions, cosines.clip(-1, 1))
    return found


def coded_contexts(indexed: IndexedModel, prototype: int, count: int) -> list[Context]:
    """The nearest by the stored codes: approximate, and with no pass of the model."""
    return _from_different_documents(
        _coded_neighbours(indexed, prototype), count, lambda near: -near.cosines
    )


def typical_contexts(indexed: IndexedModel, prototype: int, count: int) -> list[Context]:
    """Drawn at random from the neighbourhood, the same each time. The nearest flatter a label."""
    draw = np.random.default_rng(prototype)
    found = _coded_neighbours(indexed, prototype)
    return _from_different_documents(found, count, lambda near: draw.random(len(near.positions)))


def _from_different_documents(
    found: dict[Segment, Neighbours], count: int, ranks: Callable[[Neighbours], np.ndarray]
) -> list[Context]:
    candidates = []
    for segment, near in found.items():
        order = (keys := ranks(near)).argsort(kind="stable")
        documents = segment.corpus.locate(near.positions[order])[0]
        firsts = np.sort(np.unique(segment.corpus.hashes(documents), return_index=True)[1])[:count]
        candidates += [(keys[order[n]], segment, int(documents[n]), order[n]) for n in firsts]
    contexts = []
    for _, segment, number, at in sorted(candidates, key=lambda candidate: candidate[0])[:count]:
        shown = excerpt(segment.corpus, number, found[segment].positions[[at]])
        context = Context(
            document=shown.document.id,
            title=shown.document.title,
            text=shown.text,
            marks=shown.marks,
            start=shown.start,
            cosine=float(found[segment].cosines[at]),
            trained=segment.part.trained,
            place=(segment.corpus.fingerprint, number),
        )
        contexts.append(context)
    return contexts


def by_words(indexed: IndexedModel, words: str, top: int) -> dict[int, int]:
    """The prototypes under which these words were written most, with how often."""
    counts, sizes = (
        word_counts(indexed.lm, indexed.index, words),
        neighbourhood_sizes(indexed.index),
    )
    # The count alone favours large neighbourhoods, and the rate alone favours chance.
    best = np.argsort(-(counts**2) / sizes.clip(min=1), kind="stable")[:top].tolist()
    return {prototype: round(counts[prototype]) for prototype in best if counts[prototype]}


def spellings(lm: TokenModel, words: str) -> list[tuple[int, ...]]:
    """The tokens of each word after a space, in each of the usual cases."""
    check_text("search", words)
    spelled = {
        tuple(lm.tokenizer.encode(" " + spelling))
        for word in words.replace(",", " ").split()
        for spelling in (word, word.lower(), word.capitalize(), word.upper())
    }
    return sorted(spelled - {()})


def word_counts(lm: TokenModel, index: Index, words: str) -> np.ndarray:
    """For each prototype, how often one of the words came next in its neighbourhood."""
    counts = np.zeros(len(neighbourhood_sizes(index)))
    for tokens in spellings(lm, words):
        for segment in index.segments:
            stretches = segment.lists.stretches(tokens[0])
            counts[stretches["list"]] += stretches["size"] * _followed(segment, stretches, tokens)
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
