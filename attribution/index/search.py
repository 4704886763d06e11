"""An index as stored: a frozen geometry and codebook, and a segment for each body of text."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from attribution.index.coverage import Part
from attribution.index.geometry import Geometry, TokenWeights
from attribution.index.lists import Lists
from prism.data.corpus import Corpus
from prism.data.sequences import PositionSet, Sequences
from prism.errors import PrismError, arg
from prism.run import Run
from prism.storage import damaged, read_manifest
from prism.token_model import TokenModel

MANIFEST = "index.json"
STATISTICS = "statistics.npz"


@dataclass(frozen=True, eq=False)
class Segment:
    """`counts_V` and `squared_errors_V` sum over all the part's tokens, kept as entries or not."""

    part: Part
    lists: Lists
    counts_V: np.ndarray
    squared_errors_V: np.ndarray

    @property
    def corpus(self) -> Corpus:
        return self.part.sequences.corpus


def segment_path(folder: Path, number: int) -> Path:
    return folder / f"segment-{number}"


def index_manifest(run: Run) -> dict[str, Any]:
    run.finished_manifest()
    if not run.index_path.exists():
        raise PrismError(f"{run.path} has no index. Run: prism index {run.path}")
    return read_manifest(run.index_path / MANIFEST, "index")


class Index:
    """`follow` finds the corpus that a segment points to."""

    def __init__(
        self, folder: Path, lm: TokenModel, follow: Callable[[dict[str, Any]], Corpus]
    ) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder / MANIFEST, "index")
        self.geometry = Geometry.load(folder, lm.model.device)
        self.whitening = self.geometry.whitening
        self.segments = [
            self._segment(segment_path(folder, number), entry, follow(entry["corpus"]))
            for number, entry in enumerate(self.manifest["segments"])
        ]
        for segment in self.segments:
            check_tokenizer(segment.corpus, lm)

    @classmethod
    def of(cls, run: Run, lm: TokenModel) -> "Index":
        if index_manifest(run).get("model_fingerprint") != lm.model.fingerprint():
            raise PrismError(
                f"this index was built for other weights than {run.model_path}. "
                f"Run: prism index {run.path}"
            )
        return cls(run.index_path, lm, run.follow)

    @cached_property
    def basis(self) -> list[Segment]:
        """What weights are counted on: adding evidence must not change what sources score."""
        return [segment for segment in self.segments if segment.part.trained] or self.segments

    @cached_property
    def weights(self) -> TokenWeights:
        return TokenWeights.of(
            np.sum([segment.counts_V for segment in self.basis], axis=0),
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

    def _segment(self, folder: Path, entry: dict[str, Any], corpus: Corpus) -> Segment:
        sequences = Sequences(corpus, entry["spans"], entry["context"])
        try:
            with np.load(folder / STATISTICS) as stored:
                part = Part(sequences, PositionSet(stored["edges"]), entry["trained"])
                counts_V, squared_errors_V = stored["counts"], stored["squared_errors"]
        except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
            raise damaged(folder / STATISTICS, error) from None
        lists = Lists(folder, entry["entries"], self.geometry.shrinkage)
        return Segment(part, lists, counts_V, squared_errors_V)


def check_tokenizer(corpus: Corpus, lm: TokenModel) -> None:
    if corpus.tokenizer.fingerprint != lm.tokenizer.fingerprint:
        raise PrismError(
            f"{corpus.path} has another tokenizer than {lm.folder}. Give the raw text, or "
            f"prepare it with {arg('tokenizer', str(lm.folder))}."
        )
