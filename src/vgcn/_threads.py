"""Thread pools for kernels that release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from numbers import Integral
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

MIN_PIXELS_PER_THREAD = 2**16  # Processing fewer pixels takes less time than waking a thread.


def count_threads(n_jobs: int | None) -> int:
    """Interpret `n_jobs` as scikit-learn does: None is one thread, -1 all cores, -2 all but one."""
    if n_jobs is None:
        return 1
    # `int` is listed first because checking an abstract base class is much slower.
    if not isinstance(n_jobs, (int, Integral)) or n_jobs == 0:
        raise ValueError(f"n_jobs must be a number of threads, or -1 for all, not {n_jobs!r}.")
    return int(n_jobs) if n_jobs > 0 else max(1, (os.process_cpu_count() or 1) + 1 + int(n_jobs))


def map_in_order[T, R](
    function: Callable[[T], R], items: Sequence[T], threads: int
) -> Generator[R]:
    """Yield `function(item)` in order, buffering 3 items per thread to bound memory use."""
    if threads == 1 or len(items) == 1:
        yield from map(function, items)
    else:
        with ThreadPoolExecutor(threads) as pool:
            yield from pool.map(function, items, buffersize=3 * threads)


def map_bands[R](
    function: Callable[[range], R],
    rows: range,
    width: int,
    threads: int,
    max_rows: int | None = None,
) -> list[R]:
    """Split `rows` into bands of at most `max_rows`, and return `function(band)` for each.

    The band count is a multiple of the thread count, which `MIN_PIXELS_PER_THREAD` limits.
    """
    threads = max(1, min(threads, len(rows) * width // MIN_PIXELS_PER_THREAD, len(rows)))
    count = min(threads * -(-len(rows) // (threads * (max_rows or len(rows)))), len(rows))
    bands = [rows[len(rows) * i // count : len(rows) * (i + 1) // count] for i in range(count)]
    return map_on_shared_pool(function, bands, threads)


def map_on_shared_pool[T, R](
    function: Callable[[T], R], items: Sequence[T], threads: int
) -> list[R]:
    """Map `function` over `items` on persistent threads, for work too short to start new ones."""
    pending = enumerate(items)
    results: dict[int, R] = {}

    def process_pending() -> None:
        for index, item in pending:
            results[index] = function(item)

    # The calling thread also works, so it never waits for a pool that is busy with another image.
    futures = [_get_shared_pool().submit(process_pending) for _ in range(threads - 1)]
    try:
        process_pending()
    finally:
        deque(pending, maxlen=0)  # Exhaust the iterator, so that the workers stop after an error.
        for future in futures:
            if not future.cancel():
                future.result()
    return [results[index] for index in range(len(items))]


@cache
def _get_shared_pool() -> ThreadPoolExecutor:
    """Reuse one pool, since starting a thread takes as long as one band of a video frame."""
    return ThreadPoolExecutor(os.cpu_count(), "vgcn")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_shared_pool.cache_clear)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Use one BLAS thread: idle ones busy-wait after a matrix product, and slow down PyTorch."""
    with _get_threadpool_controller().limit(limits=1, user_api="blas"):
        yield


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
