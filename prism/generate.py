"""Sampling tokens one at a time, with the state that each came from.

Top-p and stop strings are transformers' own. The loop is ours: it is faster than `generate` on a
small model (docs/results.md), hands over the states that an explanation needs, and gives each seed
its own generator, so that threads do not disturb each other.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, RepetitionPenaltyLogitsProcessor, StoppingCriteria, TopPLogitsWarper

from prism.data.chat import chat_of
from prism.data.tokenizer import Tokenizer
from prism.errors import PrismError, arg
from prism.model import PrismForCausalLM, unpadded_positions

_SAMPLES_AT_ONCE = 32
_SEED_STEP = 2_654_435_761


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """At temperature 0, always the likeliest token. `ends` end a text, as its separator does."""

    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    ends: tuple[int, ...] = ()
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        for name, is_valid, remedy in (
            ("max_new_tokens", self.max_new_tokens >= 1, "1 or more"),
            (
                "temperature",
                self.temperature == 0 or 1e-3 <= self.temperature <= 1e3,
                "0, or from 0.001 to 1000",
            ),
            ("top_p", 0 < self.top_p <= 1, "a share above 0, up to 1"),
            ("seed", self.seed is None or 0 <= self.seed < 2**63, "a number from 0 to 2^63 - 1"),
        ):
            if not is_valid:
                raise PrismError(f"{arg(name)} is {getattr(self, name)}. Give {remedy}.")

    def for_chat(self, model: PrismForCausalLM, tokenizer: Tokenizer) -> "Sampling":
        """With those of the model's own settings that decide its likeliest answer."""
        own = model.generation_config
        ends = own.eos_token_id if isinstance(own.eos_token_id, list) else [own.eos_token_id]
        known = tuple(end for end in (*ends, *chat_of(tokenizer).turn_ends) if end is not None)
        return replace(self, ends=known, repetition_penalty=float(own.repetition_penalty or 1))

    def is_end(self, token: int, tokenizer: Tokenizer) -> bool:
        return token in tokenizer.ends or token in self.ends


@dataclass(frozen=True)
class Step:
    """One token for each sequence. The states are as before any edit, and the logits as after."""

    tokens_B: Tensor
    states_BD: Tensor
    logits_BV: Tensor


def room_after(model: PrismForCausalLM, context: list[int]) -> int:
    """The last new token is only predicted, so it takes no place."""
    return model.config.max_position_embeddings - len(context) + 1


def room_notes(model: PrismForCausalLM, context: list[int], asked: int | None) -> list[str]:
    most, room = model.config.max_position_embeddings, room_after(model, context)
    note = f"The context of {most} tokens leaves room for {room} new ones."
    return [note] * (asked is not None and asked > room)


def check_room(model: PrismForCausalLM, context: list[int]) -> None:
    if room_after(model, context) < 1:
        raise PrismError(
            f"the prompt has {len(context) - 1:,} tokens, and this model's context allows "
            f"{model.config.max_position_embeddings - 1:,}. Shorten the text."
        )


@torch.no_grad()
def steps(model: PrismForCausalLM, contexts: list[list[int]], sampling: Sampling) -> Iterator[Step]:
    """Up to `max_new_tokens`, or until the longest context has filled the model's."""
    device, seed, finished = model.device, sampling.seed, model.finishing()
    generator = None if seed is None else torch.Generator(device).manual_seed(seed)
    padded_BL = pad_sequence(list(map(torch.tensor, contexts)), True, -1, "left")
    mask_BL = (padded_BL >= 0).to(device) if padded_BL.min() < 0 else None
    unread_BL = padded_BL.clamp(min=0).to(device)
    nucleus = TopPLogitsWarper(sampling.top_p) if sampling.top_p < 1 else None
    penalty = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)
    # Padding stands as the row's own last token, so that it adds none to those that are penalised.
    seen_BL = torch.where(padded_BL < 0, padded_BL[:, -1:], padded_BL).to(device)
    caches: dict[str, Any] = {}
    for _ in range(min(sampling.max_new_tokens, room_after(model, max(contexts, key=len)))):
        padding = {}
        if mask_BL is not None:
            positions_BL = unpadded_positions(mask_BL)[:, -unread_BL.shape[1] :]
            padding = {"attention_mask": mask_BL, "position_ids": positions_BL}
            mask_BL = torch.cat([mask_BL, mask_BL[:, -1:]], 1)
        output = model.backbone(input_ids=unread_BL, use_cache=True, **padding, **caches)
        # By keyword, under the name that this transformers gives it.
        caches = {name: value for name, value in output.items() if isinstance(value, Cache)}
        states_BD = output.last_hidden_state[:, -1]
        logits_BV = finished(states_BD).float()
        scores_BV = logits_BV if penalty.penalty == 1 else penalty(seen_BL, logits_BV)
        if sampling.temperature:
            scores_BV = scores_BV / sampling.temperature
            scores_BV = nucleus(unread_BL, scores_BV) if nucleus else scores_BV
            tokens_B1 = scores_BV.softmax(-1).multinomial(1, generator=generator)
        else:
            tokens_B1 = scores_BV.argmax(-1, keepdim=True)
        seen_BL = seen_BL if penalty.penalty == 1 else torch.cat([seen_BL, tokens_B1], 1)
        yield Step(tokens_B1[:, 0], states_BD.float(), logits_BV)
        unread_BL = tokens_B1 if caches else torch.cat([unread_BL, tokens_B1], 1)


def stream(
    model: PrismForCausalLM, tokenizer: Tokenizer, context: list[int], sampling: Sampling
) -> Iterator[int]:
    """One continuation's tokens, as they are drawn."""
    tokens = (int(step.tokens_B) for step in steps(model, [context], sampling))
    return takewhile(lambda token: not sampling.is_end(token, tokenizer), tokens)


def continuations(
    model: PrismForCausalLM,
    tokenizer: Tokenizer,
    contexts: list[list[int]],
    sampling: Sampling,
    stop: StoppingCriteria | None = None,
) -> list[list[int]]:
    """Each ends with its document, or where `stop` says. Each batch starts from its own seed."""
    # A context with little room left must not cut the others short.
    by_room = defaultdict(list)
    for number, context in enumerate(contexts):
        by_room[min(sampling.max_new_tokens, room_after(model, context))].append(number)
    found: list[list[int]] = [[] for _ in contexts]
    for numbers in by_room.values():
        for start in range(0, len(numbers), _SAMPLES_AT_ONCE):
            batch, own = numbers[start : start + _SAMPLES_AT_ONCE], sampling
            if sampling.seed is not None:
                own = replace(sampling, seed=(sampling.seed + batch[0] * _SEED_STEP) % 2**63)
            going = set(batch)
            for step in steps(model, [contexts[number] for number in batch], own):
                for number, token in zip(batch, step.tokens_B.tolist(), strict=True):
                    if sampling.is_end(token, tokenizer):
                        going.discard(number)
                    elif number in going:
                        found[number].append(token)
                        if stop and stop(torch.tensor([found[number]]), None):
                            going.discard(number)
                if not going:
                    break
    return found
