"""Loss, faithfulness and the health of the bank, on whole documents.

Each document starts its own sequence, after the separator. Of a conversation, only the answers
are scored.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prism.compute.runtime import Runtime, chunks
from prism.compute.states import States, pass_over_tokens
from prism.data.chat import chat_of
from prism.data.tokenizer import Tokenizer
from prism.data.turns import answer_text
from prism.errors import PrismError
from prism.head.bank import Bank, repeats
from prism.inference.lm import LanguageModel
from prism.terminal import progress
from prism.uncertainty import ratio_interval
from training.bank.held_out import Faithfulness
from training.evaluation.documents import Text

# R1 is a maximum over tokens and rises with their number, so the number is fixed.
GROUNDING_TOKENS = 20_000
# As the manual defines a duplicate.
DUPLICATE_COSINE = 0.99


@dataclass(frozen=True)
class TextScores:
    """For each document: its summed loss, its tokens with the separator, and its UTF-8 bytes."""

    losses: np.ndarray
    tokens: np.ndarray
    sizes: np.ndarray
    measured: dict[str, Any]

    def summary(self) -> dict[str, Any]:
        loss = float(self.losses.sum() / self.tokens.sum())
        return self.measured | {
            "documents": len(self.losses),
            "loss": loss,
            "loss_interval": ratio_interval(self.losses, self.tokens),
            "perplexity": math.exp(min(loss, 700)),
            "bits_per_byte": float(self.losses.sum() / self.sizes.sum() / math.log(2)),
        }

    def minus(self, other: "TextScores", same_tokenizer: bool) -> dict[str, Any]:
        """A loss per token means nothing across tokenizers; bits per byte still does."""
        gaps = self.losses - other.losses
        bits = gaps / math.log(2)
        return {
            "loss": float(gaps.sum() / self.tokens.sum()) if same_tokenizer else None,
            "loss_interval": ratio_interval(gaps, self.tokens) if same_tokenizer else None,
            "bits_per_byte": float(bits.sum() / self.sizes.sum()),
            "bits_per_byte_interval": ratio_interval(bits, self.sizes),
        }


@torch.no_grad()
def score_text(
    lm: LanguageModel,
    texts: list[Text],
    context: int,
    banks: tuple[Bank, Bank] | None,
    runtime: Runtime,
) -> TextScores:
    """`banks` is the model's and a random one, or None for a dense model."""
    tokenizer = lm.corpus_tokenizer
    documents, marks, sizes = zip(*(_encoded(tokenizer, text) for text in texts), strict=True)
    sequences = [
        np.append(tokenizer.start if at and tokenizer.start else one[at], one[at + 1 :][:context])
        for one in documents
        for at in range(0, len(one) - 1, context)
    ]
    tokens = np.array(list(map(np.count_nonzero, marks)))
    is_scored = np.concatenate(marks)
    numbers = is_scored.cumsum() - 1
    total = int(tokens.sum())
    faithfulness = Faithfulness(lm.model.readout(), banks, runtime)
    health = BankHealth(*banks, total, runtime) if banks else None

    def my_losses() -> np.ndarray:
        losses_T = np.zeros(total)
        done = 0
        with progress("Evaluating", total) as report:
            for read in pass_over_tokens(lm.model.states, sequences, runtime):
                part = replace(read, positions_T=numbers[read.positions_T])
                part = part.where(is_scored[read.positions_T])
                losses_T[part.positions_T] = faithfulness.add(part).cpu().numpy()
                if health:
                    health.add(part)
                done = min(total, done + runtime.count * len(part.positions_T))
                report(done, f"{done:,} tokens")
        return losses_T

    losses_T = np.sum(runtime.each(my_losses), axis=0)
    if not np.isfinite(losses_T).all():
        raise PrismError(f"{lm.folder} gives a loss that is not finite. Check its weights.")
    documents_T = np.repeat(np.arange(len(tokens)), tokens)
    measured = faithfulness.summary() | (health.summary(documents_T) if health else {})
    losses = np.bincount(documents_T, losses_T)
    return TextScores(losses, tokens, np.array(sizes), measured | {"context": context})


