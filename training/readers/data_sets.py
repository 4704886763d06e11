"""Whatever has a schema is read by the datasets library: Parquet, Arrow, saved and hub data sets.

Its JSON and CSV loaders are not used. They infer a type for each column, which turns the id "007"
into 7 and refuses a field that changes type, and they cannot name or skip a broken line.
"""

import glob
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from prism.errors import PrismError, arg, first_line
from prism.terminal import log
from training.readers.decoding import read_blocks
from training.readers.records import Record

HUB_PREFIX = "hf:"
_ROWS_AT_ONCE = 256
_SECONDS_BETWEEN_TRIES = (10, 30, 60, 120, 300, 600)


def is_saved_data_set(folder: Path) -> bool:
    has_state = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return has_state or (folder / "dataset_dict.json").is_file()


def is_data_set(value: object) -> bool:
    return any(kind.__module__.startswith("datasets.") for kind in type(value).__mro__)


def read_data_set(data_set: Any, name: str, note: Callable[[str], None]) -> Iterator[Record]:
    data_set, number = _one_split(data_set, name, note), 0
    with _reported(name, "Check that it is whole"):
        for wait in (*_SECONDS_BETWEEN_TRIES, None):
            # As Arrow, so that image and audio columns are not decoded.
            batches = data_set.with_format("arrow").iter(batch_size=_ROWS_AT_ONCE)
            try:
                for fields in islice((r for one in batches for r in one.to_pylist()), number, None):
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


def _one_split(data_set: Any, name: str, note: Callable[[str], None]) -> Any:
    if not isinstance(data_set, dict):
        return data_set
    if "train" not in data_set and len(data_set) != 1:
        raise PrismError(f"{name} has the splits {', '.join(data_set)}. Give one of them.")
    split = "train" if "train" in data_set else next(iter(data_set))
    if len(data_set) > 1:
        note(f'{name} has the splits {", ".join(data_set)}. Only "{split}" was read.')
    return data_set[split]


def read_saved(folder: Path, note: Callable[[str], None]) -> Iterator[Record]:
    import datasets

    with _reported(folder, "Save it again with save_to_disk"):
        data_set = datasets.load_from_disk(str(folder))
    return read_data_set(data_set, str(folder), note)


def open_hub(specification: str, note: Callable[[str], None]) -> Any:
    """`hf:NAME[:CONFIG[:SPLIT]]`, streamed."""
    import datasets

    name, config, split = [*specification.removeprefix(HUB_PREFIX).split(":", 2), "", ""][:3]
    with _reported(specification, "The form is hf:NAME:CONFIG:SPLIT; check it and the network"):
        data_set = datasets.load_dataset(name, config or None, split=split or None, streaming=True)
    return _one_split(data_set, specification, note)


def read_columnar(path: Path, kind: str, note: Callable[[str], None]) -> Iterator[Record]:
    import datasets
    import pyarrow as pa

    with _seekable(path) as plain:
        with _reported(path, f"Check that it is a whole {kind} file, or name its {arg('format')}"):
            if kind == "parquet":
                data_set = datasets.IterableDataset.from_parquet(
                    glob.escape(str(plain.absolute())), batch_size=_ROWS_AT_ONCE
                )
            elif (mapped := pa.memory_map(str(plain))).read(6) == b"ARROW1":
                data_set = datasets.Dataset(pa.ipc.open_file(mapped).read_all(), fingerprint="file")
            else:
                data_set = datasets.Dataset.from_file(str(plain))
        yield from read_data_set(data_set, str(path), note)


@contextmanager
def _seekable(path: Path) -> Iterator[Path]:
    """These formats are read from the end, so a compressed one is unpacked first."""
    with path.open("rb") as raw:
        is_plain = next(read_blocks(path), b"")[:8] == raw.read(8)
    if is_plain:
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        unpacked = Path(folder) / "unpacked"
        with unpacked.open("wb") as file:
            file.writelines(read_blocks(path))
        yield unpacked


@contextmanager
def _reported(place: object, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # datasets passes on the errors of half a dozen libraries
        raise PrismError(f"{place} cannot be read ({first_line(error)}). {remedy}.") from None
