"""A backbone: a new one from a run's settings, or a pretrained one from elsewhere."""

import copy
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GPT2Config,
    LlamaConfig,
)

from prism.errors import PrismError, arg, first_line
from prism.model.folder import working_dtype
from prism.model.modeling import PrismConfig, PrismForCausalLM, quiet_transformers
from prism.storage.files import damaged
from prism.terminal import log, progress
from training.finetune import adapters
from training.finetune.adapters import PROBE, file_of, merged

if TYPE_CHECKING:
    from training.config.schema import Config

# For a model whose positions have no limit of their own.
_ASSUMED_CONTEXT = 2048
# Fine-tuning leaves a matrix at a cosine of over 0.9 to its start, and two trainings are near 0.
_LEAST_COSINE_TO_A_BASE = 0.5
_CHECKPOINT = "checkpoint-*[0-9]"


def model_config(config: "Config", vocabulary: int, separator: int) -> PrismConfig:
    model = config.model
    if model.architecture == "pretrained":
        raise PrismError(
            'model.architecture "pretrained" has no shape of its own. Give prism train the '
            f"converted run in place of this config, or as {arg('parent')}."
        )
    shared = {
        "vocab_size": vocabulary,
        "bos_token_id": separator,
        "eos_token_id": separator,
        "tie_word_embeddings": True,
        # The usual 0.02 at GPT-2's widths, and more for a narrow model.
        "initializer_range": (0.4 / model.width) ** 0.5,
    }
    if model.architecture == "gpt2":
        backbone = GPT2Config(
            n_embd=model.width,
            n_layer=model.layers,
            n_head=model.heads,
            n_positions=model.context,
            # GPT-2's own approximation of GELU, as one fused operation.
            activation_function="gelu_pytorch_tanh",
            **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), model.dropout),
            **shared,
        )
    else:
        backbone = LlamaConfig(
            hidden_size=model.width,
            intermediate_size=32 * -(-model.width * 8 // (3 * 32)),
            num_hidden_layers=model.layers,
            num_attention_heads=model.heads,
            max_position_embeddings=model.context,
            attention_dropout=model.dropout,
            **shared,
        )
    return PrismConfig(
        text_config=backbone,
        prototypes=0 if model.dense else config.head.prototypes,
        active=config.head.active,
        form=config.head.form,
    )


@dataclass(frozen=True)
class Pretrained:
    """A dense PRISM model with a source's weights, and where that source's tokenizer is.

    `base` is what an adapter for it would name; None if it is not stored anywhere as it is.
    `epochs` is how long a Trainer says that it trained the source. If that is an `adapter`, in this
    folder, `tuned_from` is its base, with the revision.
    """

    model: PrismForCausalLM
    tokenizer: str | None
    base: str | None = None
    epochs: float | None = None
    adapter: Path | None = None
    tuned_from: tuple[str, str | None] | None = None


def source_name(source: Any) -> str:
    is_named = isinstance(source, str | os.PathLike)
    return os.fspath(source) if is_named else f"a {type(source).__name__} in memory"


def load_pretrained(source: Any, base: Any = None) -> Pretrained:
    """From a name on the hub, a folder, or a model in memory. No code from a name is run."""
    name = source_name(source)
    if not isinstance(source, str | os.PathLike):
        plain = _from_memory(source)
        return Pretrained(_as_prism(plain, name), plain.config.name_or_path or None)
    place = _latest_output(os.path.expanduser(name))  # noqa: PTH111
    if (adapter := adapters.find_folder(place)) is None:
        plain = _download(place)
        stored = str(Path(place).resolve()) if Path(place).is_dir() else place
        # An adapter for the text model alone would not fit the wrapper that is stored there.
        base = None if _is_wrapper(plain.config) else stored
        tokenizer = _tokenizer_with(place) or place
        return Pretrained(_as_prism(plain, name), tokenizer, base, _trainers_epochs(place))
    settings = adapters.read_settings(adapter)
    if not isinstance(base, str | os.PathLike | None):
        raise PrismError(f"{name} is a stored adapter. Give {arg('base')} as a name or a folder.")
    named = os.fspath(base or settings.get("base_model_name_or_path") or "")
    remedy = f"Name the model that it was trained on, with plain weights, by {arg('base')}."
    if not named:
        raise PrismError(f"{name} is an adapter that names no base model. {remedy}")
    tuned_from = os.path.expanduser(named), None if base else settings.get("revision")  # noqa: PTH111
    try:
        plain = _download(*tuned_from)
    except PrismError as error:
        cause = str(error).rpartition(". ")[0]
        raise PrismError(f"{name} is an adapter, and its base {cause}. {remedy}") from None
    if not any("language_model" in tensor for tensor in adapters.tensor_shapes(adapter)):
        plain = _text_model(plain, named)
    plain = merged(adapters.with_adapter(plain, adapter, named), name)
    tokenizer = _tokenizer_with(place) or named
    epochs = _trainers_epochs(place)
    return Pretrained(_as_prism(plain, name), tokenizer, None, epochs, adapter, tuned_from)


def load_base_of(source: Pretrained, given: Any) -> tuple[PrismForCausalLM, str] | None:
    """The model before fine-tuning, and its name: the one that is given, or an adapter's own."""
    if source.tuned_from is not None:
        name = source.tuned_from[0]
        base = _as_prism(_download(*source.tuned_from), name)
    elif given is None:
        return None
    else:
        name, base = source_name(given), load_pretrained(given).model
        _check_tuned_from(source.model, base, name)
    _match_vocabulary(base, source.model.config.vocab_size)
    return base.requires_grad_(False), name


@torch.no_grad()
def _check_tuned_from(model: PrismForCausalLM, base: PrismForCausalLM, name: str) -> None:
    """Any unrelated model would do worse on the records, and so pass for a base."""
    ours, theirs = (
        [p for p in one.backbone.parameters() if p is not one.get_input_embeddings().weight]
        for one in (model, base)
    )
    if [one.shape for one in ours] == [one.shape for one in theirs]:
        pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if a.ndim > 1]
        cosines = [
            torch.cosine_similarity(a.flatten().float(), b.flatten().float(), 0) for a, b in pairs
        ]
        if torch.stack(cosines).median() > _LEAST_COSINE_TO_A_BASE:
            return
    raise PrismError(
        f"the model was not fine-tuned from {name}: their weights are unrelated. Give "
        f"{arg('base')} the model that its training started from."
    )


