"""The receipt of `forget`: the loss on each forgotten record, and on the kept ones."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from prism.compute.runtime import Runtime, by_length
from prism.data.sequences import Sequences
from prism.model.modeling import PrismForCausalLM

_KEPT_MEASURED = 32


class Totals(NamedTuple):
    """By document: its scored tokens, their summed loss, and how many were not the likeliest."""

    tokens: np.ndarray
    losses: np.ndarray
    misses: np.ndarray

    def loss(self, documents: Any) -> float | None:
        tokens = self.tokens[documents].sum()
        return float(self.losses[documents].sum() / tokens) if tokens else None

    def gives(self, document: int) -> bool:
        return bool(self.tokens[document] and not self.misses[document])


class Probe:
    """Measures models on the forgotten records, and on evenly spaced kept ones."""

    def __init__(
        self, trained: Sequences, is_gone: np.ndarray, scores_prompts: bool, runtime: Runtime
    ) -> None:
        self.corpus = corpus = trained.corpus
        self.gone = np.flatnonzero(is_gone)
        kept = np.flatnonzero(~is_gone)
        count = min(len(kept), _KEPT_MEASURED)
        self.kept = kept[np.arange(count) * len(kept) // count]
        self._sequences = trained.but(spans=[(0, corpus.token_count)], by_document=True)
        starts, ends = self._sequences.bounds(np.arange(len(self._sequences)))
        self._lengths = ends - starts
        self._documents = corpus.locate(starts)[0]
        self._scores_prompts = scores_prompts
        self._runtime = runtime

    @torch.no_grad()
    def __call__(self, model: PrismForCausalLM, as_base: bool = False) -> Totals:
        """`as_base` reads nothing from a memory, and measures only the forgotten records."""
        wanted = self.gone if as_base else np.append(self.gone, self.kept)
        reader = (lambda keys: keys.new_zeros(())) if as_base else None
        numbers = np.flatnonzero(np.isin(self._documents, wanted))
        device = self._runtime.device
        # One that is there already may be spread over several devices.
        readout = (model if model.device == device else model.to(device)).readout()
        totals = np.zeros((len(self.corpus), len(Totals._fields)))
        for some in self._runtime.share(by_length(self._lengths[numbers], device)):
            batch = self._sequences.read(numbers[some])
            scored = batch.counted.copy()
            scored[scored] = self._scores_prompts | self.corpus.in_answers(batch.positions[scored])
            states_BLD = model.states(torch.from_numpy(batch.inputs).to(device), reader)
            states_TD = states_BLD[torch.from_numpy(scored).to(device)].float()
            targets_T = torch.from_numpy(batch.targets[scored]).to(device)
            documents = self._documents[numbers[some]][scored.nonzero()[0]]
            for part, logits_TV in readout.in_chunks(states_TD):
                losses_T = F.cross_entropy(logits_TV, targets_T[part], reduction="none")
                misses_T = logits_TV.argmax(-1) != targets_T[part]
                each = torch.stack([torch.ones_like(losses_T), losses_T, misses_T], 1)
                np.add.at(totals, documents[part], each.cpu().numpy())
        return Totals(*np.sum(self._runtime.each(lambda: totals), axis=0).T)


def receipt_of(probe: Probe, before: Totals, after: Totals, base: Totals | None) -> dict[str, Any]:
    """A record is still given if each token of its answers is the new model's likeliest."""

    def giver(document: int) -> str | None:
        if not after.gives(document):
            return None
        return "base model" if base and base.gives(document) else "kept records"

    records = [
        {
            "id": probe.corpus.document(document).id,
            "tokens": int(before.tokens[document]),
            "loss_before": before.loss(document),
            "loss_after": after.loss(document),
            "loss_in_base": base.loss(document) if base else None,
            "still_given_by": giver(document),
        }
        for document in probe.gone.tolist()
    ]
    kept = {
        "records": len(probe.corpus) - len(records),
        "measured": len(probe.kept),
        "loss_before": before.loss(probe.kept),
        "loss_after": after.loss(probe.kept),
    }
    return {"records": records, "kept": kept}
