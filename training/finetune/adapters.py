"""LoRA adapters, through peft: training one here, and merging one that was trained elsewhere."""

import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from prism.errors import PrismError, arg, first_line
from prism.model.modeling import PrismForCausalLM, plain_backbone, quiet_transformers
from prism.storage.files import damaged, replacing

if TYPE_CHECKING:
    from training.config.schema import LoraSettings

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
# Two sequences that start alike, on which models are compared.
PROBE = torch.tensor([[1, 2, 3, 4, 5], [1, 2, 3, 6, 7]])
# Ways to start an adapter that leave its base as it is, or change it alike at every load. The
# others change it by a random draw or by data, and the adapter's files do not hold that change.
_REPEATABLE_STARTS = {
    *("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora"),
    *("pissa", "olora", "loftq"),
}
# Of a resized embedding that was trained whole, peft saves two copies that it does not load.
_SPARE = (".modules_to_save.weight", ".original_module.weight")


@contextmanager
def quiet_peft() -> Iterator[None]:
    """peft warns of what it has set right by itself. What it cannot, we check and refuse."""
    with warnings.catch_warnings(), quiet_transformers():
        warnings.simplefilter("ignore")
        yield


def add_adapter(model: PrismForCausalLM, settings: "LoraSettings") -> Any:
    """The model's backbone gains the adapter, and its own weights freeze. Returns peft's view."""
    from peft import LoraConfig, get_peft_model

    # A mixture of experts stacks its experts' matrices in parameters, which are not layers.
    stacks = [
        name
        for name, weight in model.backbone.named_parameters()
        if weight.ndim == 3 and ".experts." in name
    ]
    if settings.modules:
        endings = tuple(f".{name}" for name in settings.modules)
        stacks = [name for name in stacks if name.endswith(endings)]
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        target_modules=settings.modules or "all-linear",
        target_parameters=stacks or None,
    )
    try:
        with quiet_peft():
            adapted = get_peft_model(plain_backbone(model), config)
    except ValueError as error:
        raise PrismError(f"{first_line(error)}. Check lora.modules.") from None
    ends = adapted.get_input_embeddings(), adapted.get_output_embeddings()
    if any(hasattr(module, "lora_A") for module in ends):
        raise PrismError("lora.modules names the embeddings or the output layer. Leave those out.")
    return adapted


def save_adapter(adapted: Any, folder: Path, base: str | None) -> None:
    with quiet_peft(), replacing(folder) as new:
        adapted.save_pretrained(new, save_embedding_layers=False)
        settings = json.loads((new / CONFIG).read_bytes()) | {"base_model_name_or_path": base}
        (new / CONFIG).write_text(json.dumps(settings, indent=1))
        (new / "README.md").unlink(missing_ok=True)


def file_of(name: str, file: str) -> Path | None:
    """Of a folder, or of a name on the hub."""
    if Path(name).is_dir():
        return Path(name) / file if (Path(name) / file).is_file() else None
    from huggingface_hub import hf_hub_download

    # Whatever is wrong with the name is reported when it is loaded as a model.
    with suppress(Exception):
        return Path(hf_hub_download(name, file))
    return None


def find_folder(name: str) -> Path | None:
    if (config := file_of(name, CONFIG)) is None:
        return None
    file_of(name, WEIGHTS)
    return config.parent


def read_settings(folder: Path) -> dict[str, Any]:
    try:
        settings = dict(json.loads((folder / CONFIG).read_bytes()))
    except (ValueError, TypeError) as error:
        raise damaged(folder / CONFIG, error) from None
    if not (folder / WEIGHTS).is_file():
        raise PrismError(
            f"{folder} has no {WEIGHTS}, and a pickled adapter could run code. Load it with peft, "
            "and save it again with save_pretrained."
        )
    if settings.get("num_virtual_tokens"):
        raise PrismError(
            f"{folder} is a {settings.get('peft_type')} adapter, which adds tokens and changes no "
            "weight. Give one that peft can merge, such as LoRA."
        )
    start = settings.get("init_lora_weights", True)
    if str(start).lower() not in _REPEATABLE_STARTS:
        raise PrismError(
            f'{folder} began by changing its base ("{start}"), and that change cannot be repeated. '
            "Where you train it, save what merge_and_unload() returns, and convert that."
        )
    return settings


def tensor_shapes(folder: Path) -> dict[str, list[int]]:
    try:
        with safe_open(folder / WEIGHTS, "pt") as file:
            return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise damaged(folder / WEIGHTS, error) from None


@torch.no_grad()
def _resize_for(base: Any, shapes: dict[str, list[int]], trained_tokens: list[int]) -> None:
    """Give the base the vocabulary that the adapter has. New rows are NaN until it fills them."""
    names = {module: name for name, module in base.named_modules()}
    ends = [names[base.get_input_embeddings()], names[base.get_output_embeddings()]]
    of_an_end = re.compile(rf"\.({'|'.join(ends)})\.(token_adapter\.)?(base_layer\.)?weight$")
    rows = len(base.get_input_embeddings().weight)
    saved = (shape[0] for name, shape in shapes.items() if of_an_end.search(name))
    size = next(saved, max([rows - 1, *trained_tokens]) + 1)
    if size != rows:
        base.resize_token_embeddings(size, mean_resizing=False)
        base.get_input_embeddings().weight[rows:] = torch.nan
        base.get_output_embeddings().weight[rows:] = torch.nan


