"""A tensor in a file, read a bounded piece at a time."""

import math
import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from roleq_cli.errors import BadFileError
from roleq_cli.ternary.float_types import FloatType
from roleq_cli.ternary.weights import BAND_BYTES, Weights

# The types that safetensors knows, and the bits of each.
DTYPE_BITS = {
    **dict.fromkeys(("F64", "I64", "U64", "C64"), 64),
    **dict.fromkeys(("F32", "I32", "U32"), 32),
    **dict.fromkeys(("F16", "BF16", "I16", "U16"), 16),
    **dict.fromkeys(("BOOL", "I8", "U8", "F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0"), 8),
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    "F4": 4,
}
# Those in which a matrix can come.
FLOAT_NAMES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
DTYPE_OF = {name: dtype for dtype, name in FLOAT_NAMES.items()}

_LEAST_MAPPED = 1 << 18  # fewer bytes are quicker to copy


def dense_type(dtype: str) -> FloatType:
    """The type of a source's scales and unpacked weights: its own, or bfloat16 for 8-bit floats."""
    return FloatType.BFLOAT16 if DTYPE_BITS[dtype] == 8 else FloatType(FLOAT_NAMES[dtype])


@dataclass(frozen=True)
class TensorSpec:
    """What a header says of a tensor, apart from its place."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.elements * DTYPE_BITS[self.dtype] // 8


@dataclass(frozen=True)
class Tensor(TensorSpec):
    """A tensor whose bytes begin at `offset` in the file at `path`."""

    path: Path
    offset: int

    @property
    def label(self) -> str:
        """How messages name it."""
        return f"{self.path}: {self.name!r}"

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """A range of its bytes, read-only. A mapped range leaves memory when the array is dropped."""
        length, offset = (self.size if stop is None else stop) - start, self.offset + start
        with self.path.open("rb") as file:
            if file.seek(0, 2) < offset + length:
                raise BadFileError(f"{self.path}: was cut short while it was being read.")
            if length < _LEAST_MAPPED:
                file.seek(offset)
                return np.frombuffer(file.read(length), np.uint8)
            lead = offset % mmap.ALLOCATIONGRANULARITY
            pages = mmap.mmap(file.fileno(), lead + length, offset=offset - lead, access=mmap.ACCESS_READ)
            return np.frombuffer(pages, np.uint8, offset=lead)

    def chunks(self) -> Iterator[np.ndarray]:
        size = self.size
        return (self.read(start, min(start + BAND_BYTES, size)) for start in range(0, size, BAND_BYTES))

    def equals(self, other: Tensor) -> bool:
        """Whether both have the same type, shape and bits."""
        return (self.dtype, self.shape) == (other.dtype, other.shape) and all(
            map(np.array_equal, self.chunks(), other.chunks(), strict=False)
        )

    def weights(self, member: int = 0) -> Weights:
        """A float matrix, or one member of a stack of them. A vector is one column."""
        rows, columns = self.shape[-2:] if len(self.shape) > 1 else (self.elements, 1)
        row_bytes = columns * DTYPE_BITS[self.dtype] // 8

        def read(run: slice) -> np.ndarray:
            start, stop = (row_bytes * (member * rows + row) for row in (run.start, run.stop))
            return self.read(start, stop).reshape(-1, row_bytes)

        return Weights.of_bytes((rows, columns), FLOAT_NAMES[self.dtype], read)
