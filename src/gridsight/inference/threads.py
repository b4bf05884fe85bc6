"""Overlapping the stages of a stream, in order and in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import repeat

from gridsight.padding.amounts import whole_number


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def helper_threads(on_gpu: bool, workers: int | None = None) -> int:
    """Threads for decoding or for writing. A network on the CPU needs most cores for itself."""
    if workers is not None:
        return min(max(whole_number("--workers", workers, least=0), 1), usable_cores())
    return min(max(usable_cores() // (1 if on_gpu else 4), 1), 16)


def map_ahead[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int, ahead: int
) -> Generator[Result]:
    """As `map`, with up to `ahead` results being prepared in threads while the caller uses one."""
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def read_ahead[Item](items: Generator[Item], ahead: int) -> Generator[Item]:
    """The same items, none of them None, taken from the generator by another thread."""
    taken = map_ahead(lambda _: next(items, None), repeat(None), 1, ahead)
    with closing(items), closing(taken):
        while (item := next(taken)) is not None:
            yield item
