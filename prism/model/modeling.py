"""A standard decoder with a prototype head, as a transformers model."""

import copy
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
    initialization,
)
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import logging as transformers_logging

from prism.edits.edit import Edit
from prism.edits.editor import Editor
from prism.edits.operations import Operation
from prism.errors import PrismError
from prism.head.bank import Bank
from prism.head.losses import FORMS, PrototypeHead
from prism.memory.memory import Memory, Reader, connect, run
from prism.model.readout import OutputLayer, Readout
from prism.run import NOT_FOR_A_MEMORY
from prism.storage.fingerprint import fingerprint, predictive
from prism.storage.manifests import FORMAT_VERSIONS, check_version
from prism.storage.migration import migrate_model

_OUTPUT_FIELDS = {field.name for field in fields(CausalLMOutputWithPast)}


def _settings(config: PreTrainedConfig) -> dict[str, Any]:
    settings = json.loads(config.to_json_string(use_diff=False))
    del settings["transformers_version"]
    return settings


class PrismConfig(PreTrainedConfig):
    """`text_config` is the backbone's own config. With no prototypes, the model is dense.

    `edits` are those of an exported model, which always apply. `fingerprints` maps the fingerprint
    of a model from format 1 to the one that it had there, by which its run and edits know it.
    `output` has the `bias`, `scale` and `cap` of an output layer that is more than a matrix.
    Without `residual`, the output layer gets the baseline plus the mixture, and not the state.
    With `memory`, which has a `Memory`'s settings, the prototypes are its own and there is no head.
    """

    model_type = "prism"
    sub_configs: ClassVar[dict[str, Any]] = {"text_config": AutoConfig}
    has_no_defaults_at_init = True

    def __init__(
        self,
        text_config: PreTrainedConfig | dict[str, Any] | None = None,
        prototypes: int = 1024,
        active: int = 16,
        form: str = "margin",
        polished: bool = False,
        edits: list[dict[str, Any]] | None = None,
        fingerprints: dict[str, str] | None = None,
        output: dict[str, Any] | None = None,
        format_version: int = FORMAT_VERSIONS["model"],
        residual: bool = True,
        memory: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        check_version("model", format_version, "this model's config.json")
        if form not in FORMS:
            raise ValueError(f"form must be one of {FORMS}, not {form!r}")
        if prototypes and not 0 < active < prototypes:
            raise ValueError(f"active must be from 1 to {prototypes - 1}, not {active}")
        if not isinstance(residual, bool) or not (residual or polished):
            raise ValueError(f"residual must be true, or false with a polished bank: {residual!r}")
        self._as_read = None
        if not isinstance(text_config, PreTrainedConfig):
            given = text_config or {"model_type": "llama"}
            text_config = AutoConfig.for_model(**copy.deepcopy(given))
            self._as_read = predictive(given), predictive(_settings(text_config))
        self.text_config: Any = text_config
        self.prototypes = prototypes
        self.active = active
        self.form = form
        self.polished = polished
        self.residual = residual
        self.memory = memory
        self.edits = edits or []
        self.fingerprints = fingerprints or {}
        self.output = output or {}
        self.format_version = format_version
        for name in ("tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id"):
            kwargs.setdefault(name, getattr(text_config, name, None))
        super().__init__(**kwargs)

    def backbone_settings(self) -> dict[str, Any]:
        """As config.json had them, unless they were changed since.

        Each release of transformers adds and renames keys, which must not change a fingerprint.
        """
        now = _settings(self.text_config)
        if self._as_read is None or predictive(now) != self._as_read[1]:
            return now
        inert = now.keys() - predictive(now).keys()
        return {key: now[key] for key in inert} | self._as_read[0]

    def to_dict(self) -> dict[str, Any]:
        settings = super().to_dict()
        del settings["_as_read"]
        return settings | {"text_config": self.backbone_settings()}

    def to_diff_dict(self) -> dict[str, Any]:
        return super().to_diff_dict() | {"text_config": self.backbone_settings()}

    # Tools that handle any causal model look for these at the top level.
    @property
    def vocab_size(self) -> int:
        return self.text_config.vocab_size

    @property
    def hidden_size(self) -> int:
        return self.text_config.hidden_size

    @property
    def max_position_embeddings(self) -> int:
        return self.text_config.max_position_embeddings


def _head(config: PrismConfig) -> PrototypeHead:
    return PrototypeHead(
        config.hidden_size, config.prototypes, config.active, config.form, config.polished
    )


class _HasKeys(Exception):
    """Ends a pass early."""


class PrismForCausalLM(PreTrainedModel, GenerationMixin):
    """With a residual the logits are `W z`, so only an edit makes it run the head."""

    config_class = PrismConfig
    base_model_prefix = "backbone"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _supports_flash_attn = True
    _supports_attention_backend = True
    _keep_in_fp32_modules_strict: ClassVar = [
        *("head.prototypes", "head.mean", "head.metric"),
        *("memory.mean", "memory.whitening", "memory.sizes", "memory.usual_gradient"),
        *("memory.keys", "memory.values"),
    ]

    def __init__(self, config: PrismConfig) -> None:
        super().__init__(config)
        self.backbone = AutoModel.from_config(config.text_config, trust_remote_code=False)
        self.lm_head = OutputLayer(
            config.hidden_size, config.vocab_size, **{"bias": False} | config.output
        )
        self.head = _head(config) if config.prototypes and not config.memory else None
        self.memory: Memory | None = None
        if config.memory:
            self.memory = Memory(
                config.hidden_size, config.prototypes, config.active, **config.memory
            )
            connect(self.backbone, self.memory.blocks)
        embedding = self.backbone.get_input_embeddings()
        name = next(name for name, module in self.named_modules() if module is embedding)
        self._tied_weights_keys = {"lm_head.weight": f"{name}.weight"}
        self.edits = tuple(Edit.from_dict(one, "an edit in config.json") for one in config.edits)
        self._bank: Bank | None = None
        self._editor: tuple[object, Editor] | None = None
        self.post_init()

    @classmethod
    def from_pretrained(cls, *arguments: Any, **settings: Any) -> Any:
        """As transformers', for a model that any release stored."""
        loaded = super().from_pretrained(*arguments, **settings)
        migrate_model(loaded[0] if settings.get("output_loading_info") else loaded)
        return loaded

    def _init_weights(self, module: nn.Module) -> None:
        # The head is the last module to draw, so a dense twin starts from the same backbone.
        if isinstance(module, PrototypeHead):
            initialization.normal_(module.prototypes)
            initialization.zeros_(module.mean)
            initialization.zeros_(module.idle_tokens)
            if module.log_temperature is not None:
                initialization.constant_(module.log_temperature, -math.log(module.active))
        else:
            super()._init_weights(module)

    def set_bank(self, bank: Bank) -> None:
        """Give the model a polished bank, in place of any that it has."""
        config = self.config
        config.prototypes = len(bank.prototypes_KD)
        config.active = bank.active
        config.form = "margin"
        config.polished = True
        config.residual = bank.has_residual
        self.head = _head(config)
        self.head.to(self.device).load_state_dict(
            {"prototypes": bank.prototypes_KD, "mean": bank.centre_D, "metric": bank.metric_DD},
            strict=False,
        )

    def set_memory(self, memory: Memory) -> None:
        """Give the model a memory, in place of its head, or of a memory on the same blocks."""
        if self.memory is None:
            connect(self.backbone, memory.blocks)
        config = self.config
        config.prototypes = len(memory.keys)
        config.active = memory.active
        config.memory = memory.settings()
        config.format_version = FORMAT_VERSIONS["model"]
        self.head = None
        self.memory = memory

    def needed_memory(self) -> Memory:
        if self.memory is None:
            raise PrismError("this model has no memory. Give a run that was trained with one.")
        return self.memory

    def get_input_embeddings(self) -> nn.Module:
        return self.backbone.get_input_embeddings()

    def set_input_embeddings(self, embeddings: nn.Module) -> None:
        self.backbone.set_input_embeddings(embeddings)

    @property
    def operations(self) -> list[Operation]:
        return [operation for edit in self.edits for operation in edit.operations]

    def run_backbone(self, reader: Reader | None = None, **inputs: Any) -> Any:
        """With the memory, if there is one. `backbone` by itself is then the base model."""
        if self.memory is None:
            return self.backbone(**inputs)
        reader = reader or self.memory.reader(self.operations)
        return run(self.backbone, self.memory, reader, inputs)

    def states(self, input_ids: Tensor, reader: Reader | None = None) -> Tensor:
        """The final states `z` of sequences that are unpadded, or padded on the right."""
        return self.run_backbone(reader, input_ids=input_ids, use_cache=False).last_hidden_state

    def memory_keys(self, input_ids: Tensor) -> Tensor:
        """Each token's key. The later blocks do not run."""

        def stop(keys_BLE: Tensor) -> Tensor:
            raise _HasKeys(keys_BLE)

        try:
            self.states(input_ids, stop)
        except _HasKeys as enough:
            return enough.args[0]
        raise PrismError("this model has no memory, and so no keys.")

    def frozen_bank(self) -> Bank:
        """A copy with no gradient. It is one object, with its keys ready, until the bank changes.

        Values are compared, since a write through `.data` or a fused optimizer leaves no trace.
        """
        if self.memory is not None:
            raise PrismError(NOT_FOR_A_MEMORY)
        if self.head is None:
            raise PrismError(
                "this is a dense model and has no prototypes. Run prism convert on it."
            )
        bank = replace(self.head.bank(), has_residual=self.config.residual)
        made = self._bank
        if made is None or not made.equals(bank):
            made = self._bank = bank.frozen()
        return made

    def editor(self) -> Editor | None:
        """Made again whenever the edits or the bank change, or move to another device.

        A memory needs none: its edits act as it is read.
        """
        if not self.edits or self.memory is not None:
            return None
        bank = self.frozen_bank()
        made = self._editor
        if made is None or made[0] != self.edits or made[1].bank is not bank:
            made = self._editor = self.edits, Editor(bank, self.operations)
        return made[1]

    def readout(self, edited: bool = True) -> Readout:
        """In fp32 and with no gradient, with the edits that are in force."""
        bank = None if self.config.residual else self.frozen_bank()
        return replace(self.lm_head.readout(), editor=self.editor() if edited else None, bank=bank)

    def finishing(self) -> Callable[[Tensor], Tensor]:
        """From the backbone's states to logits, in the model's own precision."""
        if editor := self.editor():
            return lambda states: editor.penalised(states, self.lm_head(editor(states)))
        if self.config.residual:
            return self.lm_head
        bank = self.frozen_bank()
        return lambda states: self.lm_head(bank.final(states))

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """As any causal model's. `loss` is the cross-entropy alone.

        The KV cache passes through by keyword, under the name that this transformers gives it.
        """
        kwargs.pop("return_dict", None)
        given = input_ids if input_ids is not None else inputs_embeds
        mask = attention_mask if attention_mask is not None and attention_mask.dim() == 2 else None
        if position_ids is None and mask is not None and given is not None:
            # Left to itself a backbone counts padding as positions, and results would shift.
            position_ids = (mask.long().cumsum(-1) - 1).clamp(min=0)[:, -given.shape[1] :]
        outputs = self.run_backbone(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            **kwargs,
        )
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.finishing()(outputs.last_hidden_state[:, kept])
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, vocab_size=self.config.vocab_size, **kwargs)
        passed_on = {name: outputs[name] for name in outputs.keys() & _OUTPUT_FIELDS}
        return CausalLMOutputWithPast(loss=loss, logits=logits, **passed_on)

    def fingerprint(self) -> str:
        """Names this model: its backbone's config, and all its weights as bf16 has them."""
        config = self.config
        head = f"{config.form} {config.active}"
        if not config.residual:
            head += " no residual"
        if config.memory:
            head += json.dumps(config.memory, sort_keys=True)
        if config.output:
            head += json.dumps(config.output, sort_keys=True)
        current = fingerprint(head, config.backbone_settings(), self.state_dict())
        return config.fingerprints.get(current, current)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """No progress bars or load reports; what matters in them is raised as an error."""
    bars = transformers_logging.is_progress_bar_enabled()
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.disable_progress_bar()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if bars:
            transformers_logging.enable_progress_bar()


