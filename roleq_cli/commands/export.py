"""`roleq export`."""

from typing import Annotated

from typer import Argument, Option

from roleq_cli.commands.options import Force, Json, Output, Threads
from roleq_cli.commands.outcome import reporting
from roleq_cli.commands.terminal import figure, show, size
from roleq_cli.gguf_export.ternary_types import TernaryType
lazy from roleq_cli.commands.account_views import account_json
lazy from roleq_cli.gguf_export import exporting


def export(
    model: Annotated[str, Argument(metavar="MODEL", help="A model from `roleq convert --target gguf`.")],
    output: Output = None,
    kind: Annotated[
        TernaryType, Option("--type", case_sensitive=False, help="tq2_0 is faster, and tq1_0 smaller.")
    ] = TernaryType.TQ2_0,
    force: Force = False,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Write a GGUF file that stock llama.cpp runs."""
    with reporting(as_json) as outcome:
        report = exporting.export(model, output, type=kind, force=force, threads=threads, progress=outcome.progress)
        account = report.account
        if not outcome.wants_text():
            outcome.document |= {"source": report.source, "output": str(report.output), "type": report.type}
            outcome.document |= {"padding_bytes": report.padding_bytes} | account_json(account)
            return
        show(f"Wrote {report.output}")
        show(f"  size     {size(account.file_bytes)} ({account.file_bytes:,} bytes)")
        show(f"  bits     {figure(account.block_bits_per_weight, 3)} per block weight, in {report.type.name}")
        show(f"  padding  {report.padding_bytes:,} bytes, to make widths multiples of 256")
