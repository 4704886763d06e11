"""From a `data` argument to records and documents: which reader takes each file.

An origin is one path, glob, data set or Python iterable that the user gave.
"""

import glob
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from functools import partial
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from prism.data.corpus import Corpus
from prism.data.shard import Document
from prism.data.tokenizer import Tokenizer
from prism.errors import PrismError, arg
from prism.storage.text_files import TextFile
from training.config.reading import ReadOptions
from training.data.readers import data_sets
from training.data.readers.documents import DocumentParser
from training.data.readers.files import File, display_name, find_files
from training.data.readers.formats import read_json, read_text
from training.data.readers.records import BrokenRecord, ReadStatistics, Record, Stream
from training.data.readers.tables import read_table

# An origin is read in pieces if its files are larger than this, or on the hub and this many.
PIECE_BYTES = 1 << 28
FEWEST_HUB_FILES = 8

Parsed = TypeVar("Parsed")


class Piece(NamedTuple):
    """`mark` changes if its text does, so a piece that was read need not be read again to know."""

    documents: Callable[[ReadStatistics], Iterator[Document]]
    mark: list[Any] | None


class Origin:
    """Once it has a `tokenizer`, its conversations come as `RenderedDocument`s.

    Once it has a `commit`, a data set on the hub is read as it was then.
    """

    def __init__(self, name: str, data: Any, options: ReadOptions) -> None:
        self.name = name
        self.data = os.fspath(data) if isinstance(data, os.PathLike) else data
        self.options = options
        self.is_on_hub = isinstance(self.data, str) and self.data.startswith(data_sets.HUB_PREFIX)
        self.is_path = isinstance(self.data, str) and not self.is_on_hub
        self.place = self.data if self.is_path else name
        self.tokenizer: Tokenizer | None = None
        self.commit: str | None = None
        # A wrong path is refused now, not after the origins before it have been read.
        seen = ReadStatistics()
        if self.is_path and not any(find_files(self.data, options.format, seen)):
            remedy = " ".join([*seen.notes[:1], f"Check {arg('data')} and {arg('format')}."])
            raise PrismError(f"{self.data} holds no file to read. {remedy}")

    def preview(self) -> Iterator[Document]:
        """The documents, without using up an iterator or counting them in any statistics."""
        twin = copy(self)
        if not (isinstance(self.data, str) or data_sets.is_data_set(self.data)):
            self.data, twin.data = tee(self.data)
        return twin.documents(ReadStatistics())

    def documents(self, statistics: ReadStatistics) -> Iterator[Document]:
        count = 0
        found = self._documents(self.streams(statistics), statistics)
        for document in islice(found, self.options.max_documents):
            count += 1
            yield document
        if count == self.options.max_documents:
            statistics.note(f"{self.name}: reading stopped at the limit of {count:,} document(s).")
        if count == 0:
            first = next((note for note in statistics.notes if note.startswith("Skipped")), None)
            cause = f"no text that can be read. {first}" if first else "no text: it is empty."
            raise PrismError(f"{self.place} has {cause} Check it, and {arg('text_field')}.")

    def read_all(self, parse: Callable[[Stream, Record, int], Parsed], what: str) -> list[Parsed]:
        """What `parse` makes of each record, for files of questions or tasks."""
        statistics = ReadStatistics()
        parsed = self._parsed(self.streams(statistics), parse, statistics)
        found = list(islice(parsed, self.options.max_documents))
        statistics.warn()
        if not found:
            raise PrismError(f"{self.place} holds no {what}. Check the file.")
        return found

    def streams(self, statistics: ReadStatistics) -> Iterator[Stream]:
        if self.is_path:
            for file in find_files(self.data, self.options.format, statistics):
                yield self._file_stream(file, statistics)
            return
        data = self.data
        if self.is_on_hub:
            data = data_sets.open_hub(data, self.commit, statistics.note)
        if data_sets.is_data_set(data):
            records = data_sets.read_data_set(data, self.name, statistics.note)
        else:
            records = (Record(f"item {n}", value) for n, value in enumerate(data, 1))
        yield Stream(records, self.name, self.name)

    def pieces(self, statistics: ReadStatistics) -> list[Piece]:
        """Parts that can be read apart: groups of a large origin's files. Any other is one."""
        found = []
        seen = ReadStatistics()
        if isinstance(self.data, str) and self.options.max_documents is None:
            found = self._hub_pieces(seen) if self.is_on_hub else self._file_pieces(seen)
        if len(found) < 2:
            return [Piece(self.documents, None)]
        statistics.add(seen)
        return found

    def _file_pieces(self, seen: ReadStatistics) -> list[Piece]:
        def documents(files: list[File], statistics: ReadStatistics) -> Iterator[Document]:
            return self._documents((self._file_stream(f, statistics) for f in files), statistics)

        pieces = []
        size = PIECE_BYTES
        for file in find_files(self.data, self.options.format, seen):
            if size >= PIECE_BYTES:
                size = 0
                files: list[File] = []
                mark: list[Any] = [self.name]
                pieces.append(Piece(partial(documents, files), mark))
            status = file.path.stat()
            files.append(file)
            mark.append([file.name, status.st_size, status.st_mtime_ns])
            size += status.st_size
        return pieces

    def _hub_pieces(self, seen: ReadStatistics) -> list[Piece]:
        data_set = data_sets.open_hub(self.data, self.commit, seen.note)
        count = data_set.num_shards if data_set.num_shards >= FEWEST_HUB_FILES else 0

        def documents(number: int, statistics: ReadStatistics) -> Iterator[Document]:
            name = f"{self.name}/{number}"
            records = data_sets.read_data_set(data_set.shard(count, number), name, statistics.note)
            return self._documents([Stream(records, name, name)], statistics)

        mark = [self.name, self.data, self.commit]
        return [
            Piece(partial(documents, n), [*mark, n] if self.commit else None) for n in range(count)
        ]

    def _file_stream(self, file: File, statistics: ReadStatistics) -> Stream:
        statistics.files += 1
        if file.kind == "corpus":
            records = self._corpus_records(Corpus(file.path))
        elif file.kind in ("saved", "parquet", "arrow"):
            records = data_sets.read_stored(file.path, file.kind, statistics.note)
        else:
            text = TextFile(file.path, self.options.encoding, statistics.note)
            if file.kind == "text":
                records = read_text(text, self.options, statistics.note)
            elif file.kind in ("csv", "tsv"):
                records = read_table(text, file.kind, self.options, statistics.note)
            else:
                records = read_json(text, file.kind, self.options, statistics.note)
        is_whole = file.kind == "text" and self.options.separator is None
        return Stream(records, str(file.path), file.name, is_whole)

    def _corpus_records(self, corpus: Corpus) -> Iterator[Record]:
        """Under the names that were asked for. Its text fields are joined already."""
        first, *others = self.options.text_fields
        for number, document in enumerate(corpus, 1):
            said = dict.fromkeys(others) | {first: document.text}
            if document.conversation and "text" not in document.conversation:
                said = document.conversation
            fields = document.metadata | said | {self.options.id_field or "id": document.id}
            yield Record(f"document {number}", fields)

    def _documents(self, streams: Iterable[Stream], counts: ReadStatistics) -> Iterator[Document]:
        parse = DocumentParser(self.name, self.options, self.tokenizer, counts)
        for document in self._parsed(streams, parse, counts):
            if not document.text or document.text.isspace():
                counts.empty += 1
            else:
                yield document

    def _parsed(
        self,
        streams: Iterable[Stream],
        parse: Callable[[Stream, Record, int], Parsed],
        statistics: ReadStatistics,
    ) -> Iterator[Parsed]:
        """A broken record stops the job, or is skipped and counted."""
        for stream in streams:
            number = 0
            for number, record in enumerate(stream.records, 1):
                statistics.read += 1
                try:
                    if isinstance(record.value, BrokenRecord):
                        raise record.value
                    yield parse(stream, record, number)
                except BrokenRecord as problem:
                    place = f"{stream.place}, {record.place}"
                    if self.options.skip_broken:
                        statistics.skipped += 1
                        statistics.note(f"Skipped {place}: {problem.cause}.")
                    elif number == 1 and not stream.is_whole:
                        # The rest of the file is likely the same, so skipping is no remedy.
                        raise PrismError(f"{place}: {problem}.") from None
                    else:
                        flag = arg("skip_broken", True)
                        raise PrismError(f"{place}: {problem}. To leave it out: {flag}.") from None
            if number == 0:
                statistics.note(f"{stream.place} holds no records.")


