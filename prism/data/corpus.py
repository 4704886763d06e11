"""A prepared corpus: documents with their tokens, in shards that are read through a memory map.

Documents and token positions are numbered across all shards, the training split first.
"""

import os
from collections.abc import Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from prism.data.chat import Rendered
from prism.data.fields import NO_VALUE, Conditions, conditions_of, item_texts, value_text
from prism.data.shard import PREPARE_AGAIN, Document, Shard
from prism.data.tokenizer import Tokenizer
from prism.errors import PrismError, arg
from prism.storage.checksums import check_files, fault_in
from prism.storage.files import damaged
from prism.storage.manifests import read_manifest
from prism.storage.paging import taken
from prism.terminal import quoted

MANIFEST = "corpus.json"
SPLITS = ("train", "heldout")
# Up to this size, a shard's checksum is tested when it is first read. `prism verify` tests any.
_MOST_TOKENS_CHECKED = 32_000_000

Span = tuple[int, int]


def is_corpus(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and os.path.isfile(Path(path) / MANIFEST)  # noqa: PTH113


def shard_path(corpus: Path, number: int, split: str) -> Path:
    return corpus / "shards" / f"{number:06}-{split}.arrow"


class Corpus:
    """A prepared corpus, in the folder `path`. Made by `training.prepare`.

    `len` counts its documents, and iteration gives each as a `Document`, the held-out ones last.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        if not is_corpus(self.path):
            raise PrismError(f"{self.path} is not a finished corpus. Prepare the text first.")
        self.manifest = read_manifest(self.path / MANIFEST, "corpus")
        try:
            self.fingerprint: str = self.manifest["fingerprint"]
            shards = list(enumerate(self.manifest["shards"]))
            files = {
                shard_path(self.path, number, split): shard[split]
                for split in SPLITS
                for number, shard in shards
                if shard[split]["tokens"]
            }
            self._first_document = np.cumsum([0, *(file["documents"] for file in files.values())])
            self._first_position = np.cumsum([0, *(file["tokens"] for file in files.values())])
            self.train_tokens: int = sum(shard["train"]["tokens"] for _, shard in shards)
        except (KeyError, TypeError) as error:
            raise damaged(self.path / MANIFEST, error) from None
        self.conversations: int = self.manifest["summary"]["conversations"]
        self.has_records: bool = self.manifest["has_records"]
        self.token_count = int(self._first_position[-1])
        self.shard_paths = list(files)
        recorded = self.manifest["checksums"]
        self._checksums = {self.path / name: checksum for name, checksum in recorded.items()}
        # Each open shard is a memory map, and Linux allows a process 65,530 of those.
        self._shard = lru_cache(maxsize=16_384)(self._open_shard)

    def _open_shard(self, number: int) -> Shard:
        path = self.shard_paths[number]
        is_checked = path in self._checksums and self.token_count <= _MOST_TOKENS_CHECKED
        if is_checked and (fault := fault_in(path, self._checksums[path])):
            raise damaged(path, fault, PREPARE_AGAIN)
        around = slice(number, number + 2)
        return Shard(path, self._first_document[around], self._first_position[around])

    def _shards(self) -> Iterator[Shard]:
        return map(self._shard, range(len(self.shard_paths)))

    def check_shard(self, number: int) -> None:
        """For a corpus with no checksums: each text has its hash, and its tokens spell it."""
        for document in range(*self._first_document[number : number + 2]):
            self.character_spans(document)

    def __len__(self) -> int:
        return int(self._first_document[-1])

    def __iter__(self) -> Iterator[Document]:
        return map(self.document, range(len(self)))

    def record(self, number: int) -> dict[str, Any]:
        shard, row = self._find(number)
        return shard.record(row)

    def as_read(self) -> np.ndarray:
        """The documents' numbers in the order of the user's files, held out or not."""
        pairs = [int(path.name.partition("-")[0]) for path in self.shard_paths]
        turns = np.concatenate([shard.turns for shard in self._shards()])
        return np.lexsort([turns, np.repeat(pairs, np.diff(self._first_document))])

    @cached_property
    def tokenizer(self) -> Tokenizer:
        folder = self.path / "tokenizer"
        files = {path: one for path, one in self._checksums.items() if path.parent == folder}
        check_files(files, PREPARE_AGAIN)
        return Tokenizer.open(folder)

    @property
    def train_span(self) -> Span:
        return 0, self.train_tokens

    @property
    def heldout_span(self) -> Span:
        return self.train_tokens, self.token_count

    @property
    def origin_spans(self) -> list[Span]:
        """Each origin's part of the training split."""
        ends = np.cumsum([origin["train_tokens"] for origin in self.manifest["origins"]]).tolist()
        return list(zip([0, *ends], ends, strict=False))

    def tokens(self, positions: np.ndarray) -> np.ndarray:
        tokens = np.empty(positions.size, np.int64)
        for shard, where, local in self._by_shard(positions.ravel(), self._first_position):
            tokens[where] = taken(shard.tokens, local)
        return tokens.reshape(positions.shape)

    def in_answers(self, positions: np.ndarray) -> np.ndarray:
        """Whether each is in a conversation's answer, or in a document that is no conversation."""
        found = np.ones(positions.size, bool)
        if self.conversations:
            for shard, where, local in self._by_shard(positions.ravel(), self._first_position):
                found[where] = shard.answers[local]
        return found.reshape(positions.shape)

    @cached_property
    def predicted(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each document's [start, end) of the tokens that a model predicts; its first answer.

        A conversation's first token is only read, and the separator after it is not even that.
        """
        parts = []
        for shard in self._shards():
            starts, ends = shard.starts[:-1], shard.starts[1:]
            answers = starts
            if shard.has_conversations:
                marked = np.append(np.flatnonzero(shard.answers), len(shard.tokens))
                answers = marked[marked.searchsorted(starts)]
            trimmed = answers > starts
            parts.append(
                np.stack([starts + trimmed, ends - trimmed, answers]) + shard.first_position
            )
        starts, ends, answers = np.concatenate(parts, 1)
        return starts, ends, answers

    def answer_near(self, number: int, position: int) -> tuple[list[int], list[int]] | None:
        """Of a conversation: the tokens before its answer at or after a position, and that answer.

        Past the last answer, it is the last. None if the document is no conversation.
        """
        positions = np.arange(*self.document_span(number))
        if (marks := self.in_answers(positions)).all():
            return None
        starts, ends = np.flatnonzero(np.diff(marks, prepend=False)).reshape(-1, 2).T
        which = min(int(ends.searchsorted(position - positions[0], "right")), len(ends) - 1)
        tokens = self.tokens(positions).tolist()
        return tokens[: starts[which]], tokens[starts[which] : ends[which]]

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The number of each position's document, and how many tokens into it the position is."""
        numbers, offsets = np.empty((2, positions.size), np.int64)
        for shard, where, local in self._by_shard(positions.ravel(), self._first_position):
            rows = shard.starts.searchsorted(local, "right") - 1
            numbers[where] = shard.first_document + rows
            offsets[where] = local - shard.starts[rows]
        return numbers.reshape(positions.shape), offsets.reshape(positions.shape)

    def tokens_before(self, positions: np.ndarray, offsets: np.ndarray, count: int) -> np.ndarray:
        """The `count` tokens before each position. Separators stand in before its document."""
        before = np.empty((len(positions), count), np.int64)
        for shard, where, local in self._by_shard(positions, self._first_position):
            before[where] = shard.windows(np.maximum(local - count, 0), count)
        if len(early := np.flatnonzero(offsets < count)):
            steps = np.arange(-count, 0)
            tokens = self.tokens(np.maximum(positions[early, None] + steps, 0))
            before[early] = np.where(
                offsets[early, None] >= -steps, tokens, self.tokenizer.separator
            )
        return before

    def field(self, number: int, name: str) -> Any:
        """One field of a document, without reading its text; None if it has no such field."""
        return self.fields(np.array([number]), name)[0]

    def fields(self, documents: np.ndarray, name: str) -> list[Any]:
        """The same for many documents, several times faster."""
        values: list[Any] = [None] * len(documents)
        order = np.arange(len(documents))
        for shard, where, rows in self._by_shard(documents, self._first_document):
            places = order[where].tolist()
            for place, value in zip(places, shard.fields(rows, name), strict=True):
                values[place] = value
        return values

    def candidates(self, name: str, value: str | None = None) -> Iterator[np.ndarray]:
        """For each shard, the documents that may have this field, or this value in it.

        The search leaves out none that does. `fields` says which really do.
        """
        for shard in self._shards():
            yield shard.candidates(name, value) + shard.first_document

    def meeting(self, conditions: Conditions, argument: str) -> np.ndarray:
        """Whether each document has one of the values of every field. Some document must."""
        documents = np.arange(len(self))
        meets = np.ones(len(self), bool)
        if not (by_field := conditions_of(conditions, argument)):
            raise PrismError(f"{arg(argument)} is empty. Give FIELD=VALUE.")
        for name, wanted in by_field.items():
            values = self.fields(documents, "id" if name == "document" else name)
            texts = [{value_text(value), *item_texts(value)} for value in values]
            if missing := sorted(set(wanted).difference(*texts)):
                known = sorted(set().union(*texts) - {NO_VALUE})[:5]
                some = f"one such as {', '.join(quoted(one[:40]) for one in known)}"
                raise PrismError(
                    f"no document has {name} {quoted(missing[0])}. Give {arg(argument)} "
                    f"{some if known else 'a field that the records have'}."
                )
            meets &= [not own.isdisjoint(wanted) for own in texts]
        if not meets.any():
            raise PrismError(
                f"no document meets all of {arg(argument)}: different fields must hold together. "
                "Give fewer."
            )
        return meets

    def with_copies(self, is_marked: np.ndarray) -> np.ndarray:
        """Of documents: these, and any other with the text of one of them."""
        hashes = self.hashes(np.arange(len(self)))
        return np.isin(hashes, hashes[is_marked])

    def at_positions(self, is_marked: np.ndarray) -> np.ndarray:
        """From a mark for each document to one for each position."""
        lengths = [np.diff(edges) for _, edges in self.hashes_and_edges()]
        return is_marked.repeat(np.concatenate(lengths))

    def rendered(self, number: int) -> Rendered:
        """A conversation as it was stored. Its template may write another date today."""
        shard, row = self._find(number)
        own = slice(shard.starts[row], shard.starts[row + 1] - 1)
        answers = shard.answers[own]
        numbers = answers * (np.diff(answers, prepend=False) & answers).cumsum()
        return Rendered(shard.string("text", row), shard.tokens[own], shard.spans[own], numbers)

    def origin(self, number: int) -> str:
        shard, row = self._find(number)
        return shard.string("origin", row)

    def document(self, number: int) -> Document:
        shard, row = self._find(number)
        return shard.document(row)

    def document_span(self, number: int) -> Span:
        shard, row = self._find(number)
        start, end = shard.starts[row : row + 2] + shard.first_position
        return int(start), int(end)

    def character_spans(self, number: int, document: Document | None = None) -> np.ndarray:
        """[start, end) in the document's text for each of its tokens; the separator's is empty."""
        document = document or self.document(number)
        shard, row = self._find(number)
        own = slice(*shard.starts[row : row + 2])
        if document.conversation:
            return shard.spans[own]
        spans = self.tokenizer.spans(document.text, shard.tokens[own][:-1], 1)
        if spans is None:
            cause = f'the tokens of "{document.id}" do not match its text'
            raise damaged(shard.path, cause, PREPARE_AGAIN)
        return spans

    def hashes_and_edges(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each shard: its documents' hashes, and their first positions followed by its end."""
        for shard in self._shards():
            yield shard.text_hashes, shard.starts + shard.first_position

    def hashes(self, documents: np.ndarray) -> np.ndarray:
        hashes = np.empty(len(documents), np.uint64)
        for shard, where, rows in self._by_shard(documents, self._first_document):
            hashes[where] = shard.text_hashes[rows]
        return hashes

    def _find(self, document: int) -> tuple[Shard, int]:
        if not 0 <= document < len(self):
            raise IndexError(f"{self.path} has no document {document}")
        shard = self._shard(int(self._first_document.searchsorted(document, "right")) - 1)
        return shard, document - shard.first_document

    def _by_shard(
        self, numbers: np.ndarray, firsts: np.ndarray
    ) -> Iterator[tuple[Shard, Any, np.ndarray]]:
        """Each shard that holds any of these: where they stand in `numbers`, and in the shard."""
        order = None if (numbers[1:] >= numbers[:-1]).all() else numbers.argsort()
        ordered = numbers if order is None else numbers[order]
        if len(ordered) and not 0 <= ordered[0] <= ordered[-1] < firsts[-1]:
            raise IndexError("a position or document is outside the corpus")
        cuts = ordered.searchsorted(firsts)
        for number in np.flatnonzero(cuts[1:] > cuts[:-1]).tolist():
            part = slice(cuts[number], cuts[number + 1])
            where = part if order is None else order[part]
            yield self._shard(number), where, ordered[part] - firsts[number]
