"""The list of files that roleq wrote into a folder, by which it knows what it may replace."""

import hashlib
import json
from pathlib import Path

from xxhash import xxh3_64, xxh3_64_hexdigest

from roleq_cli.checkpoint.model_folder import read_json
from roleq_cli.checkpoint.packed_file import claims_to_be_packed
from roleq_cli.errors import RoleqError

MANIFEST = ".roleq-manifest.json"


def _entries(folder: Path) -> dict[str, Path]:
    entries = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*"))}
    return {name: path for name, path in entries.items() if name != MANIFEST}


def _fingerprint(path: Path) -> str:
    if path.is_symlink() or not path.is_file():
        return "folder" if path.is_dir() and not path.is_symlink() else "special"
    with path.open("rb") as file:
        if claims_to_be_packed(path):  # its first bytes hold a checksum that covers all the rest
            return xxh3_64_hexdigest(file.read(256))
        return hashlib.file_digest(file, xxh3_64).hexdigest()


def write_manifest(folder: Path) -> None:
    fingerprints = {name: _fingerprint(path) for name, path in _entries(folder).items()}
    (folder / MANIFEST).write_bytes(json.dumps(fingerprints, indent=2).encode() + b"\n")


def _written(folder: Path) -> dict[str, str]:
    try:
        return read_json(folder / MANIFEST)
    except OSError, RoleqError:
        return {}


def foreign_file(folder: Path) -> str | None:
    """The first thing in the folder that roleq did not write, or that has been changed since."""
    ours, entries = _written(folder), _entries(folder).items()
    return next((name for name, path in entries if name not in ours or ours[name] != _fingerprint(path)), None)


def altered_files(folder: Path) -> list[str]:
    """Those that roleq wrote, and that have since been changed or removed."""
    entries = _entries(folder)
    return [name for name, was in _written(folder).items() if name not in entries or _fingerprint(entries[name]) != was]
