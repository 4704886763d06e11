"""One segment's merge as stages of tasks, which ranks share and which survive a kill."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from attribution.index.blocks import Blocks
from attribution.index.merge import Merge, in_range, portions
from attribution.index.ngrams import NgramMerge
from attribution.index.profiles import ProfileMerge
from attribution.index.shards import Disks
from prism.storage import files_in, flush_to_disk, remove, replacing
from prism.terminal import log, progress

_PLAN = "plan.json"

Kept = Callable[[np.ndarray], np.ndarray]
Task = Callable[[], np.ndarray | None]


class Merging:
    """It writes into `home`. A finished task leaves its result in a folder beside the blocks."""

    def __init__(self, blocks: Blocks, part: int, home: Path, disks: Disks) -> None:
        self._blocks, self._part, self._home, self._disks = blocks, part, home, disks
        self._own, self._runtime = blocks.of(part), blocks.runtime
        self._done = blocks.folder / f"merged-{part}"
        self._geometry, self._codebook = blocks.coding()

    def begin(self, plan: str) -> None:
        """Keep what an attempt with the same plan left, or else start afresh."""
        path = self._done / _PLAN
        if self._home.is_dir() and path.is_file() and path.read_text() == plan:
            log.info("Resuming the merge.")
            return
        for folder in (self._done, self._home):
            remove(folder)
            folder.mkdir()
        self._disks.sweep(self._home.parent)
        self._disks.link(self._home)
        with replacing(path) as new:
            new.write_text(plan)

    def lists(self, sizes_K: np.ndarray, kept: Kept) -> None:
        """`sizes_K` counts the entries that `kept` keeps."""
        merge = Merge(sizes_K, self._codebook, self._home, len(self._disks.folders) or 1)
        model = self._blocks.lm.model

        def begin() -> None:
            merge.begin(self._geometry.filing(model.frozen_bank()))

        def write(lists: range) -> np.ndarray:
            return merge.write(lists, kept(in_range(self._mapped("entries"), "list", lists)[1]))

        written = self._stage("lists", begin, [partial(write, some) for some in merge.portions])
        counts = self._summed(partial(merge.count, vocabulary=model.config.vocab_size), written)
        tasks: list[Task] = [
            partial(merge.write_directory, some, _read(written)) for some in portions(counts[0])
        ]
        self._stage("directory", partial(merge.begin_directory, *counts), tasks)

    def ngrams(self) -> None:
        merge = NgramMerge(self._blocks.parts[self._part], self._home)
        tasks = [partial(merge.write, keys, self._mapped("ngrams")) for keys in merge.portions]
        self._stage("n-grams", merge.begin, tasks)

    def profiles(self) -> int:
        """It gives the number of passages."""
        passages, size = partial(self._blocks.passages, self._own), self._blocks.prototypes
        numbers = range(len(self._own))
        counts = self._runtime.map(lambda mine: [len(passages(at)) for at in mine], numbers)
        width = self._geometry.passage_whitening.projection_DE.shape[1]
        merge, firsts = ProfileMerge(sum(counts), size, width, self._home), np.cumsum([0, *counts])

        def write(at: int) -> np.ndarray:
            return merge.write(int(firsts[at]), passages(at))

        written = self._stage("passages", merge.begin, [partial(write, at) for at in numbers])
        sizes_K = self._summed(lambda some: np.bincount(some["prototype"], minlength=size), written)
        tasks = [partial(merge.write_postings, some, _read(written)) for some in portions(sizes_K)]
        self._stage("postings", partial(merge.begin_postings, sizes_K), tasks)
        return sum(counts)

    def _stage(self, name: str, begin: Callable[[], None], tasks: Sequence[Task]) -> list[Path]:
        """Do the tasks that are left, and give the files that have all their results."""
        results = [self._done / f"{name}-{number}.npy" for number in range(len(tasks))]

        def left() -> list[int]:
            if not (begun := self._done / name).exists():
                begin()
                for path in files_in(self._home):
                    flush_to_disk(path)
                begun.touch()
            return [number for number, path in enumerate(results) if not path.exists()]

        def work() -> None:
            with progress(f"Merging the {name}", len(mine)) as report:
                for done, number in enumerate(mine, 1):
                    result = tasks[number]()
                    with replacing(results[number]) as new, new.open("wb") as file:
                        np.save(file, np.asarray(() if result is None else result))
                    report(done, f"{done:,} portions")

        mine = self._runtime.share(self._runtime.leader(left))
        self._runtime.each(work)
        return results

    def _summed(self, count: Callable[[np.ndarray], np.ndarray], paths: list[Path]) -> np.ndarray:
        mine = self._runtime.share(paths)
        return np.asarray(sum(self._runtime.each(lambda: sum(map(count, _read(mine))))))

    def _mapped(self, name: str) -> Iterator[np.ndarray]:
        return (block.mapped(name) for block in self._own)


def _read(paths: Sequence[Path]) -> Iterator[np.ndarray]:
    return (np.asarray(np.load(path, mmap_mode="r")) for path in paths)
