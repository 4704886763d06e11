"""Writing text, with and without explanations, against transformers on the plain backbone."""

import copy
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import tokenizers
import torch
from transformers import AutoModelForCausalLM

from benchmarks.timing import interleaved_rounds, speed_against, summary
from prism.data.tokenizer import Tokenizer
from prism.lm import LanguageModel
from prism.model import PrismForCausalLM
from training.backbones import model_config

_PROMPT_TOKENS, _NEW_TOKENS = 32, 64
_TEMPERATURE = 0.8


def generation(preset: Any, device: torch.device, rounds: int) -> dict[str, Any]:
    """One sequence, from text to text, in fp32 as `prism.load` gives it. The weights are random.

    `plain` and `transformers` are both transformers' `generate`: on the stock backbone, and on the
    PRISM model itself. The second is what our own loop, `unedited`, must beat to be worth keeping.
    """
    torch.manual_seed(0)
    model = PrismForCausalLM(model_config(preset, preset.vocabulary, 0)).to(device)
    with torch.device("meta"):
        plain = AutoModelForCausalLM.from_config(model.config.text_config).eval()
    setattr(plain, plain.base_model_prefix, model.backbone)
    plain.lm_head.weight = model.lm_head.weight
    with tempfile.TemporaryDirectory() as folder:
        _numbered_words(preset.vocabulary).save(Path(folder))
        lm, fresh = (LanguageModel(model, Path(folder)) for _ in range(2))
        carried = LanguageModel(_without_residual(model), Path(folder))
    # No token ends a text, so that every contender writes as many.
    lm.corpus_tokenizer.ends = fresh.corpus_tokenizer.ends = carried.corpus_tokenizer.ends = []
    prompt = " ".join(f"w{number}" for number in range(1, _PROMPT_TOKENS))

    def stock(generator: Any, seed: int) -> str:
        inputs = torch.tensor([[0, *lm.corpus_tokenizer.encode(prompt)]], device=device)
        torch.manual_seed(seed)
        sampling = {"do_sample": True, "temperature": _TEMPERATURE, "top_k": 0}
        tokens = generator.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=_NEW_TOKENS,
            eos_token_id=None,
            **sampling,
        )
        return lm.corpus_tokenizer.decode(tokens[0, _PROMPT_TOKENS:].tolist())

    settings: dict[str, Any] = {"max_new_tokens": _NEW_TOKENS, "temperature": _TEMPERATURE}

    def first_explanation(seed: int) -> object:
        fresh._explainer = None
        return fresh.explain(prompt, seed=seed, **settings)

    writers: dict[str, Callable[..., Any]] = {
        "plain": partial(stock, plain),
        "transformers": partial(stock, model),
        "unedited": partial(lm.generate, prompt, **settings),
    }
    if len({tuple(write(seed=0).split()) for write in writers.values()}) > 1:
        raise SystemExit("the contenders wrote different texts, so their times do not compare")
    started = time.perf_counter()
    lm._current_explainer().signatures(list(range(preset.head.prototypes)))
    signatures_seconds = time.perf_counter() - started
    contenders: dict[str, Callable[..., object]] = {
        **writers,
        "explained": partial(lm.explain, prompt, **settings),
        "first_explained": first_explanation,
        "no_residual": partial(carried.generate, prompt, **settings),
    }
    times = interleaved_rounds({name: _reseeded(work) for name, work in contenders.items()}, rounds)
    return {
        "rounds": rounds,
        "tokens_per_second": {
            name: summary([_NEW_TOKENS / one for one in seconds]) for name, seconds in times.items()
        },
        "speed_against_plain": {name: speed_against(times, name, "plain") for name in times},
        "speed_against_transformers": speed_against(times, "unedited", "transformers"),
        "seconds_for_all_signatures": signatures_seconds,
    }


def _without_residual(model: PrismForCausalLM) -> PrismForCausalLM:
    """On the same weights."""
    with torch.device("meta"):
        other = PrismForCausalLM(copy.deepcopy(model.config))
    other.backbone, other.lm_head, other.head = model.backbone, model.lm_head, None
    metric_DD = torch.eye(model.config.hidden_size)
    other.set_bank(replace(model.frozen_bank(), metric_DD=metric_DD, has_residual=False))
    return other


def _reseeded(work: Callable[..., object]) -> Callable[[], object]:
    seeds = count()
    return lambda: work(seed=next(seeds))


def _numbered_words(size: int) -> Tokenizer:
    words = {"<s>": 0} | {f"w{number}": number for number in range(1, size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<s>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return Tokenizer(backend.to_str(), "<s>")
