"""Where a corpus's tokenizer comes from: trained on its text, or taken from elsewhere."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoTokenizer

from prism import limits
from prism.data.tokenizer import Tokenizer
from prism.errors import PrismError, arg, first_line
from prism.model.modeling import quiet_transformers

END_OF_TEXT = "<|endoftext|>"
_USUAL_SEPARATORS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_TEMPLATE = "chat_template.jinja"
# With the named tokens, what is kept of a tokenizer's settings. Others can name code or files.
_SETTINGS = (
    *("chat_template", "padding_side", "truncation_side", "model_max_length"),
    *("split_special_tokens", "clean_up_tokenization_spaces"),
)


def train_tokenizer(texts: Iterable[str], size: int) -> Tokenizer:
    """Byte-level BPE with no normalising, so that any text comes back from its tokens."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=64,
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return Tokenizer(backend.to_str(), END_OF_TEXT)


def existing_tokenizer(name: str) -> Tokenizer:
    """From a tokenizer.json, a folder, run or corpus that has one, or a model on the hub."""
    path = _find(name)
    try:
        settings_path = path.with_name("tokenizer_config.json")
        settings = json.loads(settings_path.read_bytes()) if settings_path.is_file() else {}
        if "prism" in settings:
            return Tokenizer.open(path.parent)
        if (template := path.with_name(_TEMPLATE)).is_file():
            settings["chat_template"] = template.read_text("utf-8")
        definition = path.read_bytes().decode("utf-8-sig")
        tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # tokenizers raises nothing more specific
        raise PrismError(
            f"{path} is not a tokenizer ({first_line(error)}). Give {arg('tokenizer')} a "
            "tokenizer.json."
        ) from None
    return _held_to_our_rules(definition, settings, bool(settings.get("chat_template")), path)


def original_tokenizer(source: Any) -> Tokenizer:
    """A pretrained model's, as transformers runs it, from a name or from transformers' own.

    transformers rebuilds some, which then split a few texts otherwise than their file says.
    """
    filed = None
    loaded = source
    if isinstance(source, str | os.PathLike):
        filed = existing_tokenizer(os.fspath(source))
        path = _find(os.fspath(source))
        if path.name != "tokenizer.json" or not path.with_name("tokenizer_config.json").is_file():
            return filed
        try:
            with quiet_transformers():
                place = path.parent if Path(source).expanduser().exists() else source
                loaded = AutoTokenizer.from_pretrained(place, trust_remote_code=False)
        except Exception as error:  # as many kinds as transformers has tokenizers
            raise PrismError(
                f"the tokenizer of {source} cannot be loaded ({first_line(error)}). Give another "
                f"with {arg('tokenizer')}."
            ) from None
    if not hasattr(loaded, "backend_tokenizer"):
        raise PrismError(f"{arg('tokenizer')} is no fast tokenizer. Give one from AutoTokenizer.")
    settings = {name: getattr(loaded, name, None) for name in _SETTINGS} | loaded.special_tokens_map
    if isinstance(templates := settings["chat_template"], dict):
        settings["chat_template"] = [{"name": k, "template": v} for k, v in templates.items()]
    tokenizer = _held_to_our_rules(loaded.backend_tokenizer.to_str(), settings, True, "tokenizer")
    if filed and filed.separator == tokenizer.separator:
        tokenizer.alias = filed.alias or filed.fingerprint
    return tokenizer


def _held_to_our_rules(
    definition: str, settings: dict[str, Any], keeps_settings: bool, name: object
) -> Tokenizer:
    backend = tokenizers.Tokenizer.from_str(definition)
    special = [t.content for t in backend.get_added_tokens_decoder().values() if t.special]
    candidates = (_token_text(settings.get("eos_token")), *_USUAL_SEPARATORS)
    end = next((text for text in candidates if text in special), END_OF_TEXT)
    has_dropout = getattr(backend.model, "dropout", None)
    if end not in special or has_dropout or backend.truncation or backend.padding:
        backend.add_special_tokens([end])
        backend.no_truncation()
        backend.no_padding()
        if has_dropout:
            backend.model.dropout = None
        definition = backend.to_str()
    probe = backend.encode("a")
    has_start = probe.special_tokens_mask[:1] == [1] and probe.tokens[0] in special
    kept = {key: settings[key] for key in _SETTINGS if settings.get(key) is not None}
    named = {key: _token_text(text) for key, text in settings.items() if key.endswith("_token")}
    kept |= {key: text for key, text in named.items() if isinstance(text, str)}
    separator = probe.tokens[0] if has_start else end
    tokenizer = Tokenizer(definition, separator, end, kept if keeps_settings else None)
    if tokenizer.size > limits.VOCABULARY:
        raise PrismError(f"{name} has over {limits.VOCABULARY:,} tokens. Use a smaller tokenizer.")
    return tokenizer


def _token_text(entry: Any) -> Any:
    return entry.get("content") if isinstance(entry, dict) else entry


def _find(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        for folder in (path, path / "model", path / "tokenizer"):
            if (folder / "tokenizer.json").is_file():
                return folder / "tokenizer.json"
        raise PrismError(f"{path} has no tokenizer.json. Save the tokenizer with save_pretrained.")
    if path.suffix == ".json" or name.startswith((".", "/", "~")):
        raise PrismError(f"{name} does not exist. Check the path given to {arg('tokenizer')}.")
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        found = Path(hf_hub_download(name, "tokenizer.json"))
        for beside in ("tokenizer_config.json", _TEMPLATE):
            with suppress(EntryNotFoundError):
                hf_hub_download(name, beside)
    except Exception as error:  # network, rights, or a name that is not one
        raise PrismError(
            f'the tokenizer "{name}" is not a path, and could not be downloaded '
            f"({first_line(error)}). Check {arg('tokenizer')}."
        ) from None
    return found
