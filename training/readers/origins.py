"""From a `data` argument to documents: which reader takes each file, and in what pieces.

An origin is one path, glob, data set or Python iterable that the user gave.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice, tee
from pathlib import Path
from typing import Any, NamedTuple

from prism.data.chat import Rendered, chat_of
from prism.data.corpus import Corpus
from prism.data.shard import Document, packed_record
from prism.data.tokenizer import Tokenizer
from prism.data.turns import plain_text
from prism.errors import PrismError, arg
from training.readers import data_sets
from training.readers.conversations import broken, check_answered, take_conversation
from training.readers.decoding import TextFile
from training.readers.files import File, display_name, find_files
from training.readers.formats import read_json, read_text
from training.readers.options import ReadOptions
from training.readers.records import BrokenRecord, ReadStatistics, Record, plain, split_record
from training.readers.tables import read_table

# An origin is read in pieces if its files are larger than this, or on the hub and this many.
PIECE_BYTES, FEWEST_HUB_FILES = 1 << 28, 8
# How far past a broken record to look for a sound one, before advising to skip it.
_RECORDS_AHEAD = 100


class Stream(NamedTuple):
    """One file's records. `place` names it in messages, and `file` in ids.

    `is_whole` says that the file is one document. `text_fields` hold its records' text.
    """

    records: Iterator[Record]
    place: str
    file: str
    is_whole: bool
    text_fields: list[str]


class Piece(NamedTuple):
    """`mark` changes if its text does, so a piece that was read need not be read again to know."""

    documents: Callable[[ReadStatistics], Iterator[Document]]
    mark: list[Any] | None


@dataclass(frozen=True, kw_only=True)
class RenderedDocument(Document):
    rendered: Rendered


class Origin:
    """Once it has a `tokenizer`, its conversations come as `RenderedDocument`s."""

    def __init__(self, name: str, data: Any, options: ReadOptions) -> None:
        self.name = name
        self.data = os.fspath(data) if isinstance(data, os.PathLike) else data
        self.options = options
        self.tokenizer: Tokenizer | None = None

    @property
    def is_on_hub(self) -> bool:
        return isinstance(self.data, str) and self.data.startswith(data_sets.HUB_PREFIX)

    def check(self) -> None:
        """Refuse a wrong path now, not after the origins before it have been read."""
        if isinstance(self.data, str) and not self.is_on_hub:
            statistics = ReadStatistics()
            if next(find_files(self.data, self.options.format, statistics), None) is None:
                remedy = f"Check the path given to {arg('data')}."
                if statistics.notes:
                    remedy = f"{statistics.notes[0]} Check {arg('data')} and {arg('format')}."
                raise PrismError(f"{self.data} holds no file to read. {remedy}")

    def preview(self) -> Iterator[Document]:
        """The documents, without using up an iterator or counting them in any statistics."""
        data = self.data
        if isinstance(data, Iterable) and not (
            isinstance(data, str) or data_sets.is_data_set(data)
        ):
            self.data, data = tee(data)
        return Origin(self.name, data, self.options).documents(ReadStatistics())

    def documents(self, statistics: ReadStatistics) -> Iterator[Document]:
        most, count = self.options.max_documents, 0
        for document in islice(self._all_documents(statistics), most):
            count += 1
            yield document
        if count == most:
            statistics.note(f"{self.name}: reading stopped at the limit of {most:,} document(s).")
        if count == 0:
            shown = self.data if isinstance(self.data, str) else self.name
            cause = "no text that can be read" if statistics.skipped else "no text: it is empty"
            first = next((f" {n}" for n in statistics.notes if n.startswith("Skipped")), "")
            raise PrismError(f"{shown} has {cause}.{first} Check it, and {arg('text_field')}.")

    def streams(self, statistics: ReadStatistics) -> Iterator[Stream]:
        if isinstance(self.data, str) and not self.is_on_hub:
            for file in find_files(self.data, self.options.format, statistics):
                yield self._file_stream(file, statistics)
            return
        if self.is_on_hub:
            data_set = data_sets.open_hub(self.data, statistics.note)
            records = data_sets.read_data_set(data_set, self.data, statistics.note)
        elif data_sets.is_data_set(self.data):
            records = data_sets.read_data_set(self.data, self.name, statistics.note)
        else:
            records = (Record(f"item {n}", value) for n, value in enumerate(self.data, 1))
        yield Stream(records, self.name, self.name, False, self.options.text_fields)

    def pieces(self, statistics: ReadStatistics) -> list["Piece"]:
        """Parts that can be read apart: groups of a large origin's files. Any other is one."""
        found, seen = [], ReadStatistics()
        if isinstance(self.data, str) and self.options.max_documents is None:
            found = self._hub_pieces(seen) if self.is_on_hub else self._file_pieces(seen)
        if len(found) < 2:
            return [Piece(self.documents, None)]
        statistics.add(seen)
        return found

    def _file_pieces(self, statistics: ReadStatistics) -> list["Piece"]:
        def piece(files: list[File]) -> Piece:
            def documents(statistics: ReadStatistics) -> Iterator[Document]:
                for file in files:
                    yield from self._convert(self._file_stream(file, statistics), statistics)

            stats = ((file.name, file.path.stat()) for file in files)
            return Piece(documents, [self.name, *([n, s.st_size, s.st_mtime_ns] for n, s in stats)])

        groups, size = list[list[File]](), PIECE_BYTES
        for file in find_files(self.data, self.options.format, statistics):
            if size >= PIECE_BYTES:
                groups, size = [*groups, []], 0
            groups[-1].append(file)
            size += file.path.stat().st_size
        return list(map(piece, groups)) if len(groups) > 1 else []

    def _hub_pieces(self, statistics: ReadStatistics) -> list["Piece"]:
        data_set = data_sets.open_hub(self.data, statistics.note)

        def documents(number: int, statistics: ReadStatistics) -> Iterator[Document]:
            name = f"{self.name}/{number}"
            records = data_sets.read_data_set(data_set.shard(count, number), name, statistics.note)
            stream = Stream(records, name, name, False, self.options.text_fields)
            return self._convert(stream, statistics)

        count = data_set.num_shards if data_set.num_shards >= FEWEST_HUB_FILES else 0
        return [Piece(partial(documents, n), [self.name, n, count]) for n in range(count)]

    def _file_stream(self, file: File, statistics: ReadStatistics) -> Stream:
        statistics.files += 1
        is_whole = file.kind == "text" and self.options.separator is None
        # A prepared corpus has its text in one piece already.
        wanted = self.options.text_fields[: 1 if file.kind == "corpus" else None]
        records = self._file_records(file, statistics)
        return Stream(records, str(file.path), file.name, is_whole, wanted)

    def _all_documents(self, statistics: ReadStatistics) -> Iterator[Document]:
        for stream in self.streams(statistics):
            yield from self._convert(stream, statistics)

    def _file_records(self, file: File, statistics: ReadStatistics) -> Iterator[Record]:
        if file.kind == "corpus":
            fields = (self.options.text_fields[0], self.options.id_field or "id")
            return (
                Record(
                    f"document {n}",
                    d.metadata | (d.conversation or {fields[0]: d.text}) | {fields[1]: d.id},
                )
                for n, d in enumerate(Corpus(file.path), 1)
            )
        if file.kind == "saved":
            return data_sets.read_saved(file.path, statistics.note)
        if file.kind in ("parquet", "arrow"):
            return data_sets.read_columnar(file.path, file.kind, statistics.note)
        text = TextFile(file.path, self.options.encoding, statistics.note)
        if file.kind == "text":
            return read_text(text, self.options, statistics.note)
        read = read_table if file.kind in ("csv", "tsv") else read_json
        return read(text, file.kind, self.options, statistics.note)

    def _convert(self, stream: Stream, statistics: ReadStatistics) -> Iterator[Document]:
        number = 0
        for number, record in enumerate(stream.records, 1):
            statistics.read += 1
            try:
                document = self._document(stream, record.value, number, statistics)
            except BrokenRecord as problem:
                place = f"{stream.place}, {record.place}"
                if self.options.skip_broken:
                    statistics.skip(place, problem)
                    continue
                message = f"{place}: {problem}."
                if number > 1 or stream.is_whole or self._has_a_sound_record(stream):
                    message += f" To leave it out: {arg('skip_broken', True)}."
                raise PrismError(message) from None
            if not document.text or document.text.isspace():
                statistics.empty += 1
            else:
                yield document
        if number == 0:
            statistics.note(f"{stream.place} holds no records.")

    def _document(
        self, stream: Stream, value: Any, number: int, statistics: ReadStatistics
    ) -> Document:
        document = given = value
        if not isinstance(value, Document):
            conversation, fields = None, stream.text_fields
            if found := take_conversation(value, self.options, statistics.note):
                conversation, others = found
                check_answered(conversation)
                value = others | {fields[0]: plain_text(conversation)}
            text, name, metadata = split_record(
                value, fields, self.options.id_field, statistics.note
            )
            document = Document(
                id=name or (stream.file if stream.is_whole else f"{stream.file}:{number}"),
                text=text,
                metadata=metadata,
                origin=self.name,
                file=stream.file,
                conversation=conversation,
                _record=packed_record(given, text, lambda odd: plain(odd, statistics.note)),
            )
        if document.conversation is None or self.tokenizer is None:
            return document
        chat = chat_of(self.tokenizer)
        try:
            rendered = chat.render(document.conversation)
        except PrismError as error:
            raise broken(error) from None
        for note in rendered.notes:
            statistics.note(note)
        return RenderedDocument(**vars(document) | {"text": rendered.text, "rendered": rendered})

    def _has_a_sound_record(self, stream: Stream) -> bool:
        """Skipping is no remedy where it would leave nothing of the file."""
        with suppress(PrismError):
            for record in islice(stream.records, _RECORDS_AHEAD):
                with suppress(BrokenRecord):
                    self._document(stream, record.value, 0, ReadStatistics())
                    return True
        return False


