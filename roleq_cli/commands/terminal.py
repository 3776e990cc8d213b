"""Writing to the terminal. Users' text stays text: never markup, never a control sequence."""

import os
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

lazy from rich import box
lazy from rich.console import Console
lazy from rich.table import Table
lazy from rich.text import Text

_UNWRAPPED = 100_000  # off a terminal, no name is folded


def plain(text: object) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def write(stream: TextIO, text: str) -> bool:
    """False if the reader has just gone away, which is no failure and does not change the exit code."""
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if not isinstance(error, BrokenPipeError):
            raise
        return False
    return True


def show(line: object = "") -> None:
    write(sys.stdout, f"{plain(line)}\n")


def tell(kind: str, line: object) -> None:
    write(sys.stderr, f"{kind}: {plain(line)}\n")


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
    """The first `text_columns` are set left, and the rest, numbers, right. An empty row draws a line."""
    table = Table(box=box.HORIZONTALS, show_edge=False, padding=0)
    for index, heading in enumerate(headings):
        justify = "left" if index < text_columns else "right"
        table.add_column(Text(plain(heading)), justify=justify, overflow="fold", no_wrap=index > 0)  # type: ignore[arg-type]
    for row in rows:
        if row:
            table.add_row(*(Text(f"{cell:,}" if isinstance(cell, int) else plain(cell)) for cell in row))
        else:
            table.add_section()
    on_terminal = sys.stdout.isatty()
    console = Console(force_terminal=on_terminal, width=None if on_terminal else _UNWRAPPED)
    with console.capture() as captured:
        console.print(table)
    write(sys.stdout, "".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))


def size(count: float) -> str:
    """Bytes in powers of 1,000."""
    for unit, amount in (("GB", 1e9), ("MB", 1e6)):
        if count >= amount:
            return f"{count / amount:,.{2 if unit == 'GB' else 1}f} {unit}"
    return f"{count / 1e3:.1f} kB"


def figure(value: float | None, digits: int = 5) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"
