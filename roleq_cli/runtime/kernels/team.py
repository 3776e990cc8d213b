"""Threads that go through the same phases of work inside one compiled call.

Every worker runs `while take(team, worker, count)` for each phase. Items go to whoever asks
first, and no one leaves a phase until all its items are done. No worker is waited for unless it holds an
item, so the result is the same if some start late or never run at the same time.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from roleq_cli.ternary.kernels.addresses import element_pointer
from roleq_cli.ternary.kernels.compiling import bare_kernel, kernel

_LINE = 16  # counters that different threads write lie this far apart
_CLAIMED, _DONE, _OWN = 0, _LINE, 2 * _LINE
_PHASE_START, _BUSY, _ITEM = range(3)  # in a worker's own line


@intrinsic
def _read(typing_context: Any, counters: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(
            element_pointer(context, builder, counters, arguments[0], [arguments[1]]), "acquire", 8
        )

    return types.int64(counters, types.intp), generate


@intrinsic
def _step_from(typing_context: Any, counters: Any, index: Any, seen: Any) -> Any:
    """Add one to a counter if it is still `seen`, and say whether it was."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, old = element_pointer(context, builder, counters, arguments[0], [arguments[1]]), arguments[2]
        return builder.extract_value(
            builder.cmpxchg(pointer, old, builder.add(old, old.type(1)), "acq_rel", "acquire"), 1
        )

    return types.boolean(counters, types.intp, types.int64), generate


@kernel
def new_team(workers: int) -> np.ndarray:
    return np.zeros(_OWN + _LINE * workers, np.int64)


@bare_kernel
def take(team: np.ndarray, worker: int, count: int) -> bool:
    """Finish this worker's item and claim another of `count`. False once all are done."""
    own = team[_OWN + _LINE * worker :]
    end = own[_PHASE_START] + count
    while True:
        ticket = _read(team, _CLAIMED)
        if own[_BUSY]:
            own[_BUSY] = not _step_from(team, _DONE, _read(team, _DONE))
        elif ticket < end:
            if _step_from(team, _CLAIMED, ticket):
                own[_BUSY], own[_ITEM] = True, ticket - own[_PHASE_START]
                return True
        elif _read(team, _DONE) >= end:
            own[_PHASE_START] = end
            return False


@bare_kernel
def taken(team: np.ndarray, worker: int) -> int:
    return team[_OWN + _LINE * worker + _ITEM]
