"""Reading scattered items of mapped files that are not in memory.

By default, the system answers each miss by reading megabytes around it, and one miss at a time.
"""

import ctypes
import mmap
import sys

import numpy as np

# About this many items are tested for being in memory, but at most one in so many.
_SAMPLED = 8
_ONE_IN = 256
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def fetch(array: np.ndarray, places: np.ndarray) -> None:
    """Have the disk read these items' pages together, if a sample of them is not in memory."""
    if _LIBC is None or not len(places):
        return
    size = mmap.PAGESIZE
    first = array.ctypes.data
    step = array.strides[0]
    is_there = ctypes.create_string_buffer(1)
    for place in places[:: max(_ONE_IN, len(places) // _SAMPLED)].tolist():
        page = ctypes.c_void_p((first + step * place) // size * size)
        _LIBC.mincore(page, ctypes.c_size_t(1), is_there)
        if not is_there.raw[0] & 1:
            break
    else:
        return
    starts = first + step * places.astype(np.int64)
    pages = np.union1d(starts // size, (starts + array.itemsize - 1) // size)
    firsts = np.flatnonzero(np.diff(pages, prepend=-2) > 1)
    lengths = size * np.diff(firsts, append=len(pages))
    for start, length in zip((size * pages[firsts]).tolist(), lengths.tolist(), strict=True):
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_WILLNEED)


def at_random(array: np.ndarray) -> np.ndarray:
    """The same array, of which a miss now reads one page."""
    if _LIBC is not None and array.size:
        start = array.ctypes.data - array.ctypes.data % mmap.PAGESIZE
        size = ctypes.c_size_t(array.ctypes.data + array.nbytes - start)
        _LIBC.madvise(ctypes.c_void_p(start), size, mmap.MADV_RANDOM)
    return array


def taken(array: np.ndarray, places: np.ndarray) -> np.ndarray:
    fetch(array, places.ravel())
    # `take` is the faster, but would first copy all of an array whose items overlap.
    return array.take(places) if array.flags.c_contiguous else array[places]
