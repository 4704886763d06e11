"""Sampling with transformers' `generate`: its settings, its seeds, batches and a stream."""

import copy
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from queue import SimpleQueue

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, TopPLogitsWarper

from prism.data.chat import chat_of
from prism.data.tokenizer import Tokenizer
from prism.errors import PrismError, arg
from prism.model.modeling import PrismForCausalLM

# It bounds the KV cache. Seeded samples depend on it, and on the step between batches' seeds.
_SAMPLES_AT_ONCE = 32
_SEED_STEP = 2_654_435_761

# Given each sequence's new tokens, it says which sequences are finished.
Stop = Callable[[Tensor], Tensor]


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


def room_after(model: PrismForCausalLM, context: list[int]) -> int:
    """The last new token is only predicted, so it takes no place."""
    return model.config.max_position_embeddings - len(context) + 1


def check_room(model: PrismForCausalLM, context: list[int], asked: int | None) -> list[str]:
    """Refuses a prompt that is too long. Gives a note if fewer new tokens fit than were `asked`."""
    most = model.config.max_position_embeddings
    room = room_after(model, context)
    if room < 1:
        raise PrismError(
            f"the prompt has {len(context) - 1:,} tokens, and this model's context allows "
            f"{most - 1:,}. Shorten the text."
        )
    if asked is not None and asked > room:
        return [f"The context of {most} tokens leaves room for {room} new ones."]
    return []


def _chooser(sampling: Sampling, device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    """A logits processor that draws the token, and leaves it as the only choice.

    `generate` itself would draw from torch's global generator, which all threads share.
    """
    seed = sampling.seed
    generator = None if seed is None else torch.Generator(device).manual_seed(seed)

    def choose(tokens_BL: Tensor, logits_BV: Tensor) -> Tensor:
        logits_BV = logits_BV / sampling.temperature
        if sampling.top_p < 1:
            logits_BV = TopPLogitsWarper(sampling.top_p)(tokens_BL, logits_BV)
        chosen_B1 = logits_BV.softmax(-1).multinomial(1, generator=generator)
        return torch.zeros_like(logits_BV).scatter_(1, chosen_B1, 1.0)

    return choose


def draw(
    model: PrismForCausalLM,
    contexts: list[list[int]],
    sampling: Sampling,
    ends: Sequence[int] = (),
    stop: Stop | None = None,
) -> list[list[int]]:
    """One batch's new tokens, until each has met one of `ends` or the longest fills the context.

    A sequence that finishes early is filled up with the first of `ends`.
    """
    padded_BL = pad_sequence(list(map(torch.tensor, contexts)), True, -1, "left").to(model.device)
    start = padded_BL.shape[1]
    # A twin on the same weights. The model's own settings would fill in whatever we leave unset,
    # and it would compare its whole bank for changes at every token.
    twin = copy.copy(model)
    finished = model.finishing()
    twin.finishing = lambda: finished  # type: ignore[method-assign]
    twin.generation_config = GenerationConfig(
        max_new_tokens=min(sampling.max_new_tokens, room_after(model, max(contexts, key=len))),
        repetition_penalty=sampling.repetition_penalty,
        eos_token_id=list(ends) or None,
        pad_token_id=ends[0] if ends else None,
    )
    tokens_BL = twin.generate(
        # Padding stands as the row's own last token, so that it adds none to those penalised.
        torch.where(padded_BL < 0, padded_BL[:, -1:], padded_BL),
        attention_mask=(padded_BL >= 0).long(),
        logits_processor=[_chooser(sampling, model.device)] if sampling.temperature else [],
        stopping_criteria=[lambda all_BL, scores: stop(all_BL[:, start:])] if stop else [],
    )
    return tokens_BL[:, start:].tolist()


def continuations(
    model: PrismForCausalLM,
    tokenizer: Tokenizer,
    contexts: list[list[int]],
    sampling: Sampling,
    stop: Stop | None = None,
) -> list[list[int]]:
    """Each ends with its document, or where `stop` says. Each batch starts from its own seed."""
    ends = [*tokenizer.ends, *sampling.ends]
    # A context with little room left must not cut the others short.
    by_room = defaultdict(list)
    for number, context in enumerate(contexts):
        by_room[min(sampling.max_new_tokens, room_after(model, context))].append(number)
    found: list[list[int]] = [[] for _ in contexts]
    for numbers in by_room.values():
        for start in range(0, len(numbers), _SAMPLES_AT_ONCE):
            batch = numbers[start : start + _SAMPLES_AT_ONCE]
            seed = None if sampling.seed is None else sampling.seed + batch[0] * _SEED_STEP
            seeded = replace(sampling, seed=seed and seed % 2**63)
            rows = draw(model, [contexts[number] for number in batch], seeded, ends, stop)
            for number, row in zip(batch, rows, strict=True):
                found[number] = list(takewhile(lambda token: token not in ends, row))
    return found


def stream(
    model: PrismForCausalLM, tokenizer: Tokenizer, context: list[int], sampling: Sampling
) -> Iterator[int]:
    """One continuation's tokens. The model runs only while the reader waits for the next.

    `generate` cannot yield, so it has a thread of its own, which pauses after each token.
    """
    ends = [*tokenizer.ends, *sampling.ends]
    tokens: SimpleQueue[int | Exception] = SimpleQueue()
    must_stop: SimpleQueue[bool] = SimpleQueue()

    def hand_over(new_BL: Tensor) -> Tensor:
        tokens.put(int(new_BL[0, -1]))
        return torch.tensor([must_stop.get()], device=new_BL.device)

    def write() -> None:
        try:
            draw(model, [context], sampling, stop=hand_over)
            tokens.put(ends[0])
        except Exception as error:  # the reader raises it
            tokens.put(error)

    threading.Thread(target=write, daemon=True).start()
    try:
        while (token := tokens.get()) not in ends:
            if isinstance(token, Exception):
                raise token
            yield token
            must_stop.put(False)
    finally:
        must_stop.put(True)
