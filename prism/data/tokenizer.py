"""A tokenizer held to our rules: nothing truncated, nothing added, and text that stays text.

The tokenizers library takes over 100 bytes of memory for each character that it is given. So a
long text goes to it in overlapping windows, which are joined where both give the same tokens.
"""

import codecs
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
import xxhash

from prism.errors import PrismError
from prism.storage.files import damaged

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

# In characters. A window takes about 50 MB. Where no seam is found it doubles, up to the largest.
_WINDOW = 500_000
_LARGEST_WINDOW = 4_000_000
# Two windows overlap by three margins, and are compared on the middle one, away from their edges.
_MARGIN = 1000
# In a run such as "aaaa" or "1234", tokens depend on where it starts. So several starts are tried.
_STARTS_TRIED = 256
# What a text's result costs, however short the text is.
_COST_OF_A_TEXT = 200
# A stretch with fewer distinct tokens than this is taken for one repeated pattern.
_FEW_TOKENS = 16
# So that finding spans takes little memory beside the spans themselves.
_TOKENS_AT_ONCE = 1 << 18


class _Tokens(NamedTuple):
    """Token ids, and each one's [start, end) in the characters of the whole text."""

    ids: np.ndarray
    spans: np.ndarray

    def part(self, start: int, end: int | None = None) -> "_Tokens":
        """From the first token that reaches past `start` to the last before one past `end`."""
        reach = np.maximum.accumulate(self.spans[:, 1])
        last = None if end is None else reach.searchsorted(end, "right")
        chosen = slice(reach.searchsorted(start, "right") if start else 0, last)
        return _Tokens(self.ids[chosen], self.spans[chosen])


def is_long(text: str) -> bool:
    """Whether it is tokenized in windows."""
    return len(text) > _WINDOW


