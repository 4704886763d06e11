"""Loss and faithfulness, and their measurement on a corpus's held-out documents.

The logits are `W z` whatever the bank holds, so the test is to drop the residual and see what is
left. Two references give the figures a scale: the mean state alone, and a bank of states drawn
at random. Common words make up most of any text, and are the easy part, so agreement is also
counted where the model's likeliest token is none of them.

A model with no residual agrees with its prototypes by construction. So there, the KL and the
agreements are with `W z`, the backbone's own prediction, whose loss is `whole_state_loss`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prism.data.sequences import Sequences
from prism.head.bank import Bank
from prism.model import PrismForCausalLM
from prism.readout import Readout
from prism.runtime import Runtime
from prism.states import (
    StateFunction,
    States,
    pass_over,
    spread_sequences,
    states_at,
)
from training.engine import Engine
from training.schedule import DataOrder, drawn_positions

_POOL_PER_PROTOTYPE = 4
_COMMON_TOKENS = 100
_PREFIXES = ("", "baseline_", "random_bank_")
_KEYS = (
    "loss",
    *("prototype_loss", "prototype_kl", "top1_agreement"),
    *("baseline_loss", "baseline_kl", "baseline_top1_agreement"),
    *("random_bank_loss", "random_bank_kl", "random_bank_top1_agreement"),
)


class Faithfulness:
    """`banks` is the model's and a random one, whose centre is the baseline; None if dense."""

    def __init__(self, readout: Readout, banks: tuple[Bank, Bank] | None, runtime: Runtime) -> None:
        self._readout, self._banks, self._runtime = readout, banks, runtime
        self._keys = _KEYS if banks else _KEYS[:1]
        self._has_residual = readout.bank is None
        self._whole = readout if self._has_residual else readout.direct()
        self._totals = torch.zeros(len(self._keys) + 1, dtype=torch.float64, device=runtime.device)
        # For each token: how often it came, was the likeliest, and stayed so in each reduced model.
        self._counts_5V = self._totals.new_zeros(2 + len(_PREFIXES), len(readout))

    @torch.no_grad()
    def add(self, part: States) -> Tensor:
        """Count these tokens, and return the model's loss on each."""
        losses_T = part.states_TD.new_empty(len(part.targets_T))
        for chunk, logits_TV in self._whole.in_chunks(part.states_TD):
            states_TD, targets_T = part.states_TD[chunk], part.targets_T[chunk]
            full_TV = logits_TV.log_softmax(-1)
            losses_T[chunk] = -full_TV.gather(1, targets_T[:, None])[:, 0]
            sums, likeliest_T = [losses_T[chunk].sum()], full_TV.argmax(-1)
            counted = [targets_T, likeliest_T]
            for number, reduced_TD in enumerate(self._reduced(states_TD)):
                reduced_TV = self._readout.direct().logits(reduced_TD)
                if number == 0 and self._readout.editor:
                    reduced_TV = self._readout.editor.penalised(states_TD, reduced_TV)
                reduced_TV = reduced_TV.log_softmax(-1)
                if number == 0 and not self._has_residual:
                    losses_T[chunk] = -reduced_TV.gather(1, targets_T[:, None])[:, 0]
                agrees_T = reduced_TV.argmax(-1) == likeliest_T
                sums += [*_loss_and_kl(full_TV, reduced_TV, targets_T), agrees_T.sum().float()]
                counted.append(likeliest_T[agrees_T])
            for counts_V, tokens in zip(self._counts_5V, counted, strict=False):
                counts_V += tokens.bincount(minlength=len(counts_V))
            self._totals[:-1] += torch.stack(sums)
        self._totals[-1] += len(losses_T)
        return losses_T

    def summary(self) -> dict[str, Any]:
        """Means over all ranks' tokens. A model that is no better than its baseline has no gap."""
        *totals, tokens = self._runtime.sum(self._totals).tolist()
        if not tokens:
            return {}
        means = {key: total / tokens for key, total in zip(self._keys, totals, strict=True)}
        if self._banks and (gap := means["baseline_loss"] - means["loss"]) > 0:
            means["gap_closed"] = (means["baseline_loss"] - means["prototype_loss"]) / gap
        if not self._has_residual:
            means |= {"loss": means["prototype_loss"], "whole_state_loss": means["loss"]}
        return means | self._on_content() | {"evaluated_tokens": int(tokens)}

    def _on_content(self) -> dict[str, Any]:
        """With no content token, there is no agreement to give."""
        if self._banks is None:
            return {}
        counts_5V = self._runtime.sum(self._counts_5V)
        is_content_V = counts_5V[0] == 0
        is_content_V[counts_5V[0].argsort(descending=True, stable=True)[_COMMON_TOKENS:]] = True
        _, places, *agreed = counts_5V[:, is_content_V].sum(1).tolist()
        pairs = zip(_PREFIXES, agreed, strict=True)
        shares = {f"{name}content_agreement": count / places for name, count in pairs if places}
        return shares | {"content_tokens": int(places)}

    def _reduced(self, states_TD: Tensor) -> list[Tensor]:
        if self._banks is None:
            return []
        ours, random = (bank.reconstruct(bank.mixture(states_TD)) for bank in self._banks)
        if editor := self._readout.editor:
            ours = editor.without_residual(editor.weights(states_TD))
        return [ours, self._banks[1].centre_D[None], random]


def _loss_and_kl(full_TV: Tensor, reduced_TV: Tensor, targets_T: Tensor) -> list[Tensor]:
    """Sums over the tokens."""
    reduced_TV = reduced_TV.expand_as(full_TV)
    loss = -reduced_TV.gather(1, targets_T[:, None]).sum()
    return [loss, (full_TV.exp() * (full_TV - reduced_TV)).sum()]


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

    @classmethod
    @torch.no_grad()
    def of_engine(cls, engine: Engine, batch_size: int) -> "Predictor":
        """For a model that is being trained, and may be sharded."""
        model = engine.objective.model
        readout = model.lm_head.readout(engine.read)
        if model.head is None:
            return cls(engine.states, readout, None, None, engine.runtime, batch_size)
        bank = model.head.bank(*map(engine.read, model.head.parameters()))
        return cls(engine.states, readout, bank, model.head.mean, engine.runtime, batch_size)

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
    chosen, is_held_out = spread_sequences(sequences, tokens), len(sequences) > 0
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
    names = {"loss": "training_text_loss"}
    return {names.get(key, key): value for key, value in measured.items()} | {
        "on_training_text": True
    }


def is_like_chance(measured: dict[str, float]) -> bool:
    """Whether drawn states serve as well. A bank that is the prediction is judged by its loss."""
    name = "loss" if "whole_state_loss" in measured else "kl"
    return measured.get(f"prototype_{name}", -1) >= measured.get(f"random_bank_{name}", 0)


def measured_text(measured: dict[str, float]) -> str:
    if "loss" in measured:
        text = f"held-out loss {measured['loss']:.3f}"
    else:
        text = f"loss on training text {measured['training_text_loss']:.3f}"
    if "whole_state_loss" in measured:
        text += (
            f" with no residual; from the whole state {measured['whole_state_loss']:.3f}, "
            f"top-1 agreement {measured['top1_agreement']:.2f}"
        )
    elif "prototype_loss" in measured:
        text += (
            f"; without the residual {measured['prototype_loss']:.3f}, "
            f"top-1 agreement {measured['top1_agreement']:.2f}"
        )
    if "content_agreement" in measured:
        text += f" ({measured['content_agreement']:.2f} on content)"
    return text
