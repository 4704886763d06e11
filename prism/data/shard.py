"""One file of a corpus: an Arrow table with a row for each document, read through a memory map."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from prism.data.chat import Rendered
from prism.data.fields import OUR_FIELDS, field_key, field_of, our_field, stored_as
from prism.storage.files import damaged, replacing
from prism.storage.migration import migrated_shard
from prism.storage.paging import at_random, taken

PREPARE_AGAIN = "Restore it, or remove the corpus and prepare the same text in its place"


@dataclass(frozen=True, kw_only=True)
class Document:
    """One text of a corpus, with its `id` and the other fields of its record as `metadata`.

    `origin` names the `data` argument that it came from, and `file` the file within it.
    For a conversation, `text` is what the chat template wrote, and `conversation` has its turns.
    While a corpus is prepared, `_record` has what the user gave, from `packed_record`.
    """

    id: str
    text: str
    metadata: dict[str, Any]
    origin: str
    file: str
    conversation: dict[str, Any] | None = None
    _record: str = field(default="", compare=False, repr=False)

    @property
    def title(self) -> str | None:
        """Its "title" field, if it has one."""
        title = self.metadata.get("title")
        return None if title is None else str(title)


def text_hash(utf8: bytes) -> int:
    return xxhash.xxh3_64_intdigest(utf8)


def packed_record(record: Any, text: str, spell: Callable[[Any], Any]) -> str:
    """JSON of the record, without a second copy of the text. `spell` is for what JSON lacks."""
    if not isinstance(record, Mapping):
        return ""
    holders = [
        str(key) for key, value in record.items() if isinstance(value, str) and value == text
    ]
    rest = {str(key): None if str(key) in holders else value for key, value in record.items()}
    return json.dumps([holders, rest], default=spell)


def write_shard(
    path: Path,
    documents: list[Document],
    hashes: list[int],
    tokens: list[np.ndarray],
    rendered: list[Rendered | None],
    turns: list[int],
    token_dtype: np.dtype,
) -> None:
    """`rendered` is None for a document that is no conversation.

    `turns` count the documents of both splits together, as they were read.
    """

    def strings(values: Iterable[str]) -> pa.Array:
        return pa.array(list(values), pa.large_string())

    starts = np.cumsum([0, *map(len, tokens)], dtype=np.int64)
    flat_tokens = np.concatenate([np.empty(0, token_dtype), *tokens])
    columns = {
        "id": strings(one.id for one in documents),
        "text": strings(one.text for one in documents),
        "metadata": strings(json.dumps(one.metadata) for one in documents),
        "origin": strings(one.origin for one in documents),
        "file": strings(one.file for one in documents),
        "text_hash": pa.array(hashes, pa.uint64()),
        "tokens": pa.LargeListArray.from_arrays(starts, flat_tokens),
        "record": strings(one._record for one in documents),
        "turn": pa.array(turns, pa.uint32()),
    }
    if any(rendered):
        answers = np.ones(starts[-1], np.uint8)
        spans = np.zeros((starts[-1], 2), np.int32)
        for start, end, one in zip(starts, starts[1:], rendered, strict=False):
            if one:
                answers[start:end] = [*(one.answers > 0), False]
                spans[start:end] = [*one.spans, (len(one.text), len(one.text))]
        columns["conversation"] = strings(json.dumps(one.conversation) for one in documents)
        columns["answers"] = pa.LargeListArray.from_arrays(starts, answers)
        columns["spans"] = pa.LargeListArray.from_arrays(2 * starts, spans.ravel())
    batch = pa.record_batch(columns)
    with (
        replacing(path) as partial,
        partial.open("wb") as file,
        pa.ipc.new_stream(file, batch.schema) as writer,
    ):
        writer.write_batch(batch)


def _integers(array: pa.Array) -> np.ndarray:
    """What `to_numpy` gives. That imports pandas, which slows the start of every command."""
    if array.null_count or not pa.types.is_integer(array.type):
        raise pa.ArrowInvalid(f"a column of {array.type} should hold only integers")
    values = np.frombuffer(array.buffers()[1] or b"", str(array.type), array.offset + len(array))
    return values[array.offset :]


def _field_pattern(name: str, value: str | None) -> str:
    """An RE2 pattern for the stored JSON of each document in which `field_of` could find this."""
    string = r'"(?:[^"\\]|\\.)*"'
    # A pattern cannot count braces, so below three levels it accepts anything.
    nested = r"\{.*\}"
    for _ in range(3):
        level = rf'(?:{string}|[^"{{}}]|{nested})*'
        nested = rf"\{{{level}\}}"
    # Only a key's ASCII letters and digits are the same in all its spellings.
    gap = r'(?:[^"\\A-Za-z0-9]|\\u....|\\.)*'
    parts = (re.findall("[a-z0-9]+", part) for part in field_key(name).split("."))
    key = ".*".join(gap.join(["", *words, ""]) for words in parts)
    pattern = rf'^\{{{level}"(?i:{key})": '
    # A list or an object is given as JSON, which can be spelled in more than one way.
    if value is None or value.startswith(("[", "{")):
        return pattern
    spelled = f"(?:{_literal(json.dumps(value))}|{_literal(value)})"
    return pattern + rf"(?:\[(?:.*[ \[])?)?{spelled}[,\]}}]"


def _literal(text: str) -> str:
    return "".join(rf"\x{{{ord(character):x}}}" for character in text)


def _matches(strings: pa.Array, pattern: str) -> np.ndarray:
    import pyarrow.compute as pc

    bits = np.frombuffer(pc.match_substring_regex(strings, pattern).buffers()[1], np.uint8)
    return np.unpackbits(bits, count=len(strings), bitorder="little").view(bool)


class Shard:
    """`documents` and `positions` are the [start, end) of those that it holds in its corpus."""

    def __init__(self, path: Path, documents: np.ndarray, positions: np.ndarray) -> None:
        self.path = path
        self.first_document = int(documents[0])
        self.first_position = positions[0]
        with self._parsing():
            # The map outlives the file handle, so open shards use up no descriptors.
            with pa.memory_map(str(path)) as mapped:
                batch = pa.ipc.open_stream(mapped.read_buffer()).read_next_batch()
            self._batch = migrated_shard(batch)
            self._batch.validate()
            self.tokens = at_random(_integers(self._batch["tokens"].values))
            self.starts = _integers(self._batch["tokens"].offsets)
            self.text_hashes = _integers(self._batch["text_hash"])
            self.has_conversations = "conversation" in self._batch.schema.names
            self.turns = _integers(self._batch["turn"])
            self.answers = np.broadcast_to(True, len(self.tokens))
            if self.has_conversations:
                self.answers = _integers(self._batch["answers"].values).view(bool)
                self.spans = _integers(self._batch["spans"].values).reshape(-1, 2)
            if (len(self._batch), len(self.tokens)) != (np.ptp(documents), np.ptp(positions)):
                raise ValueError("its size is not the one in corpus.json")
            if (self.starts[1:] <= self.starts[:-1]).any():
                raise ValueError("its documents are out of order")

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException, StopIteration, KeyError, ValueError) as error:
            raise damaged(self.path, error, PREPARE_AGAIN) from None

    def windows(self, starts: np.ndarray, count: int) -> np.ndarray:
        """`count` tokens from each start, copied as one item, which is several times faster."""
        tokens = self.tokens if len(self.tokens) >= count else np.resize(self.tokens, count)
        window = np.dtype((np.void, count * tokens.itemsize))
        at_token = np.ndarray(len(tokens) - count + 1, window, tokens, strides=tokens.itemsize)
        return taken(at_token, starts).view(tokens.dtype).reshape(-1, count)

    def fields(self, rows: np.ndarray, name: str) -> list[Any]:
        """A field of the document's own comes before one of ours with the same name."""
        stored = self._strings("metadata", rows)
        distinct = list(dict.fromkeys(stored))
        with self._parsing():
            parsed = zip(distinct, json.loads(f"[{','.join(distinct)}]"), strict=True)
            own = {text: field_of(fields, name) for text, fields in parsed}
        if name not in OUR_FIELDS:
            return [own[text] for text in stored]
        ours = zip(stored, self._strings(stored_as(name), rows), strict=True)
        return [our_field(name, value) if own[text] is None else own[text] for text, value in ours]

    def candidates(self, name: str, value: str | None) -> np.ndarray:
        """Every row that has this field, or this value in it, and few others. Nothing is parsed."""
        found = _matches(self._batch["metadata"], _field_pattern(name, value))
        if name in OUR_FIELDS:
            end = "$" if name == stored_as(name) else "/"
            start = "^[^/]*$" if (value, end) == (".", "/") else f"^{_literal(value or '')}{end}"
            found |= _matches(self._batch[stored_as(name)], "" if value is None else start)
        return np.flatnonzero(found)

    def _strings(self, column: str, rows: np.ndarray) -> list[str]:
        _, offsets, data = self._batch[column].buffers()
        edges = np.frombuffer(offsets, np.int64)
        text = memoryview(data or b"")
        spans = zip(edges[rows].tolist(), edges[rows + 1].tolist(), strict=True)
        with self._parsing():
            return [str(text[start:end], "utf-8") for start, end in spans]

    def string(self, column: str, row: int) -> str:
        return self._strings(column, np.array([row]))[0]

    def document(self, row: int) -> Document:
        names = ("id", "text", "metadata", "origin", "file")
        fields: dict[str, Any] = {name: self.string(name, row) for name in names}
        with self._parsing():
            if text_hash(fields["text"].encode()) != self.text_hashes[row]:
                raise ValueError(f"the text of its document {row + 1} has changed")
            if self.has_conversations:
                fields["conversation"] = json.loads(self.string("conversation", row))
            return Document(**fields | {"metadata": json.loads(fields["metadata"])})

    def record(self, row: int) -> dict[str, Any]:
        """As the user gave it. One that was no mapping, or was not kept, is made of its parts."""
        document = self.document(row)
        if packed := self.string("record", row):
            with self._parsing():
                holders, rest = json.loads(packed)
            return rest | dict.fromkeys(holders, document.text)
        said = document.conversation or {"text": document.text}
        return {"id": document.id} | document.metadata | said
