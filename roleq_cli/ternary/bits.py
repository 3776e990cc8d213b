"""The exact storage cost of ternary matrices."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from roleq_cli.ternary.float_types import FloatType
from roleq_cli.ternary.roles import Axis

TRITS_PER_BYTE = 5
LARGEST_BYTE = 3**TRITS_PER_BYTE - 1
MAX_PLANES = 4
LOWER_BOUND_BITS = math.log2(3)


def payload_bytes(trits: int) -> int:
    return -(-trits // TRITS_PER_BYTE)


def bitmap_bytes(units: int) -> int:
    return -(-units // 8)


@dataclass(frozen=True)
class Bits:
    """What some quantized weights take. The padding lies inside the payload."""

    weights: int = 0
    payload_bytes: int = 0
    padding_trits: int = 0
    scale_bytes: int = 0
    index_bytes: int = 0

    @property
    def stored_bytes(self) -> int:
        return self.payload_bytes + self.scale_bytes + self.index_bytes

    @property
    def bits_per_weight(self) -> float | None:
        return 8 * self.stored_bytes / self.weights if self.weights else None


def total_bits(parts: Iterable[Bits]) -> Bits:
    return Bits(*map(sum, zip(*(vars(part).values() for part in parts), strict=True)))


@dataclass(frozen=True)
class Layout:
    """Everything about a ternary matrix but its numbers. Shape and axis are as stored."""

    shape: tuple[int, int]
    axis: Axis
    scale_type: FloatType
    plane_units: tuple[int, ...]  # how many units each plane covers
    cross_scales: bool = False  # whether the other axis has scales too
    hadamard: int = 0  # the block size of the Hadamard on the input side, if any
    transposed: bool = False  # whether the stored matrix is [in, out]

    @property
    def units(self) -> int:
        return self.axis.units_and_length(self.shape)[0]

    @property
    def unit_length(self) -> int:
        return self.axis.units_and_length(self.shape)[1]

    @property
    def is_simple(self) -> bool:
        """Whether each weight is just a trit times its unit's scale."""
        return len(self.plane_units) == 1 and not self.cross_scales and not self.hadamard

    @property
    def bits(self) -> Bits:
        units, length = self.axis.units_and_length(self.shape)
        payload = sum(payload_bytes(covered * length) for covered in self.plane_units)
        return Bits(
            weights=units * length,
            payload_bytes=payload,
            padding_trits=payload * TRITS_PER_BYTE - sum(self.plane_units) * length,
            scale_bytes=(sum(self.plane_units) + self.cross_scales * length) * self.scale_type.size,
            index_bytes=sum(bitmap_bytes(units) for covered in self.plane_units if covered < units),
        )
