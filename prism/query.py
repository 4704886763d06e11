"""A query: the text that is asked about, its tokens, and the states that predict them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from prism import limits
from prism.data.tokenizer import Tokenizer
from prism.errors import PrismError
from prism.generate import Sampling, steps
from prism.model import PrismForCausalLM
from prism.readout import Readout
from prism.states import by_length
from prism.terminal import quoted

COMPLETION_TOKENS = 8
RIVALS = 3


@dataclass(frozen=True, kw_only=True)
class Query:
    """`tokens` holds the separator, the prompt and, from `start` on, the completion.

    `places` are the indices in `tokens` that are scored. `states_TD` has the state that predicts
    each, once `with_states` has run. Edits leave states alone, and act in `readout`. `against` is
    the same prompt with another completion. `notes` says where the text may not be read as meant.
    """

    readout: Readout
    tokens: np.ndarray
    start: int
    places: np.ndarray
    prompt: str = ""
    completion: str = ""
    id: str | None = None
    against: "Query | None" = None
    notes: list[str] = field(default_factory=list)
    states_TD: Tensor = field(default_factory=lambda: torch.empty(0))

    @classmethod
    def of_tokens(cls, readout: Readout, context: list[int], targets: list[int]) -> "Query":
        start, tokens = len(context), np.array(context + targets)
        return cls(
            readout=readout, tokens=tokens, start=start, places=np.arange(start, len(tokens))
        )

    @property
    def targets(self) -> np.ndarray:
        return self.tokens[self.places]

    @property
    def targets_T(self) -> Tensor:
        return torch.from_numpy(self.targets).to(self.states_TD.device)

    @property
    def sides(self) -> list["Query"]:
        return [self, self.against] if self.against else [self]

    def only(self, columns: np.ndarray) -> "Query":
        """About some of its places."""
        has_states = len(self.states_TD) > 0
        states_TD = self.states_TD[torch.from_numpy(columns)] if has_states else self.states_TD
        return replace(self, places=self.places[columns], states_TD=states_TD)

    @cached_property
    def prediction(self) -> tuple[np.ndarray, ...]:
        """Each target's probability, its rivals (the likeliest other tokens), and theirs."""
        found = self.readout.rivals(self.states_TD, self.targets_T, RIVALS)
        return tuple(tensor.cpu().numpy() for tensor in found)


def encode_prompt(tokenizer: Tokenizer, prompt: str) -> tuple[list[int], list[str]]:
    """The tokens to continue from, and any notes."""
    limits.check_text("prompt", prompt)
    note = (
        "The prompt ends in a space. Tokens carry their own leading space, so this changes what "
        "the model predicts."
    )
    return [tokenizer.separator, *tokenizer.encode(prompt)], [note] * prompt.endswith(" ")


def encode_query(
    model: PrismForCausalLM, tokenizer: Tokenizer, prompt: str, completion: str
) -> Query:
    """The two are tokenized as one text, as they would have been in a document."""
    limits.check_text("prompt", prompt)
    limits.check_text("completion", completion)
    before, after = encode_pair(tokenizer, prompt, completion)
    if not 0 < len(after) <= limits.QUERY_TOKENS:
        raise PrismError(
            f"the completion has {len(after):,} tokens, and 1 to {limits.QUERY_TOKENS:,} can be "
            "scored. Give some words, or ask about it in parts."
        )
    notes = []
    if prompt[-1].isalnum() and completion[0].isalnum() and completion[0].isascii():
        notes.append(
            f"The completion has no leading space, so it is read as part of the word "
            f"{quoted(prompt.split()[-1] + completion.split()[0])}."
        )
    if (length := len(before) + len(after)) > (context := model.config.max_position_embeddings):
        notes.append(
            f"The query has {length:,} tokens and the model reads {context:,}, so it is scored in "
            f"windows. Each token is predicted from at least {context // 2:,} before it."
        )
    query = Query.of_tokens(model.readout(), [tokenizer.separator, *before], after)
    return replace(query, prompt=prompt, completion=completion, notes=notes)


def encode_pair(tokenizer: Tokenizer, prompt: str, completion: str) -> tuple[list[int], list[int]]:
    """The tokens of the joined text, in two parts. One that spans the join is the completion's."""
    tokens = tokenizer.encode(prompt + completion)
    spans = tokenizer.spans(prompt + completion, tokens)
    assert spans is not None
    split = int((spans[:, 1] <= len(prompt)).sum())
    return tokens[:split], tokens[split:]


def complete(
    model: PrismForCausalLM, tokenizer: Tokenizer, prompt: str, sampling: Sampling
) -> tuple[Query, Tensor]:
    """A query about the model's own completion, with its states; and the logits that it came from.

    If the model ends the document at once, that ending is the completion.
    """
    context, notes = encode_prompt(tokenizer, prompt)
    read, most = context, model.config.max_position_embeddings
    if len(context) > most:
        read = context[-max(most // 2, most + 1 - sampling.max_new_tokens) :]
        notes.append(
            f"The prompt has {len(context) - 1:,} tokens. Only its last {len(read):,} are read."
        )
    coming = steps(model, [read], sampling)
    drawn = [next(coming)]
    if int(drawn[0].tokens_B) not in tokenizer.ends:
        drawn += takewhile(lambda step: int(step.tokens_B) not in tokenizer.ends, coming)
    targets = [int(step.tokens_B) for step in drawn]
    query = replace(
        Query.of_tokens(model.readout(), context, targets),
        prompt=prompt,
        completion=tokenizer.continuation(read, targets),
        notes=notes,
        states_TD=torch.cat([step.states_BD for step in drawn]),
    )
    return query, torch.cat([step.logits_BV for step in drawn])


@torch.no_grad()
def with_states(model: PrismForCausalLM, queries: Iterable[Query]) -> list[Query]:
    """The queries share the model's passes. One that has its states keeps them."""
    queries, context = list(queries), model.config.max_position_embeddings
    sides = [side for query in queries for side in query.sides if not len(side.states_TD)]
    windows = [(side, *window) for side in sides for window in _windows(side.places, context)]
    read = [torch.from_numpy(side.tokens[first : places[-1]]) for side, first, places in windows]
    found: dict[int, dict[int, Tensor]] = defaultdict(dict)
    for batch in by_length(np.array(list(map(len, read))), model.device):
        states_BLD = model.states(pad_sequence([read[n] for n in batch], True).to(model.device))
        for (side, first, places), row in zip((windows[n] for n in batch), states_BLD, strict=True):
            found[id(side)][first] = row[torch.from_numpy(places - first - 1)].float()

    def filled(query: Query) -> Query:
        parts = [part for _, part in sorted(found[id(query)].items())] or [query.states_TD]
        against = query.against and filled(query.against)
        return replace(query, states_TD=torch.cat(parts), against=against)

    return list(map(filled, queries))


def _windows(places: np.ndarray, context: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each window's first token and its places. After the first, they move by half a context."""
    stride = max(1, context // 2)
    firsts = stride * -(-(places - context).clip(min=0) // stride)
    for first in np.unique(firsts).tolist():
        yield first, places[firsts == first]
