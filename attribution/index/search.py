"""An index as stored, and its searches, the only way into its lists.

It has a frozen geometry and codebook, and a segment for each body of text.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol
from zipfile import BadZipFile

import numpy as np

from attribution.index.coverage import Part
from attribution.index.geometry import Geometry, TokenWeights
from attribution.index.lists import SortedLists
from attribution.index.ngrams import Ngrams
from attribution.index.probes import ByPrototype, NearestByToken, Probes
from attribution.index.profiles import Profiles
from attribution.index.rescoring import Rescorer
from attribution.index.shards import shard_folders
from prism.data.corpus import Corpus
from prism.data.sequences import PositionSet, Sequences
from prism.errors import PrismError, arg
from prism.lm import LanguageModel, load
from prism.run import REBUILD, Run
from prism.storage import check_files, damaged, read_manifest

MANIFEST = "index.json"
STATISTICS = "statistics.npz"
_LISTS_BY_VERSION = {1: SortedLists, 2: SortedLists}
_ENTRIES_AT_ONCE = 1 << 16


@dataclass(frozen=True, eq=False)
class Segment:
    """`entries_V` counts each token's entries. The other two sum over all the part's tokens.

    An older index, or one under a tight budget, has no `profiles` and no `ngrams`.
    """

    number: int
    part: Part
    entries_V: np.ndarray
    counts_V: np.ndarray
    squared_errors_V: np.ndarray
    profiles: Profiles | None
    ngrams: Ngrams | None

    @property
    def corpus(self) -> Corpus:
        return self.part.sequences.corpus


class DocumentFilter(Protocol):
    def passes(self, corpus: Corpus, documents: np.ndarray) -> np.ndarray: ...

    def widening(self, segment: Segment) -> float: ...


@dataclass(frozen=True)
class Entries:
    """Some of what a search found in one segment, in order of position.

    `probes` says which probe found each, and `counts` how many entries of its list it stands for.
    `cosines` and `errors` come from the stored codes, if the search was given directions.
    `is_bounded` says that the limit left some entries of this segment unread.
    """

    segment: Segment
    probes: np.ndarray
    prototypes: np.ndarray
    tokens: np.ndarray
    positions: np.ndarray
    counts: np.ndarray
    cosines: np.ndarray
    errors: np.ndarray
    is_bounded: bool


def segment_path(folder: Path, number: int) -> Path:
    return folder / f"segment-{number}"


def index_manifest(run: Run) -> dict[str, Any]:
    run.record()
    if run.is_export and not run.index_path.exists():
        raise PrismError(
            f"{run.path} is a model alone. Index your own text for it with prism index."
        )
    if not run.index_path.exists():
        raise PrismError(f"{run.path} has no index. Run: prism index {run.path}")
    return read_manifest(run.index_path / MANIFEST, "index", REBUILD)


class Index:
    """With the model that it was built for. `follow` finds the corpus that a segment points to.

    `sizes_K` counts the entries in each prototype's neighbourhood.
    """

    def __init__(
        self, folder: Path, lm: LanguageModel, follow: Callable[[dict[str, Any]], Corpus]
    ) -> None:
        self.folder, self.lm, self.tokenizer = folder, lm, lm.corpus_tokenizer
        self.bank, self.readout = lm.model.frozen_bank(), lm.model.readout(edited=False)
        self.manifest = read_manifest(folder / MANIFEST, "index")
        # A disk that is not mounted must not pass for damage, which a rebuild would mend.
        for number in range(len(self.manifest["segments"])):
            shard_folders(segment_path(folder, number))
        recorded = self.manifest.get("checksums", {})
        check_files({folder / name: expected for name, expected in recorded.items()}, REBUILD)
        self.geometry = Geometry.load(folder, lm.model.device)
        whitening = self.whitening = self.geometry.whitening
        self.exact_directions = Rescorer(lm, lambda part: (whitening.directions(part.states_TD),))
        stored, reader = self.manifest["segments"], _LISTS_BY_VERSION[self.manifest["version"]]
        self._lists = [
            reader(segment_path(folder, number), entry["entries"], self.geometry.shrinkage)
            for number, entry in enumerate(stored)
        ]
        self.codebook = self._lists[0].codebook
        self.sizes_K: np.ndarray = np.sum([lists.sizes for lists in self._lists], axis=0)
        self.segments = [
            self._segment(n, entry, follow(entry["corpus"])) for n, entry in enumerate(stored)
        ]
        for segment in self.segments:
            check_tokenizer(segment.corpus, lm)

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
        return cls(run.index_path, lm, run.follow)

    def search(
        self,
        probes: Probes,
        directions_TE: np.ndarray | None = None,
        only: DocumentFilter | None = None,
    ) -> Iterator[Entries]:
        """The entries that the probes ask for: at least one `Entries` for each segment.

        Probe i is compared with row i of the whitened `directions_TE`, or with the row that
        `NearestByToken.rows` names. A filter widens a shared limit by as much as it removes.
        """
        for segment, lists in zip(self.segments, self._lists, strict=True):
            own = probes
            if only and isinstance(probes, NearestByToken):
                own = replace(probes, limit=probes.limit * only.widening(segment))
            selection, is_bounded = lists.select(own)
            for start in range(0, max(1, len(selection[0])), _ENTRIES_AT_ONCE):
                some = [column[start : start + _ENTRIES_AT_ONCE] for column in selection]
                some += lists.ids(some[1], some[2])
                order, corpus = _argsort(some[-1]), segment.corpus
                if only:
                    order = order[only.passes(corpus, corpus.locate(some[-1][order])[0])]
                owners, homes, places, counts, tokens, positions = (c.take(order) for c in some)
                if not isinstance(own, ByPrototype) and (tokens != own.tokens[owners]).any():
                    folder = segment_path(self.folder, segment.number)
                    raise damaged(folder, "a list is out of order", REBUILD)
                cosines = errors = np.empty(0, np.float32)
                if directions_TE is not None and len(order):
                    rows = own.rows[owners] if isinstance(own, NearestByToken) else owners
                    codes = lists.codes(homes, places)
                    cosines = lists.codebook.cosines(directions_TE, rows, codes)
                    errors = lists.codebook.errors(codes)
                yield Entries(
                    segment, owners, homes, tokens, positions, counts, cosines, errors, is_bounded
                )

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

    def check_lists(self) -> None:
        """Read every list, for an index with no checksums. Damage to codes alone is not seen."""
        for lists, segment in zip(self._lists, self.segments, strict=True):
            lists.check(segment.part.positions)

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
    def has_profiles(self) -> bool:
        return all(segment.profiles is not None for segment in self.basis)

    @property
    def is_thinned(self) -> bool:
        return any(entry["entries"] < entry["tokens"] for entry in self.manifest["segments"])

    @property
    def indexed_share(self) -> float | None:
        """Of the tokens that the model is known to have trained on; None if there are none."""
        entries = sum(entry["entries"] for entry in self.manifest["segments"] if entry["trained"])
        return entries / total if (total := self.manifest["trained_tokens"]) else None

    def _segment(self, number: int, entry: dict[str, Any], corpus: Corpus) -> Segment:
        folder = segment_path(self.folder, number)
        sequences = Sequences.from_entry(corpus, entry)
        try:
            with np.load(folder / STATISTICS) as stored:
                part = Part(sequences, PositionSet(stored["edges"]), entry["trained"])
                counts_V, squared_errors_V = stored["counts"], stored["squared_errors"]
        except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
            raise damaged(folder / STATISTICS, error, REBUILD) from None
        profiles = Profiles(folder, entry["passages"]) if "passages" in entry else None
        ngrams = Ngrams(folder, part) if "passages" in entry else None
        entries_V = self._lists[number].counts_V
        return Segment(number, part, entries_V, counts_V, squared_errors_V, profiles, ngrams)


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
