"""Reading and writing packed files: their version, checksums and ternary matrices."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from xxhash import xxh3_64, xxh3_64_hexdigest

from roleq_cli.checkpoint.contents import Contents, Description, contents_json, parse_contents
from roleq_cli.checkpoint.headers import TensorFile, parse_header, raw_header, read_raw_header
from roleq_cli.checkpoint.tensor_writer import TensorWriter
from roleq_cli.checkpoint.tensors import FLOAT_NAMES, Tensor, TensorSpec
from roleq_cli.errors import BadFileError, RoleqError, about
from roleq_cli.ternary.matrix import Plane, TernaryMatrix

FORMAT_VERSION = 1
_HEADER_SUM, _VERSION, _CONTENTS, _SUMS = (
    f"roleq.{key}" for key in ("header_checksum", "version", "contents", "checksums")
)
_DIGITS = 16
_BEFORE_HEADER_SUM = f'"{_HEADER_SUM}":"'.encode()


def _with_header_sum(raw: bytes) -> bytes:
    """The header with its checksum made right: that of itself, with the checksum's digits read as zeros."""
    before, key, after = raw.partition(_BEFORE_HEADER_SUM)
    digits = xxh3_64_hexdigest(before + key + b"0" * _DIGITS + after[_DIGITS:]).encode()
    return before + key + digits + after[_DIGITS:]


def read_tensor_file(path: Path) -> TensorFile:
    """Any safetensors file's header. That of a packed file must match its checksum."""
    raw = read_raw_header(path)
    if _BEFORE_HEADER_SUM in raw and _with_header_sum(raw) != raw:
        raise BadFileError(f"{path}: its header is damaged: it does not match its checksum.")
    file = parse_header(path, raw)
    if is_packed(file) and _BEFORE_HEADER_SUM not in raw:
        raise BadFileError(f"{path}: its header is damaged: its checksum is missing.")
    return file


def is_packed(file: TensorFile) -> bool:
    return any(key in (file.metadata or ()) for key in (_HEADER_SUM, _VERSION, _CONTENTS))


def claims_to_be_packed(path: Path) -> bool:
    """Whether a file begins as ours do, sound or not."""
    try:
        with path.open("rb") as file:
            return _BEFORE_HEADER_SUM in file.read(256)
    except OSError:
        return False


@dataclass(frozen=True)
class PackedFile:
    """A packed file whose header is sound. `integrity.check_data` checks the rest."""

    file: TensorFile
    contents: Contents
    kept: dict[str, Tensor]
    checksums: dict[str, str]

    @property
    def rotation_tensor(self) -> Tensor | None:
        return self.file.tensors[self.contents.rotation_name] if self.contents.rotation else None

    def matrix(self, description: Description) -> TernaryMatrix:
        """The matrix, with a large payload mapped and not read."""

        def read(spec: TensorSpec) -> np.ndarray:
            data = self.file.tensors[spec.name].read()
            return data if spec.dtype == "U8" else data.view(description.layout.scale_type.key_dtype).copy()

        planes, cross = description.specs(self.contents.separator)
        return TernaryMatrix(
            description.layout,
            tuple(Plane(read(p.payload), read(p.scales), read(p.bitmap) if p.bitmap else None) for p in planes),
            read(cross) if cross else None,
        )


def _check_rotation(contents: Contents, matrix: Tensor | None, kept: dict[str, Tensor]) -> None:
    if contents.rotation is None:
        return
    if matrix is None or matrix.dtype != "F16" or len(matrix.shape) != 2 or len(set(matrix.shape)) != 1:
        raise BadFileError("its rotation is missing, or is not a square float16 matrix.")
    shapes = {name: tensor.shape for name, tensor in kept.items() if tensor.dtype in FLOAT_NAMES}
    shapes |= {m.name: m.layout.shape[:: -1 if m.layout.transposed else 1] for m in contents.matrices}
    width, rotation = matrix.shape[:1], contents.rotation
    wrong = [name for name in rotation.readers if shapes.get(name, ())[1:] != width]
    wrong += [name for name in rotation.readers.values() if shapes.get(name) != width]
    wrong += [name for name in rotation.writers if shapes.get(name, ())[:: -1 if name in kept else 1][:1] != width]
    if wrong:
        raise BadFileError(f"its rotation does not fit {wrong[0]!r}.")


