"""Language models that write labels: a local one, or one behind an OpenAI-compatible endpoint."""

import os
import re
import time
from collections.abc import Callable
from typing import Any

import httpx

from prism.errors import JobFailed, PrismError, arg, first_line
from prism.model import quiet_transformers
from prism.runtime import default_device
from prism.terminal import quoted

Writer = Callable[[str], str]

# Not OPENAI_API_KEY, which would then go to any address that a user tries.
KEY_VARIABLE = "PRISM_API_KEY"
PAUSES = (1.0, 4.0, 15.0, 45.0)
_NEW_TOKENS = 32
# With room for a model that thinks first. Some of OpenAI's take the limit under another name.
_ENDPOINT_TOKENS, _NEWER_LIMIT = 2048, "max_completion_tokens"
_MOST_REFUSALS = 5
_PASSING = (408, 409, 425, 429)
_LONGEST_PAUSE = 120


def endpoint_writer(url: str, model: str) -> Writer:
    if not url.startswith(("http://", "https://")):
        raise PrismError(
            f'{arg("endpoint")} is "{url}". Give an address such as http://localhost:8000/v1.'
        )
    address = url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
    key = os.environ.get(KEY_VARIABLE, "").strip()
    headers = {"Authorization": f"Bearer {key}"} if key else {}

    limit, refusals = "max_tokens", 0

    def write(prompt: str) -> str:
        nonlocal limit, refusals
        request = {"model": model, "messages": [{"role": "user", "content": prompt}]}
        reply = _posted(address, request | {limit: _ENDPOINT_TOKENS}, headers)
        if reply.status_code == 400 and limit != _NEWER_LIMIT and _NEWER_LIMIT in reply.text:
            limit = _NEWER_LIMIT
            return write(prompt)
        # A filter may refuse one passage, and would then stop every later try at the same place.
        refusals = refusals + 1 if reply.status_code == 400 else 0
        return "" if 0 < refusals < _MOST_REFUSALS else _content(reply, address)

    return write


def _posted(address: str, request: dict[str, Any], headers: dict[str, str]) -> httpx.Response:
    for pause in (*PAUSES, None):
        try:
            reply = httpx.post(address, json=request, headers=headers, timeout=120)
        except httpx.InvalidURL as error:
            raise PrismError(
                f"{arg('endpoint')} is not an address ({first_line(error)}). Mend it."
            ) from None
        except httpx.HTTPError as error:
            cause = first_line(error)
        else:
            if reply.status_code < 500 and reply.status_code not in _PASSING:
                return reply
            cause, asked = f"status {reply.status_code}", reply.headers.get("Retry-After", "")
            if pause and re.fullmatch(r"\d+(\.\d+)?", asked):
                pause = min(float(asked), _LONGEST_PAUSE)
        time.sleep(pause or 0)
    raise JobFailed(f"{address} kept failing ({cause}). The same command goes on from here.")


def _content(reply: httpx.Response, address: str) -> str:
    if reply.status_code == 400:
        raise PrismError(
            f"{address} refused {_MOST_REFUSALS} requests in a row: {quoted(reply.text[:200])}. "
            f"Check {arg('model')}, or choose others with {arg('prototypes')}."
        )
    if reply.status_code != 200:
        raise PrismError(
            f"{address} answered with status {reply.status_code}. Check {arg('endpoint')}, "
            f"{arg('model')} and the key in {KEY_VARIABLE}."
        )
    try:
        return "".join(str(one["message"]["content"] or "") for one in reply.json()["choices"][:1])
    except (ValueError, LookupError, TypeError):
        raise PrismError(
            f"{address} did not answer as OpenAI's chat API does. Check {arg('endpoint')}."
        ) from None


def local_writer(name: str) -> Writer:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        with quiet_transformers():
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            model = AutoModelForCausalLM.from_pretrained(
                name, trust_remote_code=False, use_safetensors=True
            )
    except Exception as error:  # the hub and transformers raise many kinds
        raise PrismError(
            f"cannot load {name} ({first_line(error)}). Check {arg('model')}."
        ) from None
    if not tokenizer.chat_template:
        raise PrismError(
            f"{name} has no chat template. Give an instruction model as {arg('model')}."
        )
    model.to(default_device())
    model = model.float() if model.device.type == "cpu" else model

    def write(prompt: str) -> str:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}],
            add_generation_prompt=True,
            return_tensors="pt",
            return_dict=True,
        ).to(model.device)
        with quiet_transformers():
            [tokens] = model.generate(**inputs, max_new_tokens=_NEW_TOKENS, do_sample=False)
        return tokenizer.decode(tokens[inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    return write
