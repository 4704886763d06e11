"""Digests of a model: the fingerprint that edits and indexes name, and its weights' checksum."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor

WEIGHTS = "model.safetensors"
# Keys of a backbone's config that change no prediction.
_INERT = {
    *("architectures", "dtype", "torch_dtype", "transformers_version", "use_cache", "return_dict"),
    *("output_attentions", "output_hidden_states", "id2label", "label2id", "problem_type"),
    *("initializer_range", "task_specific_params", "tie_word_embeddings", "auto_map"),
}


def predictive(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in settings.items()
        if key not in _INERT
        and not key.startswith("_")
        and not key.endswith(("_token_id", "dropout", "pdrop"))
    }


def digest(start: str, tensors: Iterable[tuple[str, Tensor]], dtype: torch.dtype | None) -> str:
    """Of tensors in the order of their names, cast to `dtype` or as they are."""
    result = xxhash.xxh3_128(start.encode())
    for name, tensor in tensors:
        result.update(name.encode())
        values = tensor.detach().to("cpu", dtype).contiguous().flatten()
        result.update(values.view(torch.uint8).numpy().data)
    return result.hexdigest()


def fingerprint(head: str, backbone: dict[str, Any], weights: dict[str, Tensor]) -> str:
    """Weights count as bf16 has them, so that a model cast to it is still the same model."""
    start = head + json.dumps(predictive(backbone), sort_keys=True)
    return digest(start, sorted(weights.items()), torch.bfloat16)


def are_weights_whole(folder: Path) -> bool | None:
    """None if the file has no checksum. It stands in the file's own header, so weights that
    another tool wrote in their place are not taken for damaged ones."""
    if not (folder / WEIGHTS).exists():
        return None
    with safe_open(folder / WEIGHTS, "pt") as file:
        if (expected := (file.metadata() or {}).get("checksum")) is None:
            return None
        tensors = ((name, file.get_tensor(name)) for name in sorted(file.keys()))
        return digest("", tensors, None) == expected
