"""Loss and faithfulness on whole documents. Each starts its own sequence, after the separator."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from prism.errors import PrismError
from prism.head.bank import Bank
from prism.runtime import Runtime, chunks
from prism.states import States, batch_tokens
from prism.terminal import progress
from prism.token_model import TokenModel
from prism.uncertainty import ratio_interval
from training.held_out import Faithfulness

# R1 is a maximum over tokens and rises with their number, so the number is fixed.
GROUNDING_TOKENS = 20_000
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
    lm: TokenModel, texts: list[str], context: int, banks: tuple[Bank, Bank] | None
) -> TextScores:
    """`banks` is the model's and a random one, or None for a dense model."""
    separator = lm.tokenizer.separator
    documents = [[separator, *ids, separator] for ids in lm.tokenizer.encode_batch(texts)]
    tokens = np.array([len(document) - 1 for document in documents])
    total, done = int(tokens.sum()), 0
    faithfulness = Faithfulness(lm.output_VD, banks, Runtime(lm.model.device), lm.model.editor())
    health = BankHealth(*banks, total) if banks else None
    losses_T = np.zeros(total)
    with progress("Evaluating", total) as report:
        for part in _pass_over(lm, documents, context):
            losses_T[part.positions_T] = faithfulness.add(part).cpu().numpy()
            if health:
                health.add(part)
            done += len(part.positions_T)
            report(done, f"{done:,} tokens")
    if not np.isfinite(losses_T).all():
        raise PrismError(f"{lm.folder} gives a loss that is not finite. Check its weights.")
    documents_T = np.repeat(np.arange(len(tokens)), tokens)
    measured = faithfulness.summary() | (health.summary(documents_T) if health else {})
    sizes = np.array([len(text.encode()) for text in texts])
    losses = np.bincount(documents_T, losses_T)
    return TextScores(losses, tokens, sizes, measured | {"context": context})


def _pass_over(lm: TokenModel, documents: list[list[int]], context: int) -> Iterator[States]:
    sequences, position = [], 0
    for document in documents:
        for start in range(0, len(document) - 1, context):
            sequences.append(
                (position + start, torch.tensor(document[start : start + context + 1]))
            )
        position += len(document) - 1
    sequences.sort(key=lambda sequence: len(sequence[1]))
    device = lm.model.device
    while sequences:
        count = max(1, batch_tokens(device) // len(sequences[-1][1]))
        batch, sequences = sequences[-count:], sequences[:-count]
        inputs = pad_sequence([sequence[:-1] for _, sequence in batch], batch_first=True)
        states = zip(lm.model.states(inputs.to(device)), batch, strict=True)
        yield States(
            torch.cat([found[: len(sequence) - 1] for found, (_, sequence) in states]).float(),
            torch.cat([sequence[1:] for _, sequence in batch]).to(device),
            np.concatenate([first + np.arange(len(sequence) - 1) for first, sequence in batch]),
        )


def grounding(bank: Bank, states_TD: Tensor) -> tuple[float, float]:
    """R1 and R2: plain cosines between centred states and prototypes, whatever routes them."""
    plain = replace(bank, metric_DD=None)
    best_K, best_T = states_TD.new_full((len(bank.prototypes_KD),), -1.0), []
    for part in chunks(len(states_TD), len(best_K), states_TD.device, least=256):
        cosines_TK = plain.cosines(states_TD[part])
        best_K = torch.maximum(best_K, cosines_TK.amax(0))
        best_T.append(cosines_TK.amax(1))
    return best_K.mean().item(), torch.cat(best_T).mean().item()


def duplicates(bank: Bank) -> int:
    """Prototypes that point the same way as an earlier one."""
    units_KD = F.normalize(bank.prototypes_KD, dim=-1)
    return sum(
        int(((units_KD[part] @ units_KD.T).tril(part.start - 1) > DUPLICATE_COSINE).any(1).sum())
        for part in chunks(len(units_KD), len(units_KD), units_KD.device, least=256)
    )


def coherence(homes_T: np.ndarray, tokens_T: np.ndarray, documents_T: np.ndarray) -> float | None:
    """How often a place shares its next token with a neighbour drawn from another document."""

    def alike(*columns: np.ndarray) -> np.ndarray:
        _, group, sizes = np.unique(
            np.stack(columns, 1), axis=0, return_inverse=True, return_counts=True
        )
        return sizes[group.ravel()]

    neighbours = alike(homes_T) - alike(homes_T, documents_T)
    agreeing = alike(homes_T, tokens_T) - alike(homes_T, tokens_T, documents_T)
    has_any = neighbours > 0
    return float((agreeing[has_any] / neighbours[has_any]).mean()) if has_any.any() else None


class BankHealth:
    """Watches a pass of `tokens` states, whose positions number them from 0."""

    def __init__(self, bank: Bank, random_bank: Bank, tokens: int) -> None:
        self._bank, self._random_bank = bank, random_bank
        count = min(tokens, GROUNDING_TOKENS)
        self._is_sampled = np.isin(np.arange(tokens), np.arange(count) * tokens // count)
        self._sample: list[Tensor] = []
        self._is_used = np.zeros(len(bank.prototypes_KD), bool)
        self._homes, self._random_homes, self._targets = np.zeros((3, tokens), np.int64)

    def add(self, part: States) -> None:
        mixture, at = self._bank.mixture(part.states_TD), part.positions_T
        self._is_used[mixture.ids[mixture.weights > 0].cpu().numpy()] = True
        self._homes[at] = mixture.ids[:, 0].cpu().numpy()
        self._random_homes[at] = self._random_bank.nearest(part.states_TD).cpu().numpy()
        self._targets[at] = part.targets_T.cpu().numpy()
        self._sample.append(part.where(self._is_sampled[at]).states_TD)

    def summary(self, documents_T: np.ndarray) -> dict[str, Any]:
        sample_TD = torch.cat(self._sample)
        r1, r2 = grounding(self._bank, sample_TD)
        return {
            "prototypes": len(self._is_used),
            "r1": r1,
            "r2": r2,
            "grounding_tokens": len(sample_TD),
            "dead_prototypes": int((~self._is_used).sum()),
            "duplicate_prototypes": duplicates(self._bank),
            "coherence": coherence(self._homes, self._targets, documents_T),
            "random_bank_coherence": coherence(self._random_homes, self._targets, documents_T),
            "chance_coherence": coherence(0 * self._homes, self._targets, documents_T),
        }