def batches(texts: Sequence[str]) -> Iterator[list[str]]:
    """The texts in order: as many at once as keep the cores busy, and a long one alone."""
    batch: list[str] = []
    size = 0
    for text in texts:
        if batch and (is_long(text) or is_long(batch[-1]) or size >= _WINDOW * max(1, CORES // 2)):
            yield batch
            batch = []
            size = 0
        batch.append(text)
        size += len(text) + _COST_OF_A_TEXT
    if batch:
        yield batch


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

    `settings` are a pretrained model's own for transformers, such as its chat template. `alias` is
    the fingerprint of the same vocabulary as its tokenizer.json defines it, which transformers
    may have rebuilt.
    """

    def __init__(
        self,
        definition: str,
        separator_text: str,
        end_text: str | None = None,
        settings: dict[str, Any] | None = None,
        alias: str | None = None,
    ) -> None:
        self._definition = definition
        self.settings = settings or {}
        self.alias = alias
        self.separator_text = separator_text
        self.end_text = end_text or separator_text
        self.chat_template = self.settings.get("chat_template")
        self.backend = tokenizers.Tokenizer.from_str(definition)
        self.backend.no_truncation()
        self.backend.no_padding()
        # A document that mentions "<|endoftext|>" has not ended.
        self.backend.encode_special_tokens = True
        self.separator = self._token_named(separator_text)
        self.end = self._token_named(self.end_text)
        self.ends = sorted({self.separator, self.end})

    @cached_property
    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest((self.separator_text + self._definition).encode())

    @cached_property
    def controls(self) -> dict[int, str]:
        """The text of each token that users' text never becomes, such as the separator."""
        added = self.backend.get_added_tokens_decoder()
        return {number: token.content for number, token in added.items() if token.special}

    def reads_like(self, other: "Tokenizer") -> bool:
        """Whether a token means the same to both."""
        return bool({self.fingerprint, self.alias} & {other.fingerprint, other.alias} - {None})

    def with_template(self, template: Any) -> "Tokenizer":
        # transformers can apply a template only if it reads control tokens in a text.
        changes = {"chat_template": template, "split_special_tokens": False}
        settings = self.saved_settings() | changes
        return Tokenizer(self._definition, self.separator_text, self.end_text, settings, self.alias)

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
            if (ours := settings.pop("prism", None)) is None:
                return cls(definition, settings["bos_token"], settings["eos_token"])
            return cls(definition, ours["separator"], ours["end"], settings, ours["alias"])
        except Exception as error:  # tokenizers raises nothing more specific
            raise damaged(folder / "tokenizer.json", error) from None

    def saved_settings(self) -> dict[str, Any]:
        usual = {
            "bos_token": self.separator_text,
            **dict.fromkeys(("eos_token", "pad_token"), self.end_text),
            "padding_side": "left",
            "split_special_tokens": True,
            "clean_up_tokenization_spaces": False,
        }
        return {"tokenizer_class": "PreTrainedTokenizerFast"} | (self.settings or usual)

    def save(self, folder: Path) -> None:
        """In the transformers format."""
        settings = self.saved_settings()
        if self.settings:
            ours = {"separator": self.separator_text, "end": self.end_text, "alias": self.alias}
            settings["prism"] = ours
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tokenizer.json").write_bytes(self._definition.encode())
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=1))

    @cached_property
    def size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    @cached_property
    def start(self) -> list[int]:
        """What the tokenizer itself puts before a text: the separator, or nothing."""
        return [self.separator] if self.backend.encode("a").ids[:1] == [self.separator] else []

    def encode(self, text: str) -> list[int]:
        if not is_long(text):
            return self.backend.encode(text, add_special_tokens=False).ids
        return np.concatenate(list(self.encode_in_parts(text))).tolist()

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        encoded = []
        for batch in batches(texts):
            if is_long(batch[0]):
                encoded.append(self.encode(batch[0]))
            else:
                results = self.backend.encode_batch_fast(batch, add_special_tokens=False)
                encoded += [result.ids for result in results]
        return encoded

    def encode_in_parts(self, text: str) -> Iterator[np.ndarray]:
        """What `encode` gives, an array at a time."""
        return (tokens.ids for tokens in self._windows(text))

    def _windows(self, text: str) -> Iterator[_Tokens]:
        start, done, size = 0, 0, _WINDOW
        while (end := start + size) < len(text):
            tokens = self._between(text, start, end)
            seam = end - 2 * _MARGIN
            can_wait = 2 * size <= _LARGEST_WINDOW and self._is_in_a_tie(text, tokens, seam)
            if not can_wait and (restart := self._restart(text, tokens, seam)) is not None:
                yield tokens.part(done, seam)
                start, done, size = restart, seam, _WINDOW
            elif (size := 2 * size) > _LARGEST_WINDOW:
                raise PrismError(
                    f"a text has no place between characters {done:,} and {end:,} where this "
                    f"tokenizer's tokens surely end. It starts {text[:40]!r}. Split or shorten it."
                )
        yield self._between(text, start, len(text)).part(done)

    def _is_in_a_tie(self, text: str, tokens: _Tokens, seam: int) -> bool:
        """A unigram model splits a word such as "aaaa" by its whole length, not piece by piece."""
        return (
            isinstance(self.backend.model, tokenizers.models.Unigram)
            and " " not in text[seam : seam + _MARGIN]
            and len(np.unique(tokens.part(seam).ids)) < _FEW_TOKENS
        )

    def _restart(self, text: str, tokens: _Tokens, seam: int) -> int | None:
        """A start for the next window, from which it agrees with `tokens` just after `seam`."""
        expected = tokens.part(seam)
        count = int((expected.spans[:, 0] < seam + _MARGIN).sum())
        if count and expected.spans[count - 1, 1] >= seam + 2 * _MARGIN:
            return None  # The window's end may have cut this token short.
        for start in range(seam - _MARGIN, seam - _MARGIN - _STARTS_TRIED, -1):
            found = self._between(text, start, seam + 2 * _MARGIN).part(seam)
            if (found.spans[:, 0] < seam + _MARGIN).sum() == count and all(
                np.array_equal(ours[:count], theirs[:count])
                for ours, theirs in zip(expected, found, strict=True)
            ):
                return start
        return None

    def _between(self, text: str, start: int, end: int) -> _Tokens:
        # Unlike `encode`, this lets other threads run.
        [encoding] = self.backend.encode_batch([text[start:end]], add_special_tokens=False)
        spans = np.array(encoding.offsets, np.int32).reshape(-1, 2) + start
        return _Tokens(np.array(encoding.ids, np.int32), spans)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.backend.decode(list(tokens), skip_special_tokens=False)

    def continuation(self, before: Sequence[int], tokens: Sequence[int]) -> str:
        """Decode in context: on its own, a first token can lose its leading space."""
        start, whole = self.decode(before), self.decode([*before, *tokens])
        return whole[len(start) :] if whole.startswith(start) else self.decode(tokens)

    def label(self, token: int) -> str:
        """One token for display. Part of a character is shown as its bytes."""
        if token in self._byte_level:
            return self._byte_level[token].decode(errors="backslashreplace")
        return self.continuation([self.separator], [token])

    def texts(self, tokens: Iterable[int]) -> Iterator[tuple[str, bool]]:
        """The characters that each token finishes, and whether it leaves one unfinished."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for token in tokens:
            yield decoder.decode(self.token_bytes[token]), bool(decoder.getstate()[0])

    def whole_texts(self, tokens: Iterable[int]) -> list[str]:
        """For each token: its text, or that of all the tokens with which it shares characters."""
        found = list[str]()
        text = ""
        count = 0
        for piece, is_unfinished in self.texts(tokens):
            text, count = text + piece, count + 1
            if not is_unfinished:
                found += [text] * count
                text, count = "", 0
        return found + [text + "\N{REPLACEMENT CHARACTER}"] * count

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """What each token adds to a text, in UTF-8. It may be part of a character."""
        if self._byte_level:
            return [self._byte_level.get(token, b"") for token in range(self.size)]
        # After another token, since a first one can lose its leading space.
        start = len(self.decode([self.separator]))
        pairs = [[self.separator, token] for token in range(self.size)]
        texts = self.backend.decode_batch(pairs, skip_special_tokens=False)
        pieces = [text[start:].encode() for text in texts]
        for byte in range(256):
            if (token := self.backend.token_to_id(f"<0x{byte:02X}>")) is not None:
                pieces[token] = bytes([byte])
        return pieces

    @cached_property
    def _byte_level(self) -> dict[int, bytes]:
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
        for token, piece in self._byte_level.items():
            continuing = [byte & 0xC0 == 0x80 for byte in piece]
            sizes[:, token] = len(piece), continuing.count(False), continuing[0]
        return sizes

    def spans(
        self, text: str, tokens: Sequence[int] | np.ndarray, extra: int = 0
    ) -> np.ndarray | None:
        """Each token's [start, end) in characters; None if `tokens` do not add up to `text`.

        Tokens that split a character each span the whole of it. `extra` empty spans follow.
        """
        spans = np.full((len(tokens) + extra, 2), len(text), np.int32)
        if self._spans_from_bytes(text, tokens, spans):
            return spans
        done = 0
        for ids, found in self._windows(text):
            if not np.array_equal(ids, tokens[done : done + len(ids)]):
                return None
            spans[done : done + len(ids)] = found
            done += len(ids)
        return spans if done == len(tokens) else None

    def _spans_from_bytes(
        self, text: str, tokens: Sequence[int] | np.ndarray, spans: np.ndarray
    ) -> bool:
        """Fill `spans` without tokenizing again, if the tokens spell out the text's bytes."""
        characters = size = 0
        for first in range(0, len(tokens) if self._byte_level else 0, _TOKENS_AT_ONCE):
            some = np.asarray(tokens[first : first + _TOKENS_AT_ONCE], int)
            lengths, begun, is_within = self._token_sizes.take(some, 1, mode="clip")
            ends = characters + begun.cumsum()
            spans[first : first + len(some)] = np.stack([ends - begun - is_within, ends], 1)
            characters = int(ends[-1])
            size += int(lengths.sum())
        return 0 < characters == len(text) and size == len(text.encode())
