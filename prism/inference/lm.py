"""A trained model with its tokenizer: generate text, explain it, and edit it."""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from transformers import PreTrainedTokenizerFast, StopStringCriteria

from prism import limits
from prism.compute.runtime import default_device
from prism.data.chat import chat_of
from prism.data.corpus import Corpus
from prism.data.fields import Conditions
from prism.data.tokenizer import Tokenizer
from prism.edits.edit import Edit, GivenEdit, as_edits, check_fits
from prism.errors import PrismError, arg, first_line
from prism.inference.explain import Explainer, Explanation, explain_memory
from prism.inference.generate import Sampling, check_room, continuations
from prism.inference.prompt_parts import with_prompt_parts
from prism.inference.query import (
    Messages,
    Prompt,
    as_prompt,
    encode_prompt,
    encode_query,
    has_answer,
)
from prism.inference.reading import states_of
from prism.memory.ledger import Ledger, rounded
from prism.model.folder import devices_for, load_model, place
from prism.model.modeling import PrismForCausalLM, quiet_transformers
from prism.run import Run
from prism.terminal import log

NEW_TOKENS = 40
ANSWER_TOKENS = 256


def load(path: str | os.PathLike[str], *, device: str | None = None) -> "LanguageModel":
    """Open a run, or a model's own folder. By default it goes on a GPU, or on all if it must."""
    folder = Path(path)
    recorded = None
    if not (folder / "config.json").is_file():
        run = Run(folder)
        folder = run.model_path
        recorded = run.finished_manifest()["model_fingerprint"]
    try:
        first = torch.empty(0, device=device or default_device()).device
    except (RuntimeError, AssertionError) as error:
        raise PrismError(f'cannot use device "{device}" ({first_line(error)}). Try cpu.') from None
    model = load_model(folder)
    # Weights of format 1 have no checksum. Only their run's record can show damage.
    if recorded and model.config.fingerprints and model.fingerprint() != recorded:
        log.warning(
            f"{folder} is not the model that this run made. Unless you replaced it, it is damaged: "
            "restore it from a copy."
        )
    return LanguageModel(place(model, [first] if device else devices_for(model, first)), folder)


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "messages" not in value


