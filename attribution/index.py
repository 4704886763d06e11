"""A run's index as stored: a frozen whitening and codebook, and a segment for each body of text."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from attribution.coverage import Part
from attribution.lists import Lists
from attribution.whitening import Whitening
from prism.corpus import Corpus
from prism.errors import PrismError
from prism.intervals import Intervals
from prism.language_model import LanguageModel
from prism.rows import Rows
from prism.run import Run
from prism.storage import damaged, read_manifest

MANIFEST = "index.json"
TEMPLATE = "template.faiss"
WHITENING = "whitening.safetensors"
STATISTICS = "statistics.npz"


@dataclass(frozen=True)
class Segment:
    """`counts_V` and `squared_errors_V` are summed over the entries of each next token."""

    part: Part
    lists: Lists
    counts_V: np.ndarray
    squared_errors_V: np.ndarray

    @property
    def corpus(self) -> Corpus:
        return self.part.rows.corpus


def segment_path(folder: Path, number: int) -> Path:
    return folder / f"segment-{number}"


def index_manifest(run: Run) -> dict[str, Any]:
    run.finished_manifest()
    if not run.index_path.exists():
        raise PrismError(f"{run.path} has no index. Run: prism index {run.path}")
    return read_manifest(run.index_path / MANIFEST, "index")


class Index:
    def __init__(self, run: Run, lm: LanguageModel) -> None:
        self.manifest = index_manifest(run)
        if self.manifest.get("model_fingerprint") != lm.model.fingerprint():
            raise PrismError(
                f"this index was built for other weights than {run.model_path}. "
                f"Run: prism index {run.path}"
            )
        self.whitening = Whitening.load(run.index_path / WHITENING, lm.model.device)
        self.segments = [
            _open_segment(run, segment_path(run.index_path, number), entry)
            for number, entry in enumerate(self.manifest["segments"])
        ]
        for segment in self.segments:
            check_tokenizer(segment.corpus, lm)


def check_tokenizer(corpus: Corpus, lm: LanguageModel) -> None:
    if corpus.tokenizer.fingerprint != lm.vocabulary.fingerprint:
        raise PrismError(
            f"{corpus.path} has another tokenizer than {lm.folder}. Give the raw text, or "
            f"prepare it with --tokenizer {lm.folder}."
        )


def _open_segment(run: Run, folder: Path, entry: dict[str, Any]) -> Segment:
    rows = Rows(run.follow(entry["corpus"]), entry["spans"], entry["context"])
    try:
        with np.load(folder / STATISTICS) as stored:
            part = Part(rows, Intervals(stored["edges"]), entry["trained"])
            counts_V, squared_errors_V = stored["counts"], stored["squared_errors"]
    except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
        raise damaged(folder / STATISTICS, error) from None
    return Segment(part, Lists(folder, entry["tokens"]), counts_V, squared_errors_V)
