"""The pieces of a corpus that is being prepared, which ranks share and a resumed job skips.

Each is cut into shards by itself, in a folder of its own. The first one's is the corpus's, and the
others' shards move there at the end. A corpus with no large origin is one piece.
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

from prism.data.corpus import SPLITS, shard_path
from prism.data.fields import OUR_FIELDS, field_of, item_texts, our_field, stored_as, value_text
from prism.data.shard import Document
from prism.data.tokenizer import CORES, Tokenizer
from prism.errors import PrismError, arg
from prism.ranks import Ranks
from prism.storage import fault_in, replacing
from prism.terminal import progress, quoted
from training.preparing import shards
from training.readers.options import DataOptions
from training.readers.origins import Origin, Piece
from training.readers.records import ReadStatistics

WORK = "pieces"
_HASHES_AT_ONCE = 1 << 24
_COUNTED = ("duplicates", "repeated_ids")

Receipt = dict[str, Any]


class Pieces:
    """`statistics` has what was noted in finding them, and after `write` all that was read."""

    def __init__(
        self, origins: list[Origin], options: DataOptions, tokenizer: Tokenizer, split: bool = True
    ) -> None:
        self._options, self.tokenizer, self.statistics = options, tokenizer, ReadStatistics()
        for origin in origins:
            origin.tokenizer = tokenizer
        self._all = [one for origin in origins if split for one in origin.pieces(self.statistics)]
        if len(self._all) <= len(origins):
            self._all = [Piece(lambda seen: chain(*(o.documents(seen) for o in origins)), None)]

    def __len__(self) -> int:
        return len(self._all)

    def keys(self) -> list[str | None]:
        return list(map(self._key, range(len(self))))

    def _key(self, number: int) -> str | None:
        """It names all that decides a piece's shards, if that is known without reading it."""
        tokenizer, mark = self.tokenizer, self._all[number].mark
        given = [mark, self._options.model_dump(), tokenizer.fingerprint, tokenizer.chat_template]
        return xxhash.xxh3_128_hexdigest(json.dumps(given).encode()) if mark else None

    def names(self) -> Iterator[str]:
        """Of the shards, by reading all of the text."""
        for number in range(len(self)):
            for pending in self._cut(number, ReadStatistics(), set()):
                yield pending.name(self.tokenizer)

    def write(self, out: Path, ranks: Ranks) -> tuple[list[Receipt], dict[str, int]]:
        """It gives the shards' receipts, and how many texts and ids are repeats."""
        numbers = range(len(self))
        done = ranks.map(lambda mine: [self._written(out, number) for number in mine], numbers)
        met = {condition for piece in done for condition in piece["met"]}
        if unmet := [condition for condition in self._options.exclude if condition not in met]:
            raise PrismError(f"no document has {quoted(unmet[0])}. Check {arg('exclude')}.")
        for piece in done:
            self.statistics.add(ReadStatistics(**piece["statistics"]))
        repeats = {
            name: count_repeats([_work(out, number) / name for number in numbers], ranks)
            for name in _COUNTED
        }
        firsts = list(accumulate((len(piece["shards"]) for piece in done), initial=0))
        moved = ranks.map(
            lambda mine: [_moved(out, n, firsts[n], done[n]["shards"]) for n in mine], numbers
        )
        return list(chain(*moved)), repeats

    def _written(self, out: Path, number: int) -> dict[str, Any]:
        home, record = _home(out, number), _work(out, number) / "piece.json"
        if record.is_file() and (key := self._key(number)):
            earlier = json.loads(record.read_bytes())
            files = (pair for shard in earlier["shards"] for pair in shard["checksums"].items())
            if earlier["key"] == key and not any(fault_in(home / n, own) for n, own in files):
                return earlier
        record.unlink(missing_ok=True)
        for folder in (home / "shards", record.parent):
            folder.mkdir(parents=True, exist_ok=True)
        statistics, met, receipts = ReadStatistics(), set[str](), []
        # While one shard's last long documents occupy one core, another's keep the rest busy.
        workers, waiting = 2 + CORES // 16, deque[Future[Receipt]]()
        title = "Preparing" + f" piece {number + 1:,} of {len(self):,}" * (len(self) > 1)
        with (
            ThreadPoolExecutor(workers) as pool,
            progress(title, None) as report,
            record.with_name(_COUNTED[0]).open("wb") as texts,
            record.with_name(_COUNTED[1]).open("wb") as ids,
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
                if conditions := conditions_met(document, self._options.exclude):
                    statistics.excluded += 1
                    met.update(conditions)
                else:
                    yield document

        return shards.cut_into_shards(documents(), self._options.holdout, len(self) == 1)


def _work(out: Path, number: int) -> Path:
    return out / WORK / str(number)


def _home(out: Path, number: int) -> Path:
    return _work(out, number) if number else out


def _moved(out: Path, piece: int, first: int, receipts: list[Receipt]) -> list[Receipt]:
    """Give its shards their numbers in the corpus."""
    home, moved = _home(out, piece), []
    for number, receipt in enumerate(receipts):
        checksums = {}
        for split in SPLITS:
            old, new = shard_path(Path(), number, split), shard_path(Path(), first + number, split)
            if (known := receipt["checksums"].get(old.as_posix())) is None:
                (out / new).unlink(missing_ok=True)
            else:
                (home / old).replace(out / new)
                checksums[new.as_posix()] = known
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
        met += [condition] * (wanted in (value_text(value), *item_texts(value)))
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

    buckets = (
        ranks.leader(lambda: sum(p.stat().st_size for p in paths)) // (8 * _HASHES_AT_ONCE) + 1
    )
    return sum(ranks.map(lambda mine: list(map(repeats, mine)), range(buckets)))
