"""One segment's merge as tasks, which ranks share and which survive a kill."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from attribution.index.blocks import Blocks
from attribution.index.merge import Merge
from attribution.index.ngrams import NgramMerge
from attribution.index.profiles import FILES, write_profiles
from prism.storage import flush_to_disk, remove, replacing
from prism.terminal import log, progress

_PLAN = "plan.json"
_PROFILES = "profiles"

Kept = Callable[[np.ndarray], np.ndarray]


class Merging:
    """It writes into `home`. A finished task leaves its result in a folder beside the blocks."""

    def __init__(self, blocks: Blocks, part: int, home: Path, has_tables: bool) -> None:
        self._blocks, self._part, self._home = blocks, part, home
        self._own = blocks.of(part)
        self._done = blocks.folder / f"merged-{part}"
        self._ngrams = NgramMerge(blocks.parts[part], home) if has_tables else None

    def run(self, plan: str, lists: Merge, kept: Kept) -> dict[str, int]:
        """It gives what the manifest says of the tables. `plan` names what `kept` keeps."""
        runtime, tasks = self._blocks.runtime, dict[str, Callable[[], object]]()
        if ngrams := self._ngrams:
            # The longest task, since it is the only one that is not cut up.
            tasks[_PROFILES] = self._write_profiles
            for number, keys in enumerate(ngrams.portions):
                tasks[f"ngrams-{number}"] = partial(ngrams.write, keys, self._mapped("ngrams"))
        names = [f"lists-{number}" for number in range(len(lists.portions))]
        for name, some in zip(names, lists.portions, strict=True):
            tasks[name] = partial(lists.write, some, map(kept, self._entries_in(some)))
        mine = runtime.share(runtime.leader(lambda: self._begin(plan, lists, list(tasks))))

        def work() -> None:
            with progress("Merging", len(mine)) as report:
                for done, name in enumerate(mine, 1):
                    result = tasks[name]()
                    with replacing(self._done / name) as new, new.open("wb") as file:
                        np.save(file, np.asarray(() if result is None else result))
                    report(done, f"{done:,} portions")

        def finish() -> dict[str, int]:
            size = self._blocks.lm.model.config.vocab_size
            with progress("Writing the directory", None):
                lists.finish(lambda: (np.load(self._done / name) for name in names), size)
            return {"passages": int(np.load(self._done / _PROFILES))} if ngrams else {}

        runtime.each(work)
        return runtime.leader(finish)

    def _begin(self, plan: str, lists: Merge, names: list[str]) -> list[str]:
        """The tasks that are left."""
        path = self._done / _PLAN
        if self._home.is_dir() and path.is_file() and path.read_text() == plan:
            left = [name for name in names if not (self._done / name).exists()]
            log.info(f"Resuming the merge, with {len(left):,} of {len(names):,} portions left.")
            return left
        for folder in (self._done, self._home):
            remove(folder)
            folder.mkdir()
        lists.begin()
        if self._ngrams:
            self._ngrams.begin()
        flush_to_disk(self._home)
        with replacing(path) as new:
            new.write_text(plan)
        return names

    def _mapped(self, name: str) -> Iterator[np.ndarray]:
        return (block.mapped(name) for block in self._own)

    def _entries_in(self, lists: range) -> Iterator[np.ndarray]:
        for entries in self._mapped("entries"):
            # NumPy's own search would first copy the whole column.
            start, stop = (bisect_left(entries["list"], edge) for edge in (lists.start, lists.stop))
            yield entries[start:stop].copy()

    def _write_profiles(self) -> int:
        blocks, part = self._blocks, self._part
        count = sum(map(len, blocks.passages(part)))
        width = blocks.coding()[0].passage_whitening.projection_DE.shape[1]
        write_profiles(blocks.passages(part), count, blocks.prototypes, width, self._home)
        for name in FILES:
            flush_to_disk(self._home / name)
        return count
