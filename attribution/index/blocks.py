"""The model's pass over the text, cut into blocks that ranks share and that survive a kill."""

import json
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
import xxhash

from attribution.index.codebook import Codebook
from attribution.index.coverage import Part
from attribution.index.geometry import Coding, Geometry, fit_geometry, read_geometry, sample_tokens
from attribution.index.lists import entry_dtype, pack_ids, unpack_ids
from attribution.index.ngrams import ngram_keys
from attribution.index.profiles import gathered, joined
from prism.compute.runtime import Runtime
from prism.compute.states import States, in_order, pass_over
from prism.data.corpus import Corpus, Span
from prism.head.bank import Bank, Mixture
from prism.inference.lm import LanguageModel
from prism.model.readout import Readout
from prism.storage.checksums import checksum, fault_in
from prism.storage.files import damaged, remove, replacing
from prism.terminal import log, progress
from prism.version import __version__

PLAN = "plan.json"
_CODEBOOK = "codebook.faiss"
_SORTED = ("entries", "ngrams")
_SORTED_BY = ("list", "id")
_MAKE_AGAIN = "The same command makes it again"
# A block is what a rank holds in memory, and what a kill can lose: its least, usual and most.
_BLOCK_TOKENS = (1 << 10, 1 << 17, 1 << 22)
# Enough for ranks to share, and few enough for a merge to open them all.
_FEWEST_BLOCKS = 16
_MOST_BLOCKS = 16_384
# A text of up to this many samples is short: its states fit in memory.
_SAMPLES_IN_A_SHORT_TEXT = 4
# The error on memorised text tends to zero, and its sources would vanish with it.
_ERROR_FLOOR = 0.4


@dataclass(frozen=True)
class Block:
    """`path` is written last. It has the passages, and the checksums of the two sorted files.

    `span` is of positions, and holds whole sequences.
    """

    part: int
    span: Span
    path: Path

    def file(self, name: str) -> Path:
        """Of its "entries", sorted by list and id, or of the sorted keys of its "ngrams"."""
        return self.path.with_suffix(f".{name}.npy")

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
        arrays = entries.take(np.lexsort([entries[key] for key in _SORTED_BY[::-1]])), keys
        for name, array in zip(_SORTED, arrays, strict=True):
            with replacing(self.file(name)) as new, new.open("wb") as file:
                np.save(file, array)
        checksums = [checksum(self.file(name)) for name in _SORTED]
        with replacing(self.path) as new, new.open("wb") as file:
            np.savez(file, passages=passages, loose=loose, checksums=checksums)

    def check(self) -> None:
        for name, expected in zip(_SORTED, self.stored("checksums").tolist(), strict=True):
            if fault := fault_in(self.file(name), expected):
                self.path.unlink()
                raise damaged(self.file(name), fault, _MAKE_AGAIN)


