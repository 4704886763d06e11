"""From a run's settings to the transformers config of its model."""

from typing import TYPE_CHECKING

from transformers import GPT2Config, LlamaConfig

from prism.errors import PrismError
from prism.model import PrismConfig

if TYPE_CHECKING:
    from training.config import Config


def model_config(config: "Config", vocabulary: int, separator: int) -> PrismConfig:
    model = config.model
    if model.architecture == "pretrained":
        raise PrismError(
            'model.architecture "pretrained" has no shape of its own. Give prism train the '
            "converted run in place of this config, or as --parent."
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
