"""How a running job tells its caller what it is doing."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    """`done` of a stage's `total` units of work are finished. A `detail` is worth a line of its own."""

    stage: str
    done: int
    total: int
    detail: str | None = None


@dataclass(frozen=True)
class Note:
    """Something that the user should read."""

    text: str


Progress = Callable[[Step | Note], None]


def silent(event: Step | Note) -> None:
    """The default callback, which shows nothing."""


def counter(progress: Progress, stage: str, total: int) -> Callable[[int], None]:
    """A function that adds its argument to a stage's finished work and reports the sum."""
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        progress(Step(stage, done, total))

    advance(0)
    return advance
