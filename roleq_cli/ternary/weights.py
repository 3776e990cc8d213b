"""A dense matrix that is read a few rows at a time, so that it need not fit in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from roleq_cli.errors import RoleqError
from roleq_cli.ternary.bits import TRITS_PER_BYTE
from roleq_cli.ternary.float_types import FloatType
from roleq_cli.ternary.keys import FLOAT8_TABLES, magnitude_keys, values_of
from roleq_cli.ternary.roles import Axis
from roleq_cli.ternary.workers import runs

BAND_BYTES = 16 << 20
STRIP_BYTES = 128 << 20


@dataclass(frozen=True)
class Weights:
    """`read(rows)` gives the contiguous keys of a slice of rows."""

    shape: tuple[int, int]
    float_type: FloatType
    read: Callable[[slice], np.ndarray]

    @staticmethod
    def of_bytes(shape: tuple[int, int], type_name: str, read: Callable[[slice], np.ndarray]) -> Weights:
        """From a reader of rows of bytes. 8-bit floats become bfloat16."""
        if type_name in FLOAT8_TABLES:
            return Weights(shape, FloatType.BFLOAT16, lambda rows: FLOAT8_TABLES[type_name][read(rows)])
        float_type = FloatType(type_name)
        return Weights(
            shape, float_type, lambda rows: np.require(read(rows).view(float_type.key_dtype), requirements="A")
        )

    def values(self, rows: slice) -> np.ndarray:
        return values_of(self.read(rows), self.float_type)

    def widened(self) -> Weights:
        """The same values in at least 32 bits."""
        if self.float_type.size >= 4:
            return self
        return Weights(self.shape, FloatType.FLOAT32, lambda rows: self.values(rows).view("<u4"))

    def bands(self) -> list[slice]:
        """Runs of rows of bounded size, whose trits each begin on a byte."""
        rows = BAND_BYTES // (self.shape[1] * self.float_type.size)
        return runs(self.shape[0], max(rows - rows % TRITS_PER_BYTE, TRITS_PER_BYTE))

    def blocks(self, axis: Axis) -> Iterator[np.ndarray]:
        """Blocks of whole units, of bounded size."""
        if axis is Axis.ROW:
            yield from map(self.read, self.bands())
            return
        strips = runs(self.shape[1], max(STRIP_BYTES // (self.shape[0] * self.float_type.size), 1))
        if len(strips) == 1:
            yield self.read(slice(0, self.shape[0]))
            return
        room = np.empty(self.shape[0] * strips[0].stop, self.float_type.key_dtype)
        for columns in strips:
            strip = room[: self.shape[0] * (columns.stop - columns.start)].reshape(self.shape[0], -1)
            for rows in self.bands():
                strip[rows] = self.read(rows)[:, columns]
            yield strip

    def refuse_non_finite(self) -> None:
        """Name the first NaN or infinity, if there is one."""
        for rows in self.bands():
            magnitudes = magnitude_keys(self.read(rows), self.float_type)
            bad = magnitudes >= self.float_type.layout.infinity
            if bad.any():
                row, column = divmod(int(bad.argmax()), self.shape[1])
                what = "infinity" if magnitudes[row, column] == self.float_type.layout.infinity else "NaN"
                raise RoleqError(f"holds {what} at [{rows.start + row}, {column}].")
