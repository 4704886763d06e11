"""From a record to a document: its text or conversation, its id and its metadata."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from prism.data.chat import Rendered, chat_of
from prism.data.fields import field_key
from prism.data.shard import Document, packed_record
from prism.data.tokenizer import Tokenizer
from prism.data.turns import plain_text
from prism.errors import PrismError, arg
from training.config.reading import ReadOptions
from training.data.readers.conversations import broken, check_answered, take_conversation
from training.data.readers.records import (
    BrokenRecord,
    ReadStatistics,
    Record,
    Stream,
    plain,
    take_id,
    take_text,
    text_of,
)

# Templated data is templated throughout. A crawl of the web has a rare page that looks so.
_TEMPLATED_SHARE = 0.01


@dataclass(frozen=True, kw_only=True)
class RenderedDocument(Document):
    rendered: Rendered


class DocumentParser:
    def __init__(
        self, origin: str, options: ReadOptions, tokenizer: Tokenizer | None, counts: ReadStatistics
    ) -> None:
        self._origin = origin
        self._options = options
        self._tokenizer = tokenizer
        self._note = counts.note
        self._read = self._templated = 0
        controls = set(tokenizer.controls.values()) if tokenizer else set()
        # Published corpora spell "<unk>" in their text, and no template writes it.
        controls -= {"<unk>", "[UNK]"}
        self._control = re.compile("|".join(map(re.escape, sorted(controls))) or "(?!)")

    def __call__(self, stream: Stream, record: Record, number: int) -> Document:
        self._read += 1
        document = record.value
        if not isinstance(document, Document):
            document = self._document(stream, record, number)
        is_rendered = isinstance(document, RenderedDocument)
        if is_rendered or document.conversation is None or self._tokenizer is None:
            return document
        try:
            rendered = chat_of(self._tokenizer).render(document.conversation)
        except PrismError as error:
            raise broken(error) from None
        for note in rendered.notes:
            self._note(note)
        return RenderedDocument(**vars(replace(document, text=rendered.text)), rendered=rendered)

    def _document(self, stream: Stream, record: Record, number: int) -> Document:
        value = record.value
        conversation = None
        fields: dict[str, Any] = {}
        if found := take_conversation(value, self._options, self._note):
            conversation, others = found
            check_answered(conversation)
            fields = {str(name): item for name, item in others.items()}
            text = plain_text(conversation)
        elif isinstance(value, Mapping):
            fields = {str(name): item for name, item in value.items()}
            text = take_text(fields, self._options.text_fields)
        elif value is None or isinstance(value, str):
            text = text_of(value, "text")
        else:
            raise BrokenRecord(f"it is a {type(value).__name__}", "Give a string or an object")
        identifier = take_id(fields, self._options.id_field) if isinstance(value, Mapping) else None
        if not conversation and self._is_templated(text, stream, record):
            text = self._template_start + text.removeprefix(self._template_start)
            conversation = {"text": text}
        return Document(
            id=identifier or (stream.file if stream.is_whole else f"{stream.file}:{number}"),
            text=text,
            metadata=self._metadata(fields),
            origin=self._origin,
            file=stream.file,
            conversation=conversation,
            _record=packed_record(value, text, lambda odd: plain(odd, self._note)),
        )

    def _metadata(self, fields: dict[str, Any]) -> dict[str, Any]:
        metadata = {}
        keys = list(map(field_key, fields))
        for key, (name, item) in zip(keys, fields.items(), strict=True):
            # Formats differ in how they spell "nothing", and must not differ in the corpus.
            if (item := plain(item, self._note)) not in (None, ""):
                metadata[plain(name if keys.count(key) > 1 else key, self._note)] = item
        return dict(sorted(metadata.items()))

    @cached_property
    def _template_start(self) -> str:
        """The start token, if the template writes one. Users strip it, for a tokenizer to add."""
        if self._tokenizer is None:
            return ""
        question = {"messages": [{"role": "user", "content": "a"}]}
        written = chat_of(self._tokenizer).render(question, to_answer=True).text
        start = self._tokenizer.separator_text
        return start if written.startswith(start) else ""

    def _is_templated(self, text: str, stream: Stream, record: Record) -> bool:
        """Whether its control tokens are to be read as such. If that is open, the job stops."""
        if self._options.control_tokens == "text" or not text.strip():
            return False
        if self._options.control_tokens == "tokens":
            return self._tokenizer is None or self._control.search(text) is not None
        if self._tokenizer is None:
            return False
        # A token that no template writes, in mid-text, is only mentioned: HTML has a "</s>".
        template = str(self._tokenizer.chat_template)
        found = dict.fromkeys(self._control.findall(text))
        at_an_end = (text.lstrip().startswith, text.rstrip().endswith)
        telling = [one for one in found if one in template or any(at(one) for at in at_an_end)]
        if not telling:
            return False
        token = telling[0]
        self._templated += 1
        if self._templated > _TEMPLATED_SHARE * self._read:
            split = f" If it stands between documents, pass {arg('separator', token)}."
            raise PrismError(
                f"{stream.place}, {record.place}: its text holds the control token {token}. If it "
                f"was templated beforehand, pass {arg('control_tokens', 'tokens')}. If it only "
                f"mentions the token, pass {arg('control_tokens', 'text')}."
                f"{split if stream.is_whole else ''}"
            )
        self._note(f"{self._origin}: the rare {token} in its documents was read as text.")
        return False