def origins_of(data: Any, options: ReadOptions) -> list[Origin]:
    """A string or path names files. A list of `Path`s or a mapping by name gives several origins.

    Any other iterable holds the documents themselves, as strings or mappings.
    """
    data = data.path if isinstance(data, Corpus) else data
    if isinstance(data, str | os.PathLike):
        named = named_paths([os.fspath(data)])
    elif isinstance(data, Mapping) and not data_sets.is_data_set(data):
        named = {str(name): value for name, value in data.items()}
        key = options.text_fields[0]
        if key in named and not isinstance(named[key], chain) and not _names_files(named[key]):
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


def _names_files(value: Any) -> bool:
    path = str(value)
    return os.path.exists(path) or next(glob.iglob(path, recursive=True), None) is not None  # noqa: PTH110, PTH207


def only_origin(data: Any, options: ReadOptions) -> Origin:
    """For questions, messages and tasks, which are read from one place."""
    if len(origins := origins_of(data, options)) > 1:
        raise PrismError(
            f"{len(origins)} files or sets were given where one is read. Give one, or a folder or "
            "a glob that covers them."
        )
    return origins[0]


def check_paths(named: dict[str, Any], options: ReadOptions) -> None:
    for name, path in named.items():
        Origin(name, path, options)


def named_paths(paths: list[str]) -> dict[str, Any]:
    """Origins are named by their last part, and in full where that is not enough."""
    if "" in paths:
        raise PrismError(f"{arg('data')} is empty. Give a file, a folder, a glob or hf:NAME.")
    if repeated := [path for path, count in Counter(paths).items() if count > 1]:
        raise PrismError(f"{repeated[0]} is given twice. To repeat it, use {arg('weights')}.")
    short = {
        path: path if path.startswith(data_sets.HUB_PREFIX) else Path(path).resolve().name
        for path in paths
    }
    uses = Counter(short.values())
    return {display_name(name if uses[name] == 1 else path): path for path, name in short.items()}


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
