"""Answering batches of questions side by side.

Half of a question's work is in NumPy, on one core. So a few threads, each with a share of torch's
cores, are faster than one with all of them.
"""

import contextvars
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 4
_BATCH = 12


def in_batches(
    work: Callable[[list[Item]], Iterable[Result]], items: list[Item]
) -> Iterator[Result]:
    """Results come in order, and only a few batches are ahead of the reader."""
    cores = torch.get_num_threads()
    batches = [items[start : start + _BATCH] for start in range(0, len(items), _BATCH)]
    if (threads := min(cores, _MOST_THREADS, len(batches))) < 2:
        for batch in batches:
            yield from work(batch)
        return

    def run(batch: list[Item]) -> list[Result]:
        return list(work(batch))

    def share_cores() -> None:
        # The first call sets this thread to the process's number, and would undo the second.
        torch.get_num_threads()
        torch.set_num_threads(cores // threads)

    waiting: deque[Future[list[Result]]] = deque()
    try:
        with ThreadPoolExecutor(threads, initializer=share_cores) as pool:
            for batch in batches:
                waiting.append(pool.submit(contextvars.copy_context().run, run, batch))
                if len(waiting) > threads:
                    yield from waiting.popleft().result()
            while waiting:
                yield from waiting.popleft().result()
    finally:
        torch.set_num_threads(cores)
