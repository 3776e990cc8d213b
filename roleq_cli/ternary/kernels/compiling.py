"""How kernels are compiled and cached."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numba
from numba.core import event

from roleq_cli.progress import Note, Progress


def _compiler(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    options = {"nogil": True, "error_model": "numpy"} | options

    def compile_lazily(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # neither the package's folder nor the user's cache can be written
            return numba.njit(**options)(function)

    return compile_lazily


kernel = _compiler(fastmath=False)
# Sums run in vector lanes only if their order is free.
summing_kernel = _compiler(fastmath={"reassoc", "nsz", "contract"})
# Allocates nothing and counts no references, which threads that share arrays would fight over.
bare_kernel = _compiler(fastmath={"reassoc", "nsz", "contract", "nnan"}, _nrt=False)
# Keeps the interpreter's lock, since some of numba's thread pools must not be entered twice.
parallel_kernel = _compiler(parallel=True, nogil=False)


class _Announcer(event.Listener):
    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.announced = False

    def on_start(self, started: event.Event) -> None:
        if not self.announced:
            self.announced = True
            self.progress(Note("compiling this job's kernels, for up to a minute; later runs reuse them."))

    def on_end(self, ended: event.Event) -> None:
        """Nothing more is said."""


def announcing_compilation(progress: Progress) -> AbstractContextManager[object]:
    """While open, sends one note if a kernel is not in the cache."""
    return event.install_listener("numba:compile", _Announcer(progress))
