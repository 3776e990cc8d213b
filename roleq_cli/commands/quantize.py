"""`roleq quantize`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from roleq_cli.commands.options import Axis, Force, Json, Output, Threads
from roleq_cli.commands.outcome import reporting
from roleq_cli.commands.terminal import counted, figure, show, size, write
from roleq_cli.errors import MissingRolesError, RoleqError
from roleq_cli.ternary.bits import MAX_PLANES
from roleq_cli.ternary.float_types import FloatType
from roleq_cli.ternary.roles import AxisRule
lazy from roleq_cli.checkpoint.quantizing import Quantization, quantize_each
lazy from roleq_cli.commands.account_views import account_json, show_tensors


def _json(report: Quantization) -> dict[str, Any]:
    account = account_json(report.account)
    for index, matrix in enumerate(account["matrices"]):
        matrix["error"] = report.losses[index].error if report.losses else None
    source = {"source": report.source, "source_bytes": report.source_bytes}
    return source | {"output": str(report.output), "error": report.error} | account


def _show(report: Quantization) -> None:
    account = report.account
    if report.losses is None:
        show_tensors(account, every=False)
    verb = "Would write" if report.losses is None else "Wrote"
    show(f"{verb} {report.output}")
    show(f"  size     {size(account.file_bytes)} ({account.file_bytes:,} bytes), from {size(report.source_bytes)}")
    if account.matrices:
        matrices = counted(len(account.matrices), "matrix", "matrices")
        whole = figure(account.file_bits_per_weight, 3)
        show(f"  bits     {figure(account.bits_per_weight, 3)} per weight in {matrices}, {whole} in the whole file")
    if report.losses:
        show(f"  error    {report.error:.4g}, and {max(loss.error for loss in report.losses):.4g} in the worst matrix")


def quantize(
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help="Safetensors files, model folders or model ids.")],
    output: Output = None,
    role: Annotated[
        list[str] | None,
        Option(metavar="[GLOB=]ROLE", help="reader, writer or keep: for a pattern, or for all that have no role."),
    ] = None,
    roles: Annotated[Path | None, Option(metavar="FILE", help="A TOML file of patterns and roles.")] = None,
    axis: Axis = AxisRule.ROLE,
    planes: Annotated[int, Option(min=1, max=MAX_PLANES, metavar="N", help="Planes, of 1.6 bits each.")] = 1,
    scale_dtype: Annotated[
        FloatType | None, Option(case_sensitive=False, help="The scales' type.", show_default="the source's")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the roles and the exact size; write nothing.")] = False,
    force: Force = False,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Give every unit its exact ternary fit, without data, and pack it."""
    with reporting(as_json, files=[]) as outcome:
        starter = ""
        for result in quantize_each(
            sources,
            output,
            role=role,
            roles=roles,
            axis=axis,
            planes=planes,
            scale_dtype=scale_dtype,
            dry_run=dry_run,
            force=force,
            threads=threads,
            progress=outcome.progress,
        ):
            if isinstance(result, RoleqError):
                outcome.fail(result)
                if isinstance(result, MissingRolesError):
                    starter = "".join(dict.fromkeys((starter + result.starter).splitlines(keepends=True)))
            elif outcome.wants_text():
                _show(result)
            else:
                outcome.document["files"].append(_json(result))
        if starter:
            outcome.document["starter_roles"] = starter
            if outcome.wants_text():
                write(sys.stdout, starter)
