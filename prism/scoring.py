"""The log-likelihood of continuations. A prompt that several share is read once."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache

from prism.data.tokenizer import Tokenizer
from prism.errors import PrismError
from prism.lm import LanguageModel
from prism.model import PrismForCausalLM
from prism.runtime import Runtime
from prism.tasks import Task
from prism.tasks import requests as task_requests
from prism.terminal import progress


@dataclass(frozen=True)
class Request:
    """`is_cut` says that the start of the prompt was dropped, to fit the model's context."""

    prompt: tuple[int, ...]
    continuation: tuple[int, ...]
    is_cut: bool


def encode_request(tokenizer: Tokenizer, prompt: str, continuation: str, context: int) -> Request:
    """Tokenized, and cut from the left, as lm-eval does it, so that accuracies can be compared."""
    before = tokenizer.encode(prompt.rstrip())
    after = tokenizer.encode(prompt + continuation)[len(before) :]
    if not 0 < len(after) <= context:
        raise PrismError(f"a choice has {len(after):,} tokens, and 1 to {context:,} can be scored")
    before = [*tokenizer.start, *before] or [tokenizer.separator]
    room = context + 1 - len(after)
    return Request(tuple(before[-room:]), tuple(after), len(before) > room)


def encode_task(lm: LanguageModel, task: Task, template: str | None) -> list[list[Request]]:
    encoded = []
    for item, pairs in zip(task.items, task_requests(task, template), strict=True):
        try:
            encoded.append(
                [encode_request(lm.corpus_tokenizer, *pair, lm.context) for pair in pairs]
            )
        except PrismError as error:
            raise PrismError(f"{item.place}: {error}. Shorten it, or leave the item out.") from None
    return encoded


def continuation_states(
    model: PrismForCausalLM, requests: list[Request], runtime: Runtime
) -> Iterator[tuple[list[int], Tensor, Tensor]]:
    """This rank's batches: the requests' numbers, and their continuations' states and tokens."""
    batches, done = runtime.share(list(_batches(requests, runtime.batch_tokens))), 0
    with runtime.tf32(), progress("Scoring", sum(map(len, batches))) as report:
        for numbers in batches:
            batch = [requests[number] for number in numbers]
            targets = [token for request in batch for token in request.continuation]
            with torch.no_grad(), runtime.autocast():
                states_TD = _states(model, batch).float()
            yield numbers, states_TD, torch.tensor(targets, device=model.device)
            done += len(numbers)
            report(done, f"{done:,} choices")


def log_likelihoods(
    model: PrismForCausalLM, requests: list[Request], runtime: Runtime
) -> np.ndarray:
    def my_scores() -> np.ndarray:
        scores, readout = np.zeros(len(requests)), model.readout()
        for numbers, states_TD, targets_T in continuation_states(model, requests, runtime):
            per_token = readout.log_probabilities(states_TD, targets_T)
            parts = per_token.double().split([len(requests[n].continuation) for n in numbers])
            scores[numbers] = torch.stack([part.sum() for part in parts]).tolist()
        return scores

    return np.sum(runtime.each(my_scores), axis=0)


def choice_lengths(task: Task, encoded: list[list[Request]]) -> list[list[int]]:
    """What normalised scoring divides by: characters, as in lm-eval."""
    # Where the choice fills a blank, the scored text is the same for all, and so is its length.
    differ = any(len({request.continuation for request in item}) > 1 for item in encoded)
    return [[len(choice) if differ else 1 for choice in item.choices] for item in task.items]


def _batches(requests: list[Request], most_tokens: int) -> Iterator[list[int]]:
    """Prompts of one length go together, so that none needs padding or a mask."""
    by_length = defaultdict(list)
    longest: dict[tuple[int, ...], int] = defaultdict(int)
    for number, request in enumerate(requests):
        by_length[len(request.prompt)].append(number)
        longest[request.prompt] = max(longest[request.prompt], len(request.continuation))

    def order(number: int) -> tuple[int, tuple[int, ...], int]:
        request = requests[number]
        return longest[request.prompt], request.prompt, len(request.continuation)

    for length, numbers in by_length.items():
        batch: list[int] = []
        widest = 0
        for number in sorted(numbers, key=order):
            width = length + len(requests[number].continuation)
            if batch and (len(batch) + 1) * max(widest, width) > most_tokens:
                yield batch
                batch, widest = [], 0
            batch.append(number)
            widest = max(widest, width)
        yield batch


def _states(model: PrismForCausalLM, batch: list[Request]) -> Tensor:
    """The state before each token of each continuation, in order."""
    device = model.device
    row_of = {prompt: row for row, prompt in enumerate(dict.fromkeys(r.prompt for r in batch))}
    rows = torch.tensor([row_of[request.prompt] for request in batch], device=device)
    prompts = torch.tensor(list(row_of), device=device)
    first = model.backbone(input_ids=prompts, use_cache=True)
    states = first.last_hidden_state[rows, -1:]
    rest = pad_sequence([torch.tensor(r.continuation) for r in batch], batch_first=True)
    if rest.shape[1] > 1:
        rest = rest[:, :-1].to(device)
        caches = {name: value for name, value in first.items() if isinstance(value, Cache)}
        if caches:
            for cache in caches.values():
                cache.reorder_cache(rows)
            later = model.backbone(input_ids=rest, use_cache=True, **caches).last_hidden_state
        else:
            later = model.states(torch.cat([prompts[rows], rest], 1))[:, prompts.shape[1] :]
        states = torch.cat([states, later], 1)
    return torch.cat([row[: len(r.continuation)] for row, r in zip(states, batch, strict=True)])
