"""What a prediction rests on in its prompt: delete a part, read the rest again, and see what falls.

Deleting is exact for each part alone, and one pass serves every token and prototype at once.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from prism.data.chat import chat_of
from prism.data.tokenizer import Tokenizer
from prism.edits.editor import Editor
from prism.inference.explain import Explanation, PromptPart, TokenExplanation
from prism.inference.query import Prompt, Query, without_answer
from prism.inference.reading import states_of
from prism.model.modeling import PrismForCausalLM
from prism.terminal import progress

# Each costs a pass of the model. A longer prompt is deleted in spans of several tokens.
MOST_PARTS = 64
_PARTS_KEPT = 5
_PASSES_TOGETHER = 8


def after_deleting(
    model: PrismForCausalLM, query: Query, deletions: list[np.ndarray]
) -> Iterator[tuple[Tensor, np.ndarray]]:
    """For each deletion of some places in the prompt: the states, and the log-probabilities."""

    def without(places: np.ndarray) -> Query:
        context = np.delete(query.tokens[: query.start], places)
        return Query.of_tokens(query.readout, context.tolist(), query.targets.tolist())

    with progress("Deleting parts of the prompt", len(deletions)) as report:
        for first in range(0, len(deletions), _PASSES_TOGETHER):
            some = deletions[first : first + _PASSES_TOGETHER]
            for states_TD in states_of(model, list(map(without, some))):
                targets_T = torch.from_numpy(query.targets).to(states_TD.device)
                yield states_TD, query.readout.log_probabilities(states_TD, targets_T).cpu().numpy()
            report(first + len(some), f"{first + len(some):,} parts")


def own_places(tokenizer: Tokenizer, prompt: Prompt, start: int) -> np.ndarray:
    """Those before `start` that the user wrote: not the separator, nor a chat's template."""
    if isinstance(prompt, str):
        return np.arange(1, start)
    places = chat_of(tokenizer).said(without_answer(prompt))
    return places[(places > 0) & (places < start)]


def spans_of(places: np.ndarray) -> list[np.ndarray]:
    """The parts that are deleted in turn."""
    return np.array_split(places, min(len(places), MOST_PARTS)) if len(places) else []


@torch.no_grad()
def with_prompt_parts(
    model: PrismForCausalLM,
    tokenizer: Tokenizer,
    prompt: Prompt,
    query: Query,
    explanation: Explanation,
) -> Explanation:
    places = own_places(tokenizer, prompt, query.start)
    if not len(places):
        return replace(explanation, notes=[*explanation.notes, "The prompt has no text to delete."])
    spans = spans_of(places)
    texts = [_text(tokenizer, query.tokens[some]) for some in spans]
    # One at a time, a word that the prompt has twice would seem not to matter.
    words = np.array([_word(tokenizer.label(token)) for token in query.tokens[places].tolist()])
    written = sorted(
        {_word(token.token) for token in explanation.tokens} & {*words.tolist()} - {""}
    )
    copies = {word: places[words == word] for word in written}
    editor = query.readout.editor or Editor(model.frozen_bank(), ())
    ids = [[part.id for part in token.prototypes] for token in explanation.tokens]
    logs, weights = [], []
    for states_TD, logs_T in after_deleting(model, query, [places[:0], *spans, *copies.values()]):
        weights_TK = editor.weights(states_TD).after_TK.cpu().numpy()
        weights.append([row[some] for row, some in zip(weights_TK, ids, strict=True)])
        logs.append(logs_T)

    def largest(values_N: np.ndarray) -> list[PromptPart]:
        falls = values_N[0] - values_N[1 : 1 + len(spans)]
        return [
            PromptPart(
                text=texts[n],
                start=int(spans[n][0]),
                end=int(spans[n][-1]) + 1,
                fall=float(falls[n]),
            )
            for n in np.argsort(-falls, kind="stable")[:_PARTS_KEPT]
            if falls[n] > 0
        ]

    def filled(column: int, token: TokenExplanation) -> TokenExplanation:
        logs_N = np.array([one[column] for one in logs])
        weights_kN = np.stack([one[column] for one in weights], 1)
        uncopied = dict(zip(copies, np.exp(logs_N[1 + len(spans) :]).tolist(), strict=True))
        pairs = zip(token.prototypes, weights_kN, strict=True)
        return replace(
            token,
            rests_on=largest(logs_N),
            uncopied_probability=uncopied.get(_word(token.token)),
            prototypes=[replace(part, rests_on=largest(weights_N)) for part, weights_N in pairs],
        )

    return replace(explanation, tokens=[filled(*pair) for pair in enumerate(explanation.tokens)])


def _word(label: str) -> str:
    return label.strip().casefold()


def _text(tokenizer: Tokenizer, tokens: np.ndarray) -> str:
    text = b"".join(tokenizer.token_bytes[token] for token in tokens.tolist())
    return text.decode(errors="backslashreplace")
