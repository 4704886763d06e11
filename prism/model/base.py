"""A run's base model, the one before fine-tuning, and the log-probabilities that give a gain."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from prism.compute.runtime import Runtime
from prism.compute.states import in_order, pass_over_tokens
from prism.data.chat import chat_of
from prism.data.sequences import Sequences
from prism.errors import PrismError
from prism.model.folder import devices_for, load_model, place
from prism.model.modeling import PrismForCausalLM
from prism.run import Run


def load_base(run: Run, device: torch.device) -> PrismForCausalLM | None:
    if (stored := run.record().get("base")) is None:
        return None
    base = load_model(run.base_path) if run.base_path.is_dir() else None
    if base is None or base.fingerprint() != stored["fingerprint"]:
        raise PrismError(
            f"{run.base_path} is gone, or is not this run's base model. Restore it from a copy, or "
            "convert the model again."
        )
    return place(base, devices_for(base, device))


class Text(NamedTuple):
    """One sequence as the model read it. All but `tokens` are of the tokens after the first.

    The `rejected` answer of a preference pair is not in the corpus. All its positions are that of
    the chosen one.
    """

    tokens: np.ndarray
    positions: np.ndarray
    in_answers: np.ndarray
    is_rejected: bool = False


def texts_of(sequences: Sequences, numbers: np.ndarray) -> Iterator[Text]:
    """A pair's rejected side comes after its first sequence."""
    corpus = sequences.corpus
    batch = sequences.read(numbers)
    for row, counted in enumerate(batch.counted):
        positions = batch.positions[row, counted]
        tokens = np.append(batch.inputs[row, 0], batch.targets[row, counted])
        yield Text(tokens, positions, corpus.in_answers(positions))
        [document] = corpus.locate(positions[:1])[0]
        if not corpus.conversations or positions[0] != corpus.predicted[0][document]:
            continue
        if rejected := (corpus.document(document).conversation or {}).get("rejected"):
            rendered = chat_of(corpus.tokenizer).render(rejected)
            own = slice(sequences.context + 1)
            in_answers = rendered.answers[own][1:] > 0
            at = np.full(len(in_answers), corpus.predicted[2][document])
            yield Text(rendered.tokens[own].astype(np.int64), at, in_answers, is_rejected=True)


def log_probabilities(
    model: PrismForCausalLM,
    texts: Sequence[Text],
    is_scored: np.ndarray,
    runtime: Runtime,
    states_TD: Tensor | None = None,
) -> np.ndarray:
    """Of all the texts' tokens, end to end; 0 where not scored. By default it makes the states."""
    if states_TD is None:
        tokens = [text.tokens for text in texts]
        states_TD = in_order(pass_over_tokens(model.states, tokens, runtime)).states_TD
    targets = np.concatenate([text.tokens[1:] for text in texts])[is_scored]
    rows_T = torch.from_numpy(np.flatnonzero(is_scored)).to(states_TD.device)
    targets_T = torch.from_numpy(targets).to(states_TD.device)
    logs = np.zeros(len(is_scored), np.float32)
    logs[is_scored] = model.readout().log_probabilities(states_TD[rows_T], targets_T).cpu().numpy()
    return logs
