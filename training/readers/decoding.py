"""From a file's bytes to its lines: compression, encoding and line endings.

Bytes that do not decode come through as lone surrogates, which no valid text holds, so the
record that they spoil can be named, or skipped, without ending the file.
"""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from prism import limits
from prism.errors import PrismError, arg, first_line

UNDECODABLE = "it is not valid text in the file's encoding"
# With a stray byte-order mark, and the mark with which DOS ends a file.
BLANK = " \t\r\n\ufeff\x1a"

_BLOCK = 1 << 20
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_ASCII = bytes(range(128, 256))
_SPOILED = "\udcff"

codecs.register_error("prism-mark", lambda error: (_SPOILED, getattr(error, "end", 0)))


def is_undecodable(text: str) -> bool:
    if text.isascii():
        return False
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


def read_blocks(path: Path) -> Iterator[bytes]:
    """A file's bytes, decompressed. A cut-off archive is an error."""
    from xopen import xopen

    # Endings lie. Given a file with no name, xopen goes by the first bytes.
    with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as raw:
        # pzstd starts with a skippable frame, which xopen does not know as zstd.
        compression = "zst" if raw.peek(4)[1:4] == b"\x2a\x4d\x18" else None
        try:
            with xopen(raw, "rb", threads=0, format=compression) as stream:
                while block := stream.read(_BLOCK):
                    yield block
        except Exception as error:  # each codec has errors of its own
            raise PrismError(
                f"{path} is damaged or cut off ({first_line(error)}). Copy or download it again."
            ) from None


def _is_utf8(sample: bytes) -> bool:
    """Whether most of the bytes beyond ASCII are valid UTF-8, which no other text is by chance."""
    invalid = len(sample) - len(sample.decode(errors="ignore").encode())
    return 2 * invalid < len(sample) - len(sample.translate(None, _NOT_ASCII))


class TextFile:
    """Lines end in "\\n" whatever the file used. A byte-order mark overrules `encoding`."""

    def __init__(self, path: Path, encoding: str | None, note: Callable[[str], None]) -> None:
        self.path = path
        self._note = note
        self._is_guessed = False
        start = next(read_blocks(path), b"")
        marked = next((name for m, name in _BYTE_ORDER_MARKS.items() if start.startswith(m)), None)
        self._encoding = marked or encoding
        if marked not in (None, "utf-8"):
            note(f"{path} was read as {marked}, as its byte-order mark says.")
        elif self._encoding is None and start.startswith((b"PK\x03\x04", b"%PDF-")):
            raise self._not_text()
        elif self._encoding is None and start.count(0, 0, 4096) > 1 + len(start[:4096]) / 100:
            self._guess(start, ["utf_16_le", "utf_16_be"], self._not_text())

    def pieces(self) -> Iterator[str]:
        """Lines, with those that are very long or cross a block's end in several pieces."""
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        for number, text in enumerate(self._decoded()):
            text = newlines.decode(text.removeprefix("\ufeff") if number == 0 else text)
            for piece in io.StringIO(text):
                yield self._unmixed(piece) if self._is_guessed and not piece.isascii() else piece
        if last := newlines.decode("", final=True):
            yield last

    def lines(self) -> Iterator[tuple[int, str | None]]:
        """Numbered lines. One over the size limit is None, reported before the rest is read."""
        number, parts, size = 1, [], 0
        for piece in self.pieces():
            fitted = size <= limits.DOCUMENT_CHARACTERS
            size += len(piece)
            if size <= limits.DOCUMENT_CHARACTERS:
                parts.append(piece)
            elif fitted:
                parts = []
                yield number, None
            if piece.endswith("\n"):
                if parts:
                    yield number, "".join(parts)
                number, parts, size = number + 1, [], 0
        if parts:
            yield number, "".join(parts)

    def _decoded(self) -> Iterator[str]:
        """ASCII tells nothing, so the sample starts at the first block that holds anything else."""
        blocks, decoder = read_blocks(self.path), None
        for block in blocks:
            if self._encoding is None and block.isascii():
                yield block.decode()
                continue
            if self._encoding is None:
                block += next(blocks, b"")
                self._settle(block)
            decoder = decoder or codecs.getincrementaldecoder(str(self._encoding))("prism-mark")
            try:
                yield decoder.decode(block)
            except UnicodeError as error:
                raise PrismError(
                    f"{self.path} is not {self._encoding} ({first_line(error)}). "
                    f"Check {arg('encoding')}."
                ) from None
        if decoder:
            yield decoder.decode(b"", final=True)

    def _settle(self, sample: bytes) -> None:
        # Asked about valid UTF-8, charset-normalizer takes one short text in fifty for cp1252.
        if _is_utf8(sample):
            self._encoding = "utf-8"
            return
        refusal = PrismError(
            f"{self.path} is not UTF-8, and does not read as Windows-1252. Name its encoding, as "
            f"in {arg('encoding', 'cp1251')} or {arg('encoding', 'shift_jis')}, or save it as "
            "UTF-8."
        )
        self._guess(sample, ["cp1252"], refusal)

    def _guess(self, sample: bytes, candidates: list[str], refusal: PrismError) -> None:
        from charset_normalizer import from_bytes

        match = from_bytes(sample, cp_isolation=candidates, preemptive_behaviour=False).best()
        if match is None:
            raise refusal
        self._encoding, self._is_guessed = codecs.lookup(match.encoding).name, True
        text = str(match)
        at = found.start() if (found := re.search(r"[^\x00-\x7f]", text)) else 0
        before, after = text[max(at - 12, 0) : at], text[at : at + 12]
        example = re.split(r"[\s\"]", before)[-1] + after[:1] + re.split(r"[\s\"]", after[1:])[0]
        self._note(
            f'{self.path} was read as {self._encoding}. If "{example}" looks wrong, name its '
            "encoding."
        )

    def _unmixed(self, piece: str) -> str:
        """UTF-8 in the midst of Windows-1252, as where two files were joined, would be garbled."""
        if self._encoding == "cp1252" and _is_utf8(piece.encode("cp1252", "ignore")):
            return re.sub(r"[^\x00-\x7f]", _SPOILED, piece)
        return piece

    def _not_text(self) -> PrismError:
        return PrismError(
            f"{self.path} does not look like text. Export it as text, CSV or JSON Lines, or "
            f"name its {arg('format')} or {arg('encoding')}."
        )
