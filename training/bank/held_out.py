"""Loss and faithfulness, and their measurement on a corpus's held-out documents.

The logits are `W z` whatever the bank holds, so the test is to drop the residual and see what is
left. Two references give the figures a scale: the mean state alone, and a bank of states drawn
at random. Common words make up most of any text, and are the easy part, so agreement is also
counted where the model's likeliest token is none of them.

A model with no residual agrees with its prototypes by construction. So there, the KL and the
agreements are with `W z`, the backbone's own prediction, whose loss is `whole_state_loss`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prism.compute.runtime import Runtime
from prism.compute.states import StateFunction, States, pass_over, spread_sequences, states_at
from prism.data.sequences import Sequences
from prism.head.bank import Bank
from prism.model.modeling import PrismForCausalLM
from prism.model.readout import Readout
from training.data.order import DataOrder, drawn_positions

# A random bank is drawn from this many states for each prototype, so that few are neighbours.
_POOL_PER_PROTOTYPE = 4
# The manual defines content tokens as all but this many of the commonest.
_COMMON_TOKENS = 100
# The three predictions without the residual: the name in their keys, and their agreements' prefix.
_REDUCED = {"prototype": "", "baseline": "baseline_", "random_bank": "random_bank_"}


class Faithfulness:
    """`banks` is the model's and a random one, whose centre is the baseline; None if dense.

    Shape suffixes: T tokens, D width, V vocabulary, R the reduced predictions.
    """

    def __init__(self, readout: Readout, banks: tuple[Bank, Bank] | None, runtime: Runtime) -> None:
        self._readout = readout
        self._banks = banks
        self._runtime = runtime
        self._has_residual = readout.bank is None
        zeros = partial(torch.zeros, dtype=torch.float64, device=runtime.device)
        self._loss = zeros(())
        self._losses_R = zeros(len(_REDUCED))
        self._kls_R = zeros(len(_REDUCED))
        # How often each token came, was the likeliest, and stayed so in each reduced prediction.
        self._came_V = zeros(len(readout))
        self._likeliest_V = zeros(len(readout))
        self._agreed_RV = zeros(len(_REDUCED), len(readout))

    @torch.no_grad()
    def add(self, part: States) -> Tensor:
        """Count these tokens, and return the model's loss on each."""
        whole = self._readout if self._has_residual else self._readout.direct()
        count = partial(torch.bincount, minlength=len(whole))
        losses_T = part.states_TD.new_empty(len(part.targets_T))
        for chunk, logits_TV in whole.in_chunks(part.states_TD):
            targets_T = part.targets_T[chunk]
            full_TV = logits_TV.log_softmax(-1)
            likeliest_T = full_TV.argmax(-1)
            losses_T[chunk] = F.nll_loss(full_TV, targets_T, reduction="none")
            self._loss += losses_T[chunk].sum()
            self._came_V += count(targets_T)
            self._likeliest_V += count(likeliest_T)
            for row, reduced_TV in enumerate(self._reduced_logits(part.states_TD[chunk])):
                reduced_TV = reduced_TV.log_softmax(-1)
                reduced_losses_T = -reduced_TV.expand_as(full_TV).gather(1, targets_T[:, None])
                self._losses_R[row] += reduced_losses_T.sum()
                self._kls_R[row] += (full_TV.exp() * (full_TV - reduced_TV)).sum()
                self._agreed_RV[row] += count(likeliest_T[reduced_TV.argmax(-1) == likeliest_T])
                if row == 0 and not self._has_residual:
                    losses_T[chunk] = reduced_losses_T[:, 0]
        return losses_T

    def _reduced_logits(self, states_TD: Tensor) -> Iterator[Tensor]:
        """In the order of `_REDUCED`. The baseline's are one row."""
        if self._banks is None:
            return
        ours, random = self._banks
        logits = self._readout.direct().logits
        if editor := self._readout.editor:
            edited_TD = editor.without_residual(editor.weights(states_TD))
            yield editor.penalised(states_TD, logits(edited_TD))
        else:
            yield logits(ours.reconstruct(ours.mixture(states_TD)))
        yield logits(random.centre_D[None])
        yield logits(random.reconstruct(random.mixture(states_TD)))

    def summary(self) -> dict[str, Any]:
        """Means over all ranks' tokens. A model that is no better than its baseline has no gap."""
        total = self._runtime.sum
        came_V = total(self._came_V)
        if not (tokens := int(came_V.sum())):
            return {}
        means = {"loss": total(self._loss).item() / tokens, "evaluated_tokens": tokens}
        if self._banks is None:
            return means
        is_content_V = came_V == 0
        is_content_V[came_V.argsort(descending=True, stable=True)[_COMMON_TOKENS:]] = True
        means["content_tokens"] = places = int(total(self._likeliest_V)[is_content_V].sum())
        for row, (name, prefix) in enumerate(_REDUCED.items()):
            agreed_V = total(self._agreed_RV[row])
            means[f"{name}_loss"] = total(self._losses_R[row]).item() / tokens
            means[f"{name}_kl"] = total(self._kls_R[row]).item() / tokens
            means[f"{prefix}top1_agreement"] = agreed_V.sum().item() / tokens
            if places:
                means[f"{prefix}content_agreement"] = agreed_V[is_content_V].sum().item() / places
        if (gap := means["baseline_loss"] - means["loss"]) > 0:
            means["gap_closed"] = (means["baseline_loss"] - means["prototype_loss"]) / gap
        if not self._has_residual:
            means |= {"loss": means["prototype_loss"], "whole_state_loss": means["loss"]}
        return means


