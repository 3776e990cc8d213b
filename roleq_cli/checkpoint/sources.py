"""Opening what a user names: a safetensors file, a model folder or a model id."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from roleq_cli.checkpoint import hub
from roleq_cli.checkpoint.architectures import ARCHITECTURES, Architecture
from roleq_cli.checkpoint.headers import TensorFile
from roleq_cli.checkpoint.model_folder import CONFIG, WEIGHTS, companions, lone_weights, read_index, read_json
from roleq_cli.checkpoint.packed_file import PackedFile, is_packed, open_packed, read_tensor_file
from roleq_cli.checkpoint.tensors import Tensor
from roleq_cli.errors import BadFileError, RoleqError, os_errors

Source = str | os.PathLike[str]


@dataclass(frozen=True)
class Checkpoint:
    """The headers of a source. `label` is what the user called it."""

    label: str
    path: Path
    is_folder: bool
    files: tuple[TensorFile, ...]
    config: dict[str, Any] | None = None

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """In the order of their names, with numbers by value, whatever the order in the files."""
        found = {name: tensor for file in self.files for name, tensor in file.tensors.items()}
        order = sorted(found, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(12), name), name))
        return {name: found[name] for name in order}

    @property
    def metadata(self) -> dict[str, str] | None:
        """That of all shards; where they differ, the first one's."""
        parts = [file.metadata for file in reversed(self.files) if file.metadata is not None]
        return dict(sorted({key: text for part in parts for key, text in part.items()}.items())) if parts else None

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def missing_bytes(self) -> int:
        """Those that are yet to be downloaded."""
        return sum(file.size for file in self.files if not file.path.exists())

    @property
    def model_type(self) -> str | None:
        return str(self.config["model_type"]) if self.config and "model_type" in self.config else None

    @property
    def architecture(self) -> Architecture | None:
        return ARCHITECTURES.get(self.model_type or "")

    @property
    def is_packed(self) -> bool:
        return any(map(is_packed, self.files))

    @cached_property
    def packed(self) -> PackedFile:
        if len(self.files) > 1:
            raise BadFileError(f"{self.label}: is not a packed model; `roleq quantize` makes one.")
        return open_packed(self.files[0])

    @property
    def inputs(self) -> list[Path]:
        """All that no output may replace."""
        extras = [*companions(self.path), *self.path.glob("*.index.json")] if self.is_folder else []
        return [path for path in (self.path, *(file.path for file in self.files), *extras) if path.exists()]


def _check_shards(files: list[TensorFile], folder: Path, index: Path, shard_of: dict[str, str]) -> None:
    found: dict[str, Path] = {}
    for file in files:
        for name in file.tensors:
            if found.setdefault(name, file.path) != file.path:
                raise BadFileError(f"{file.path}: {name!r} is also in {found[name].name}.")
    for name in sorted(found.keys() | shard_of.keys()):
        if name not in shard_of:
            raise BadFileError(f"{index}: is stale: it does not list {name!r}, which {found[name].name} holds.")
        if found.get(name) != folder / shard_of[name]:
            raise BadFileError(f"{index}: is stale: {name!r} is not in {shard_of[name]}.")


def _open_folder(label: str, folder: Path, model_id: str | None, download: bool) -> Checkpoint:
    index = read_index(folder)
    shards = sorted(set(index[1].values())) if index else [WEIGHTS if model_id else lone_weights(folder).name]
    if model_id and download:
        hub.fetch_weights(model_id, folder, shards)
    files = []
    for shard in shards:
        if (folder / shard).is_file():
            files.append(read_tensor_file(folder / shard))
        elif model_id:
            files.append(hub.remote_header(model_id, folder, shard))
        else:
            raise RoleqError(f"{index[0] if index else folder}: the shard {shard!r} is missing.")
    if index:
        _check_shards(files, folder, *index)
    config = read_json(folder / CONFIG) if (folder / CONFIG).exists() else None
    return Checkpoint(label, folder, True, tuple(files), config)


def open_source(source: Source, *, download: bool = True) -> Checkpoint:
    """Read and check all headers. Without `download`, a model id's weights stay on the Hub."""
    if not isinstance(source, str | os.PathLike):
        raise RoleqError(f"a source is one path or model id, not a {type(source).__name__}.")
    label, path = os.fspath(source), Path(source)
    with os_errors(label):
        if label and path.is_dir():
            return _open_folder(label, path, None, download)
        if path.is_file():
            return Checkpoint(label, path, False, (read_tensor_file(path),))
        if label and path.exists():
            raise RoleqError(f"{label}: is not a regular file or a folder.")
        if isinstance(source, str) and hub.could_be_id(source):
            return _open_folder(label, hub.fetch_companions(source), source, download)
    raise RoleqError(f"{label}: no such file or folder.")