def model_from_weights(config: PrismConfig, weights: dict[str, Tensor]) -> PrismForCausalLM:
    """It takes these tensors as its own, so no second copy is made."""
    with quiet_transformers():
        return PrismForCausalLM.from_pretrained(
            None, config=config, state_dict=weights, dtype=torch.float32
        )


def plain_backbone(model: PrismForCausalLM, is_tied: bool | None = None) -> Any:
    """The model as its own family's class, on the same weights."""
    config = copy.deepcopy(model.config.text_config)
    if is_tied is None:
        is_tied = model.lm_head.weight is model.get_input_embeddings().weight
    config.tie_word_embeddings = is_tied
    with torch.device("meta"):
        plain = AutoModelForCausalLM.from_config(config, trust_remote_code=False, dtype=model.dtype)
    setattr(plain, plain.base_model_prefix, model.backbone)
    output: Any = plain.get_output_embeddings()
    weight = model.lm_head.weight
    if not is_tied and weight is model.get_input_embeddings().weight:
        weight = torch.nn.Parameter(weight.detach().clone())
    output.weight = weight
    output.bias = model.lm_head.bias
    return plain


AutoConfig.register(PrismConfig.model_type, PrismConfig)
AutoModelForCausalLM.register(PrismConfig, PrismForCausalLM)
