"""A model and its tokenizer, worked in tokens. We build on it, and users get a `LanguageModel`."""

import copy
import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from prism.data.tokenizer import Tokenizer
from prism.errors import PrismError, first_line
from prism.explain import Explainer
from prism.generate import Draw, check_sampling, draws
from prism.head.bank import Bank
from prism.model import PrismForCausalLM, load_model
from prism.query import Query, encode_query
from prism.runtime import default_device
from prism.terminal import log

# Runs and edits are imported late, so that generating needs only torch and transformers.
if TYPE_CHECKING:
    from prism.edits.edit import Edit, GivenEdit

_DEFAULT_COMPLETION_TOKENS = 8
_SAMPLES_AT_ONCE = 32
_SEED_STEP = 2_654_435_761


class TokenModel:
    def __init__(self, model: PrismForCausalLM, folder: Path) -> None:
        """`folder` holds the tokenizer."""
        self.model = model.eval()
        self.folder = folder
        self.tokenizer = Tokenizer.open(folder)
        self.context: int = model.config.max_position_embeddings
        self._explainer: Explainer | None = None

    @classmethod
    def open(cls, path: str | os.PathLike[str], device: str | None = None) -> Self:
        """From a run, or from a model's own folder."""
        folder = Path(path)
        if not (folder / "config.json").is_file():
            from prism.run import Run

            run = Run(folder)
            run.finished_manifest()
            folder = run.model_path
        try:
            place = torch.empty(0, device=device or default_device()).device
        except (RuntimeError, AssertionError) as error:
            raise PrismError(
                f'cannot use device "{device}" ({first_line(error)}). Try cpu.'
            ) from None
        return cls(load_model(folder).to(place), folder)

    @property
    def output_VD(self) -> Tensor:
        return self.model.lm_head.weight.detach().float()

    def bank(self) -> Bank:
        if self.model.head is None:
            raise PrismError(
                f"{self.folder} is a dense model and has no prototypes. Run prism convert on it."
            )
        return self.model.frozen_bank()

    def explainer(self) -> Explainer:
        """Kept until the weights change, since it remembers prototypes' signatures."""
        bank, made = self.bank(), self._explainer
        if made is None or made.bank is not bank:
            made = self._explainer = Explainer(bank, self.output_VD, self.tokenizer)
        return made

    @property
    def edits(self) -> tuple["Edit", ...]:
        return self.model.edits

    def with_edits(self, *edits: "GivenEdit") -> Self:
        twin = copy.copy(self)
        twin.model = copy.copy(self.model)
        twin.model.edits += self.checked(edits)
        return twin

    def checked(self, edits: tuple["GivenEdit", ...]) -> tuple["Edit", ...]:
        if not edits:
            return ()
        from prism.edits.edit import as_edits, check_fits

        loaded, fingerprint = as_edits(edits), self.model.fingerprint()
        for edit in loaded:
            check_fits(edit, self.model.config, fingerprint)
            if edit in self.edits:
                log.warning(f"The model has {edit.name} already, so it now acts twice.")
        return tuple(loaded)

    def encode(self, prompt: str, completion: str | None) -> Query:
        return encode_query(self.tokenizer, prompt, completion, self.context)

    def query(self, prompt: str, completion: str | None, new_tokens: int | None = None) -> Query:
        """Tokenize a question. With no completion, it is about the model's likeliest one."""
        if completion is not None:
            return self.encode(prompt, completion)
        return self.written(prompt, new_tokens, 0, None)[0]

    def written(
        self, prompt: str, new_tokens: int | None, temperature: float, seed: int | None
    ) -> tuple[Query, list[Draw]]:
        """If the model ends the document at once, that ending is the completion."""
        query, ends = self.encode(prompt, None), self.tokenizer.ends
        check_sampling(new_tokens, temperature, seed)
        length = min(new_tokens or _DEFAULT_COMPLETION_TOKENS, self.room_after(query.context))
        coming = draws(self.model, [query.context], length, temperature, seed)
        drawn = [next(coming)]
        if int(drawn[0].tokens_B) not in ends:
            drawn += takewhile(lambda draw: int(draw.tokens_B) not in ends, coming)
        targets = [int(draw.tokens_B) for draw in drawn]
        text = self.tokenizer.continuation(query.context, targets)
        return replace(query, completion=text, targets=targets), drawn

    @torch.no_grad()
    def states(self, query: Query) -> Tensor:
        """The state that predicts each token of the completion."""
        inputs = torch.tensor([query.context + query.targets[:-1]], device=self.model.device)
        return self.model.states(inputs)[0, len(query.context) - 1 :].float()

    def room_after(self, context: list[int]) -> int:
        return self.context - len(context) + 1

    def stream(
        self, context: list[int], length: int, temperature: float, seed: int
    ) -> Iterator[int]:
        """One continuation's tokens, as they are drawn."""
        check_sampling(length, temperature, seed)
        length = min(length, self.room_after(context))
        drawn = draws(self.model, [context], length, temperature, seed)
        tokens = (int(draw.tokens_B) for draw in drawn)
        return takewhile(lambda token: token not in self.tokenizer.ends, tokens)

    def continuations(
        self, contexts: list[list[int]], length: int, temperature: float, seed: int | None
    ) -> list[list[int]]:
        """Of contexts that are equally long. Each batch starts from its own seed."""
        found = []
        for start in range(0, len(contexts), _SAMPLES_AT_ONCE):
            own_seed = None if seed is None else (seed + start * _SEED_STEP) % 2**63
            batch = contexts[start : start + _SAMPLES_AT_ONCE]
            found += self._continue(batch, length, temperature, own_seed)
        return found

    def _continue(
        self, contexts: list[list[int]], length: int, temperature: float, seed: int | None
    ) -> list[list[int]]:
        found: list[list[int]] = [[] for _ in contexts]
        going = list(range(len(contexts)))
        for draw in draws(self.model, contexts, length, temperature, seed):
            tokens = draw.tokens_B.tolist()
            if not (going := [row for row in going if tokens[row] not in self.tokenizer.ends]):
                break
            for row in going:
                found[row].append(tokens[row])
        return found
