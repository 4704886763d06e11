"""The settings with which a pretrained model is converted, and a finished run is fine-tuned."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prism.errors import PrismError, arg
from prism.model.folder import read_config, weight_size
from prism.run import Run
from training.config.schema import Config, config_from, is_run, load_config
from training.config.settings import flattened

# Most pretrained models read far more, which would make every pass over a corpus slow.
SEQUENCE_TOKENS = 512
# With fewer tokens than this for each, a prototype would only repeat one state.
_FEWEST_TOKENS_PER_PROTOTYPE = 16
CONVERTING = {
    "head.prototypes": 4096,
    "polish.tokens": 300_000,
    "polish.passes": 2,
    "polish.learning_rate": 0.1,
    "polish.batch_tokens": 2048,
    "log.evaluation_tokens": 10_000,
}
# What each of `convert`'s budgets changes.
BUDGETS: dict[str, dict[str, Any]] = {
    "quick": {},
    "thorough": {
        "head.prototypes": 16_384,
        "head.active": 32,
        "polish.tokens": 600_000,
        "polish.passes": 3,
        "polish.token_prototype_share": 0.85,
    },
}
# Not used in converting: the run's config.yaml is also the recipe for training it further.
FINE_TUNING = {
    "tokens": 1_000_000,
    "optimizer.learning_rate": 5e-5,
    "optimizer.bank_learning_rate": 1e-3,
    "optimizer.batch_rows": 8,
    "hardware.micro_batch_rows": 2,
    "head.reseed_every_steps": 0,
}
# Every record is meant to be learned, so none is held out. A memory's steps are few and large.
MEMORY = {
    "model.memory": True,
    "model.dense": False,
    "epochs": 4,
    "data.holdout": 0,
    "hardware.micro_batch_rows": 4,
    "checkpoint.every_steps": 16,
    "checkpoint.keep": 1,
    "log.every_steps": 4,
    "log.evaluation_tokens": 1000,
}
_MEMORY_KEYS = (
    *("memory.", "data.", "log.", "checkpoint.", "epochs", "loss", "seed", "model.context"),
    *("hardware.micro_batch_rows", "hardware.precision", "hardware.timeout_minutes"),
)
# So that one very long conversation does not decide the memory that a step needs.
_LONGEST_CONVERSATION = 2048
# An adapter learns more slowly than all the weights do.
_LORA_RATE = 1e-3
# Adam moves each weight by about the rate, whatever its size, and sizes differ tenfold by model.
_RATE_PER_WEIGHT = 1e-3
_HIGHEST_RATE = 2e-4
# A small set gets more epochs, so that it has about this many steps to be learned in.
_STEPS = 125
_FEWEST_EPOCHS = 2
_MOST_EPOCHS = 10


def supported_prototypes(config: Config, tokens: int) -> int:
    """The largest bank that a corpus of so many tokens can fill."""
    read = min(config.polish.tokens, tokens)
    return max(2 * config.head.active, read // _FEWEST_TOKENS_PER_PROTOTYPE)


def outgrows_bank(parent: Run, config: Config, tokens: int) -> bool:
    """Whether a short text set the size of a converted model's bank, and this text is no shorter.

    A new bank is then more faithful than the old one moved.
    """
    if not parent.is_pretrained():
        return False
    before = (parent.fitted() or parent.exposures())[-1].corpus.train_tokens
    size = parent.finished_manifest()["config"]["head"]["prototypes"]
    return supported_prototypes(config, before) <= size <= supported_prototypes(config, tokens)


def for_conversations(summary: Mapping[str, Any], longest: int) -> dict[str, Any]:
    """`summary` is the corpus's, and `longest` the most that the model reads."""
    context = min(max(SEQUENCE_TOKENS, summary["longest_conversation"]), _LONGEST_CONVERSATION)
    return {
        "model.context": min(context, longest),
        "polish.batch_tokens": 1024,
        "polish.least_steps": 80,
        "log.evaluation_tokens": 4000,
    }


def conversation_rate(model: Path) -> float:
    """To one digit, so that every machine settles on the same config."""
    return min(float(f"{_RATE_PER_WEIGHT * weight_size(model):.0e}"), _HIGHEST_RATE)


def for_memory(has_conversations: bool, longest: int) -> dict[str, Any]:
    """None of it depends on the records' number or lengths, which adding and forgetting change.

    Answers are to be kept, so they get many prototypes. Running text is mostly a manner to take on,
    and with as many it is learned by heart, which undoes the gain on other such text.
    """
    context = _LONGEST_CONVERSATION if has_conversations else SEQUENCE_TOKENS
    return {
        "model.context": min(context, longest),
        "memory.tokens_per_prototype": 3 if has_conversations else 16,
        "memory.rate": 14 if has_conversations else 10,
    }


