"""Runs tasks in a thread pool, a bounded number ahead of the code that consumes their results."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from segcore.runtime.environment import count_available_cpus

# A task runner calls each function and yields the results in order.
TaskRunner = Callable[[Iterable[Callable[[], Any]]], Iterable[Any]]


def map_in_threads[T](tasks: Iterable[Callable[[], T]], thread_count: int | None = None) -> Generator[T]:
    """Yield the results of ``tasks`` in order, with ``thread_count + 1`` further tasks submitted in advance.

    ``thread_count`` defaults to the number of CPUs. Decoding and I/O release the GIL, so the threads use every core.
    """
    thread_count = thread_count or count_available_cpus()
    pool = ThreadPoolExecutor(thread_count)
    futures: deque[Future[T]] = deque()
    try:
        for task in tasks:
            futures.append(pool.submit(task))
            if len(futures) > thread_count + 1:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
