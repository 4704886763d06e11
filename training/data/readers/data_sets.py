"""Whatever has a schema: Parquet and Arrow files, and data sets of the datasets library.

That library's JSON and CSV loaders are not used. They infer a type for each column, which turns the
id "007" into 7, and they cannot name or skip a broken line.
"""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from prism.data.fields import field_key
from prism.errors import PrismError, arg, first_line
from prism.storage.text_files import decompressed
from prism.terminal import log
from training.config.reading import ReadOptions
from training.data.readers.conversations import forms_of
from training.data.readers.records import Record

HUB_PREFIX = "hf:"
_HUB_REMEDY = "The form is hf:NAME:CONFIG:SPLIT, or NAME@REVISION; check it and the network"
_ROWS_AT_ONCE = 256  # few, since a row may hold a book or an image
_SECONDS_BETWEEN_TRIES = (10, 30, 60, 120, 300, 600)  # 19 minutes outlast most outages


def is_data_set(value: object) -> bool:
    return any(kind.__module__.startswith("datasets.") for kind in type(value).__mro__)


def read_data_set(data_set: Any, name: str, note: Callable[[str], None]) -> Iterator[Record]:
    data_set = _one_split(data_set, name, note)
    number = 0
    with _reported(name, "Check that it is whole"):
        for wait in (*_SECONDS_BETWEEN_TRIES, None):
            # As Arrow, so that image and audio columns are not decoded.
            batches = data_set.with_format("arrow").iter(batch_size=_ROWS_AT_ONCE)
            try:
                for fields in islice(_rows(batches), number, None):
                    number += 1
                    yield Record(f"row {number}", fields)
                return
            except Exception as error:
                # datasets waits out a lost connection, 429 and 503, but no other server's fault.
                status = getattr(getattr(error, "response", None), "status_code", 0)
                if wait is None or status < 500:
                    raise
                log.warning(f"{name}: the server answered {status}. Trying again in {wait} s.")
                time.sleep(wait)


def _rows(batches: Iterable[pa.Table | pa.RecordBatch]) -> Iterator[dict[str, Any]]:
    of_conversations = {"tools", *chain.from_iterable(forms_of(ReadOptions()))}
    for batch in batches:
        columns = [
            (one.name, one.type, field_key(one.name) in of_conversations) for one in batch.schema
        ]
        for row in batch.to_pylist():
            yield {name: _as_written(row[name], kind, is_said) for name, kind, is_said in columns}


def _as_written(value: Any, kind: pa.DataType, drops_nulls: bool) -> Any:
    """Undo what Arrow does to values that differ in shape.

    It holds them as JSON text, or else gives each object the keys of all, with nulls. In a
    conversation, a template would write those out, as arguments of another tool.
    """
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(kind, pa.StructType):
        kept = [part for part in kind if value[part.name] is not None or not drops_nulls]
        return {part.name: _as_written(value[part.name], part.type, drops_nulls) for part in kept}
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return [_as_written(item, kind.value_type, drops_nulls) for item in value]
    return value


def _one_split(data_set: Any, name: str, note: Callable[[str], None]) -> Any:
    if not isinstance(data_set, dict):
        return data_set
    if "train" not in data_set and len(data_set) != 1:
        raise PrismError(f"{name} has the splits {', '.join(data_set)}. Give one of them.")
    split = "train" if "train" in data_set else next(iter(data_set))
    if len(data_set) > 1:
        note(f'{name} has the splits {", ".join(data_set)}. Only "{split}" was read.')
    return data_set[split]


def _hub_parts(specification: str) -> list[str | None]:
    """The name, revision, config and split in `hf:NAME[@REVISION][:CONFIG[:SPLIT]]`."""
    repository, _, rest = specification.removeprefix(HUB_PREFIX).partition(":")
    name, _, revision = repository.partition("@")
    config, _, split = rest.partition(":")
    return [part or None for part in (name, revision, config, split)]


def hub_commit(specification: str) -> str | None:
    """The commit that it names today. datasets also takes a local folder, which has none."""
    from huggingface_hub import HfApi

    name, revision, _, _ = _hub_parts(specification)
    if name is None or Path(name).is_dir():
        return None
    with _reported(specification, _HUB_REMEDY):
        return HfApi().dataset_info(name, revision=revision).sha


def open_hub(specification: str, commit: str | None, note: Callable[[str], None]) -> Any:
    import datasets

    name, revision, config, split = _hub_parts(specification)
    with _reported(specification, _HUB_REMEDY):
        data_set = datasets.load_dataset(
            name, config, split=split, revision=commit or revision, streaming=True
        )
    return _one_split(data_set, specification, note)


def read_stored(path: Path, kind: str, note: Callable[[str], None]) -> Iterator[Record]:
    """A Parquet or Arrow file, or a folder from `save_to_disk`."""
    with _reported(path, f"Check that it is whole, and its {arg('format')}"):
        if kind == "saved":
            import datasets

            yield from read_data_set(datasets.load_from_disk(str(path)), str(path), note)
        else:
            for number, fields in enumerate(_rows(_batches(path, kind)), 1):
                yield Record(f"row {number}", fields)


def _batches(path: Path, kind: str) -> Iterable[pa.RecordBatch]:
    import pyarrow.parquet

    # These formats are read from the end, so a compressed file is unpacked into memory.
    with path.open("rb") as raw, decompressed(path) as stream:
        start = stream.read(8)
        is_plain = start == raw.read(8)
        file = pa.memory_map(str(path)) if is_plain else pa.py_buffer(start + stream.read())
    if kind == "parquet":
        return pyarrow.parquet.ParquetFile(file).iter_batches(_ROWS_AT_ONCE)
    opened = pa.ipc.open_file(file) if start.startswith(b"ARROW1") else pa.ipc.open_stream(file)
    return opened.read_all().to_batches(_ROWS_AT_ONCE)


@contextmanager
def _reported(place: object, remedy: str) -> Iterator[None]:
    try:
        yield
    except PrismError:
        raise
    except Exception as error:  # datasets passes on the errors of half a dozen libraries
        raise PrismError(f"{place} cannot be read ({first_line(error)}). {remedy}.") from None
