"""The baseline: LoRA by plain peft and AdamW, on the tokens that PRISM would read."""

import copy
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from attribution import build_index
from benchmarks.data import Record
from prism.compute.runtime import plain_attention
from prism.data.chat import plain_template
from prism.run import Run
from training import convert, prepare
from training.data.preparing.tokenizer_choice import original_tokenizer

_BATCH = 8
_MICRO_BATCH = 4


@dataclass(frozen=True)
class Example:
    """`scored` marks the tokens that have a loss."""

    tokens: Tensor
    scored: Tensor


def examples(records: list[Record], tokenizer: str) -> list[Example]:
    with tempfile.TemporaryDirectory() as folder:
        corpus = prepare(records, Path(folder) / "corpus", tokenizer=tokenizer, holdout=0)
        found = []
        for number, (start, end) in enumerate(zip(*corpus.predicted[:2], strict=True)):
            positions = np.arange(start, end)
            is_chat = start > corpus.document_span(number)[0]
            first = corpus.tokens(positions[:1] - 1) if is_chat else [corpus.tokenizer.separator]
            tokens = np.append(first, corpus.tokens(positions))
            scored = np.append(False, corpus.in_answers(positions))
            found.append(Example(torch.from_numpy(tokens), torch.from_numpy(scored)))
    return found


def summed_losses(model: Any, batch: list[Example]) -> Tensor:
    """Of each example, under a plain model or PRISM's. Only scored tokens get logits."""
    tokens_BL = pad_sequence([one.tokens for one in batch], True).to(model.device)
    scored_BL = pad_sequence([one.scored[1:] for one in batch], True).to(model.device)
    if hasattr(model, "states"):
        states_BLD = model.states(tokens_BL[:, :-1])
        finish = model.finishing()
    else:
        states_BLD = model.base_model(tokens_BL[:, :-1], use_cache=False).last_hidden_state
        finish = model.get_output_embeddings()
    logits_TV = finish(states_BLD[scored_BL])
    losses_T = F.cross_entropy(logits_TV, tokens_BL[:, 1:][scored_BL], reduction="none")
    return losses_T.new_zeros(len(batch)).index_add(0, scored_BL.nonzero()[:, 0], losses_T)


def by_length(batch: list[Example]) -> list[np.ndarray]:
    order = np.argsort([len(one.tokens) for one in batch], kind="stable")
    return np.array_split(order, math.ceil(len(order) / _MICRO_BATCH))


@torch.no_grad()
def losses(model: Any, some: list[Example]) -> np.ndarray:
    """Each example's summed loss."""
    found = np.empty(len(some))
    for part in by_length(some):
        found[part] = summed_losses(model, [some[n] for n in part]).cpu().numpy()
    return found


def lengths(some: list[Example]) -> np.ndarray:
    return np.array([int(one.scored.sum()) for one in some])


def mean_loss(model: Any, some: list[Example]) -> float:
    return float(losses(model, some).sum() / lengths(some).sum())


def pretrained(name: str) -> Any:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).eval()


def with_adapter(name: str, rank: int, seed: int = 0) -> Any:
    torch.manual_seed(seed)
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    return inject_adapter_in_model(config, pretrained(name))


def fit(
    model: Any,
    train: list[Example],
    rate: float,
    epochs: int,
    seed: int = 0,
    objective: Callable[[np.ndarray], None] | None = None,
) -> Any:
    """`objective` runs the backward pass for a batch's numbers. By default, of its mean loss."""

    def cross_entropy(numbers: np.ndarray) -> None:
        batch = [train[n] for n in numbers]
        for part in by_length(batch):
            total = summed_losses(model, [batch[n] for n in part]).sum()
            (total / int(lengths(batch).sum())).backward()

    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, rate, weight_decay=0, fused=True)
    draw = np.random.default_rng(seed)
    count = math.ceil(len(train) / _BATCH)
    batches = [
        b for _ in range(epochs) for b in np.array_split(draw.permutation(len(train)), count)
    ]
    warmup = max(1, len(batches) // 10)
    for step, numbers in enumerate(batches):
        scale = min(1, (step + 1) / warmup) * (1 - 0.9 * step / len(batches))
        optimizer.param_groups[0]["lr"] = rate * scale
        with plain_attention:
            (objective or cross_entropy)(numbers)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model


def merged(model: Any) -> Any:
    """A copy with any adapter folded into its weights."""
    plain = copy.deepcopy(model)
    for path, module in list(plain.named_modules()):
        if isinstance(module, LoraLayer):
            module.merge()
            plain.set_submodule(path, module.get_base_layer())
    return plain


def as_run(
    model: Any, name: str, records: list[Record], epochs: int, run: Path, changes: Any = None
) -> Path:
    """A model that was tuned from `name`, as a user would bring it: converted, and indexed."""
    if not Run(run).index_path.exists():
        own = original_tokenizer(name)
        template = run.with_name("template.jinja")
        template.write_text(own.chat_template or plain_template(own))
        declared: dict[str, Any] = {"trained_on": True, "epochs": epochs, "chat_template": template}
        convert(model, records, run, tokenizer=name, base=name, changes=changes, **declared)
        build_index(run)
    return run
