"""Loss and faithfulness on a corpus's held-out documents, as a run reports them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prism.data.sequences import Sequences
from prism.edits.editor import Editor
from prism.head.bank import Bank
from prism.model import PrismForCausalLM
from prism.runtime import Runtime, chunks
from prism.states import (
    StateFunction,
    States,
    pass_over,
    sequences_at_once,
    spread_sequences,
    states_at,
)
from training.schedule import drawn_positions

_POOL_PER_PROTOTYPE = 4
_KEYS = (
    "loss",
    *("prototype_loss", "prototype_kl", "top1_agreement"),
    *("baseline_loss", "baseline_kl", "baseline_top1_agreement"),
    *("random_bank_loss", "random_bank_kl", "random_bank_top1_agreement"),
)


@dataclass(frozen=True)
class Predictor:
    """A model's whole tensors, however it holds them. A dense one has no bank and no mean."""

    states: StateFunction
    output_VD: Tensor
    bank: Bank | None
    mean_D: Tensor | None
    batch_size: int
    runtime: Runtime

    @classmethod
    def of(cls, model: PrismForCausalLM, sequences: Sequences) -> "Predictor":
        bank, mean_D = (model.head.bank(), model.head.mean) if model.head else (None, None)
        batch_size, output_VD = (
            sequences_at_once(sequences, model.device),
            model.lm_head.weight.detach(),
        )
        return cls(model.states, output_VD, bank, mean_D, batch_size, Runtime(model.device))

    def banks(self, training: Sequences) -> tuple[Bank, Bank] | None:
        """The model's bank, and as many training states, drawn at random and routed alike."""
        if self.bank is None or self.mean_D is None:
            return None
        size = len(self.bank.prototypes_KD)
        pool = spread_sequences(training, _POOL_PER_PROTOTYPE * size)
        positions = np.resize(drawn_positions(training, pool, size, key=0), size)
        drawn_KD = states_at(self.states, training, positions, self.batch_size, self.runtime)
        random = Bank(
            drawn_KD - self.mean_D, self.mean_D, self.bank.active, metric_DD=self.bank.metric_DD
        )
        return self.bank, random


@torch.no_grad()
def measure_held_out(predictor: Predictor, training: Sequences, tokens: int) -> dict[str, float]:
    """Nothing, if no document is held out."""
    corpus = training.corpus
    sequences = Sequences(corpus, [corpus.heldout_span], training.context)
    if len(sequences) == 0:
        return {}
    runtime, chosen = predictor.runtime, spread_sequences(sequences, tokens)
    faithfulness = Faithfulness(predictor.output_VD, predictor.banks(training), runtime)
    for part in pass_over(predictor.states, sequences, chosen, predictor.batch_size, runtime):
        faithfulness.add(part)
    return faithfulness.summary()


def held_out_text(measured: dict[str, float]) -> str:
    text = f"held-out loss {measured['loss']:.3f}"
    if "prototype_loss" in measured:
        text += (
            f"; without the residual {measured['prototype_loss']:.3f}, "
            f"top-1 agreement {measured['top1_agreement']:.2f}"
        )
    return text


class Faithfulness:
    """`banks` is the model's and a random one, whose centre is the baseline; None if dense."""

    def __init__(
        self,
        output_VD: Tensor,
        banks: tuple[Bank, Bank] | None,
        runtime: Runtime,
        editor: Editor | None = None,
    ) -> None:
        self._output_VD, self._banks, self._runtime, self._editor = (
            output_VD,
            banks,
            runtime,
            editor,
        )
        self._keys = _KEYS if banks else _KEYS[:1]
        self._totals = torch.zeros(len(self._keys) + 1, dtype=torch.float64, device=runtime.device)

    @torch.no_grad()
    def add(self, part: States) -> Tensor:
        """Count these tokens, and return the full model's loss on each."""
        losses_T = part.states_TD.new_empty(len(part.targets_T))
        for chunk in chunks(len(losses_T), len(self._output_VD), losses_T.device, least=256):
            states_TD, targets_T = part.states_TD[chunk], part.targets_T[chunk]
            full_TV = self._predict(self._editor(states_TD) if self._editor else states_TD)
            losses_T[chunk] = -full_TV.gather(1, targets_T[:, None])[:, 0]
            sums = [losses_T[chunk].sum()]
            for reduced_TD in self._reduced(states_TD):
                sums += _compare(full_TV, self._predict(reduced_TD), targets_T)
            self._totals[:-1] += torch.stack(sums)
        self._totals[-1] += len(losses_T)
        return losses_T

    def summary(self) -> dict[str, Any]:
        """Means over all ranks' tokens. A model that is no better than its baseline has no gap."""
        *totals, tokens = self._runtime.sum(self._totals).tolist()
        means = {key: total / tokens for key, total in zip(self._keys, totals, strict=True)}
        if self._banks and (gap := means["baseline_loss"] - means["loss"]) > 0:
            means["gap_closed"] = (means["baseline_loss"] - means["prototype_loss"]) / gap
        return means | {"evaluated_tokens": int(tokens)}

    def _predict(self, states_TD: Tensor) -> Tensor:
        return (states_TD @ self._output_VD.T).log_softmax(-1)

    def _reduced(self, states_TD: Tensor) -> list[Tensor]:
        if self._banks is None:
            return []
        ours, random = (bank.reconstruct(bank.mixture(states_TD)) for bank in self._banks)
        if self._editor:
            ours = self._editor.without_residual(self._editor.weights(states_TD))
        return [ours, self._banks[1].centre_D[None], random]


def _compare(full_TV: Tensor, reduced_TV: Tensor, targets_T: Tensor) -> list[Tensor]:
    """The summed loss, KL from the full model, and agreements on the likeliest token."""
    agreements = (reduced_TV.argmax(-1) == full_TV.argmax(-1)).sum().float()
    reduced_TV = reduced_TV.expand_as(full_TV)
    loss = -reduced_TV.gather(1, targets_T[:, None]).sum()
    return [loss, (full_TV.exp() * (full_TV - reduced_TV)).sum(), agreements]
