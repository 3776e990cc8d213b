"""How many threads the runtime's kernels use."""

import numba

from roleq_cli.ternary.workers import thread_count


def use_threads(threads: int | None) -> int:
    """Set this thread's kernels to so many, or to as many as numba's pool has."""
    count = min(thread_count(threads), numba.config.NUMBA_NUM_THREADS)
    if numba.get_num_threads() != count:
        numba.set_num_threads(count)
    return count
