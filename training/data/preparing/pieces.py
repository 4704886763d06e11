"""The pieces of a corpus that is being prepared, which ranks share and a resumed job skips.

Each is cut into shards in a folder of its own, and at the end they move into the corpus's. A corpus
with no large origin is one piece.
"""

import json
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from prism.compute.ranks import Ranks
from prism.data.corpus import SPLITS, shard_path
from prism.data.fields import OUR_FIELDS, field_of, item_texts, our_field, stored_as, value_text
from prism.data.shard import Document
from prism.data.tokenizer import CORES, Tokenizer
from prism.errors import PrismError, arg
from prism.storage.checksums import fault_in
from prism.storage.files import remove, replacing
from prism.terminal import progress, quoted
from training.config.reading import DataOptions
from training.data.preparing import shards
from training.data.readers.origins import Origin, Piece
from training.data.readers.records import ReadStatistics

WORK = "pieces"
_HASHES_AT_ONCE = 1 << 24  # 128 MB

Receipt = dict[str, Any]


class Pieces:
    """After `write`, `statistics` has what was read, and `repeats` counts texts and ids."""

    def __init__(self, origins: list[Origin], options: DataOptions, tokenizer: Tokenizer) -> None:
        self.origins = origins
        self.options = options
        self.tokenizer = tokenizer
        self.statistics = ReadStatistics()
        self.repeats: dict[str, int] = {}
        self._all = [Piece(lambda seen: chain(*(one.documents(seen) for one in origins)), None)]
        for origin in origins:
            origin.tokenizer = tokenizer

    def find(self) -> None:
        """Split the large origins. Until then, all is one piece."""
        found = [piece for origin in self.origins for piece in origin.pieces(self.statistics)]
        if len(found) > len(self.origins):
            self._all = found

    def __len__(self) -> int:
        return len(self._all)

    def keys(self) -> list[str | None]:
        return list(map(self._key, range(len(self))))

    def _key(self, number: int) -> str | None:
        """It names all that decides a piece's shards, if that is known without reading it."""
        mark = self._all[number].mark
        tokenizer = [self.tokenizer.fingerprint, self.tokenizer.chat_template]
        given = [mark, self.options.model_dump(), *tokenizer]
        return xxhash.xxh3_128_hexdigest(json.dumps(given).encode()) if mark else None

    def names(self) -> Iterator[str]:
        """Of the shards, by reading all of the text."""
        for number in range(len(self)):
            for pending in self._cut(number, ReadStatistics(), set()):
                yield pending.name(self.tokenizer)

    def write(self, out: Path, ranks: Ranks) -> list[Receipt]:
        numbers = range(len(self))
        done = ranks.map(lambda mine: [self._written(out, number) for number in mine], numbers)
        met = {condition for piece in done for condition in piece["met"]}
        if unmet := [condition for condition in self.options.exclude if condition not in met]:
            raise PrismError(f"no document has {quoted(unmet[0])}. Check {arg('exclude')}.")
        for piece in done:
            self.statistics.add(ReadStatistics(**piece["statistics"]))
        for name in ("duplicates", "repeated_ids"):
            self.repeats[name] = count_repeats([_home(out, n) / name for n in numbers], ranks)
        ranks.leader(lambda: remove(out / "shards"))
        firsts = list(accumulate((len(piece["shards"]) for piece in done), initial=0))
        moved = ranks.map(
            lambda mine: [_moved(out, n, firsts[n], done[n]["shards"]) for n in mine], numbers
        )
        return list(chain(*moved))

    def _written(self, out: Path, number: int) -> dict[str, Any]:
        home = _home(out, number)
        record = home / "piece.json"
        if record.is_file() and (key := self._key(number)):
            earlier = json.loads(record.read_bytes())
            files = (pair for shard in earlier["shards"] for pair in shard["checksums"].items())
            if earlier["key"] == key and not any(fault_in(home / n, own) for n, own in files):
                return earlier
        record.unlink(missing_ok=True)
        (home / "shards").mkdir(parents=True, exist_ok=True)
        statistics = ReadStatistics()
        met: set[str] = set()
        receipts = []
        waiting: deque[Future[Receipt]] = deque()
        # While one shard's last long documents occupy one core, another's keep the rest busy.
        workers = 2 + CORES // 16
        title = f"Preparing piece {number + 1:,} of {len(self):,}" if len(self) > 1 else "Preparing"
        with (
            ThreadPoolExecutor(workers) as pool,
            progress(title, None) as report,
            (home / "duplicates").open("wb") as texts,
            (home / "repeated_ids").open("wb") as ids,
        ):
            for pending in self._cut(number, statistics, met):
                waiting.append(pool.submit(shards.write_pending, home, pending, self.tokenizer))
                texts.write(np.array(pending.hashes, np.uint64).data)
                hashes = [xxhash.xxh3_64_intdigest(one.id.encode()) for one in pending.documents]
                ids.write(np.array(hashes, np.uint64).data)
                if len(waiting) > workers:
                    receipts.append(waiting.popleft().result())
                report(statistics.read, f"{statistics.read:,} documents read")
            receipts += [future.result() for future in waiting]
        written = {
            "key": self._key(number),
            "shards": receipts,
            "met": sorted(met),
            "statistics": asdict(statistics),
        }
        with replacing(record) as partial:
            partial.write_text(json.dumps(written))
        return written

    def _cut(
        self, number: int, statistics: ReadStatistics, met: set[str]
    ) -> Iterator[shards.Pending]:
        def documents() -> Iterator[Document]:
            for document in self._all[number].documents(statistics):
                if conditions := conditions_met(document, self.options.exclude):
                    statistics.excluded += 1
                    met.update(conditions)
                else:
                    yield document

        return shards.cut_into_shards(documents(), self.options.holdout, len(self) == 1)


