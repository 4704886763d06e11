"""A model's folder: saving it, loading it, and placing the model on devices.

The folder holds safetensors and JSON, from which no code is ever run.
"""

import copy
import errno
import json
import statistics
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from prism.edits.edit import check_fits
from prism.errors import PrismError, first_line
from prism.model.modeling import PrismConfig, PrismForCausalLM, quiet_transformers
from prism.storage.files import damaged
from prism.storage.fingerprint import WEIGHTS, are_weights_whole, digest
from prism.storage.manifests import check_version
from prism.terminal import progress

RETRAIN = "Restore it from a copy, or train, convert or export it again into a new folder"
_MOST_PARAMETERS_IN_FP32 = 1_000_000_000
_MOST_OF_A_GPU = 0.7
_SAMPLED_ROWS = 64


def working_dtype(parameters: int, stored: torch.dtype | None) -> torch.dtype:
    """A large model stays in the precision that it is stored in."""
    return stored if stored and parameters > _MOST_PARAMETERS_IN_FP32 else torch.float32


def place(model: PrismForCausalLM, devices: list[torch.device]) -> PrismForCausalLM:
    """Deal the backbone's blocks to the devices. All else is on the first, and comes back there."""
    kinds = model.backbone._no_split_modules or ()
    blocks = [one for one in model.backbone.modules() if type(one).__name__ in kinds]
    if len(devices) == 1 or not blocks:
        return model.to(devices[0])
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    inside = {part for block in blocks for part in block.modules()}
    for module in set(model.modules()) - inside:
        module._apply(lambda tensor: tensor.to(devices[0]), recurse=False)
    for number, block in enumerate(blocks):
        # The first device gets one share less, since it holds the embeddings and the work.
        shares = 2 * len(devices) - 1
        device = devices[(number * shares // len(blocks) + 1) // 2]
        add_hook_to_module(block.to(device), AlignDevicesHook(device, io_same_device=True))
    return model


def devices_for(model: PrismForCausalLM, first: torch.device) -> list[torch.device]:
    """Every GPU, if the model would leave too little room on one."""
    if first.type != "cuda":
        return [first]
    size = sum(parameter.nbytes for parameter in model.parameters())
    if size < _MOST_OF_A_GPU * torch.cuda.get_device_properties(first).total_memory:
        return [first]
    others = (torch.device("cuda", number) for number in range(torch.cuda.device_count()))
    return list(dict.fromkeys([first, *others]))


def stored_dtype(model: PrismForCausalLM) -> torch.dtype:
    """The narrowest that holds the backbone exactly: a converted model's own."""
    weights = [*model.backbone.parameters(), *model.lm_head.parameters()]
    narrow = (torch.bfloat16, torch.float16)
    return next(
        (d for d in narrow if all(w.to(d).to(w.dtype).equal(w) for w in weights)), model.dtype
    )


def save_generation_settings(model: PrismForCausalLM, folder: Path) -> None:
    """`save_pretrained` would refuse some that models are published with."""
    model.generation_config.to_json_file(folder / "generation_config.json")


def save_model(model: PrismForCausalLM, folder: Path) -> None:
    """What `save_pretrained` writes. That would import DeepSpeed, only to see if it is in use."""
    tensors = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    if model.lm_head.weight is model.get_input_embeddings().weight:
        del tensors["lm_head.weight"]
    dtype = stored_dtype(model)
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and not name.startswith("head."):
            tensors[name] = tensor.to(torch.bfloat16 if name.startswith("memory.") else dtype)
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = config.text_config.dtype = dtype
    config.save_pretrained(folder)
    save_generation_settings(model, folder)
    header = {"format": "pt", "checksum": digest("", sorted(tensors.items()), None)}
    try:
        save_file(tensors, folder / WEIGHTS, header)
    except SafetensorError as error:
        raise OSError(errno.EIO, first_line(error), str(folder)) from None


def read_config(folder: Path) -> PrismConfig:
    path = folder / "config.json"
    try:
        settings = json.loads(path.read_bytes())
        if settings.get("model_type") != PrismConfig.model_type:
            raise PrismError(
                f"{folder} is not a PRISM model. Give a folder that prism train wrote."
            )
        check_version("model", settings.get("format_version"), path)
        # Either key can make transformers fetch and import code that the config names.
        settings.pop("quantization_config", None)
        return PrismConfig(**settings | {"attn_implementation": None})
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise damaged(path, error) from None


def weight_size(folder: Path) -> float:
    """The root mean square of a typical matrix of the backbone, judged by their first rows."""
    try:
        with safe_open(folder / WEIGHTS, "pt") as file:
            stored = [file.get_slice(k) for k in file.offset_keys() if k.startswith("backbone.")]
            rows = (one[:_SAMPLED_ROWS].float() for one in stored if len(one.get_shape()) == 2)
            return statistics.median(float(some.square().mean().sqrt()) for some in rows)
    except (SafetensorError, OSError, statistics.StatisticsError) as error:
        raise damaged(folder / WEIGHTS, error, RETRAIN) from None


def load_model(folder: Path) -> PrismForCausalLM:
    try:
        if are_weights_whole(folder) is False:
            raise damaged(folder / WEIGHTS, "its checksum is not the one recorded", RETRAIN)
        with quiet_transformers(), progress("Loading the model", None):
            config = read_config(folder)
            size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
            model, report = PrismForCausalLM.from_pretrained(
                folder,
                config=config,
                attn_implementation=None,
                dtype=working_dtype(size // 2, config.dtype),
                use_safetensors=True,
                output_loading_info=True,
            )
    except SafetensorError as error:
        raise damaged(folder / WEIGHTS, error, RETRAIN) from None
    except (OSError, RuntimeError, ValueError) as error:
        raise damaged(folder, error) from None
    # transformers would fill a missing tensor with random numbers and carry on.
    if wrong := sorted([*report["missing_keys"], *report["unexpected_keys"]]):
        raise damaged(folder, f"its weights do not fit its config, starting with {wrong[0]}")
    for edit in model.edits:
        check_fits(edit, model.config, model.fingerprint())
    return model
