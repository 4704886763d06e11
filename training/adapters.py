"""LoRA adapters, through peft: training one here, and merging one that was trained elsewhere."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from prism.errors import PrismError, arg, first_line
from prism.model import PrismForCausalLM, plain_backbone, quiet_transformers
from prism.storage import damaged, replacing

if TYPE_CHECKING:
    from training.config import LoraSettings

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PROBE = torch.tensor([[1, 2, 3, 4, 5], [1, 2, 3, 6, 7]])


@contextmanager
def quiet_peft() -> Iterator[None]:
    """peft warns of what it has set right by itself. What it cannot, we check and refuse."""
    with warnings.catch_warnings(), quiet_transformers():
        warnings.simplefilter("ignore")
        yield


def add_adapter(model: PrismForCausalLM, settings: "LoraSettings") -> Any:
    """The model's backbone gains the adapter, and its own weights freeze. Returns peft's view."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        target_modules=settings.modules or "all-linear",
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


def adapter_folder(name: str) -> Path | None:
    if (config := file_of(name, CONFIG)) is None:
        return None
    file_of(name, WEIGHTS)
    return config.parent


def adapter_settings(folder: Path) -> dict[str, Any]:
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
    return settings


def with_adapter(base: Any, folder: Path, base_name: str) -> Any:
    """peft's model, if every tensor of the adapter has its place in this base."""
    from peft import PeftConfig, get_peft_model

    def misfit(cause: str) -> PrismError:
        return PrismError(
            f"{folder} does not fit {base_name} ({cause}). Name the model that it was trained on "
            f"with {arg('base')}."
        )

    try:
        with safe_open(folder / WEIGHTS, "pt") as file:
            shapes = [file.get_slice(name).get_shape() for name in file.keys()]  # noqa: SIM118
    except SafetensorError as error:
        raise damaged(folder / WEIGHTS, error) from None
    rows, width = base.get_input_embeddings().weight.shape
    try:
        with quiet_peft():
            # If tokens were added, the adapter holds the whole of the larger embeddings.
            if sizes := {s[0] for s in shapes if s[1:] == [width] and rows < s[0] < 1.5 * rows}:
                base.resize_token_embeddings(max(sizes), mean_resizing=False)
            config = PeftConfig.from_pretrained(str(folder))
            # With this set, peft imports a module that the config names.
            config.megatron_config = None
            adapted = get_peft_model(base, config)
            report = adapted.load_adapter(str(folder), "default", torch_device="cpu")
    except (RuntimeError, ValueError, TypeError, KeyError) as error:
        raise misfit(" ".join(str(error).split())[:250].rstrip(".")) from None
    if stray := report.unexpected_keys:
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
        output.weight = nn.Parameter(output.weight.clone())
    try:
        with quiet_peft():
            plain = adapted.merge_and_unload()
    except (AttributeError, NotImplementedError, ValueError) as error:
        raise PrismError(
            f"{name} cannot be merged ({first_line(error)}). Give one that can, such as LoRA."
        ) from None
    error_size = (plain(input_ids=PROBE).logits.float() - expected).norm() / expected.norm()
    if not error_size < (1e-3 if plain.dtype == torch.float32 else 0.05):
        raise PrismError(
            f"{name} predicts differently once merged. Merge it yourself, and convert that model."
        )
    return plain
