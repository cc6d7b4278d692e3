"""Batching, and parallel maps on threads."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import batched, chain

from threadpoolctl import threadpool_limits

MAX_BATCH_BYTES = 2**27
# Batches of about this many pixels fit in the CPU cache.
BATCH_PIXELS = 256 * 32 * 32
# Each thread may hold a full-size decoded photo, so the count bounds the memory.
THREAD_COUNT = min(os.cpu_count() or 1, 8)

_blas_lock = threading.RLock()
_blas_limits: list[threadpool_limits] = []


def get_batch_size(image_size: int) -> int:
    """Return the inference batch size on a CPU, for square images of side `image_size`."""
    return max(1, BATCH_PIXELS // image_size**2)


@contextmanager
def create_thread_pool() -> Iterator[Executor]:
    """Yield a pool of THREAD_COUNT workers. Meanwhile BLAS has no threads, which would spin."""
    # The limit is global, so the last of any concurrent pools restores what the first has found.
    with _blas_lock:
        _blas_limits.append(threadpool_limits(1, "blas"))
    try:
        with ThreadPoolExecutor(THREAD_COUNT) as pool:
            yield pool
    finally:
        with _blas_lock:
            _blas_limits.pop().restore_original_limits()


def split_into_batches[Item](
    items: Iterable[Item], count: int, get_size: Callable[[Item], int], limit: int = MAX_BATCH_BYTES
) -> Iterator[list[Item]]:
    """Yield lists of `count` items, or of fewer once their total `get_size` reaches `limit`."""
    batch: list[Item] = []
    total_size = 0
    for item in items:
        batch.append(item)
        total_size += get_size(item)
        if len(batch) == count or total_size >= limit:
            yield batch
            batch, total_size = [], 0
    if batch:
        yield batch


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: list[Item]
) -> list[Result]:
    """Apply `function` to `items` in parallel. Pillow releases the GIL, so threads suffice."""
    shards = batched(items, len(items) // (4 * THREAD_COUNT) + 1)
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        return list(chain.from_iterable(pool.map(lambda shard: [*map(function, shard)], shards)))


def map_with_prefetch[Item, Result](
    pool: Executor, function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Like `pool.map`, but consume only enough of `items` to keep the pool busy."""
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * THREAD_COUNT:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