@dataclass(frozen=True)
class Predictor:
    """A model's whole tensors, however it holds them. A dense one has no bank and no mean."""

    states: StateFunction
    readout: Readout
    bank: Bank | None
    mean_D: Tensor | None
    runtime: Runtime
    batch_size: int | None = None

    @classmethod
    def of(cls, model: PrismForCausalLM, runtime: Runtime) -> "Predictor":
        bank, mean_D = (model.frozen_bank(), model.head.mean) if model.head else (None, None)
        return cls(model.states, model.readout(), bank, mean_D, runtime)

    def banks(self, training: Sequences) -> tuple[Bank, Bank] | None:
        """The model's bank, and as many training states, drawn at random and routed alike."""
        if self.bank is None or self.mean_D is None:
            return None
        size = len(self.bank.prototypes_KD)
        pool = spread_sequences(training, _POOL_PER_PROTOTYPE * size)
        positions = np.resize(drawn_positions(training, pool, size, key=0), size)
        drawn_KD = states_at(self.states, training, positions, self.runtime, self.batch_size)
        random = Bank(
            drawn_KD - self.mean_D, self.mean_D, self.bank.active, metric_DD=self.bank.metric_DD
        )
        return self.bank, random


@torch.no_grad()
def measure(
    predictor: Predictor, order: DataOrder, tokens: int, or_training_text: bool = True
) -> dict[str, float]:
    """On held-out text; of a conversation, on its answers. With none, perhaps on training text."""
    training = order.sequences
    sequences = training.but(spans=[training.corpus.heldout_span])
    chosen = spread_sequences(sequences, tokens)
    is_held_out = len(sequences) > 0
    if not is_held_out:
        if not or_training_text:
            return {}
        count = min(len(order), -(-tokens // training.usual_length))
        sequences, chosen = training, np.unique(order.take(0, count))
    runtime = predictor.runtime
    faithfulness = Faithfulness(predictor.readout, predictor.banks(training), runtime)
    for part in pass_over(predictor.states, sequences, chosen, runtime, predictor.batch_size):
        faithfulness.add(part.where(sequences.corpus.in_answers(part.positions_T)))
    measured = faithfulness.summary()
    return measured if is_held_out or not measured else on_training_text(measured)


def on_training_text(measured: dict[str, float]) -> dict[str, float]:
    """`loss` is always a held-out one, so that no other can be published as that."""
    renamed = {"training_text_loss" if key == "loss" else key: measured[key] for key in measured}
    return renamed | {"on_training_text": True}
