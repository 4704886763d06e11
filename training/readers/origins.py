"""An origin is one `--data` argument, or one Python iterable, read as documents."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, tee
from pathlib import Path
from typing import Any, NamedTuple

from prism.data.corpus import Corpus, Document
from prism.errors import PrismError
from training.readers import data_sets
from training.readers.decoding import TextFile
from training.readers.fields import split_record
from training.readers.files import File, display_name, find_files
from training.readers.json_text import read_json
from training.readers.options import ReadOptions
from training.readers.plain_text import read_text
from training.readers.records import BrokenRecord, ReadStatistics, Record
from training.readers.tables import read_table


class Stream(NamedTuple):
    """One file's records. `place` names it in messages, and `file` in ids."""

    records: Iterator[Record]
    place: str
    file: str
    is_whole: bool


class Origin:
    def __init__(self, name: str, data: Any, options: ReadOptions) -> None:
        self.name = name
        self.data = os.fspath(data) if isinstance(data, os.PathLike) else data
        self.options = options

    @property
    def is_on_hub(self) -> bool:
        return isinstance(self.data, str) and self.data.startswith(data_sets.HUB_PREFIX)

    def check(self) -> None:
        """Refuse a wrong path now, not after the origins before it have been read."""
        if isinstance(self.data, str) and not self.is_on_hub:
            statistics = ReadStatistics()
            if next(find_files(self.data, self.options.format, statistics), None) is None:
                cause = (
                    statistics.notes[0] if statistics.notes else "Check the path given to --data."
                )
                raise PrismError(f"{self.data} holds no file to read. {cause}")

    def preview(self) -> Iterator[Document]:
        """The documents, without using them up or accounting for them."""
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
            statistics.note(f"{self.name}: reading stopped at --max-documents {most}.")
        if count == 0:
            shown = self.data if isinstance(self.data, str) else self.name
            cause = "no text that can be read" if statistics.skipped else "no text: it is empty"
            raise PrismError(f"{shown} has {cause}. Check it, and --text-field.")

    def streams(self, statistics: ReadStatistics) -> Iterator[Stream]:
        if isinstance(self.data, str) and not self.is_on_hub:
            for file in find_files(self.data, self.options.format, statistics):
                statistics.files += 1
                is_whole = file.kind == "text" and self.options.separator is None
                yield Stream(
                    self._file_records(file, statistics), str(file.path), file.name, is_whole
                )
            return
        if self.is_on_hub:
            records = data_sets.read_hub(self.data, statistics.note)
        elif data_sets.is_data_set(self.data):
            records = data_sets.read_data_set(self.data, self.name, statistics.note)
        else:
            records = (Record(f"item {n}", value) for n, value in enumerate(self.data, 1))
        yield Stream(records, self.name, self.name, is_whole=False)

    def _all_documents(self, statistics: ReadStatistics) -> Iterator[Document]:
        for stream in self.streams(statistics):
            yield from self._convert(*stream, statistics)

    def _file_records(self, file: File, statistics: ReadStatistics) -> Iterator[Record]:
        if file.kind == "corpus":
            fields = (self.options.text_field, self.options.id_field or "id")
            return (
                Record(f"document {n}", d.metadata | {fields[0]: d.text, fields[1]: d.id})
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

    def _convert(
        self,
        records: Iterator[Record],
        place: str,
        file: str,
        is_whole: bool,
        statistics: ReadStatistics,
    ) -> Iterator[Document]:
        number = 0
        for number, record in enumerate(records, 1):
            statistics.read += 1
            try:
                text, identifier, metadata = split_record(
                    record.value, self.options, statistics.note
                )
            except BrokenRecord as problem:
                message = f"{place}, {record.place}: {problem}"
                if not self.options.skip_broken:
                    raise PrismError(f"{message}. To leave it out: --skip-broken.") from None
                statistics.skipped += 1
                statistics.note(f"Skipped {message}.")
                continue
            if not text or text.isspace():
                statistics.empty += 1
                continue
            identifier = identifier or (file if is_whole else f"{file}:{number}")
            yield Document(id=identifier, text=text, metadata=metadata, origin=self.name, file=file)
        if number == 0:
            statistics.note(f"{place} holds no records.")


def origins_of(data: Any, options: ReadOptions) -> list[Origin]:
    """A string or path names files. A list of `Path`s or a mapping by name gives several origins.

    Any other iterable holds the documents themselves, as strings or mappings.
    """
    data = data.path if isinstance(data, Corpus) else data
    if isinstance(data, str | os.PathLike):
        named = {_path_name(data): data}
    elif isinstance(data, Mapping) and not data_sets.is_data_set(data):
        named = {str(name): value for name, value in data.items()}
        if options.text_field in named:
            raise PrismError(
                f'a mapping gives origins by name, but this one has a "{options.text_field}" key, '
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
        raise PrismError(f"{repeated[0]} is given twice. To read it more often, use --weights.")
    uses = Counter(map(_path_name, paths))
    return {_path_name(p) if uses[_path_name(p)] == 1 else display_name(p): p for p in paths}


def _path_name(path: str | os.PathLike[str]) -> str:
    text = os.fspath(path)
    if not text:
        raise PrismError("--data is empty. Give a file, a folder, a glob or hf:NAME.")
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
