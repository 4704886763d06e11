"""A trained model as users meet it: generate text, explain it, and edit it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from prism import limits
from prism.edits.editor import Editor
from prism.errors import PrismError, arg
from prism.explain import Explanation
from prism.generate import check_sampling
from prism.model import PrismForCausalLM
from prism.terminal import log
from prism.token_model import TokenModel

if TYPE_CHECKING:
    from prism.edits.edit import Edit, GivenEdit

_DEFAULT_NEW_TOKENS = 40


def load(path: str | os.PathLike[str], *, device: str | None = None) -> "LanguageModel":
    """Open a run, or a model's own folder. By default it goes on a GPU if there is one."""
    return LanguageModel(TokenModel.open(path, device))


class LanguageModel:
    """Made by `prism.load`."""

    def __init__(self, lm: TokenModel) -> None:
        self._lm = lm

    @property
    def model(self) -> PrismForCausalLM:
        """An ordinary transformers model."""
        return self._lm.model

    @cached_property
    def tokenizer(self) -> Any:
        """An ordinary transformers tokenizer. PRISM itself puts its `bos_token` before a prompt."""
        from transformers import PreTrainedTokenizerFast

        return PreTrainedTokenizerFast.from_pretrained(self._lm.folder)

    @property
    def context(self) -> int:
        """The most tokens that the model reads."""
        return self._lm.context

    @property
    def edits(self) -> tuple["Edit", ...]:
        """Those in force, in the order in which they act."""
        return self._lm.edits

    @contextmanager
    def edited(self, *edits: "GivenEdit") -> Iterator["LanguageModel"]:
        """Within the block, these edits or edit files apply, after any that already do."""
        before = self.model.edits
        self.model.edits += self._lm.checked(edits)
        try:
            yield self
        finally:
            self.model.edits = before

    def with_edits(self, *edits: "GivenEdit") -> "LanguageModel":
        """A second model on the same weights, with these edits too. This one is not changed."""
        return LanguageModel(self._lm.with_edits(*edits))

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
        limits.check_count("samples", samples, limits.SAMPLES)
        check_sampling(max_new_tokens, temperature, seed)
        lm = self._lm
        query = lm.encode(prompt, None)
        for note in query.notes:
            log.warning(note)
        room = lm.room_after(query.context)
        if max_new_tokens is not None and max_new_tokens > room:
            log.warning(f"The context of {lm.context} tokens leaves room for {room} new ones.")
        length = min(max_new_tokens or _DEFAULT_NEW_TOKENS, room)
        continuations = lm.continuations([query.context] * samples, length, temperature, seed)
        return [lm.tokenizer.continuation(query.context, tokens) for tokens in continuations]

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
        lm = self._lm
        explainer, logits_TV = lm.explainer(), None
        if completion is None:
            query, drawn = lm.written(prompt, max_new_tokens, temperature, seed)
            states_TD = torch.cat([draw.states_BD for draw in drawn])
            logits_TV = torch.cat([draw.logits_BV for draw in drawn])
        elif (max_new_tokens, temperature, seed) != (None, 0, None):
            raise PrismError(
                f"{arg('max_new_tokens')}, {arg('temperature')} and {arg('seed')} are for a "
                f"completion that the model writes. Leave them out, or leave out "
                f"{arg('completion')}."
            )
        else:
            query = lm.encode(prompt, completion)
            states_TD = lm.states(query)
        if self.edits:
            query = replace(query, notes=[*query.notes, "The parts are as the edits leave them."])
        editor = self.model.editor() or Editor(explainer.bank, ())
        return explainer.explain(query, states_TD, editor, logits_TV)
