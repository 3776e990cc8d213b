"""One unit's magnitudes, in a form whose sums neither overflow nor lose anything that matters.

16-bit floats become 21-bit integers, which are exact down to 2⁻¹⁰ of the largest. No member of the best
prefix lies below 1 / (2√n) of the largest, so that serves units of up to 2¹⁸ weights. Wider floats
become float64.
"""

import math
from typing import Any

import numpy as np
from numba.extending import overload

from roleq_cli.ternary.float_types import FloatLayout
from roleq_cli.ternary.kernels.arrays import aligned_zeros
from roleq_cli.ternary.kernels.compiling import kernel, summing_kernel
from roleq_cli.ternary.kernels.scalars import as_float, shift_left, shift_right, value_of
from roleq_cli.ternary.kernels.tally import INTEGER_BITS, LANES, MARK
from roleq_cli.ternary.kernels.transposing import SIDE, transpose_square

LONGEST_INTEGER_UNIT = 1 << 18
_TILE_BYTES = 1 << 20


def new_magnitudes(length: int, key_bytes: int) -> np.ndarray:
    return aligned_zeros(np.uint32 if key_bytes == 2 else np.float64, length + -length % LANES)


@summing_kernel
def _load_integers(keys: np.ndarray, largest: int, layout: FloatLayout, out: np.ndarray) -> tuple[int, float]:
    narrow = np.uint32  # numba widens every result to 64 bits, which would halve the lanes
    mantissa_bits = narrow(layout.mantissa_bits)
    top = narrow(max(largest >> layout.mantissa_bits, 1))
    headroom = narrow(INTEGER_BITS - 1 - layout.mantissa_bits)
    energy = 0.0
    for i in range(len(keys)):
        key = narrow(keys[i] & narrow(0x7FFF))
        biased = max(shift_right(key, mantissa_bits), narrow(1))
        steps = narrow(
            shift_left(key, headroom) - shift_left(biased, narrow(INTEGER_BITS - 1)) + narrow(1 << (INTEGER_BITS - 1))
        )
        out[i] = shift_right(steps, min(narrow(top - biased), narrow(31))) | narrow(MARK)
    for i in range(len(out)):
        value = np.float64(np.int32(out[i] & narrow(MARK - 1)))
        energy += value * value
    return int(top) - layout.bias - INTEGER_BITS + 1, energy


@summing_kernel
def _load_floats(keys: np.ndarray, largest: int, layout: FloatLayout, out: np.ndarray) -> tuple[int, float]:
    exponent = min(max((largest >> layout.mantissa_bits) - layout.bias, -1000), 1000)
    factor = math.ldexp(1.0, -exponent)
    _scale_magnitudes(keys, factor, out)
    energy = 0.0
    for i in range(len(out)):
        energy += out[i] * out[i]
    return exponent, energy


@kernel
def _scale_magnitudes(keys: np.ndarray, factor: float, out: np.ndarray) -> None:
    for i in range(len(keys)):
        out[i] = abs(np.float64(as_float(keys[i]))) * factor


def _load(keys: np.ndarray, largest: int, layout: FloatLayout, out: np.ndarray) -> tuple[int, float]:
    raise NotImplementedError("only kernels call this")


@overload(_load)
def _choose_loader(keys, largest, layout, out):  # type: ignore[no-untyped-def]  # numba compares annotations
    loader: Any = _load_integers if keys.dtype.bitwidth == 16 else _load_floats
    return lambda keys, largest, layout, out: loader(keys, largest, layout, out)


@kernel
def load_magnitudes(keys: np.ndarray, layout: FloatLayout, out: np.ndarray) -> tuple[int, float, float]:
    """Fill `out` with |w| / 2^e. Gives e, the largest (NaN if any is not finite) and the sum of squares."""
    key = keys.dtype.type
    unsigned = key(layout.infinity | (layout.infinity - 1))
    largest = key(0)
    for i in range(len(keys)):
        largest = max(largest, key(keys[i] & unsigned))
    if np.int64(largest) >= layout.infinity:
        return 0, np.nan, 0.0
    exponent, energy = _load(keys, np.int64(largest), layout, out)  # type: ignore[arg-type]
    return exponent, value_of(np.int64(largest), exponent, layout), energy


@kernel
def new_tile(keys: np.ndarray, by_column: bool) -> np.ndarray:
    """Room for as many transposed columns as stay in the cache."""
    width = min(max(_TILE_BYTES // (keys.shape[0] * keys.itemsize) // SIDE, 1) * SIDE, 256, keys.shape[1])
    # The extra cache line keeps the tile's rows from all falling into one cache set.
    return np.empty((width if by_column else 0, keys.shape[0] + 64 // keys.itemsize), keys.dtype)


@kernel
def unit_keys(keys: np.ndarray, unit: int, start: int, stop: int, tile: np.ndarray) -> np.ndarray:
    """The contiguous keys of each unit from `start` to `stop`, which must be asked for in order."""
    if len(tile) == 0:
        return keys[unit].ravel()
    place, rows = (unit - start) % len(tile), keys.shape[0]
    if place == 0:
        width = min(len(tile), stop - unit)
        squared_rows, squared_width = rows - rows % SIDE, width - width % SIDE
        for row in range(0, squared_rows, SIDE):
            for column in range(0, squared_width, SIDE):
                transpose_square(keys, row, unit + column, tile, column)
        for row in range(0 if squared_width < width else squared_rows, rows):
            for column in range(squared_width if row < squared_rows else 0, width):
                tile[column, row] = keys[row, unit + column]
    return tile[place, :rows]
