"""A trained model with its tokenizer: generate text, and explain it."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from prism import limits
from prism.bank import Bank
from prism.editor import Editor
from prism.errors import PrismError, first_line
from prism.explanation import Explainer, Explanation
from prism.generation import Draw, draws
from prism.model import PrismForCausalLM
from prism.model_folder import load_model
from prism.query import Query, encode_query
from prism.ranks import default_device
from prism.terminal import log
from prism.tokenizer import Tokenizer

# Runs and edits are imported late, so that generating needs only torch and transformers.
if TYPE_CHECKING:
    from prism.edit import Edit, GivenEdit

_DEFAULT_NEW_TOKENS = 40
_DEFAULT_COMPLETION_TOKENS = 8
_SAMPLES_AT_ONCE = 32
_SEED_STEP = 2_654_435_761


def load(path: str | os.PathLike[str], *, device: str | None = None) -> "LanguageModel":
    """Open a run, or a `model/` folder on its own. By default it goes on a GPU if there is one."""
    folder = Path(path)
    if not (folder / "config.json").is_file():
        from prism.run import Run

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
        self._explainer: Explainer | None = None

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
        return self.model.frozen_bank()

    @property
    def edits(self) -> tuple["Edit", ...]:
        """Those in force, in the order in which they act."""
        return self.model.edits

    @contextmanager
    def edited(self, *edits: "GivenEdit") -> Iterator["LanguageModel"]:
        """Within the block, these edits or edit files apply, after any that already do."""
        before = self.model.edits
        self.model.edits += self._checked(edits)
        try:
            yield self
        finally:
            self.model.edits = before

    def with_edits(self, *edits: "GivenEdit") -> "LanguageModel":
        """A second model on the same weights, with these edits too. This one is not changed."""
        twin = copy.copy(self)
        twin.model = copy.copy(self.model)
        twin.model.edits += self._checked(edits)
        return twin

    def _checked(self, edits: tuple["GivenEdit", ...]) -> tuple["Edit", ...]:
        if not edits:
            return ()
        from prism.edit import as_edits

        loaded, fingerprint = as_edits(edits), self.model.fingerprint()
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
        """The tokens of `generate`, one by one."""
        _check_sampling(temperature, seed)
        length = min(length, self.context - len(context) + 1)
        drawn = draws(self.model, [context], length, temperature, seed)
        tokens = (int(draw.tokens_B) for draw in drawn)
        return takewhile(lambda token: token not in self.vocabulary.ends, tokens)

    def explain(
        self,
        prompt: str,
        completion: str | None = None,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        seed: int | None = None,
    ) -> Explanation:
        """For each token of the completion: its prototypes, baseline and residual.

        With no completion, the model writes one as `generate` does, by default its likeliest.
        """
        explainer, logits_TV = self.explainer(), None
        if completion is None:
            query, drawn = self._written(prompt, max_new_tokens, temperature, seed)
            states_TD = torch.cat([draw.states_BD for draw in drawn])
            logits_TV = torch.cat([draw.logits_BV for draw in drawn])
        elif (max_new_tokens, temperature, seed) != (None, 0, None):
            raise PrismError(
                "--max-new-tokens, --temperature and --seed are for a completion that the model "
                "writes. Leave them out, or leave out --completion."
            )
        else:
            query = self.encode(prompt, completion)
            states_TD = self.states(query)
        if self.edits:
            query = replace(query, notes=[*query.notes, "The parts are as the edits leave them."])
        editor = self.model.editor() or Editor(explainer.bank, ())
        return explainer.explain(query, states_TD, editor, logits_TV)

    def explainer(self) -> Explainer:
        """Kept until the weights change, since it remembers prototypes' signatures."""
        bank, made = self.bank(), self._explainer
        if made is None or made.bank is not bank:
            made = self._explainer = Explainer(bank, self.output_VD, self.vocabulary)
        return made

    def query(self, prompt: str, completion: str | None, new_tokens: int | None = None) -> Query:
        """Tokenize a question. With no completion, it is about the model's likeliest one."""
        if completion is not None:
            return self.encode(prompt, completion)
        return self._written(prompt, new_tokens, 0, None)[0]

    def _written(
        self, prompt: str, new_tokens: int | None, temperature: float, seed: int | None
    ) -> tuple[Query, list[Draw]]:
        """If the model ends the document at once, that ending is the completion."""
        query, ends = self.encode(prompt, None), self.vocabulary.ends
        _check_sampling(temperature, seed)
        if new_tokens is not None and new_tokens < 1:
            raise PrismError(f"--max-new-tokens is {new_tokens}. Give 1 or more.")
        length = min(new_tokens or _DEFAULT_COMPLETION_TOKENS, self._room_after(query))
        coming = draws(self.model, [query.context], length, temperature, seed)
        drawn = [next(coming)]
        if int(drawn[0].tokens_B) not in ends:
            drawn += takewhile(lambda draw: int(draw.tokens_B) not in ends, coming)
        targets = [int(draw.tokens_B) for draw in drawn]
        text = self.vocabulary.continuation(query.context, targets)
        return replace(query, completion=text, targets=targets), drawn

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
            if not (going := [row for row in going if tokens[row] not in self.vocabulary.ends]):
                break
            for row in going:
                found[row].append(tokens[row])
        return found
