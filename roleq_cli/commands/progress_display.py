"""Progress on standard error: a bar on a terminal, an occasional line elsewhere."""

import sys
import time

lazy from rich.console import Console
lazy from rich.markup import escape
lazy from rich.progress import Progress

from roleq_cli.commands.terminal import plain, tell
from roleq_cli.progress import Step

_SECONDS_BETWEEN_LINES = 15


class ProgressDisplay:
    def __init__(self) -> None:
        self._on_terminal = sys.stderr.isatty()
        self._bar: Progress | None = None
        self._stage = ""
        self._last_line = time.monotonic()

    def update(self, step: Step) -> None:
        if self._on_terminal:
            self._update_bar(step)
        if step.detail:
            self._last_line = time.monotonic()
            tell("progress", step.detail)
        elif not self._on_terminal and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES and step.total:
            self._last_line = time.monotonic()
            tell("progress", f"{step.stage}, {step.done / step.total:.0%}")

    def _update_bar(self, step: Step) -> None:
        if step.stage != self._stage or step.done == 0:
            self.close()
        if self._bar is None:
            self._bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._task = self._bar.add_task(escape(plain(step.stage)), total=step.total, completed=step.done)
            self._stage = step.stage
            self._bar.start()
        self._bar.update(self._task, completed=step.done)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None
