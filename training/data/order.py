"""What each step trains on: a function of the seed and the step, so resuming needs no state."""

import math
from collections.abc import Sequence

import numpy as np

from prism.data.corpus import Corpus
from prism.data.sequences import Sequences
from prism.errors import PrismError, arg
from prism.terminal import log
from training.config.schema import Config
from training.data.preparing.prepare import check_weights

# Shares are whole multiples of one over this, so that every machine draws the same order.
_SHARE_RESOLUTION = 1 << 24


def scramble(values: np.ndarray, key: np.ndarray | int) -> np.ndarray:
    """A 64-bit hash. NumPy's generators may change between versions, and a data order must not."""
    mixed = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def permute(places: np.ndarray, size: int, keys: np.ndarray, back: bool = False) -> np.ndarray:
    """Where `places` go in the shuffle of range(size) that each one's key names, or came from.

    A Feistel network permutes the next power of four, and is applied again to whatever lands
    outside the range. No table is built, however large the corpus.
    """
    half = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    mask = np.uint64((1 << int(half)) - 1)
    result = places.astype(np.uint64)
    moving = np.arange(len(result))
    while len(moving):
        left, right = result[moving] >> half, result[moving] & mask
        left, right = (right, left) if back else (left, right)
        for turn in range(6)[:: -1 if back else 1]:
            left, right = right, left ^ (scramble(right * np.uint64(8) + turn, keys[moving]) & mask)
        left, right = (right, left) if back else (left, right)
        result[moving] = (left << half) | right
        moving = moving[result[moving] >= size]
    return result.astype(np.int64)


class DataOrder:
    """An endless series of sequences, reshuffled at each pass.

    With several `weights`, each span of the sequences gives that share. `usable` has the sorted
    numbers of the sequences to read, if not all. `cut` has those of conversations that are longer
    than the context.
    """

    def __init__(
        self,
        sequences: Sequences,
        seed: int,
        usable: np.ndarray | None = None,
        weights: Sequence[float] = (),
        cut: Sequence[int] = (),
    ) -> None:
        self.sequences = sequences
        self.cut = cut
        self._seed = seed
        self._usable = usable
        self._weights = weights or [1.0]
        self._sizes = sequences.counts_by_span if len(weights) > 1 else np.array([len(sequences)])
        if usable is not None:
            self._sizes = np.diff(usable.searchsorted(self._sizes.cumsum()), prepend=0)

    @classmethod
    def of(cls, corpus: Corpus, config: Config, start_token: bool = False) -> "DataOrder":
        """A run's order. A corpus with conversations is read by document, as is a memory's.

        Of a conversation that is longer than the context, only the start is read, and only if an
        answer begins there.
        """
        context = config.model.context
        weights = list(config.data.weights or corpus.manifest["recipe"]["weights"])
        check_weights(weights, len(corpus.origin_spans))
        spans = corpus.origin_spans if weights else [corpus.train_span]
        for (start, end), origin in zip(spans, corpus.manifest["origins"], strict=False):
            if start == end:
                raise PrismError(f"all of {origin['name']} is held out. Lower {arg('holdout')}.")
        by_document = bool(corpus.conversations) or config.model.memory
        sequences = Sequences(corpus, spans, context, by_document, start_token)
        if not corpus.conversations:
            return cls(sequences, config.seed, weights=weights)
        starts, ends = sequences.bounds(np.arange(len(sequences)))
        documents, offsets = corpus.locate(starts)
        # A conversation's first token is only read, so its sequences start one token later.
        is_text = offsets % context == 0
        is_usable = is_text | ((offsets == 1) & (corpus.predicted[2][documents] < ends))
        cut = np.unique(documents[~is_usable]).tolist()
        order = cls(sequences, config.seed, np.flatnonzero(is_usable), weights, cut)
        if not order._sizes.all():
            raise PrismError(
                f"no answer begins within the context of {context:,} tokens. Raise "
                "model.context, or shorten the prompts."
            )
        return order

    def __len__(self) -> int:
        """The sequences in an epoch."""
        return int(self._sizes.sum())

    def total(self, config: Config) -> int:
        """The sequences that a run trains on. With epochs, the last step may be short."""
        if config.epochs:
            return math.ceil(config.epochs * len(self))
        step = config.optimizer.batch_rows
        return -(-config.tokens // (step * self.sequences.usual_length)) * step

    def steps(self, config: Config) -> int:
        return -(-self.total(config) // config.optimizer.batch_rows)

    def take(self, start: int, count: int) -> np.ndarray:
        """The numbers of the sequences at places `start` to `start + count` of the series."""
        numbers = np.empty(count, np.int64)
        open_slots = np.arange(count)
        turns = start + open_slots
        first = 0
        for span, size in enumerate(self._sizes.tolist()):
            share = self._share(span)
            taken = turns * share // _SHARE_RESOLUTION
            mine = (turns + 1) * share // _SHARE_RESOLUTION > taken
            passes, places = np.divmod(taken[mine], size)
            numbers[open_slots[mine]] = first + permute(places, size, self._keys(passes, span))
            open_slots = open_slots[~mine]
            turns = (turns - taken)[~mine]
            first += size
        return numbers if self._usable is None else self._usable[numbers]

    def tokens_read(self, count: int) -> int:
        """In the first `count` sequences of the series."""
        sequences = self.sequences
        # Only these can be short, so a large corpus of running text is not gone through.
        lasts = np.unique(sequences.counts_by_span.cumsum() - 1)
        numbers = np.arange(len(sequences)) if sequences.by_document else lasts
        starts, ends = sequences.bounds(numbers)
        padding = self.times_read(count, numbers) @ (sequences.context - (ends - starts))
        return count * sequences.context - int(padding)

    def times_read(self, count: int, numbers: np.ndarray) -> np.ndarray:
        """How often each of these sequences stands among the first `count`."""
        places = numbers
        times = np.zeros(len(numbers), np.uint32)
        if self._usable is not None:
            places = np.where(np.isin(places, self._usable), self._usable.searchsorted(places), -1)
        for span, size in enumerate(self._sizes.tolist()):
            taken = count * self._share(span) // _SHARE_RESOLUTION
            passes, rest = divmod(taken, size)
            mine = (places >= 0) & (places < size)
            times[mine] = passes
            if rest:
                keys = self._keys(np.full(mine.sum(), passes), span)
                times[mine] += permute(places[mine], size, keys, back=True) < rest
            count -= taken
            places = places - size
        return times

    def _share(self, span: int) -> int:
        """Each origin takes its share of the turns that the earlier ones passed on."""
        return round(self._weights[span] / sum(self._weights[span:]) * _SHARE_RESOLUTION)

    def _keys(self, passes: np.ndarray, span: int) -> np.ndarray:
        return scramble(scramble(passes, self._seed), span)


def drawn_positions(
    sequences: Sequences, sequence_numbers: np.ndarray, count: int, key: int
) -> np.ndarray:
    """Up to `count` different positions of these sequences, the same on every rank."""
    batch = sequences.read(np.unique(sequence_numbers))
    positions = batch.positions[batch.counted]
    return positions[np.argsort(scramble(positions, key), kind="stable")[:count]]


def warn_of_cuts(order: DataOrder, config: Config) -> None:
    if order.cut:
        names = ", ".join(order.sequences.corpus.document(one).id for one in order.cut[:3])
        log.warning(
            f"{len(order.cut):,} conversation(s), such as {names}, are longer than the context of "
            f"{config.model.context:,} tokens. What lies beyond is not trained on. Raise "
            "model.context, or split them."
        )
