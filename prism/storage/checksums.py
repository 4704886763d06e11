"""Files' checksums, and checking as many of them on opening as is cheap."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import xxhash

from prism.errors import first_line
from prism.storage.files import RESTORE, damaged

# What opening may read to check files: about 30 ms if they are in the system's cache.
CHEAP_BYTES = 1 << 27
_PIECE_BYTES = 1 << 30
_READ_BYTES = 1 << 18


def checksum(path: Path) -> str:
    return whole_checksum([piece_checksum(piece) for piece in pieces_of(path)])


def pieces_of(path: Path) -> list[tuple[Path, int]]:
    """A large file is hashed a gigabyte at a time, so that ranks can share it."""
    return [(path, start) for start in range(0, path.stat().st_size or 1, _PIECE_BYTES)]


def piece_checksum(piece: tuple[Path, int]) -> str:
    digest, left = xxhash.xxh3_128(), _PIECE_BYTES
    with piece[0].open("rb") as file:
        file.seek(piece[1])
        while data := file.read(min(left, _READ_BYTES)):
            digest.update(data)
            left -= len(data)
    return digest.hexdigest()


def whole_checksum(of_pieces: list[str]) -> str:
    if len(of_pieces) == 1:
        return of_pieces[0]
    return xxhash.xxh3_128_hexdigest("".join(of_pieces).encode())


def checksums(folder: Path, paths: Iterable[Path]) -> dict[str, str]:
    """For a manifest in `folder`: each file's checksum, by its relative path."""
    files = sorted(path for path in paths if path.is_file())
    return {path.relative_to(folder).as_posix(): checksum(path) for path in files}


def fault_in(path: Path, expected: str) -> str | None:
    try:
        return None if checksum(path) == expected else "its checksum is not the one recorded"
    except OSError as error:
        return error.strerror or first_line(error)


def check_files(expected: Mapping[Path, str], remedy: str = RESTORE) -> None:
    """The smallest first, for as long as it is cheap. `prism verify` reads the rest."""
    sizes = {path: path.stat().st_size if path.exists() else 0 for path in expected}
    left = CHEAP_BYTES
    for path in sorted(sizes, key=sizes.__getitem__):
        left -= sizes[path]
        if left >= 0 and (fault := fault_in(path, expected[path])):
            raise damaged(path, fault, remedy)
