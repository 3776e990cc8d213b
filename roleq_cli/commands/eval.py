"""`roleq eval`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from roleq_cli.commands.options import Device, Json, Threads
from roleq_cli.commands.outcome import json_number, reporting
from roleq_cli.commands.terminal import figure, show, show_table, size
from roleq_cli.errors import RoleqError
lazy from roleq_cli.evaluation.evaluating import Evaluation, evaluate_each


def _json(result: Evaluation) -> dict[str, Any]:
    fields = {key: value for key, value in asdict(result).items() if key != "listed"}
    return {key: json_number(value) if isinstance(value, float) else value for key, value in fields.items()}


def _show(results: list[Evaluation]) -> None:
    columns = {
        "Model": [result.model for result in results],
        "Bits": [figure(result.bits_per_weight, 2) for result in results],
        "Size": [size(result.file_bytes) for result in results],
    }
    if scored := [result for result in results if result.perplexity is not None]:
        columns["Perplexity"] = [f"{result.perplexity:,.2f}" for result in results]
    if any(result.kl_divergence is not None for result in results):
        columns["KL"] = [figure(result.kl_divergence, 3) for result in results]
        columns["Same top"] = [f"{result.top_token_agreement:.1%}" for result in results]
    show_table(list(columns), zip(*columns.values(), strict=True))
    for windows, context in dict.fromkeys((result.windows, result.context) for result in scored):
        show(f"Scored on {windows:,} × {context:,} tokens.")
    if results[0].tasks:
        rows = [[name, *(str(result.tasks.get(name, "-")) for result in results)] for name in results[0].tasks]
        show()
        show_table(["Task", *(Path(result.model).name for result in results)], rows)


def eval(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="Packed or ordinary models.")],
    text: Annotated[Path | None, Option(metavar="FILE", help="Text in UTF-8 to measure perplexity on.")] = None,
    windows: Annotated[
        int | None, Option(min=1, metavar="N", help="Score the first N only.", show_default="all")
    ] = None,
    context: Annotated[int | None, Option(min=2, metavar="N", help="Tokens in a window.", show_default="2048")] = None,
    tasks: Annotated[
        str | None,
        Option(metavar="NAMES", help="lm-evaluation-harness tasks, folders of them, or `standard`; with commas."),
    ] = None,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="Questions of each task.", show_default="all")] = None,
    against: Annotated[str | None, Option(metavar="ORIGINAL", help="Also measure the divergence from it.")] = None,
    device: Device = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Score models side by side: perplexity, divergence from the original, tasks."""
    with reporting(as_json, models=[]) as outcome:
        results = []
        for result in evaluate_each(
            models,
            text=text,
            windows=windows,
            context=context,
            tasks=tasks,
            limit=limit,
            against=against,
            device=device,
            threads=threads,
            progress=outcome.progress,
        ):
            if isinstance(result, RoleqError):
                outcome.fail(result)
            else:
                results.append(result)
        outcome.document["models"] = [_json(result) for result in results if result.listed]
        outcome.document["original"] = next((_json(result) for result in results if not result.listed), None)
        if results and outcome.wants_text():
            _show(results)
