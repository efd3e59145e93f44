"""Prefetching on host threads."""

import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor

CPU_COUNT = os.process_cpu_count() or 1


def prefetch_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], buffer_size: int, thread_count: int = CPU_COUNT
) -> Generator[Result]:
    """Maps `function` over `items` on a thread pool. Closing the generator cancels the pending calls.

    Args:
      function: A thread-safe function.
      items: Its inputs. They are consumed lazily, so they may be endless.
      buffer_size: How many results are computed ahead of the consumer. At least 1.
      thread_count: The size of the pool.

    Yields:
      The results, in the order of `items`.
    """
    executor = ThreadPoolExecutor(thread_count)
    try:
        yield from executor.map(function, items, buffersize=buffer_size)
    finally:
        executor.shutdown(cancel_futures=True)
