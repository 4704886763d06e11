"""A prototype's card: what it predicts, and the text in its neighbourhood."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attribution.excerpts import excerpt
from attribution.index.probes import ByPrototype
from attribution.index.search import Index, Segment
from attribution.keywords import Keywords
from attribution.ledger import LedgerIndex
from attribution.scorers.similarity import Neighbours, nearest_contexts
from prism.errors import PrismError
from prism.inference.explain import signature_tokens
from prism.inference.gains import raised_tokens

_TOKENS_SHOWN = 10
_MOST_CODED = 10_000
_SHORTLIST_PER_CONTEXT = 8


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
    In a memory, the neighbourhood is every token that wrote to the prototype.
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


@torch.no_grad()
def make_card(
    index: Index, prototype: int, contexts: int, shortlist: int = _SHORTLIST_PER_CONTEXT
) -> Card:
    sizes = index.sizes_K
    if not 0 <= prototype < len(sizes):
        raise PrismError(f"there is no prototype {prototype}. Ids run from 0 to {len(sizes) - 1}.")
    counts_V = np.zeros(len(index.readout), np.int64)
    for entries in index.search(ByPrototype(np.array([prototype]), np.inf)):
        counts_V += np.bincount(entries.tokens, minlength=len(counts_V))
    seen = np.flatnonzero(counts_V)
    commonest = seen[np.argsort(-counts_V[seen], kind="stable")[:_TOKENS_SHOWN]].tolist()
    if isinstance(index, LedgerIndex):
        signature, shown = _in_memory(index, prototype, contexts)
    else:
        bank = index.bank
        state_D = bank.centre_D + bank.prototypes_KD[prototype]
        [signature] = signature_tokens(
            bank, index.readout, [prototype], index.tokenizer, _TOKENS_SHOWN
        )
        shown = contexts_near(index, prototype, state_D, contexts, shortlist) if contexts else []
    return Card(
        id=prototype,
        size=int(sizes[prototype]),
        share=float(sizes[prototype] / sizes.sum()),
        signature=signature,
        next_tokens=[(index.tokenizer.label(token), int(counts_V[token])) for token in commonest],
        contexts=shown,
    )


def _in_memory(index: LedgerIndex, prototype: int, count: int) -> tuple[list[str], list[Context]]:
    """Its contexts are the tokens that weigh most in its list. Its signature is at the first."""
    [segment] = index.segments
    model = index.lm.model
    lists = index.ledger.lists(np.array([prototype]))
    positions = lists.positions[np.argsort(-lists.weights, kind="stable")]
    if not len(positions):
        return [], []
    hashes = segment.corpus.hashes(segment.corpus.locate(positions)[0])
    positions = positions[np.sort(np.unique(hashes, return_index=True)[1])[: max(1, count)]]
    sequences = segment.part.sequences
    texts = [
        torch.from_numpy(sequences.read(np.array([number])).inputs[:, : column + 1]).to(
            model.device
        )
        for number, column in zip(*sequences.locate(positions), strict=True)
    ]
    [raised] = raised_tokens(model, index.readout, texts[0][0], [prototype], _TOKENS_SHOWN)
    keys_TE = torch.stack([model.memory_keys(tokens_1L)[0, -1] for tokens_1L in texts])
    cosines = (keys_TE @ model.needed_memory().keys[prototype].float()).clamp(-1, 1).cpu().numpy()
    found = {segment: Neighbours(positions, cosines)}
    contexts = _from_different_documents(found, count, lambda near: -near.cosines)
    return list(map(index.tokenizer.label, raised)), contexts


def contexts_near(
    index: Index,
    prototype: int,
    state_D: Tensor,
    count: int,
    shortlist: int = _SHORTLIST_PER_CONTEXT,
) -> list[Context]:
    """In a neighbourhood: the nearest context of each of the documents nearest to a state."""
    found, _ = nearest_contexts(index, [prototype], state_D[None], count * shortlist)
    nearest = {segment: near for segment, [near] in found.items()}
    return _from_different_documents(nearest, count, lambda near: -near.cosines)


def typical_contexts(index: Index, prototype: int, count: int) -> list[Context]:
    """Drawn at random from the neighbourhood, the same each time. The nearest flatter a label.

    The model does not run, so their cosines are rough: they come from the stored codes.
    """
    state_1D = index.bank.centre_D + index.bank.prototypes_KD[[prototype]]
    direction_1E = index.whitening.directions(state_1D).cpu().numpy()
    entries = index.search(ByPrototype(np.array([prototype]), _MOST_CODED), direction_1E)
    found = {one.segment: Neighbours(one.positions, one.cosines.clip(-1, 1)) for one in entries}
    draw = np.random.default_rng(prototype)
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
        _, shown = excerpt(segment.corpus, number, found[segment].positions[[at]])
        cosine = float(found[segment].cosines[at])
        contexts.append(Context(cosine=cosine, trained=segment.part.trained, **shown))
    return contexts


def by_words(index: Index, words: str, top: int) -> dict[int, int]:
    """The prototypes under which these words were written most, with how often."""
    counts, _ = Keywords(index, words).search()
    # The count alone favours large neighbourhoods, and the rate alone favours chance.
    best = np.argsort(-(counts**2) / index.sizes_K.clip(min=1), kind="stable")[:top].tolist()
    return {prototype: round(counts[prototype]) for prototype in best if counts[prototype]}
