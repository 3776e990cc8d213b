"""The model card: what was converted and how, above the source's own card."""

import re
from dataclasses import fields
from pathlib import Path

from roleq_cli import __version__
from roleq_cli.checkpoint import hub
from roleq_cli.checkpoint.accounts import Account
from roleq_cli.conversion.job import Job


def _code(text: object) -> str:
    """A name as inline code that cannot end itself, or the table's cell."""
    return "`" + re.sub(r"[`|\x00-\x1f\x7f\ud800-\udfff]", "?", str(text)) + "`"


def write_card(
    folder: Path, job: Job, title: str, calibration: Path | None, account: Account, divergence: float
) -> None:
    """Of a local source or text, only the name is recorded: cards get published, and paths are private."""
    source, recipe = job.original.source, job.recipe
    is_local = Path(source.label).exists()
    name = (hub.cached_name(source.path) or source.path.resolve().name) if is_local else source.label
    settings = {field.name: getattr(recipe, field.name) for field in fields(recipe)}
    settings["skipped"] = "+".join(sorted(recipe.skipped)) or "none"
    rows = {
        "Source": _code(name),
        "Recipe": f"{title}, seed {job.seed}",
        "Settings": ", ".join(f"{key} {value}" for key, value in settings.items()),
        "Calibration text": _code(calibration.name) if calibration else "written by the source model",
        "Stored bits per block weight": f"{account.block_bits_per_weight:.4f}",
        "Size": f"{account.file_bytes:,} bytes",
        "Held-out KL divergence": f"{divergence:.4f} nats a token",
    }
    ours = (
        f"# Ternary conversion\n\nMade with roleq {__version__}. Run it with `roleq generate`, or in transformers "
        "after `import roleq_cli.hf`. `roleq unpack` turns it into an ordinary model.\n\n"
        + "| | |\n|---|---|\n"
        + "".join(f"| {key} | {value} |\n" for key, value in rows.items())
    ).encode()
    card = folder / "README.md"
    theirs = card.read_bytes() if card.exists() else b""
    front = re.match(rb"(\xef\xbb\xbf)?(---\r?\n.*?\n---\r?\n)?", theirs, re.DOTALL)
    assert front is not None
    rest = theirs[front.end() :]
    card.write_bytes(front[0] + ours + (b"\nWhat follows is the source model's card.\n\n" + rest if rest else b""))
