"""A run's config: its keys, their defaults, and what may change when a run resumes."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from prism.errors import PrismError, arg
from training.config.files import Entry, nested, read_entries
from training.config.reading import DataOptions
from training.config.settings import (
    Count,
    Real,
    Settings,
    Whole,
    flattened,
    listed,
    path_text,
    unless_auto,
    validate,
)

# Far above real use. Below it, a job is checked against the memory that the machine has.
_LARGEST = 1 << 24


class ModelSettings(Settings):
    architecture: Literal["llama", "gpt2", "pretrained"] = "llama"
    width: Count = Field(default=128, le=_LARGEST // 16)
    layers: Count = Field(default=3, le=10_000)
    heads: Count = 4
    context: Count = Field(default=128, ge=2, le=_LARGEST)
    dropout: Real = Field(default=0.0, lt=1)
    dense: bool = False
    memory: bool = False

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        # Rotary positions turn coordinates in pairs.
        multiple = self.heads * (2 if self.architecture == "llama" else 1)
        if self.width % multiple and self.architecture != "pretrained":
            raise ValueError(f"with {self.heads} heads, width should be a multiple of {multiple}")
        return self


class HeadSettings(Settings):
    form: Literal["margin", "paper"] = "margin"
    prototypes: Count = Field(default=4096, le=_LARGEST)
    active: Count = 16
    residual: bool = True
    trained: bool = True
    inherited: bool = True
    stride: Count = 4
    r1_weight: Real = 0.1
    r2_weight: Real = 0.15
    residual_weight: Real = 0.15
    diversity_weight: Real = 0.0
    ramp_share: Real = Field(default=1.0, le=1)
    least_ramp_steps: Count = 2000
    dead_after_tokens: Count = 200_000
    reseed_every_steps: Whole = 50

    @model_validator(mode="after")
    def _some_left_out(self) -> Self:
        if self.active >= self.prototypes:
            raise ValueError(
                f"active ({self.active}) should be below prototypes ({self.prototypes})"
            )
        return self


class OptimizerSettings(Settings):
    batch_rows: Count = Field(default=16, le=_LARGEST)
    learning_rate: Real = Field(default=4e-3, gt=0)
    bank_learning_rate: Real = 3e-2
    embedding_rate_ratio: Real = Field(default=1, gt=0)
    muon: bool = False
    muon_rate_ratio: Real = Field(default=3.75, gt=0)
    muon_momentum: Real = Field(default=0.9, lt=1)
    muon_weight_decay: Real = 0.02
    warmup_share: Real = Field(default=0.05, le=1)
    decay_share: Real = Field(default=0.5, le=1)
    weight_decay: Real = 0.1
    beta1: Real = Field(default=0.9, lt=1)
    beta2: Real = Field(default=0.95, lt=1)
    epsilon: Real = Field(default=1e-8, gt=0)
    clip: Real = 1.0


class LoraSettings(Settings):
    rank: Whole = Field(default=0, le=4096)
    alpha: Real | None = None
    modules: Annotated[list[str], BeforeValidator(listed)] = Field(default=[])


class MemorySettings(Settings):
    rate: Real = Field(default=14, gt=0, le=1000)
    decay: Real = Field(default=0.6, le=1)
    tokens_per_prototype: Count = Field(default=3, le=_LARGEST)
    active: Count = Field(default=32, le=1 << 16)
    key_depth: Real = Field(default=0.5, le=1)
    key_width: Count = Field(default=256, ge=2)
    context_weight: Real = Field(default=0.6, le=100)
    blocks: Count = Field(default=4, le=10_000)


class PolishSettings(Settings):
    tokens: Whole = 1_000_000
    passes: Count = 3
    least_steps: Whole = 0
    batch_tokens: Count = 1024
    learning_rate: Real = Field(default=0.03, gt=0)
    anchor_weight: Real = 0.6
    next_token_share: Real = Field(default=0.5, le=1)
    token_prototype_share: Real = Field(default=0, le=1)


class HardwareSettings(Settings):
    zero: Annotated[Literal["auto", 0, 1, 2, 3], BeforeValidator(unless_auto(Whole))] = "auto"
    micro_batch_rows: Count = 16
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    activation_checkpointing: bool = False
    offload: Literal["none", "optimizer", "all"] = "none"
    compile: Annotated[Literal["auto", True, False], BeforeValidator(unless_auto(bool))] = "auto"
    deepspeed_json: Annotated[str | None, BeforeValidator(path_text)] = None
    timeout_minutes: Real = Field(default=15, gt=0)

    @property
    def least_zero(self) -> int:
        return {"none": 0, "optimizer": 1, "all": 3}[self.offload]

    @model_validator(mode="after")
    def _offload_needs_sharding(self) -> Self:
        if self.zero != "auto" and self.zero < (least := self.least_zero):
            raise ValueError(f'offload "{self.offload}" needs ZeRO stage {least} or higher')
        return self


class CheckpointSettings(Settings):
    every_steps: Count = 500
    keep: Count = 2


class LogSettings(Settings):
    every_steps: Count = 10
    evaluate_every_steps: Count = 500
    evaluation_tokens: Count = 50_000
    trackers: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(listed)] = Field(
        default=[]
    )


class Config(Settings):
    tokens: Count = 5_000_000
    epochs: Annotated[Real, Field(gt=0, le=1e6)] | None = None
    loss: Literal["answers", "all"] = "answers"
    seed: Whole = 0
    data: DataOptions = DataOptions()
    model: ModelSettings = ModelSettings()
    head: HeadSettings = HeadSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    lora: LoraSettings = LoraSettings()
    memory: MemorySettings = MemorySettings()
    polish: PolishSettings = PolishSettings()
    hardware: HardwareSettings = HardwareSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    log: LogSettings = LogSettings()

    @model_validator(mode="after")
    def _only_a_polished_bank_predicts(self) -> Self:
        if not (self.head.residual or self.polishes or self.model.dense):
            raise ValueError(
                'head.residual=false needs head.form "margin", and polish.tokens above 0'
            )
        return self

    @property
    def steps(self) -> int:
        """For `tokens` of running text. `DataOrder` knows them for any corpus, and for epochs."""
        return -(-self.tokens // (self.optimizer.batch_rows * self.model.context))

    @property
    def polishes(self) -> bool:
        return bool(self.polish.tokens) and not self.model.dense and self.head.form == "margin"


# These say how the work is done, not what is learned. The data is compared by its content.
_FREE_ON_RESUME = ("hardware.", "checkpoint.", "log.", "data.")
_NOT_INHERITED = ("data.", "epochs", "loss", "lora.", "head.trained", "head.inherited")


def load_config(source: str | os.PathLike[str], changes: Mapping[str, Any] | None = None) -> Config:
    """Read a preset, a YAML file, or a run's config without the keys that were for its own data.

    `changes` maps dotted keys, like "model.width", to values.
    """
    name = os.fspath(source)
    if not is_run(name):
        return _validated(read_entries(name), changes or {}, name)
    name = str(Path(name) / "config.yaml")
    entries = {
        k: entry for k, entry in read_entries(name).items() if not k.startswith(_NOT_INHERITED)
    }
    return _validated(entries, changes or {}, name)


def is_run(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and (Path(source) / "run.json").is_file()


def config_from(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> Config:
    """From dotted keys of our own, with the user's laid over them."""
    return _validated({}, {**settings, **changes}, "the settings")


def _validated(entries: dict[str, Entry], changes: Mapping[str, Any], name: str) -> Config:
    entries = entries | {key: Entry(value, f"setting {key}") for key, value in changes.items()}

    def place(key: str) -> str:
        related = (e.place for k, e in reversed(entries.items()) if f"{k}.".startswith(f"{key}."))
        return next(related, name)

    return validate(Config, nested(entries), place)


def check_unchanged(stored: dict[str, Any], config: Config, run: object) -> None:
    before = flattened(Config.model_validate(stored).model_dump())
    for key, value in flattened(config.model_dump()).items():
        is_free = key.startswith(_FREE_ON_RESUME) and key != "data.weights"
        if not is_free and before[key] != value:
            raise PrismError(
                f"{run} holds another run: its {key} is {before[key]}, not {value}. "
                f"To resume it, change that back. To start anew, choose another {arg('out')}."
            )
