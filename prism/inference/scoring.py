"""The log-likelihood of continuations. A prompt that several share is read once."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache

from prism.compute.runtime import Runtime, batch_tokens
from prism.data.tasks import Task
from prism.data.tasks import requests as task_requests
from prism.data.tokenizer import Tokenizer
from prism.errors import PrismError
from prism.inference.lm import LanguageModel
from prism.inference.query import Query, encode_pair
from prism.inference.reading import states_of
from prism.model.modeling import PrismForCausalLM
from prism.terminal import progress


@dataclass(frozen=True)
class Request:
    """`is_cut` says that the start of the prompt was dropped, to fit the model's context."""

    prompt: tuple[int, ...]
    continuation: tuple[int, ...]
    is_cut: bool


def encode_choices(
    tokenizer: Tokenizer, pairs: list[tuple[str, str]], context: int
) -> list[Request]:
    """One item's prompts and continuations, cut from the left as lm-eval cuts them.

    A token may span the join, and is then the continuation's. The other choices with that prompt
    are scored from the same place, or they would be spared the part of the prompt that it holds.
    """
    encoded = []
    shared: dict[str, int] = {}
    for prompt, continuation in pairs:
        stripped = prompt.rstrip()
        before, after = encode_pair(tokenizer, stripped, prompt[len(stripped) :] + continuation)
        if not after:
            raise PrismError("the tokenizer finds no token in a choice")
        encoded.append((prompt, before + after))
        shared[prompt] = min(len(before), shared.get(prompt, len(before)))
    requests = []
    for prompt, tokens in encoded:
        before = [*tokenizer.start, *tokens[: shared[prompt]]] or [tokenizer.separator]
        after = tokens[shared[prompt] :]
        # A continuation that alone fills the context is scored in windows.
        room = context + 1 - len(after) if len(after) <= context else max(1, context // 2)
        requests.append(Request(tuple(before[-room:]), tuple(after), len(before) > room))
    return requests


def encode_task(lm: LanguageModel, task: Task, template: str | None) -> list[list[Request]]:
    encoded = []
    for item, pairs in zip(task.items, task_requests(task, template), strict=True):
        try:
            encoded.append(encode_choices(lm.corpus_tokenizer, pairs, lm.context))
        except PrismError as error:
            raise PrismError(f"{item.place}: {error}. Mend it, or leave the item out.") from None
    return encoded


def continuation_states(
    model: PrismForCausalLM, requests: list[Request], runtime: Runtime
) -> Iterator[tuple[list[int], Tensor, Tensor]]:
    """This rank's batches: the requests' numbers, and their continuations' states and tokens."""
    batches = runtime.share(list(_batches(requests, batch_tokens(runtime.device))))
    done = 0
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
        scores = np.zeros(len(requests))
        readout = model.readout()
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
    context = model.config.max_position_embeddings
    if any(len(one.prompt) + len(one.continuation) > context + 1 for one in batch):
        readout = model.readout()
        queries = [Query.of_tokens(readout, list(r.prompt), list(r.continuation)) for r in batch]
        return torch.cat(states_of(model, queries))
    row_of = {prompt: row for row, prompt in enumerate(dict.fromkeys(r.prompt for r in batch))}
    rows = torch.tensor([row_of[request.prompt] for request in batch], device=device)
    prompts = torch.tensor(list(row_of), device=device)
    first = model.run_backbone(input_ids=prompts, use_cache=True)
    states = first.last_hidden_state[rows, -1:]
    rest = pad_sequence([torch.tensor(r.continuation) for r in batch], batch_first=True)
    if rest.shape[1] > 1:
        rest = rest[:, :-1].to(device)
        caches = {name: value for name, value in first.items() if isinstance(value, Cache)}
        if caches:
            for cache in caches.values():
                cache.reorder_cache(rows)
            later = model.run_backbone(input_ids=rest, use_cache=True, **caches).last_hidden_state
        else:
            later = model.states(torch.cat([prompts[rows], rest], 1))[:, prompts.shape[1] :]
        states = torch.cat([states, later], 1)
    return torch.cat([row[: len(r.continuation)] for row, r in zip(states, batch, strict=True)])
