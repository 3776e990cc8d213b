"""`roleq convert`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from roleq_cli.commands.options import Axis, Device, Force, Json, Output, Seed, Threads
from roleq_cli.commands.outcome import reporting
from roleq_cli.commands.terminal import figure, show, size
from roleq_cli.conversion.recipes import DEFAULT_BITS, Effort, RecipeName, Stage, Target
from roleq_cli.ternary.roles import AxisRule
lazy from roleq_cli.commands.account_views import account_json
lazy from roleq_cli.conversion import converting
lazy from roleq_cli.conversion.converting import Conversion


def _show(report: Conversion) -> None:
    costs, account = report.costs, report.account
    if account is None:
        show(f"Would write {report.output}")
        show(f"  size     about {size(costs.file_bytes)}, from {size(report.source_bytes)}")
        show(f"  bits     at most {costs.block_bits:.3f} per block weight")
        show(f"  needs    about {size(costs.memory_bytes)} of memory and {size(costs.disk_bytes)} of disk")
        show(f"  time     about {max(costs.seconds / 60, 1):.0f} min")
        return
    show(f"Wrote {report.output}")
    show(f"  size     {size(account.file_bytes)} ({account.file_bytes:,} bytes), from {size(report.source_bytes)}")
    whole = figure(account.file_bits_per_weight, 3)
    show(f"  bits     {figure(account.block_bits_per_weight, 3)} per block weight, {whole} in the whole file")
    show(f"  KL       {figure(report.held_out_kl, 3)} nats a token from the original, on held-out text")


def convert(
    model: Annotated[str, Argument(metavar="MODEL", help="A model folder or id.")],
    output: Output = None,
    bits: Annotated[
        float | None, Option(metavar="B", help="Stored bits per block weight.", show_default=str(DEFAULT_BITS))
    ] = None,
    total: Annotated[str | None, Option("--size", metavar="BYTES", help="The whole output, such as 500MB.")] = None,
    effort: Annotated[Effort, Option(case_sensitive=False, help="How much work to do.")] = Effort.STANDARD,
    calibration: Annotated[
        Path | None, Option(metavar="FILE", help=".txt, .jsonl or .parquet.", show_default="the model writes its own")
    ] = None,
    recipe: Annotated[RecipeName, Option(case_sensitive=False, help="Ours, or the published one.")] = RecipeName.BEST,
    axis: Axis = AxisRule.ROLE,
    skip: Annotated[
        list[Stage] | None, Option(case_sensitive=False, metavar="STAGE", help=f"Leave out {', '.join(Stage)}.")
    ] = None,
    target: Annotated[
        Target | None,
        Option(
            case_sensitive=False,
            help="gguf keeps to what llama.cpp runs.",
            show_default="gguf for -o NAME.gguf, else roleq",
        ),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="State the memory, disk and time, and stop.")] = False,
    force: Force = False,
    device: Device = None,
    threads: Threads = None,
    seed: Seed = 42,
    as_json: Json = False,
) -> None:
    """Turn a language model into a ternary one that still works."""
    with reporting(as_json) as outcome:
        report = converting.convert(
            model,
            output,
            bits=bits,
            size=total,
            effort=effort,
            calibration=calibration,
            recipe=recipe,
            axis=axis,
            skip=skip or (),
            target=target,
            dry_run=dry_run,
            force=force,
            device=device,
            threads=threads,
            seed=seed,
            progress=outcome.progress,
        )
        if report is None:  # the first worker reports for all
            outcome.as_json = False
            return
        if outcome.wants_text():
            return _show(report)
        outcome.document |= {"source": report.source, "source_bytes": report.source_bytes, "output": str(report.output)}
        outcome.document |= {"estimate": vars(report.costs), "held_out_kl": report.held_out_kl}
        outcome.document |= account_json(report.account) if report.account else {}