@torch.no_grad()
def _match_vocabulary(base: PrismForCausalLM, size: int) -> None:
    """A token that fine-tuning added reads as the mean token, and is predicted as that one is."""
    embedding, output = base.get_input_embeddings(), base.lm_head
    parameters: set[Any] = {embedding.weight, output.weight, output.bias}
    for parameter in parameters - {None}:
        added = parameter.mean(0, keepdim=True).expand(
            max(0, size - len(parameter)), *parameter.shape[1:]
        )
        parameter.data = torch.cat([parameter[:size], added])
    base.config.text_config.vocab_size = size


def _tokenizer_with(place: str) -> str | None:
    """Where a model's tokenizer was saved: beside it, or in the folder above its checkpoint."""
    places = [place]
    if Path(place).is_dir() and Path(place).resolve().match(_CHECKPOINT):
        places.append(str(Path(place).resolve().parent))
    files = ("tokenizer.json", "tokenizer_config.json")
    return next((one for one in places if any(file_of(one, file) for file in files)), None)


def _trainers_epochs(place: str) -> float | None:
    """A Trainer keeps its state in each checkpoint, and not always beside the final model."""
    for folder in filter(None, (Path(place), _last_checkpoint(Path(place)))):
        if (path := folder / "trainer_state.json").is_file():
            try:
                return float(json.loads(path.read_bytes()).get("epoch") or 0) or None
            except (ValueError, TypeError, AttributeError) as error:
                raise damaged(path, error, "Restore it, or remove it") from None
    return None


