"""Outputs that are whole or absent: built in the locked folder OUT.work, synced, then renamed."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from roleq_cli.checkpoint.destinations import check_output
from roleq_cli.checkpoint.manifest import write_manifest
from roleq_cli.errors import RoleqError, os_errors

_LOCK, _NEW, _OLD, _DISCARDED, _STATE = "roleq.lock", "new", "old", "discarded", "state"


@dataclass(frozen=True)
class Staging:
    """`path` becomes the output. A long job's `state` outlives a failure, and is removed on success."""

    path: Path
    state: Path


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Put a file's data, or a folder's list of names, on the disk."""
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _withheld_rights(inputs: Sequence[Path]) -> int:
    """Whoever may not read an input gets no rights to what is made from it."""
    modes = [path.stat().st_mode for path in inputs]
    return sum(rights for rights in (0o070, 0o007) if any(not mode & rights & 0o044 for mode in modes))


def _work_folder(output: Path) -> Path:
    target = output.resolve()
    return target.parent / f"{target.name}.work"


def state_folder(output: Path) -> Path:
    """Where a long job saves its state."""
    return _work_folder(output) / _STATE


def work_bytes(output: Path) -> int:
    """How much a long job has saved so far."""
    return sum(path.stat().st_size for path in state_folder(output).rglob("*"))


@contextmanager
def _locked(work: Path, output: Path) -> Iterator[None]:
    if work.is_symlink() or (work.exists() and not (work / _LOCK).exists() and any(work.iterdir())):
        raise RoleqError(f"{work}: is needed as a work folder, but roleq did not make it.")
    work.mkdir(0o700, parents=True, exist_ok=True)
    lock = FileLock(work / _LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise RoleqError(f"{output}: another run of roleq is writing it.") from None
    try:
        yield
    finally:
        spent = all(path.name == _LOCK for path in work.iterdir())
        if spent and os.name != "nt":  # once released, it could be another run's
            (work / _LOCK).unlink()
        lock.release()
        with suppress(OSError):
            work.rmdir()


def _tidy(work: Path, target: Path) -> None:
    """Undo or finish a replacement that was cut short, and drop what was half built."""
    _remove(work / _DISCARDED)
    if (work / _OLD).exists():
        (work / _OLD).rename(work / _DISCARDED if target.exists() else target)
    _remove(work / _DISCARDED)
    _remove(work / _NEW)


@contextmanager
def staged(
    output: Path, inputs: Sequence[Path], *, folder: bool, force: bool, owns_state: bool = False
) -> Iterator[Staging]:
    """Give a place to build the output, and move it to `output` if the block ends well.

    Unless the job `owns_state`, what an interrupted long job saved is left for it to resume.
    """
    with os_errors(output):
        target, work = output.resolve(), _work_folder(output)
        if any(path.resolve().is_relative_to(work) for path in inputs):
            raise RoleqError(f"{work}: is needed as a work folder, but holds an input.")
        with _locked(work, output):
            new = work / _NEW
            try:
                _tidy(work, target)
                check_output(output, inputs, folder=folder, force=force)
                if folder:
                    new.mkdir()
                yield Staging(new, work / _STATE)
                if folder:
                    write_manifest(new)
                withheld = _withheld_rights(inputs)
                for path in (*new.rglob("*"), new):
                    if withheld:
                        path.chmod(path.stat().st_mode & ~withheld)
                    sync(path)
                check_output(output, inputs, folder=folder, force=force)  # the job may have taken hours
                if folder and target.exists():
                    target.rename(work / _OLD)
                new.replace(target)
                sync(target.parent)
                if owns_state:
                    shutil.rmtree(work / _STATE, ignore_errors=True)  # Windows keeps files that are still mapped
            finally:
                _tidy(work, target)
