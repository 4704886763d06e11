"""From a file's bytes to its lines: compression, encoding and line endings.

Bytes that do not decode come through as lone surrogates, which no valid text holds, so the
record that they spoil can be named, or skipped, without ending the file.
"""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from prism.errors import PrismError, arg, first_line

UNDECODABLE = "it is not valid text in the file's encoding"

# Enough to meet a letter beyond ASCII. A bad byte further on is refused at its line.
_SAMPLE_BYTES = 1 << 21
_SPOILED = "\udcff"

codecs.register_error("prism-mark", lambda error: (_SPOILED, getattr(error, "end", 0)))


def is_undecodable(text: str) -> bool:
    return not text.isascii() and re.search("[\ud800-\udfff]", text) is not None


@contextmanager
def decompressed(path: Path) -> Iterator[BinaryIO]:
    """Whatever fails while it is open is reported as the file's fault."""
    from xopen import xopen

    # Endings lie. Given a file with no name, xopen goes by the first bytes.
    with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as raw:
        # pzstd starts with a skippable frame, which xopen does not know as zstd.
        compression = "zst" if raw.peek(4)[1:4] == b"\x2a\x4d\x18" else None
        try:
            with xopen(raw, "rb", threads=0, format=compression) as stream:
                yield stream
        except UnicodeError as error:
            raise PrismError(f"{path}: {first_line(error)}. Check {arg('encoding')}.") from None
        except Exception as error:  # each codec has errors of its own
            raise PrismError(
                f"{path} is damaged or cut off ({first_line(error)}). Copy or download it again."
            ) from None


def _is_utf8(sample: bytes) -> bool:
    """Whether most of the bytes beyond ASCII are valid UTF-8, which no other text is by chance."""
    beyond_ascii = len(sample) - len(sample.decode("ascii", "ignore"))
    invalid = len(sample) - len(sample.decode("utf-8", "ignore").encode())
    return 2 * invalid < beyond_ascii


class TextFile:
    """Lines end in "\\n" whatever the file used. A byte-order mark overrules `encoding`."""

    def __init__(self, path: Path, encoding: str | None, note: Callable[[str], None]) -> None:
        from charset_normalizer.utils import identify_sig_or_bom

        self.path = path
        with decompressed(path) as stream:
            sample = stream.read(_SAMPLE_BYTES)
        marked, _ = identify_sig_or_bom(sample)
        self._encoding = codecs.lookup(marked or encoding or _detected(path, sample)).name
        self._may_be_mixed = self._encoding == "cp1252" and encoding is None
        if self._encoding not in ("utf-8", encoding):
            words = re.findall(r'[^\s"]{1,24}', sample.decode(self._encoding, "ignore"))
            word = next((word for word in words if not word.isascii()), "its text")
            note(
                f'{path} was read as {self._encoding}. If "{word}" looks wrong, name its encoding.'
            )

    def lines(self) -> Iterator[str]:
        encoding = "utf-8-sig" if self._encoding == "utf-8" else self._encoding
        with decompressed(self.path) as stream:
            for line in io.TextIOWrapper(stream, encoding, "prism-mark"):
                # UTF-8 amid Windows-1252, as where two files were joined, would be garbled.
                if self._may_be_mixed and _is_utf8(line.encode("cp1252", "ignore")):
                    yield re.sub(r"[^\x00-\x7f]", _SPOILED, line)
                else:
                    yield line.removesuffix("\x1a")  # with which DOS ends a file


def _detected(path: Path, sample: bytes) -> str:
    from charset_normalizer import from_bytes

    has_nuls = sample.count(0) > 1 + len(sample) / 100
    # Asked about valid UTF-8, charset-normalizer takes one short text in fifty for cp1252.
    if not has_nuls and (sample.isascii() or _is_utf8(sample)):
        return "utf-8"
    candidates = ["utf_16_le", "utf_16_be"] if has_nuls else ["cp1252"]
    if match := from_bytes(sample, cp_isolation=candidates, preemptive_behaviour=False).best():
        return match.encoding
    raise PrismError(
        f"{path} does not look like text in UTF-8, UTF-16 or Windows-1252. Name its encoding, as "
        f"in {arg('encoding', 'cp1251')}, or its {arg('format')}."
    )
