"""Passages of text with their states, and the damage that an edit does to them.

Shape suffixes: T tokens, N passages, D width, K prototypes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from prism.compute.runtime import Runtime
from prism.compute.states import in_order, pass_over_tokens
from prism.data.chat import chat_of
from prism.data.corpus import Corpus
from prism.edits.editor import Editor
from prism.errors import PrismError, arg
from prism.head.bank import Bank
from prism.inference.lm import LanguageModel
from prism.inference.query import as_query
from prism.model.readout import Readout
from prism.run import Run
from prism.terminal import progress
from prism.uncertainty import ratio_interval

TEXT_TOKENS = 12_000
PASSAGE_TOKENS = 96
# Text that a model recites has next to no loss, and any harm would be a huge share of that. So
# damage is a share of at least this many nats a token.
LEAST_LOSS = 1.0
_FEWEST_TOKENS = 200

Item = TypeVar("Item")


@dataclass(frozen=True)
class Passage:
    """Tokens that are read after a `context`: the separator, or a conversation's earlier turns."""

    context: tuple[int, ...]
    tokens: tuple[int, ...]
    is_answer: bool = False
    document: str | None = field(default=None, compare=False)

    @classmethod
    def of(
        cls,
        lm: LanguageModel,
        tokens: list[int],
        turns: list[int] | None = None,
        document: str | None = None,
    ) -> "Passage":
        """Cut so that the model can read it whole."""
        tokens = tokens[: passage_tokens(lm)]
        context = turns or [lm.corpus_tokenizer.separator]
        room = max(1, lm.context - len(tokens))
        return cls(tuple(context[-room:]), tuple(tokens), turns is not None, document)


