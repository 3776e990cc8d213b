"""Where an output goes, and whether it may."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from roleq_cli.checkpoint import hub
from roleq_cli.checkpoint.manifest import foreign_file
from roleq_cli.checkpoint.sources import Checkpoint, Source
from roleq_cli.errors import RoleqError
from roleq_cli.progress import Note, Progress


def _is_read_only(path: Path) -> bool:
    return not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222)


def _default_output(source: Checkpoint, suffix: str) -> Path:
    """NAME.SUFFIX.safetensors beside a file; in the current folder for anything else."""
    cached = hub.cached_name(source.path)
    if source.is_folder:
        name = cached or Path(os.path.abspath(source.path)).name  # noqa: PTH100  # a link keeps its own name
        return Path(f"{name.removesuffix('.roleq')}.{suffix}")
    name = f"{source.path.name.removesuffix('.safetensors').removesuffix('.roleq')}.{suffix}.safetensors"
    elsewhere = cached or _is_read_only(source.path) or _is_read_only(source.path.parent)
    return Path(name) if elsewhere else source.path.with_name(name)


def output_path(
    source: Checkpoint, output: Source | None, suffix: str, one_of_several: bool = False, writes_file: bool = False
) -> Path:
    """`output` is a folder to write into for one of several sources, or for a file if it ends with a slash."""
    default = _default_output(source, suffix)
    if output is None:
        return default
    into = one_of_several or ((writes_file or not source.is_folder) and os.fspath(output).endswith(("/", os.sep)))
    return Path(output) / default.name if into else Path(output)


def note_if_taken(output: Path, force: bool, progress: Progress) -> None:
    """For a dry run."""
    if output.exists() and not force:
        progress(Note(f"{output}: already exists, so a real run needs --force or another -o."))


def check_output(output: Path, inputs: Iterable[Path], *, folder: bool, force: bool) -> None:
    """Refuse to replace an input or anything else of the user's, and an earlier output without `force`."""
    if not output.exists():
        return
    for path in inputs:
        if output.samefile(path) or any(output.samefile(parent) for parent in path.resolve().parents):
            raise RoleqError(f"{output}: is an input or holds one, and inputs are never replaced.")
    if not (output.is_dir() if folder else output.is_file()):
        advice = "end it with a slash to write into it" if output.is_dir() else "choose another output"
        raise RoleqError(f"{output}: exists and is not a {'folder' if folder else 'file'}; {advice}.")
    if not force:
        raise RoleqError(f"{output}: already exists; use --force to replace it.")
    if folder and (foreign := foreign_file(output)):
        raise RoleqError(f"{output}: holds {foreign!r}, which roleq did not write, so it is not replaced.")


def check_room(output: Path, needed: int) -> None:
    nearest = next(parent for parent in output.resolve().parents if parent.exists())
    if (free := shutil.disk_usage(nearest).free) < needed:
        raise RoleqError(f"{output}: needs {needed / 1e6:,.1f} MB of disk, and {free / 1e6:,.1f} MB are free.")


def check_room_for_job(source: Checkpoint, output: Path, needed: int) -> None:
    """For the output, and for the weights that are yet to be downloaded."""
    check_room(output, needed)
    check_room(source.path / "weights", source.missing_bytes)