def open_packed(file: TensorFile) -> PackedFile:
    """Check that the descriptions and the tensors agree."""
    with about(f"{file.path}:"):
        if not is_packed(file):
            raise BadFileError("is not a packed file; `roleq quantize` makes one.")
        metadata = file.metadata or {}
        version = metadata.get(_VERSION, "")
        if not (version.isascii() and version.isdigit() and len(version) < 10 and int(version)):
            raise BadFileError("has no valid format version.")
        if int(version) > FORMAT_VERSION:
            raise RoleqError(f"has format version {version}, and this roleq reads up to {FORMAT_VERSION}; upgrade it.")
        contents, kept = parse_contents(metadata.get(_CONTENTS, "")), dict(file.tensors)
        for spec in contents.specs:
            tensor = kept.pop(spec.name, None)
            if tensor is None or (tensor.dtype, tensor.shape) != (spec.dtype, spec.shape):
                raise BadFileError(
                    f"{spec.name!r} is missing, or is not the {spec.dtype} {list(spec.shape)} described."
                )
        _check_rotation(contents, kept.pop(contents.rotation_name, None) if contents.rotation else None, kept)
        for alias, name in contents.ties.items():
            if alias in file.tensors or (name not in kept and name not in contents.by_tensor):
                raise BadFileError(f"{alias!r} cannot be tied to {name!r}.")
        digits = metadata.get(_SUMS, "")
        if len(digits) != _DIGITS * len(file.tensors):
            raise BadFileError("does not have one checksum for each tensor.")
    sums = {name: digits[_DIGITS * i : _DIGITS * (i + 1)] for i, name in enumerate(sorted(file.tensors))}
    return PackedFile(file, contents, kept, sums)


class PackedHeader:
    """The header of a packed file that is yet to be written, and so that file's exact size."""

    def __init__(self, contents: Contents, others: Iterable[TensorSpec]) -> None:
        self.contents = contents
        self.others = list(others)
        self.specs = [*self.others, *contents.specs]
        metadata = {
            _HEADER_SUM: "0" * _DIGITS,
            _VERSION: str(FORMAT_VERSION),
            _SUMS: "0" * _DIGITS * len(self.specs),
            "format": "pt",  # transformers asks for it
            _CONTENTS: contents_json(contents),
        }
        self._blank = raw_header(self.specs, metadata)
        self.header_bytes = len(self._blank)
        self.file_bytes = self.header_bytes + sum(spec.size for spec in self.specs)

    def sealed(self, checksums: dict[str, str]) -> bytes:
        digits = "".join(checksums[name] for name in sorted(checksums)).encode()
        before, key, after = self._blank.partition(f'"{_SUMS}":"'.encode())
        return _with_header_sum(before + key + digits + after[len(digits) :])


class PackedWriter(TensorWriter):
    """A tensor writer that takes checksums on the way."""

    def __init__(self, path: Path, header: PackedHeader) -> None:
        super().__init__(path, header.specs, header.header_bytes)
        self._header = header
        self._left = {spec.name: spec.size for spec in header.specs}
        self._running: dict[str, xxh3_64] = {}
        self._checksums = dict.fromkeys(self._left, xxh3_64_hexdigest(b""))

    def append(self, name: str, data: np.ndarray) -> None:
        if not data.size:
            return
        data = np.ascontiguousarray(data)
        super().append(name, data)
        self._running.setdefault(name, xxh3_64()).update(data.data)
        self._left[name] -= data.nbytes
        if not self._left[name]:
            self._checksums[name] = self._running.pop(name).hexdigest()

    def append_matrix(self, description: Description, matrix: TernaryMatrix) -> None:
        planes, cross = description.specs(self._header.contents.separator)
        for specs, plane in zip(planes, matrix.planes, strict=True):
            self.append(specs.payload.name, plane.payload)
            self.append(specs.scales.name, plane.scale_keys)
            if specs.bitmap and plane.bitmap is not None:
                self.append(specs.bitmap.name, plane.bitmap)
        if cross and matrix.cross_keys is not None:
            self.append(cross.name, matrix.cross_keys)

    def seal(self) -> None:
        self.finish(self._header.sealed(self._checksums))
