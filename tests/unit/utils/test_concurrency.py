from contextlib import ExitStack

import numpy  # noqa: F401, ICN001 (it loads BLAS)
from threadpoolctl import ThreadpoolController, threadpool_limits

from hffsl.utils.concurrency import create_thread_pool


def get_blas_thread_counts():
    return {info["num_threads"] for info in ThreadpoolController().select(user_api="blas").info()}


def test_overlapping_pools_restore_blas_threads_after_last_one():
    with threadpool_limits(2, "blas"), ExitStack() as second:
        with create_thread_pool():
            second.enter_context(create_thread_pool())
        assert get_blas_thread_counts() == {1}
        second.close()
        assert get_blas_thread_counts() == {2}
