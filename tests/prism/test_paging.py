import os
import sys

import numpy as np
import pytest

from prism.storage import paging


@pytest.mark.skipif(sys.platform != "linux", reason="the advice is Linux's")
def test_the_pages_of_items_that_are_not_in_memory_are_asked_for_in_runs(tmp_path, monkeypatch):
    class Library:
        def mincore(self, address, size, is_there):
            is_there[0] = is_warm

        def madvise(self, address, size, advice):
            asked.append(((address.value - array.ctypes.data) // page, size.value // page))

    page, asked = os.sysconf("SC_PAGE_SIZE"), []
    np.arange(10 * page // 8).tofile(tmp_path / "numbers")
    array = paging.at_random(np.asarray(np.memmap(tmp_path / "numbers", np.int64, "r")))
    places = np.array([7, 0, 1, 7, 2]) * page // 8 + 3
    assert paging.taken(array, places).tolist() == places.tolist()
    monkeypatch.setattr(paging, "_LIBC", Library())
    for is_warm in (1, 0):
        assert paging.taken(array, places).tolist() == places.tolist()
        assert asked == ([] if is_warm else [(0, 3), (7, 1)])
