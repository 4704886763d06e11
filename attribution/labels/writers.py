"""Language models that write labels: a local one, or one behind an OpenAI-compatible endpoint."""

import os
import re
import time
from typing import Any

import httpx
from transformers import AutoModelForCausalLM, AutoTokenizer

from prism.compute.runtime import default_device
from prism.errors import JobFailed, PrismError, arg, first_line
from prism.model.modeling import quiet_transformers
from prism.terminal import quoted

# Not OPENAI_API_KEY, which would then go to any address that a user tries.
KEY_VARIABLE = "PRISM_API_KEY"
PAUSES = (1.0, 4.0, 15.0, 45.0)
_LONGEST_PAUSE = 120
_WORTH_RETRYING = (408, 409, 425, 429)
_ANSWER_TOKENS = 64
_THINKING_TOKENS = 2048


class NoAnswer(Exception):
    """The model refused, wrote nothing, or was cut off, perhaps in the middle of its reasoning."""


class Endpoint:
    def __init__(self, url: str, model: str) -> None:
        if not url.startswith(("http://", "https://")):
            raise PrismError(
                f'{arg("endpoint")} is "{url}". Give an address such as http://localhost:8000/v1.'
            )
        self._address = url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._model = model
        key = os.environ.get(KEY_VARIABLE, "").strip()
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._limit = "max_tokens"

    def __call__(self, prompt: str) -> str:
        request = {"model": self._model, "messages": [{"role": "user", "content": prompt}]}
        reply = self._post(request | {self._limit: _THINKING_TOKENS})
        if reply.status_code == 400:
            # Some of OpenAI's models take the limit under this name alone.
            if self._limit == "max_tokens" and "max_completion_tokens" in reply.text:
                self._limit = "max_completion_tokens"
                return self(prompt)
            raise NoAnswer(f"it refused with {quoted(reply.text[:200])}")
        if reply.status_code != 200:
            raise PrismError(
                f"{self._address} answered with status {reply.status_code}. Check "
                f"{arg('endpoint')}, {arg('model')} and the key in {KEY_VARIABLE}."
            )
        try:
            [choice, *_] = reply.json()["choices"] or [{"message": {}}]
            content = choice["message"].get("content")
            reason = choice.get("finish_reason")
        except (ValueError, LookupError, TypeError, AttributeError):
            raise PrismError(
                f"{self._address} did not answer as OpenAI's chat API does. "
                f"Check {arg('endpoint')}."
            ) from None
        if reason in ("length", "content_filter"):
            raise NoAnswer(f'it was cut off, with the finish_reason "{reason}"')
        if not isinstance(content, str) or not content.strip():
            raise NoAnswer("its answer had no text")
        return content

    def _post(self, request: dict[str, Any]) -> httpx.Response:
        for pause in (*PAUSES, None):
            try:
                reply = httpx.post(self._address, json=request, headers=self._headers, timeout=120)
            except httpx.InvalidURL as error:
                raise PrismError(
                    f"{arg('endpoint')} is not an address ({first_line(error)}). Mend it."
                ) from None
            except httpx.HTTPError as error:
                cause = first_line(error)
            else:
                if reply.status_code < 500 and reply.status_code not in _WORTH_RETRYING:
                    return reply
                cause = f"status {reply.status_code}"
                asked = reply.headers.get("Retry-After", "")
                if pause and re.fullmatch(r"\d+(\.\d+)?", asked):
                    pause = min(float(asked), _LONGEST_PAUSE)
            time.sleep(pause or 0)
        raise JobFailed(
            f"{self._address} kept failing ({cause}). The same command goes on from here."
        )


class LocalModel:
    def __init__(self, name: str) -> None:
        try:
            with quiet_transformers():
                self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
                model = AutoModelForCausalLM.from_pretrained(
                    name, trust_remote_code=False, use_safetensors=True
                )
        except Exception as error:  # the hub and transformers raise many kinds
            raise PrismError(
                f"cannot load {name} ({first_line(error)}). Check {arg('model')}."
            ) from None
        if not self._tokenizer.chat_template:
            raise PrismError(
                f"{name} has no chat template. Give an instruction model as {arg('model')}."
            )
        model.to(default_device())
        self._model = model.float() if model.device.type == "cpu" else model
        # A small model that rambles would fill a thinker's room at every prototype.
        self._may_think = "think" in str(self._tokenizer.chat_template).lower()
        self._room = _THINKING_TOKENS if self._may_think else _ANSWER_TOKENS

    def __call__(self, prompt: str) -> str:
        inputs = self._tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}],
            add_generation_prompt=True,
            enable_thinking=False,
            return_tensors="pt",
            return_dict=True,
        ).to(self._model.device)
        start = inputs["input_ids"].shape[1]
        context = getattr(self._model.config, "max_position_embeddings", start + self._room)
        room = min(self._room, context - start)
        if room < 1:
            raise NoAnswer(f"the question does not fit in its context of {context:,} tokens")
        with quiet_transformers():
            [tokens] = self._model.generate(**inputs, max_new_tokens=room, do_sample=False)
        written = tokens[start:].tolist()
        added = self._tokenizer.added_tokens_decoder
        controls = [at for at, one in enumerate(written) if one in added and added[one].special]
        if len(written) < room:
            # Where a control token closes the reasoning, the answer is what follows the last one.
            first = max((at + 1 for at in controls if at < len(written) - 1), default=0)
            return self._tokenizer.decode(written[first:-1])
        if self._may_think or controls:
            raise NoAnswer(f"it was cut off after {room:,} tokens")
        # A small model may answer and then ramble on. Its finished lines count.
        return self._tokenizer.decode(written).rpartition("\n")[0]