def _encoded(tokenizer: Tokenizer, text: Text) -> tuple[np.ndarray, np.ndarray, int]:
    """Its tokens, whether each but the first is scored, and the bytes that those stand for."""
    if isinstance(text, str):
        tokens = np.array([tokenizer.separator, *tokenizer.encode(text), tokenizer.separator])
        return tokens, np.ones(len(tokens) - 1, bool), len(text.encode())
    rendered = chat_of(tokenizer).render(text)
    return rendered.tokens, rendered.answers[1:] > 0, len(answer_text(text).encode())


def grounding(bank: Bank, states_TD: Tensor) -> tuple[float, float]:
    """R1 and R2: plain cosines between centred states and prototypes, whatever routes them."""
    plain = replace(bank, metric_DD=None)
    best_K = states_TD.new_full((len(bank.prototypes_KD),), -1.0)
    best_T = []
    for part in chunks(len(states_TD), len(best_K), states_TD.device, least=256):
        cosines_TK = plain.cosines(states_TD[part])
        best_K = torch.maximum(best_K, cosines_TK.amax(0))
        best_T.append(cosines_TK.amax(1))
    return best_K.mean().item(), torch.cat(best_T).mean().item()


def coherence(homes_T: np.ndarray, tokens_T: np.ndarray, documents_T: np.ndarray) -> float | None:
    """How often a place shares its next token with a neighbour drawn from another document."""

    def alike(*columns: np.ndarray) -> np.ndarray:
        rows = np.stack(columns, 1)
        _, group, sizes = np.unique(rows, axis=0, return_inverse=True, return_counts=True)
        return sizes[group.ravel()]

    neighbours = alike(homes_T) - alike(homes_T, documents_T)
    agreeing = alike(homes_T, tokens_T) - alike(homes_T, tokens_T, documents_T)
    has_any = neighbours > 0
    return float((agreeing[has_any] / neighbours[has_any]).mean()) if has_any.any() else None


class BankHealth:
    """Whether prototypes are grounded, alive and distinct, and their neighbourhoods hold together.

    It watches this rank's part of a pass of `tokens` states, whose positions number them from 0.
    """

    def __init__(self, bank: Bank, random_bank: Bank, tokens: int, runtime: Runtime) -> None:
        self._bank = bank
        self._random_bank = random_bank
        self._runtime = runtime
        prototypes_KD = bank.prototypes_KD
        count = min(tokens, GROUNDING_TOKENS)
        self._sampled = np.arange(count) * tokens // count
        self._sample_TD = prototypes_KD.new_zeros(count, prototypes_KD.shape[1])
        self._uses_K = prototypes_KD.new_zeros(len(prototypes_KD))
        # Each position's nearest prototype, the same in the random bank, and its token.
        self._places_3T = torch.zeros(3, tokens, dtype=torch.long, device=runtime.device)

    def add(self, part: States) -> None:
        mixture = self._bank.mixture(part.states_TD)
        random_T = self._random_bank.nearest(part.states_TD)
        self._uses_K.index_add_(0, mixture.ids.flatten(), mixture.weights.flatten())
        found_3T = torch.stack([mixture.ids[:, 0], random_T, part.targets_T])
        self._places_3T[:, torch.from_numpy(part.positions_T)] = found_3T
        kept = part.where(np.isin(part.positions_T, self._sampled))
        rows = torch.from_numpy(self._sampled.searchsorted(kept.positions_T))
        self._sample_TD[rows] = kept.states_TD

    def summary(self, documents_T: np.ndarray) -> dict[str, Any]:
        sample_TD = self._runtime.sum(self._sample_TD)
        uses_K = self._runtime.sum(self._uses_K)
        homes_T, random_homes_T, targets_T = self._runtime.sum(self._places_3T).cpu().numpy()
        r1, r2 = grounding(self._bank, sample_TD)
        return {
            "prototypes": len(uses_K),
            "r1": r1,
            "r2": r2,
            "grounding_tokens": len(sample_TD),
            "dead_prototypes": int((uses_K == 0).sum()),
            "duplicate_prototypes": int(repeats(self._bank.placed_KD, DUPLICATE_COSINE).sum()),
            "coherence": coherence(homes_T, targets_T, documents_T),
            "random_bank_coherence": coherence(random_homes_T, targets_T, documents_T),
            "chance_coherence": coherence(0 * homes_T, targets_T, documents_T),
        }