def _last_checkpoint(folder: Path) -> Path | None:
    saved = filter(_holds_model, folder.glob(_CHECKPOINT))
    return max(saved, key=lambda path: (len(path.name), path.name), default=None)


def _latest_output(name: str) -> str:
    """A Trainer's folder may hold nothing but its checkpoints."""
    if not Path(name).is_dir() or _holds_model(Path(name)):
        return name
    if last := _last_checkpoint(Path(name)):
        log.info(f"Converting its last checkpoint, {last}.")
        return str(last)
    raise PrismError(
        f"{name} holds no model, adapter or checkpoint. Give a folder that save_pretrained or a "
        "Trainer wrote."
    )


def _holds_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() or (folder / adapters.CONFIG).is_file()


def _from_memory(source: Any) -> Any:
    """A copy, so that the caller's own model is left as it is."""
    if not isinstance(source, nn.Module) or not hasattr(source, "get_output_embeddings"):
        raise PrismError(f"cannot convert a {type(source).__name__}. Give a transformers model.")
    if hasattr(source.config, "quantization_config") or any(p.is_meta for p in source.parameters()):
        raise PrismError("this model is quantized or offloaded. Save it, and convert its folder.")
    from accelerate.hooks import remove_hook_from_submodules

    # Weights are copied straight to the CPU: a GPU may have no room for a second copy.
    copies = {id(p): nn.Parameter(p.detach().to("cpu", copy=True)) for p in source.parameters()}
    plain: Any = copy.deepcopy(source, copies)
    remove_hook_from_submodules(plain)
    # A Trainer leaves a forward that casts to its own precision.
    for name in ("forward", "_original_forward"):
        vars(plain).pop(name, None)
    plain.to("cpu", working_dtype(plain.num_parameters(), plain.dtype)).eval()
    if hasattr(plain, "merge_and_unload"):
        plain = merged(plain, "its adapter")
    elif getattr(plain, "_hf_peft_config_loaded", False):
        raise PrismError("this model holds an adapter. Give it as a PeftModel, or its folder.")
    _without_dropout(plain.config)
    return plain


def _without_dropout(config: Any) -> None:
    """Dropout does not change a prediction, but would blur the states in later training."""
    config = config.get_text_config()
    for key, value in config.to_dict().items():
        if key.endswith(("dropout", "pdrop")) and isinstance(value, float):
            setattr(config, key, 0.0)


def _is_wrapper(config: Any) -> bool:
    """Whether it joins a text model to encoders of images or sound."""
    return config.get_text_config() is not config


@torch.no_grad()
def _text_model(source: Any, name: str) -> Any:
    """The causal model inside a wrapper, on the same weights, if it predicts text alike."""
    if not _is_wrapper(source.config):
        return source
    refusal = PrismError(
        f"{name} ({type(source).__name__}) is made of several models, and its text model does not "
        "predict the same alone. Choose one that does, such as Gemma 3 or Mistral Small."
    )
    try:
        with torch.device("meta"), quiet_transformers():
            config = source.config.get_text_config()
            plain = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except ValueError:
        raise refusal from None
    setattr(plain, plain.base_model_prefix, source.get_decoder())
    plain.set_output_embeddings(source.get_output_embeddings())
    plain.generation_config = source.generation_config
    expected, found = (model(input_ids=PROBE).logits for model in (source, plain.eval()))
    if found.shape != expected.shape or not found.allclose(expected, atol=1e-5):
        raise refusal
    log.info(f"Only the text model of {name} is kept.")
    return plain


