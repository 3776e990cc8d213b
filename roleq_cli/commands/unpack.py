"""`roleq unpack`."""

from typing import Annotated

from typer import Argument, Option

from roleq_cli.commands.options import Force, Json, Output, Threads
from roleq_cli.commands.outcome import reporting
from roleq_cli.commands.terminal import counted, show, size
from roleq_cli.ternary.float_types import FloatType
lazy from roleq_cli.checkpoint import unpacking


def unpack(
    packed: Annotated[str, Argument(metavar="PACKED", help="A packed file or model.")],
    output: Output = None,
    dtype: Annotated[
        FloatType | None, Option(case_sensitive=False, help="The matrices' type.", show_default="the source's")
    ] = None,
    force: Force = False,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Give back dense tensors that any program loads."""
    with reporting(as_json) as outcome:
        report = unpacking.unpack(packed, output, dtype=dtype, force=force, threads=threads, progress=outcome.progress)
        outcome.document |= vars(report) | {"output": str(report.output)}
        if outcome.wants_text():
            show(f"Wrote {report.output}: {counted(report.tensors, 'tensor', 'tensors')}, {size(report.file_bytes)}")
