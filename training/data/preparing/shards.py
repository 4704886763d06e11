"""The shards of a corpus that is being prepared: cutting, holding out, tokenizing and writing.

A receipt beside each shard lets an interrupted job skip it.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from prism.data.chat import plain_template
from prism.data.corpus import SPLITS, shard_path
from prism.data.shard import Document, text_hash, write_shard
from prism.data.tokenizer import Tokenizer, batches, is_long
from prism.storage.checksums import checksums
from prism.storage.files import replacing
from training.config.reading import HOLDOUT

# A killed job loses only seconds of tokenizing, and a few shards fit in memory at once.
SHARD_BYTES = 8_000_000
# Python's own cost of holding a document, so that a shard of very short ones stays small too.
_BYTES_PER_DOCUMENT = 200
_FEWEST_TO_HOLD_ONE_OUT = 10  # with fewer, one document is over a tenth of the text
# In a small set of conversations each is meant to be learned, so by default none is held out.
_FEWEST_CONVERSATIONS_TO_HOLD_OUT = 1000


def holdout_draw(utf8: bytes) -> float:
    """A number in [0, 1) that copies of a text share, however they are spaced."""
    return (xxhash.xxh3_64_intdigest(utf8.translate(None, b" \t\r\n")) >> 11) / 2**53


@dataclass
class Pending:
    """A shard's documents before tokenizing. `digest` names them, fields and order included."""

    number: int
    documents: list[Document] = field(default_factory=list)
    hashes: list[int] = field(default_factory=list)
    draws: list[float] = field(default_factory=list)
    held_out: list[bool] = field(default_factory=list)
    size: int = 0
    digest: Any = field(default_factory=xxhash.xxh3_128)

    def add(self, document: Document, holdout: float) -> None:
        utf8 = document.text.encode()
        self.documents.append(document)
        self.hashes.append(text_hash(utf8))
        # A template may write today's date, which must not make it another corpus tomorrow.
        said = json.dumps(document.conversation).encode() if document.conversation else utf8
        self.draws.append(holdout_draw(said))
        self.held_out.append(self.draws[-1] < holdout)
        fields = [document.id, document.origin, document.file, document.metadata, text_hash(said)]
        described = json.dumps(fields).encode()
        self.digest.update(described)
        # The record is left out, so that a file's format does not decide where shards end.
        self.size += len(utf8) + len(described) + _BYTES_PER_DOCUMENT

    def balance(self, holdout: float) -> None:
        """In a very small corpus, chance may leave either split empty."""
        is_small = len(self.documents) < _FEWEST_CONVERSATIONS_TO_HOLD_OUT
        has_conversations = any(document.conversation for document in self.documents)
        if all(self.held_out) or (is_small and has_conversations and holdout == HOLDOUT):
            self.held_out = [False] * len(self.draws)
        elif holdout and not any(self.held_out) and len(set(self.draws)) >= _FEWEST_TO_HOLD_ONE_OUT:
            lowest = min(self.draws)
            self.held_out = [draw == lowest for draw in self.draws]

    def name(self, tokenizer: Tokenizer) -> str:
        whole = self.digest.digest() + bytes(self.held_out) + tokenizer.fingerprint.encode()
        if any(document.conversation for document in self.documents):
            whole += json.dumps(tokenizer.chat_template or plain_template(tokenizer)).encode()
        return xxhash.xxh3_128_hexdigest(whole)


def cut_into_shards(
    documents: Iterable[Document], holdout: float, is_all: bool
) -> Iterator[Pending]:
    """`is_all` says that the corpus has no other documents."""
    pending = Pending(0)
    for document in documents:
        if pending.size >= SHARD_BYTES:
            yield pending
            pending = Pending(pending.number + 1)
        pending.add(document, holdout)
    if is_all and pending.number == 0:
        pending.balance(holdout)
    yield pending


def write_pending(corpus: Path, pending: Pending, tokenizer: Tokenizer) -> dict[str, Any]:
    """Write a shard's two files and then its receipt, unless an earlier attempt already did."""
    name = pending.name(tokenizer)
    receipt_file = corpus / "shards" / f"{pending.number:06}.json"
    paths = [shard_path(corpus, pending.number, split) for split in SPLITS]
    earlier = json.loads(receipt_file.read_bytes()) if receipt_file.is_file() else {}
    if earlier.get("name") == name and earlier.get("checksums") == checksums(corpus, paths):
        return earlier
    receipt_file.unlink(missing_ok=True)
    dtype = np.dtype(np.uint16 if tokenizer.size <= 2**16 else np.uint32)
    rendered = [getattr(document, "rendered", None) for document in pending.documents]
    texts = [document.text for document in pending.documents if not document.conversation]
    plain = _tokenize(texts, tokenizer, dtype)
    tokens = [
        np.append(one.tokens, tokenizer.separator).astype(dtype) if one else next(plain)
        for one in rendered
    ]
    receipt: dict[str, Any] = {"name": name}
    if lengths := [len(one.tokens) - 1 for one in rendered if one]:
        receipt |= {"conversations": len(lengths), "longest_conversation": max(lengths)}
    for split, path in zip(SPLITS, paths, strict=True):
        rows = [row for row, held in enumerate(pending.held_out) if held == (split == "heldout")]
        receipt[split] = {"documents": len(rows), "tokens": sum(len(tokens[row]) for row in rows)}
        path.unlink(missing_ok=True)
        if rows:
            columns: Any = (pending.documents, pending.hashes, tokens, rendered)
            documents, hashes, kept, chats = ([column[row] for row in rows] for column in columns)
            write_shard(path, documents, hashes, kept, chats, rows, dtype)
    by_origin: Counter[str] = Counter()
    for document, held, ids in zip(pending.documents, pending.held_out, tokens, strict=True):
        by_origin[document.origin] += 0 if held else len(ids)
    receipt |= {"origins": dict(by_origin), "checksums": checksums(corpus, paths)}
    with replacing(receipt_file) as partial:
        partial.write_text(json.dumps(receipt))
    return receipt


def _tokenize(texts: list[str], tokenizer: Tokenizer, dtype: np.dtype) -> Iterator[np.ndarray]:
    separator = np.array([tokenizer.separator], dtype)
    for batch in batches(texts):
        if is_long(batch[0]):
            parts = [part.astype(dtype) for part in tokenizer.encode_in_parts(batch[0])]
            yield np.concatenate([*parts, separator])
            continue
        for ids in tokenizer.encode_batch(batch):
            ids.append(tokenizer.separator)
            yield np.array(ids, dtype)
