"""Other ways to use the base and the tuned model. Each gives its scores at several settings.

Shape suffixes: Q questions, R records, T tokens, D width, V vocabulary.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from attribution import Attributor
from benchmarks.data import Record
from benchmarks.lora import Example
from prism.compute.runtime import plain_attention
from training import train


def _rept_features(model: Any, example: Example) -> Tensor:
    """At each block: the state that starts the answer, and the loss's gradient there."""
    tokens, scored = example.tokens.to(model.device), example.scored[1:].to(model.device)
    embedded = model.get_input_embeddings()(tokens[None, :-1]).detach().requires_grad_()
    with plain_attention:
        output = model.base_model(inputs_embeds=embedded, output_hidden_states=True)
        logits_TV = model.get_output_embeddings()(output.last_hidden_state[0, scored])
        states = output.hidden_states[1:]
        gradients = torch.autograd.grad(F.cross_entropy(logits_TV, tokens[1:][scored]), states)
    first = int(scored.nonzero()[0])
    parts = (torch.stack([one[0, first].detach() for one in some]) for some in (states, gradients))
    return torch.stack([F.normalize(part, dim=-1) for part in parts], 1).cpu()


def rept(model: Any, records: list[Example], asked: list[Example]) -> Iterator[np.ndarray]:
    """After RepT (arXiv 2510.02334), at every block in place of the one that it would choose."""
    model.requires_grad_(False)
    theirs, ours = (
        torch.stack([_rept_features(model, one) for one in x]) for x in (records, asked)
    )
    yield from torch.einsum("qlpd,rlpd->lqr", ours, theirs).numpy()


@torch.no_grad()
def for_value(model: Any, records: list[Example], asked: list[Example]) -> Iterator[np.ndarray]:
    """After For-Value: products of the output layer's gradients, over the tokens in the text."""
    seen = torch.cat([one.tokens[one.scored] for one in records + asked]).unique().to(model.device)

    def factors(example: Example) -> tuple[Tensor, Tensor]:
        tokens, scored = example.tokens.to(model.device), example.scored[1:].to(model.device)
        states_TD = model.base_model(tokens[None, :-1]).last_hidden_state[0, scored]
        probabilities_TV = model.get_output_embeddings()(states_TD).softmax(-1)[:, seen]
        return states_TD, (tokens[1:][scored, None] == seen).float() - probabilities_TV

    def gradients(examples: list[Example]) -> Tensor:
        return torch.stack(
            [(errors.T @ states).flatten() for states, errors in map(factors, examples)]
        )

    theirs, ours = gradients(records), gradients(asked)
    products_QR = ours @ theirs.T
    yield products_QR.cpu().numpy()
    yield (products_QR / theirs.norm(dim=1)).cpu().numpy()


def twin_ledger(
    name: str, records: list[Record], pairs: list[tuple[str, str]], folder: Path
) -> Iterator[np.ndarray]:
    """A memory that is trained on the same base and records, and asked in the model's place."""
    train(name, records, folder, memory=True)
    yield Attributor.open(folder).score_matrix(pairs, chat=True)
