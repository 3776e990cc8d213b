"""The `roleq` program. Each command imports its work only when it runs, so that all start quickly."""

import gc
import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from roleq_cli import __version__
from roleq_cli.commands.account import account
from roleq_cli.commands.convert import convert
from roleq_cli.commands.eval import eval
from roleq_cli.commands.export import export
from roleq_cli.commands.generate import generate
from roleq_cli.commands.outcome import Outcome
from roleq_cli.commands.quantize import quantize
from roleq_cli.commands.terminal import show
from roleq_cli.commands.unpack import unpack
from roleq_cli.commands.verify import verify

app = typer.Typer(pretty_exceptions_enable=False, context_settings={"help_option_names": ["--help", "-h"]})
for command in (quantize, unpack, verify, account, convert, eval, generate, export):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        show(f"roleq {__version__}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Store model weights as ternary codes, five to a byte."""


def run(arguments: Sequence[str]) -> int:
    """Run one command line, and give its exit code."""
    try:
        return int(app(args=list(arguments) or ["--help"], prog_name="roleq", standalone_mode=False) or 0)
    except typer.TyperException as error:  # wrong usage, which also is one line and one JSON document
        outcome = Outcome("--json" in arguments)
        outcome.fail(" ".join(error.format_message().replace("Value error, ", "").split()))
        return outcome.finish()


def main() -> None:
    gc.set_threshold(200_000)  # imports make many objects and no garbage
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch's large tensors then cost far fewer page faults
    code = run(sys.argv[1:])
    if "triton" not in sys.modules:  # which would report each of its objects as a leak
        gc.freeze()  # there is no need to collect them on the way out either
    sys.exit(code)