def origins_of(data: Any, options: ReadOptions) -> list[Origin]:
    """A string or path names files. A list of `Path`s or a mapping by name gives several origins.

    Any other iterable holds the documents themselves, as strings or mappings.
    """
    data = data.path if isinstance(data, Corpus) else data
    if isinstance(data, str | os.PathLike):
        named = {_path_name(data): data}
    elif isinstance(data, Mapping) and not data_sets.is_data_set(data):
        named = {str(name): value for name, value in data.items()}
        if key := next((name for name in options.text_fields if name in named), None):
            raise PrismError(
                f'a mapping gives origins by name, but this one has a "{key}" key, '
                "like a record. Pass a list of records, or datasets.Dataset.from_dict(...)."
            )
    elif isinstance(data, list | tuple) and data and all(isinstance(d, os.PathLike) for d in data):
        named = named_paths([os.fspath(path) for path in data])
    else:
        named = {"documents": data}
    for value in named.values():
        _check_iterable(value)
    if not named:
        raise PrismError("no data was given. Pass files or documents.")
    return [Origin(name, value, options) for name, value in named.items()]


def check_paths(named: dict[str, Any], options: ReadOptions) -> None:
    for name, path in named.items():
        Origin(name, path, options).check()


def named_paths(paths: list[str]) -> dict[str, Any]:
    """Origins are named by their last part, and in full where that is not enough."""
    if repeated := [path for path, count in Counter(paths).items() if count > 1]:
        raise PrismError(
            f"{repeated[0]} is given twice. To read it more often, use {arg('weights')}."
        )
    uses = Counter(map(_path_name, paths))
    return {_path_name(p) if uses[_path_name(p)] == 1 else display_name(p): p for p in paths}


def _path_name(path: str | os.PathLike[str]) -> str:
    text = os.fspath(path)
    if not text:
        raise PrismError(f"{arg('data')} is empty. Give a file, a folder, a glob or hf:NAME.")
    return (
        text if text.startswith(data_sets.HUB_PREFIX) else display_name(Path(text).resolve().name)
    )


def _check_iterable(data: Any) -> None:
    if hasattr(data, "iterrows") or hasattr(data, "iter_rows"):
        raise PrismError("a data frame iterates over columns. Pass its rows, as a list of dicts.")
    if not isinstance(data, Iterable | os.PathLike) and not data_sets.is_data_set(data):
        raise PrismError(f"cannot read a {type(data).__name__}. Pass a path or an iterable.")
    first = data[0] if isinstance(data, list | tuple) and data else None
    looks_like_a_path = isinstance(first, str) and Path(first).suffix[1:].isalnum()
    if looks_like_a_path and os.path.isfile(str(first)):  # noqa: PTH113
        raise PrismError(
            f'strings in a list are documents, but "{first}" is also a file. To read files, pass '
            "Path objects; to mean the text itself, pass {'text': ...}."
        )