def _home(out: Path, number: int) -> Path:
    return out / WORK / str(number)


def _moved(out: Path, piece: int, first: int, receipts: list[Receipt]) -> list[Receipt]:
    """Give its shards their numbers in the corpus."""
    (out / "shards").mkdir(exist_ok=True)
    moved = []
    for number, receipt in enumerate(receipts):
        checksums = {}
        for split in SPLITS:
            old = shard_path(Path(), number, split).as_posix()
            new = shard_path(Path(), first + number, split).as_posix()
            if old in receipt["checksums"]:
                (_home(out, piece) / old).replace(out / new)
                checksums[new] = receipt["checksums"][old]
        moved.append(receipt | {"checksums": checksums})
    return moved


def conditions_met(document: Document, conditions: list[str]) -> list[str]:
    """As a query's filter reads them: a document's own field comes before one of ours."""
    met = []
    for condition in conditions:
        name, _, wanted = condition.partition("=")
        name = "id" if name.strip() == "document" else name.strip()
        value = field_of(document.metadata, name)
        if value is None and name in OUR_FIELDS:
            value = our_field(name, getattr(document, stored_as(name)))
        if wanted in (value_text(value), *item_texts(value)):
            met.append(condition)
    return met


def count_repeats(paths: list[Path], ranks: Ranks) -> int:
    """How many of the 64-bit hashes in these files equal an earlier one, a bucket at a time."""

    def repeats(bucket: int) -> int:
        found = [np.empty(0, np.uint64)]
        for path in paths:
            with path.open("rb") as file:
                while len(some := np.frombuffer(file.read(_HASHES_AT_ONCE * 8), np.uint64)):
                    found.append(some[some % buckets == bucket])
        return sum(map(len, found)) - len(np.unique(np.concatenate(found)))

    size = ranks.leader(lambda: sum(path.stat().st_size for path in paths))
    buckets = size // (8 * _HASHES_AT_ONCE) + 1
    return sum(ranks.map(lambda mine: list(map(repeats, mine)), range(buckets)))