def check_for_memory(config: Config, changes: Mapping[str, Any], is_added: bool) -> None:
    """Refuse the settings that a memory would ignore, or that its earlier rows would not share."""
    for key in changes:
        if not key.startswith(_MEMORY_KEYS) or key == "data.weights":
            raise PrismError(
                f"{key} does not apply to a memory, which trains no weights. Leave it out."
            )
        if is_added and key.startswith(("memory.", "loss")):
            raise PrismError(
                f"{key} cannot change when records are added to a memory. Leave it out, or train "
                "the base model on all the records."
            )
    if not config.epochs or config.epochs % 1:
        raise PrismError(f"a memory makes whole passes. Give {arg('epochs')} a whole number.")


def _with_defaults(config: Config, recipe: dict[str, Any], changes: Mapping[str, Any]) -> Config:
    """The recipe replaces the config's values, and the user's own changes replace both."""
    return config_from(flattened(config.model_dump()) | recipe, changes)


@dataclass(frozen=True)
class Request:
    """A training job as it is known before its data is read.

    `continued` is the run that was given in place of a config. Only then does the data set any
    keys, and never those in `changes`, which are the user's own.
    """

    config: Config
    parent: Run | None = None
    continued: Run | None = None
    changes: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        source: Config | str | os.PathLike[str],
        changes: Mapping[str, Any] | None = None,
        parent: str | os.PathLike[str] | None = None,
    ) -> "Request":
        changes = dict(changes or {})
        if changes.get("tokens") is not None:
            if changes.get("epochs") is not None:
                raise PrismError(f"give {arg('tokens')} or {arg('epochs')}, not both.")
            changes["epochs"] = None
        parent_run = None if parent is None else Run(parent)
        if isinstance(source, Config):
            return cls(_with_defaults(source, {}, changes), parent_run)
        config = load_config(source, changes)
        if not is_run(source):
            return cls(config, parent_run)
        continued = Run(source)
        config = _with_defaults(config, _for_parent(config, continued), changes)
        return cls(config, parent_run or continued, continued, changes)

    def config_for(self, summary: Mapping[str, Any]) -> Config:
        """The run's config, given its corpus's summary."""
        if self.continued is None:
            return self.config
        recipe = _for_corpus(self.config, self.continued, summary)
        return _with_defaults(self.config, recipe, self.changes)


def _for_parent(config: Config, parent: Run) -> dict[str, Any]:
    before = Config.model_validate(parent.finished_manifest()["config"])
    recipe: dict[str, Any] = {}
    if parent.is_pretrained() and (before.lora.rank or not before.head.trained):
        # The parent's own rate was for an adapter, or for conversations.
        recipe |= FINE_TUNING
    if config.lora.rank:
        recipe |= {"optimizer.learning_rate": _LORA_RATE, "optimizer.weight_decay": 0}
        recipe["optimizer.muon"] = False
        recipe["head.trained"] = not config.polishes
    return recipe


def _for_corpus(config: Config, parent: Run, summary: Mapping[str, Any]) -> dict[str, Any]:
    has_conversations = bool(summary.get("conversations"))
    recipe: dict[str, Any] = {}
    if has_conversations:
        epochs = math.ceil(_STEPS * config.optimizer.batch_rows / summary["documents"])
        recipe["epochs"] = min(max(epochs, _FEWEST_EPOCHS), _MOST_EPOCHS)
    if has_conversations and parent.is_pretrained():
        recipe |= for_conversations(summary, read_config(parent.model_path).max_position_embeddings)
        rate = _LORA_RATE if config.lora.rank else conversation_rate(parent.model_path)
        recipe["optimizer.learning_rate"] = rate
        recipe["hardware.micro_batch_rows"] = 4
    if (has_conversations or config.lora.rank) and config.polishes:
        # The backbone then learns just as it would with no bank, and the bank follows afterwards.
        recipe["head.trained"] = False
        tokens = summary.get("tokens", 0) - summary.get("heldout_tokens", 0)
        if outgrows_bank(parent, config, tokens):
            grown = min(supported_prototypes(config, tokens), int(CONVERTING["head.prototypes"]))
            recipe["head.prototypes"] = max(config.head.prototypes, grown)
    return recipe
