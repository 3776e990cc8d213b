"""The ternary matrix, the one type in which anything quantized is stored."""

from dataclasses import dataclass

import numpy as np

from roleq_cli.ternary.bits import Bits, Layout
from roleq_cli.ternary.float_types import FloatType
from roleq_cli.ternary.hadamard import hadamard
from roleq_cli.ternary.keys import values_of
from roleq_cli.ternary.packing import trit_range
from roleq_cli.ternary.roles import Axis


@dataclass(frozen=True, eq=False)
class Plane:
    """Packed trits, and a scale for each unit that they cover."""

    payload: np.ndarray
    scale_keys: np.ndarray
    bitmap: np.ndarray | None = None  # a bit for each unit, lowest first; None covers all


@dataclass(frozen=True, eq=False)
class TernaryMatrix:
    """W = (Σ_p a_p · T_p) · c · H, with a_p on the units' axis, c on the other, and H on the input side."""

    layout: Layout
    planes: tuple[Plane, ...]
    cross_keys: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.shape

    @property
    def bits(self) -> Bits:
        return self.layout.bits

    def covered(self, plane: int = 0) -> np.ndarray:
        """The indices of the units that a plane covers."""
        bitmap = self.planes[plane].bitmap
        if bitmap is None:
            return np.arange(self.layout.units)
        return np.flatnonzero(np.unpackbits(bitmap, bitorder="little"))

    def scales(self, plane: int = 0) -> np.ndarray:
        """A plane's scale for every unit; zero for those that it does not cover."""
        stored = values_of(self.planes[plane].scale_keys, self.layout.scale_type)
        scales = np.zeros(self.layout.units, stored.dtype)
        scales[self.covered(plane)] = stored
        return scales

    def cross_scales(self) -> np.ndarray:
        """The scales of the other axis; ones if it has none."""
        if self.cross_keys is None:
            return np.ones(self.layout.unit_length, np.float32)
        return values_of(self.cross_keys, self.layout.scale_type)

    def codes(self, plane: int = 0, rows: slice = slice(None)) -> np.ndarray:
        """A plane's int8 trits for a run of rows; zero for the units that it does not cover."""
        (start, stop, _), columns = rows.indices(self.shape[0]), self.shape[1]
        payload = self.planes[plane].payload
        if self.planes[plane].bitmap is None:
            return trit_range(payload, start * columns, stop * columns).reshape(-1, columns)
        covered, codes = self.covered(plane), np.zeros((stop - start, columns), np.int8)
        if self.layout.axis is Axis.ROW:
            first, last = np.searchsorted(covered, (start, stop))
            trits = trit_range(payload, first * columns, last * columns)
            codes[covered[first:last] - start] = trits.reshape(-1, columns)
        else:
            trits = trit_range(payload, start * len(covered), stop * len(covered))
            codes[:, covered] = trits.reshape(stop - start, len(covered))
        return codes

    def dense(self, rows: slice = slice(None)) -> np.ndarray:
        """The weights of a run of rows, in float32 for 16-bit scales and in float64 for wider ones."""
        layout = self.layout
        if not layout.hadamard:
            return self._scaled(rows)
        if not layout.transposed:
            return hadamard(self._scaled(rows), layout.hadamard)
        start, stop, _ = rows.indices(self.shape[0])
        first, last = start - start % layout.hadamard, stop + -stop % layout.hadamard
        return hadamard(self._scaled(slice(first, last)).T, layout.hadamard).T[start - first : stop - first]

    def _scaled(self, rows: slice) -> np.ndarray:
        layout = self.layout
        # bfloat16 reaches as far as float32, where a sum of planes could overflow.
        huge = layout.scale_type is FloatType.BFLOAT16 and self.planes[0].scale_keys.max() >= 0x7E00
        dtype = np.float64 if layout.scale_type.size > 2 or huge else np.float32

        def along(axis: Axis, scales: np.ndarray) -> np.ndarray:
            return (scales[rows, None] if axis is Axis.ROW else scales).astype(dtype)

        total = self.codes(0, rows) * along(layout.axis, self.scales(0))
        for plane in range(1, len(self.planes)):
            total += self.codes(plane, rows) * along(layout.axis, self.scales(plane))
        if self.cross_keys is not None:
            total *= along(layout.axis.flipped(), self.cross_scales())
        return total
