"""An index as stored, and its searches, the only way into its lists.

It has a frozen geometry and codebook, and a segment for each body of text.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from attribution.index.codebook import Codebook
from attribution.index.coverage import Part
from attribution.index.folder import (
    MANIFEST,
    index_manifest,
    read_statistics,
    segment_path,
    shard_folders,
)
from attribution.index.geometry import Coding, Geometry, TokenWeights, read_geometry
from attribution.index.lists import Lists, Selection
from attribution.index.migration import current_index
from attribution.index.ngrams import Ngrams
from attribution.index.probes import (
    AtPositions,
    ByPrototype,
    ByToken,
    NearestByToken,
    Probes,
    evenly,
)
from attribution.index.profiles import Profiles
from attribution.index.rescoring import Rescorer
from prism.data.corpus import Corpus
from prism.data.sequences import PositionSet, Sequences
from prism.errors import PrismError, arg
from prism.inference.lm import LanguageModel, load
from prism.run import NOT_FOR_A_MEMORY, REBUILD, Exposure, Run
from prism.storage.checksums import check_files
from prism.storage.files import damaged
from prism.storage.manifests import read_manifest

_ENTRIES_AT_ONCE = 1 << 16
# Enough to tell, within a few percent, how much of a segment a filter keeps.
_SPACED_POSITIONS = 2000
# However little a filter keeps, it widens a search to no more than memory holds.
_MOST_WIDENED = 1 << 23


@dataclass(frozen=True, eq=False)
class Segment:
    """`entries_V` counts each token's entries. The other two sum over all the part's tokens.

    `exposures` are the training jobs that read its text.
    """

    number: int
    part: Part
    entries_V: np.ndarray
    counts_V: np.ndarray
    squared_errors_V: np.ndarray
    stored_profiles: Profiles | None
    ngrams: Ngrams
    exposures: list[Exposure]

    @property
    def corpus(self) -> Corpus:
        return self.part.sequences.corpus

    @property
    def profiles(self) -> Profiles:
        if self.stored_profiles is None:
            raise PrismError(NOT_FOR_A_MEMORY)
        return self.stored_profiles

    @cached_property
    def spaced(self) -> np.ndarray:
        """Evenly spaced positions, by which to judge the whole."""
        size = self.part.positions.size
        return self.part.positions.at(evenly(np.array([size]), _SPACED_POSITIONS).ranks)

    def losses(self, positions: np.ndarray) -> np.ndarray:
        """How often each token had a loss. Other text counts as if it were trained on once."""
        in_answers = self.corpus.in_answers(positions)
        if not self.exposures:
            return in_answers.astype(np.int64)
        each = [
            job.times_at(positions) * (in_answers | job.loss_on_prompts) for job in self.exposures
        ]
        return np.sum(each, axis=0)


# Which of a segment's positions to keep.
Keep = Callable[[Segment, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Entries:
    """Some of what a search found in one segment, in order of position.

    `probes` says which probe found each, and `counts` how many entries of its list it stands for.
    `codes` and their `errors` are read if they are asked for, or if directions are given, with
    which they have these `cosines`.
    `is_bounded` says that the limit left some entries of this segment unread.
    """

    segment: Segment
    probes: np.ndarray
    prototypes: np.ndarray
    tokens: np.ndarray
    positions: np.ndarray
    counts: np.ndarray
    codes: np.ndarray
    cosines: np.ndarray
    is_bounded: bool

    @property
    def errors(self) -> np.ndarray:
        return Codebook.errors(self.codes)


class Index:
    """With the model that it was built for. `follow` finds the corpus that a segment points to.

    `sizes_K` counts the entries in each prototype's neighbourhood.
    """

    def __init__(
        self,
        folder: Path,
        lm: LanguageModel,
        follow: Callable[[dict[str, Any]], Corpus],
        exposures: Sequence[Exposure] = (),
    ) -> None:
        self.folder = folder
        self.lm = lm
        self.tokenizer = lm.corpus_tokenizer
        self.bank = lm.model.frozen_bank()
        self.readout = lm.model.readout(edited=False)
        self.manifest = read_manifest(folder / MANIFEST, "index")
        stored = {segment_path(folder, n): one for n, one in enumerate(self.manifest["segments"])}
        # A disk that is not mounted must not pass for damage, which a rebuild would mend.
        for home in stored:
            shard_folders(home)
        recorded = self.manifest["checksums"]
        check_files({folder / name: expected for name, expected in recorded.items()}, REBUILD)
        self.geometry = Geometry.of(read_geometry(folder, lm.model.device))
        whitening = self.whitening = self.geometry.whitening
        self.exact_directions = Rescorer(lm, lambda part: (whitening.directions(part.states_TD),))
        self._lists = [
            Lists(home, entry["entries"], self.geometry.shrinkage) for home, entry in stored.items()
        ]
        self.coding = Coding(self.geometry, self._lists[0].codebook)
        self.sizes_K: np.ndarray = np.sum([lists.sizes for lists in self._lists], axis=0)
        self.segments = [
            self._segment(number, entry, follow(entry["corpus"]), exposures)
            for number, entry in enumerate(stored.values())
        ]

    @classmethod
    def open(cls, run: Run, device: str | None = None) -> "Index":
        # A missing index is refused before the slow loading of the model.
        index_manifest(run)
        return cls.of(run, load(run.path, device=device))

    @classmethod
    def of(cls, run: Run, lm: LanguageModel) -> "Index":
        if index_manifest(run).get("model_fingerprint") != lm.model.fingerprint():
            raise PrismError(
                f"this index was built for other weights than {run.model_path}. "
                f"Run: prism index {run.path}"
            )
        return cls(current_index(run, lm), lm, run.follow, run.exposures())

    def search(
        self,
        probes: Probes,
        directions_TE: np.ndarray | None = None,
        only: Keep | None = None,
        with_codes: bool = False,
    ) -> Iterator[Entries]:
        """The entries that the probes ask for: at least one `Entries` for each segment asked.

        Probe i is compared with row i of the whitened `directions_TE`, or with the row that the
        probes' `rows` name. A filter widens a shared limit by as much as it removes.
        """
        for segment, lists in zip(self.segments, self._lists, strict=True):
            if isinstance(probes, AtPositions) and probes.segment != segment.number:
                continue
            own = probes
            if only and isinstance(probes, NearestByToken):
                own = replace(probes, limit=widened(probes.limit, segment, only))
            selection = lists.select(own)
            is_bounded = bool(selection.counts.max(initial=1) > 1)
            for start in range(0, max(1, len(selection.probes)), _ENTRIES_AT_ONCE):
                some = Selection(
                    *(column[start : start + _ENTRIES_AT_ONCE] for column in selection)
                )
                tokens, positions = lists.ids(some.lists, some.places)
                if not isinstance(own, ByPrototype) and (tokens != own.tokens[some.probes]).any():
                    folder = segment_path(self.folder, segment.number)
                    raise damaged(folder, "a list is out of order", REBUILD)
                order = _argsort(positions)
                if only:
                    order = order[only(segment, positions[order])]
                owners, homes, places, counts = (column.take(order) for column in some)
                read = len(order) if with_codes or directions_TE is not None else 0
                codes = lists.codes(homes[:read], places[:read])
                cosines = np.empty(0, np.float32)
                if directions_TE is not None and len(order):
                    rows = owners if isinstance(own, ByPrototype | ByToken) else own.rows[owners]
                    cosines = lists.codebook.cosines(directions_TE, rows, codes)
                found = tokens.take(order), positions.take(order), counts, codes, cosines
                yield Entries(segment, owners, homes, *found, is_bounded)

    def nearest(
        self, prototype: int, direction_E: np.ndarray, count: int
    ) -> Iterator[tuple[Segment, np.ndarray, np.ndarray]]:
        """For each segment, by FAISS: the neighbourhood's nearest positions, and their cosines."""
        for segment, lists in zip(self.segments, self._lists, strict=True):
            positions, cosines = lists.nearest(prototype, direction_E, count, self.lm.model.device)
            if not segment.part.positions.contains(positions).all():
                folder = segment_path(self.folder, segment.number)
                raise damaged(folder, "a list names text that it does not cover", REBUILD)
            yield segment, positions, cosines

    def copies(self, corpus: Corpus, hashes: np.ndarray) -> np.ndarray:
        """The numbers of its documents that have one of these texts, and are not alone in that."""
        numbers, theirs = self._repeated[corpus.fingerprint]
        return numbers[np.isin(theirs, hashes)]

    @cached_property
    def _repeated(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        corpora = {one.corpus.fingerprint: one.corpus for one in self.segments}
        each = {name: one.hashes(np.arange(len(one))) for name, one in corpora.items()}
        ordered = np.sort(np.concatenate(list(each.values())))
        repeats = ordered[1:][ordered[1:] == ordered[:-1]]
        numbers = {name: np.flatnonzero(np.isin(hashes, repeats)) for name, hashes in each.items()}
        return {name: (some, each[name][some]) for name, some in numbers.items()}

    @cached_property
    def basis(self) -> list[Segment]:
        """What weights are counted on: adding evidence must not change what sources score."""
        return [segment for segment in self.segments if segment.part.trained] or self.segments

    @cached_property
    def counts_V(self) -> np.ndarray:
        """How often each token stands in all of the indexed text."""
        return np.sum([segment.counts_V for segment in self.segments], axis=0)

    @cached_property
    def basis_counts_V(self) -> np.ndarray:
        return np.sum([segment.counts_V for segment in self.basis], axis=0)

    @cached_property
    def weights(self) -> TokenWeights:
        return TokenWeights.of(
            self.basis_counts_V,
            np.sum([segment.squared_errors_V for segment in self.basis], axis=0),
            self.geometry.reach_V,
        )

    @property
    def has_sources(self) -> bool:
        return self.basis[0].part.trained

    @property
    def is_thinned(self) -> bool:
        return any(entry["entries"] < entry["tokens"] for entry in self.manifest["segments"])

    @property
    def indexed_share(self) -> float | None:
        """Of the tokens that the model is known to have trained on; None if there are none."""
        entries = sum(entry["entries"] for entry in self.manifest["segments"] if entry["trained"])
        return entries / total if (total := self.manifest["trained_tokens"]) else None

    def _segment(
        self, number: int, entry: dict[str, Any], corpus: Corpus, exposures: Sequence[Exposure]
    ) -> Segment:
        check_tokenizer(corpus, self.lm)
        folder = segment_path(self.folder, number)
        statistics = read_statistics(folder)
        sequences = Sequences.from_entry(corpus, entry)
        part = Part(sequences, PositionSet(statistics["edges"]), entry["trained"])
        jobs = [job for job in exposures if job.corpus.fingerprint == corpus.fingerprint]
        return Segment(
            number=number,
            part=part,
            entries_V=self._lists[number].counts_V,
            counts_V=statistics["counts"],
            squared_errors_V=statistics["squared_errors"],
            stored_profiles=Profiles(folder, entry["passages"]),
            ngrams=Ngrams(folder, part),
            exposures=jobs if part.trained else [],
        )


def widened(limit: float, segment: Segment, only: Keep) -> float:
    """How much to read, so that about `limit` is kept."""
    share = only(segment, segment.spaced).mean()
    return max(limit, min(limit / share, _MOST_WIDENED) if share else _MOST_WIDENED)


def _argsort(positions: np.ndarray) -> np.ndarray:
    """Stable, by way of a plain sort, which is several times faster."""
    keys = positions * _ENTRIES_AT_ONCE + np.arange(len(positions))
    keys.sort()
    return keys & (_ENTRIES_AT_ONCE - 1)


def check_tokenizer(corpus: Corpus, lm: LanguageModel) -> None:
    if not corpus.tokenizer.reads_like(lm.corpus_tokenizer):
        raise PrismError(
            f"{corpus.path} has another tokenizer than {lm.folder}. Give the raw text, or "
            f"prepare it with {arg('tokenizer', str(lm.folder))}."
        )