def _untie(output: Any) -> None:
    output.weight = nn.Parameter(output.weight.detach().clone())


def with_adapter(base: Any, folder: Path, base_name: str) -> Any:
    """peft's model, if every tensor of the adapter has its place in this base."""
    from peft import PeftConfig, get_peft_model

    def misfit(cause: str) -> PrismError:
        return PrismError(
            f"{folder} does not fit {base_name} ({cause}). Name the model that it was trained on "
            f"with {arg('base')}."
        )

    try:
        with quiet_peft():
            config = PeftConfig.from_pretrained(str(folder))
            # With this set, peft imports a module that the config names.
            config.megatron_config = None
            tokens = getattr(config, "trainable_token_indices", None) or []
            tokens = next(iter(tokens.values())) if isinstance(tokens, dict) else tokens
            _resize_for(base, tensor_shapes(folder), tokens)
            if tokens and "lm_head" in (config.modules_to_save or ()):
                # TRL's recipe. peft can run it only on a model whose output layer is its own.
                _untie(base.get_output_embeddings())
                base.config.tie_word_embeddings = False
            adapted = get_peft_model(base, config)
            report = adapted.load_adapter(str(folder), "default", torch_device="cpu")
    except (RuntimeError, ValueError, TypeError, LookupError) as error:
        raise misfit(" ".join(str(error).split())[:250].rstrip(".")) from None
    if stray := [name for name in report.unexpected_keys if not name.endswith(_SPARE)]:
        raise misfit(f"the model has no place for {stray[0]}")
    if missing := report.missing_keys:
        raise misfit(f"the adapter has no {missing[0]}")
    return adapted


@torch.no_grad()
def merged(adapted: Any, name: str) -> Any:
    """A plain model that predicts as peft's does."""
    expected = adapted.eval()(input_ids=PROBE).logits.float()
    ends = adapted.get_input_embeddings(), adapted.get_output_embeddings()
    inputs, output = (getattr(one, "base_layer", one) for one in ends)
    if inputs.weight is output.weight and (inputs, output) != ends:
        # Merging into one of two tied matrices would change the other too.
        _untie(output)
    try:
        with quiet_peft():
            plain = adapted.merge_and_unload()
    except (AttributeError, NotImplementedError, ValueError) as error:
        raise PrismError(
            f"{name} cannot be merged ({first_line(error)}). Give one that can, such as LoRA."
        ) from None
    if plain.get_input_embeddings().weight.isnan().any() or expected.isnan().any():
        raise PrismError(
            f"{name} adds tokens, and does not hold all their embeddings. Save it again with "
            "save_embedding_layers=True."
        )
    error_size = (plain(input_ids=PROBE).logits.float() - expected).norm() / expected.norm()
    if not error_size < (1e-3 if plain.dtype == torch.float32 else 0.05):
        raise PrismError(
            f"{name} predicts differently once merged. Merge it yourself, and convert that model."
        )
    return plain


def plain_lora_modules(folder: Path) -> list[str] | None:
    """The names of the backbone's layers that it adapts; None if another cannot be joined to it."""
    settings = read_settings(folder)
    special = ("use_dora", "rank_pattern", "alpha_pattern", "target_parameters", "lora_bias")
    changes_base = str(settings.get("init_lora_weights")).lower() in ("pissa", "olora", "loftq")
    if settings.get("peft_type") != "LORA" or changes_base or any(map(settings.get, special)):
        return None
    names = {key.split(".")[-3] for key in tensor_shapes(folder) if key.endswith(".lora_A.weight")}
    return sorted(names - {"lm_head", "embed_out"}) or None


def join_adapters(first: Path, second: Path) -> bool:
    """Make `second`, which was trained on top of `first`, the sum of both. False if it cannot be.

    The sum of two low-rank products is one product, of their factors side by side.
    """
    settings = [read_settings(folder) for folder in (first, second)]
    ours, theirs = (load_file(folder / WEIGHTS) for folder in (first, second))
    if not theirs.keys() <= ours.keys():
        return False
    scales = [s["lora_alpha"] / s["r"] ** (0.5 if s.get("use_rslora") else 1) for s in settings]
    for key, tensor in ours.items():
        if (side := re.search(r"\.lora_(?:embedding_)?([AB])(\.weight)?$", key)) is None:
            continue
        axis = "AB".index(side[1])
        shape = list(tensor.shape)
        shape[axis] = settings[1]["r"]
        parts = tensor.float(), theirs.get(key, torch.zeros(shape)).float()
        ours[key] = torch.cat([p * s**axis for p, s in zip(parts, scales, strict=True)], axis)
    rank = settings[0]["r"] + settings[1]["r"]
    joined = settings[0] | {"r": rank, "lora_alpha": rank, "use_rslora": False}
    save_file(ours, second / WEIGHTS, {"format": "pt"})
    (second / CONFIG).write_text(json.dumps(joined, indent=1))
    return True
