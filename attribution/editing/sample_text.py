"""Sequences of text with their states, on which an edit's effect is measured."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prism.data.corpus import Corpus
from prism.edits.editor import Editor
from prism.errors import PrismError, arg
from prism.head.bank import Bank
from prism.lm import LanguageModel
from prism.query import as_query
from prism.readout import Readout
from prism.run import Run
from prism.runtime import Runtime
from prism.states import in_order, pass_over_tokens
from prism.terminal import progress
from prism.uncertainty import ratio_interval

TEXT_TOKENS = 12_000
_FEWEST_TOKENS = 200
_SEQUENCE_TOKENS = 96
_SPANS_DEALT = 16


def sequence_tokens(lm: LanguageModel) -> int:
    return min(_SEQUENCE_TOKENS, lm.context)


def check_tokens(tokens: int) -> None:
    if tokens < _FEWEST_TOKENS:
        raise PrismError(f"{arg('text_tokens')} is {tokens}. Give {_FEWEST_TOKENS} or more.")


def check_damage(most_damage: float) -> None:
    if not 0 < most_damage < 1:
        raise PrismError(
            f"{arg('most_damage')} is {most_damage}. Give a share such as 0.003, or 0.3%."
        )


class Answer(list[int]):
    """A sequence that is read after a conversation's earlier turns, and not after the separator."""

    def __init__(self, context: list[int], tokens: list[int], length: int) -> None:
        super().__init__(tokens[:length])
        self.context = context


def context_of(lm: LanguageModel, sequence: list[int]) -> list[int]:
    if isinstance(sequence, Answer):
        return sequence.context[-max(1, lm.context - len(sequence)) :]
    return [lm.corpus_tokenizer.separator]


