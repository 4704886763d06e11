"""A backbone: a new one from a run's settings, or a pretrained one whose logits are `W z`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Config, LlamaConfig

from prism.errors import PrismError, arg, first_line
from prism.model import PrismConfig, PrismForCausalLM, quiet_transformers

if TYPE_CHECKING:
    from training.config import Config
_PROBE = [[1, 2, 3, 4, 5], [1, 2, 3, 6, 7]]
# For a model whose positions have no limit of their own.
_ASSUMED_CONTEXT = 2048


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


def load_pretrained(name: str) -> PrismForCausalLM:
    """A dense PRISM model with the same weights, in fp32. No code from `name` is run."""
    source = _download(name)
    if isinstance(source, PrismForCausalLM):
        raise PrismError(
            f"{name} is a PRISM model already. To give it a new bank, export its backbone."
        )
    problem = _why_not_plain(source)
    if problem:
        raise PrismError(
            f"{name} ({type(source).__name__}) cannot be converted: {problem}. Choose a model "
            "with a plain output layer, such as one of the GPT-2, Llama or GPT-NeoX families."
        )
    output = source.get_output_embeddings()
    is_tied = output.weight is source.get_input_embeddings().weight
    if not getattr(source.config, "max_position_embeddings", None):
        source.config.max_position_embeddings = _ASSUMED_CONTEXT
    config = PrismConfig(text_config=source.config, prototypes=0, tie_word_embeddings=is_tied)
    with torch.device("meta"):
        model = PrismForCausalLM(config)
    model.backbone = source.base_model
    model.lm_head.weight = output.weight
    return model.eval()


def _download(name: str) -> Any:
    is_path = name.startswith((".", "/", "~")) or name.count("/") > 1
    if is_path and not Path(name).is_dir():
        raise PrismError(f"{name} is not a folder. Give a model's folder, or its name on the hub.")
    try:
        with quiet_transformers():
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            if config.is_encoder_decoder or hasattr(config, "quantization_config"):
                kind = "an encoder-decoder" if config.is_encoder_decoder else "quantized"
                raise PrismError(f"{name} is {kind}. Give a causal model with plain weights.")
            # Dropout does not change a prediction, but would blur the states in later training.
            for key, value in config.to_dict().items():
                if key.endswith(("dropout", "pdrop")) and isinstance(value, float):
                    setattr(config, key, 0.0)
            source, report = AutoModelForCausalLM.from_pretrained(
                name,
                config=config,
                dtype=torch.float32,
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
def _why_not_plain(source: Any) -> str | None:
    output = source.get_output_embeddings()
    if source.config.get_text_config() is not source.config:
        return "it is made of several models"
    if type(output) is not nn.Linear or source.base_model is source:
        return "its output layer is not one matrix"
    if output.bias is not None and output.bias.any():
        return "its output layer has a bias"
    given: list[Tensor] = []

    def magnified(module: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
        # Small logits would slip under a soft cap unnoticed.
        given.extend([inputs[0], torch.linspace(-1e3, 1e3, logits.numel()).view_as(logits)])
        return given[1].clone()

    probe = torch.tensor(_PROBE)
    with output.register_forward_hook(magnified):
        logits = source(input_ids=probe).logits
    states = source.base_model(input_ids=probe).last_hidden_state
    if not given or not torch.equal(logits, given[1]):
        return "it scales or caps its logits"
    if states.shape != given[0].shape or not torch.allclose(states, given[0], atol=1e-5):
        return "it transforms the final state before its output layer"
    if not torch.allclose(states[0, :3], states[1, :3], atol=1e-4 * float(states.abs().max())):
        return "it is not causal: a token's state depends on later ones"
    return None
