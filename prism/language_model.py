"""A trained model with its tokenizer: generate text, and explain it."""

import os
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from prism import limits
from prism.bank import Bank
from prism.errors import PrismError, first_line
from prism.explanation import Explanation, explain
from prism.model import PrismForCausalLM
from prism.model_folder import load_model
from prism.query import Query, encode_query
from prism.ranks import default_device
from prism.run import Run
from prism.terminal import log
from prism.tokenizer import Tokenizer

_DEFAULT_NEW_TOKENS = 40
_DEFAULT_COMPLETION_TOKENS = 8
_SAMPLES_AT_ONCE = 32


def load(path: str | os.PathLike[str], *, device: str | None = None) -> "LanguageModel":
    """Open a run, or a `model/` folder on its own. By default it goes on a GPU if there is one."""
    folder = Path(path)
    if not (folder / "config.json").is_file():
        run = Run(folder)
        run.finished_manifest()
        folder = run.model_path
    try:
        place = torch.empty(0, device=device or default_device()).device
    except (RuntimeError, AssertionError) as error:
        raise PrismError(f'cannot use device "{device}" ({first_line(error)}). Try cpu.') from None
    return LanguageModel(load_model(folder).to(place), folder)


class LanguageModel:
    """Made by `prism.load`. `model` and `tokenizer` are ordinary transformers objects."""

    def __init__(self, model: PrismForCausalLM, folder: Path) -> None:
        """`folder` holds the tokenizer."""
        self.model = model.eval()
        self.folder = folder
        self.vocabulary = Tokenizer.open(folder)
        self.context: int = model.config.max_position_embeddings

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        return PreTrainedTokenizerFast.from_pretrained(self.folder)

    @property
    def output_VD(self) -> Tensor:
        return self.model.lm_head.weight.detach().float()

    def bank(self) -> Bank:
        if self.model.head is None:
            raise PrismError(
                f"{self.folder} is a dense model and has no prototypes. Train without --dense."
            )
        return self.model.head.bank().detached()

    def generate(
        self,
        prompt: str,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.8,
        seed: int | None = None,
    ) -> str:
        """The text that follows the prompt. At temperature 0, always the likeliest token."""
        return self.sample(
            prompt, 1, max_new_tokens=max_new_tokens, temperature=temperature, seed=seed
        )[0]

    def sample(
        self,
        prompt: str,
        samples: int,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.8,
        seed: int | None = None,
    ) -> list[str]:
        """Several continuations. Each ends with its document, its tokens or the model's context."""
        limits.check_count("--samples", samples, limits.SAMPLES)
        if not (temperature == 0 or 1e-3 <= temperature <= 1e3):
            raise PrismError(f"--temperature is {temperature}. Give 0, or from 0.001 to 1000.")
        if seed is not None and not 0 <= seed < 2**63:
            raise PrismError(f"--seed is {seed}. Give a number from 0 to 2^63 - 1.")
        if max_new_tokens is not None and max_new_tokens < 1:
            raise PrismError(f"--max-new-tokens is {max_new_tokens}. Give 1 or more.")
        query = encode_query(self.vocabulary, prompt, None, self.context)
        for note in query.notes:
            log.warning(note)
        room = self._room_after(query)
        if max_new_tokens is not None and max_new_tokens > room:
            log.warning(f"The context of {self.context} tokens leaves room for {room} new ones.")
        length = min(max_new_tokens or _DEFAULT_NEW_TOKENS, room)
        device = self.model.device
        continuations = []
        with torch.random.fork_rng([device] if device.type == "cuda" else [], seed is not None):
            if seed is not None:
                torch.manual_seed(seed)
            for done in range(0, samples, _SAMPLES_AT_ONCE):
                count = min(_SAMPLES_AT_ONCE, samples - done)
                continuations += self._continue(query, count, length, temperature)
        return [self.vocabulary.continuation(query.context, tokens) for tokens in continuations]

    def explain(self, prompt: str, completion: str | None = None) -> Explanation:
        """For each token of the completion: its prototypes, baseline and residual."""
        bank = self.bank()
        query = self.query(prompt, completion)
        return explain(query, self.states(query), bank, self.output_VD, self.vocabulary)

    def query(self, prompt: str, completion: str | None, new_tokens: int | None = None) -> Query:
        """Tokenize a question. With no completion, it is about the model's likeliest one."""
        query = encode_query(self.vocabulary, prompt, completion, self.context)
        if completion is not None:
            return query
        if new_tokens is not None and new_tokens < 1:
            raise PrismError(f"--max-new-tokens is {new_tokens}. Give 1 or more.")
        length = min(new_tokens or _DEFAULT_COMPLETION_TOKENS, self._room_after(query))
        targets = self._continue(query, 1, length, 0)[0] or [self.vocabulary.separator]
        text = self.vocabulary.continuation(query.context, targets)
        return replace(query, completion=text, targets=targets)

    @torch.no_grad()
    def states(self, query: Query) -> Tensor:
        """The state that predicts each token of the completion."""
        inputs = torch.tensor([query.context + query.targets[:-1]], device=self.model.device)
        return self.model.states(inputs)[0, len(query.context) - 1 :].float()

    def _room_after(self, query: Query) -> int:
        return self.context - len(query.context) + 1

    def _continue(
        self, query: Query, count: int, length: int, temperature: float
    ) -> list[list[int]]:
        inputs = torch.tensor([query.context] * count, device=self.model.device)
        sampling = (
            {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
        )
        ends = self.vocabulary.ends
        outputs = self.model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=length,
            eos_token_id=ends,
            pad_token_id=ends[0],
            **sampling,
        )
        new = outputs[:, inputs.shape[1] :].tolist()
        return [list(takewhile(lambda token: token not in ends, tokens)) for tokens in new]
