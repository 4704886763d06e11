"""The model's pass over the text, cut into blocks that ranks share and that survive a kill."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
import xxhash

from attribution.index.codebook import Codebook
from attribution.index.coverage import Part
from attribution.index.geometry import (
    MOST_PASSAGE_DIMENSIONS,
    Geometry,
    fit_geometry,
    floored_errors,
    sample_tokens,
)
from attribution.index.lists import pack_ids, unpack_ids
from attribution.index.merge import entry_dtype
from attribution.index.ngrams import ngram_keys
from attribution.index.profiles import KEPT, gathered, joined
from attribution.index.search import Index
from prism.data.corpus import Span
from prism.lm import LanguageModel
from prism.runtime import Runtime
from prism.states import States, in_order, pass_over
from prism.storage import FORMAT_VERSIONS, checksum, damaged, fault_in, remove, replacing
from prism.terminal import log, progress

_PLAN = "plan.json"
_CODEBOOK = "codebook.faiss"
_SORTED = ("entries", "ngrams")
_MAKE_AGAIN = "The same command makes it again"
# A block is what a rank holds in memory, and what a kill can lose.
_BLOCK_TOKENS = (1 << 10, 1 << 17, 1 << 22)
_FEWEST_BLOCKS, _MOST_BLOCKS = 16, 16_384
_SAMPLES_IN_A_SHORT_TEXT = 4


@dataclass(frozen=True)
class Block:
    """`path` is written last. It has the passages, and the checksums of the two sorted files.

    `span` is of positions, and holds whole sequences.
    """

    part: int
    span: Span
    path: Path

    def file(self, name: str) -> Path:
        return self.path.with_suffix(f".{name}.npy")

    def mapped(self, name: str) -> np.ndarray:
        """Its "entries", by list, or the keys of its "ngrams"."""
        return np.asarray(np.load(self.file(name), mmap_mode="r"))

    def stored(self, name: str) -> np.ndarray:
        try:
            # The archive carries a checksum, which reading tests.
            with np.load(self.path) as stored:
                return stored[name]
        except (ValueError, EOFError, KeyError, BadZipFile) as error:
            self.path.unlink(missing_ok=True)
            raise damaged(self.path, error, _MAKE_AGAIN) from None

    def save(
        self, part: Part, entries: np.ndarray, passages: np.ndarray, loose: np.ndarray
    ) -> None:
        keys = ngram_keys(part, unpack_ids(entries["id"])[1])
        arrays = entries.take(entries["list"].argsort()), keys
        for name, array in zip(_SORTED, arrays, strict=True):
            with replacing(self.file(name)) as partial, partial.open("wb") as file:
                np.save(file, array)
        checksums = [checksum(self.file(name)) for name in _SORTED]
        with replacing(self.path) as partial, partial.open("wb") as file:
            np.savez(file, passages=passages, loose=loose, checksums=checksums)

    def check(self) -> None:
        for name, expected in zip(_SORTED, self.stored("checksums").tolist(), strict=True):
            if fault := fault_in(self.file(name), expected):
                self.path.unlink()
                raise damaged(self.file(name), fault, _MAKE_AGAIN)


def _block_tokens(tokens: int) -> int:
    least, usual, most = _BLOCK_TOKENS
    return min(max(least, min(usual, tokens // _FEWEST_BLOCKS), tokens // _MOST_BLOCKS), most)


class Blocks:
    """Kept in `folder`. They do not depend on the number of ranks, or on the budget."""

    def __init__(
        self,
        folder: Path,
        lm: LanguageModel,
        parts: list[Part],
        runtime: Runtime,
        batch_size: int | None = None,
    ) -> None:
        self.folder, self.lm, self.parts, self._batch_size = folder, lm, parts, batch_size
        self.runtime, self.prototypes = runtime, lm.model.config.prototypes
        self.tokens = sum(part.positions.size for part in parts)
        self._sampled: list[States] = []
        self._blocks = []
        for number, part in enumerate(parts):
            firsts = part.spaced(-(-part.positions.size // _block_tokens(self.tokens)))
            edges = [*part.sequences.bounds(firsts)[0].tolist(), int(part.positions.edges[-1])]
            self._blocks += [
                Block(number, span, folder / f"block-{number}-{at}.npz")
                for at, span in enumerate(pairwise(edges))
            ]

    def begin(self, code_bytes: int, extended: Index | None) -> None:
        """Keep what an interrupted attempt at the same job left, or else start afresh."""
        plan = self._plan(code_bytes, extended)
        if (self.folder / _PLAN).is_file() and (self.folder / _PLAN).read_text() == plan:
            done = len(self._blocks) - len(self._missing())
            log.info(f"Resuming, with {done:,} of {len(self._blocks):,} blocks done.")
            return
        remove(self.folder)
        with replacing(self.folder) as folder:
            folder.mkdir(parents=True)
            if extended:
                geometry, codebook = extended.geometry, extended.codebook
            else:
                bank, readout = self.lm.model.frozen_bank(), self.lm.model.readout(edited=False)
                sample = self._sample()
                with progress("Fitting the index's geometry", None):
                    geometry, codebook = fit_geometry(sample, bank, readout, code_bytes)
            geometry.save(folder)
            codebook.save(folder / _CODEBOOK)
            (folder / _PLAN).write_text(plan)

    def encode(self) -> None:
        mine = self.runtime.share(self.runtime.leader(self._missing))
        self.runtime.each(lambda: self._encode([self._blocks[number] for number in mine]))

    def coding(self) -> tuple[Geometry, Codebook]:
        geometry = Geometry.load(self.folder, self.lm.model.device)
        return geometry, Codebook.open(self.folder / _CODEBOOK, geometry.shrinkage)

    def of(self, part: int) -> list[Block]:
        return [block for block in self._blocks if block.part == part]

    def passages(self, blocks: list[Block], at: int) -> np.ndarray:
        """Those that begin in one of a part's blocks."""
        block, corpus = blocks[at], self.parts[blocks[at].part].sequences.corpus
        loose = (blocks[later].stored("loose") for later in range(at, len(blocks)))
        before = blocks[at - 1].stored("loose")["position"][-1:] if at else np.empty(0, int)
        return joined(corpus, block.stored("passages"), before, loose, self.prototypes)

    def _missing(self) -> list[int]:
        return [number for number, block in enumerate(self._blocks) if not block.path.exists()]

    def _plan(self, code_bytes: int, extended: Index | None) -> str:
        def name(part: Part) -> list[object]:
            sequences, edges = (
                part.sequences,
                xxhash.xxh3_128_hexdigest(np.ascontiguousarray(part.positions.edges).data),
            )
            return [sequences.corpus.fingerprint, sequences.entry(), edges]

        plan = {
            "version": FORMAT_VERSIONS["index"],
            "model": self.lm.model.fingerprint(),
            "code_bytes": code_bytes,
            "sorted": _SORTED,
            "profile": [KEPT, MOST_PASSAGE_DIMENSIONS],
            "blocks": [block.span for block in self._blocks],
            "extends": extended and extended.manifest,
            "parts": list(map(name, self.parts)),
        }
        return json.dumps(plan)

    def _states(self, part: Part, numbers: np.ndarray) -> Iterator[States]:
        compute, alone = self.lm.model.states, self.runtime.alone()
        for states in pass_over(compute, part.sequences, numbers, alone, self._batch_size):
            yield states.where(part.positions.contains(states.positions_T))

    def _sample(self) -> list[States]:
        """A short text is read whole, and kept, so that the model reads it only once."""
        wanted = sample_tokens(self.lm.model.frozen_bank())
        wanted = self.tokens if self.tokens <= _SAMPLES_IN_A_SHORT_TEXT * wanted else wanted
        samples: list[list[States]] = []
        with progress("Reading a sample", wanted) as report:
            for part in self.parts:
                share = wanted / self.tokens * part.positions.size
                count = math.ceil(share / part.sequences.usual_length)
                numbers = part.sequence_numbers() if wanted == self.tokens else part.spaced(count)
                samples.append([])
                for states in self._states(part, numbers):
                    samples[-1].append(states)
                    done = sum(len(one.positions_T) for some in samples for one in some)
                    report(min(done, wanted), f"{done:,} tokens")
        sample = list(map(in_order, samples))
        self._sampled = sample if wanted == self.tokens else []
        return sample

    def _text_of(self, block: Block) -> Part:
        return self.parts[block.part].within(*block.span)

    def _block_states(self, block: Block) -> Iterable[States]:
        part = self._text_of(block)
        if not self._sampled:
            return self._states(part, part.sequence_numbers())
        states = self._sampled[block.part]
        return [states.where(part.positions.contains(states.positions_T))]

    @torch.no_grad()
    def _encode(self, blocks: list[Block]) -> None:
        ranks = self.runtime.count
        geometry, codebook = self.coding()
        bank, readout, device = (
            self.lm.model.frozen_bank(),
            self.lm.model.readout(edited=False),
            self.lm.model.device,
        )
        total, done = sum(self._text_of(block).positions.size for block in blocks), 0
        with progress("Indexing", total) as report:
            for block in blocks:
                pieces, corpus = [], self.parts[block.part].sequences.corpus
                for states in self._block_states(block):
                    states_TD, targets_T = states.states_TD, states.targets_T
                    errors_T = floored_errors(readout.log_probabilities(states_TD, targets_T).exp())
                    directions_TE = geometry.whitening.directions(states_TD).cpu().numpy()
                    codes = codebook.encode(directions_TE, errors_T.cpu().numpy(), device)
                    entries = np.empty(len(codes), entry_dtype(codebook.code_bytes))
                    entries["id"] = pack_ids(targets_T.cpu().numpy(), states.positions_T)
                    entries["code"] = codes.view(np.int64)
                    mixture = bank.mixture(states_TD)
                    entries["list"] = mixture.ids[:, 0].cpu().numpy()
                    broad_TE = geometry.passage_whitening.directions(states_TD)
                    profiled = gathered(
                        corpus, states.positions_T, mixture, broad_TE, self.prototypes
                    )
                    pieces.append((entries, *profiled))
                    done += len(entries)
                    report(done, f"{done:,} tokens" + f" on each of {ranks} ranks" * (ranks > 1))
                entries, passages, loose = map(np.concatenate, zip(*pieces, strict=True))
                block.save(self.parts[block.part], entries, passages, loose)
