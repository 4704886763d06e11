"""A tokenizer held to our rules: nothing truncated, nothing added, and text that stays text."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import tokenizers

from prism.storage import damaged


def _byte_of_character() -> dict[str, int]:
    """Byte-level vocabularies keep visible bytes as they are, and move the rest above 255."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = sorted(set(range(256)) - set(visible))
    return {chr(byte): byte for byte in visible} | {
        chr(256 + rank): byte for rank, byte in enumerate(hidden)
    }


class Tokenizer:
    """`separator` ends every document, and so also stands before every prompt.

    Where a pretrained model expects a start token, that is the separator, and `end_text` is the
    other token with which it ends a document.
    """

    def __init__(self, definition: str, separator_text: str, end_text: str | None = None) -> None:
        self._definition = definition
        self.separator_text = separator_text
        self._end_text = end_text or separator_text
        self.backend = tokenizers.Tokenizer.from_str(definition)
        self.backend.no_truncation()
        self.backend.no_padding()
        # A document that mentions "<|endoftext|>" has not ended.
        self.backend.encode_special_tokens = True
        self.separator = self._token_named(separator_text)
        self.ends = sorted({self.separator, self._token_named(self._end_text)})

    @cached_property
    def fingerprint(self) -> str:
        import xxhash

        return xxhash.xxh3_128_hexdigest((self.separator_text + self._definition).encode())

    def _token_named(self, text: str) -> int:
        token = self.backend.token_to_id(text)
        if token is None:
            raise ValueError(f"it has no token {text}")
        return token

    @classmethod
    def open(cls, folder: Path) -> "Tokenizer":
        try:
            settings = json.loads((folder / "tokenizer_config.json").read_bytes())
            definition = (folder / "tokenizer.json").read_bytes().decode()
            return cls(definition, settings["bos_token"], settings["eos_token"])
        except Exception as error:  # tokenizers raises nothing more specific
            raise damaged(folder / "tokenizer.json", error) from None

    def save(self, folder: Path) -> None:
        """In the transformers format."""
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": self.separator_text,
            **dict.fromkeys(("eos_token", "pad_token"), self._end_text),
            "padding_side": "left",
            "split_special_tokens": True,
            "clean_up_tokenization_spaces": False,
        }
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tokenizer.json").write_bytes(self._definition.encode())
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=1))

    @cached_property
    def size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    @cached_property
    def start(self) -> list[int]:
        """What the tokenizer itself puts before a text: the separator, or nothing."""
        return [self.separator] * (self.backend.encode("a").ids[:1] == [self.separator])

    def encode(self, text: str) -> list[int]:
        return self.backend.encode(text, add_special_tokens=False).ids

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [e.ids for e in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.backend.decode(list(tokens), skip_special_tokens=False)

    def continuation(self, before: Sequence[int], tokens: Sequence[int]) -> str:
        """Decode in context: on its own, a first token can lose its leading space."""
        start, whole = self.decode(before), self.decode([*before, *tokens])
        return whole[len(start) :] if whole.startswith(start) else self.decode(tokens)

    def label(self, token: int) -> str:
        """One token for display. Part of a character is shown as its bytes."""
        if token in self._token_bytes:
            return self._token_bytes[token].decode(errors="backslashreplace")
        return self.continuation([self.separator], [token])

    @cached_property
    def _token_bytes(self) -> dict[int, bytes]:
        if not isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel):
            return {}
        byte_of = _byte_of_character()
        return {
            token: bytes(map(byte_of.__getitem__, spelling))
            for spelling, token in self.backend.get_vocab().items()
            if byte_of.keys() >= set(spelling)
        }

    @cached_property
    def _token_sizes(self) -> np.ndarray:
        """Each token's bytes, the characters that it begins, and 1 if it starts within one."""
        sizes = np.zeros((3, self.size), np.int32)
        for token, piece in self._token_bytes.items():
            continuing = [byte & 0xC0 == 0x80 for byte in piece]
            sizes[:, token] = len(piece), continuing.count(False), continuing[0]
        return sizes

    def spans(self, text: str, tokens: Sequence[int] | np.ndarray) -> np.ndarray | None:
        """Each token's [start, end) in characters; None if `tokens` do not add up to `text`.

        Tokens that split a character each span the whole of it.
        """
        lengths, begun, is_within = self._token_sizes.take(np.asarray(tokens, int), 1, mode="clip")
        ends = begun.cumsum()
        if len(ends) and ends[-1] == len(text) and lengths.sum() == len(text.encode()):
            return np.stack([ends - begun - is_within, ends], 1)
        encoding = self.backend.encode(text, add_special_tokens=False)
        if encoding.ids != list(tokens):
            return None
        return np.array(encoding.offsets, np.int64).reshape(-1, 2)
