"""From a file's bytes to its lines: compression, encoding and line endings.

Bytes that do not decode come through as lone surrogates, which no valid text holds, so the
record that they spoil can be named, or skipped, without ending the file.
"""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from prism import limits
from prism.errors import PrismError, first_line

_PIECE = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNDECODED = re.compile("[\ud800-\udfff]")
_DECODED_NON_ASCII = re.compile("[^\x00-\x7f\ud800-\udfff]")
# What other code pages look like when they are read as Windows-1252.
_NOT_WESTERN = re.compile(
    r"[\ufffdþðýÿÞÐÝŸ]|[À-ÿ]{4}|[a-z][À-ÞŠŒŽ]|[A-Za-z][¡-¬®-³µ¶¸-¿†‡ˆ‰ƒ‚„•˜™×÷][A-Za-z]"
)
UNDECODABLE = "it is not valid text in the file's encoding. Mend it, or name one with --encoding"

codecs.register_error("prism-mark", lambda error: ("\udcff", getattr(error, "end", 0)))


def is_undecodable(text: str) -> bool:
    if text.isascii():
        return False
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Compression is told by the first bytes, since names lie. A cut-off archive is an error."""
    with path.open("rb") as raw:
        magic = raw.peek(10)[:10]
        stream: Any = raw
        if magic.startswith(b"\x1f\x8b"):
            stream = gzip.GzipFile(fileobj=raw)
        elif magic.startswith(b"\x28\xb5\x2f\xfd") or magic[1:4] == b"\x2a\x4d\x18":
            import pyarrow as pa

            stream = io.BufferedReader(pa.CompressedInputStream(raw, "zstd"))
        elif magic.startswith(b"BZh") and magic[4:] == b"1AY&SY":
            stream = bz2.BZ2File(raw)
        elif magic.startswith(b"\xfd7zXZ"):
            stream = lzma.LZMAFile(raw)  # noqa: SIM115
        try:
            yield stream
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise PrismError(
                f"{path} is damaged or cut off ({first_line(error)}). Copy or download it again."
            ) from None


class TextFile:
    """Lines end in "\\n" whatever the file used."""

    def __init__(self, path: Path, encoding: str | None, note: Callable[[str], None]) -> None:
        self.path = path
        self._note = note
        with open_bytes(path) as stream:
            start = stream.read(4096)
        marked = next((name for mark, name in _MARKS if start.startswith(mark)), None)
        self._encoding = marked or encoding or self._wide_encoding(start)

    def pieces(self) -> Iterator[str]:
        """Lines, with a very long one in several pieces."""
        errors = "prism-mark" if self._encoding else "surrogateescape"
        with open_bytes(self.path) as stream:
            text = io.TextIOWrapper(stream, self._encoding or "utf-8", errors)
            pieces = iter(lambda: text.readline(_PIECE), "")
            yield from pieces if self._encoding else self._utf8_or_windows(pieces)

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

    def _wide_encoding(self, start: bytes) -> str | None:
        """UTF-16 without its mark still shows: ASCII characters have a zero byte on one side."""
        even, odd = start[0::2].count(0), start[1::2].count(0)
        if max(even, odd) > len(start) / 8 and min(even, odd) < max(even, odd) / 10:
            return "utf-16-be" if even > odd else "utf-16-le"
        if even + odd > len(start) / 100 or start.startswith((b"PK\x03\x04", b"%PDF-")):
            raise PrismError(
                f"{self.path} does not look like text. Export it as text, CSV or JSON Lines, or "
                "name its --format or --encoding."
            )
        return None

    def _utf8_or_windows(self, pieces: Iterator[str]) -> Iterator[str]:
        """The first line that is not ASCII decides."""
        is_windows = None
        for piece in pieces:
            if not piece.isascii():
                if is_windows is None:
                    is_windows = is_undecodable(piece) and self._is_windows_1252()
                if is_windows and is_undecodable(piece):
                    piece = piece.encode(errors="surrogateescape").decode("cp1252", "prism-mark")
                elif is_windows:
                    # Valid UTF-8 in the midst of Windows-1252: two files were joined.
                    piece = _DECODED_NON_ASCII.sub("\udcff", piece)
            yield piece

    def _is_windows_1252(self) -> bool:
        with open_bytes(self.path) as stream:
            sample = stream.read(_PIECE)
            while sample and sample.isascii():
                sample = stream.read(_PIECE)
            sample += stream.read(_PIECE)
        as_utf8 = sample.decode(errors="surrogateescape")
        strange = len(_UNDECODED.findall(as_utf8))
        if len(_DECODED_NON_ASCII.findall(as_utf8)) > strange / 2:
            return False
        western = sample.decode("cp1252", "replace")
        if len(_NOT_WESTERN.findall(western)) > strange / 20:
            if strange <= 4:
                return False
            raise PrismError(
                f"{self.path} is not UTF-8, and does not read as Windows-1252. Name its encoding, "
                "as in --encoding cp1251 or --encoding shift_jis, or save it as UTF-8."
            )
        example = re.search(r"\w{0,12}[^\x00-\x7f]\w{0,12}", western)
        self._note(
            f'{self.path} was read as Windows-1252. If "{example and example[0]}" looks wrong, '
            "pass --encoding."
        )
        return True
