"""`roleq verify`."""

from typing import Annotated, Any

from typer import Argument, Option

from roleq_cli.commands.options import Json, Seed, Threads
from roleq_cli.commands.outcome import ExitCode, json_number, reporting
from roleq_cli.commands.terminal import counted, figure, show, show_table
from roleq_cli.ternary.loss import Loss
lazy from roleq_cli.checkpoint import verifying
lazy from roleq_cli.checkpoint.verifying import MatrixCheck, Verification
lazy from roleq_cli.commands.account_views import grouped


def _json(report: Verification) -> dict[str, Any]:
    matrices = [
        {
            "name": check.matrix.name,
            "member": check.matrix.member,
            "fit": check.matrix.fit,
            "error": json_number(check.loss.error) if check.loss else None,
            "threshold_error": check.rule_loss.error if check.rule_loss else None,
            "units": check.matrix.layout.units,
            "proved_units": check.proved_units,
        }
        for check in report.matrices
    ]
    return {"path": report.path, "ok": report.ok, "faults": report.faults, "matrices": matrices}


def _row(kind: str, checks: list[MatrixCheck]) -> tuple[object, ...]:
    losses = [check.loss for check in checks if check.loss]
    rule = sum((check.rule_loss for check in checks if check.rule_loss), Loss())
    errors = (max(loss.error for loss in losses), sum(losses, Loss()).error, rule.error)
    return (kind, len(checks), *map(figure, errors), sum(check.proved_units for check in checks))


def _show(report: Verification, every: bool) -> None:
    compared = [check for check in report.matrices if check.loss]
    if compared:
        rows = [_row(*group) for group in grouped(compared, lambda check: check.matrix.title, every)]
        show_table(("Matrices", "Count", "Worst", "Error", "0.7 rule", "Proved"), [*rows, (), _row("All", compared)])
        show()
    if not report.ok:
        show(f"{report.path}: {counted(len(report.faults), 'fault', 'faults')}")
        return
    show(f"{report.path}: sound, with {counted(len(report.matrices), 'matrix', 'matrices')}")
    if compared:
        proved, units = sum(c.proved_units for c in compared), sum(c.matrix.layout.units for c in compared)
        show("Any copied tensors are identical.")
        if proved:
            show(f"Proved optimal: {proved:,} of {units:,} units.")


def verify(
    packed: Annotated[list[str], Argument(metavar="PACKED...", help="Packed files or models.")],
    against: Annotated[str | None, Option(metavar="SOURCE", help="Also compare with the original.")] = None,
    max_error: Annotated[float | None, Option(metavar="X", help="Fail if any matrix's error is larger.")] = None,
    every: Annotated[bool, Option("--all", help="Prove every unit, and list every matrix.")] = False,
    seed: Seed = 42,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Check that packed files are sound and, against their source, optimal."""
    with reporting(as_json, files=[]) as outcome:
        for path in packed:
            with outcome.attempt():
                report = verifying.verify(
                    path,
                    against=against,
                    max_error=max_error,
                    all_units=every,
                    seed=seed,
                    threads=threads,
                    progress=outcome.progress,
                )
                for fault in report.faults:
                    outcome.fail(fault, ExitCode.FAULT)
                if outcome.wants_text():
                    _show(report, every)
                else:
                    outcome.document["files"].append(_json(report))