def has_plan(folder: Path, plan: str) -> bool:
    return (folder / PLAN).is_file() and (folder / PLAN).read_text() == plan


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
        self.folder = folder
        self.lm = lm
        self.parts = parts
        self.runtime = runtime
        self._batch_size = batch_size
        self.prototypes = lm.model.config.prototypes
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

    def begin(self, coding: Coding | int) -> None:
        """Keep what an interrupted attempt at the same job left, or else start afresh.

        Given a number of bytes, it fits a coding with such codes to the text.
        """
        plan = self._plan(coding)
        if has_plan(self.folder, plan):
            done = len(self._blocks) - len(self._missing())
            log.info(f"Resuming, with {done:,} of {len(self._blocks):,} blocks done.")
            return
        remove(self.folder)
        if isinstance(coding, int):
            model = self.lm.model
            sample = self._sample()
            with progress("Fitting the index's geometry", None):
                coding = fit_geometry(
                    sample, model.frozen_bank(), model.readout(edited=False), coding
                )
        with replacing(self.folder) as folder:
            folder.mkdir(parents=True)
            coding.geometry.save(folder)
            coding.codebook.save(folder / _CODEBOOK)
            (folder / PLAN).write_text(plan)

    def encode(self) -> None:
        mine = self.runtime.share(self.runtime.leader(self._missing))
        self.runtime.each(lambda: self._encode([self._blocks[number] for number in mine]))

    def check(self) -> None:
        self.runtime.each(lambda: list(map(Block.check, self.runtime.share(self._blocks))))

    def coding(self) -> Coding:
        geometry = Geometry.of(read_geometry(self.folder, self.lm.model.device))
        return Coding(geometry, Codebook.open(self.folder / _CODEBOOK, geometry.shrinkage))

    def of(self, part: int) -> list[Block]:
        return [block for block in self._blocks if block.part == part]

    def passages(self, blocks: list[Block], at: int) -> np.ndarray:
        """Those that begin in one of a part's blocks."""
        corpus = self.parts[blocks[at].part].sequences.corpus
        loose = (blocks[later].stored("loose") for later in range(at, len(blocks)))
        before = blocks[at - 1].stored("loose")["position"][-1:] if at else np.empty(0, int)
        return joined(corpus, blocks[at].stored("passages"), before, loose, self.prototypes)

    def _missing(self) -> list[int]:
        return [number for number, block in enumerate(self._blocks) if not block.path.exists()]

    def _plan(self, coding: Coding | int) -> str:
        def digest(array: np.ndarray) -> str:
            return xxhash.xxh3_128_hexdigest(np.ascontiguousarray(array).data)

        if isinstance(coding, Coding):
            codes: object = [coding.codebook.code_bytes, digest(coding.geometry.reach_V)]
        else:
            codes = coding
        parts = [
            [one.sequences.corpus.fingerprint, one.sequences.entry(), digest(one.positions.edges)]
            for one in self.parts
        ]
        spans = [block.span for block in self._blocks]
        return json.dumps(
            [__version__, _SORTED_BY, self.lm.model.fingerprint(), codes, parts, spans]
        )

    def _states(self, part: Part, numbers: np.ndarray) -> Iterator[States]:
        alone = self.runtime.alone()
        for states in pass_over(
            self.lm.model.states, part.sequences, numbers, alone, self._batch_size
        ):
            yield states.where(part.positions.contains(states.positions_T))

    def _sample(self) -> list[States]:
        """A short text is read whole, and kept, so that the model reads it only once."""
        wanted = sample_tokens(self.lm.model.frozen_bank())
        is_short = self.tokens <= _SAMPLES_IN_A_SHORT_TEXT * wanted
        wanted = self.tokens if is_short else wanted
        sample = []
        done = 0
        with progress("Reading a sample", wanted) as report:
            for part in self.parts:
                share = wanted / self.tokens * part.positions.size
                count = math.ceil(share / part.sequences.usual_length)
                numbers = part.sequence_numbers() if is_short else part.spaced(count)
                batches = []
                for states in self._states(part, numbers):
                    batches.append(states)
                    done += len(states.positions_T)
                    report(min(done, wanted), f"{done:,} tokens")
                sample.append(in_order(batches))
        self._sampled = sample if is_short else []
        return sample

    def _text_of(self, block: Block) -> Part:
        part = self.parts[block.part]
        return replace(part, positions=part.positions.within(*block.span))

    def _block_states(self, block: Block) -> Iterable[States]:
        part = self._text_of(block)
        if not self._sampled:
            return self._states(part, part.sequence_numbers())
        states = self._sampled[block.part]
        return [states.where(part.positions.contains(states.positions_T))]

    def _encode(self, blocks: list[Block]) -> None:
        coding = self.coding()
        on_each = f" on each of {self.runtime.count} ranks" if self.runtime.count > 1 else ""
        done = 0
        total = sum(self._text_of(block).positions.size for block in blocks)
        model = self.lm.model
        coded = partial(self._coded, coding, model.frozen_bank(), model.readout(edited=False))
        # A block is sorted and written while the model reads the next.
        with ThreadPoolExecutor(1) as writer, progress("Indexing", total) as report:
            saving = writer.submit(lambda: None)
            for block in blocks:
                part = self.parts[block.part]
                pieces = []
                for states in self._block_states(block):
                    pieces.append(coded(part, states))
                    done += len(states.positions_T)
                    report(done, f"{done:,} tokens{on_each}")
                saving.result()
                arrays = map(np.concatenate, zip(*pieces, strict=True))
                saving = writer.submit(block.save, part, *arrays)
            saving.result()

    @torch.no_grad()
    def _coded(
        self, coding: Coding, bank: Bank, readout: Readout, part: Part, states: States
    ) -> tuple[np.ndarray, ...]:
        """The entries, whole passages and loose tokens of one batch."""
        geometry, codebook = coding
        logs_T = readout.log_probabilities(states.states_TD, states.targets_T)
        errors_T = (1 - logs_T.exp()).clamp(min=_ERROR_FLOOR)
        mixture = bank.mixture(states.states_TD)
        broad_TE = geometry.passage_whitening.directions(states.states_TD)
        codes = codebook.encode(geometry.whitening.directions(states.states_TD), errors_T)
        return filed(part.sequences.corpus, states, codes, mixture, broad_TE, self.prototypes)


def filed(
    corpus: Corpus,
    states: States,
    codes: np.ndarray,
    mixture: Mixture,
    broad_TE: torch.Tensor,
    prototypes: int,
) -> tuple[np.ndarray, ...]:
    """The part of a batch's work in which a GPU can wait for the host."""
    entries = np.empty(len(codes), entry_dtype(codes.shape[1]))
    entries["id"] = pack_ids(states.targets_T.cpu().numpy(), states.positions_T)
    entries["code"] = codes.view(np.int64)
    entries["list"] = mixture.ids[:, 0].cpu().numpy()
    return entries, *gathered(corpus, states.positions_T, mixture, broad_TE, prototypes)
