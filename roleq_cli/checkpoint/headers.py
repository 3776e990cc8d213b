"""Safetensors headers. The stock library hides offsets and orders its keys at random, so they are ours."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from roleq_cli.checkpoint.json_text import compact_json, is_text, is_text_map, parse_object
from roleq_cli.checkpoint.tensors import DTYPE_BITS, Tensor, TensorSpec
from roleq_cli.errors import BadFileError, RoleqError, about

MAX_HEADER_BYTES = 100_000_000  # the stock library's limit
MAX_DIMENSIONS = 64
_METADATA = "__metadata__"

_IMPOSTORS = (
    (rb"version https://git-lfs", "a Git LFS pointer; fetch the real file with `git lfs pull`"),
    (rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z]{2}", "an HTML or XML page, such as a server sends on an error"),
    (rb"GGUF", "a GGUF file, which llama.cpp runs and only `roleq account NAME.gguf` reads"),
    (rb"PK\x03\x04", "a zip archive, such as a pickled PyTorch checkpoint, which roleq never unpickles"),
    (rb"\x80[\x02-\x05][^\x00]", "a pickle, which roleq never unpickles"),
    (rb'\s*{\s*"', "JSON text"),
)


@dataclass(frozen=True)
class TensorFile:
    """A file's header. `header_bytes` counts the length field too."""

    path: Path
    header_bytes: int
    metadata: dict[str, str] | None
    tensors: dict[str, Tensor]

    @property
    def size(self) -> int:
        return self.header_bytes + sum(tensor.size for tensor in self.tensors.values())


def read_raw_header(path: Path) -> bytes:
    """The length field and the header's text."""
    with path.open("rb") as file, about(f"{path}:"):
        size, start = path.stat().st_size, file.read(256)
        length = int.from_bytes(start[:8], "little")
        if not start[8:].lstrip().startswith(b"{") or length > MAX_HEADER_BYTES:
            for sign, what in _IMPOSTORS:
                if re.match(sign, start):
                    raise BadFileError(f"is not a safetensors file but {what}.")
            if size <= 8:
                raise BadFileError("is cut off before its header." if size else "is empty.")
            raise BadFileError(f"is not a safetensors file with a header of at most {MAX_HEADER_BYTES:,} bytes.")
        if 8 + length > size:
            raise BadFileError(f"is cut off: its header alone takes {8 + length:,} bytes, and it has {size:,}.")
        file.seek(0)
        return file.read(8 + length)


def is_counts(values: object) -> bool:
    """Whether this is a short list of sizes."""
    return (
        isinstance(values, list)
        and len(values) <= MAX_DIMENSIONS
        and all(type(value) is int and 0 <= value < 1 << 63 for value in values)
    )


def _tensor(name: str, entry: Any, path: Path, data_start: int) -> Tensor:
    offsets = entry.get("data_offsets") if isinstance(entry, dict) else None
    if not (offsets and is_counts(offsets) and len(offsets) == 2 and is_counts(entry.get("shape")) and is_text(name)):
        raise BadFileError(f"{name!r} has no valid name, shape and offsets in the header.")
    if not isinstance(dtype := entry.get("dtype"), str) or dtype not in DTYPE_BITS:
        raise BadFileError(f"{name!r} has the unknown type {dtype!r}.")
    tensor = Tensor(name, dtype, tuple(entry["shape"]), path, data_start + offsets[0])
    if tensor.elements * DTYPE_BITS[dtype] != 8 * (offsets[1] - offsets[0]):
        raise BadFileError(f"{name!r} claims the shape {entry['shape']} in {offsets[1] - offsets[0]:,} bytes.")
    return tensor


def parse_header(path: Path, raw: bytes) -> TensorFile:
    """Check that the tensors tile the rest of the file exactly."""
    with about(f"{path}:"):
        entries = parse_object(raw[8:], "its header")
        metadata = entries.pop(_METADATA, None)
        if metadata is not None and not is_text_map(metadata):
            raise BadFileError("its metadata is not a map from text to text.")
        tensors = [_tensor(name, entry, path, len(raw)) for name, entry in entries.items()]
        end, size = len(raw), path.stat().st_size
        for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.size)):
            if tensor.offset != end:
                raise BadFileError(f"{tensor.name!r} overlaps another tensor, or follows a gap.")
            end += tensor.size
            if end > size:
                raise BadFileError(f"is cut off at {size:,} bytes, before the end of {tensor.name!r}.")
        if end < size:
            raise BadFileError(f"has {size - end:,} bytes after its last tensor.")
    return TensorFile(path, len(raw), metadata, {tensor.name: tensor for tensor in tensors})


def place(specs: Iterable[TensorSpec]) -> dict[str, tuple[TensorSpec, int, int]]:
    """Each tensor with its range in the data. Wide types go first, so that every tensor is aligned."""
    places, end = {}, 0
    for spec in sorted(specs, key=lambda spec: -DTYPE_BITS[spec.dtype]):
        start, end = end, end + spec.size
        places[spec.name] = (spec, start, end)
    return places


def raw_header(specs: Iterable[TensorSpec], metadata: Mapping[str, str] | None) -> bytes:
    """The length field and the header, padded with spaces to a multiple of 8 bytes."""
    entries: dict[str, object] = {} if metadata is None else {_METADATA: metadata}
    for name, (spec, start, end) in place(specs).items():
        entries[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": (start, end)}
    text = compact_json(entries).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise RoleqError(f"the output's header would pass the limit of {MAX_HEADER_BYTES:,} bytes.")
    return len(text).to_bytes(8, "little") + text
