"""Indexes of several sizes from one pass of the model, and corpora of any size from one text."""

import json
import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np

from attribution.index.blocks import Block, Blocks
from attribution.index.build import passing_index
from attribution.index.coverage import Part
from attribution.index.lists import unpack_ids
from attribution.index.search import MANIFEST, Index
from attribution.index.writer import Writer
from prism.data.corpus import Corpus, Span, is_corpus, shard_path
from prism.data.sequences import Sequences
from prism.lm import load
from prism.runtime import Runtime
from prism.storage import remove

# In a copy of the text, half of the entries move to one of their list's nearest neighbours.
_MOVED_SHARE, _NEAR_LISTS = 0.5, 8


def repeated(
    corpus: Corpus, shards: int, out: Path, place: Callable[[Path, Path], object]
) -> Corpus:
    """This many shards: the corpus's training shards over and over, each put in its `place`."""
    if is_corpus(out):
        return Corpus(out)
    remove(out)
    shutil.copytree(corpus.path / "tokenizer", out / "tokenizer")
    (out / "shards").mkdir()
    own, receipts = corpus.manifest["shards"], []
    for number in range(shards):
        receipts.append(own[number % len(own)] | {"heldout": {"documents": 0, "tokens": 0}})
        place(shard_path(corpus.path, number % len(own), "train"), shard_path(out, number, "train"))
    totals = {key: sum(one["train"][key] for one in receipts) for key in ("documents", "tokens")}
    known = corpus.manifest["checksums"]
    names = [shard_path(Path(), number, "train").as_posix() for number in range(shards)]
    manifest = corpus.manifest | {
        "fingerprint": f"{shards:08x}{corpus.fingerprint[8:]}",
        "shards": receipts,
        "origins": [{"name": "copies", "train_tokens": totals["tokens"]}],
        "summary": corpus.manifest["summary"]
        | totals
        | {"heldout_documents": 0, "heldout_tokens": 0},
        "checksums": {name: known[names[number % len(own)]] for number, name in enumerate(names)},
    }
    (out / "corpus.json").write_text(json.dumps(manifest, indent=1))
    return Corpus(out)


class Indexes:
    """Of the start of `text`, by the run `base`. The model reads only the `whole` number of tokens.

    A smaller index is merged from those entries, and a larger one from copies of them.
    """

    def __init__(self, out: Path, whole: int) -> None:
        self.out, self.tokens, self.text, self.lm = (
            out,
            whole,
            Corpus(out / "text"),
            load(out / "base"),
        )
        self.runtime = Runtime.start("auto", all_ranks=False)
        if self.text.train_tokens < whole:
            raise SystemExit(f"--data needs {whole:,} tokens, and has {self.text.train_tokens:,}.")

    @cached_property
    def whole(self) -> Index:
        return self.read(self.tokens)

    def read(self, tokens: int, code_bytes: int | None = None) -> Index:
        """By a pass of its own."""
        folder, part = (
            self.out / f"read-{tokens}-{code_bytes}",
            self._part(self.text, [(0, tokens)]),
        )
        if not (folder / "index" / MANIFEST).exists():
            passing_index(self.lm, part, folder, self.runtime, code_bytes)
        return Index(folder / "index", self.lm, lambda pointer: self.text)

    def of(self, tokens: int, budget: int | None = None) -> Index:
        if (tokens, budget) == (self.tokens, None):
            return self.whole
        corpus, copies = self.text, -(-tokens // self.tokens)
        if copies > 1:
            shards = copies * len(corpus.manifest["shards"])
            corpus = repeated(corpus, shards, self.out / f"copies-{copies}", shutil.copyfile)
        folder = self.out / f"merged-{tokens}-{budget}"
        if not (folder / "index" / MANIFEST).exists():
            starts = range(0, copies * self.text.train_tokens, self.text.train_tokens)
            part = self._part(corpus, [(start, start + tokens // copies) for start in starts])
            source = self._blocks(self.whole.folder.parent, self.whole.segments[0].part)
            blocks = _Copied(folder / "blocks", part, source, self.whole)
            blocks.begin(self.whole.codebook.code_bytes, self.whole)
            blocks.encode()
            Writer(blocks, lambda corpus: {}, None).write(folder / "index", tokens, budget)
            remove(blocks.folder)
        return Index(folder / "index", self.lm, lambda pointer: corpus)

    def _part(self, corpus: Corpus, spans: list[Span]) -> Part:
        return Part.of(Sequences(corpus, spans, self.lm.context), trained=True)

    def _blocks(self, folder: Path, part: Part) -> Blocks:
        return Blocks(folder / "blocks", self.lm, [part], self.runtime)


class _Copied(Blocks):
    """Its entries are those of `source`, at the same place in each copy of the text."""

    def __init__(self, folder: Path, part: Part, source: Blocks, index: Index) -> None:
        super().__init__(folder, source.lm, [part], source.runtime)
        self._source, self._own = source, source.of(0)
        self._period = source.parts[0].sequences.corpus.train_tokens
        keys_KD = index.bank.keys_KD
        self._near_Kn = (keys_KD @ keys_KD.T).topk(_NEAR_LISTS + 1).indices[:, 1:].cpu().numpy()

    def _encode(self, blocks: list[Block]) -> None:
        for block in blocks:
            spans = self._text_of(block).positions.edges.reshape(-1, 2).tolist()
            pieces = [piece for span in spans for piece in self._pieces(*span)]
            entries, passages = map(np.concatenate, zip(*pieces, strict=True))
            block.save(self.parts[0], entries, passages, self._own[0].stored("loose")[:0])

    def _pieces(self, start: int, end: int) -> list[tuple[np.ndarray, np.ndarray]]:
        shift, draw, pieces = start - start % self._period, np.random.default_rng(start), []
        for at, block in enumerate(self._own):
            if block.span[0] + shift < end and start < block.span[1] + shift:
                entries, passages = (
                    block.mapped("entries").copy(),
                    self._source.passages(self._own, at),
                )
                entries["id"] += shift
                passages["start"] += shift
                if shift:
                    lists, count = entries["list"], len(entries)
                    moved = self._near_Kn[lists, draw.integers(_NEAR_LISTS, size=count)]
                    entries["list"] = np.where(draw.random(count) < _MOVED_SHARE, moved, lists)
                places = unpack_ids(entries["id"])[1], passages["start"]
                inside = [(start <= some) & (some < end) for some in places]
                pieces.append((entries[inside[0]], passages[inside[1]]))
        return pieces
