"""What a prediction rests on in its prompt: delete a part, read the rest again, and see what falls.

Deleting is exact for each part alone, and one pass serves every token and prototype at once.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from prism.data.chat import chat_of
from prism.data.tokenizer import Tokenizer
from prism.edits.editor import Editor
from prism.explain import Explanation, PromptPart, TokenExplanation
from prism.model import PrismForCausalLM
from prism.query import Prompt, Query, with_states, without_answer
from prism.terminal import progress

# Each costs a pass of the model. A longer prompt is deleted in spans of several tokens.
MOST_PARTS = 64
_PARTS_KEPT = 5
_PASSES_TOGETHER = 8


@dataclass(frozen=True)
class Outcomes:
    """For each of N deletions and T tokens: its log-probability, and its k prototypes' weights."""

    logs_NT: np.ndarray
    weights_NTk: np.ndarray


@torch.no_grad()
def after_deleting(
    model: PrismForCausalLM, query: Query, deletions: list[np.ndarray], ids_Tk: Tensor
) -> Outcomes:
    """Each deletion is some places in the prompt. Any edits are in force."""
    editor, logs, weights = query.readout.editor or Editor(model.frozen_bank(), ()), [], []

    def without(places: np.ndarray) -> Query:
        before = np.delete(query.tokens[: query.start], places)
        return Query.of_tokens(query.readout, before.tolist(), query.targets.tolist())

    with progress("Deleting parts of the prompt", len(deletions)) as report:
        for first in range(0, len(deletions), _PASSES_TOGETHER):
            for one in with_states(model, map(without, deletions[first:][:_PASSES_TOGETHER])):
                logs.append(one.readout.log_probabilities(one.states_TD, one.targets_T))
                weights.append(editor.weights(one.states_TD).after_TK.gather(1, ids_Tk))
            report(len(logs), f"{len(logs):,} parts")
    return Outcomes(torch.stack(logs).cpu().numpy(), torch.stack(weights).cpu().numpy())


def own_places(tokenizer: Tokenizer, prompt: Prompt, query: Query) -> np.ndarray:
    """Those that the user wrote. The separator and a chat's template are never deleted."""
    if isinstance(prompt, str):
        return np.arange(1, query.start)
    places = chat_of(tokenizer).said(without_answer(prompt))
    return places[(places > 0) & (places < query.start)]


def spans_of(places: np.ndarray) -> list[np.ndarray]:
    """The parts that are deleted in turn."""
    return np.array_split(places, min(len(places), MOST_PARTS)) if len(places) else []


def with_prompt_parts(
    model: PrismForCausalLM,
    tokenizer: Tokenizer,
    prompt: Prompt,
    query: Query,
    explanation: Explanation,
) -> Explanation:
    places = own_places(tokenizer, prompt, query)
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
    ids = [
        torch.tensor([one.id for one in t.prototypes], dtype=torch.long) for t in explanation.tokens
    ]
    ids_Tk = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True).to(query.states_TD.device)
    found = after_deleting(model, query, [places[:0], *spans, *copies.values()], ids_Tk)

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
        logs_N, weights_kN = found.logs_NT[:, column], found.weights_NTk[:, column].T
        uncopied = dict(zip(copies, np.exp(logs_N[1 + len(spans) :]).tolist(), strict=True))
        pairs = zip(token.prototypes, weights_kN, strict=False)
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
