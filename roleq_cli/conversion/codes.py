"""A matrix's trits and scales as the stages hand them on, and their stored form."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from roleq_cli.conversion.work import Tensors
from roleq_cli.ternary.bits import Layout
from roleq_cli.ternary.float_types import FloatType
from roleq_cli.ternary.keys import keys_of, values_of
from roleq_cli.ternary.matrix import Plane, TernaryMatrix
from roleq_cli.ternary.packing import pack_trits, trit_range
from roleq_cli.ternary.roles import Axis

_HALF_RANGE = (2.0**-12, 2.0**15)  # a largest scale outside this is stored in bfloat16


@dataclass(frozen=True, eq=False)
class Codes:
    """An `[out, in]` matrix whose later planes are further units, after those of the first.

    `trits` is [all units, in] for row units and [out, all units] for column units. `depths` says how many
    planes each of the matrix's own units has.
    """

    axis: Axis
    depths: Tensor
    trits: Tensor
    scales: Tensor
    cross: Tensor | None

    @property
    def unit_dim(self) -> int:
        return 0 if self.axis is Axis.ROW else 1

    def covered(self) -> list[Tensor]:
        """The units of each plane."""
        return [torch.where(self.depths > plane)[0] for plane in range(int(self.depths.max()))]

    @staticmethod
    def of_planes(axis: Axis, depths: Tensor, trits: Tensor, scales: Tensor, cross: Tensor | None) -> Codes:
        """From trits [planes, out, in] and scales [planes, units] that may have any sign."""
        by_unit = trits if axis is Axis.ROW else trits.mT
        used = depths > torch.arange(len(trits), device=depths.device)[:, None]
        units = by_unit[used] * scales[used].sign().to(torch.int8)[:, None]
        return Codes(axis, depths, (units if axis is Axis.ROW else units.T).contiguous(), scales[used].abs(), cross)

    def tensors(self, path: str) -> Tensors:
        parts = {"depths": self.depths, "trits": pack_trits(self.trits), "scales": self.scales, "cross": self.cross}
        return {f"{path}.{key}": tensor for key, tensor in parts.items() if tensor is not None}

    @staticmethod
    def of_tensors(tensors: Tensors, path: str, axis: Axis, shape: tuple[int, int]) -> Codes:
        units, length = len(tensors[f"{path}.scales"]), axis.units_and_length(shape)[1]
        trits = torch.from_numpy(trit_range(tensors[f"{path}.trits"].numpy(), 0, units * length))
        trits = trits.reshape((units, length) if axis is Axis.ROW else (length, units))
        return Codes(axis, tensors[f"{path}.depths"], trits, tensors[f"{path}.scales"], tensors.get(f"{path}.cross"))

    def as_stored(self) -> Codes:
        """With the scales rounded to 16 bits."""
        kind = scale_type_for(float(self.scales.max()))

        def stored(scales: Tensor) -> Tensor:
            return torch.from_numpy(values_of(keys_of(scales.cpu().numpy(), kind), kind))

        return replace(self, scales=stored(self.scales), cross=None if self.cross is None else stored(self.cross))

    def matrix(self, layout: Layout) -> TernaryMatrix:
        """The stored form, in a planned layout."""
        kind, covered = scale_type_for(float(self.scales.max())), self.covered()
        sizes = [len(units) for units in covered]
        planes = []
        for plane, (trits, scales) in enumerate(
            zip(self.trits.split(sizes, self.unit_dim), self.scales.split(sizes), strict=True)
        ):
            marks = (self.depths > plane).cpu().numpy()
            payload = pack_trits(trits.T if layout.transposed else trits).cpu().numpy()
            bitmap = None if marks.all() else np.packbits(marks, bitorder="little")
            planes.append(Plane(payload, keys_of(scales.cpu().numpy(), kind), bitmap))
        cross = None if self.cross is None else keys_of(self.cross.cpu().numpy(), kind)
        return TernaryMatrix(replace(layout, scale_type=kind), tuple(planes), cross)


def scale_type_for(*sizes: float) -> FloatType:
    """float16 is the more precise of the 16-bit types, where its range will do."""
    return FloatType.FLOAT16 if _HALF_RANGE[0] <= min(sizes) and max(sizes) < _HALF_RANGE[1] else FloatType.BFLOAT16
