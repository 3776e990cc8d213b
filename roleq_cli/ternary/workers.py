"""Threads for kernels and NumPy calls, which release the interpreter's lock."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

from roleq_cli.errors import RoleqError

_LEAST_SHARE = 1 << 16  # weights; waking a thread for fewer costs more than it saves
_SHARES_PER_THREAD = 8
_MOST_AHEAD = 16


def thread_count(threads: int | None) -> int:
    """`threads`, or by default the number of cores that this process may use."""
    if threads is None:
        return os.process_cpu_count() or 1
    if threads < 1:
        raise RoleqError(f"the number of threads must be at least 1, not {threads}.")
    return threads


def runs(count: int, step: int) -> list[slice]:
    """`range(count)` cut into slices of `step`."""
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


class Workers(ThreadPoolExecutor):
    """A pool of threads for one job."""

    def __init__(self, threads: int | None = None) -> None:
        self.threads = thread_count(threads)
        super().__init__(self.threads)

    def share(self, work: Callable[[int, int], None], count: int, weights_each: int) -> None:
        """Call `work(start, stop)` on runs that cover `range(count)`, here and on the other threads."""
        shares = min(self.threads * _SHARES_PER_THREAD, count * weights_each // _LEAST_SHARE)
        if shares < 2 or self.threads == 1:
            return work(0, count)
        waiting = iter(runs(count, 1 << (count // shares).bit_length()))

        def drain() -> None:
            for run in waiting:
                work(run.start, run.stop)

        others = [self.submit(drain) for _ in range(min(self.threads, shares) - 1)]
        try:
            drain()
        finally:
            wait(others)
        for other in others:
            other.result()

    def in_order[Item, Result](self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """`map`, working only a few results ahead of the reader so that memory stays bounded."""
        items = list(items)
        if len(items) < 2 or self.threads == 1:
            yield from map(work, items)
            return
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(self.submit(work, item))
            if len(pending) > min(2 * self.threads, _MOST_AHEAD):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
