"""`roleq account`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from roleq_cli.commands.options import Json
from roleq_cli.commands.outcome import reporting
from roleq_cli.commands.terminal import show
lazy from roleq_cli.checkpoint import accounting
lazy from roleq_cli.checkpoint.accounts import total_account
lazy from roleq_cli.commands import account_views as views


def account(
    paths: Annotated[
        list[str] | None,
        Argument(metavar="[PATH]...", help="Files, folders or model ids.", show_default="all that is packed here"),
    ] = None,
    every: Annotated[bool, Option("--all", help="List every tensor instead of grouping them by kind.")] = False,
    as_json: Json = False,
) -> None:
    """Show where every byte of a checkpoint goes."""
    with reporting(as_json, files=[], total=None) as outcome:
        sources: list[str | Path] = []
        for path in paths or ["."]:
            with outcome.attempt():
                is_collection = not paths or (Path(path).is_dir() and not accounting.is_model_folder(Path(path)))
                sources += accounting.find_packed(Path(path)) if is_collection else [path]
        accounts = []
        for source in sources:
            with outcome.attempt():
                accounts.append(accounting.account(source))
        if not accounts:
            return
        total = total_account(accounts)
        if not outcome.wants_text():
            outcome.document["files"] = [{"path": one.path} | views.account_json(one) for one in accounts]
            outcome.document["total"] = views.total_json(total)
            return
        for one in accounts:
            show(one.path if one.packed else f"{one.path} (not packed)")
            show()
            views.show_tensors(one, every)
            views.show_total(one)
            if len(accounts) > 1:
                show()
        if len(accounts) > 1:
            show(f"All {len(accounts)} together")
            show()
            views.show_total(total)