def _as_prism(source: Any, name: str) -> PrismForCausalLM:
    if isinstance(source, PrismForCausalLM):
        raise PrismError(
            f"{name} is a PRISM model already. To give it a new bank, export its backbone."
        )
    source = _text_model(source, name)
    if isinstance(output := _output_settings(source), str):
        raise PrismError(
            f"{name} ({type(source).__name__}) cannot be converted: {output}. Choose a causal "
            "model, such as one of the Llama, Qwen, Gemma or GPT-2 families."
        )
    layer = source.get_output_embeddings()
    is_tied = layer.weight is source.get_input_embeddings().weight
    if not getattr(source.config, "max_position_embeddings", None):
        source.config.max_position_embeddings = _ASSUMED_CONTEXT
    config = PrismConfig(
        text_config=source.config, prototypes=0, output=output, tie_word_embeddings=is_tied
    )
    with torch.device("meta"), quiet_transformers():
        model = PrismForCausalLM(config)
    model.backbone = source.base_model
    model.generation_config = source.generation_config
    model.lm_head.weight = layer.weight
    model.lm_head.bias = layer.bias
    return model.requires_grad_().eval()


def _download(name: str, revision: str | None = None) -> Any:
    is_path = name.startswith((".", "/", "~")) or name.count("/") > 1
    if is_path and not Path(name).is_dir():
        raise PrismError(f"{name} is not a folder. Give a model's folder, or its name on the hub.")
    try:
        with quiet_transformers(), progress("Loading the model", None):
            config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
            if config.is_encoder_decoder or hasattr(config, "quantization_config"):
                kind = "an encoder-decoder" if config.is_encoder_decoder else "quantized"
                raise PrismError(f"{name} is {kind}. Give a causal model with plain weights.")
            _without_dropout(config)
            auto: Any = AutoModelForCausalLM
            if _is_wrapper(config) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
                auto = AutoModelForImageTextToText
            with torch.device("meta"):
                shape = auto.from_config(copy.deepcopy(config), trust_remote_code=False)
            source, report = auto.from_pretrained(
                name,
                config=config,
                revision=revision,
                dtype=working_dtype(shape.num_parameters(), config.dtype),
                trust_remote_code=False,
                use_safetensors=True,
                output_loading_info=True,
            )
    except PrismError:
        raise
    except Exception as error:  # network, rights, an unknown architecture, damaged weights
        raise PrismError(
            f"{name} cannot be loaded as a causal model ({first_line(error)}). Give a folder or a "
            "hub name with safetensors weights, of an architecture that transformers knows."
        ) from None
    if missing := sorted(report["missing_keys"]):
        raise PrismError(f"{name} has no weights for {missing[0]}. Give a whole causal model.")
    return source.eval()


@torch.no_grad()
def _output_settings(source: Any) -> dict[str, Any] | str:
    """What the model does besides multiplying by a matrix; or why a readout cannot do the same.

    Families name these settings differently, so they are found by a probe.
    """
    layer = source.get_output_embeddings()
    if type(layer) is not nn.Linear or source.base_model is source:
        return "its output layer is not one matrix"
    given: list[Tensor] = []

    def replaced(module: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
        # From far below any cap to far above it.
        given.extend([inputs[0], torch.logspace(-6, 6, logits.numel()).double().view_as(logits)])
        return given[1].clone()

    with layer.register_forward_hook(replaced):
        logits = source(input_ids=PROBE, use_cache=False).logits.double().flatten()
    states = source.base_model(input_ids=PROBE, use_cache=False).last_hidden_state
    if not given or states.shape != given[0].shape or not states.allclose(given[0], atol=1e-5):
        return "it transforms the final state before its output layer"
    rounding = max(1e-4, 4 * torch.finfo(states.dtype).eps)
    if not states[0, :3].allclose(states[1, :3], atol=rounding * float(states.abs().max())):
        return "it is not causal: a token's state depends on later ones"
    raw = given[1].flatten()
    scale, largest = (float(f"{value:.7g}") for value in (logits[0] / raw[0], logits[-1]))
    cap = largest if largest < 0.5 * scale * raw[-1] else None
    if not logits.allclose(cap * (scale * raw / cap).tanh() if cap else scale * raw, rtol=1e-4):
        return "it transforms its logits by more than a scale and a cap"
    settings = {"bias": layer.bias is not None, "scale": scale != 1 and scale, "cap": cap}
    return {name: value for name, value in settings.items() if value}
