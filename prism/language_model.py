"""A trained model with its tokenizer: generate text, and explain it."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from prism import limits
from prism.bank import Bank
from prism.edit import Edit, as_edits
from prism.editor import Editor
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
_SEED_STEP = 2_654_435_761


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


def _check_sampling(temperature: float, seed: int | None) -> None:
    if not (temperature == 0 or 1e-3 <= temperature <= 1e3):
        raise PrismError(f"--temperature is {temperature}. Give 0, or from 0.001 to 1000.")
    if seed is not None and not 0 <= seed < 2**63:
        raise PrismError(f"--seed is {seed}. Give a number from 0 to 2^63 - 1.")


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

    @property
    def edits(self) -> tuple[Edit, ...]:
        """Those in force, in the order in which they act."""
        return self.model.edits

    @contextmanager
    def edited(self, *edits: Edit | str | os.PathLike[str]) -> Iterator["LanguageModel"]:
        """Within the block, these edits or edit files apply, after any that already do."""
        before = self.model.edits
        self.model.edits += self._checked(edits)
        try:
            yield self
        finally:
            self.model.edits = before

    def with_edits(self, *edits: Edit | str | os.PathLike[str]) -> "LanguageModel":
        """A second model on the same weights, with these edits too. This one is not changed."""
        twin = copy.copy(self)
        twin.model = copy.copy(self.model)
        twin.model.edits += self._checked(edits)
        return twin

    def _checked(self, edits: tuple[Edit | str | os.PathLike[str], ...]) -> tuple[Edit, ...]:
        loaded = as_edits(edits)
        fingerprint = self.model.fingerprint() if loaded else ""
        for edit in loaded:
            edit.check(self.model.config, fingerprint)
        return tuple(loaded)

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
        _check_sampling(temperature, seed)
        if max_new_tokens is not None and max_new_tokens < 1:
            raise PrismError(f"--max-new-tokens is {max_new_tokens}. Give 1 or more.")
        query = self.encode(prompt, None)
        for note in query.notes:
            log.warning(note)
        room = self._room_after(query)
        if max_new_tokens is not None and max_new_tokens > room:
            log.warning(f"The context of {self.context} tokens leaves room for {room} new ones.")
        length = min(max_new_tokens or _DEFAULT_NEW_TOKENS, room)
        continuations = self.continuations([query.context] * samples, length, temperature, seed)
        return [self.vocabulary.continuation(query.context, tokens) for tokens in continuations]

    def encode(self, prompt: str, completion: str | None) -> Query:
        return encode_query(self.vocabulary, prompt, completion, self.context)

    def stream(
        self, context: list[int], length: int, temperature: float, seed: int
    ) -> Iterator[int]:
        """The tokens of `generate`, one by one. With its own generator, so safe in threads."""
        _check_sampling(temperature, seed)
        return self._stream(
            context, min(length, self.context - len(context) + 1), temperature, seed
        )

    @torch.no_grad()
    def _stream(
        self, context: list[int], length: int, temperature: float, seed: int
    ) -> Iterator[int]:
        draw, tokens = torch.Generator(self.model.device).manual_seed(seed), list(context)
        caches: dict[str, Any] = {}
        for _ in range(length):
            inputs = torch.tensor([tokens[-1:] if caches else tokens], device=self.model.device)
            output = self.model(inputs, use_cache=True, logits_to_keep=1, **caches)
            caches = {name: value for name, value in output.items() if isinstance(value, Cache)}
            logits_1V = output.logits[:, -1].float()
            if temperature:
                tokens.append(
                    int((logits_1V / temperature).softmax(-1).multinomial(1, generator=draw))
                )
            else:
                tokens.append(int(logits_1V.argmax()))
            if tokens[-1] in self.vocabulary.ends:
                return
            yield tokens[-1]

    def explain(self, prompt: str, completion: str | None = None) -> Explanation:
        """For each token of the completion: its prototypes, baseline and residual."""
        bank = self.bank()
        query = self.query(prompt, completion)
        editor = self.model.editor() or Editor(bank, ())
        if self.edits:
            query = replace(query, notes=[*query.notes, "The parts are as the edits leave them."])
        return explain(query, self.states(query), editor, self.output_VD, self.vocabulary)

    def query(self, prompt: str, completion: str | None, new_tokens: int | None = None) -> Query:
        """Tokenize a question. With no completion, it is about the model's likeliest one."""
        query = self.encode(prompt, completion)
        if completion is not None:
            return query
        if new_tokens is not None and new_tokens < 1:
            raise PrismError(f"--max-new-tokens is {new_tokens}. Give 1 or more.")
        length = min(new_tokens or _DEFAULT_COMPLETION_TOKENS, self._room_after(query))
        targets = self.continuations([query.context], length, 0, None)[0] or [
            self.vocabulary.separator
        ]
        text = self.vocabulary.continuation(query.context, targets)
        return replace(query, completion=text, targets=targets)

    @torch.no_grad()
    def states(self, query: Query) -> Tensor:
        """The state that predicts each token of the completion."""
        inputs = torch.tensor([query.context + query.targets[:-1]], device=self.model.device)
        return self.model.states(inputs)[0, len(query.context) - 1 :].float()

    def _room_after(self, query: Query) -> int:
        return self.context - len(query.context) + 1

    def continuations(
        self, contexts: list[list[int]], length: int, temperature: float, seed: int | None
    ) -> list[list[int]]:
        """In tokens, of contexts that are equally long. Each batch starts from its own seed."""
        device, found = self.model.device, []
        with torch.random.fork_rng([device] if device.type == "cuda" else [], seed is not None):
            for start in range(0, len(contexts), _SAMPLES_AT_ONCE):
                if seed is not None:
                    torch.manual_seed((seed + start * _SEED_STEP) % 2**63)
                found += self._continue(
                    contexts[start : start + _SAMPLES_AT_ONCE], length, temperature
                )
        return found

    def _continue(
        self, contexts: list[list[int]], length: int, temperature: float
    ) -> list[list[int]]:
        inputs = torch.tensor(contexts, device=self.model.device)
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
