"""How every command ends: its messages, its one JSON document and its exit code."""

import json
import math
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import typer

from roleq_cli.commands.progress_display import ProgressDisplay
from roleq_cli.commands.terminal import tell, write
from roleq_cli.errors import RoleqError
from roleq_cli.progress import Note, Step


class ExitCode(IntEnum):
    DONE = 0
    FAULT = 1
    FAILED = 2
    INTERRUPTED = 130


def json_number(value: float | None) -> float | None:
    """JSON has no infinity."""
    return value if value is not None and math.isfinite(value) else None


class Outcome:
    """Gathers a command's results and failures."""

    def __init__(self, as_json: bool, **document: Any) -> None:
        self.as_json = as_json
        self.document: dict[str, Any] = {**document, "notes": [], "errors": []}
        self.code = ExitCode.DONE
        self.interrupted = False
        self._display = ProgressDisplay()

    def progress(self, event: Step | Note) -> None:
        if self.interrupted:  # the compiler swallows an interrupt that arrives while it runs
            raise KeyboardInterrupt
        if isinstance(event, Step):
            self._display.update(event)
        elif event.text not in self.document["notes"]:
            self.document["notes"].append(event.text)
            tell("note", event.text)

    def wants_text(self) -> bool:
        """Whether results go out as text. Clears the progress bar, so that they can."""
        self._display.close()
        return not self.as_json

    def fail(self, message: object, code: ExitCode = ExitCode.FAILED) -> None:
        self._display.close()
        self.code = max(self.code, code)
        self.document["errors"].append(str(message))
        tell("fault" if code is ExitCode.FAULT else "error", message)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Report the block's failure and go on."""
        try:
            yield
        except RoleqError as error:
            self.fail(error)
        except OSError as error:
            self.fail(f"{error.filename}: {error.strerror}." if error.filename else error)
        except MemoryError:
            self.fail("there is not enough memory.")

    def finish(self) -> ExitCode:
        self._display.close()
        if self.as_json:
            with self.attempt():
                write(sys.stdout, json.dumps({"ok": not self.code, **self.document}) + "\n")
        return self.code


@contextmanager
def reporting(as_json: bool, **document: Any) -> Iterator[Outcome]:
    """Run a command's body, then exit. `document` gives the keys that its JSON has even on failure."""
    outcome = Outcome(as_json, **document)

    def interrupt(*_: object) -> None:
        outcome.interrupted = True
        raise KeyboardInterrupt

    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, interrupt) for number in signals}
    try:
        with outcome.attempt():
            yield outcome
    except BaseException as error:
        if not (outcome.interrupted or isinstance(error, KeyboardInterrupt)):
            raise
        outcome.fail("interrupted.", ExitCode.INTERRUPTED)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    raise typer.Exit(outcome.finish())