@dataclass(frozen=True)
class SampleText:
    """`owners_T` is each token's sequence."""

    sequences: list[list[int]]
    states_TD: Tensor
    targets_T: Tensor
    losses_T: Tensor
    owners_T: np.ndarray

    @classmethod
    def read(cls, lm: LanguageModel, sequences: list[list[int]], label: str) -> "SampleText":
        read = [np.array(context_of(lm, tokens) + tokens) for tokens in sequences]
        owners_T = np.arange(len(sequences)).repeat(list(map(len, sequences)))
        is_own = np.concatenate(
            [np.arange(len(a) - 1)[::-1] < len(b) for a, b in zip(read, sequences, strict=True)]
        )
        parts, done = [], 0
        with progress(f"Reading {label}", len(is_own)) as report:
            for part in pass_over_tokens(lm.model.states, read, Runtime(lm.model.device)):
                parts.append(part.where(is_own[part.positions_T]))
                done += len(part.positions_T)
                report(done, f"{done:,} tokens")
        states = in_order(parts)
        losses_T = -lm.model.readout().log_probabilities(states.states_TD, states.targets_T)
        return cls(sequences, states.states_TD, states.targets_T, losses_T, owners_T)

    def split(self) -> tuple["SampleText", "SampleText"]:
        """One to choose with, and one to report on."""
        sequence = len(self.sequences) // 2
        at = int(self.owners_T.searchsorted(sequence))
        tensors = (self.states_TD, self.targets_T, self.losses_T)
        first, second = (
            [tensor[part] for tensor in tensors] for part in (slice(at), slice(at, None))
        )
        return (
            SampleText(self.sequences[:sequence], first[0], first[1], first[2], self.owners_T[:at]),
            SampleText(
                self.sequences[sequence:],
                second[0],
                second[1],
                second[2],
                self.owners_T[at:] - sequence,
            ),
        )

    def thinned(self, tokens: int) -> "SampleText":
        """Evenly spaced tokens, about this many."""
        kept = slice(None, None, max(1, len(self.owners_T) // tokens))
        return SampleText(
            self.sequences,
            self.states_TD[kept],
            self.targets_T[kept],
            self.losses_T[kept],
            self.owners_T[kept],
        )

    def usage(self, bank: Bank) -> np.ndarray:
        """Each prototype's summed weight in each sequence."""
        mixture, usage = (
            bank.mixture(self.states_TD),
            np.zeros((len(self.sequences), len(bank.prototypes_KD))),
        )
        np.add.at(
            usage,
            (self.owners_T[:, None], mixture.ids.cpu().numpy()),
            mixture.weights.cpu().numpy(),
        )
        return usage

    @torch.no_grad()
    def rises(self, readout: Readout, editor: Editor) -> np.ndarray:
        """In each token's loss under the edit."""
        acts_T, rises_T = editor.acts(self.states_TD), torch.zeros_like(self.losses_T)
        edited = readout.with_editor(editor)
        losses_T = -edited.log_probabilities(self.states_TD[acts_T], self.targets_T[acts_T])
        rises_T[acts_T] = losses_T - self.losses_T[acts_T]
        return rises_T.double().cpu().numpy()

    def damage(self, readout: Readout, editor: Editor) -> float:
        """The share by which the loss rises."""
        return float(self.rises(readout, editor).sum()) / float(self.losses_T.sum())

    def change(self, readout: Readout, editor: Editor) -> dict[str, Any]:
        """The loss before and after, and its relative rise with a 95% interval over sequences."""
        before = np.bincount(self.owners_T, self.losses_T.double().cpu().numpy())
        rises = np.bincount(self.owners_T, self.rises(readout, editor))
        return {
            "tokens": len(self.owners_T),
            "loss_before": float(before.sum() / len(self.owners_T)),
            "loss_after": float((before + rises).sum() / len(self.owners_T)),
            "rise": float(rises.sum() / before.sum()),
            "rise_interval": ratio_interval(rises, before),
        }


def spread(sequences: list[Any], most: int) -> list[Any]:
    count = min(len(sequences), most)
    return [sequences[number * len(sequences) // count] for number in range(count)]


def dealt(sequences: list[Any]) -> list[Any]:
    """So ordered that each half spans the whole text, which may be sorted by author or subject.

    They are dealt in spans, since neighbours share documents and few should cross.
    """
    spans = np.array_split(np.arange(len(sequences)), _SPANS_DEALT)
    return [sequences[number] for number in np.concatenate(spans[::2] + spans[1::2])]


def text_sequences(
    lm: LanguageModel, texts: list[Any], tokens: int, chat: bool = False
) -> list[list[int]]:
    """Cut from users' documents, and evenly thinned to about this many tokens.

    Of a conversation it is the last answer, which the model writes if there is none.
    """
    length, tokenizer = sequence_tokens(lm), lm.corpus_tokenizer
    plain = [one for one in texts if isinstance(one, str) and not chat]
    others = [one for one in texts if chat or not isinstance(one, str)]
    encoded = tokenizer.encode_batch(spread(plain, tokens // 4))
    sequences = [
        ids[start : start + length] for ids in encoded for start in range(0, len(ids), length)
    ]
    with progress("Reading conversations", count := min(len(others), tokens // 32)) as report:
        for done, one in enumerate(spread(others, count), 1):
            query = as_query(lm.model, lm.corpus_tokenizer, one, chat=isinstance(one, str))
            sequences.append(
                Answer(query.tokens[: query.start].tolist(), query.targets.tolist(), length)
            )
            report(done, f"{done:,} answers")
    return spread(sequences, max(2, len(sequences) * tokens // max(1, sum(map(len, sequences)))))


def corpus_sequences(
    corpus: Corpus,
    starts: np.ndarray,
    length: int,
    passes: Callable[[np.ndarray], np.ndarray] | None = None,
) -> list[list[int]]:
    """`passes` judges sequences of positions. A sequence ends with its document."""
    answers: dict[tuple[int, int], list[int]] = {}
    if corpus.conversations:
        numbers = corpus.locate(starts)[0].tolist()
        found = list(map(corpus.answer_near, numbers, starts.tolist()))
        for number, turns in zip(numbers, found, strict=True):
            if turns and (not passes or passes(np.arange(*corpus.document_span(number))[None])[0]):
                answers[number, len(turns[0])] = Answer(*turns, length)
        starts = starts[np.array([turns is None for turns in found], bool)]
    positions = (starts[:, None] + np.arange(length)).clip(0, corpus.token_count - 1)
    sequences = corpus.tokens(
        positions if passes is None else positions[passes(positions)]
    ).tolist()
    separator = corpus.tokenizer.separator
    return list(answers.values()) + [
        cut
        for sequence in sequences
        if (cut := sequence[: sequence.index(separator)] if separator in sequence else sequence)
    ]


def ordinary_sequences(
    run: Run,
    lm: LanguageModel,
    tokens: int,
    passes: Callable[[Corpus, np.ndarray], np.ndarray] | None = None,
) -> list[list[int]]:
    """From the run's held-out text if there is enough of it, or else from all of its corpus."""
    check_tokens(tokens)
    corpus, length = run.corpus(), sequence_tokens(lm)
    start, end = corpus.heldout_span
    start = start if end - start >= 4 * tokens else 0
    wanted = -(-tokens // length)
    starts = np.linspace(start, end - length, min(4 * wanted, (end - start) // length)).astype(int)
    if corpus.conversations:
        firsts = corpus.predicted[0]
        wanted = tokens * len(firsts) // corpus.token_count + 1
        starts = np.array(spread(firsts[firsts >= start].tolist(), 4 * wanted))
    sequences = corpus_sequences(
        corpus, starts, length, partial(passes, corpus) if passes else None
    )
    if len(sequences) < 2:
        raise PrismError(
            f"{corpus.path} has too little ordinary text. Give some with {arg('unlike')}."
        )
    return dealt(spread(sequences, max(2, wanted)))


def ordinary_text(run: Run, lm: LanguageModel, tokens: int) -> SampleText:
    return SampleText.read(lm, ordinary_sequences(run, lm, tokens), "ordinary text")
