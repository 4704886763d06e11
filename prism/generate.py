"""Drawing tokens one at a time, with what each was drawn from.

transformers' `generate` works on the model too. This loop has none of its options, and so costs
less at each token, and it hands over the states that an explanation needs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from prism.errors import PrismError, arg
from prism.model import PrismForCausalLM


@dataclass(frozen=True)
class Draw:
    """One token for each row. The states are as before any edit, and the logits as after."""

    tokens_B: Tensor
    states_BD: Tensor
    logits_BV: Tensor


def check_sampling(new_tokens: int | None, temperature: float, seed: int | None) -> None:
    if new_tokens is not None and new_tokens < 1:
        raise PrismError(f"{arg('max_new_tokens')} is {new_tokens}. Give 1 or more.")
    if not (temperature == 0 or 1e-3 <= temperature <= 1e3):
        raise PrismError(f"{arg('temperature')} is {temperature}. Give 0, or from 0.001 to 1000.")
    if seed is not None and not 0 <= seed < 2**63:
        raise PrismError(f"{arg('seed')} is {seed}. Give a number from 0 to 2^63 - 1.")


@torch.no_grad()
def draws(
    model: PrismForCausalLM,
    contexts: list[list[int]],
    length: int,
    temperature: float,
    seed: int | None,
) -> Iterator[Draw]:
    """For contexts that are equally long. A seed has its own generator, so is safe in threads."""
    generator = None if seed is None else torch.Generator(model.device).manual_seed(seed)
    unread_BL, editor = torch.tensor(contexts, device=model.device), model.editor()
    caches: dict[str, Any] = {}
    for _ in range(length):
        output = model.backbone(input_ids=unread_BL, use_cache=True, **caches)
        # By keyword, under the name that this transformers gives it.
        caches = {name: value for name, value in output.items() if isinstance(value, Cache)}
        states_BD = output.last_hidden_state[:, -1]
        logits_BV = model.lm_head(editor(states_BD) if editor else states_BD).float()
        if temperature:
            shares_BV = (logits_BV / temperature).softmax(-1)
            tokens_B1 = shares_BV.multinomial(1, generator=generator)
        else:
            tokens_B1 = logits_BV.argmax(-1, keepdim=True)
        yield Draw(tokens_B1[:, 0], states_BD.float(), logits_BV)
        unread_BL = tokens_B1 if caches else torch.cat([unread_BL, tokens_B1], 1)
