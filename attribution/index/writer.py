"""From finished blocks to an index in its place: its segments, its checksums and its manifest."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from attribution.index.blocks import PLAN, Blocks, has_plan
from attribution.index.budget import Sieve, worth
from attribution.index.folder import MANIFEST, STATISTICS, Disks, segment_path
from attribution.index.geometry import TokenWeights
from attribution.index.lists import WORD, errors_of, unpack_ids, write_lists
from attribution.index.merging import Merge, mapped, summed
from attribution.index.ngrams import write_ngrams
from attribution.index.profiles import write_profiles
from prism.data.corpus import Corpus
from prism.errors import PrismError, arg
from prism.storage.checksums import piece_checksum, pieces_of, whole_checksum
from prism.storage.files import files_in, folder_bytes, remove, replacing
from prism.storage.manifests import write_manifest
from prism.terminal import log, progress, size_text

# Left for the manifest, which is written last, and grows with the parts' spans.
_MANIFEST_BYTES = 4096
# Each try at a budget aims a little low, so that the tries end.
_SAFETY = 0.99
_ERROR_LEVELS = 255

Entry = dict[str, Any]


class Writer:
    """Every rank of the blocks' runtime makes one, and they share the work.

    `pointer` describes a corpus for the manifest. `extended` is the manifest of an index to which
    the segments are added. `added` is the text that a later rebuild must keep. All is made beside
    the blocks, and moved into place at the end.
    """

    def __init__(
        self,
        blocks: Blocks,
        pointer: Callable[[Corpus], Entry],
        extended: Entry | None,
        added: Sequence[Corpus] = (),
        disks: Disks | None = None,
    ) -> None:
        self._blocks = blocks
        self._pointer = pointer
        self._earlier = extended or {"segments": [], "checksums": {}}
        self._added = added
        self._ranks = blocks.runtime
        self._staged = blocks.folder / "index"
        self._disks = disks or Disks([], self._staged)
        self._geometry, self._codebook = blocks.coding()
        self._parts = range(len(blocks.parts))
        with progress("Checking the blocks", None):
            blocks.check()
            self._counts = np.array(list(map(self._count, self._parts)))
        counts_V, squares_V = self._counts.sum(0)
        weights = TokenWeights.of(counts_V, squares_V, self._geometry.reach_V)
        self._weights_V = weights.typical(slice(None))

    def write(
        self, folder: Path, trained_tokens: int, budget: int | None, entries: int | None = None
    ) -> None:
        """In at most `budget` bytes, or else with at most so many new `entries`."""
        self._ranks.leader(self._begin)
        segments = self._segments(entries) if budget is None else self._within(folder, budget)
        content = {
            "model_fingerprint": self._blocks.lm.model.fingerprint(),
            "trained_tokens": trained_tokens,
            "segments": self._earlier["segments"] + segments,
            "added": list(map(self._pointer, self._added)),
            # An earlier job's files may have been damaged since, so theirs stay as they were.
            "checksums": self._earlier["checksums"] | self._checksums(),
        }
        self._ranks.leader(lambda: self._finish(folder, content))

    def _begin(self) -> None:
        """An earlier attempt may have left segments for an index that had more or fewer."""
        self._staged.mkdir(exist_ok=True)
        for path in set(self._staged.iterdir()) - set(map(self._home, self._parts)):
            remove(path)
        if not self._earlier["segments"]:
            self._geometry.save(self._staged)

    def _finish(self, folder: Path, content: Entry) -> None:
        """A segment counts only once the manifest, written last, names it."""
        if self._earlier["segments"]:
            for home in map(self._home, self._parts):
                with replacing(folder / home.name) as new:
                    home.rename(new)
            write_manifest(folder / MANIFEST, "index", content)
        else:
            write_manifest(self._staged / MANIFEST, "index", content)
            with replacing(folder) as new:
                self._staged.rename(new)

    def _home(self, part: int) -> Path:
        return segment_path(self._staged, len(self._earlier["segments"]) + part)

    def _checksums(self) -> dict[str, str]:
        pieces = self._ranks.leader(lambda: list(chain(*map(pieces_of, files_in(self._staged)))))
        with progress("Taking checksums", None):
            sums = self._ranks.map(lambda mine: list(map(piece_checksum, mine)), pieces)
        by_name = defaultdict(list)
        for (path, _), one in zip(pieces, sums, strict=True):
            by_name[path.relative_to(self._staged).as_posix()].append(one)
        return {name: whole_checksum(some) for name, some in by_name.items()}

    def _within(self, folder: Path, budget: int) -> list[Entry]:
        """The directory's size is known only after merging, so a first try may have to shrink."""

        def measured() -> int:
            earlier = folder_bytes(folder) if self._earlier["segments"] else 0
            return earlier + folder_bytes(self._staged) + _MANIFEST_BYTES * len(self._parts)

        self._segments(0)
        fixed = self._ranks.leader(measured)
        most = int(_SAFETY * (budget - fixed) / (self._codebook.code_bytes + WORD))
        while most >= 2 * len(self._parts):
            segments = self._segments(most)
            if (size := self._ranks.leader(measured)) <= budget:
                return segments
            kept = min(most, sum(segment["entries"] for segment in segments))
            most = int(_SAFETY * kept * (budget - fixed) / (size - fixed))
        raise PrismError(
            f"{arg('budget')} is {size_text(budget)}, and this index takes {size_text(fixed)} "
            f"before any new entry. Raise it: the model's pass is kept, and will not be made again."
        )

    def _segments(self, most: int | None) -> list[Entry]:
        """Merged, with at most so many entries in all."""
        plan = json.dumps([most, *map(str, self._disks.folders)])
        tokens = self._blocks.tokens
        if most is None or most >= tokens:
            return [self._segment(part, plan, np.asarray) for part in self._parts]
        if most == 0:
            return [self._segment(part, plan, lambda some: some[:0]) for part in self._parts]
        sieve = Sieve.keeping(most, tokens, self._weights_V, self._ranks, self._files(self._parts))
        return [
            self._segment(part, plan, sieve.kept)
            | {"worth_kept": self._worth_kept(part, sieve), "anchor_spacing": sieve.spacing}
            for part in self._parts
        ]

    def _segment(self, number: int, plan: str, kept: Callable[[np.ndarray], np.ndarray]) -> Entry:
        blocks = self._blocks
        part = blocks.parts[number]
        own = blocks.of(number)
        merge = Merge(self._home(number), blocks.folder / f"merged-{number}", self._ranks)
        self._ranks.leader(lambda: self._begin_merge(merge, plan))
        filing = self._geometry.filing(blocks.lm.model.frozen_bank())
        counts_V, squares_V = self._counts[number]
        entries = write_lists(
            merge, self._files([number]), kept, self._codebook, filing, len(counts_V)
        )
        write_ngrams(merge, [block.file("ngrams") for block in own], part)
        passages = write_profiles(merge, partial(blocks.passages, own), len(own), blocks.prototypes)
        statistics: Entry = {
            "counts": counts_V,
            "squared_errors": squares_V / _ERROR_LEVELS**2,
            "edges": part.positions.edges,
        }
        self._ranks.leader(lambda: np.savez_compressed(merge.folder / STATISTICS, **statistics))
        return {
            "corpus": self._pointer(part.sequences.corpus),
            **part.sequences.entry(),
            "trained": part.trained,
            "tokens": part.positions.size,
            "entries": entries,
            "passages": passages,
        }

    def _begin_merge(self, merge: Merge, plan: str) -> None:
        """Keep what an attempt with the same plan left, or else start afresh."""
        if merge.folder.is_dir() and has_plan(merge.done, plan):
            log.info("Resuming the merge.")
            return
        for folder in (merge.done, merge.folder):
            remove(folder)
            folder.mkdir()
        self._disks.sweep(self._staged)
        self._disks.link(merge.folder)
        with replacing(merge.done / PLAN) as new:
            new.write_text(plan)

    def _files(self, parts: Iterable[int]) -> list[Path]:
        return [block.file("entries") for part in parts for block in self._blocks.of(part)]

    def _worth_kept(self, part: int, sieve: Sieve) -> float:
        def sums(path: Path) -> list[float]:
            both = sieve.kept(mapped(path)), mapped(path)
            return [float(worth(some, self._weights_V).sum()) for some in both]

        kept, whole = np.sum(
            self._ranks.map(lambda mine: list(map(sums, mine)), self._files([part])), 0
        )
        return float(kept / whole)

    def _count(self, part: int) -> np.ndarray:
        """Each token's entries, and their squared errors in levels of the code."""
        size = self._blocks.lm.model.config.vocab_size

        def count(entries: np.ndarray) -> np.ndarray:
            tokens = unpack_ids(entries["id"])[0]
            squares = (_ERROR_LEVELS * errors_of(entries)).round() ** 2
            return np.array([np.bincount(tokens, one, size) for one in (None, squares)], np.int64)

        return summed(self._ranks, count, self._files([part]))