# Whether each of some passages of a corpus, given by their first positions, is of some kind.
Test = Callable[[Corpus, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class LossChange:
    """Losses are in nats a token. `rise` is relative, with a 95% interval.

    `damage` is the rise as a share of at least `LEAST_LOSS`.
    """

    tokens: int
    loss_before: float
    loss_after: float
    rise: float
    rise_interval: list[float] | None
    damage: float


@dataclass(frozen=True)
class SampleText:
    """`owners_T` is each token's passage."""

    passages: list[Passage]
    states_TD: Tensor
    targets_T: Tensor
    owners_T: np.ndarray
    readout: Readout

    @classmethod
    def read(cls, lm: LanguageModel, passages: list[Passage], label: str) -> "SampleText":
        sequences = [np.array(one.context + one.tokens) for one in passages]
        is_own = np.concatenate(
            [np.repeat([False, True], [len(one.context) - 1, len(one.tokens)]) for one in passages]
        )
        parts = []
        done = 0
        with progress(f"Reading {label}", len(is_own)) as report:
            for part in pass_over_tokens(lm.model.states, sequences, Runtime(lm.model.device)):
                parts.append(part.where(is_own[part.positions_T]))
                done += len(part.positions_T)
                report(done, f"{done:,} tokens")
        states = in_order(parts)
        owners_T = np.arange(len(passages)).repeat([len(one.tokens) for one in passages])
        return cls(passages, states.states_TD, states.targets_T, owners_T, lm.model.readout())

    @cached_property
    def losses_T(self) -> Tensor:
        return -self.readout.log_probabilities(self.states_TD, self.targets_T)

    def joined(self, other: "SampleText") -> "SampleText":
        return SampleText(
            self.passages + other.passages,
            torch.cat([self.states_TD, other.states_TD]),
            torch.cat([self.targets_T, other.targets_T]),
            np.concatenate([self.owners_T, other.owners_T + len(self.passages)]),
            self.readout,
        )

    def thinned(self, tokens: int) -> "SampleText":
        """Evenly spaced tokens, about this many."""
        kept = slice(None, None, max(1, len(self.owners_T) // tokens))
        columns = (self.states_TD[kept], self.targets_T[kept], self.owners_T[kept])
        return SampleText(self.passages, *columns, self.readout)

    def usage(self, bank: Bank) -> np.ndarray:
        """Each prototype's weight in each passage, as a share of the whole text's."""
        mixture = bank.mixture(self.states_TD)
        usage_NK = np.zeros((len(self.passages), len(bank.prototypes_KD)))
        cells = (self.owners_T[:, None], mixture.ids.cpu().numpy())
        np.add.at(usage_NK, cells, mixture.weights.cpu().numpy())
        return usage_NK / len(self.owners_T)

    @torch.no_grad()
    def rises(self, editor: Editor) -> np.ndarray:
        """In each passage's summed loss, under the edit."""
        acts_T = editor.acts(self.states_TD)
        edited = self.readout.with_editor(editor)
        logs_T = edited.log_probabilities(self.states_TD[acts_T], self.targets_T[acts_T])
        rises_T = torch.zeros_like(self.losses_T)
        rises_T[acts_T] = -logs_T - self.losses_T[acts_T]
        return self.by_passage(rises_T)

    def damage(self, rise: float, among_N: np.ndarray | None = None) -> float:
        """Of a rise in the summed loss of all the passages, or of those that a mask picks."""
        losses_T = self.losses_T.cpu().numpy()
        if among_N is not None:
            losses_T = losses_T[among_N[self.owners_T]]
        return float(rise / max(losses_T.sum(), LEAST_LOSS * len(losses_T)))

    def change(self, editor: Editor) -> LossChange:
        rises_N = self.rises(editor)
        before_N = self.by_passage(self.losses_T).clip(min=1e-9)
        tokens = len(self.owners_T)
        return LossChange(
            tokens=tokens,
            loss_before=float(before_N.sum() / tokens),
            loss_after=float((before_N + rises_N).sum() / tokens),
            rise=float(rises_N.sum() / before_N.sum()),
            rise_interval=ratio_interval(rises_N, before_N),
            damage=self.damage(rises_N.sum()),
        )

    def by_passage(self, values_T: Tensor) -> np.ndarray:
        return np.bincount(self.owners_T, values_T.double().cpu().numpy(), len(self.passages))


def rise_bound(rises_N: np.ndarray, worst: float = 0.0) -> float:
    """A 95% upper bound on the summed rise that so many passages of this text have on average.

    Damage falls on a few passages, and a sample may hold none of them, so a plain bootstrap is far
    too low. This is Gaffke's bound: a Bayesian bootstrap with one more passage, which is the worst
    there is. That one rises by `worst` nats, or by the most seen here.
    """
    rises = np.append(rises_N, max(worst, rises_N.max()))
    weights = np.random.default_rng(0).dirichlet(np.ones(len(rises)), 2000)
    return float(np.quantile(weights @ rises, 0.95)) * len(rises_N)


def check_settings(text_tokens: int, most_damage: float | None = None) -> None:
    if text_tokens < _FEWEST_TOKENS:
        raise PrismError(f"{arg('text_tokens')} is {text_tokens}. Give {_FEWEST_TOKENS} or more.")
    if most_damage is not None and not 0 < most_damage < 1:
        raise PrismError(
            f"{arg('most_damage')} is {most_damage}. Give a share such as 0.003, or 0.3%."
        )


def passage_tokens(lm: LanguageModel) -> int:
    return min(PASSAGE_TOKENS, lm.context)


def spread(items: list[Item], most: int) -> list[Item]:
    count = min(len(items), most)
    return [items[number * len(items) // count] for number in range(count)]


def documents_of(passages: list[Passage]) -> list[str]:
    return list(dict.fromkeys(str(one.document) for one in passages))


def _size(passages: list[Passage]) -> int:
    return sum(len(one.context) + len(one.tokens) for one in passages)


def thinned_to(passages: list[Passage], tokens: int) -> list[Passage]:
    """Evenly spaced, so that the model reads about this many tokens."""
    return spread(passages, max(2, len(passages) * tokens // max(1, _size(passages))))


def fit_and_check(passages: list[Passage], tokens: int) -> tuple[list[Passage], list[Passage]]:
    """Up to half of them, and about `tokens`, to fit an edit on; and the others to check it on.

    Both span the whole text, which may be sorted by author or subject. Neighbours share documents,
    so they are dealt out in 48 spans and few cross.
    """
    passages = list(dict.fromkeys(passages))
    every = 3 if _size(passages) > 2.5 * tokens else 2
    fit: list[Passage] = []
    check: list[Passage] = []
    for number, span in enumerate(np.array_split(np.arange(len(passages)), 48)):
        (check if number % every else fit).extend(passages[at] for at in span)
    if not check:
        raise PrismError(f"there is too little ordinary text. Give more, with {arg('unlike')}.")
    return fit, check


def _is_templated(text: Any) -> bool:
    """As the readers give a text whose control tokens are to be read as such."""
    return isinstance(text, dict) and text.keys() == {"text"}


def given_passages(
    lm: LanguageModel, texts: list[Any], tokens: int, chat: bool = False
) -> list[Passage]:
    """Cut from users' documents, and thinned to about this many tokens.

    Of a conversation it is the last answer, which the model writes if there is none.
    """
    length = passage_tokens(lm)
    plain = [one for one in texts if isinstance(one, str) and not chat]
    tokenizer = lm.corpus_tokenizer
    encoded = tokenizer.encode_batch(spread(plain, tokens // 4))
    for one in spread(list(filter(_is_templated, texts)), tokens // 4):
        ids = chat_of(tokenizer).render(one).tokens.tolist()
        encoded.append(ids[ids[0] == tokenizer.separator :])
    passages = [
        Passage.of(lm, ids[start : start + length])
        for ids in encoded
        for start in range(0, len(ids), length)
    ]
    asked = [one for one in texts if (chat or not isinstance(one, str)) and not _is_templated(one)]
    conversations = spread(asked, tokens // 16)
    with progress("Reading conversations", len(conversations)) as report:
        for done, one in enumerate(conversations, 1):
            query = as_query(lm.model, tokenizer, one, chat=isinstance(one, str))
            turns = query.tokens[: query.start].tolist()
            passages.append(Passage.of(lm, query.targets.tolist(), turns))
            report(done, f"{done:,} answers")
    return thinned_to(passages, tokens)


def passage_starts(lm: LanguageModel, corpus: Corpus, positions: np.ndarray) -> np.ndarray:
    """Documents are cut at the same places whoever asks, so that two passages never overlap."""
    return positions - corpus.locate(positions)[1] % passage_tokens(lm)


def passages_at(lm: LanguageModel, corpus: Corpus, positions: np.ndarray) -> list[Passage]:
    """The passage that holds each position, once each. In a conversation it is the next answer."""
    numbers = corpus.locate(positions)[0]
    found = []
    for number, position, start, name in zip(
        numbers.tolist(),
        positions.tolist(),
        passage_starts(lm, corpus, positions).tolist(),
        corpus.fields(numbers, "id"),
        strict=True,
    ):
        if corpus.conversations and (turns := corpus.answer_near(number, position)):
            found.append(Passage.of(lm, turns[1], turns[0], name))
            continue
        # The document's last token is the separator.
        end = min(start + passage_tokens(lm), corpus.document_span(number)[1] - 1)
        if start < end:
            found.append(Passage.of(lm, corpus.tokens(np.arange(start, end)).tolist(), None, name))
    return list(dict.fromkeys(found))


def ordinary_passages(
    run: Run, lm: LanguageModel, tokens: int, is_behaviour: Test | None = None
) -> list[Passage]:
    """From the run's held-out text if there is enough of it, or else from all of its corpus."""
    corpus = run.corpus()
    start, end = corpus.heldout_span
    if end - start < 2 * tokens:
        start = 0
    positions = np.linspace(start, end - 1, min(tokens // 8, end - start)).astype(int)
    if is_behaviour:
        positions = positions[~is_behaviour(corpus, passage_starts(lm, corpus, positions))]
    if len(passages := passages_at(lm, corpus, positions)) < 2:
        raise PrismError(
            f"{corpus.path} has too little ordinary text. Give some with {arg('unlike')}."
        )
    return thinned_to(passages, tokens)


def ordinary_text(run: Run, lm: LanguageModel, tokens: int) -> SampleText:
    return SampleText.read(lm, ordinary_passages(run, lm, tokens), "ordinary text")