class LanguageModel:
    """Made by `prism.load`."""

    def __init__(self, model: PrismForCausalLM, folder: Path) -> None:
        self._model = model.eval()
        self._explainer: Explainer | None = None
        # Of a model that `without` made.
        self._ledger: Ledger | None = None
        self._is_gone = np.array(False)
        # These two are for PRISM's own code. `folder` holds the tokenizer.
        self.folder = folder
        self.corpus_tokenizer = Tokenizer.open(folder)

    @property
    def model(self) -> PrismForCausalLM:
        """An ordinary transformers model."""
        return self._model

    @cached_property
    def tokenizer(self) -> Any:
        """An ordinary transformers tokenizer. A converted model's is the original's."""
        with quiet_transformers():
            tokenizer = PreTrainedTokenizerFast.from_pretrained(self.folder)
        if tokenizer.bos_token is None and "bos_token" not in str(tokenizer.chat_template):
            tokenizer.bos_token = self.corpus_tokenizer.separator_text
        tokenizer.pad_token = tokenizer.pad_token or self.corpus_tokenizer.end_text
        return tokenizer

    @property
    def context(self) -> int:
        """The most tokens that the model reads."""
        return self.model.config.max_position_embeddings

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
        twin._model = copy.copy(self.model)
        twin.model.edits += self._checked(edits)
        return twin

    def without(self, where: Conditions) -> "LanguageModel":
        """A second model, whose memory lacks the rows of these records and of their copies.

        `where` maps fields to a value or a list of values, or is "FIELD=VALUE". Nothing is written
        or refitted, so it can fall further than `training.forget` would.
        """
        return self._without(lambda corpus: corpus.meeting(where, "without"))

    def _without(self, marked: Callable[[Corpus], np.ndarray]) -> "LanguageModel":
        memory = self.model.needed_memory()
        run = Run(self.folder.parent if self.folder.name == "model" else self.folder)
        corpus = run.corpus()
        is_gone = corpus.at_positions(corpus.with_copies(marked(corpus)))
        twin = copy.copy(self)
        twin._ledger = self._ledger or Ledger.open(run, self.model.fingerprint())
        twin._is_gone = is_gone = is_gone | self._is_gone
        touched = np.unique(twin._ledger.entries_at(is_gone)[0])
        values_KD = memory.values.clone()
        left_KD = twin._ledger.values(touched, values_KD.shape[1], is_gone)
        values_KD[touched] = rounded(left_KD).to(values_KD)
        twin._model = copy.copy(self.model)
        twin.model._modules = {
            **self.model._modules,
            "memory": memory.holding(memory.keys, values_KD),
        }
        return twin

    @overload
    def generate(self, prompt: str | Messages, **settings: Any) -> str: ...

    @overload
    def generate(self, prompt: list[str] | list[Messages], **settings: Any) -> list[str]: ...

    def generate(  # type: ignore[misc]
        self,
        prompt: str | Messages | list[str] | list[Messages],
        *,
        chat: bool = False,
        max_new_tokens: int | None = None,
        temperature: float = 0.8,
        top_p: float = 1.0,
        stop: str | Sequence[str] = (),
        seed: int | None = None,
    ) -> str | list[str]:
        """The text that follows a prompt, or a list of texts for a list of prompts.

        A prompt is a text or a list of messages. With `chat`, a text is a user's turn.
        At temperature 0, always the likeliest token. `top_p` samples from the likeliest tokens
        that make up that share. The text ends just before any of the strings in `stop`.
        """
        is_batch = isinstance(prompt, list) and not any(map(_is_message, prompt))
        prompts = [as_prompt(one, chat) for one in (prompt if is_batch else [prompt])]
        is_chat = any(isinstance(one, dict) for one in prompts)
        if is_chat and any(isinstance(one, str) for one in prompts):
            raise PrismError(
                f"some prompts are texts, and some messages. Pass {arg('chat', True)}."
            )
        stops = [stop] if isinstance(stop, str) else list(stop)
        if not all(isinstance(one, str) and one for one in stops):
            raise PrismError(f"{arg('stop')} has an empty string, or something else. Give text.")
        usual = ANSWER_TOKENS if is_chat else NEW_TOKENS
        length = usual if max_new_tokens is None else max_new_tokens
        sampling = Sampling(max_new_tokens=length, temperature=temperature, top_p=top_p, seed=seed)
        tokenizer = self.corpus_tokenizer
        if is_chat:
            sampling = sampling.for_chat(self.model, tokenizer)
        contexts = self._contexts(prompts, max_new_tokens)
        ends = partial(StopStringCriteria(self.tokenizer, stops), scores=None) if stops else None
        found = continuations(self.model, tokenizer, contexts, sampling, ends)
        texts = []
        for text in map(tokenizer.continuation, contexts, found):
            if is_chat and chat_of(tokenizer).is_plain:
                text = text.removeprefix(" ")
            texts.append(text[: min((text.find(s) for s in stops if s in text), default=None)])
        return texts if is_batch else texts[0]

    def sample(self, prompt: str | Messages, samples: int, **settings: Any) -> list[str]:
        """Several continuations of one prompt, with the `settings` of `generate`."""
        limits.check_count("samples", samples, limits.SAMPLES)
        prompts: list[Any] = [as_prompt(prompt, settings.get("chat", False))] * samples
        return self.generate(prompts, **settings)

    def explain(
        self,
        prompt: str | Messages,
        completion: str | None = None,
        *,
        chat: bool = False,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        from_prompt: bool = False,
    ) -> Explanation:
        """For each token of the completion: its prototypes, baseline and residual.

        With no completion, the model writes one as `generate` does, by default its likeliest.
        If a list of messages ends with an answer, that is the completion.
        With `from_prompt`, also the parts of the prompt that each token and each weight rests on.
        That runs the model once for each part.
        On a memory, the baseline is the base model's logit, and the residual is what earlier
        tokens read.
        """
        model, tokenizer = self.model, self.corpus_tokenizer
        if from_prompt or model.memory is None:
            # A model with no bank is refused before it writes.
            model.frozen_bank()
        given = as_prompt(prompt, chat)
        is_given = completion is not None or has_answer(given)
        if is_given and (max_new_tokens, temperature, top_p, seed) != (None, 0, 1, None):
            names = ", ".join(map(arg, ("max_new_tokens", "temperature", "top_p")))
            raise PrismError(
                f"{names} and {arg('seed')} are for a completion that the model writes. Leave "
                f"them out, or leave out {arg('completion')}."
            )
        sampling: dict[str, Any] = {"temperature": temperature, "top_p": top_p, "seed": seed}
        query = encode_query(
            model, tokenizer, given, completion, max_new_tokens=max_new_tokens, **sampling
        )
        if model.memory is not None:
            return explain_memory(model, tokenizer, query)
        [states_TD] = states_of(model, [query])
        found = self._current_explainer().explain(query, states_TD)
        return with_prompt_parts(model, tokenizer, given, query, found) if from_prompt else found

    def _contexts(self, prompts: list[Prompt], new_tokens: int | None) -> list[list[int]]:
        """A prompt that is repeated is encoded, and warned of, once."""
        contexts = []
        for prompt, repeats in groupby(prompts):
            context, notes = encode_prompt(self.corpus_tokenizer, prompt)
            for note in notes + check_room(self.model, context, new_tokens):
                log.warning(note)
            contexts += [context for _ in repeats]
        return contexts

    def _current_explainer(self) -> Explainer:
        """Kept until the weights change, since it remembers prototypes' signatures."""
        explainer = Explainer(self.model.frozen_bank(), self.model.readout(), self.corpus_tokenizer)
        kept = self._explainer
        mean_row_D = explainer.readout.mean_row_D
        if kept and kept.bank is explainer.bank and kept.readout.mean_row_D.equal(mean_row_D):
            return kept
        self._explainer = explainer
        return explainer

    def _checked(self, edits: tuple["GivenEdit", ...]) -> tuple["Edit", ...]:
        if not edits:
            return ()
        loaded = as_edits(edits)
        fingerprint = self.model.fingerprint()
        for edit in loaded:
            check_fits(edit, self.model.config, fingerprint)
            if edit in self.edits:
                log.warning(f"The model has {edit.name} already, so it now acts twice.")
        return tuple(loaded)
