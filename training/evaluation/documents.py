"""Which text a run is evaluated on, and whether the run has seen it."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from prism.data.chat import chat_of
from prism.data.corpus import Corpus
from prism.data.shard import text_hash
from prism.data.tokenizer import Tokenizer
from prism.data.turns import Conversation
from prism.errors import PrismError
from prism.run import Exposure, Run
from training.config.reading import ReadOptions
from training.config.settings import validate
from training.data.order import scramble
from training.data.preparing.prepare import prepared_corpus
from training.data.readers.origins import origins_of
from training.data.readers.records import ReadStatistics

Text = str | Conversation


def texts_from(corpus: Corpus, position: int) -> Iterator[Text]:
    """In a fixed, shuffled order, so that the first few stand for all origins."""
    if position < corpus.token_count:
        numbers = np.arange(corpus.locate(np.array([position]))[0][0], len(corpus))
        for number in numbers[np.argsort(scramble(numbers, 0))].tolist():
            document = corpus.document(number)
            yield document.conversation or document.text


def given_texts(
    data: Any, options: ReadOptions, statistics: ReadStatistics, tokenizer: Tokenizer | None = None
) -> Iterator[Text]:
    """Of a prepared corpus, the held-out documents if it has any. Of other text, all.

    With the model's `tokenizer`, text that may have been templated beforehand is refused.
    """
    corpus = prepared_corpus(data)
    if corpus is not None and corpus.train_tokens < corpus.token_count:
        statistics.note(f"{corpus.path} is a prepared corpus, so its held-out documents were used.")
        yield from texts_from(corpus, corpus.train_tokens)
        return
    origins = origins_of(data, options)
    for origin in origins:
        origin.tokenizer = tokenizer
    # In turns, so that a limit on tokens does not leave out the later origins.
    readers = [origin.documents(statistics) for origin in origins]
    while readers:
        for reader in list(readers):
            if (document := next(reader, None)) is None:
                readers.remove(reader)
            else:
                yield document.conversation or document.text


def read_texts(
    data: Any, *, run: str | os.PathLike[str] | None = None, **options: Any
) -> list[Any]:
    """The documents' texts or conversations, for `attribution.suppress`. `options` are as flags.

    Give the `run` that they are for, so that text in its chat template is not taken for plain text.
    """
    statistics = ReadStatistics()
    tokenizer = None
    if run is not None:
        Run(run).record()
        tokenizer = Tokenizer.open(Run(run).model_path)
    texts = list(given_texts(data, validate(ReadOptions, options), statistics, tokenizer))
    statistics.warn()
    return texts


def first_texts(texts: Iterable[Text], tokenizer: Tokenizer, most: int) -> tuple[list[Text], bool]:
    """Texts up to `most` tokens, the last one cut short if need be; and whether that was all."""
    chosen: list[Text] = []
    for number, text in enumerate(texts, 1):
        if isinstance(text, dict):
            if most <= 0:
                return chosen, False
            try:
                most -= int((chat_of(tokenizer).render(text).answers > 0).sum())
            except PrismError as error:
                raise PrismError(f"conversation {number}: {error}") from None
            chosen.append(text)
            continue
        tokens = tokenizer.encode(text)
        if len(tokens) > most:
            spans = tokenizer.spans(text, tokens)
            assert spans is not None
            return [*chosen, *filter(None, [text[: spans[max(most, 0), 0]]])], False
        chosen.append(text)
        most -= len(tokens) + 1
    return chosen, True


def count_seen(texts: list[Text], tokenizer: Tokenizer, exposures: list[Exposure]) -> int:
    """How many of these are exact copies of a document that was read, wholly or in part."""
    stored = (one if isinstance(one, str) else chat_of(tokenizer).render(one).text for one in texts)
    hashes = np.array([text_hash(text.encode()) for text in stored], np.uint64)
    seen = np.zeros(len(hashes), bool)
    for exposure in exposures:
        for theirs in exposure.text_hashes():
            seen |= np.isin(hashes, theirs)
    return int(seen.sum())
